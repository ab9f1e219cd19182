//! `runner list`

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::Args;
use indicatif::DecimalBytes;
use itertools::Itertools;
use jiff::Timestamp;
use rayon::prelude::*;
use serde_json::{Value, json};

use super::compare::check_metrics;
use super::names;
use super::output::{label, table};
use super::record::Record;
use crate::error::{Error, Result, suggest};
use crate::io::atomic::FolderLock;
use crate::io::{Store, folder};
use crate::metric::{Better, Metrics};
use crate::recipe::{Meaning, Settings};
use crate::results::{
    self, RESULTS, Standings, State, Status, Summary, TRIALS, headline_metrics, metric, show, steps_taken,
    stored_name,
};

#[derive(Args)]
pub struct ListArguments {
    /// The folder to search [default: results]
    folder: Option<PathBuf>,
    /// Filter by a recipe key, a sweep axis, a metric, `name`, `id` or `status`, with = != < <= > or >=
    #[arg(long = "where", value_name = "KEY=VALUE")]
    conditions: Vec<String>,
    /// Sort by a metric (best first), by `date` (newest first) or by `size` (largest first)
    #[arg(long, value_name = "METRIC")]
    sort: Option<String>,
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

/// A run or a sweep.
#[derive(Default)]
struct Item {
    folder: PathBuf,
    name: String,
    id: String,
    status: String,
    steps: Option<u64>,
    trials: Option<usize>,
    /// For a sweep, only the metric that it ranks by, with the winner's mean.
    metrics: Metrics,
    date: Option<Timestamp>,
    bytes: u64,
    settings: Settings,
    meaning: Option<Meaning>,
    /// For a trial, its sweep's axes.
    axes: BTreeMap<String, Value>,
    /// The settings that distinguish it from other items of the same name.
    distinguishing: Vec<(String, Value)>,
}

fn sweep_status(sweep: &Standings, folder: &Path) -> String {
    let ended = sweep.count(State::Finished) + sweep.count(State::Stopped);
    // On Slurm, a running trial has its job's state as its reason.
    let ran_here = sweep.trials.iter().any(|entry| entry.status == State::Running && entry.reason.is_none());
    if FolderLock::is_held(folder) {
        format!("running, {ended} done")
    } else if ended == sweep.trials.len() {
        "finished".into()
    } else if ran_here {
        format!("killed, {ended} done")
    } else {
        format!("{ended} done")
    }
}

impl Item {
    fn of_sweep(sweep: Standings, folder: &Path) -> Self {
        let mean = sweep.best().and_then(|_| sweep.ranking()[0].mean());
        let ends = [sweep.trials.first(), sweep.trials.last()].into_iter().flatten();
        let ends =
            Vec::from_iter(ends.filter_map(|entry| {
                Some(Record::read(&folder.join(TRIALS).join(&entry.id)).ok()?.settings())
            }));
        let (mut settings, varying) =
            (ends.first().cloned().unwrap_or_default(), Settings::differing(&Vec::from_iter(&ends)));
        settings.0.retain(|key, _| !varying.contains(key));
        settings.0.insert("axes".into(), sweep.axes.join(", ").into());
        Self {
            status: sweep_status(&sweep, folder),
            trials: Some(sweep.trials.len()),
            metrics: Metrics::from_iter(mean.map(|mean| (sweep.goal.metric.clone(), mean))),
            name: sweep.name,
            id: sweep.id,
            settings,
            ..Self::default()
        }
    }

    /// A run whose recipe cannot be read is still listed.
    fn of_run(folder: &Path, with_meaning: bool) -> Result<Option<Self>> {
        let record = Record::read(folder).ok();
        let (settings, meaning) = (
            record.as_ref().map(Record::settings),
            record.as_ref().filter(|_| with_meaning).map(Record::meaning),
        );
        let Some(run) = record.map_or_else(|| Summary::read(folder), |record| Ok(Some(record.summary)))?
        else {
            return Ok(None);
        };
        let is_running = run.status == Status::Running;
        Ok(Some(Self {
            status: if is_running && !FolderLock::is_held(folder) {
                "killed".into()
            } else {
                stored_name(&run.status)
            },
            steps: Some(if is_running { steps_taken(folder) } else { run.steps }),
            name: run.name,
            id: run.id,
            metrics: run.metrics,
            settings: settings.unwrap_or_default(),
            meaning,
            ..Self::default()
        }))
    }

