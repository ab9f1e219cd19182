//! Generating through a server's `/completions`. A request carries the fields of vLLM, SGLang and llama.cpp at once,
//! and each server ignores those of the others.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::data::tokenizer::Tokenizer;
use crate::error::{Error, Result};
use crate::io::server::{Failure, Server};
use crate::models::LogitsSettings;
use crate::random::Key;

/// The form of a request, from the most exact to the one that any server accepts.
#[derive(Debug, Clone, Copy, PartialEq)]
enum RequestFormat {
    Ids,
    Text,
    /// With only OpenAI's own fields.
    StandardText,
}

#[derive(Clone)]
pub struct RemoteTarget {
    pub server: Server,
    model: String,
    tokenizer: Arc<dyn Tokenizer>,
    stop_tokens: Vec<u32>,
    logits: LogitsSettings,
    format: RequestFormat,
}

#[derive(Clone)]
pub struct RemoteRequest {
    pub prompt: Vec<u32>,
    pub max_new_tokens: usize,
    pub temperature: f64,
    pub key: Key,
}

/// Refuses the settings that servers have no common field for.
pub fn check_remote_settings(logits: &LogitsSettings) -> Result<()> {
    let all = logits.in_effect(1.0).unwrap_or_default();
    let mut keys = all.as_object().into_iter().flat_map(|own| own.keys());
    match keys.find(|key| !["repetition_penalty", "top_k", "top_p", "min_p"].contains(&key.as_str())) {
        Some(key) => Err(Error::input(format!(
            "the target's generation config sets `{key}`, which cannot be sent to a server"
        ))
        .hint("set `target.generation_config = false`, or remove [target.server]")),
        None => Ok(()),
    }
}

impl RemoteTarget {
    /// Finds the request format that the server accepts. Also returns its answer to the `first` request.
    pub fn connect(
        server: Server,
        model: Option<&str>,
        tokenizer: Arc<dyn Tokenizer>,
        (stop_tokens, logits): (&[u32], &LogitsSettings),
        first: &RemoteRequest,
    ) -> Result<(Self, Vec<u32>)> {
        let model = match model {
            Some(model) => model.into(),
            None => match &server.models()?[..] {
                [only] => only.clone(),
                all => {
                    return Err(Error::input(format!("{} serves the models {all:?}", server.name))
                        .hint("set `target.server.model` to the one that is the target"));
                }
            },
        };
        let mut own = Self {
            server,
            model,
            tokenizer,
            stop_tokens: stop_tokens.into(),
            logits: logits.clone(),
            format: RequestFormat::Ids,
        };
        let is_standard = LogitsSettings { top_p: 1.0, ..logits.clone() } == LogitsSettings::default();
        let mut refusal = None;
        for format in [RequestFormat::Ids, RequestFormat::Text]
            .into_iter()
            .chain(is_standard.then_some(RequestFormat::StandardText))
        {
            own.format = format;
            match own.ask(first)? {
                Ok(reply) => return own.tokens_of(first, &reply).map(|answer| (own, answer)),
                Err(failure) if failure.is_bad_request() => refusal = refusal.or(Some(failure)),
                Err(failure) => return Err(failure.into()),
            }
        }
        Err(refusal.expect("each format was refused").into())
    }

    /// The new tokens, the stop token included.
    pub fn answer(&self, request: &RemoteRequest) -> Result<Vec<u32>> {
        self.tokens_of(request, &self.ask(request)??)
    }

    fn body(
        &self,
        RemoteRequest { prompt, max_new_tokens, temperature, key }: &RemoteRequest,
    ) -> Result<Value> {
        let LogitsSettings { repetition_penalty, top_k, top_p, min_p, .. } = self.logits;
        let own = match self.format {
            RequestFormat::Ids => json!(prompt),
            // The server adds the start tokens itself.
            _ => json!(
                self.tokenizer
                    .decode_all(prompt.strip_prefix(&self.tokenizer.start_tokens()[..]).unwrap_or(prompt))?
            ),
        };
        let mut body = json!({
            "model": self.model, "prompt": own, "max_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p,
            "seed": key.below(1 << 31), "frequency_penalty": 0, "presence_penalty": 0,
        });
        // Each is sent even when it is off, since servers have their own defaults.
        let extensions = json!({
            "top_k": if top_k == 0 { -1 } else { top_k as i64 }, "min_p": min_p,
            "repetition_penalty": repetition_penalty, "stop_token_ids": self.stop_tokens, "return_token_ids": true,
            "repeat_penalty": repetition_penalty, "repeat_last_n": prompt.len() + max_new_tokens, "return_tokens": true,
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"], "verbose": true,
        });
        if self.format != RequestFormat::StandardText
            && let Value::Object(fields) = extensions
        {
            for (name, value) in fields {
                body[name] = value;
            }
        }
        Ok(body)
    }

    fn ask(&self, request: &RemoteRequest) -> Result<Result<Value, Failure>> {
        let is_complete = |reply: &Value| {
            let choice = &reply["choices"][0];
            choice["text"].is_string()
                && choice["finish_reason"] != "abort"
                && choice["finish_reason"] != "error"
        };
        Ok(self.server.post("completions", &self.body(request)?, |reply| Some(reply).filter(is_complete)))
    }

    fn tokens_of(&self, request: &RemoteRequest, reply: &Value) -> Result<Vec<u32>> {
        let name = &self.server.name;
        let choice = &reply["choices"][0];
        let usage = &reply["usage"];
        let sent = request.prompt.len();
        if let Some(read) = usage["prompt_tokens"].as_u64().filter(|&read| read != sent as u64) {
            return Err(Error::input(format!("{name} counted {read} tokens in a prompt that has {sent}"))
                .hint(
                    "the server must use the target's tokenizer, and a context of at least `data.seq_len`",
                ));
        }
        let ids = [&choice["token_ids"], &reply["__verbose"]["tokens"]].into_iter().find_map(|ids| {
            serde_json::from_value::<Vec<u32>>(ids.clone()).ok().filter(|ids| !ids.is_empty())
        });
        let written =
            usage["completion_tokens"].as_u64().map(|count| count as usize).or(ids.as_ref().map(Vec::len));
        if let Some(written) =
            written.filter(|&count| count < request.max_new_tokens && choice["finish_reason"] == "length")
        {
            return Err(Error::input(format!(
                "{name} cut an answer off after {written} of {} tokens",
                request.max_new_tokens
            ))
            .hint(
                "start the server with a context of at least `data.seq_len` per request, and no lower limit on new tokens",
            ));
        }
        let mut ids =
            ids.map_or_else(|| self.tokenizer.encode(choice["text"].as_str().unwrap_or_default()), Ok)?;
        if let Some(stop) = ids.iter().position(|token| self.stop_tokens.contains(token)) {
            ids.truncate(stop + 1);
        } else if choice["finish_reason"] == "stop"
            && ids.last().is_none_or(|&last| !self.tokenizer.is_special(last))
        {
            let marker =
                self.tokenizer.end_markers().into_iter().find(|token| self.stop_tokens.contains(token));
            ids.extend(marker.or(self.stop_tokens.first().copied()));
        }
        ids.truncate(request.max_new_tokens);
        Ok(ids)
    }
}
