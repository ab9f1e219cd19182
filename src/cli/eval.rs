//! `runner eval`

use std::path::PathBuf;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value, json};

use super::output::table;
use super::{names, prompts};
use crate::data::Sample;
use crate::data::tokenizer::Conversation;
use crate::error::{Error, Result};
use crate::eval::gains::{self, Gain, ServedModel};
use crate::generate::{Engine, Generator};
use crate::graph::Environment;
use crate::io::server::ServerConfig;
use crate::models::{CONFIDENCE, LogitsSettings, Model, ModelPlan, WeightPrecision};
use crate::monitor::Monitor;
use crate::ops::{self, Backend};
use crate::random::Key;
use crate::redact;

/// The `--draft` value that selects prompt lookup (n-gram) decoding.
const NGRAM: &str = "ngram";
const LOOKUP_TOKENS: usize = 4;

fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

#[derive(Args)]
pub struct EvalArguments {
    /// The target model: a model folder, a Hugging Face Hub id, a run or a recipe
    #[arg(required_unless_present = "server")]
    target: Option<String>,
    /// A draft model (folder, Hub id or run), or `ngram` for prompt lookup. Repeat it to compare drafts
    #[arg(long, value_name = "DIR", default_value = NGRAM)]
    draft: Vec<String>,
    /// Prompt files, measured separately: `.txt` with one prompt per line, or JSONL, CSV, Parquet, etc.
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    prompts: Vec<PathBuf>,
    /// The column that holds the prompt, as text or as chat messages
    #[arg(long, value_name = "C", default_value = "prompt")]
    prompt_column: String,
    /// Use only the first N prompts of each file
    #[arg(long, value_name = "N", value_parser = up_to(u32::MAX.into()))]
    limit: Option<usize>,
    /// Do not apply the chat template
    #[arg(long)]
    raw: bool,
    /// Draft tokens per verification step; each value is measured [default: 4, or a whole DFlash block]
    #[arg(long, value_name = "K,...", value_delimiter = ',', value_parser = up_to(256))]
    draft_tokens: Vec<usize>,
    /// A DSpark draft stops at the first token whose confidence is below this
    #[arg(long, value_name = "P", default_value_t = 0.0, value_parser = prompts::fraction)]
    min_confidence: f32,
    /// The batch sizes to measure
    #[arg(long, value_name = "B,...", value_delimiter = ',', default_value = "1", value_parser = up_to(1024))]
    batch_sizes: Vec<usize>,
    /// The maximum number of tokens to generate per prompt
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = up_to(1 << 20))]
    max_new_tokens: usize,
    /// The sampling temperature; 0 is greedy decoding
    #[arg(long, value_name = "T", default_value_t = 0.0, value_parser = prompts::temperature)]
    temperature: f32,
    /// The random seed for sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Ignore the penalties, suppressed tokens, top-k and top-p in the target's generation_config.json
    #[arg(long)]
    no_generation_config: bool,
    /// `int8` quantizes the target's weights: faster on a CPU, but a few tokens change
    #[arg(long, value_enum, default_value_t)]
    precision: WeightPrecision,
    /// `auto`, `cpu`, `cuda` or `cuda:N`. A GPU computes in bf16
    #[arg(long, default_value = "auto")]
    device: String,
    /// Instead, measure a vLLM or llama.cpp server that runs with a draft, such as http://127.0.0.1:8080
    #[arg(long, value_name = "URL", conflicts_with_all = ["target", "draft", "draft_tokens", "batch_sizes", "device", "precision", "min_confidence", "no_generation_config"])]
    server: Option<String>,
    /// A server with the same model and no draft, to measure the speed-up against
    #[arg(long, value_name = "URL", conflicts_with = "target")]
    baseline: Option<String>,
    /// With --server, the numbers of concurrent requests to measure
    #[arg(long, value_name = "C,...", value_delimiter = ',', default_value = "1", value_parser = up_to(1024), conflicts_with = "target")]
    concurrency: Vec<usize>,
    /// The environment variable that holds the API key for --server
    #[arg(long, value_name = "NAME", conflicts_with = "target")]
    api_key_env: Option<String>,
    /// The environment variable that holds the API key for --baseline
    #[arg(long, value_name = "NAME", requires = "baseline")]
    baseline_api_key_env: Option<String>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    draft: String,
    prompts: String,
    draft_tokens: Option<usize>,
    batch_size: usize,
    /// That of the target's weights. Unknown for a server.
    precision: Option<WeightPrecision>,
    #[serde(flatten)]
    gain: Gain,
}

