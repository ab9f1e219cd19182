//! The programs that decode with a draft. Each declares which drafts it loads, and how it is started.

use std::sync::Arc;

use serde_json::json;

use super::config::ServerName;
use super::gguf;
use crate::error::{Error, Result};
use crate::models::{BaseModel, DraftMethod, HiddenLayer, ModelPlan};

/// A draft and its target, as a server would be given them.
pub struct Draft<'a> {
    pub model: &'a ModelPlan,
    /// The number of tokens to propose in each round.
    pub draft_tokens: usize,
    pub target: &'a Arc<BaseModel>,
    /// The target's hub id, or a placeholder for its path.
    pub target_argument: &'a str,
}

impl Draft<'_> {
    fn method(&self) -> DraftMethod {
        self.model.spec.method()
    }

    fn check_whole_vocabulary(&self) -> Result<()> {
        if self.model.vocabulary_size.is_none() {
            return Ok(());
        }
        Err(Error::input("it does not support a reduced draft vocabulary for this kind of draft")
            .hint("remove `draft_vocab_size`")
            .key("model.draft_vocab_size"))
    }

    /// What vLLM and SGLang both need.
    fn check_for_gpu_servers(&self) -> Result<()> {
        let target_error = |why: &str| Err(Error::input(why).hint("use another target").key("target.source"));
        let layers = self.model.spec.drafting().target_layers;
        let config = self.model.spec.config();
        let width = self.target.decoder.hidden_size as u64;
        let is_llama = config["model_type"] == "llama";
        let is_gemma3 =
            self.target.config["model_type"].as_str().is_some_and(|name| name.starts_with("gemma3"));
        let has_repeated_layer = (1..layers.len()).any(|index| layers[..index].contains(&layers[index]));
        if self.method() == DraftMethod::Own {
            Err(unsupported_architecture())
        } else if self.method() == DraftMethod::Standalone {
            match &self.target.audio {
                Some(_) => target_error("it does not pass audio to a draft model"),
                None if self.model.spec.dimensions().vocab_size != self.target.decoder.vocab_size => {
                    Err(Error::input("it needs the draft and the target to have the same `vocab_size`")
                        .key("model.source"))
                }
                None if self.target.decoder.layers.iter().any(|layer| layer.attention().is_none()) => {
                    Err(Error::input("it does not support a pruned draft for a target with recurrent layers")
                        .hint("use `kind = \"eagle3\"`")
                        .key("model.kind"))
                }
                None => self.check_whole_vocabulary(),
            }
        } else if self.target.audio.is_some() || self.target.decoder.learned_positions || is_gemma3 {
            target_error("it cannot pass hidden states to a draft from this family of target models")
        } else if is_llama
            && config["num_attention_heads"].as_u64().is_some_and(|heads| !width.is_multiple_of(heads))
        {
            Err(Error::input(format!(
                "it loads EAGLE-3 as a Llama, so `num_attention_heads` must divide the hidden size, {width}"
            ))
            .hint("set `num_attention_heads`")
            .key("model.num_attention_heads"))
        } else if has_repeated_layer {
            Err(target_layers_error("it cannot pass the same target layer to a draft twice"))
        } else {
            Ok(())
        }
    }
}

pub trait Server: Sync {
    fn name(&self) -> &'static str;
    /// The draft length to run with. Servers use it as the block size of DFlash and DSpark, so those get their full
    /// block.
    fn draft_tokens(&self, draft: &Draft) -> usize {
        if matches!(draft.method(), DraftMethod::Dflash { .. } | DraftMethod::Dspark { .. }) {
            draft.model.spec.drafting().usual
        } else {
            draft.draft_tokens
        }
    }
    /// Markdown instructions for using the draft in `THIS_FOLDER`. The error says why the server cannot, and names
    /// the recipe key at fault.
    fn usage(&self, draft: &Draft) -> Result<String>;
    /// Refuses a model without a target if the server cannot load it.
    fn check_model(&self, model: &ModelPlan) -> Result<()> {
        if model.spec.method() == DraftMethod::Standalone { Ok(()) } else { Err(unsupported_architecture()) }
    }
}

