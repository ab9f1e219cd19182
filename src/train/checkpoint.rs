//! Checkpoints: all that an exact resume needs, written atomically and checked before use.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use candle_core::Tensor;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::data::Position;
use crate::error::{Error, Result};
use crate::io::weights::{self, Pending};
use crate::io::{atomic, hash, text};
use crate::models::Vocabulary;
use crate::nn::RecurrentState;
use crate::ops::{Param, ParamSpec};
use crate::optim::{Ema, Optimizers};

const FORMAT: u32 = 1;
const STATE: &str = "state.json";
const WEIGHTS: &str = "weights.safetensors";
const OPTIMIZER: &str = "optimizer.safetensors";
const EMA_WEIGHTS: &str = "ema.safetensors";
const RECURRENT_STATE: &str = "carry.safetensors";
/// The folder of a run that holds them.
pub const CHECKPOINTS: &str = "checkpoints";
pub const BEST: &str = "best";

/// How far a run has come. It holds no timings, so that equal runs write equal bytes.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    pub step: u64,
    pub position: Position,
    pub smoothed_loss: Option<f64>,
    /// The step of the latest evaluation.
    pub evaluated: Option<u64>,
    pub best: Option<Best>,
    /// The lines of `metrics.jsonl` that lead up to here.
    pub log_lines: usize,
    /// The number of steps so far, as long as none has produced a gradient.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_steps: Option<u64>,
    /// The tokens of all steps so far, unless the run began in a release that did not count them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<u64>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Best {
    pub step: u64,
    /// The `[eval.best]` metric, negated if needed so that lower is better.
    pub cost: f64,
}

