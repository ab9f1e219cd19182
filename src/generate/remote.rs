//! Answers from a server's `/completions`, in the terms of vLLM, SGLang and llama.cpp at once. Each passes over
//! the fields of the others.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::data::tokenizer::Tokenizer;
use crate::error::{Error, Result};
use crate::io::server::{Failure, Server};
use crate::models::LogitsSettings;
use crate::random::Key;

/// How a request is worded, from the most exact to the one that any server takes.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Wording {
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
    wording: Wording,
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
        Some(key) => Err(Error::input(format!("a server cannot be told the target's `{key}`"))
            .hint("set `target.generation_config = false`, or remove [target.server]")),
        None => Ok(()),
    }
}

impl RemoteTarget {
    /// Finds the wording that the server takes, and gives its answer to the `first` request too.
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
                        .hint("name the target's in `target.server.model`"));
                }
            },
        };
        let mut own = Self {
            server,
            model,
            tokenizer,
            stop_tokens: stop_tokens.into(),
            logits: logits.clone(),
            wording: Wording::Ids,
        };
        let is_standard = LogitsSettings { top_p: 1.0, ..logits.clone() } == LogitsSettings::default();
        let mut refusal = None;
        for wording in
            [Wording::Ids, Wording::Text].into_iter().chain(is_standard.then_some(Wording::StandardText))
        {
            own.wording = wording;
            match own.ask(first)? {
                Ok(reply) => return own.tokens_of(first, &reply).map(|answer| (own, answer)),
                Err(failure) if failure.is_bad_request() => refusal = refusal.or(Some(failure)),
                Err(failure) => return Err(failure.into()),
            }
        }
        Err(refusal.expect("each wording was refused").into())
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
        let own = match self.wording {
            Wording::Ids => json!(prompt),
            // The server adds these itself.
            _ => json!(
                self.tokenizer
                    .decode_all(prompt.strip_prefix(&self.tokenizer.start_tokens()[..]).unwrap_or(prompt))?
            ),
        };
        let mut body = json!({
            "model": self.model, "prompt": own, "max_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p,
            "seed": key.below(1 << 31), "frequency_penalty": 0, "presence_penalty": 0,
        });
        // Each is given even where it is off, since servers have defaults of their own.
        let further = json!({
            "top_k": if top_k == 0 { -1 } else { top_k as i64 }, "min_p": min_p,
            "repetition_penalty": repetition_penalty, "stop_token_ids": self.stop_tokens, "return_token_ids": true,
            "repeat_penalty": repetition_penalty, "repeat_last_n": prompt.len() + max_new_tokens, "return_tokens": true,
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"], "verbose": true,
        });
        for (name, value) in
            further.as_object().filter(|_| self.wording != Wording::StandardText).into_iter().flatten()
        {
            body[name] = value.clone();
        }
        Ok(body)
    }

    fn ask(&self, request: &RemoteRequest) -> Result<Result<Value, Failure>> {
        let is_whole = |reply: &Value| {
            let choice = &reply["choices"][0];
            choice["text"].is_string()
                && choice["finish_reason"] != "abort"
                && choice["finish_reason"] != "error"
        };
        Ok(self.server.post("completions", &self.body(request)?, |reply| Some(reply).filter(is_whole)))
    }

    fn tokens_of(&self, request: &RemoteRequest, reply: &Value) -> Result<Vec<u32>> {
        let (name, choice, usage) = (&self.server.name, &reply["choices"][0], &reply["usage"]);
        let sent = request.prompt.len();
        if let Some(read) = usage["prompt_tokens"].as_u64().filter(|&read| read != sent as u64) {
            return Err(Error::input(format!("{name} read {read} tokens of a prompt of {sent}"))
                .hint("it must have the target's tokenizer, and a context as long as `data.seq_len`"));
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
                "give it a context as long as `data.seq_len` for each request, and no lower limit on answers",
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
