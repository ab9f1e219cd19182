//! Checkpoints store a layer's experts either stacked in two 3-D tensors, or with one tensor per expert matrix.
//! Models always use the stacked form.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::io::weights::{Pending, Stored};

/// Each stacked tensor, and the matrices of one expert that it concatenates by rows.
const STACKS: [(&str, &[&str]); 2] =
    [("gate_up_proj", &["gate_proj", "up_proj"]), ("down_proj", &["down_proj"])];

fn matrix_names(module: &str, expert: usize, matrices: &[&str]) -> Vec<String> {
    matrices.iter().map(|matrix| format!("{module}experts.{expert}.{matrix}.weight")).collect()
}

/// Replaces the experts' matrices by their stacks.
pub fn stack(tensors: &mut BTreeMap<String, Stored>) -> Result<()> {
    let modules = Vec::from_iter(
        tensors.keys().filter_map(|name| name.strip_suffix("experts.0.down_proj.weight")).map(String::from),
    );
    for module in modules {
        let count = (0..)
            .take_while(|&expert| tensors.contains_key(&matrix_names(&module, expert, STACKS[1].1)[0]))
            .count();
        for (stack, matrices) in STACKS {
            let names = (0..count).flat_map(|expert| matrix_names(&module, expert, matrices));
            let parts = names.map(|name| {
                tensors
                    .remove(&name)
                    .ok_or_else(|| Error::input(format!("the weights have no tensor {name}")))
            });
            let parts: Vec<Stored> = parts.collect::<Result<_>>()?;
            let &[rows, columns] = &parts[0].shape[..] else {
                return Err(Error::input(format!("{} is not a matrix", parts[0].name)));
            };
            let name = format!("{module}experts.{stack}");
            tensors.insert(
                name.clone(),
                Stored::joined(name, parts, vec![count, matrices.len() * rows, columns])?,
            );
        }
    }
    Ok(())
}

/// Splits a stacked tensor into per-expert matrices. Any other tensor is returned unchanged.
pub fn unstack(tensor: Pending) -> Vec<Pending> {
    for (stack, matrices) in STACKS {
        if let Some(module) = tensor.name.strip_suffix(&format!("experts.{stack}")) {
            let names =
                (0..tensor.shape[0]).flat_map(|expert| matrix_names(module, expert, matrices)).collect();
            let shape = vec![tensor.shape[1] / matrices.len(), tensor.shape[2]];
            return tensor.split(names, shape);
        }
    }
    vec![tensor]
}
