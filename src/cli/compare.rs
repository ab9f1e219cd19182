//! `runner compare`

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use clap::Args;
use itertools::Itertools;

use super::names;
use super::output::{label, table};
use super::record::Record;
use crate::error::{Error, Result, suggest};
use crate::graph::Environment;
use crate::recipe::{Meaning, Settings};
use crate::results::{Standings, headline_metrics, metric, show, stored_name};

/// With more runs than this, each is a row and not a column.
const SIDE_BY_SIDE: usize = 4;
/// With more keys than this, a row lists them in one cell.
const KEY_COLUMNS: usize = 5;
/// How many metrics are shown by default when each run is a row.
const MAIN_METRICS: usize = 4;

#[derive(Args)]
pub struct CompareArguments {
    /// Two or more runs, or a sweep to compare its trials
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// The metrics to show [default: all; with more than four runs, the main ones]
    #[arg(long, value_name = "M,...", value_delimiter = ',')]
    metrics: Vec<String>,
}

/// Fails for a name that none of the runs has.
pub fn check_metrics<'a>(wanted: &[String], known: impl Iterator<Item = &'a String>) -> Result<()> {
    let known = BTreeSet::from_iter(known);
    wanted.iter().find(|name| !known.contains(name)).map_or(Ok(()), |name| {
        Err(Error::input(format!("no run has the metric `{name}`")).hint(suggest(name, known)))
    })
}

/// A metric's heading, and its value in each run.
type Line = (String, Vec<String>);

impl CompareArguments {
    pub fn execute(self, environment: &Environment) -> Result<String> {
        let mut runs = Vec::new();
        for name in &self.runs {
            for folder in names::runs_in(&names::stored(name, environment)?)? {
                runs.push(Record::read(&folder)?);
            }
        }
        if runs.len() < 2 {
            return Err(Error::input("there are fewer than two runs to compare")
                .hint("name two runs or more, or a sweep"));
        }
        let known = || runs.iter().flat_map(|run| run.summary.metrics.keys());
        check_metrics(&self.metrics, known())?;
        let shown = Vec::from_iter(known().sorted().dedup().filter(|name| match runs.len() {
            _ if !self.metrics.is_empty() => self.metrics.contains(name),
            ..=SIDE_BY_SIDE => !metric(name).is_detail,
            _ => headline_metrics(known()).iter().take(MAIN_METRICS).any(|own| own == name),
        }));

        // A metric that is not comparable gets a `*`, and the reason is given below the table.
        let meanings = Vec::from_iter(runs.iter().map(Record::meaning));
        let mut reasons: BTreeMap<&str, Vec<&String>> = BTreeMap::new();
        let mut lines: Vec<Line> = vec![
            ("(status)".into(), runs.iter().map(|run| stored_name(&run.summary.status)).collect()),
            ("(steps)".into(), runs.iter().map(|run| run.summary.steps.to_string()).collect()),
        ];
        for name in shown {
            let having = runs.iter().zip(&meanings).filter(|(run, _)| run.summary.metrics.contains_key(name));
            let basis = Meaning::difference(name, &Vec::from_iter(having.map(|(_, meaning)| meaning)));
            if let Some(basis) = basis {
                reasons.entry(basis.difference()).or_default().push(name);
            }
            let values = runs.iter().map(|run| run.summary.metrics.get(name).map(|&value| show(name, value)));
            lines.push((
                format!("{name}{}", basis.map_or("", |_| " *")),
                values.map(Option::unwrap_or_default).collect(),
            ));
        }
        let notes = reasons.iter().map(|(why, names)| {
            format!("* Not comparable, since the runs {why}: {}\n", names.iter().join(", "))
        });

        let settings = Vec::from_iter(runs.iter().map(Record::settings));
        let all = Vec::from_iter(&settings);
        let with_values = |keys: Vec<String>| {
            let values =
                |key: &String| all.iter().map(|own| own.0.get(key).map(label).unwrap_or_default()).collect();
            Vec::from_iter(keys.iter().map(|key| (key.clone(), values(key))))
        };
        let tables = match runs.len() {
            ..=SIDE_BY_SIDE => side_by_side(&runs, with_values(Settings::differing(&all)), lines),
            _ => row_by_row(
                &runs,
                axes(&runs).unwrap_or_else(|| with_values(Settings::distinguishing(&all))),
                lines,
            ),
        };
        Ok(tables + &String::from_iter(notes))
    }
}

