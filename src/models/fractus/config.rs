//! `kind = "fractus"`: its keys, its tensors and their initialization.

use candle_core::{Device, Tensor};
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::io::text::from_json;
use crate::models::checks::check_sizes;
use crate::models::loading::Init;
use crate::ops::{ParamSpec, Role};
use crate::random::Key;

pub const EMBEDDING: &str = "observe.weight";
pub const MODEL_TYPE: &str = "fractus";
const FORMAT: u32 = 1;

/// Keys that are left out come from the `init` folder, or else have the published values, except `routing`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct FractusConfig {
    /// The vocabulary size, by default the target's or the tokenizer's, or else 50257.
    #[schemars(range(min = 1))]
    pub vocab_size: Option<usize>,
    /// The hidden size, by default 1280.
    #[schemars(range(min = 1))]
    pub d_model: Option<usize>,
    /// The number of blocks, by default 16.
    #[schemars(range(min = 1))]
    pub n_layers: Option<usize>,
    /// The number of attention heads, by default 20.
    #[schemars(range(min = 1))]
    pub n_heads: Option<usize>,
    /// The size of each attention head, which must be `d_model / n_heads`.
    #[schemars(range(min = 1))]
    pub d_head: Option<usize>,
    /// The number of levels of the linear attention, by default 2.
    #[schemars(range(min = 1))]
    pub n_levels: Option<usize>,
    /// The number of oscillators, whose phases choose the experts, by default 16.
    #[schemars(range(min = 1))]
    pub n_oscillators: Option<usize>,
    /// The rank of the oscillators' coupling matrix, by default 8.
    #[schemars(range(min = 1))]
    pub coupling_rank: Option<usize>,
    /// The number of experts in each block, by default 128.
    #[schemars(range(min = 1))]
    pub n_experts: Option<usize>,
    /// The number of experts per token, by default 2.
    #[schemars(range(min = 1))]
    pub top_k: Option<usize>,
    /// The inner size of each expert, by default 2048.
    #[schemars(range(min = 1))]
    pub expert_d_ff: Option<usize>,
    /// The rank of an expert's two matrices, by default 64. With 0 they are dense.
    pub siren_rank: Option<usize>,
    /// The temperature of the router's softmax, by default 2.5.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub gate_temperature: Option<f64>,
    /// `token`, the default, routes each token by itself. `last` routes a whole chunk by its last token, as published,
    /// and so is not causal.
    pub routing: Option<Routing>,
    /// The router's input, which sets the phases. `mean`, the default, is the mean of a layer norm's output, which is
    /// zero for every token at initialization. `alternating` sums that output's features with alternating signs.
    pub router_input: Option<RouterInput>,
    /// The standard deviation of the initial embeddings, by default 1.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub embedding_std: Option<f64>,
    /// Multiplies the attention's recurrent state after each chunk. At the default of 1, the state grows without
    /// bound.
    #[schemars(range(min = 0, max = 1))]
    pub carry_decay: Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Routing {
    Last,
    Token,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RouterInput {
    Mean,
    Alternating,
}

/// The resolved value of every key.
#[derive(Debug, Clone, Copy, Deserialize)]
pub struct Shape {
    pub vocab_size: usize,
    pub d_model: usize,
    pub n_layers: usize,
    pub n_heads: usize,
    pub d_head: usize,
    pub n_levels: usize,
    pub n_oscillators: usize,
    pub coupling_rank: usize,
    pub n_experts: usize,
    pub top_k: usize,
    pub expert_d_ff: usize,
    pub siren_rank: usize,
    pub gate_temperature: f64,
    pub routing: Routing,
    pub router_input: RouterInput,
    pub carry_decay: f64,
}

impl FractusConfig {
    /// Its `config.json`. The recipe's keys come first, then those of `model.init`, then the published values.
    pub(super) fn merge_config(&self, init_config: &Value, vocab: Option<usize>) -> Value {
        let mut config = json!({
            "model_type": MODEL_TYPE, "format": FORMAT, "vocab_size": vocab.unwrap_or(50_257), "d_model": 1280, "n_layers": 16,
            "n_heads": 20, "d_head": null, "n_levels": 2, "n_oscillators": 16, "coupling_rank": 8, "n_experts": 128, "top_k": 2,
            "expert_d_ff": 2048, "siren_rank": 64, "gate_temperature": 2.5, "routing": "token", "router_input": "mean", "carry_decay": 1.0,
        });
        let own = json!(self);
        for (key, value) in config.as_object_mut().into_iter().flatten() {
            *value = [&own[key], &init_config[key]]
                .into_iter()
                .find(|value| !value.is_null())
                .unwrap_or(value)
                .clone();
        }
        let [width, heads] = ["d_model", "n_heads"].map(|key| config[key].as_u64().unwrap_or(0));
        config["d_head"] =
            self.d_head.map_or(width.checked_div(heads).unwrap_or(0), |size| size as u64).into();
        config
    }
}

impl Shape {
    pub fn parse(config: &Value) -> Result<Self> {
        if config["format"] != FORMAT {
            return Err(Error::input(format!(
                "its format is {}, but this version of runner reads format {FORMAT}",
                config["format"]
            ))
            .hint("upgrade runner"));
        }
        let shape: Self = from_json(config)?;
        let sizes = |keys: &[&'static str]| {
            Vec::from_iter(keys.iter().map(|&key| (key, config[key].as_u64().unwrap_or(0) as usize)))
        };
        let counts = sizes(&[
            "n_layers",
            "n_heads",
            "n_levels",
            "n_oscillators",
            "coupling_rank",
            "n_experts",
            "top_k",
        ]);
        check_sizes(
            &[
                sizes(&["vocab_size", "d_model", "expert_d_ff"]),
                vec![("siren_rank", shape.siren_rank.max(1))],
            ]
            .concat(),
            &counts,
        )?;
        if shape.n_heads.checked_mul(shape.d_head) != Some(shape.d_model) {
            return Err(Error::input(format!(
                "`n_heads` times `d_head` must be `d_model`, {}",
                shape.d_model
            ))
            .key("model.n_heads"));
        } else if shape.top_k > shape.n_experts {
            return Err(Error::input(format!("`top_k` is more than the {} experts", shape.n_experts))
                .key("model.top_k"));
        }
        Ok(shape)
    }

    /// Every tensor under its name in the original's checkpoints, with its initializer.
    pub fn tensors(&self) -> Vec<(ParamSpec, Initializer)> {
        let Self {
            d_model: d,
            n_experts: e,
            expert_d_ff: f,
            siren_rank: r,
            n_oscillators: n,
            coupling_rank,
            ..
        } = *self;
        let within = |bound: f64| Initializer::Uniform(-bound, bound);
        let fan = |gain: f64, size: usize| within((gain / size as f64).sqrt());
        let vector = |name: &str, shape: &[usize], initializer| {
            (ParamSpec::new(name, shape, Role::Vector), initializer)
        };
        let matrix = |name: &str, shape: &[usize], inputs_first, initializer| {
            (ParamSpec { inputs_first, ..ParamSpec::new(name, shape, Role::Matrix) }, initializer)
        };
        let zeros = Initializer::Uniform(0.0, 0.0);
        let ones = Initializer::Uniform(1.0, 1.0);

        let mut block = Vec::new();
        for norm in ["norm_attn", "norm_kur", "norm_moe"] {
            block.extend([
                vector(&format!("{norm}.weight"), &[d], ones),
                vector(&format!("{norm}.bias"), &[d], zeros),
            ]);
        }
        block.extend([
            matrix("attn.w_qkv", &[3, d, d], true, fan(1.0, d)),
            vector("attn.b_qkv", &[3, d], zeros),
            matrix("attn.w_out", &[d, d], true, fan(1.0, d)),
            vector("attn.b_out", &[d], zeros),
            vector("attn.level_logits", &[self.n_levels], zeros),
            vector("kuramoto.omega", &[n], within(0.35)),
            vector("kuramoto.coupling_u", &[n, coupling_rank], within(1.0)),
            vector("kuramoto.coupling_lambda", &[coupling_rank], Initializer::Uniform(0.01, 0.51)),
            vector("moe.b1", &[e, f], zeros),
            vector("moe.b2", &[e, d], zeros),
        ]);
        for (half, ins, outs) in [(1, d, f), (2, f, d)] {
            block.extend(match r {
                0 => vec![matrix(&format!("moe.w{half}"), &[e, ins, outs], true, fan(2.0, ins))],
                _ => vec![
                    matrix(&format!("moe.V{half}"), &[e, ins, r], true, fan(2.0, ins + r)),
                    matrix(&format!("moe.U{half}"), &[e, outs, r], false, fan(2.0, outs + r)),
                    vector(&format!("moe.scale{half}"), &[e, 1, 1], ones),
                ],
            });
        }
        let table = ParamSpec {
            alias: Some("output_head.weight".into()),
            ..ParamSpec::new(EMBEDDING, &[self.vocab_size, d], Role::Table)
        };
        let blocks = (0..self.n_layers).flat_map(|index| {
            block.iter().map(move |(spec, initializer)| {
                (ParamSpec { name: format!("blocks.{index}.{}", spec.name), ..spec.clone() }, *initializer)
            })
        });
        // Training reads neither of these heads, but the original's checkpoints have them.
        let unused = ["confidence_head", "salience_head"].into_iter().flat_map(|head| {
            [
                vector(&format!("{head}.weight"), &[1, d], fan(1.0, d)),
                vector(&format!("{head}.bias"), &[1], fan(1.0, d)),
            ]
        });
        [(table, Initializer::Normal)].into_iter().chain(blocks).chain(unused).collect()
    }
}

#[derive(Clone, Copy)]
pub enum Initializer {
    Normal,
    Uniform(f64, f64),
}

impl Initializer {
    pub fn draw(self, spec: &ParamSpec, init: Init) -> Result<Tensor> {
        let Self::Uniform(low, high) = self else { return init.draw(spec) };
        let key = Key::new(init.seed).purpose("init").purpose(&spec.name);
        let values = (0..spec.count())
            .into_par_iter()
            .map(|index| (low + (high - low) * key.with(index).uniform()) as f32);
        Ok(Tensor::from_vec(values.collect(), spec.shape.as_slice(), &Device::Cpu)?)
    }
}
