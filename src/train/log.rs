//! `metrics.jsonl`: a line for each step, and one for each evaluation.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::step::{LOSS, TOKENS};
use super::tensorboard::{self, Events};
use crate::error::{FileContext, Result};
use crate::eval::texts;
use crate::metric::{Metric, Metrics, Unit};

pub const FILE: &str = "metrics.jsonl";
pub const STEP_SECONDS: Metric = Metric::new("perf.step_seconds", Unit::Number).timing();
/// Running totals. Like the step, the tokens continue from those of `train.from`.
pub const TOTAL_TOKENS: Metric = Metric::new("train.total_tokens", Unit::Count);
pub const TOTAL_SECONDS: Metric = Metric::new("perf.total_seconds", Unit::Number).timing();

/// `Log::default()` writes nothing, for ranks other than the main one.
#[derive(Default)]
pub struct Log {
    files: Option<(File, Events)>,
    path: PathBuf,
    pub overview: Overview,
}

/// The totals and latest values of a log, from which the run's summary is made.
#[derive(Default)]
pub struct Overview {
    pub lines: usize,
    pub step: u64,
    pub last_step: Metrics,
    /// The evaluation that came before any step.
    pub before: Metrics,
    pub tokens: f64,
    pub seconds: f64,
}

impl Overview {
    fn add_line(&mut self, step: u64, metrics: &Metrics) {
        if let (Some(tokens), Some(seconds)) = (metrics.get(TOKENS.name), metrics.get(STEP_SECONDS.name)) {
            self.tokens += tokens;
            self.seconds += seconds;
            if metrics.contains_key(LOSS.name) {
                self.last_step.clone_from(metrics);
            }
        } else if self.lines == 0 {
            self.before.clone_from(metrics);
        }
        self.lines += 1;
        self.step = step;
    }
}

impl Log {
    /// Keeps at most the first `lines` whole lines: those that the resumed checkpoint had seen.
    pub fn open(folder: &Path, lines: usize) -> Result<Self> {
        let path = folder.join(FILE);
        let file = File::options().create(true).read(true).append(true).open(&path).writing(&path)?;
        let mut reader = BufReader::new(&file);
        let mut line = Vec::new();
        let mut overview = Overview::default();
        let mut length = 0;
        let (mut events, known) = Events::open(folder, lines)?;
        while overview.lines < lines && reader.read_until(b'\n', &mut line).reading(&path)? > 0 {
            let Some(fields) =
                line.strip_suffix(b"\n").and_then(|line| serde_json::from_slice::<Map<_, _>>(line).ok())
            else {
                break;
            };
            let mut metrics: Metrics =
                fields.into_iter().filter_map(|(name, value)| Some((name, value.as_f64()?))).collect();
            let step = metrics.remove("step").unwrap_or(0.0) as u64;
            overview.add_line(step, &metrics);
            if overview.lines > known {
                events.append(step, &metrics)?;
            }
            length += line.len() as u64;
            line.clear();
        }
        file.set_len(length).writing(&path)?;
        if known > overview.lines {
            events = Events::open(folder, overview.lines)?.0;
        }
        Ok(Self { files: Some((file, events)), path, overview })
    }

    pub fn append(&mut self, step: u64, metrics: &Metrics) -> Result<()> {
        let metrics = &mut metrics.clone();
        if let Some((&tokens, &seconds)) = metrics.get(TOKENS.name).zip(metrics.get(STEP_SECONDS.name)) {
            metrics.entry(TOTAL_TOKENS.name.into()).or_insert(self.overview.tokens + tokens);
            metrics.extend([TOTAL_SECONDS.is(self.overview.seconds + seconds)]);
        }
        self.overview.add_line(step, metrics);
        let Some((file, events)) = &mut self.files else { return Ok(()) };
        let values = metrics.iter().map(|(name, &value)| (name.as_str(), Value::from(value)));
        let line: Value = [("step", Value::from(step))].into_iter().chain(values).collect();
        file.write_all(format!("{line}\n").as_bytes()).writing(&self.path)?;
        events.append(step, metrics)
    }

    /// Sends TensorBoard the texts of `[eval.samples]` that it does not have yet.
    pub fn show_texts(&self) -> Result<()> {
        let Some(run) = self.path.parent().filter(|_| self.files.is_some()) else { return Ok(()) };
        let all = texts::read(run);
        if all.is_empty() {
            return Ok(());
        }
        let (mut events, known) =
            Events::open_in(&run.join(tensorboard::FOLDER).join(texts::FOLDER), all.len())?;
        all[known..].iter().try_for_each(|texts| events.append_texts(texts))
    }

    /// The metrics of the evaluation after a step.
    pub fn evaluation(&self, step: u64) -> Result<Metrics> {
        let line = lines(self.path.parent().unwrap_or(&self.path))?
            .find(|line| line["step"] == step && line.get(STEP_SECONDS.name).is_none());
        let fields = line.iter().filter_map(Value::as_object).flatten().filter(|(name, _)| *name != "step");
        Ok(fields.filter_map(|(name, value)| Some((name.clone(), value.as_f64()?))).collect())
    }

    /// Flushes the log to disk. A checkpoint refers to its lines, so call this before saving one.
    pub fn sync(&self) -> Result<()> {
        self.files.iter().try_for_each(|(file, _)| file.sync_data().writing(&self.path))
    }
}

pub fn lines(folder: &Path) -> Result<impl Iterator<Item = Value>> {
    let path = folder.join(FILE);
    Ok(BufReader::new(File::open(&path).reading(&path)?)
        .lines()
        .map_while(|line| serde_json::from_str(&line.ok()?).ok()))
}
