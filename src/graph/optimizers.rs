//! Giving every trained tensor exactly one optimizer.

use crate::error::{Error, Result};
use crate::model;
use crate::ops::ParamSpec;
use crate::optim::{Group, OptimizerConfig};

/// Those that name their tensors choose first, then those that take only one role, and then the rest.
pub fn assign(config: Option<&OptimizerConfig>, trained: &[ParamSpec]) -> Result<Vec<Group>> {
    let rules = config.map(OptimizerConfig::rules).unwrap_or_default();
    let mut groups: Vec<Group> =
        rules.into_iter().map(|(name, rule)| Group { name, rule, specs: Vec::new() }).collect();
    let mut turns: Vec<&mut Group> = groups.iter_mut().collect();
    turns.sort_by_key(|group| (group.rule.patterns().is_none(), group.rule.only().is_none()));
    let (mut free, mut last) = (trained.to_vec(), None);
    for Group { name, rule, specs } in turns {
        let key = last.insert(format!("optimizer.{name}.params")).as_str();
        *specs = rule
            .patterns()
            .map_or_else(|| Ok(free.clone()), |patterns| model::select(trained, patterns))
            .map_err(|error| error.key(key))?;
        specs.retain(|spec| rule.only().is_none_or(|role| role == spec.role));
        if let Some(taken) = specs.iter().find(|spec| !free.contains(spec)) {
            return Err(Error::input(format!("two optimizers name {}", taken.name))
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
            Err(Error::input(format!("{} trains, and no optimizer has it", spec.name))
                .hint("add an optimizer for the rest, widen `params`, or narrow `model.trainable`")
                .key(key))
        }
        (None, _) => Ok(groups),
    }
}
