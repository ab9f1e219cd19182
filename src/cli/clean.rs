//! `runner clean`

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use clap::Args;
use indicatif::DecimalBytes;
use itertools::Itertools;

use super::output::table;
use super::{cache, names};
use crate::error::{Error, Result};
use crate::graph::{self, Environment};
use crate::io::atomic::{self, FolderLock};
use crate::io::folder::{entries, name, size};
use crate::recipe::{Layered, Overrides, Recipe, SweepRecipe};
use crate::results::{self, Lock, MODEL, RESULTS, RunFolder, Standings, Status, Summary};
use crate::stages::{States, User};
use crate::train::checkpoint::{self, CHECKPOINTS};
use crate::{run, sweep};

#[derive(Args)]
pub struct CleanArguments {
    /// The runs or sweeps to clean, or folders that contain them [default: results]
    #[arg(value_name = "RUN_OR_FOLDER")]
    places: Vec<PathBuf>,
    /// Really delete. Without this flag, the command only lists what it would delete
    #[arg(long)]
    yes: bool,
}

/// What the runs and sweeps that can be found from here still depend on.
#[derive(Default)]
struct Needs {
    ids: HashSet<String>,
    /// The hashes of their inputs, which identify a checkpoint even if it has moved.
    hashes: HashSet<String>,
    /// The models and checkpoints that pending trials will start from.
    paths: BTreeSet<PathBuf>,
    /// The ids of the sweeps' best trials. Their weights are kept even with `export.model = false`.
    winners: HashSet<String>,
}

impl Needs {
    fn add_sweep(&mut self, folder: &Path, environment: &Environment) -> Result<()> {
        let (Some(standings), file) = (Standings::read(folder)?, SweepRecipe::file(folder)) else {
            return Ok(());
        };
        self.ids.extend(standings.trials.iter().map(|entry| entry.id.clone()));
        self.winners.extend(standings.best().map(|best| standings.trials[best].id.clone()));
        if standings.is_over() || !file.exists() {
            return Ok(());
        }
        let layered = Layered::load(&file, &Overrides::default())?;
        for mut candidate in sweep::candidates(&layered, &environment.store.monitor)?.1.into_iter().flatten()
        {
            let models =
                Vec::from_iter(candidate.recipe.models_mut().into_iter().map(|(_, name)| name.clone()));
            let named = models.into_iter().chain(candidate.recipe.train.from);
            self.paths.extend(named.filter_map(|path| Path::new(&path).canonicalize().ok()));
        }
        Ok(())
    }

    fn of(folders: &[PathBuf], environment: &Environment) -> Result<Self> {
        let mut needs = Self::default();
        for folder in folders {
            needs.add_sweep(folder, environment).map_err(|error| {
                error
                    .within(format!("cannot tell which files {} still needs", folder.display()))
                    .also("let that sweep finish, or remove it")
            })?;
            let Some(lock) = Lock::read(folder)? else { continue };
            needs.hashes.extend(lock.from.map(|from| from.hash));
            needs.hashes.extend(lock.models.into_values().flat_map(|model| model.files.into_values()));
            needs.ids.insert(lock.id);
        }
        Ok(needs)
    }

    fn unused_checkpoints(&self, run: &Path) -> Result<Vec<PathBuf>> {
        let Some(summary) = Summary::read(run)?.filter(|own| own.status == Status::Finished) else {
            return Ok(Vec::new());
        };
        let wants_weights = !summary.without_model || self.winners.contains(&summary.id);
        if wants_weights && !run.join(MODEL).exists() || FolderLock::is_held(run) {
            return Ok(Vec::new());
        }
        let mut spare = entries(&run.join(CHECKPOINTS));
        spare.retain(|folder| {
            let (hashes, full) = (checkpoint::hashes(folder), folder.canonicalize().unwrap_or_default());
            let is_named = self.paths.iter().any(|path| path.starts_with(&full) || full.starts_with(path));
            !hashes.is_empty() && !is_named && !hashes.iter().any(|hash| self.hashes.contains(hash))
        });
        // If the `train.from` checkpoint is gone, the run needs its own last checkpoint to recover its id.
        let recipe = Lock::read(run)?
            .and_then(|lock| lock.from)
            .map(|_| Recipe::of_run(run, &Overrides::default()))
            .transpose()?;
        if recipe.and_then(|(recipe, _)| recipe.train.from).is_some_and(|from| !Path::new(&from).exists()) {
            spare.retain(|folder| *folder != checkpoint::step_folder(run, summary.steps));
        }
        Ok(spare)
    }