impl Row {
    fn cells(&self) -> Vec<String> {
        let Gain { acceptance_length, acceptance_length_error, speedup, speedup_error, tokens_per_second } =
            self.gain;
        let with_error = |value: Option<f64>, error: Option<f64>| {
            let error = error.map(|error| format!(" ± {error:.2}")).unwrap_or_default();
            value.map_or("-".into(), |value| format!("{value:.2}{error}"))
        };
        vec![
            self.draft.clone(),
            self.prompts.clone(),
            self.draft_tokens.map_or("-".into(), |count| count.to_string()),
            self.batch_size.to_string(),
            with_error(acceptance_length, acceptance_length_error),
            with_error(speedup, speedup_error),
            tokens_per_second.map_or("-".into(), |rate| format!("{rate:.1}")),
        ]
    }
}

/// A file's name, and its prompts, each with its location in the file for error messages.
type PromptSet = (String, Vec<(String, Conversation)>);

impl EvalArguments {
    pub fn execute(self, environment: &Environment) -> Result<String> {
        let monitor = &environment.store.monitor;
        let sizes = if self.server.is_some() { &self.concurrency } else { &self.batch_sizes };
        let sizes = Vec::from_iter(sizes.iter().copied().unique());
        let mut sets: Vec<PromptSet> = Vec::new();
        for file in &self.prompts {
            let own = prompts::read(
                &environment.store,
                file,
                &self.prompt_column,
                self.limit.unwrap_or(usize::MAX),
            )?;
            if let Some(size) = sizes.iter().find(|&&size| size > own.len()) {
                monitor.warn(format!(
                    "{} has only {} prompts, which do not fill a batch of {size}",
                    file.display(),
                    own.len()
                ));
            }
            sets.push((redact::shown(&file.to_string_lossy()), own));
        }
        let rows = match (&self.server, &self.target) {
            (Some(url), _) => self.measure_server(url, &sets, &sizes, monitor)?,
            (_, target) => {
                self.measure_here(target.as_deref().unwrap_or_default(), &sets, &sizes, environment)?
            }
        };
        if self.json {
            return Ok(format!("{:#}\n", json!(rows)));
        }
        let header =
            ["draft", "prompts", "draft tokens", "batch size", "acceptance length", "speed-up", "tokens/s"];
        let advice = match &self.server {
            Some(_) if self.baseline.is_none() => {
                " The speed-up needs --baseline, a server without the draft."
            }
            None if !self.draft.iter().any(|name| name == NGRAM) => {
                " Add `--draft ngram` to compare with prompt lookup, which needs no training."
            }
            _ => "",
        };
        Ok(format!(
            "{}± is a standard error.{advice}\n",
            table(header.map(String::from), rows.iter().map(Row::cells))
        ))
    }

    /// The values of `--draft-tokens` to measure, each capped at what the draft supports.
    fn counts(&self, draft: Option<&dyn Model>, monitor: &Monitor) -> Vec<usize> {
        let asked = if self.draft_tokens.is_empty() {
            vec![None]
        } else {
            self.draft_tokens.iter().copied().map(Some).collect()
        };
        let count = |asked: Option<usize>| {
            draft.map_or(asked.unwrap_or(LOOKUP_TOKENS), |own| own.drafting().count(asked, monitor))
        };
        asked.into_iter().map(count).unique().collect()
    }

