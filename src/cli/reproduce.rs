//! `runner reproduce`

use std::path::{Path, PathBuf};

use clap::Args;
use comfy_table::presets;

use super::output::{Ending, Output, judge};
use super::run::{Edits, check_name, default_folder, with_plan};
use crate::error::{Error, Result};
use crate::graph::{Environment, Plan};
use crate::recipe::launch::Launch;
use crate::recipe::{Overrides, Recipe};
use crate::results::{Lock, RunFolder, Status, Summary, Verdict, not_a_run};
use crate::run;

#[derive(Args)]
pub struct ReproduceArguments {
    /// A finished run's folder, or a recipe with an [expect] table
    #[arg(value_name = "RUN_OR_RECIPE")]
    source: PathBuf,
    #[command(flatten)]
    edits: Edits,
    /// The new run's folder [default: results/NAME/ID-again-N]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl ReproduceArguments {
    pub fn execute(self, environment: &Environment) -> Result<Output> {
        let Environment { store, ranks, .. } = environment;
        self.out.as_deref().map_or(Ok(()), check_name)?;
        let overrides = Overrides { environment: false, unset: self.edits.unset, set: self.edits.set };
        let record = self.source.is_dir().then(|| Record::read(&self.source)).transpose()?;
        let (mut recipe, origins) = match record {
            Some(_) => Recipe::of_run(&self.source, &overrides)?,
            None => Recipe::load(&self.source, &overrides)?,
        };
        match &record {
            Some(record) => run::pin(&mut recipe, &record.lock),
            None if recipe.expect.is_empty() => {
                return Err(Error::input(format!("{} expects no figure", self.source.display()))
                    .hint("add an [expect] table, or name a finished run's folder"));
            }
            None => {}
        }
        // It runs here, on the recorded samples of a step.
        let then = record
            .as_ref()
            .map(|record| record.lock.setup.ranks)
            .or(recipe.launch.slurm().map(|slurm| slurm.ranks()));
        let (micro_batches, now) =
            (recipe.train.accumulate * then.unwrap_or(ranks.world_size), ranks.world_size);
        if micro_batches.is_multiple_of(now) {
            recipe.train.accumulate = micro_batches / now;
        }
        recipe.launch = Launch::Local;
        with_plan(recipe, &origins, environment, |plan| {
            if let Some(then) = then.filter(|&then| then != now && plan.split_matters()) {
                return Err(Error::input(format!("this ran on {then} ranks, and would be another experiment on {now}"))
            .hint(format!("launch it as {then}, since a recurrent state and a second pass belong to each rank's own batches")));
            }
            let folder = self.out.unwrap_or_else(|| fresh_folder(plan));
            if record.is_some() && run::finished(plan, &folder)?.is_some() {
                return Err(Error::input(format!(
                    "{} holds a finished run, so nothing would run again",
                    folder.display()
                ))
                .hint("choose another --out"));
            }
            let changes = record.as_ref().map(|record| record.changes(plan)).unwrap_or_default();
            changes.iter().for_each(|change| store.monitor.warn(change));
            store.monitor.note(format!("{} runs in {}", plan.recipe.name(), folder.display()));
            let summary = run::run(plan, &folder, None)?;
            if !ranks.is_main() {
                return Ok(String::new().into());
            }
            let mut output = judge(plan, &summary, &folder)?;
            record
                .iter()
                .try_for_each(|record| record.compare(plan, &summary, &folder, &changes, &mut output))?;
            output.text += &format!("results: {}\n", folder.display());
            Ok(output)
        })
    }
}

/// The first folder without a finished run. One that was interrupted is resumed.
fn fresh_folder(plan: &Plan) -> PathBuf {
    let first = default_folder(plan);
    let mut folders = [first.clone()]
        .into_iter()
        .chain((1..).map(|number| first.with_file_name(format!("{}-again-{number}", plan.id))));
    folders.find(|folder| !matches!(RunFolder::finished(folder, &plan.id), Ok(Some(_)))).unwrap_or_default()
}

struct Record {
    folder: PathBuf,
    lock: Lock,
    summary: Summary,
    recipe: Recipe,
}

impl Record {
    fn read(folder: &Path) -> Result<Self> {
        match (Lock::read(folder)?, Summary::read(folder)?) {
            (Some(lock), Some(summary)) if summary.status == Status::Finished => Ok(Self {
                folder: folder.into(),
                lock,
                summary,
                recipe: Recipe::of_run(folder, &Overrides::default())?.0,
            }),
            _ => Err(not_a_run(folder, "finished run")),
        }
    }

    fn changes(&self, plan: &Plan) -> Vec<String> {
        let [now, then] = [(&plan.recipe, plan.world_size), (&self.recipe, self.lock.setup.ranks)]
            .map(|(recipe, ranks)| (recipe.identity(), recipe.train.samples_per_step(ranks)));
        let settings = (now != then).then(|| "the recipe's settings are not the recorded ones".to_owned());
        settings.into_iter().chain(run::lock(plan, Path::new("/")).differences(&self.lock)).collect()
    }

    fn compare(
        &self,
        plan: &Plan,
        summary: &Summary,
        folder: &Path,
        changes: &[String],
        output: &mut Output,
    ) -> Result<()> {
        let verdict =
            Verdict::of_record(&plan.recipe.expect, [(&self.summary, &self.folder), (summary, folder)])?;
        let word = match verdict.misses() {
            0 if verdict.is_exact() && summary.weights_sha256 == self.summary.weights_sha256 => {
                "bit-identical to"
            }
            0 => "within tolerance of",
            _ => "different from",
        };
        if verdict.misses() > 0 {
            output.ending = Ending::Missed;
        }
        output.text += &format!(
            "{}\nverdict: {word} the record\n",
            verdict.table(str::to_owned).load_style(presets::UTF8_FULL_CONDENSED)
        );
        output.text.extend(changes.iter().map(|change| format!("changed: {change}\n")));
        Ok(())
    }
}
