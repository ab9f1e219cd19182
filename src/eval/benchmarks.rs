//! `[eval.tasks]` as one of a run's evaluations.

use serde_json::json;

use super::evaluation::{EvalContext, EvalPoint, EvalSetup, Evaluation, Workload};
use super::tasks::{self, TaskScorer};
use crate::cost::Cost;
use crate::error::Result;
use crate::flow::Flow;
use crate::io::atomic;
use crate::metric::{Metric, Metrics};
use crate::models::Model;

/// The estimate's guesses for a task whose rows have not been read yet.
const GUESSED_ROWS: usize = 2000;
const GUESSED_TOKENS: usize = 70;
/// The decoding state of a batch of rows, and a chunk of logits.
const BATCH_BYTES: f64 = 3e8;

pub struct Tasks;

impl Evaluation for Tasks {
    fn name(&self) -> &'static str {
        "eval.tasks"
    }

    fn metrics(&self) -> Vec<Metric> {
        tasks::METRICS.into()
    }

    fn is_wanted(&self, setup: &EvalSetup) -> bool {
        !setup.config.tasks.is_empty()
    }

    fn reads_samples(&self) -> bool {
        false
    }

    fn detail(&self, setup: &EvalSetup) -> String {
        Vec::from_iter(
            setup.config.tasks.iter().map(|(name, task)| format!("{name}: {}", task.kind.describe())),
        )
        .join("; ")
    }

    fn names(&self, setup: &EvalSetup) -> Vec<String> {
        setup.config.tasks.iter().flat_map(|(name, task)| tasks::metric_names(name, &task.kind)).collect()
    }

    fn needs(&self, _: &EvalSetup) -> Vec<Flow> {
        vec![Flow::Questions]
    }

    fn runs_on_ema(&self) -> bool {
        true
    }

    fn cost(&self, setup: &EvalSetup, work: &Workload) -> Cost {
        let each = setup.config.tasks.values().map(|task| {
            let new_tokens = if let tasks::TaskKind::Generate { max_new_tokens, .. } = task.kind {
                max_new_tokens
            } else {
                0
            };
            task.limit.unwrap_or(GUESSED_ROWS).saturating_mul(GUESSED_TOKENS.saturating_add(new_tokens))
        });
        Cost {
            flops: work.flops_of(each.fold(0, usize::saturating_add)),
            memory: BATCH_BYTES.min(64.0 * work.model.weight_bytes),
            disk: 0.0,
        }
    }

    fn run(&self, context: &EvalContext, model: &dyn Model) -> Result<Metrics> {
        let &EvalContext { setup, ranks, monitor, .. } = context;
        let tokenizer = context.tokenizer.expect("the graph supplies what an evaluation needs");
        let scorer = TaskScorer {
            engine: &context.engine_of(model),
            is_recurrent: setup.is_recurrent,
            tokenizer,
            ranks,
            monitor,
        };
        let mut metrics = Metrics::new();
        for task in context.tasks {
            let (task_metrics, rows) = scorer.run(task)?;
            metrics.extend(task_metrics);
            if let (EvalPoint::Final(_), Some(folder)) = (context.moment, context.folder) {
                let lines = String::from_iter(rows.iter().map(|row| format!("{}\n", json!(row))));
                atomic::write(&folder.join(tasks::FOLDER).join(format!("{}.jsonl", task.name)), lines)?;
            }
        }
        Ok(metrics)
    }
}
