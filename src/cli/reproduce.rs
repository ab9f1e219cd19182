//! `runner reproduce`

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use clap::Args;
use comfy_table::presets;
use itertools::Itertools;

use super::names;
use super::output::{Ending, Output, judge, table};
use super::record::{Likeness, Record};
use super::run::{Edits, check_utf8_path, warn_if_unevaluated};
use super::threads::set_threads;
use crate::error::{Error, FileContext, Result};
use crate::graph::{self, Environment, Plan};
use crate::io::server::ServerConfig;
use crate::recipe::launch::Launch;
use crate::recipe::{Layered, Overrides, Recipe, SweepRecipe};
use crate::results::{self, Entry, Lock, RunFolder, Standings, State, TRIALS, Verdict, show, stored_name};
use crate::run::{self, FinishedRuns};
use crate::sweep::Sweep;

#[derive(Args)]
pub struct ReproduceArguments {
    /// A finished run or sweep, a bundle, or a recipe with an [expect] table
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
        self.out.as_deref().map_or(Ok(()), check_utf8_path)?;
        let overrides = Overrides { environment: false, unset: self.edits.unset, set: self.edits.set };
        let source = results::find_by_id_prefix(&self.source)?.unwrap_or(self.source);
        let mut reproduction = Reproduction {
            environment,
            set: &overrides.set,
            parents: HashMap::new(),
            output: String::new().into(),
        };
        match Standings::read(&source)? {
            Some(recorded) => reproduction.sweep(&source, &recorded, &overrides, self.out)?,
            None => drop(reproduction.run(&source, &overrides, self.out)?),
        }
        Ok(if environment.ranks.is_main() { reproduction.output } else { String::new().into() })
    }
}

struct Reproduction<'a> {
    environment: &'a Environment,
    /// The values of `--set`.
    set: &'a [String],
    /// The folder in which each recorded parent was retrained; `None` while that is in progress.
    parents: HashMap<PathBuf, Option<PathBuf>>,
    output: Output,
}

/// `first`, and then the same with `-again-1` and so on.
fn again(first: &Path) -> impl Iterator<Item = PathBuf> {
    (0..).map(
        |number| {
            if number == 0 { first.into() } else { format!("{}-again-{number}", first.display()).into() }
        },
    )
}

/// A record may come from someone else, so it must not decide on its own which of the user's API keys is sent
/// where.
fn check_api_key_is_allowed(recipe: &Recipe, set: &[String]) -> Result<()> {
    let Some(ServerConfig { url, api_key_env: Some(name), .. }) = recipe.server() else { return Ok(()) };
    let named = set.iter().filter_map(|own| own.strip_prefix("target.server.api_key_env="));
    if named.map(|own| own.trim_matches(['"', '\''])).any(|own| own == name) {
        return Ok(());
    }
    Err(Error::input(format!("this would send your environment variable {name} to {url}"))
        .hint(format!(
            "allow that with --set target.server.api_key_env={name}, or generate the \
             answers locally with --unset target.server"
        ))
        .key("target.server.api_key_env"))
}

fn already_done(folder: &Path, what: &str) -> Error {
    Error::input(format!("{} holds a finished {what}, so nothing would run again", folder.display()))
        .hint("choose another --out")
}

/// Fails if the run was recorded on `then` ranks, and its result depends on the number of ranks.
fn check_ranks(plan: &Plan, then: Option<usize>) -> Result<()> {
    let now = plan.world_size;
    let Some(then) = then.filter(|&then| then != now && plan.split_matters()) else { return Ok(()) };
    let hint = format!(
        "launch it on {then} ranks: recurrent state and scheduled sampling's second pass depend on \
         each rank's own batches"
    );
    Err(Error::input(format!("this ran on {then} ranks, and would give different results on {now}"))
        .hint(hint))
}