pub static SERVERS: [&dyn Server; 4] = [&Transformers, &Vllm, &Sglang, &LlamaCpp];

/// Refuses a model that one of these servers could not load.
pub fn check_served(names: &[ServerName], model: &ModelPlan, target: Option<&Arc<BaseModel>>) -> Result<()> {
    for name in names {
        let server: &dyn Server = match name {
            ServerName::Vllm => &Vllm,
            ServerName::Sglang => &Sglang,
            ServerName::LlamaCpp => &LlamaCpp,
        };
        let outcome = match target {
            Some(target) => {
                server.usage(&Draft { model, draft_tokens: 1, target, target_argument: "" }).map(drop)
            }
            None => server.check_model(model),
        };
        outcome.map_err(|error| {
            let error = error.within(format!("{} could not load this model", server.name()));
            let or = if error.0.hint.is_some() { "or " } else { "" };
            error
                .also(format!("{or}remove {} from `export.serve_with`", json!(name)))
                .key("export.serve_with")
        })?;
    }
    Ok(())
}

fn unsupported_architecture() -> Error {
    Error::input("it does not support this model architecture")
        .hint("choose another `kind`")
        .key("model.kind")
}

fn target_layers_error(why: &str) -> Error {
    Error::input(why).hint("choose other `target_layers`").key("model.target_layers")
}

struct Vllm;

impl Server for Vllm {
    fn name(&self) -> &'static str {
        "vLLM"
    }

    fn usage(&self, draft: &Draft) -> Result<String> {
        draft.check_for_gpu_servers()?;
        let method = match draft.method() {
            DraftMethod::Eagle3 { .. } => "eagle3",
            DraftMethod::Dflash { .. } => "dflash",
            DraftMethod::Dspark { .. } => "dspark",
            _ => "draft_model",
        };
        let config = json!({ "method": method, "model": "THIS_FOLDER", "num_speculative_tokens": self.draft_tokens(draft) });
        Ok(format!("```sh\nvllm serve {} --speculative-config '{config}'\n```", draft.target_argument))
    }
}

struct Sglang;

impl Server for Sglang {
    fn name(&self) -> &'static str {
        "SGLang"
    }

    fn usage(&self, draft: &Draft) -> Result<String> {
        draft.check_for_gpu_servers()?;
        let last = HiddenLayer::After(draft.target.decoder.layers.len() - 1);
        if draft.model.spec.drafting().target_layers.contains(&last) {
            return Err(target_layers_error(
                "it cannot pass the output of the target's last layer to a draft",
            ));
        }
        let steps = self.draft_tokens(draft);
        let chain = format!(
            "--speculative-num-steps {steps} \\\n  --speculative-eagle-topk 1 --speculative-num-draft-tokens {}",
            steps + 1
        );
        let (algorithm, options) = match draft.method() {
            DraftMethod::Eagle3 { norm_before_residual: true } => {
                return Err(Error::input("it does not implement `norm_before_residual`").key("model.init"));
            }
            DraftMethod::Eagle3 { .. } => ("EAGLE3", chain),
            DraftMethod::Dflash { .. } | DraftMethod::Dspark { .. }
                if draft.target.config["model_type"] == "qwen2" =>
            {
                return Err(Error::input(
                    "it cannot pass the hidden states of a Qwen2 target to a DFlash or DSpark draft",
                )
                .hint("use `kind = \"eagle3\"`")
                .key("model.kind"));
            }
            DraftMethod::Dflash { block_size } => {
                draft.check_whole_vocabulary()?;
                ("DFLASH", format!("--speculative-num-draft-tokens {block_size}"))
            }
            DraftMethod::Dspark { .. } => {
                draft.check_whole_vocabulary()?;
                ("DSPARK", format!("--speculative-dspark-block-size {steps}"))
            }
            _ => ("STANDALONE", chain),
        };
        Ok(format!(
            "```sh\npython -m sglang.launch_server --model-path {} --speculative-algorithm {algorithm} \\\n  \
             --speculative-draft-model-path THIS_FOLDER {options}\n```",
            draft.target_argument
        ))
    }
}

