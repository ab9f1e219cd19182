//! Finding runs and sweeps: in a folder, by the start of an id, and behind the name of a model.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::folder::{AVERAGED_MODEL, MODEL};
use super::lock::Lock;
use super::standings::{REPORT, Standings, TRIALS};
use super::summary::{Status, Summary};
use crate::error::{Error, Result};
use crate::io::folder::{entries, name};

/// Where runs go unless they are told otherwise.
pub const RESULTS: &str = "results";
const MAX_DEPTH: usize = 8;

pub fn is_run(folder: &Path) -> bool {
    folder.join(super::lock::FILE).exists() || folder.join(super::summary::JSON).exists()
}

/// The runs and sweeps at and under `root`, each sweep perhaps followed by its trials.
pub fn find_all(root: &Path, with_trials: bool) -> Vec<PathBuf> {
    let (mut found, mut linked) = (Vec::new(), HashSet::new());
    let mut open = vec![(root.to_owned(), 0)];
    while let Some((folder, depth)) = open.pop() {
        let inside = if Standings::is_in(&folder) {
            found.push(folder.clone());
            if with_trials { entries(&folder.join(TRIALS)) } else { Vec::new() }
        } else if is_run(&folder) {
            found.push(folder);
            continue;
        } else if depth < MAX_DEPTH && folder.canonicalize().is_ok_and(|real| linked.insert(real)) {
            entries(&folder)
        } else {
            continue;
        };
        let folders =
            inside.into_iter().rev().filter(|inner| inner.is_dir() && !name(inner).starts_with('.'));
        open.extend(folders.map(|inner| (inner, depth + 1)));
    }
    found
}

/// The run or sweep under `results/` whose id starts so, unless there is a file of this name. Of several copies it
/// takes the most complete.
pub fn with_id(start: &Path) -> Result<Option<PathBuf>> {
    let could_be = |start: &&str| !start.is_empty() && start.bytes().all(|byte| byte.is_ascii_hexdigit());
    let Some(start) = start.to_str().filter(could_be).filter(|_| !start.exists()) else { return Ok(None) };
    let id_of = |folder: &Path| match Standings::is_in(folder) {
        true => Some(Standings::read(folder).ok()??.id),
        false => Some(Lock::read(folder).ok()??.id),
    };
    let all =
        find_all(RESULTS.as_ref(), true).into_par_iter().filter_map(|folder| Some((id_of(&folder)?, folder)));
    let mut found: Vec<(String, PathBuf)> =
        all.filter(|(id, _)| id.starts_with(&start.to_lowercase())).collect();
    found.sort_by_cached_key(|(_, folder)| {
        let is_finished =
            Summary::read(folder).ok().flatten().is_some_and(|own| own.status == Status::Finished);
        let has = [is_finished, folder.join(MODEL).exists(), folder.join(REPORT).exists()];
        (has, std::cmp::Reverse(folder.as_os_str().len()))
    });
    let mut by_id = BTreeMap::from_iter(found);
    if by_id.len() > 1 {
        let some =
            Vec::from_iter(by_id.iter().take(5).map(|(id, folder)| format!("{id} in {}", folder.display())));
        return Err(Error::input(format!("{} ids start with `{start}`", by_id.len()))
            .hint(format!("give more digits; among them are {}", some.join(", "))));
    }
    Ok(by_id.pop_first().map(|(_, folder)| folder))
}

/// A sweep stands for its best trial, once it has ended. Anything else stays as it is.
pub fn best_run(folder: &Path) -> Result<PathBuf> {
    let Some(sweep) = Standings::read(folder)? else { return Ok(folder.into()) };
    match sweep.best().filter(|_| sweep.is_over()) {
        Some(best) => Ok(folder.join(TRIALS).join(&sweep.trials[best].id)),
        None => Err(Error::input(format!(
            "the sweep in {} has no winner: {}",
            folder.display(),
            sweep.headline()
        ))
        .hint("let it finish, or name one of its trials/ID")),
    }
}

/// The model that a run or a sweep stands for, if `name` is one or the start of its id.
pub fn model_of(name: &Path) -> Result<Option<PathBuf>> {
    let folder = with_id(name)?.or(name.is_absolute().then(|| name.into()));
    let Some(folder) = folder.filter(|folder| !folder.join("config.json").exists()) else { return Ok(None) };
    let run = best_run(&folder)?;
    if !is_run(&run) && run == folder {
        return Ok(None);
    } else if run.join(MODEL).exists() {
        return Ok(run.join(MODEL).canonicalize().ok());
    }
    let (problem, hint) = match Summary::read(&run)? {
        Some(own) if own.status != Status::Finished => {
            ("has not finished", "let it finish, or name its recipe to have that done")
        }
        Some(own) if own.without_model => {
            ("has no model/", "run its recipe with `--set export.model=true`, or name the recipe")
        }
        _ => (
            "has no model/",
            "`runner export` writes one from a kept checkpoint, and `runner reproduce` trains it again",
        ),
    };
    Err(Error::input(format!("the run in {} {problem}", run.display())).hint(hint))
}

/// For an export whose run is gone: the same in another copy of that run, if one of the `locks` names it.
pub fn lost_export(model: &Path, locks: &[Lock]) -> Option<PathBuf> {
    if !model.is_absolute() || model.parent().is_some_and(Path::exists) {
        return None;
    }
    // Both paths lead there from the folder that they share with the run.
    let is_meant = |source: &str| {
        model.ends_with(PathBuf::from_iter(
            Path::new(source).iter().filter(|part| ![".", "..", "~"].iter().any(|own| part == own)),
        ))
    };
    let mut parents = locks
        .iter()
        .flat_map(|lock| lock.parents.iter().map(|(table, parent)| (lock.models.get(table), parent)));
    let (_, parent) = parents.find(|(own, _)| own.is_some_and(|own| is_meant(&own.source)))?;
    Some(with_id(parent.id.as_ref()).ok()??.canonicalize().ok()?.join(model.file_name()?))
}

/// The finished run that has, or had, this folder as its export.
pub fn exporter_of(model: &Path) -> Option<(&Path, Summary)> {
    let run = model
        .parent()
        .filter(|_| model.is_absolute() && [MODEL, AVERAGED_MODEL].contains(&name(model).as_str()))?;
    Some((run, Summary::read(run).ok()?.filter(|own| own.status == Status::Finished && is_run(run))?))
}