    /// With `by_trial`, a sweep gives one item for each of its trials.
    fn read(folder: &Path, by_trial: bool) -> Vec<Self> {
        let read = Standings::read(folder).and_then(|sweep| match sweep {
            Some(sweep) if by_trial => {
                let mut trials =
                    Vec::from_iter(names::runs_in(folder)?.iter().flat_map(|trial| Self::read(trial, true)));
                let mut axes =
                    BTreeMap::from_iter(sweep.trials.into_iter().map(|entry| (entry.id, entry.values)));
                trials.iter_mut().for_each(|trial| trial.axes = axes.remove(&trial.id).unwrap_or_default());
                Ok(trials)
            }
            Some(sweep) => Ok(vec![Self::of_sweep(sweep, folder).in_folder(folder)]),
            None => Ok(Vec::from_iter(Self::of_run(folder, by_trial)?.map(|run| run.in_folder(folder)))),
        });
        read.unwrap_or_else(|error| {
            vec![Self { status: error.to_string(), ..Self::default() }.in_folder(folder)]
        })
    }

    fn in_folder(self, place: &Path) -> Self {
        let files = ["summary.json", "sweep.json"]
            .into_iter()
            .filter_map(|name| place.join(name).metadata().ok()?.modified().ok());
        Self {
            folder: place.into(),
            date: files.max().and_then(|time| time.try_into().ok()),
            bytes: folder::size(place),
            ..self
        }
    }

    fn value(&self, key: &str) -> Option<Value> {
        let own = match key {
            "name" => json!(self.name),
            "id" => json!(self.id),
            "status" => json!(self.status),
            "steps" => json!(self.steps),
            _ => json!(self.metrics.get(key)),
        };
        [Some(&own), self.axes.get(key), self.settings.0.get(key)]
            .into_iter()
            .flatten()
            .find(|value| !value.is_null())
            .cloned()
    }
}

struct Condition<'a> {
    key: &'a str,
    accepts: Vec<Ordering>,
    text: &'a str,
}

impl<'a> Condition<'a> {
    fn parse(whole: &'a str) -> Result<Self> {
        let refuse = || {
            Error::input(format!("--where {whole} is not a comparison"))
                .hint("write KEY=VALUE, such as optimizer.adamw.lr=1e-3")
        };
        let (key, rest) = whole.split_at(whole.find(['=', '!', '<', '>']).ok_or_else(refuse)?);
        let text = rest.trim_start_matches(['=', '!', '<', '>']);
        let accepts = match &rest[..rest.len() - text.len()] {
            "=" | "==" => vec![Ordering::Equal],
            "!=" => vec![Ordering::Less, Ordering::Greater],
            "<" => vec![Ordering::Less],
            "<=" => vec![Ordering::Less, Ordering::Equal],
            ">" => vec![Ordering::Greater],
            ">=" => vec![Ordering::Greater, Ordering::Equal],
            _ => return Err(refuse()),
        };
        Ok(Self { key: key.trim(), accepts, text: text.trim() })
    }

    /// Numbers compare as numbers, however they are written.
    fn holds(&self, item: &Item) -> bool {
        let Some(value) = item.value(self.key) else {
            // A run that lacks the key passes only `!=`.
            return self.accepts == [Ordering::Less, Ordering::Greater];
        };
        let wanted = self.text.parse::<toml::Value>().ok();
        let is_same = toml::Value::try_from(&value)
            .ok()
            .zip(wanted)
            .is_some_and(|(own, wanted)| crate::recipe::axes::same(&own, &wanted));
        let order = match value.as_f64().zip(self.text.parse::<f64>().ok()) {
            Some((own, wanted)) => own.total_cmp(&wanted),
            None if is_same || self.key == "id" && item.id.starts_with(self.text) => Ordering::Equal,
            None => label(&value).as_str().cmp(self.text.trim_start_matches("./")),
        };
        self.accepts.contains(&order)
    }
}

/// Fills in `distinguishing`: a trial's axes, or else the settings that differ among items of the same name.
fn find_distinguishing_settings(items: &mut [Item]) {
    let by_name = (0..items.len())
        .into_group_map_by(|&index| (items[index].name.clone(), items[index].trials.is_some()));
    for members in by_name.into_values() {
        let keys =
            Settings::distinguishing(&Vec::from_iter(members.iter().map(|&index| &items[index].settings)));
        for index in members {
            let item = &mut items[index];
            let mut distinguishing = Vec::from_iter(
                item.axes.clone().into_iter().filter(|(axis, value)| axis != "seed" && !value.is_null()),
            );
            let others = keys.iter().filter(|key| item.axes.is_empty() || *key == "seed");
            distinguishing
                .extend(others.filter_map(|key| Some((key.clone(), item.settings.0.get(key)?.clone()))));
            item.distinguishing = distinguishing;
        }
    }
}

