//! `layer_types`: the kind of attention in each layer.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::models::checks::check_sliding_window;
use crate::nn::LayerSpec;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum LayerType {
    #[serde(rename = "full_attention")]
    Full,
    #[serde(rename = "sliding_attention")]
    Sliding,
    #[serde(rename = "linear_attention")]
    Linear,
}

impl LayerType {
    pub fn of(layer: &LayerSpec) -> Self {
        layer
            .attention()
            .map_or(Self::Linear, |own| if own.window().is_some() { Self::Sliding } else { Self::Full })
    }

    /// The `listed` types, or else full attention in every `period`-th layer and `other` in the rest.
    pub fn listed_or_periodic(
        listed: Option<Vec<Self>>,
        depth: usize,
        other: Self,
        period: usize,
    ) -> Result<Vec<Self>> {
        let periodic = || {
            (1..=depth).map(|number| if number.is_multiple_of(period) { Self::Full } else { other }).collect()
        };
        let types = listed.unwrap_or_else(periodic);
        Self::check(&types, depth, other).map(|()| types)
    }

    /// For a family whose layers are full, or of one `other` type.
    fn check(types: &[Self], depth: usize, other: Self) -> Result<()> {
        if types.len() != depth {
            return Err(Error::input(format!(
                "`layer_types` has {} entries for {depth} layers",
                types.len()
            )));
        }
        types.iter().find(|kind| ![Self::Full, other].contains(kind)).map_or(Ok(()), |kind| {
            Err(Error::input(format!(
                "{} in `layer_types` is not implemented for this family",
                serde_json::json!(kind)
            )))
        })
    }

    /// Each layer's window, where the sliding ones have this `size`.
    pub fn windows(types: &[Self], depth: usize, size: Option<usize>) -> Result<Vec<Option<usize>>> {
        Self::check(types, depth, Self::Sliding)?;
        check_sliding_window(size)?;
        if size.is_none() && types.contains(&Self::Sliding) {
            return Err(Error::input("`layer_types` has sliding layers, but no `sliding_window` is in use"));
        }
        Ok(types.iter().map(|kind| size.filter(|_| *kind == Self::Sliding)).collect())
    }

    /// Writes the number and the types of these layers into a config.
    pub fn write(layers: &[LayerSpec], config: &mut Value) {
        config["num_hidden_layers"] = layers.len().into();
        config["layer_types"] = serde_json::json!(Vec::from_iter(layers.iter().map(Self::of)));
    }
}
