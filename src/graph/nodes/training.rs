//! The nodes of a step: its policy, the loss terms and the optimizers.

use crate::error::{Error, Result};
use crate::flow::Flow;
use crate::graph::wiring::{Edge, Graph, Phase};
use crate::models::{self, ModelPlan};
use crate::ops::ParamSpec;
use crate::optim::{OptimizerConfig, ParamGroup};
use crate::recipe::Recipe;

/// `offers` are what the target and the model give. It returns each optimizer with its tensors.
pub fn add_to(
    graph: &mut Graph,
    recipe: &Recipe,
    model: &ModelPlan,
    offers: &[Edge],
) -> Result<Vec<ParamGroup>> {
    if let Some(sampling) = recipe.train.scheduled_sampling {
        sampling.check(model.spec.is_recurrent())?;
        let detail = format!("{} of the inputs", sampling.token_fraction);
        graph
            .add("train.scheduled_sampling", Phase::Step, detail)
            .requires_all(&[Flow::TokenInputs], offers)?;
    }
    let terms = recipe.loss.parts();
    let mut gradients = Vec::new();
    for (name, term) in &terms {
        let node = graph.add(format!("loss.{name}"), Phase::Step, format!("weight {}", term.weight()));
        node.revision = term.revision();
        node.requires_all(&[vec![Flow::Predictions], term.needs()].concat(), offers)?;
        gradients.push(node.offers(Flow::Gradients));
    }
    if terms.iter().all(|(_, term)| term.weight() == 0.0) {
        let hint = "add a term such as [loss.cross_entropy], with a weight above 0";
        return Err(Error::input("[loss] has no term with any weight").hint(hint).key("loss"));
    }
    let groups = assign(recipe.optimizer.as_ref(), &model.trained)?;
    for ParamGroup { name, optimizer, specs } in &groups {
        let detail = format!("lr {:e}, {} tensors", optimizer.lr(), specs.len());
        let node = graph.add(format!("optimizer.{name}"), Phase::Step, detail);
        node.revision = optimizer.revision();
        node.requires_all(&[Flow::Gradients], &gradients)?;
    }
    Ok(groups)
}

/// Assigns every trained tensor to exactly one optimizer. Optimizers with `params` choose first, then those
/// limited to one role (as Muon is to matrices), and then the rest.
fn assign(config: Option<&OptimizerConfig>, trained: &[ParamSpec]) -> Result<Vec<ParamGroup>> {
    let optimizers = config.map(OptimizerConfig::parts).unwrap_or_default();
    let mut groups: Vec<ParamGroup> = optimizers
        .into_iter()
        .map(|(name, optimizer)| ParamGroup { name, optimizer, specs: Vec::new() })
        .collect();
    let mut turns: Vec<&mut ParamGroup> = groups.iter_mut().collect();
    turns.sort_by_key(|group| (group.optimizer.patterns().is_none(), group.optimizer.only().is_none()));
    let (mut free, mut last) = (trained.to_vec(), None);
    for ParamGroup { name, optimizer, specs } in turns {
        let key = last.insert(format!("optimizer.{name}.params")).as_str();
        *specs = optimizer
            .patterns()
            .map_or_else(|| Ok(free.clone()), |patterns| models::select(trained, patterns))
            .map_err(|error| error.key(key))?;
        specs.retain(|spec| optimizer.only().is_none_or(|role| role == spec.role));
        if let Some(taken) = specs.iter().find(|spec| !free.contains(spec)) {
            return Err(Error::input(format!("two optimizers both match {}", taken.name))
                .hint("narrow `params`, or remove it from one")
                .key(key));
        } else if specs.is_empty() {
            return Err(Error::input(format!("[optimizer.{name}] has no tensor to update"))
                .hint(format!("give it `params`, or remove it with `optimizer.{name} = false`"))
                .key(key));
        }
        free.retain(|spec| !specs.contains(spec));
    }
    match (free.first(), last) {
        (_, None) => Err(Error::input("the recipe has no optimizer")
            .hint("add [optimizer.adamw] with an `lr`")
            .key("optimizer")),
        (Some(spec), Some(key)) => {
            Err(Error::input(format!("{} is trainable, but no optimizer updates it", spec.name))
                .hint("add an optimizer for the rest, widen `params`, or narrow `model.trainable`")
                .key(key))
        }
        (None, _) => Ok(groups),
    }
}