/// If all the runs are trials of one sweep: their values on each axis, and their seeds.
fn axes(runs: &[Record]) -> Option<Vec<Line>> {
    let sweep =
        Standings::read(runs.iter().map(|run| run.folder.ancestors().nth(2)).all_equal_value().ok()??)
            .ok()??;
    let entries = runs.iter().map(|run| sweep.trials.iter().find(|entry| entry.id == run.lock.id));
    let entries: Vec<_> = entries.collect::<Option<_>>()?;
    let each = sweep.axes.iter().enumerate().filter(|(_, axis)| *axis != "seed");
    let axes = each.map(|(index, axis)| {
        (axis.clone(), entries.iter().map(|entry| entry.labels[index].clone()).collect())
    });
    let seeds: Line = ("seed".into(), entries.iter().map(|entry| entry.seed.to_string()).collect());
    Some(axes.chain([seeds]).filter(|(_, values)| !values.iter().all_equal()).collect())
}

fn side_by_side(runs: &[Record], keys: Vec<Line>, metrics: Vec<Line>) -> String {
    let section = |title: &str, lines: Vec<Line>| {
        let header =
            [title.into()].into_iter().chain(runs.iter().map(|run| run.folder.display().to_string()));
        table(header, lines.into_iter().map(|(name, values)| [vec![name], values].concat()))
    };
    let keys = if keys.is_empty() {
        "The recipes and their inputs are the same.\n".into()
    } else {
        section("key", keys)
    };
    keys + &section("metric", metrics)
}

fn row_by_row(runs: &[Record], mut keys: Vec<Line>, mut metrics: Vec<Line>) -> String {
    if keys.len() > KEY_COLUMNS {
        // Too many columns: each run lists only the keys in which it differs from the most common value.
        let usual = |values: &[String]| {
            values
                .iter()
                .counts()
                .into_iter()
                .max_by_key(|&(value, count)| (count, value))
                .map(|(value, _)| value.clone())
        };
        let usual = Vec::from_iter(keys.iter().map(|(_, values)| usual(values).unwrap_or_default()));
        let setting = |key: &String, value: &String| {
            format!("{key} = {}", if value.is_empty() { "none" } else { value })
        };
        let departures = (0..runs.len()).map(|run| {
            let own = keys.iter().zip(&usual).filter(|((_, values), usual)| values[run] != **usual);
            own.map(|((key, values), _)| setting(key, &values[run])).join("\n")
        });
        let title = format!(
            "differences from the most common settings:\n{}",
            keys.iter().zip(&usual).map(|((key, _), usual)| setting(key, usual)).join("\n")
        );
        keys = vec![(title, departures.collect())];
    }
    metrics.retain(|(name, values)| name != "(status)" || values.iter().any(|status| status != "finished"));
    let places = Vec::from_iter(runs.iter().map(|run| run.folder.components().collect::<Vec<_>>()));
    let shared = (0..)
        .take_while(|&depth| places.iter().all(|own| own.len() > depth + 1 && own[depth] == places[0][depth]))
        .count();
    let title = if shared == 0 {
        "run".into()
    } else {
        format!("run in\n{}", PathBuf::from_iter(&places[0][..shared]).display())
    };
    let folders = places.iter().map(|own| PathBuf::from_iter(&own[shared..]).display().to_string()).collect();
    let columns = [vec![(title, folders)], keys, metrics].concat();
    let rows = (0..runs.len()).map(|run| columns.iter().map(|(_, values)| values[run].clone()).collect());
    table(columns.iter().map(|(name, _)| name.clone()), rows)
}
