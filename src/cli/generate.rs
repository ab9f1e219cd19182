//! `runner generate`

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use serde_json::json;

use super::{names, prompts};
use crate::data::audio;
use crate::data::tokenizer::Conversation;
use crate::data::{Dataset, Sample};
use crate::error::{Error, Result};
use crate::generate::{Completion, Engine, Generator};
use crate::graph::Environment;
use crate::models::{
    AudioProcessor, AudioPrompt, BaseModel, CONFIDENCE, LogitsSettings, ModelPlan, WeightPrecision,
};
use crate::monitor::Unit;
use crate::ops::{self, Backend};
use crate::random::Key;

#[derive(Args)]
#[command(group = ArgGroup::new("input").required(true))]
pub struct GenerateArguments {
    /// A model folder, a Hugging Face Hub id, a run (even one in progress), a checkpoint, a sweep or a recipe
    model: String,
    /// A draft model for speculative decoding. It changes the speed, not the output distribution
    #[arg(long, value_name = "DIR")]
    draft: Option<String>,
    /// Draft tokens per verification step [default: 4, or a whole DFlash block]
    #[arg(long, value_name = "K", requires = "draft", value_parser = clap::value_parser!(u16).range(1..=256))]
    draft_tokens: Option<u16>,
    /// A DSpark draft stops at the first token whose confidence is below this
    #[arg(long, value_name = "P", requires = "draft", default_value_t = 0.0, value_parser = prompts::fraction)]
    min_confidence: f32,
    /// A user message. The model's chat template is applied, if it has one
    #[arg(long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file of prompts: `.txt` with one prompt per line, or JSONL, CSV, Parquet, etc.
    #[arg(long, value_name = "FILE", group = "input")]
    prompts: Option<PathBuf>,
    /// The column of --prompts that holds the prompt, as text or as chat messages
    #[arg(long, value_name = "C", default_value = "prompt", requires = "prompts")]
    prompt_column: String,
    /// Do not apply the chat template
    #[arg(long, conflicts_with_all = ["ids", "audio"])]
    raw: bool,
    /// An audio file, such as WAV, FLAC, MP3 or Ogg, to transcribe with a Whisper or Voxtral model
    #[arg(long, value_name = "FILE", group = "input")]
    audio: Option<PathBuf>,
    /// The language of --audio, or `auto`
    #[arg(long, value_name = "CODE", default_value = "en", conflicts_with_all = ["prompt", "prompts", "ids"])]
    language: String,
    /// The prompt as token ids, such as 1,2,3
    #[arg(long, group = "input", value_delimiter = ',', value_parser = |id: &str| id.trim().parse::<u32>())]
    ids: Option<Vec<u32>>,
    /// The maximum number of tokens to generate
    #[arg(long, value_name = "N", default_value_t = 128)]
    max_new_tokens: usize,
    /// The sampling temperature; 0 is greedy decoding
    #[arg(long, value_name = "T", default_value_t = 0.0, value_parser = prompts::temperature)]
    temperature: f32,
    /// Top-p (nucleus) sampling [default: from the model's generation_config.json]
    #[arg(long, value_name = "P", value_parser = top_p)]
    top_p: Option<f64>,
    /// Top-k sampling; 0 turns it off [default: from the model's generation_config.json]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Ignore the penalties, suppressed tokens, top-k and top-p in the model's generation_config.json
    #[arg(long)]
    no_generation_config: bool,
    /// The random seed for sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// `int8` quantizes the model's weights: faster on a CPU, but a few tokens change
    #[arg(long, value_enum, default_value_t)]
    precision: WeightPrecision,
    /// `auto`, `cpu`, `cuda` or `cuda:N`. A GPU computes in bf16
    #[arg(long, default_value = "auto")]
    device: String,
    /// Print one line of JSON per prompt: `prompt_ids`, `ids`, `text` and, with a draft, `rounds`
    #[arg(long)]
    json: bool,
}

fn top_p(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&value| value > 0.0 && value <= 1.0).ok_or("it must be a number > 0 and ≤ 1")
}

enum Input<'a> {
    Tokens(Vec<Vec<u32>>),
    Clip { model: &'a BaseModel, prompt: AudioPrompt, samples: Vec<f32> },
}

