//! `[prune]`: which of the source's layers the model keeps.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::decoder::DecoderSpec;
use crate::error::{Error, Result};

const CALIBRATION_SAMPLES: usize = 64;

/// Keeps only some of the source model's layers, and renumbers them from 0.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct PruneConfig {
    /// The layers to keep, counted from 0, in increasing order.
    #[schemars(length(min = 1), extend("x-displaces" = ["keep", "by", "calibration_samples"]))]
    pub keep_layers: Option<Vec<usize>>,
    /// How many layers to keep.
    #[schemars(range(min = 1), extend("x-displaces" = ["keep_layers"]))]
    pub keep: Option<usize>,
    /// How the `keep` layers are chosen. `even`, the default, spaces them evenly from the first layer to the last.
    /// `importance` takes those that change the hidden states most, measured as 1 − the mean cosine similarity
    /// between a layer's input and its output.
    pub by: Option<By>,
    /// The number of training samples that `importance` is measured on, 64 by default.
    #[schemars(range(min = 1))]
    pub calibration_samples: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum By {
    Even,
    Importance,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Pruning {
    Listed(Vec<usize>),
    /// A stage ranks the layers by importance on `samples` samples, and keeps the best `keep`.
    Ranked {
        keep: usize,
        samples: usize,
    },
}

impl PruneConfig {
    /// The defaults of the optional keys, for the run's record.
    pub fn resolved(&self) -> serde_json::Value {
        let samples = (self.by == Some(By::Importance)).then_some(CALIBRATION_SAMPLES);
        serde_json::json!({ "by": self.keep.map(|_| By::Even), "calibration_samples": samples })
    }

    pub fn plan(&self, depth: usize) -> Result<Pruning> {
        let refuse = |key: &str, message: String, hint: &str| Err(Error::input(message).hint(hint).key(key));
        if self.calibration_samples.is_some() && self.by != Some(By::Importance) {
            let message = "`calibration_samples` is used only to rank layers".into();
            return refuse("prune.calibration_samples", message, "remove it, or set `by = \"importance\"`");
        }
        match (&self.keep_layers, self.keep) {
            (Some(_), _) if self.by.is_some() => refuse(
                "prune.by",
                "`by` has no effect, since `keep_layers` already lists the layers".into(),
                "set `keep` instead, or remove `by`",
            ),
            (Some(layers), _) => match layers.iter().find(|&&layer| layer >= depth) {
                Some(layer) => {
                    let hint = format!("its {depth} layers are numbered 0 to {}", depth - 1);
                    refuse("prune.keep_layers", format!("the source has no layer {layer}"), &hint)
                }
                None if !layers.is_sorted_by(|a, b| a < b) => refuse(
                    "prune.keep_layers",
                    "the layers are repeated or out of order".into(),
                    "list each layer once, in increasing order",
                ),
                None => Ok(Pruning::Listed(layers.clone())),
            },
            (None, Some(keep)) if keep > depth => {
                refuse("prune.keep", format!("cannot keep {keep} layers"), &format!("the source has {depth}"))
            }
            (None, Some(keep)) if self.by == Some(By::Importance) => {
                Ok(Pruning::Ranked { keep, samples: self.calibration_samples.unwrap_or(CALIBRATION_SAMPLES) })
            }
            (None, Some(keep)) => Ok(Pruning::Listed(evenly(keep, depth))),
            (None, None) => {
                refuse("prune", "[prune] does not say what to keep".into(), "set `keep_layers` or `keep`")
            }
        }
    }
}

fn evenly(keep: usize, depth: usize) -> Vec<usize> {
    let gap = (depth - 1) as f64 / (keep - 1).max(1) as f64;
    (0..keep).map(|index| (index as f64 * gap).round_ties_even() as usize).collect()
}

/// Each layer's kind: the index of the first layer with the same tensor names and shapes.
fn kinds(source: &DecoderSpec) -> Vec<usize> {
    let tensors = Vec::from_iter(source.layers.iter().map(|layer| layer.tensors("")));
    tensors.iter().map(|own| tensors.iter().take_while(|other| *other != own).count()).collect()
}

/// Layers with the same shapes as those that the ranking will keep, so that the model can be planned before it runs.
pub(super) fn placeholder_layers(source: &DecoderSpec, keep: usize) -> Vec<usize> {
    if kinds(source).iter().all(|&kind| kind == 0) {
        (0..keep).collect()
    } else {
        evenly(keep, source.layers.len())
    }
}

/// The `keep` layers with the highest total importance. If the layers differ in kind, the result has the same
/// sequence of kinds as the evenly spaced layers.
pub fn most_important(source: &DecoderSpec, importance: &[f64], keep: usize) -> Vec<usize> {
    let kinds = kinds(source);
    let wanted = Vec::from_iter(placeholder_layers(source, keep).into_iter().map(|layer| kinds[layer]));
    // Dynamic programming: `best[n]` is the best choice of n of the layers so far, with its total importance.
    let mut best: Vec<Option<(f64, Vec<usize>)>> = vec![None; keep + 1];
    best[0] = Some((0.0, Vec::new()));
    for (layer, more) in importance.iter().enumerate() {
        for count in (0..keep).rev().filter(|&count| wanted[count] == kinds[layer]) {
            let longer =
                best[count].as_ref().map(|(total, layers)| (total + more, [&layers[..], &[layer]].concat()));
            if let Some(longer) =
                longer.filter(|own| best[count + 1].as_ref().is_none_or(|other| own.0 > other.0))
            {
                best[count + 1] = Some(longer);
            }
        }
    }
    best.swap_remove(keep).expect("the placeholder layers are one such choice").1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn even_layers_reach_both_ends() {
        let even = |keep, depth| {
            PruneConfig { keep_layers: None, keep: Some(keep), by: None, calibration_samples: None }
                .plan(depth)
                .unwrap()
        };
        assert_eq!(even(4, 30), Pruning::Listed(vec![0, 10, 19, 29]));
        assert_eq!(even(3, 3), Pruning::Listed(vec![0, 1, 2]));
        assert_eq!(even(1, 8), Pruning::Listed(vec![0]));
    }
}
