//! `runner compare` and `runner list`: reading what runs have left.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::output::{age, table};
use crate::error::{Error, Result};
use crate::eval::{acceptance, loss};
use crate::io::atomic::FolderLock;
use crate::io::hash;
use crate::recipe::{Meaning, Overrides, Recipe, relative};
use crate::results::{
    Lock, Standings, State, Status, Summary, metric, not_a_run, show, steps_taken, stored_name,
};
use crate::train::step;

/// How deep `list` looks for runs.
const DEPTH: usize = 3;
/// A run is listed with the first of these that it has.
const HEADLINE: [&str; 3] = [acceptance::ACCEPTANCE_LENGTH.name, loss::LOSS.name, step::LOSS.name];

fn flatten(value: &Value, path: &str, here: &Path, keys: &mut BTreeMap<String, String>) {
    match value {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, field)| flatten(field, &format!("{path}.{name}"), here, keys))
        }
        Value::Array(tables) if tables.first().is_some_and(Value::is_object) => {
            (0..)
                .zip(tables)
                .for_each(|(index, table)| flatten(table, &format!("{path}.{index}"), here, keys));
        }
        Value::Null => {}
        _ => {
            _ = keys.insert(
                path[1..].into(),
                value.as_str().map_or_else(|| value.to_string(), |text| relative(text, here)),
            )
        }
    }
}

/// A run's keys and the hashes of its inputs, and its metrics; and what those mean.
fn read(run: &Path) -> Result<([BTreeMap<String, String>; 2], Meaning)> {
    let (Some(lock), Some(summary)) = (Lock::read(run)?, Summary::read(run)?) else {
        return Err(not_a_run(run, "run folder"));
    };
    let (recipe, mut keys) = (Recipe::of_run(run, &Overrides::default())?.0, BTreeMap::new());
    flatten(&json!(recipe), "", &std::env::current_dir().unwrap_or_default(), &mut keys);
    let short = |hashes: Vec<&String>| hash::of_json(&json!(hashes))[..12].to_owned();
    keys.extend(lock.data.iter().map(|(table, files)| {
        (format!("({table} contents)"), short(files.iter().map(|file| &file.hash).collect()))
    }));
    keys.extend(
        lock.models
            .iter()
            .map(|(table, model)| (format!("({table} contents)"), short(model.files.values().collect()))),
    );
    let shown = summary.metrics.iter().filter(|(name, _)| !metric(name).is_detail);
    let metrics = shown.map(|(name, &value)| (name.clone(), show(name, value)));
    let ending =
        [("(status)".into(), stored_name(&summary.status)), ("(steps)".into(), summary.steps.to_string())];
    Ok(([keys, metrics.chain(ending).collect()], Meaning::of(&recipe, &lock)))
}

pub fn compare(runs: &[PathBuf]) -> Result<String> {
    let (mut all, meanings): (Vec<_>, Vec<_>) = runs.iter().map(|run| read(run)).collect::<Result<_>>()?;
    // A metric that does not compare is marked, and the reason is given below the table.
    let mut reasons: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for name in BTreeSet::from_iter(all.iter().flat_map(|[_, metrics]| metrics.keys().cloned())) {
        let having = all.iter().zip(&meanings).filter(|([_, metrics], _)| metrics.contains_key(&name));
        let Some(basis) = Meaning::difference(&name, &Vec::from_iter(having.map(|(_, meaning)| meaning)))
        else {
            continue;
        };
        for [_, metrics] in &mut all {
            let value = metrics.remove(&name);
            metrics.extend(value.map(|value| (format!("{name} *"), value)));
        }
        reasons.entry(basis.difference()).or_default().push(name);
    }
    let notes = reasons
        .iter()
        .map(|(why, names)| format!("* Not comparable, since the runs {why}: {}\n", names.join(", ")));
    let section = |index: usize, title: &str, only_differences: bool| {
        let names = BTreeSet::from_iter(all.iter().flat_map(|run| run[index].keys()));
        let rows = names.into_iter().map(|name| {
            Vec::from_iter(
                [name.clone()]
                    .into_iter()
                    .chain(all.iter().map(|run| run[index].get(name).cloned().unwrap_or_default())),
            )
        });
        let rows = Vec::from_iter(
            rows.filter(|row| !only_differences || row[2..].iter().any(|cell| *cell != row[1])),
        );
        let header = [title.into()].into_iter().chain(runs.iter().map(|run| run.display().to_string()));
        if rows.is_empty() {
            "The recipes and their inputs are the same.\n".into()
        } else {
            table(header, rows)
        }
    };
    Ok(section(0, "key", true) + &section(1, "metric", false) + &String::from_iter(notes))
}

fn find(folder: &Path, depth: usize, rows: &mut Vec<Vec<String>>) {
    let mut add = |status: String, size: String, headline: Option<(&str, f64)>| {
        let headline = headline.map(|(name, value)| format!("{name} {}", show(name, value)));
        rows.push(vec![
            folder.display().to_string(),
            status,
            size,
            headline.unwrap_or_default(),
            age(folder),
        ]);
    };
    match (Standings::read(folder), Summary::read(folder)) {
        (Err(error), _) | (_, Err(error)) => add(error.to_string(), String::new(), None),
        (Ok(Some(sweep)), _) => {
            let (ended, count) =
                (sweep.count(State::Finished) + sweep.count(State::Stopped), sweep.trials.len());
            let best = sweep
                .best()
                .and_then(|_| sweep.ranking()[0].mean())
                .map(|mean| (sweep.goal.metric.as_str(), mean));
            // On Slurm, a running trial has its job's state as its reason.
            let ran_here =
                sweep.trials.iter().any(|entry| entry.status == State::Running && entry.reason.is_none());
            let status = if FolderLock::is_held(folder) {
                format!("running, {ended} done")
            } else if ended == count {
                "finished".into()
            } else if ran_here {
                format!("killed, {ended} done")
            } else {
                format!("{ended} done")
            };
            add(status, format!("{count} trials"), best);
        }
        (_, Ok(Some(run))) => {
            let headline = HEADLINE.into_iter().find_map(|name| Some((name, *run.metrics.get(name)?)));
            let idle = run.status == Status::Running && !FolderLock::is_held(folder);
            add(
                if idle { "killed".into() } else { stored_name(&run.status) },
                format!(
                    "{} steps",
                    if run.status == Status::Running { steps_taken(folder) } else { run.steps }
                ),
                headline,
            );
        }
        _ if depth > 0 => {
            let inside = BTreeSet::from_iter(
                fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()),
            );
            inside.iter().filter(|path| path.is_dir()).for_each(|inner| find(inner, depth - 1, rows));
        }
        _ => {}
    }
}

pub fn list(folder: Option<&Path>) -> Result<String> {
    if let Some(missing) = folder.filter(|folder| !folder.is_dir()) {
        return Err(Error::input(format!("{} is not a folder", missing.display()))
            .hint("name one that holds runs, such as results"));
    }
    let folder = folder.unwrap_or(Path::new("results"));
    let mut rows = Vec::new();
    find(folder, DEPTH, &mut rows);
    if rows.is_empty() {
        return Ok(format!("{} holds no run\n", folder.display()));
    }
    Ok(table(["folder", "status", "size", "result", "changed"].map(String::from), rows))
}
