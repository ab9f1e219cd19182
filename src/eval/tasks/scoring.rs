//! A model's answers to a task, and the metrics that they give.

use itertools::Itertools;
use serde_json::{Value, json};

use super::config::{TaskKind, Texts};
use super::likelihood;
use super::questions::Task;
use crate::data::tokenizer::Tokenizer;
use crate::data::{Dataset, Sample};
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::generate::{Engine, Generator};
use crate::metric::{Better, Metric, Metrics, Unit};
use crate::monitor::{self, Monitor};
use crate::random::Key;

/// Of a run: a file for each task, with a line for each row.
pub const FOLDER: &str = "tasks";

const SHARE: Metric = Metric::new("", Unit::Fraction).better(Better::Higher).chart("Accuracy");
/// As they are after `eval.NAME.`. Beside these, a task has the `accuracy` and the `perplexity` of any evaluation.
pub const METRICS: [Metric; 5] = [
    Metric::new("eval.*_error", Unit::Fraction),
    Metric::new("eval.target_perplexity", Unit::Number),
    Metric::new("eval.target_*", Unit::Fraction),
    Metric { name: "eval.accuracy_norm", ..SHARE },
    Metric { name: "eval.exact_match", ..SHARE },
];

fn shares(kind: &TaskKind) -> &'static [&'static str] {
    match kind {
        TaskKind::MultipleChoice { .. } => &["accuracy", "accuracy_norm"],
        TaskKind::Loglikelihood => &["accuracy"],
        TaskKind::Generate { .. } => &["exact_match"],
    }
}

pub fn main_metric(name: &str, kind: &TaskKind) -> String {
    format!("eval.{name}.{}", shares(kind)[0])
}

pub fn metric_names(name: &str, kind: &TaskKind) -> Vec<String> {
    let own = shares(kind).iter().flat_map(|share| [share.to_string(), format!("{share}_error")]);
    own.chain((*kind == TaskKind::Loglikelihood).then(|| "perplexity".into()))
        .map(|own| format!("eval.{name}.{own}"))
        .collect()
}

/// The name of the target's value of a task's metric, unless that is an error.
pub fn of_target(metric: &str) -> Option<String> {
    let (task, own) = metric.rsplit_once('.').filter(|(_, own)| !own.ends_with("_error"))?;
    Some(format!("{task}.target_{own}"))
}

/// A model that answers. All ranks call it together.
pub struct Judge<'a> {
    pub engine: &'a Engine,
    pub is_recurrent: bool,
    pub tokenizer: &'a dyn Tokenizer,
    pub ranks: &'a Ranks,
    pub monitor: &'a Monitor,
}

/// The first of the largest.
fn best(scores: impl Iterator<Item = f64>) -> Option<usize> {
    scores.position_min_by(|a, b| b.total_cmp(a))
}

impl Task {
    /// The part of a text that is compared, if `extract` finds one.
    fn extracted<'a>(&self, text: &'a str) -> Option<&'a str> {
        let Some(pattern) = &self.extract else { return Some(text.trim()) };
        let last = pattern.captures_iter(text).last()?;
        Some(last.iter().skip(1).flatten().find(|group| !group.is_empty()).or(last.get(0))?.as_str().trim())
    }
}

impl Judge<'_> {
    /// The task's metrics, and each row's scores or text.
    pub fn run(&self, task: &Task) -> Result<(Metrics, Vec<Value>)> {
        let progress = self.monitor.task(
            format!("task {}", task.name),
            monitor::Unit::Items,
            0,
            task.questions.len() as u64,
        );
        let rows = match &task.kind {
            TaskKind::Generate { max_new_tokens, stop, .. } => {
                self.generate(task, *max_new_tokens, stop.as_ref().map_or(&[], Texts::all), &progress)?
            }
            _ => self.score(task, &progress)?,
        };
        let count = rows.len() as f64;
        let mut values = Vec::new();
        for share in shares(&task.kind) {
            let mean = rows.iter().filter(|row| row[share] == true).count() as f64 / count;
            values.extend([mean, (mean * (1.0 - mean) / (count - 1.0).max(1.0)).sqrt()]);
        }
        values.push(
            (-rows.iter().filter_map(|row| row["log_probability"].as_f64()).sum::<f64>() / count).exp(),
        );
        Ok((metric_names(&task.name, &task.kind).into_iter().zip(values).collect(), rows))
    }

    fn score(&self, task: &Task, progress: &monitor::Task) -> Result<Vec<Value>> {
        let (model, mut rows) = (&*self.engine.model, Vec::new());
        let batches = likelihood::batches(model, &task.questions).into_iter().map(Ok);
        self.ranks.share(self.monitor, batches, |batch| likelihood::score(model, self.is_recurrent, batch), |batch, results| {
            for (question, own) in batch.iter().zip(results) {
                let scores = Vec::from_iter(own.iter().map(|(score, _)| *score));
                if scores.iter().any(|score| score.is_nan()) {
                    return Err(Error::failed(format!("the model's scores on the task {} are not finite", task.name)).hint("lower `lr`"));
                }
                let per_character = scores.iter().zip(&question.continuations).map(|(score, (_, length))| score / *length as f64);
                let (chosen, chosen_norm, right) = (best(scores.iter().copied()), best(per_character), Some(question.right));
                rows.push(match task.kind {
                    TaskKind::Loglikelihood => json!({ "row": rows.len(), "log_probability": scores[0], "accuracy": own[0].1 }),
                    _ => json!({
                        "row": rows.len(), "log_probabilities": scores, "answer": right, "chosen": chosen, "chosen_norm": chosen_norm,
                        "accuracy": chosen == right, "accuracy_norm": chosen_norm == right,
                    }),
                });
            }
            progress.advance(rows.len() as u64);
            Ok(())
        })?;
        Ok(rows)
    }

    fn generate(
        &self,
        task: &Task,
        max_new_tokens: usize,
        stops: &[String],
        progress: &monitor::Task,
    ) -> Result<Vec<Value>> {
        let stop_at = |text: &str| {
            stops.iter().filter(|stop| !stop.is_empty()).filter_map(|stop| text.find(stop)).min()
        };
        let has_ended = |ids: &[u32]| {
            !stops.is_empty() && self.tokenizer.decode(ids).is_ok_and(|text| stop_at(&text).is_some())
        };
        let generator = Generator {
            has_ended: Some(&has_ended),
            ..self.engine.generator(max_new_tokens, Key::new(0), self.monitor)
        };
        let room = generator.max_length.saturating_sub(max_new_tokens).max(1);
        let prompts = task
            .questions
            .iter()
            .map(|own| Sample::unlabelled(own.prompt[own.prompt.len().saturating_sub(room)..].into()));
        let mut rows = Vec::new();
        generator.answer_all(self.ranks, &Dataset::new(Vec::from_iter(prompts)), 0, &|done| progress.advance(done), |_, completions| {
            for mut completion in completions {
                completion.ids.pop_if(|last| generator.stop_tokens.contains(last));
                let mut text = self.tokenizer.decode(&completion.ids)?;
                text.truncate(stop_at(&text).unwrap_or(text.len()));
                let answer = &task.questions[rows.len()].answer;
                let (found, answer) = (task.extracted(&text), task.extracted(answer).unwrap_or(answer.trim()));
                rows.push(json!({ "row": rows.len(), "text": text, "extracted": found, "answer": answer, "exact_match": found == Some(answer) }));
            }
            Ok(())
        })?;
        Ok(rows)
    }
}