    /// Cached stages that no run uses. A run that is not registered in the cache is planned again to find its
    /// stages.
    fn unused_stages(&self, folders: &[PathBuf], environment: &Environment) -> Result<Vec<PathBuf>> {
        let store = &environment.store;
        let stages = Vec::from_iter(
            cache::stages(store).into_iter().map(|stage| (User::of(store, &name(&stage)), stage)),
        );
        let registered =
            HashSet::<&String>::from_iter(stages.iter().flat_map(|(users, _)| users).map(|user| &user.id));
        let is_using = |user: &User, stage: &Path| {
            // Hidden states are large, and a run that has finished does not read them again.
            let has_finished = name(stage).starts_with(States::STAGE)
                && matches!(RunFolder::finished(&user.folder, &user.id), Ok(Some(_)));
            !user.has_folder
                || !has_finished && (self.ids.contains(&user.id) || results::is_run(&user.folder))
        };
        let mut unused = Vec::from_iter(
            stages.iter().filter(|(users, stage)| !users.iter().any(|user| is_using(user, stage))),
        );
        let quiet = Environment {
            store: store.with_monitor(crate::monitor::Monitor::silent()),
            ..environment.clone()
        };
        for folder in folders {
            let is_unknown = |lock: &Lock| {
                !registered.contains(&lock.id) && unused.iter().any(|(users, _)| users.is_empty())
            };
            let Some(lock) = Lock::read(folder)?.filter(is_unknown) else { continue };
            // A folder with only the records of a run, such as a bundle, has not used this cache.
            if !folder.join(CHECKPOINTS).exists()
                && !folder.join(MODEL).exists()
                && !folder.join(crate::train::tensorboard::FOLDER).exists()
            {
                continue;
            }
            let planned = Recipe::of_run(folder, &Overrides::default()).and_then(|(mut recipe, _)| {
                run::pin(&mut recipe, &[lock]);
                graph::plan(recipe, &Environment { out: Some(folder.clone()), ..quiet.clone() })
            });
            if let Err(error) = planned {
                store.monitor.warn(format!(
                    "keeping the stages that {} may use, since it cannot be planned: {error}",
                    folder.display()
                ));
                unused.retain(|(users, _)| !users.is_empty());
            }
        }
        let planned = store.planned_stages();
        Ok(unused
            .into_iter()
            .map(|(_, stage)| stage.clone())
            .filter(|stage| !planned.contains(&name(stage)))
            .collect())
    }
}

impl CleanArguments {
    pub fn execute(self, environment: &Environment) -> Result<String> {
        let store = &environment.store;
        let mut places: Vec<PathBuf> =
            self.places.iter().map(|name| names::stored(name, environment)).collect::<Result<_>>()?;
        if let Some(missing) = places.iter().find(|place| !place.is_dir()) {
            return Err(Error::input(format!("{} is not a folder", missing.display()))
                .hint("name a run, a sweep or a folder of them"));
        }
        if places.is_empty() {
            places.push(RESULTS.into());
        }
        let find = |roots: &[PathBuf]| {
            Vec::from_iter(
                roots
                    .iter()
                    .flat_map(|root| results::find_all(root, true))
                    .unique_by(|folder| folder.canonicalize().ok()),
            )
        };
        // Runs that depend on these may be anywhere in the project, or next to the named folders.
        let beside = places
            .iter()
            .flat_map(|place| entries(&place.join("..")))
            .filter(|own| results::is_run(own) || Standings::is_in(own));
        let seen = find(&[places.clone(), vec![RESULTS.into(), ".".into()], beside.collect()].concat());
        let needs = Needs::of(&seen, environment)?;

        let (mut rows, mut total) = (Vec::new(), 0);
        for run in find(&places) {
            let spare = needs.unused_checkpoints(&run)?;
            if spare.is_empty() {
                continue;
            }
            let bytes: u64 = spare.iter().map(|folder| size(folder)).sum();
            if self.yes {
                let Some(_lock) = FolderLock::try_take(&run)? else { continue };
                spare.iter().try_for_each(|folder| atomic::remove_folder(folder))?;
            }
            let only = if run.join(MODEL).exists() { "" } else { ", its only weights" };
            let what = format!("checkpoints{only}: {}", spare.iter().map(|folder| name(folder)).join(", "));
            rows.push(vec![run.display().to_string(), what, DecimalBytes(bytes).to_string()]);
            total += bytes;
        }
        for stage in needs.unused_stages(&seen, environment)? {
            let Some(bytes) =
                (if self.yes { cache::remove_stage(store, &stage)? } else { Some(size(&stage)) })
            else {
                continue;
            };
            if self.yes {
                User::forget(store, &name(&stage));
            }
            rows.push(vec![
                "the cache".into(),
                format!("stage: {}", name(&stage)),
                DecimalBytes(bytes).to_string(),
            ]);
            total += bytes;
        }
        let ending = match (rows.is_empty(), self.yes) {
            (true, _) => return Ok("there is nothing to remove\n".into()),
            (false, true) => format!("removed {}", DecimalBytes(total)),
            (false, false) => {
                format!("nothing has been removed; --yes removes these {}", DecimalBytes(total))
            }
        };
        Ok(format!("{}{ending}\n", table(["where", "what", "size"].map(String::from), rows)))
    }
}