impl Reproduction<'_> {
    /// Adapts a recorded recipe to run locally: keeps the global batch size that it had on `then` ranks, and
    /// resolves its parents' models.
    fn localize(&mut self, recipe: &mut Recipe, then: Option<usize>) -> Result<()> {
        check_api_key_is_allowed(recipe, self.set)?;
        let now = self.environment.ranks.world_size;
        let micro_batches = recipe.train.accumulate * then.unwrap_or(now);
        if micro_batches.is_multiple_of(now) {
            recipe.train.accumulate = micro_batches / now;
        }
        recipe.launch = Launch::Local;
        let mut are_model_folders = true;
        for (key, name) in recipe.models_mut() {
            let model = PathBuf::from(&*name);
            if let Some((parent, _)) = results::exporter_of(&model).filter(|_| !model.exists()) {
                let again = self.parent(parent).map_err(|error| error.key(key))?;
                *name = again.join(model.file_name().unwrap_or_default()).to_string_lossy().into();
            }
            are_model_folders &= Path::new(name).join("config.json").exists();
        }
        if !are_model_folders {
            *recipe = names::with_parents(self.environment, |parents| {
                let mut resolved = recipe.clone();
                parents.resolve(&mut resolved).map(|()| resolved)
            })?;
        }
        Ok(())
    }

    /// Retrains a parent whose model is gone and of which only the record is left.
    fn parent(&mut self, record: &Path) -> Result<PathBuf> {
        if let Some(known) = self.parents.get(record) {
            return known
                .clone()
                .ok_or_else(|| Error::input(format!("the record in {} builds on itself", record.display())));
        }
        self.parents.insert(record.into(), None);
        self.output.text +=
            &format!("The parent in {}:\n", crate::redact::private(&record.to_string_lossy()));
        let folder = self.run(
            record,
            &Overrides { set: vec!["export.model=true".into()], ..Overrides::default() },
            None,
        )?;
        self.output.text += "\n";
        let folder = folder.canonicalize().reading(&folder)?;
        self.parents.insert(record.into(), Some(folder.clone()));
        Ok(folder)
    }

    /// Returns the new run's folder.
    fn run(&mut self, source: &Path, overrides: &Overrides, out: Option<PathBuf>) -> Result<PathBuf> {
        let record = source.is_dir().then(|| Record::finished(source)).transpose()?;
        let (mut recipe, origins) = match record {
            Some(_) => Recipe::of_run(source, overrides)?,
            None => Recipe::load(source, overrides)?,
        };
        match &record {
            Some(record) => run::pin(&mut recipe, std::slice::from_ref(&record.lock)),
            None if recipe.expect.is_empty() => {
                return Err(Error::input(format!("{} has no expected metrics to check", source.display()))
                    .hint("add an [expect] table, or name a finished run's folder"));
            }
            None => {}
        }
        set_threads(recipe.train.threads, &self.environment.ranks);
        let then = record
            .as_ref()
            .map(|record| record.lock.setup.ranks)
            .or(recipe.launch.slurm().map(|slurm| slurm.ranks()));
        let outcome = self.localize(&mut recipe, then).and_then(|()| {
            let plan = graph::plan(recipe, self.environment)?;
            warn_if_unevaluated(&plan);
            check_ranks(&plan, then)?;
            // One that was interrupted is resumed.
            let is_free = |folder: &PathBuf| !matches!(RunFolder::finished(folder, &plan.id), Ok(Some(_)));
            let folder = out.or_else(|| again(&plan.default_folder()).find(is_free)).unwrap_or_default();
            if record.is_some() && !is_free(&folder) {
                return Err(already_done(&folder, "run"));
            }
            self.train(&plan, &folder, record.as_ref()).map(|()| folder)
        });
        outcome.map_err(|error| origins.locate(error))
    }

    fn train(&mut self, plan: &Plan, folder: &Path, record: Option<&Record>) -> Result<()> {
        let Environment { store, ranks, .. } = self.environment;
        let changes = record.map(|record| record.changes(&plan.recipe, &run::lock(plan, Path::new("/"))));
        changes.into_iter().flatten().for_each(|change| store.monitor.warn(change));
        store.monitor.note(format!("{} runs in {}", plan.recipe.name(), folder.display()));
        let summary = run::run(plan, folder, None)?;
        ranks.barrier()?;
        if !ranks.is_main() {
            return Ok(());
        }
        let judged = judge(plan, &summary, folder)?;
        self.output.text += &judged.text;
        if judged.ending == Ending::Missed {
            self.output.ending = Ending::Missed;
        }
        if let Some(record) = record {
            let metrics = [&record.summary.metrics, &summary.metrics];
            let verdict = Verdict::of_record(&plan.recipe.expect, metrics, Some([&record.folder, folder]))?;
            let likeness = Likeness::of(&verdict, summary.weights_sha256 == record.summary.weights_sha256);
            self.output.text +=
                &format!("{}\n", verdict.table(str::to_owned).load_style(presets::UTF8_FULL_CONDENSED));
            self.conclude(likeness, record.causes(&Record::read(folder)?, likeness));
        }
        self.output.text += &format!("results: {}\n", folder.display());
        Ok(())
    }

    fn conclude(&mut self, likeness: Likeness, causes: Vec<String>) {
        if likeness == Likeness::Different {
            self.output.ending = Ending::Missed;
        }
        self.output.text += &format!("verdict: {} the record\n", likeness.words());
        self.output.text.extend(causes.into_iter().unique());
    }

    fn sweep(
        &mut self,
        source: &Path,
        recorded: &Standings,
        overrides: &Overrides,
        out: Option<PathBuf>,
    ) -> Result<()> {
        let file = SweepRecipe::file(source);
        if !recorded.is_over() || !file.exists() {
            let problem = if file.exists() { "has not finished" } else { "has no copy of its recipe" };
            return Err(Error::input(format!("the sweep in {} {problem}", source.display()))
                .hint("run its recipe once more, which trains only what is missing"));
        } else if self.environment.ranks.world_size > 1 {
            return Err(Error::input("a sweep cannot be launched as several ranks").hint("start it once"));
        }
        set_threads(None, &self.environment.ranks);
        let layered = Layered::load(&file, overrides)?;
        if layered.sweep.is_none() {
            return Err(Error::input("with these flags the recipe is no longer a sweep")
                .hint("name one of its trials/ID"));
        }
        let locks = recorded
            .trials
            .iter()
            .filter_map(|entry| Lock::read(&source.join(TRIALS).join(&entry.id)).transpose());
        let locks: Vec<Lock> = locks.collect::<Result<_>>()?;
        let environment = Environment { out: out.clone(), ..self.environment.clone() };
        let then = std::cell::Cell::new(None);
        let check = |plan: &Plan, _| check_ranks(plan, then.get()).and_then(|()| graph::check_inputs(plan));
        let sweep = Sweep::plan(&layered, &environment, &check, &mut |recipe| {
            then.set(recipe.launch.slurm().map(|slurm| slurm.ranks()));
            if !locks.is_empty() {
                run::pin(recipe, &locks);
            }
            self.localize(recipe, then.get())
        })?;
        if sweep.trials.len() != recorded.trials.len() {
            let counts =
                format!("{} trials, and the record has {}", sweep.trials.len(), recorded.trials.len());
            return Err(Error::input(format!("the sweep would now have {counts}"))
                .hint("leave the axes as they are, or name one trial"));
        }
        // The default folder may hold trials that were copied rather than trained, so it is never used.
        let is_free =
            |folder: &PathBuf| !Standings::read(folder).ok().flatten().is_some_and(|own| own.is_over());
        let folder = out.or_else(|| again(&sweep.default_folder()).skip(1).find(is_free)).unwrap_or_default();
        if !is_free(&folder) {
            return Err(already_done(&folder, "sweep"));
        }
        environment.store.monitor.note(format!(
            "{} sweeps {} trials in {}",
            sweep.name,
            sweep.trials.len(),
            folder.display()
        ));
        let measured = sweep.run(&folder, true, &FinishedRuns::default())?;
        self.compare_sweeps(&sweep, [(recorded, source), (&measured, &folder)])?;
        self.output.text += &format!("results: {}\n", folder.display());
        Ok(())
    }

    /// Both sweeps list their trials in the same, planned order.
    fn compare_sweeps(&mut self, sweep: &Sweep, both: [(&Standings, &Path); 2]) -> Result<()> {
        let [(recorded, _), (measured, _)] = both;
        let metric = &recorded.goal.metric;
        let (mut rows, mut causes, mut worst) = (Vec::new(), Vec::new(), Likeness::Identical);
        for (number, trial) in sweep.trials.iter().enumerate() {
            let [then, now] = both.map(|(standings, _)| &standings.trials[number]);
            let [old, new] = both
                .map(|(own, folder)| Record::read(&folder.join(TRIALS).join(&own.trials[number].id)).ok());
            let records = old.as_ref().zip(new.as_ref());
            let whole = records.filter(|_| [then.status, now.status] == [State::Finished; 2]);
            let folders = whole.map(|(old, new)| [old.folder.as_path(), &new.folder]);
            let verdict = Verdict::of_record(&trial.recipe.expect, [&then.metrics, &now.metrics], folders)?;
            let has_same_weights =
                whole.is_none_or(|(old, new)| old.summary.weights_sha256 == new.summary.weights_sha256);
            let likeness = if then.status == now.status {
                Likeness::of(&verdict, has_same_weights)
            } else {
                Likeness::Different
            };
            causes.extend(match records {
                Some((old, new)) => old.causes(new, likeness),
                None if likeness == Likeness::Identical => Vec::new(),
                None if then.id != now.id => vec![
                    "changed: a trial has another id, so its settings, \
                     its inputs or the revision of a part differ\n"
                        .into(),
                ],
                None => vec![
                    "cause: unknown without the trial's lock.json; the version, the device \
                     or the SIMD instructions may differ\n"
                        .into(),
                ],
            });
            worst = worst.max(likeness);
            let score = |entry: &Entry| {
                entry.metrics.get(metric).map_or(stored_name(&entry.status), |&own| show(metric, own))
            };
            let rest =
                [then.seed.to_string(), score(then), score(now), format!("{} the record", likeness.words())];
            rows.push([then.id.clone()].into_iter().chain(then.labels.clone()).chain(rest).collect());
        }
        let columns = ["seed".into(), format!("recorded {metric}"), "measured".into(), "verdict".into()];
        self.output.text +=
            &table(["trial".into()].into_iter().chain(recorded.axes.clone()).chain(columns), rows);
        if recorded.best() != measured.best() {
            worst = Likeness::Different;
            self.output.text += "The winner differs from the recorded one.\n";
        } else if recorded.best().is_some() {
            self.output.text += "The winner is the recorded one.\n";
        }
        self.conclude(worst, causes);
        Ok(())
    }
}
