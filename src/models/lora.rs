//! `[lora]`: low-rank adapters on a pretrained model's linear layers (Hu et al., 2021).

use std::collections::BTreeSet;

use candle_core::{DType, Device, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::build::{BuildOptions, WeightPrecision};
use super::decoder::DecoderSpec;
use super::families::Family;
use crate::error::{Error, Result, suggest};
use crate::io::weights::Pending;
use crate::nn::{Adapters, LinearSpec};
use crate::ops::{Lora, Param, ParamSpec, Role};
use crate::random::Key;

/// Freezes a pretrained model, and trains two low-rank matrices for each of its linear layers. The run writes the
/// adapter to `adapter/` in PEFT's format, and the merged weights to `model/`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct LoraConfig {
    /// The rank of the adapter matrices: PEFT's `r`.
    #[schemars(range(min = 1, max = 4096))]
    pub rank: usize,
    /// PEFT's `lora_alpha`: the adapter's output is multiplied by `alpha / rank`. By default it equals `rank`.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub alpha: Option<f64>,
    /// The linear layers to adapt, by the ends of their names as in PEFT's `target_modules`: `q_proj`, or
    /// `layers.3.mlp.up_proj`. By default all projections of every layer. Experts and their router stay frozen.
    // A set, so that the order in the recipe does not change the run's id.
    #[schemars(with = "Option<Vec<String>>", length(min = 1))]
    pub modules: Option<BTreeSet<String>>,
    /// `int8` keeps the frozen weight matrices in 8 bits during training. For `model/`, the adapter is merged into
    /// the original weights.
    pub base_precision: WeightPrecision,
}

impl Default for LoraConfig {
    fn default() -> Self {
        Self { rank: 8, alpha: None, modules: None, base_precision: WeightPrecision::Source }
    }
}

/// One linear module of `transformers`. GPT-2 fuses Q, K and V in one module, so those layers share one A matrix.
#[derive(Clone)]
pub struct AdaptedModule {
    /// The module's name in checkpoints.
    pub stored_name: String,
    layers: Vec<LinearSpec>,
}

impl AdaptedModule {
    fn a(&self, rank: usize) -> ParamSpec {
        let LinearSpec { name, in_features, .. } = &self.layers[0];
        ParamSpec::new(format!("{name}.lora_A.weight"), &[rank, *in_features], Role::Matrix)
    }

    fn is_named(&self, end: &str) -> bool {
        let mut names = self.layers.iter().map(|layer| &layer.name).chain([&self.stored_name]);
        names.any(|name| format!(".{name}").ends_with(&format!(".{end}")))
    }
}

fn b(layer: &LinearSpec, rank: usize) -> ParamSpec {
    ParamSpec::new(format!("{}.lora_B.weight", layer.name), &[layer.out_features, rank], Role::Matrix)
}

/// The name of the checkpoint module that holds a linear layer's weight.
fn stored_module(family: &dyn Family, layer: &LinearSpec) -> Option<String> {
    let weight = Pending {
        name: format!("{}.weight", layer.name),
        shape: vec![layer.out_features, layer.in_features],
        dtype: DType::F32,
        produce: Box::new(|| Err(Error::failed("this tensor is used only for its name"))),
    };
    family.pack(vec![weight]).iter().find_map(|stored| Some(stored.name.strip_suffix(".weight")?.into()))
}

#[derive(Clone)]
pub struct LoraSpec {
    pub rank: usize,
    pub alpha: f64,
    pub modules: Vec<AdaptedModule>,
    pub seed: u64,
}

