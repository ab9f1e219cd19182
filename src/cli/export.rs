//! `runner export`

use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::{Args, ValueEnum};

use super::names;
use crate::error::{Error, FileContext, Result};
use crate::export::{ExportType, gguf};
use crate::graph::Environment;
use crate::io::Source;
use crate::models::{BaseModel, ModelPlan, is_draft_config};
use crate::ops;
use crate::recipe::Overrides;
use crate::results::{self, MODEL, Standings};
use crate::run::{self, ExportOptions};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// A Hugging Face model folder, for transformers, vLLM and SGLang
    Huggingface,
    /// A single GGUF file, for llama.cpp
    Gguf,
    /// Only the LoRA adapter of a run with [lora], in PEFT's format and f32
    Peft,
}

#[derive(Args)]
pub struct ExportArguments {
    /// A run, or a sweep to export its best trial. For GGUF, also a model folder or a Hub id
    #[arg(value_name = "RUN_OR_MODEL")]
    run: PathBuf,
    /// The output format
    #[arg(long, default_value = "huggingface")]
    format: Format,
    /// The step of the checkpoint to export [default: the best checkpoint, or else the latest]
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    /// Export the exponential moving average (EMA) of the weights
    #[arg(long)]
    ema: bool,
    /// The dtype of the exported weights [default: that of the source model]
    #[arg(long)]
    dtype: Option<ExportType>,
    /// For GGUF, the target model of a draft. Not needed when exporting a run
    #[arg(long, value_name = "MODEL")]
    target: Option<String>,
    /// Give the new path of an input that has moved, such as target.source=DIR
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Where to write: a new or empty folder, or a new file for GGUF
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
}

impl ExportArguments {
    pub fn execute(self, environment: &Environment) -> Result<String> {
        ops::set_threads(None);
        if self.format == Format::Gguf {
            return self.write_gguf(environment);
        } else if self.target.is_some() {
            return Err(Error::input("--target is only for GGUF")
                .hint("add --format gguf; or, for a target that has moved, use --set target.source=DIR"));
        }
        if self.format == Format::Peft && self.dtype.is_some() {
            return Err(Error::input("an adapter is always written in f32").hint("remove --dtype"));
        }
        let options =
            ExportOptions { dtype: self.dtype.map(ExportType::dtype).transpose()?, ..self.options() };
        let run = results::best_run(&names::stored(&self.run, environment)?)?;
        let step = run::export(&environment.store, &run, &options, &self.out)?;
        Ok(format!("exported step {step} to {}\n", self.out.display()))
    }

    fn options(&self) -> ExportOptions {
        let overrides = Overrides { set: self.set.clone(), ..Overrides::default() };
        ExportOptions {
            step: self.step,
            averaged: self.ema,
            adapter: self.format == Format::Peft,
            dtype: None,
            overrides,
        }
    }

    fn write_gguf(&self, environment: &Environment) -> Result<String> {
        let store = &environment.store;
        if self.out.symlink_metadata().is_ok() {
            return Err(
                Error::input(format!("{} already exists", self.out.display())).hint("choose another --out")
            );
        }
        let stored = names::stored(&self.run, environment)?;
        let is_run = results::is_run(&stored) || Standings::read(&stored)?.is_some();
        let run = is_run.then(|| results::best_run(&stored)).transpose()?;
        let picks_weights = self.step.is_some() || self.ema;
        let (folder, scratch) = match &run {
            Some(run) if picks_weights || !run.join(MODEL).exists() => {
                let scratch = tempfile::tempdir().writing(&std::env::temp_dir())?;
                let folder = scratch.path().join(MODEL);
                run::export(store, run, &self.options(), &folder)?;
                (folder.to_string_lossy().into(), Some(scratch))
            }
            Some(run) => names::model(&run.to_string_lossy(), environment)?,
            None if picks_weights || !self.set.is_empty() => {
                return Err(Error::input(format!(
                    "--step, --ema and --set need a run, and {} is not one",
                    self.run.display()
                )));
            }
            None => names::model(&self.run.to_string_lossy(), environment)?,
        };
        let config = Source::open(store, &folder, None)?.json("config.json")?.unwrap_or_default();
        let target =
            is_draft_config(&config).then(|| self.open_target(run.as_deref(), environment)).transpose()?;
        if !self.set.is_empty() && target.is_none() && scratch.is_none() {
            store.monitor.warn("--set changes nothing here, since the run's model/ needs no other source");
        }
        // A pruned draft is a complete model and needs no target, so `--target` is only checked against it.
        if let Some(name) = self.target.as_ref().filter(|_| target.is_none()) {
            let (own, _kept) = self
                .open_target(None, environment)
                .map_err(|error| error.within(format!("--target {name}")))?;
            ModelPlan::exported(store, &folder, Some(&own), None)?;
        }
        let model = ModelPlan::exported(store, &folder, target.as_ref().map(|(target, _)| target), None)?;
        let summary = run.as_deref().map(results::Summary::read).transpose()?.flatten();
        let own_name = model.warm.as_ref().map_or(&model.spec.files().name, |warm| &warm.source.name);
        let name =
            summary.map_or(own_name.rsplit('/').next().unwrap_or_default().into(), |summary| summary.name);
        gguf::write(&model, &name, self.dtype, &self.out)?;
        Ok(format!("wrote {}\n", self.out.display()))
    }

    /// Also returns the temporary folder that holds the target, if there is one. Keep it alive while using
    /// the target.
    fn open_target(
        &self,
        run: Option<&Path>,
        environment: &Environment,
    ) -> Result<(Arc<BaseModel>, Option<tempfile::TempDir>)> {
        let store = &environment.store;
        if let Some(name) = &self.target {
            let (name, kept) = names::model(name, environment)?;
            return Ok((BaseModel::open(Source::open(store, &name, None)?)?, kept));
        }
        let own = run.map(|run| run::target_of(store, run, &self.options().overrides)).transpose()?.flatten();
        let missing = || {
            Error::input(format!(
                "{} is a draft, and its GGUF file needs its target's tokenizer",
                self.run.display()
            ))
        };
        Ok((own.ok_or_else(|| missing().hint("name the target with --target MODEL"))?, None))
    }
}