impl GenerateArguments {
    pub fn execute(self, environment: &Environment) -> Result<String> {
        let store = &environment.store;
        ops::set_threads(None);
        let (model, _kept) = names::model(&self.model, environment)?;
        let named_draft = self.draft.as_ref().map(|name| names::model(name, environment)).transpose()?;
        let plan = ModelPlan::for_decoding(store, &model, self.precision)?;
        let draft = named_draft.as_ref().map(|(name, _)| {
            let no_base = || Error::input("a recurrent model cannot verify a draft").hint("remove `--draft`");
            ModelPlan::exported(store, name, Some(plan.spec.base().ok_or_else(no_base)?), None)
        });
        let draft = draft.transpose()?;
        let input = self.input(&plan, draft.as_ref())?;
        let generation = plan.spec.generation();
        let logits = match self.no_generation_config {
            true => LogitsSettings::default(),
            false => generation.logits_settings("--no-generation-config")?,
        };
        if self.temperature == 0.0 && (self.top_p.is_some() || self.top_k.is_some()) {
            store.monitor.warn("--top-p and --top-k do nothing in greedy decoding: set --temperature");
        }
        if self.min_confidence > 0.0
            && draft.as_ref().is_none_or(|draft| !draft.spec.outputs().contains(&CONFIDENCE))
        {
            return Err(Error::input("the draft has no confidence head").hint("remove --min-confidence"));
        }
        let backend = Backend::choose(&self.device, None)?;
        backend.open(store)?;
        let model = plan
            .load(&backend)?
            .causal_lm()
            .expect("a model that needs a target was refused when it was planned");
        let engine =
            Engine::new(model, &generation.stop_tokens, logits.overridden(self.top_p, self.top_k, None));
        let prompts: Vec<Sample> = match input {
            Input::Tokens(each) => each.into_iter().map(Sample::unlabelled).collect(),
            Input::Clip { model, prompt, samples } => {
                vec![AudioProcessor::load(model, &backend)?.prompt(&prompt, &samples, &*engine.model)?]
            }
        };
        let drafter = draft.as_ref().map(|draft| draft.load(&backend)).transpose()?;
        let asked = self.draft_tokens.map(Into::into);
        let generator = Generator {
            draft: drafter.as_deref().map(|draft| (draft, draft.drafting().count(asked, &store.monitor))),
            min_confidence: self.min_confidence,
            temperature: self.temperature,
            ..engine.generator(self.max_new_tokens, Key::new(self.seed), &store.monitor)
        };
        let mut printed = Vec::new();
        let task = (prompts.len() > 1)
            .then(|| store.monitor.task("generating answers", Unit::Items, 0, prompts.len() as u64));
        let progress = |done| {
            if let Some(task) = &task {
                task.advance(done);
            }
        };
        generator.answer_all(
            &environment.ranks,
            &Dataset::new(prompts),
            0,
            &progress,
            |prompts, completions| {
                for (prompt, completion) in prompts.iter().zip(completions) {
                    printed.push(self.format_completion(&plan, &generator, prompt, completion)?);
                }
                Ok(())
            },
        )?;
        Ok(printed.join(if self.json { "" } else { "\n" }))
    }

    fn format_completion(
        &self,
        plan: &ModelPlan,
        generator: &Generator,
        prompt: &Sample,
        completion: Completion,
    ) -> Result<String> {
        let (Completion { ids, rounds, times, .. }, draft) = (completion, generator.draft);
        let (monitor, generation) = (generator.monitor, plan.spec.generation());
        if prompt.tokens.len() + ids.len() == generator.max_length && ids.len() < self.max_new_tokens {
            monitor.warn(format!(
                "the answer was cut off at the model's context of {} tokens",
                generator.max_length
            ));
        }
        if let ([first, .., last], None) = (&times[..], &self.prompts) {
            let rate = (ids.len() - 1) as f64 / (last - first);
            let acceptance = draft
                .as_ref()
                .map(|_| format!(", acceptance length {:.2}", (ids.len() - 1) as f64 / rounds.len() as f64));
            monitor.note(format!(
                "{} tokens, {rate:.1} tokens/s after the prefill{}",
                ids.len(),
                acceptance.unwrap_or_default()
            ));
        }
        let text_ids = generation.text_ids(&ids);
        let text = plan.spec.files().tokenizer()?.map(|tokenizer| tokenizer.decode(&text_ids)).transpose()?;
        if !self.json {
            return Ok(
                text.unwrap_or_else(|| ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",")) + "\n"
            );
        }
        let mut line = json!({ "prompt_ids": prompt.tokens, "ids": ids });
        if let Some(text) = text {
            line["text"] = text.into();
        }
        if draft.is_some() {
            line["rounds"] = json!(rounds);
        }
        Ok(format!("{line}\n"))
    }

    /// Reads and validates the prompt, before any weights are loaded.
    fn input<'a>(&self, plan: &'a ModelPlan, draft: Option<&ModelPlan>) -> Result<Input<'a>> {
        if let Some(clip) = &self.audio {
            let model = plan.spec.base().ok_or_else(|| Error::input("a recurrent model takes no audio"))?;
            let samples = audio::read_clip(clip)?;
            let prompt = model.audio_prompt(audio::language(&self.language)?.as_deref())?;
            model.check_clip(&prompt, samples.len()).map_err(|error| error.within(clip.display()))?;
            if let Some(draft) = draft {
                draft.spec.check_audio(model.require_audio()?).map_err(|error| error.within("--draft"))?;
            }
            return Ok(Input::Clip { model, prompt, samples });
        } else if [plan].into_iter().chain(draft).any(|plan| plan.spec.has_cross_attention()) {
            return Err(Error::input("a Whisper model needs audio, and takes no text prompt")
                .hint("pass an audio file with --audio"));
        }
        let tokens = |conversation: &Conversation| prompts::tokens(plan, conversation, self.raw);
        let each = match (&self.prompts, &self.prompt) {
            (Some(file), _) => {
                let all =
                    prompts::read(&plan.spec.files().source.store, file, &self.prompt_column, usize::MAX)?;
                all.iter()
                    .map(|(place, own)| tokens(own).map_err(|error| error.within(place)))
                    .collect::<Result<_>>()?
            }
            (_, Some(text)) => vec![tokens(&Conversation::asking(text))?],
            _ => vec![prompts::checked(plan, self.ids.clone().unwrap_or_default())?],
        };
        Ok(Input::Tokens(each))
    }
}
