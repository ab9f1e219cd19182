//! `quantization_config`. Only Qwen's FP8 format is supported: E4M3 weights, with a scale for each block.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::io::text::from_json;
use crate::io::weights::Stored;
use crate::models::checks::{check_implemented, check_sizes};
use crate::ops::{ParamSpec, Role};

pub const KEY: &str = "quantization_config";
/// The suffix of a scale tensor, after its weight's name.
const SCALES: &str = "_scale_inv";

#[derive(Clone, Deserialize)]
pub struct Fp8 {
    weight_block_size: [usize; 2],
    #[serde(default)]
    modules_to_not_convert: Option<Vec<String>>,
}

impl Fp8 {
    /// `None` if the checkpoint is not quantized.
    pub fn of(config: &Value) -> Result<Option<Self>> {
        let tables = [&config[KEY], &config["text_config"][KEY], &config["quantization"]];
        let Some(table) = tables.into_iter().find(|table| !table.is_null()) else { return Ok(None) };
        let hint = "use a checkpoint in bf16, or one of Qwen's in FP8";
        Self::parse(table).map(Some).map_err(|error| error.within(format!("`{KEY}`")).hint(hint))
    }

    fn parse(table: &Value) -> Result<Self> {
        let implemented = json!({
            "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "scale_fmt": "float",
            "weight_per_tensor": false, "act_per_tensor": false,
        });
        // The method is checked first, so that an error names it rather than one of its settings.
        check_implemented(table, &json!({ "quant_method": "fp8" }))?;
        check_implemented(table, &implemented)?;
        if table["quant_method"].is_null() {
            return Err(Error::input("a layout with no `quant_method`, such as MLX's, is not implemented"));
        } else if table["weight_block_size"].is_null() {
            return Err(Error::input("FP8 with no `weight_block_size` is not implemented"));
        }
        let own: Self = from_json(table)?;
        check_sizes(&own.weight_block_size.map(|size| ("weight_block_size", size)), &[]).map(|()| own)
    }

    /// Attaches each scale tensor to its FP8 weight, and removes it from the list.
    pub fn pair(&self, tensors: Vec<Stored>) -> Result<Vec<Stored>> {
        let (scales, weights): (Vec<_>, Vec<_>) =
            tensors.into_iter().partition(|stored| stored.name.ends_with(SCALES));
        let mut scales = BTreeMap::from_iter(scales.into_iter().map(|stored| (stored.name.clone(), stored)));
        let paired =
            weights.into_iter().map(|weight| match scales.remove(&format!("{}{SCALES}", weight.name)) {
                Some(scales) => weight.scaled_by(scales, self.weight_block_size),
                None => Ok(weight),
            });
        let paired: Vec<Stored> = paired.collect::<Result<_>>()?;
        Ok(paired.into_iter().chain(scales.into_values()).collect())
    }

    /// The bytes per element of a tensor in memory, if the config says that it is quantized.
    pub fn bytes(&self, spec: &ParamSpec) -> Option<f64> {
        let module = spec.name.trim_end_matches(".weight");
        let names =
            |entry: &String| entry.ends_with(module) || format!(".{module}.").contains(&format!(".{entry}."));
        let is_quantised =
            spec.role == Role::Matrix && !self.modules_to_not_convert.iter().flatten().any(names);
        is_quantised.then(|| 1.0 + size_of::<f32>() as f64 / self.weight_block_size[1] as f64)
    }
}
