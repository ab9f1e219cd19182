//! RoPE settings, from `rope_parameters` or the older `rope_scaling`, and the frequencies that they give.

use std::f64::consts::TAU;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::io::text::from_json;

#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    /// One for each rotated pair of dimensions. With a partial RoPE they cover less than `head_dim`.
    pub frequencies: Vec<f32>,
    pub head_dim: usize,
    /// Multiplies the cosines and sines: YaRN's `attention_factor`.
    pub amplitude: f32,
    /// The context length after scaling: the original length times the factor.
    pub scaled_context: usize,
    /// Its settings, as `rope_parameters` holds them.
    pub parameters: Value,
}

#[derive(Deserialize)]
#[serde(tag = "rope_type", rename_all = "snake_case", deny_unknown_fields)]
enum Scaling {
    Default {},
    Linear {
        factor: f64,
    },
    /// As `Linear`, but only the first `partial_rotary_factor` of the pairs rotate.
    Proportional {
        factor: Option<f64>,
    },
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
    },
    Yarn {
        factor: Option<f64>,
        attention_factor: Option<f64>,
        beta_fast: Option<f64>,
        beta_slow: Option<f64>,
        mscale: Option<f64>,
        mscale_all_dim: Option<f64>,
        truncate: Option<bool>,
    },
}

impl Rope {
    pub fn parse(config: &Value, head_dim: usize, max_positions: usize) -> Result<Self> {
        let rope = Self::parse_partial(config, head_dim, max_positions)?;
        if 2 * rope.frequencies.len() < head_dim {
            return Err(Error::input("`partial_rotary_factor` is not implemented for this family"));
        }
        Ok(rope)
    }

    /// For a family in which `partial_rotary_factor` leaves the last dimensions of a head unrotated.
    pub fn parse_partial(config: &Value, head_dim: usize, max_positions: usize) -> Result<Self> {
        let key = if config["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" };
        Self::from_table(config, key, head_dim, max_positions)
            .map_err(|error| error.within(format!("`{key}`")))
    }

    /// The same settings without `partial_rotary_factor`, since servers rotate the whole head in a draft.
    pub fn whole_parameters(&self) -> Value {
        let mut parameters = self.parameters.clone();
        if let Some(table) = parameters.as_object_mut() {
            table.retain(|key, value| key != "partial_rotary_factor" || value.as_f64() == Some(1.0));
        }
        if parameters["rope_type"] == "proportional" {
            parameters["rope_type"] =
                if parameters["factor"].is_null() { "default" } else { "linear" }.into();
        }
        parameters
    }

