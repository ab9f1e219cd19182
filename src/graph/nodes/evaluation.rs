//! The nodes of `[eval]`.

use super::model::ModelOutputs;
use super::sources::{Models, Sources};
use super::tasks::Tasks;
use crate::data::{Dataset, tokenizer};
use crate::error::{Error, Result, suggest};
use crate::eval::{EVALUATIONS, EvalSetup, Evaluation, TEST, metric_names};
use crate::flow::Flow;
use crate::graph::wiring::{Graph, Output, Phase};
use crate::models::{CONFIDENCE, ROUTER_STATISTICS};
use crate::monitor::Monitor;
use crate::recipe::Recipe;
use crate::results::metric;

/// The length of a decoded answer when neither the data nor the evaluation sets one.
const ANSWER_TOKENS: usize = 64;

pub struct Evaluations {
    pub setup: EvalSetup,
    pub parts: Vec<&'static dyn Evaluation>,
    pub samples: Option<Output<Dataset>>,
    /// The test data, and the evaluations that run on it.
    pub test: Option<(Output<Dataset>, Vec<&'static dyn Evaluation>)>,
    pub tasks: Tasks,
}

impl Evaluations {
    pub fn new(
        recipe: &Recipe,
        models: &Models,
        [samples, test]: [Option<Output<Dataset>>; 2],
        tasks: Tasks,
        monitor: &Monitor,
    ) -> Self {
        let spec = &models.model.spec;
        let speculative = recipe.eval.speculative.as_ref();
        let max_new_tokens =
            speculative.and_then(|config| config.max_new_tokens).or(recipe.data.max_new_tokens());
        let setup = EvalSetup {
            config: recipe.eval.clone(),
            batch_size: recipe.eval_batch_size(),
            drafting: spec.drafting(),
            draft_tokens: spec.drafting().count(speculative.and_then(|config| config.draft_tokens), monitor),
            max_new_tokens: max_new_tokens.unwrap_or(ANSWER_TOKENS),
            has_held_out: samples.is_some(),
            knows_answers: recipe.has_greedy_answers()
                && speculative.is_some_and(|config| config.temperature == 0.0),
            sources: recipe
                .data
                .mix
                .iter()
                .filter(|entry| entry.data.holdout.is_some())
                .map(|entry| entry.name.clone())
                .collect(),
            has_target: models.target.is_some(),
            has_tokenizer: tokenizer::exists(models.tokenizer_source()),
            has_experts: spec.outputs().contains(&ROUTER_STATISTICS),
            has_draft_vocabulary: models.model.vocabulary_size.is_some(),
            is_recurrent: spec.is_recurrent(),
        };
        let wanted = |setup: &EvalSetup| {
            Vec::from_iter(EVALUATIONS.iter().copied().filter(|part| part.is_wanted(setup)))
        };
        let mut parts = wanted(&setup);
        parts.retain(|part| !part.reads_samples() || samples.is_some() || test.is_none());
        let mut of_test = wanted(&EvalSetup { has_held_out: true, ..setup.clone() });
        of_test.retain(|part| part.reads_samples());
        Self { setup, parts, samples, test: test.map(|data| (data, of_test)), tasks }
    }

    /// Whether the best checkpoint is chosen by an evaluation whose revision is above 1.
    pub fn chooses_by_revised(&self) -> bool {
        let Some(Ok((name, ..))) = self.setup.config.best.as_ref().map(|best| best.goal()) else {
            return false;
        };
        let revised = self.parts.iter().filter(|part| part.revision(&self.setup) > 1);
        revised.flat_map(|part| part.metrics()).any(|own| own.name == metric(name).name)
    }

    pub fn add_to(
        &self,
        graph: &mut Graph,
        recipe: &Recipe,
        sources: &Sources,
        model: &ModelOutputs,
        monitor: &Monitor,
    ) -> Result<()> {
        let stops = recipe.eval.speculative.as_ref().is_some_and(|config| config.min_confidence > 0.0);
        let has_head = model.offers.iter().any(|offer| offer.flow == Flow::Output(CONFIDENCE));
        let trains_head =
            recipe.loss.parts().iter().any(|(_, term)| term.needs().contains(&Flow::Output(CONFIDENCE)));
        if stops && has_head && !trains_head && recipe.model.clone().sources_mut().next().is_none() {
            return Err(Error::input("no loss term trains the confidence head that `min_confidence` needs")
                .hint("add [loss.confidence]")
                .key("eval.speculative.min_confidence"));
        }
        for part in &self.parts {
            let node = graph.add(part.name(), Phase::Evaluation, part.detail(&self.setup));
            node.revision = part.revision(&self.setup);
            if part.reads_samples() {
                node.requires(self.samples.as_ref(), Flow::HeldOutSamples)?;
            }
            node.reads(&model.model);
            node.requires_all(
                &part.needs(&self.setup),
                &[&sources.offers[..], &self.tasks.offers(), &model.offers].concat(),
            )?;
        }
        if let Some((data, parts)) = &self.test {
            let node = graph.add("eval.test", Phase::Evaluation, "once, on the final model".into());
            node.reads(data);
            node.reads(&model.model);
            let offers = [&sources.offers[..], &model.offers].concat();
            parts.iter().try_for_each(|part| node.requires_all(&part.needs(&self.setup), &offers))?;
        }
        let Some(best) = &recipe.eval.best else { return Ok(()) };
        let node = graph.add("eval.best", Phase::Evaluation, String::new());
        let (name, better, key) = best.goal()?;
        if name.starts_with(TEST) {
            return Err(Error::input(format!(
                "`{name}` is measured on the test data, which must not choose the best checkpoint"
            ))
            .hint("use a metric that starts with `eval.`")
            .key(key));
        } else if best.patience.is_some() && recipe.eval.every.is_none() {
            return Err(Error::input(
                "`patience` counts evaluations, and there is none between the first step and the last",
            )
            .hint("set `eval.every`")
            .key("eval.best.patience"));
        } else if self.samples.is_some() || self.tasks.questions.is_empty() {
            node.requires(self.samples.as_ref(), Flow::HeldOutSamples)?;
        }
        node.reads(&model.model);
        node.detail = format!("by {name}");
        // Timings are measured only once, at the end.
        let mut measured = metric_names(&self.parts, &self.setup, recipe.train.ema.is_some());
        measured.retain(|name| !metric(name).is_timing);
        if !measured.iter().any(|known| known == name) {
            let main =
                Vec::from_iter(measured.iter().map(String::as_str).filter(|name| !metric(name).is_detail));
            let hint =
                format!("{}\nthis run's evaluations measure {}", suggest(name, &measured), main.join(", "));
            return Err(Error::input(format!("this run's evaluations do not measure `{name}`"))
                .hint(hint)
                .key(key));
        }
        if let Some(warning) = metric(name).warn_of_direction(name, better) {
            monitor.warn(warning);
        }
        Ok(())
    }
}