/// What the stored weights belong to. Frozen weights are not stored, but read from the source again.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub run: String,
    /// The hash of the source's files.
    pub source: String,
    pub layers: Vec<usize>,
    /// The hash of the tokenizer, for a model that is trained from scratch.
    pub tokenizer: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vocabulary: Option<Vocabulary>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct State {
    pub origin: Origin,
    pub progress: Progress,
    updates: u64,
    /// Each file's SHA-256.
    files: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Envelope {
    /// Of `state`.
    checksum: String,
    state: serde_json::Value,
}

pub struct Checkpoint {
    pub folder: PathBuf,
    pub state: State,
    /// Identifies its whole contents.
    pub checksum: String,
}

pub fn step_folder(run: &Path, step: u64) -> PathBuf {
    run.join(CHECKPOINTS).join(format!("step-{step:06}"))
}

/// The steps that a run has checkpoints of, the newest first.
pub fn steps(run: &Path) -> Vec<u64> {
    let names =
        fs::read_dir(run.join(CHECKPOINTS)).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let mut steps: Vec<u64> =
        names.filter_map(|name| name.to_str()?.strip_prefix("step-")?.parse().ok()).collect();
    steps.sort_unstable_by(|a, b| b.cmp(a));
    steps
}

/// The hashes by which another run's lock may refer to this checkpoint: those of its files, and its checksum.
pub fn hashes(folder: &Path) -> Vec<String> {
    let Ok(Envelope { checksum, state }) = text::read_json(&folder.join(STATE)) else { return Vec::new() };
    let files = state["files"].as_object().into_iter().flatten().filter_map(|(_, hash)| hash.as_str());
    files.map(String::from).chain([checksum]).collect()
}

fn weights_of(params: &[Param]) -> Result<Vec<(String, Tensor)>> {
    params
        .iter()
        .filter(|param| param.trains())
        .map(|param| Ok((param.name().into(), param.master()?.clone())))
        .collect()
}

fn ema_weights_of(ema: &Ema) -> Vec<(String, Tensor)> {
    ema.averages.iter().map(|(param, average)| (param.name().into(), average.clone())).collect()
}

impl Checkpoint {
    pub fn save(
        folder: &Path,
        origin: &Origin,
        progress: &Progress,
        params: &[Param],
        optimizers: &mut Optimizers,
        ema: Option<&Ema>,
        state: &RecurrentState,
    ) -> Result<()> {
        atomic::write_folder(folder, |folder| {
            let mut files = BTreeMap::new();
            let mut contents = vec![(WEIGHTS, weights_of(params)?), (OPTIMIZER, optimizers.state()?)];
            if let Some(ema) = ema {
                contents.push((EMA_WEIGHTS, ema_weights_of(ema)));
            }
            if !state.0.is_empty() {
                contents.push((RECURRENT_STATE, Vec::from_iter(state.0.clone())));
            }
            for (name, tensors) in contents {
                let tensors: Vec<Pending> =
                    tensors.into_iter().map(|(name, tensor)| Pending::ready(name, tensor)).collect();
                weights::write(&folder.join(name), &tensors)?;
                files.insert(name.into(), hash::of_file(&folder.join(name))?);
            }
            let state = json!(State {
                origin: origin.clone(),
                progress: progress.clone(),
                updates: optimizers.updates,
                files
            });
            atomic::write_json(
                &folder.join(STATE),
                &json!({ "format": FORMAT, "checksum": hash::of_json(&state), "state": state }),
            )
        })
    }

    /// Fails for a format that is too new. The inner result is an error if the checkpoint is damaged.
    pub fn inspect(folder: &Path) -> Result<Result<Self>> {
        text::check_format(&folder.join(STATE), FORMAT)?;
        Ok(Self::verify(folder)
            .map_err(|error| error.within(format!("the checkpoint {} is damaged", folder.display()))))
    }

    fn verify(folder: &Path) -> Result<Self> {
        let Envelope { checksum, state } = text::read_json(&folder.join(STATE))?;
        let mismatch = |name: &str| {
            Error::input(format!("{name} does not match its checksum")).hint("use an earlier checkpoint")
        };
        if hash::of_json(&state) != checksum {
            return Err(mismatch(STATE));
        }
        let state: State = text::from_json(&state)?;
        for name in [WEIGHTS, OPTIMIZER]
            .into_iter()
            .chain([EMA_WEIGHTS, RECURRENT_STATE].into_iter().filter(|name| state.files.contains_key(*name)))
        {
            if state.files.get(name) != Some(&hash::of_file(&folder.join(name))?) {
                return Err(mismatch(name));
            }
        }
        Ok(Self { folder: folder.into(), state, checksum })
    }

    /// Opens a checkpoint's folder, or the newest checkpoint in a run's folder.
    pub fn open(path: &Path) -> Result<Self> {
        let folder = steps(path).first().map_or(path.into(), |&step| step_folder(path, step));
        if ![STATE, WEIGHTS].iter().any(|name| folder.join(name).exists()) {
            return Err(Error::input(format!(
                "{} is neither a checkpoint nor a run that has one",
                path.display()
            ))
            .hint("name a folder such as results/NAME/ID/checkpoints/step-000050; a run has no checkpoints after `runner clean` or with `steps = 0`, so set `model.source` to its model/ instead"));
        }
        Self::inspect(&folder)?
    }

    /// Whether its folder still holds it. A live run replaces and removes its checkpoints.
    pub fn is_current(&self) -> bool {
        text::read_json::<Envelope>(&self.folder.join(STATE)).is_ok_and(|now| now.checksum == self.checksum)
    }

    /// Refuses weights that were trained as part of another model.
    pub fn check_compatible(&self, origin: &Origin, trained: &[ParamSpec]) -> Result<()> {
        let folder = self.folder.display();
        let ours = &self.state.origin;
        let stored: BTreeSet<String> = weights::list(&self.folder.join(WEIGHTS))?.into_keys().collect();
        let wanted: BTreeSet<String> = trained.iter().map(|spec| spec.name.clone()).collect();
        let problem = if ours.source != origin.source {
            format!(
                "{folder} was trained with other source files, model sizes or [lora] settings than the recipe's"
            )
        } else if ours
            .tokenizer
            .as_ref()
            .zip(origin.tokenizer.as_ref())
            .is_some_and(|(then, now)| then != now)
        {
            format!("{folder} was trained with another tokenizer, or on text with other characters")
        } else if ours.layers != origin.layers {
            format!("{folder} keeps the layers {:?}, and the recipe keeps {:?}", ours.layers, origin.layers)
        } else if ours.vocabulary != origin.vocabulary {
            format!("{folder} has a different `draft_vocab_size` from the recipe")
        } else if let Some(name) = stored.symmetric_difference(&wanted).next() {
            format!("{name} is trainable in only one of {folder} and the recipe")
        } else {
            return Ok(());
        };
        Err(Error::input(problem).hint(
            "to start a different model from it, export it and set `model.source` or `model.init` to the export",
        ))
    }

    pub fn recurrent_state(&self) -> Result<RecurrentState> {
        if !self.state.files.contains_key(RECURRENT_STATE) {
            return Ok(RecurrentState::default());
        }
        let stored = weights::list(&self.folder.join(RECURRENT_STATE))?;
        let tensors = stored.into_iter().map(|(name, stored)| Ok((name, stored.read()?)));
        tensors.collect::<Result<_>>().map(RecurrentState)
    }

    pub fn has_ema(&self) -> bool {
        self.state.files.contains_key(EMA_WEIGHTS)
    }

    /// Loads the trained weights into the model, or with `averaged` their EMA.
    pub fn restore_weights(&self, params: &[Param], averaged: bool) -> Result<()> {
        if averaged && !self.has_ema() {
            return Err(Error::input(format!("{} has no averaged (EMA) weights", self.folder.display()))
                .hint("its run had no [train.ema]"));
        }
        let trained: Vec<&Param> = params.iter().filter(|param| param.trains()).collect();
        self.restore(if averaged { EMA_WEIGHTS } else { WEIGHTS }, &weights_of(params)?, |index, value| {
            Ok(trained[index].set(&value)?)
        })
    }

    /// If the checkpoint has no EMA weights, `ema` stays as it was initialised.
    pub fn restore_ema(&self, ema: &Ema) -> Result<()> {
        if self.has_ema() { self.restore_in_place(EMA_WEIGHTS, &ema_weights_of(ema)) } else { Ok(()) }
    }

    fn restore_in_place(&self, file: &str, state: &[(String, Tensor)]) -> Result<()> {
        self.restore(file, state, |index, value| {
            Ok(state[index].1.slice_set(&value.to_device(state[index].1.device())?, 0, 0)?)
        })
    }

    pub fn restore_optimizers(&self, optimizers: &mut Optimizers) -> Result<()> {
        optimizers.updates = self.state.updates;
        self.restore_in_place(OPTIMIZER, &optimizers.state()?)
    }

    fn restore(
        &self,
        file: &str,
        wanted: &[(String, Tensor)],
        set: impl Fn(usize, Tensor) -> Result<()>,
    ) -> Result<()> {
        let path = self.folder.join(file);
        let mut stored = weights::list(&path)?;
        let mismatch = |problem: String| {
            Error::input(format!("{} {problem}", path.display())).hint(
                "the recipe must train the same tensors, with the same optimizers, as the checkpoint's run",
            )
        };
        for (index, (name, tensor)) in wanted.iter().enumerate() {
            let Some(found) = stored.remove(name).filter(|found| found.shape == tensor.dims()) else {
                return Err(mismatch(format!("has no {name} of the shape {:?}", tensor.dims())));
            };
            set(index, found.read()?)?;
        }
        match stored.keys().next() {
            Some(name) => Err(mismatch(format!("holds {name}, which the recipe does not train"))),
            None => Ok(()),
        }
    }
}
