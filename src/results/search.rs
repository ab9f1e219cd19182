//! Finding runs and sweeps: under a folder, by a prefix of their id, or from the path of their exported model.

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

/// The runs and sweeps in and under `root`. With `with_trials`, each sweep is followed by its trials.
pub fn find_all(root: &Path, with_trials: bool) -> Vec<PathBuf> {
    let mut found = Vec::new();
    let mut visited = HashSet::new();
    let mut open = vec![(root.to_owned(), 0)];
    while let Some((folder, depth)) = open.pop() {
        let inside = if Standings::is_in(&folder) {
            found.push(folder.clone());
            if with_trials { entries(&folder.join(TRIALS)) } else { Vec::new() }
        } else if is_run(&folder) {
            found.push(folder);
            continue;
        } else if depth < MAX_DEPTH && folder.canonicalize().is_ok_and(|real| visited.insert(real)) {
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

/// The run or sweep under `results/` whose id has this prefix, unless a file of that name exists. Of several copies,
/// it takes the most complete.
pub fn find_by_id_prefix(prefix: &Path) -> Result<Option<PathBuf>> {
    let is_hex = |text: &&str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let Some(prefix) = prefix.to_str().filter(is_hex).filter(|_| !prefix.exists()) else { return Ok(None) };
    let id_of = |folder: &Path| match Standings::is_in(folder) {
        true => Some(Standings::read(folder).ok()??.id),
        false => Some(Lock::read(folder).ok()??.id),
    };
    let all =
        find_all(RESULTS.as_ref(), true).into_par_iter().filter_map(|folder| Some((id_of(&folder)?, folder)));
    let mut found: Vec<(String, PathBuf)> =
        all.filter(|(id, _)| id.starts_with(&prefix.to_lowercase())).collect();
    found.sort_by_cached_key(|(_, folder)| {
        let is_finished =
            Summary::read(folder).ok().flatten().is_some_and(|summary| summary.status == Status::Finished);
        let has = [is_finished, folder.join(MODEL).exists(), folder.join(REPORT).exists()];
        (has, std::cmp::Reverse(folder.as_os_str().len()))
    });
    let mut by_id = BTreeMap::from_iter(found);
    if by_id.len() > 1 {
        let some =
            Vec::from_iter(by_id.iter().take(5).map(|(id, folder)| format!("{id} in {}", folder.display())));
        return Err(Error::input(format!("{} ids start with `{prefix}`", by_id.len()))
            .hint(format!("give more digits; among them are {}", some.join(", "))));
    }
    Ok(by_id.pop_first().map(|(_, folder)| folder))
}

/// The folder of a sweep's best trial, which needs the sweep to have ended. Any other folder is returned as it is.
pub fn best_run(folder: &Path) -> Result<PathBuf> {
    let Some(sweep) = Standings::read(folder)? else { return Ok(folder.into()) };
    match sweep.best().filter(|_| sweep.is_over()) {
        Some(best) => Ok(folder.join(TRIALS).join(&sweep.trials[best].id)),
        None => Err(Error::input(format!(
            "the sweep in {} has no winner: {}",
            folder.display(),
            sweep.headline()
        ))
        .hint("let it finish, or name one of its trials, as trials/ID")),
    }
}

/// The exported model of a run, or of a sweep's best trial, if `name` is its absolute path or a prefix of its id.
pub fn model_of(name: &Path) -> Result<Option<PathBuf>> {
    let folder = find_by_id_prefix(name)?.or(name.is_absolute().then(|| name.into()));
    let Some(folder) = folder.filter(|folder| !folder.join("config.json").exists()) else { return Ok(None) };
    let run = best_run(&folder)?;
    if !is_run(&run) && run == folder {
        return Ok(None);
    } else if run.join(MODEL).exists() {
        return Ok(run.join(MODEL).canonicalize().ok());
    }
    let (problem, hint) = match Summary::read(&run)? {
        Some(summary) if summary.status != Status::Finished => {
            ("has not finished", "let it finish, or name its recipe instead, which runs it first")
        }
        Some(summary) if summary.without_model => {
            ("has no model/", "run its recipe with `--set export.model=true`, or name its recipe instead")
        }
        _ => (
            "has no model/",
            "write one from a checkpoint with `runner export`, or train it again with `runner reproduce`",
        ),
    };
    Err(Error::input(format!("the run in {} {problem}", run.display())).hint(hint))
}

/// Finds an export whose run folder is gone in another copy of that run, if one of the `locks` has the run as a
/// parent.
pub fn lost_export(model: &Path, locks: &[Lock]) -> Option<PathBuf> {
    if !model.is_absolute() || model.parent().is_some_and(Path::exists) {
        return None;
    }
    // A lock stores a relative path, so only its part after any `..` can be compared.
    let is_same_model = |source: &str| {
        model.ends_with(PathBuf::from_iter(
            Path::new(source).iter().filter(|part| ![".", "..", "~"].iter().any(|step| part == step)),
        ))
    };
    let mut parents = locks
        .iter()
        .flat_map(|lock| lock.parents.iter().map(|(table, parent)| (lock.models.get(table), parent)));
    let (_, parent) =
        parents.find(|(locked, _)| locked.is_some_and(|locked| is_same_model(&locked.source)))?;
    Some(find_by_id_prefix(parent.id.as_ref()).ok()??.canonicalize().ok()?.join(model.file_name()?))
}

/// The finished run that exported this folder, even if the folder has been removed since.
pub fn exporter_of(model: &Path) -> Option<(&Path, Summary)> {
    let run = model
        .parent()
        .filter(|_| model.is_absolute() && [MODEL, AVERAGED_MODEL].contains(&name(model).as_str()))?;
    Some((run, Summary::read(run).ok()?.filter(|summary| summary.status == Status::Finished && is_run(run))?))
}