impl LoraConfig {
    pub(super) fn plan(&self, family: &dyn Family, decoder: &DecoderSpec, seed: u64) -> Result<LoraSpec> {
        let mut modules: Vec<AdaptedModule> = Vec::new();
        for (index, layer) in decoder.layers.iter().enumerate() {
            for linear in layer.projections() {
                let linear = LinearSpec { name: format!("layers.{index}.{}", linear.name), ..linear.clone() };
                // Gemma 4 stores one projection for all the layers together.
                let own = stored_module(family, &linear).filter(|name| name.contains(&format!(".{index}.")));
                match (own, modules.last_mut()) {
                    (Some(name), Some(last)) if last.stored_name == name => last.layers.push(linear),
                    (Some(stored_name), _) => {
                        modules.push(AdaptedModule { stored_name, layers: vec![linear] })
                    }
                    (None, _) => {}
                }
            }
        }
        if let Some(ends) = &self.modules {
            if let Some(end) = ends.iter().find(|end| !modules.iter().any(|module| module.is_named(end))) {
                let known = BTreeSet::from_iter(
                    modules.iter().filter_map(|module| module.stored_name.rsplit('.').next()),
                );
                return Err(Error::input(format!("`{end}` matches no linear layer that LoRA can adapt"))
                    .hint(suggest(end, known))
                    .also("without `modules`, LoRA adapts all of them")
                    .key("lora.modules"));
            }
            modules.retain(|module| ends.iter().any(|end| module.is_named(end)));
        }
        if modules.is_empty() {
            return Err(Error::input("the model has no layer to adapt")
                .hint("keep a layer, or remove [lora]")
                .key("lora"));
        }
        Ok(LoraSpec { rank: self.rank, alpha: self.alpha.unwrap_or(self.rank as f64), modules, seed })
    }
}

impl LoraSpec {
    pub fn tensors(&self) -> Vec<ParamSpec> {
        let each = self.modules.iter().map(|module| {
            [module.a(self.rank)].into_iter().chain(module.layers.iter().map(|layer| b(layer, self.rank)))
        });
        each.flatten().collect()
    }

    /// As in PEFT, A is uniform in ±1/√in_features and B is zero, so that training starts from the base model.
    fn initial_a(&self, spec: &ParamSpec, source_layers: &[usize]) -> Result<Tensor> {
        let key = Key::new(self.seed)
            .purpose("init")
            .purpose(&DecoderSpec::name_in_source(&spec.name, source_layers));
        let bound = (spec.shape[1] as f64).sqrt().recip();
        let values = (0..spec.count()).map(|index| (bound * (2.0 * key.with(index).uniform() - 1.0)) as f32);
        Ok(Tensor::from_vec(values.collect(), spec.shape.as_slice(), &Device::Cpu)?)
    }

    pub(super) fn build(&self, options: &BuildOptions) -> Result<LoraWeights> {
        let mut weights = LoraWeights { spec: self.clone(), params: Vec::new(), adapters: Adapters::new() };
        for module in &self.modules {
            let spec = module.a(self.rank);
            let a = options.param(&spec, || self.initial_a(&spec, options.layers))?;
            weights.params.push(a.clone());
            for layer in &module.layers {
                let spec = b(layer, self.rank);
                let b = options
                    .param(&spec, || Ok(Tensor::zeros(spec.shape.as_slice(), DType::F32, &Device::Cpu)?))?;
                weights.params.push(b.clone());
                weights.adapters.insert(
                    layer.name.clone(),
                    Lora { a: a.clone(), b, scale: (self.alpha / self.rank as f64) as f32 },
                );
            }
        }
        Ok(weights)
    }
}

pub struct LoraWeights {
    pub spec: LoraSpec,
    /// In the order of `spec.tensors()`.
    pub(super) params: Vec<Param>,
    pub(super) adapters: Adapters,
}

impl LoraWeights {
    /// A and B of one of its modules, on the host.
    pub fn matrices(&self, module: &AdaptedModule) -> Result<[Tensor; 2]> {
        let each = Vec::from_iter(module.layers.iter().map(|layer| &self.adapters[&layer.name]));
        let parts = each.iter().map(|lora| lora.b.unrounded()).collect::<Result<Vec<_>>>()?;
        Ok([each[0].a.unrounded()?, Tensor::cat(&parts, 0)?])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_of_modules_is_not_a_setting() {
        let settings = |text: &str| serde_json::json!(toml::from_str::<LoraConfig>(text).unwrap());
        assert_eq!(
            settings("modules = ['v_proj', 'q_proj', 'v_proj']"),
            settings("modules = ['q_proj', 'v_proj']")
        );
    }
}