    fn from_table(config: &Value, key: &str, whole_dim: usize, max_positions: usize) -> Result<Self> {
        let mut table = from_json::<Option<Map<String, Value>>>(&config[key])?.unwrap_or_default();
        table.retain(|_, value| !value.is_null());
        // Some checkpoints have these keys, and `transformers` ignores them.
        table
            .retain(|name, _| !["attn_factor", "extrapolation_factor", "finetuned"].contains(&name.as_str()));
        let old_name = table.remove("type");
        table.entry("rope_type").or_insert(old_name.unwrap_or("default".into()));
        let mut parameters = Value::from(table.clone());
        // These may stand inside the table or beside it.
        let mut number = |name: &str, default: f64| -> Result<f64> {
            let inside = table.remove(name).or_else(|| config["rope_parameters"].get(name).cloned());
            let value: Option<f64> =
                from_json(inside.as_ref().unwrap_or(&config[name])).map_err(|e| e.within(name))?;
            Ok(value.unwrap_or(default))
        };
        let base = number("rope_theta", 10_000.0)?;
        parameters["rope_theta"] = base.into();
        let original_context = number("original_max_position_embeddings", max_positions as f64)?;
        let rotary_dim = (number("partial_rotary_factor", 1.0)? * whole_dim as f64) as usize;
        let scaling =
            from_json(&table.into()).map_err(|error| error.hint("this RoPE setting is not implemented"))?;
        let is_proportional = matches!(scaling, Scaling::Proportional { .. });
        if !(2..=whole_dim).contains(&rotary_dim) || !is_proportional && !rotary_dim.is_multiple_of(2) {
            return Err(Error::input(format!(
                "`partial_rotary_factor` rotates {rotary_dim} of a head's {whole_dim} dimensions"
            ))
            .hint("it must rotate an even number of them, at least 2"));
        }

        let head_dim = if is_proportional { whole_dim } else { rotary_dim };
        let pairs = 0..rotary_dim / 2;
        let plain = pairs.clone().map(|pair| 1.0 / (base as f32).powf((2 * pair) as f32 / head_dim as f32));
        // Every scaling interpolates each frequency between its original value (0) and that divided by `factor` (1).
        let (factor, interpolation, amplitude): (f64, Vec<f64>, f64) = match scaling {
            Scaling::Default {} => (1.0, pairs.map(|_| 0.0).collect(), 1.0),
            Scaling::Linear { factor } => (factor, pairs.map(|_| 1.0).collect(), 1.0),
            Scaling::Proportional { factor } => (factor.unwrap_or(1.0), pairs.map(|_| 1.0).collect(), 1.0),
            Scaling::Llama3 { factor, low_freq_factor: low, high_freq_factor: high } => {
                let turns = plain.clone().map(|frequency| original_context * f64::from(frequency) / TAU);
                (factor, turns.map(|turns| (high - turns) / (high - low)).collect(), 1.0)
            }
            Scaling::Yarn {
                factor,
                attention_factor,
                beta_fast,
                beta_slow,
                mscale,
                mscale_all_dim,
                truncate,
            } => {
                let factor = factor.unwrap_or(max_positions as f64 / original_context);
                let pair_with = |turns: f64| {
                    head_dim as f64 * (original_context / (turns * TAU)).ln() / (2.0 * base.ln())
                };
                let mut first = pair_with(beta_fast.unwrap_or(32.0));
                let mut last = pair_with(beta_slow.unwrap_or(1.0));
                if truncate.unwrap_or(true) {
                    (first, last) = (first.floor(), last.ceil());
                }
                let first = first.max(0.0);
                let last = last.min(head_dim as f64 - 1.0);
                let span = if first == last { 0.001 } else { last - first };
                let gain = |scale: f64| 1.0 + 0.1 * scale * factor.max(1.0).ln();
                let amplitude = match (mscale, mscale_all_dim) {
                    (Some(top), Some(bottom)) if top != 0.0 && bottom != 0.0 => gain(top) / gain(bottom),
                    _ => gain(1.0),
                };
                (
                    factor,
                    pairs.map(|pair| (pair as f64 - first) / span).collect(),
                    attention_factor.unwrap_or(amplitude),
                )
            }
        };
        let scaled = plain.zip(interpolation).map(|(frequency, interpolation)| {
            let interpolation = interpolation.clamp(0.0, 1.0);
            (f64::from(frequency) * (1.0 - interpolation + interpolation / factor)) as f32
        });
        let mut frequencies: Vec<f32> = scaled.collect();
        if !frequencies.iter().all(|frequency| frequency.is_finite() && *frequency > 0.0) {
            return Err(Error::input("`rope_theta` and the scaling factors must be positive"));
        }
        frequencies.resize(head_dim / 2, 0.0);
        Ok(Self {
            frequencies,
            head_dim: whole_dim,
            amplitude: amplitude as f32,
            scaled_context: (original_context * factor) as usize,
            parameters,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_spellings_are_read() {
        for (config, expected) in [
            (json!({"rope_theta": 1e6}), [1.0, 0.001]),
            (json!({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}), [1.0, 0.001]),
            (json!({"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2}}), [0.5, 0.0005]),
            (
                json!({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}}),
                [0.5, 0.0005],
            ),
        ] {
            assert_eq!(Rope::parse(&config, 4, 64).unwrap().frequencies, expected, "{config}");
        }
    }

    #[test]
    fn what_is_not_implemented_is_named() {
        for (config, name) in [
            (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic"),
            (json!({"rope_parameters": {"rope_type": "longrope"}}), "longrope"),
            (json!({"rope_parameters": {"mrope_section": [1, 1]}}), "mrope_section"),
            (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ] {
            assert!(Rope::parse(&config, 4, 64).unwrap_err().to_string().contains(name), "{config}");
        }
    }
}