    fn measure_here(
        &self,
        target: &str,
        sets: &[PromptSet],
        sizes: &[usize],
        environment: &Environment,
    ) -> Result<Vec<Row>> {
        let (store, monitor) = (&environment.store, &environment.store.monitor);
        ops::set_threads(None);
        let (name, _kept) = names::model(target, environment)?;
        let plan = ModelPlan::for_decoding(store, &name, self.precision)?;
        let base = plan.spec.base().filter(|_| !plan.spec.has_cross_attention()).ok_or_else(|| {
            Error::input(format!("{target} cannot be the target of `runner eval`")).hint(
                "use a decoder-only text model; measure a speech draft with [eval.speculative] in its recipe",
            )
        })?;
        let open = |name: &String| {
            let (folder, kept) = names::model(name, environment)?;
            Ok((ModelPlan::exported(store, &folder, Some(base), None)?, kept))
        };
        let named = Vec::from_iter(self.draft.iter().unique());
        let drafts = named.iter().map(|name| (*name != NGRAM).then(|| open(name)).transpose());
        let drafts: Vec<Option<(ModelPlan, _)>> = drafts.collect::<Result<_>>()?;
        let has_confidence_head = |number: usize| {
            drafts[number].as_ref().is_some_and(|(plan, _)| plan.spec.outputs().contains(&CONFIDENCE))
        };
        if self.min_confidence > 0.0 && !(0..drafts.len()).any(has_confidence_head) {
            return Err(Error::input("no draft has a confidence head").hint("remove --min-confidence"));
        }
        let tokenize = |(place, own): &(String, Conversation)| {
            prompts::tokens(&plan, own, self.raw).map(Sample::unlabelled).map_err(|error| error.within(place))
        };
        let samples: Vec<Vec<Sample>> =
            sets.iter().map(|(_, own)| own.iter().map(tokenize).collect()).collect::<Result<_>>()?;
        let logits = match self.no_generation_config {
            true => LogitsSettings::default(),
            false => base.generation.logits_settings("--no-generation-config")?,
        };

        let backend = Backend::choose(&self.device, None)?;
        backend.open(store)?;
        let engine =
            Engine::new(std::rc::Rc::new(base.load(&backend)?), &base.generation.stop_tokens, logits);
        let models =
            drafts.iter().map(|draft| draft.as_ref().map(|(plan, _)| plan.load(&backend)).transpose());
        let models: Vec<Option<Box<dyn Model>>> = models.collect::<Result<_>>()?;
        let plain = Generator {
            temperature: self.temperature,
            ..engine.generator(self.max_new_tokens, Key::new(self.seed), monitor)
        };
        let (mut labels, mut drafted) = (Vec::new(), Vec::new());
        for (number, model) in models.iter().enumerate() {
            for count in self.counts(model.as_deref(), monitor) {
                labels.push((number, count));
                drafted.push(Generator {
                    draft: model.as_deref().map(|own| (own, count)),
                    lookup_tokens: count,
                    min_confidence: if has_confidence_head(number) { self.min_confidence } else { 0.0 },
                    ..plain
                });
            }
        }
        let mut rows = Vec::new();
        for ((set, prompts), &batch_size) in samples.iter().enumerate().cartesian_product(sizes) {
            for (&(number, count), gain) in
                labels.iter().zip(gains::measure(plain, &drafted, prompts, batch_size)?)
            {
                let (draft, prompts) = (redact::shown(named[number]), sets[set].0.clone());
                rows.push((
                    (number, set, count),
                    Row {
                        draft,
                        prompts,
                        draft_tokens: Some(count),
                        batch_size,
                        precision: Some(self.precision),
                        gain,
                    },
                ));
            }
        }
        Ok(rows.into_iter().sorted_by_key(|(order, _)| *order).map(|(_, row)| row).collect())
    }

    /// The request body for one prompt. The server applies its own chat template.
    fn request(&self, number: usize, conversation: &Conversation) -> Value {
        let mut request = match self.raw {
            true => json!({ "prompt": prompts::raw_text(conversation) }),
            false => json!({ "messages": conversation.messages }),
        };
        if let Some(tools) = conversation.tools.as_ref().filter(|_| !self.raw) {
            request["tools"] = json!(tools);
        }
        if !conversation.kwargs.is_empty() && !self.raw {
            request["chat_template_kwargs"] = json!(conversation.kwargs);
        }
        request["max_tokens"] = self.max_new_tokens.into();
        request["temperature"] = self.temperature.into();
        request["seed"] = Key::new(self.seed).with(number).below(1 << 31).into();
        request
    }

    fn measure_server(
        &self,
        url: &str,
        sets: &[PromptSet],
        sizes: &[usize],
        monitor: &Monitor,
    ) -> Result<Vec<Row>> {
        let connect = |url: &str, key: &Option<String>| {
            ServedModel::connect(
                &ServerConfig { max_retries: 3, ..ServerConfig::at(url, key.clone()) },
                monitor,
            )
        };
        let drafted = connect(url, &self.api_key_env)?;
        let baseline =
            self.baseline.as_ref().map(|url| connect(url, &self.baseline_api_key_env)).transpose()?;
        let each = sets.iter().cartesian_product(sizes).map(|((name, prompts), &batch_size)| {
            let requests = Vec::from_iter(
                prompts.iter().enumerate().map(|(number, (_, own))| self.request(number, own)),
            );
            let (gain, draft_tokens) =
                gains::measure_served(&drafted, baseline.as_ref(), &requests, batch_size, monitor)?;
            Ok(Row {
                draft: drafted.server.name.clone(),
                prompts: name.clone(),
                draft_tokens,
                batch_size,
                precision: None,
                gain,
            })
        });
        each.collect()
    }
}
