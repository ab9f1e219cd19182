//! `[eval.samples]`: text that the model generates at each evaluation.

use super::evaluation::{EvalContext, EvalPoint, EvalSetup, Evaluation, Workload};
use super::texts::{self, Text};
use crate::cost::Cost;
use crate::data::tokenizer::Conversation;
use crate::data::{Dataset, Sample};
use crate::error::Result;
use crate::generate::Generator;
use crate::metric::{Metric, Metrics};
use crate::models::Model;

pub struct Samples;

impl Evaluation for Samples {
    fn name(&self) -> &'static str {
        "eval.samples"
    }

    fn metrics(&self) -> Vec<Metric> {
        Vec::new()
    }

    fn is_wanted(&self, setup: &EvalSetup) -> bool {
        setup.config.samples.is_some()
    }

    fn reads_samples(&self) -> bool {
        false
    }

    fn detail(&self, setup: &EvalSetup) -> String {
        format!(
            "text for {} prompts",
            setup.config.samples.as_ref().map_or(0, |samples| samples.prompts.len())
        )
    }

    fn cost(&self, setup: &EvalSetup, work: &Workload) -> Cost {
        let tokens = setup
            .config
            .samples
            .as_ref()
            .map_or(0, |samples| samples.prompts.len().saturating_mul(samples.max_new_tokens));
        Cost { flops: work.flops_of(tokens), ..Cost::default() }
    }

    fn run(&self, context: &EvalContext, model: &dyn Model) -> Result<Metrics> {
        let (EvalPoint::Step(step) | EvalPoint::Final(step)) = context.moment else {
            return Ok(Metrics::new());
        };
        let config = context.setup.config.samples.as_ref().expect("it runs only with [eval.samples]");
        let tokenizer = context.tokenizer.expect("the graph supplies what an evaluation needs");
        let prompts = config
            .prompts
            .iter()
            .map(|text| tokenizer.prompt(&Conversation::asking(text)).map(Sample::unlabelled));
        let prompts: Vec<Sample> =
            prompts.collect::<Result<_>>().map_err(|error| error.key("eval.samples.prompts"))?;
        let engine = context.engine_of(model);
        // Every evaluation uses the same random numbers, so that only the model changes.
        let generator = Generator {
            temperature: config.temperature as f32,
            ..engine.generator(config.max_new_tokens, context.key.purpose("samples"), context.monitor)
        };
        let mut written = Vec::new();
        generator.answer_all(context.ranks, &Dataset::new(prompts), 0, &|_| {}, |_, completions| {
            for completion in completions {
                written.push(Text {
                    prompt: config.prompts[written.len()].clone(),
                    text: tokenizer.decode(&completion.ids)?,
                });
            }
            Ok(())
        })?;
        if let Some(folder) = context.folder {
            texts::write(folder, step, written)?;
        }
        Ok(Metrics::new())
    }
}