struct LlamaCpp;

impl Server for LlamaCpp {
    fn name(&self) -> &'static str {
        "llama.cpp"
    }

    fn usage(&self, draft: &Draft) -> Result<String> {
        gguf::check(&ModelPlan::of_base(draft.target)?)
            .map_err(|error| error.within("the target").key("target.source"))?;
        gguf::check(draft.model)?;
        let kind = match draft.method() {
            DraftMethod::Eagle3 { .. } => "eagle3",
            DraftMethod::Dflash { .. } => "dflash",
            DraftMethod::Dspark { .. } => "dspark",
            _ => "simple",
        };
        let target = draft.target_argument;
        Ok(format!(
            "Convert both models to GGUF with runner, then start the server.\n\n\
             ```sh\nrunner export {target} --format gguf --out target.gguf\n\
             runner export THIS_FOLDER --format gguf --target {target} --out draft.gguf\n\
             llama-server -m target.gguf -md draft.gguf --spec-type draft-{kind} --spec-draft-n-max {} --metrics\n```",
            self.draft_tokens(draft)
        ))
    }

    fn check_model(&self, model: &ModelPlan) -> Result<()> {
        gguf::check(model)
    }
}

struct Transformers;

const LOAD_TEXT: &str = r#"```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("TARGET")
target = AutoModelForCausalLM.from_pretrained("TARGET")
draft = AutoModelForCausalLM.from_pretrained("THIS_FOLDER")"#;

const GENERATE_TEXT: &str = r#"inputs = tokenizer("...", return_tensors="pt")
ids = target.generate(**inputs, assistant_model=draft, max_new_tokens=200)
```"#;

const LOAD_WHISPER: &str = r#"`inputs` below is what the target's `WhisperProcessor` returns for your audio.

```python
from transformers import AutoModelForCausalLM, WhisperForConditionalGeneration

target = WhisperForConditionalGeneration.from_pretrained("TARGET")
draft = AutoModelForCausalLM.from_pretrained("THIS_FOLDER")"#;

const GENERATE_WHISPER: &str = r#"ids = target.generate(**inputs, language="en", assistant_model=draft)
```"#;

const LOAD_VOXTRAL: &str = r#"`inputs` below is what `apply_transcription_request` of the target's processor returns for your audio.
`generate` does not pass audio to an assistant model, so a hook does that.

```python
from transformers import VoxtralForConditionalGeneration

target = VoxtralForConditionalGeneration.from_pretrained("TARGET")
draft = VoxtralForConditionalGeneration.from_pretrained("THIS_FOLDER", dtype=target.dtype)"#;

const GENERATE_VOXTRAL: &str = r#"def pass_audio(module, args, kwargs):
    if kwargs["input_ids"].shape[1] >= inputs.input_ids.shape[1]:
        kwargs["input_features"] = inputs.input_features

draft.register_forward_pre_hook(pass_audio, with_kwargs=True)
ids = target.generate(**inputs, assistant_model=draft, max_new_tokens=200)
```"#;

impl Server for Transformers {
    fn name(&self) -> &'static str {
        "transformers"
    }

    fn usage(&self, draft: &Draft) -> Result<String> {
        self.check_model(draft.model)?;
        draft.check_whole_vocabulary()?;
        let (load, generate) = match &draft.target.audio {
            None => (LOAD_TEXT, GENERATE_TEXT),
            Some(audio) if audio.token().is_none() => (LOAD_WHISPER, GENERATE_WHISPER),
            Some(_) => (LOAD_VOXTRAL, GENERATE_VOXTRAL),
        };
        Ok(format!(
            "{}\n\
             draft.generation_config.num_assistant_tokens = {}\n\
             draft.generation_config.num_assistant_tokens_schedule = \"constant\"\n\
             draft.generation_config.assistant_confidence_threshold = 0\n\n\
             {generate}",
            load.replace("TARGET", draft.target_argument),
            draft.draft_tokens
        ))
    }
}