fn sort(items: &mut [Item], by: &String, store: &Store) {
    match by.as_str() {
        "date" => items.sort_by_key(|item| std::cmp::Reverse(item.date)),
        "size" => items.sort_by_key(|item| std::cmp::Reverse(item.bytes)),
        _ => {
            let sign = if metric(by).better == Some(Better::Higher) { -1.0 } else { 1.0 };
            let cost = |item: &Item| item.metrics.get(by).map_or(f64::INFINITY, |value| sign * value);
            items.sort_by(|a, b| cost(a).total_cmp(&cost(b)));
            let having = items
                .iter()
                .filter(|item| item.metrics.contains_key(by))
                .filter_map(|item| item.meaning.as_ref());
            if let Some(basis) = Meaning::difference(by, &Vec::from_iter(having)) {
                store.monitor.warn(format!(
                    "`{by}` is not comparable across all of these runs, since they {}",
                    basis.difference()
                ));
            }
        }
    }
}

impl ListArguments {
    pub fn execute(self, store: &Store) -> Result<String> {
        let root = match &self.folder {
            Some(folder) => results::find_by_id_prefix(folder)?.unwrap_or(folder.clone()),
            None => RESULTS.into(),
        };
        if self.folder.is_some() && !root.is_dir() {
            return Err(Error::input(format!("{} is not a folder", root.display()))
                .hint("name one that holds runs, such as results"));
        }
        let conditions: Vec<Condition> =
            self.conditions.iter().map(|text| Condition::parse(text)).collect::<Result<_>>()?;
        let by_metric = self.sort.clone().filter(|by| !["date", "size"].contains(&by.as_str()));
        let by_trial = !conditions.is_empty() || by_metric.is_some();
        let mut items: Vec<Item> = results::find_all(&root, false)
            .par_iter()
            .flat_map(|folder| Item::read(folder, by_trial))
            .collect();
        if !items.is_empty() {
            let mut unknown =
                conditions.iter().filter(|own| items.iter().all(|item| item.value(own.key).is_none()));
            if let Some(own) = unknown.find(|own| Settings::check_key(own.key).is_err()) {
                let known = items.iter().flat_map(|item| {
                    item.metrics.keys().chain(item.axes.keys()).chain(item.settings.0.keys())
                });
                return Err(
                    Error::input(format!("no run has `{}`", own.key)).hint(suggest(own.key, known.unique()))
                );
            }
            check_metrics(by_metric.as_slice(), items.iter().flat_map(|item| item.metrics.keys()))?;
        }
        find_distinguishing_settings(&mut items);
        items.retain(|item| conditions.iter().all(|condition| condition.holds(item)));
        if let Some(by) = &self.sort {
            sort(&mut items, by, store);
        }
        if self.json {
            return Ok(format!("{:#}\n", Value::from_iter(items.iter().map(as_json))));
        } else if items.is_empty() {
            return Ok(format!(
                "{} holds no {}run\n",
                root.display(),
                if conditions.is_empty() { "" } else { "such " }
            ));
        }
        let rows = items.iter().map(|item| as_row(item, by_metric.as_deref()));
        Ok(table(
            ["folder", "status", "length", "result", "date", "size", "settings"].map(String::from),
            rows,
        ))
    }
}

fn as_json(item: &Item) -> Value {
    json!({
        "folder": item.folder.to_string_lossy(), "name": item.name, "id": item.id, "status": item.status, "steps": item.steps,
        "trials": item.trials, "date": item.date.map(|date| format!("{date:.0}")), "bytes": item.bytes,
        "settings": Value::from_iter(item.distinguishing.clone()), "metrics": item.metrics,
    })
}

fn as_row(item: &Item, by_metric: Option<&str>) -> Vec<String> {
    const SHOWN_SETTINGS: usize = 4;
    let goal = item.trials.and(item.metrics.keys().next()).map(String::as_str);
    let mut names = by_metric
        .into_iter()
        .chain(goal)
        .chain(headline_metrics(item.metrics.keys()).into_iter().map(String::as_str));
    let result = names.find_map(|name| Some(format!("{name} {}", show(name, *item.metrics.get(name)?))));
    let length = item
        .trials
        .map(|count| format!("{count} trials"))
        .or(item.steps.map(|steps| format!("{steps} steps")));
    let date = item
        .date
        .map(|date| date.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%F %R").to_string());
    let settings =
        item.distinguishing.iter().take(SHOWN_SETTINGS).map(|(key, value)| format!("{key}={}", label(value)));
    let more = (item.distinguishing.len() > SHOWN_SETTINGS)
        .then(|| format!("and {} more", item.distinguishing.len() - SHOWN_SETTINGS));
    let [length, result, date] = [length, result, date].map(Option::unwrap_or_default);
    let size = DecimalBytes(item.bytes).to_string();
    vec![
        item.folder.display().to_string(),
        item.status.clone(),
        length,
        result,
        date,
        size,
        settings.chain(more).join(" "),
    ]
}
