//! Finding declared metrics, and the manual's example metric through the evaluator.

use super::*;
use crate::data::{Dataset, Sample};
use crate::distributed::Ranks;
use crate::monitor::Monitor;
use crate::ops::Backend;
use crate::random::Key;
use crate::testing::pruned;

#[path = "../../docs/examples/answer_length.rs"]
mod answer_length;

#[test]
fn the_manuals_metric_is_measured_and_shown_beside_the_others() {
    let model = pruned("llama", &[0]);
    let setup = EvalSetup {
        knows_answers: false,
        config: EvalConfig::default(),
        batch_size: 2,
        drafting: model.drafting(),
        draft_tokens: 4,
        max_new_tokens: 4,
        has_held_out: true,
        sources: Vec::new(),
        has_target: false,
        has_tokenizer: false,
        has_experts: false,
        has_draft_vocabulary: false,
        is_recurrent: false,
    };
    let samples = [3, 6].map(|length| Sample::new(vec![7; length], vec![true; length]));
    let context = EvalContext {
        setup: &setup,
        data: &Dataset::new(samples.to_vec()),
        teacher: None,
        engine: None,
        tokenizer: None,
        tasks: &[],
        stop_tokens: &[],
        logits: &Default::default(),
        moment: EvalPoint::Unlogged,
        folder: None,
        timed_target: None,
        backend: &Backend::CPU,
        ranks: &Ranks::single(),
        key: Key::new(0),
        monitor: &Monitor::silent(),
    };
    let evaluations: &[&dyn Evaluation] = &[&loss::HeldOutLoss, &answer_length::AnswerLength];
    let evaluator = Evaluator { evaluations, context, sources: &[], test: None, teacher: None, engine: None };
    let metrics = evaluator.run(&*model, EvalPoint::Unlogged, None).unwrap();
    let mut declared = metric_names(evaluations, &setup, false);
    declared.sort();
    assert!(metrics.keys().eq(&declared), "{metrics:?}");
    assert!(evaluator.describe(&metrics).contains("answer_length 3.500"));
}

#[test]
fn every_metric_of_an_evaluation_is_found_by_its_name() {
    for declared in EVALUATIONS.iter().flat_map(|evaluation| evaluation.metrics()) {
        let name = declared.of_slot(0);
        assert_eq!(metric(&name).map(|found| found.is_timing), Some(declared.is_timing), "{name}");
    }
}
