//! A model's answers to a task, and the metrics that they give.

use itertools::Itertools;
use serde_json::{Value, json};

use super::config::{TaskKind, Texts};
use super::likelihood::{self, Likelihood};
use super::questions::{Question, Task};
use crate::data::tokenizer::Tokenizer;
use crate::data::{Dataset, Sample};
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::generate::{Engine, Generator};
use crate::metric::{Better, Metric, Metrics, Unit};
use crate::monitor::{self, Monitor};
use crate::random::Key;

/// The folder of a run that has a file for each task, with a line for each row.
pub const FOLDER: &str = "tasks";

const FRACTION: Metric = Metric::new("", Unit::Fraction).better(Better::Higher).chart("Accuracy");
/// The declarations for `eval.NAME.*`, without the task's name. A task's `accuracy` and `perplexity` use those of
/// the held-out loss.
pub const METRICS: [Metric; 5] = [
    Metric::new("eval.*_error", Unit::Fraction),
    Metric::new("eval.target_perplexity", Unit::Number),
    Metric::new("eval.target_*", Unit::Fraction),
    Metric { name: "eval.accuracy_norm", ..FRACTION },
    Metric { name: "eval.exact_match", ..FRACTION },
];

fn fraction_names(kind: &TaskKind) -> &'static [&'static str] {
    match kind {
        TaskKind::MultipleChoice { .. } => &["accuracy", "accuracy_norm"],
        TaskKind::Loglikelihood => &["accuracy"],
        TaskKind::Generate { .. } => &["exact_match"],
    }
}

pub fn main_metric(name: &str, kind: &TaskKind) -> String {
    format!("eval.{name}.{}", fraction_names(kind)[0])
}

pub fn metric_names(name: &str, kind: &TaskKind) -> Vec<String> {
    let own = fraction_names(kind).iter().flat_map(|name| [name.to_string(), format!("{name}_error")]);
    own.chain((*kind == TaskKind::Loglikelihood).then(|| "perplexity".into()))
        .map(|own| format!("eval.{name}.{own}"))
        .collect()
}

/// The name under which the target's value of a task's metric is reported. Standard errors have none.
pub fn of_target(metric: &str) -> Option<String> {
    let (task, own) = metric.rsplit_once('.').filter(|(_, own)| !own.ends_with("_error"))?;
    Some(format!("{task}.target_{own}"))
}

/// Scores a model on tasks. All ranks call it together.
pub struct TaskScorer<'a> {
    pub engine: &'a Engine,
    pub is_recurrent: bool,
    pub tokenizer: &'a dyn Tokenizer,
    pub ranks: &'a Ranks,
    pub monitor: &'a Monitor,
}

/// The index of the first largest score.
fn argmax(scores: impl Iterator<Item = f64>) -> Option<usize> {
    scores.position_min_by(|a, b| b.total_cmp(a))
}

impl Task {
    /// The part of a text that is compared, if `extract` finds one.
    fn extracted<'a>(&self, text: &'a str) -> Option<&'a str> {
        let Some(pattern) = &self.extract else { return Some(text.trim()) };
        let last = pattern.captures_iter(text).last()?;
        Some(last.iter().skip(1).flatten().find(|group| !group.is_empty()).or(last.get(0))?.as_str().trim())
    }

    /// A row's line in the task's file, from the likelihoods of its continuations.
    fn scored_row(&self, row: usize, question: &Question, likelihoods: &[Likelihood]) -> Result<Value> {
        let scores = Vec::from_iter(likelihoods.iter().map(|(score, _)| *score));
        if scores.iter().any(|score| score.is_nan()) {
            let message = format!("the model's scores on the task {} are not finite", self.name);
            return Err(Error::failed(message).hint("lower the learning rate (`lr`)"));
        }
        if self.kind == TaskKind::Loglikelihood {
            return Ok(json!({ "row": row, "log_probability": scores[0], "accuracy": likelihoods[0].1 }));
        }
        let per_character =
            scores.iter().zip(&question.continuations).map(|(score, (_, length))| score / *length as f64);
        let chosen = argmax(scores.iter().copied());
        let chosen_norm = argmax(per_character);
        let right = Some(question.right);
        Ok(json!({
            "row": row, "log_probabilities": scores, "answer": right, "chosen": chosen, "chosen_norm": chosen_norm,
            "accuracy": chosen == right, "accuracy_norm": chosen_norm == right,
        }))
    }

    /// A row's line in the task's file, from the text that the model generated.
    fn generated_row(&self, row: usize, text: &str) -> Value {
        let answer = &self.questions[row].answer;
        let answer = self.extracted(answer).unwrap_or(answer.trim());
        let found = self.extracted(text);
        let is_match = found == Some(answer);
        json!({ "row": row, "text": text, "extracted": found, "answer": answer, "exact_match": is_match })
    }
}

impl TaskScorer<'_> {
    /// The task's metrics, and each row's scores or text.
    pub fn run(&self, task: &Task) -> Result<(Metrics, Vec<Value>)> {
        let progress = self.monitor.task(
            format!("evaluating on {}", task.name),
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
        // In the order of `metric_names`: each fraction and its standard error, and then the perplexity, which only
        // a log-likelihood task has a name for.
        let mut values = Vec::new();
        for name in fraction_names(&task.kind) {
            let mean = rows.iter().filter(|row| row[name] == true).count() as f64 / count;
            values.extend([mean, (mean * (1.0 - mean) / (count - 1.0).max(1.0)).sqrt()]);
        }
        values.push(
            (-rows.iter().filter_map(|row| row["log_probability"].as_f64()).sum::<f64>() / count).exp(),
        );
        Ok((metric_names(&task.name, &task.kind).into_iter().zip(values).collect(), rows))
    }

    fn score(&self, task: &Task, progress: &monitor::Task) -> Result<Vec<Value>> {
        let model = &*self.engine.model;
        let batches = likelihood::batches(model, &task.questions).into_iter().map(Ok);
        let score_batch = |batch: &&[Question]| likelihood::score(model, self.is_recurrent, batch);
        let mut rows = Vec::new();
        self.ranks.share(self.monitor, batches, score_batch, |batch, results| {
            for (question, likelihoods) in batch.iter().zip(results) {
                rows.push(task.scored_row(rows.len(), question, &likelihoods)?);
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
        let prompts = Dataset::new(Vec::from_iter(prompts));
        generator.answer_all(self.ranks, &prompts, 0, &|done| progress.advance(done), |_, completions| {
            for mut completion in completions {
                completion.ids.pop_if(|last| generator.stop_tokens.contains(last));
                let mut text = self.tokenizer.decode(&completion.ids)?;
                text.truncate(stop_at(&text).unwrap_or(text.len()));
                rows.push(task.generated_row(rows.len(), &text));
            }
            Ok(())
        })?;
        Ok(rows)
    }
}
