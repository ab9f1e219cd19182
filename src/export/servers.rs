//! The programs that decode with a draft. Each declares which drafts it loads, and how it is started.

use serde_json::json;

use crate::models::{BaseModel, DraftMethod, Drafting, HiddenLayer};

/// What decides whether a program can use a draft.
pub struct Draft<'a> {
    pub method: DraftMethod,
    pub drafting: Drafting,
    pub has_draft_vocabulary: bool,
    /// How many tokens it is to propose in a round.
    pub draft_tokens: usize,
    pub target: &'a BaseModel,
    /// What stands for the target in a command.
    pub target_argument: &'a str,
}

pub trait Server: Sync {
    fn name(&self) -> &'static str;
    /// How many tokens the draft proposes there. A server gives DFlash a block of just that size, so it gets a whole one.
    fn draft_tokens(&self, draft: &Draft) -> usize {
        if matches!(draft.method, DraftMethod::Dflash { .. }) {
            draft.drafting.usual
        } else {
            draft.draft_tokens
        }
    }
    /// In Markdown, how it uses the draft in `THIS_FOLDER`; or why it cannot.
    fn usage(&self, draft: &Draft) -> Result<String, &'static str>;
}

pub static SERVERS: [&dyn Server; 3] = [&Transformers, &Vllm, &Sglang];

const OTHER_METHOD: &str = "it does not load this kind of draft";

const IGNORES_VOCABULARY: &str = "it would ignore the draft vocabulary that this draft was trained with";

/// What both servers need of the target of a draft that reads its hidden states.
fn check_target(draft: &Draft) -> Result<(), &'static str> {
    if draft.target.audio.is_some() || draft.target.decoder.learned_positions {
        return Err("it does not give drafts the hidden states of this family of targets");
    }
    let layers = &draft.drafting.target_layers;
    if (1..layers.len()).any(|index| layers[..index].contains(&layers[index])) {
        return Err("it gives a draft each target layer only once");
    }
    Ok(())
}

struct Vllm;

impl Server for Vllm {
    fn name(&self) -> &'static str {
        "vLLM"
    }

    fn usage(&self, draft: &Draft) -> Result<String, &'static str> {
        let method = match draft.method {
            DraftMethod::Eagle3 { .. } => "eagle3",
            DraftMethod::Dflash { .. } => "dflash",
            DraftMethod::Standalone => {
                return Err(match &draft.target.audio {
                    None => OTHER_METHOD,
                    Some(audio) if audio.token().is_none() => "it gives a draft no audio",
                    Some(_) => {
                        "it gives a draft no audio, and maps only Mistral's own names of Voxtral's tensors"
                    }
                });
            }
            _ => return Err(OTHER_METHOD),
        };
        check_target(draft)?;
        let config = json!({ "method": method, "model": "THIS_FOLDER", "num_speculative_tokens": self.draft_tokens(draft) });
        Ok(format!("```sh\nvllm serve {} --speculative-config '{config}'\n```", draft.target_argument))
    }
}

struct Sglang;

impl Server for Sglang {
    fn name(&self) -> &'static str {
        "SGLang"
    }

    fn usage(&self, draft: &Draft) -> Result<String, &'static str> {
        let steps = self.draft_tokens(draft);
        let (algorithm, options) = match draft.method {
            DraftMethod::Eagle3 { norm_before_residual: true } => {
                return Err("it does not implement `norm_before_residual`");
            }
            DraftMethod::Eagle3 { .. } => {
                let tree = format!("--speculative-eagle-topk 1 --speculative-num-draft-tokens {}", steps + 1);
                ("EAGLE3", format!("--speculative-num-steps {steps} \\\n  {tree}"))
            }
            DraftMethod::Dflash { .. } if draft.has_draft_vocabulary => return Err(IGNORES_VOCABULARY),
            DraftMethod::Dflash { block_size } => {
                ("DFLASH", format!("--speculative-num-draft-tokens {block_size}"))
            }
            _ => return Err(OTHER_METHOD),
        };
        check_target(draft)?;
        if draft.drafting.target_layers.contains(&HiddenLayer::After(draft.target.decoder.layers.len() - 1)) {
            return Err("it cannot give a draft the output of the target's last layer");
        }
        Ok(format!(
            "```sh\npython -m sglang.launch_server --model-path {} --speculative-algorithm {algorithm} \\\n  \
             --speculative-draft-model-path THIS_FOLDER {options}\n```",
            draft.target_argument
        ))
    }
}

struct Transformers;

const WHISPER: &str = r#"```python
draft = AutoModelForCausalLM.from_pretrained("THIS_FOLDER")
ids = target.generate(**inputs, language="en", assistant_model=draft)
```"#;

const VOXTRAL: &str = r#"`generate` gives an assistant no audio, so a hook must. `inputs` come from `apply_transcription_request`.

```python
draft = VoxtralForConditionalGeneration.from_pretrained("THIS_FOLDER", dtype=target.dtype)

def give_audio(module, args, kwargs):
    if kwargs["input_ids"].shape[1] >= inputs.input_ids.shape[1]:
        kwargs["input_features"] = inputs.input_features

draft.register_forward_pre_hook(give_audio, with_kwargs=True)
ids = target.generate(**inputs, assistant_model=draft, max_new_tokens=200)
```"#;

impl Server for Transformers {
    fn name(&self) -> &'static str {
        "transformers"
    }

    fn usage(&self, draft: &Draft) -> Result<String, &'static str> {
        if draft.method != DraftMethod::Standalone {
            return Err(OTHER_METHOD);
        } else if draft.has_draft_vocabulary {
            return Err(IGNORES_VOCABULARY);
        }
        let usage = match &draft.target.audio {
            None => "Pass it to `generate` as `assistant_model`.",
            Some(audio) if audio.token().is_none() => WHISPER,
            Some(_) => VOXTRAL,
        };
        Ok(format!(
            "{usage}\n\nIn the draft's `generation_config`, set `num_assistant_tokens={}`, \
             `num_assistant_tokens_schedule=\"constant\"` and `assistant_confidence_threshold=0`.",
            draft.draft_tokens
        ))
    }
}
