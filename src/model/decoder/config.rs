//! A decoder's shape, from the `config.json` of a Llama, Mistral, Qwen2 or Qwen3.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::rope::Rope;
use super::{EMBEDDING, HEAD, POSITIONS};
use crate::error::{Error, Result};
use crate::model::Dimensions;
use crate::model::layer::{Places, Style};
use crate::ops::{Backend, Heads, ParamSpec, Role, Rotation};
use crate::store::text::from_json;

const MAX_COUNT: usize = 4096;
const MAX_SIZE: usize = 1 << 22;

#[derive(Debug, Clone, PartialEq)]
pub struct DecoderConfig {
    pub vocab: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub style: Style,
    /// Without it, positions are learned.
    pub rope: Option<Rope>,
    /// For each layer, how many tokens a query sees, its own included. `None` is all of them.
    pub windows: Vec<Option<usize>>,
    pub max_positions: usize,
    pub tied: bool,
    pub qk_norm: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub norm_bias: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

#[derive(Deserialize)]
struct Written {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: Option<f32>,
    max_position_embeddings: Option<usize>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<LayerType>>,
    architectures: Option<Vec<String>>,
}

/// Refuses settings that would change what the model computes, and that are not implemented.
fn check_settings(config: &Value, family: Family) -> Result<()> {
    let neutral = [
        ("hidden_act", json!("silu")),
        ("rope_interleaved", json!(false)),
        ("is_causal", json!(true)),
        ("quantization_config", Value::Null),
        ("attn_logit_softcapping", Value::Null),
        ("final_logit_softcapping", Value::Null),
        ("attention_chunk_size", Value::Null),
        ("dual_chunk_attention_config", Value::Null),
        ("per_layer_config", Value::Null),
    ];
    let windowless = (family == Family::Llama).then_some(("sliding_window", Value::Null));
    match neutral
        .into_iter()
        .chain(windowless)
        .find(|(key, value)| !config[key].is_null() && config[key] != *value)
    {
        Some((key, _)) => Err(Error::input(format!("`{key}` = {} is not implemented", config[key]))
            .hint("use a checkpoint without that setting")),
        None => Ok(()),
    }
}

/// Refuses widths, and counts of layers or heads, that are 0 or beyond any real model's.
pub fn check_sizes(widths: &[(&str, usize)], counts: &[(&str, usize)]) -> Result<()> {
    let mut all =
        widths.iter().map(|width| (width, MAX_SIZE)).chain(counts.iter().map(|count| (count, MAX_COUNT)));
    all.find(|((_, size), limit)| !(1..=*limit).contains(size)).map_or(Ok(()), |((key, size), limit)| {
        Err(Error::input(format!("`{key}` is {size}, and must lie between 1 and {limit}")))
    })
}

impl Written {
    fn windows(&self, config: &Value, family: Family) -> Result<Vec<Option<usize>>> {
        let depth = self.num_hidden_layers;
        let size = if config.get("sliding_window").is_some() { self.sliding_window } else { Some(4096) };
        let (size, first_sliding) = match family {
            Family::Llama => (None, depth),
            Family::Mistral => (size, 0),
            _ => {
                (size.filter(|_| self.use_sliding_window == Some(true)), self.max_window_layers.unwrap_or(28))
            }
        };
        if size == Some(0) {
            return Err(Error::input("`sliding_window` is 0").hint("write null for no window"));
        }
        match &self.layer_types {
            None => Ok((0..depth).map(|layer| size.filter(|_| layer >= first_sliding)).collect()),
            Some(types) if types.len() != depth => {
                Err(Error::input(format!("`layer_types` has {} entries for {depth} layers", types.len())))
            }
            Some(types) if size.is_none() && types.contains(&LayerType::SlidingAttention) => {
                Err(Error::input("`layer_types` has sliding layers, but no `sliding_window` is in use"))
            }
            Some(types) => {
                Ok(types.iter().map(|kind| size.filter(|_| *kind == LayerType::SlidingAttention)).collect())
            }
        }
    }
}

impl DecoderConfig {
    pub fn parse(config: &Value) -> Result<Self> {
        let family: Family = from_json(&config["model_type"]).map_err(|_| {
            Error::input(format!("`model_type` = {} is not implemented", config["model_type"]))
                .hint("the implemented types are llama, mistral, qwen2, qwen3, voxtral and gpt2")
        })?;
        check_settings(config, family)?;
        let written: Written = from_json(config)?;
        if let Some(other) =
            written.architectures.iter().flatten().find(|name| !name.ends_with("ForCausalLM"))
        {
            return Err(Error::input(format!("the architecture {other} is not implemented"))
                .hint("use a causal language model"));
        }
        let query = written.num_attention_heads;
        let default_dim = if family == Family::Qwen3 { 128 } else { written.hidden_size / query.max(1) };
        let heads = Heads {
            query,
            kv: written.num_key_value_heads.unwrap_or(query),
            dim: written.head_dim.unwrap_or(default_dim),
        };
        check_sizes(
            &[
                ("vocab_size", written.vocab_size),
                ("hidden_size", written.hidden_size),
                ("intermediate_size", written.intermediate_size),
            ],
            &[
                ("num_hidden_layers", written.num_hidden_layers),
                ("num_attention_heads", heads.query),
                ("num_key_value_heads", heads.kv),
                ("head_dim", heads.dim),
            ],
        )?;
        if !heads.query.is_multiple_of(heads.kv) || !heads.dim.is_multiple_of(2) {
            return Err(Error::input(
                "`num_key_value_heads` must divide `num_attention_heads`, and `head_dim` must be even",
            ));
        }
        let max_positions =
            written.max_position_embeddings.unwrap_or(if family == Family::Llama { 2048 } else { 32_768 });
        let rope = Rope::parse(config, heads.dim, max_positions)?;
        let attention_bias =
            written.attention_bias == Some(true) && matches!(family, Family::Llama | Family::Qwen3);
        Ok(Self {
            vocab: written.vocab_size,
            width: written.hidden_size,
            mlp_width: written.intermediate_size,
            style: Style { heads, eps: written.rms_norm_eps.unwrap_or(1e-6), layer_norm: false, gelu: None },
            windows: written.windows(config, family)?,
            max_positions: max_positions.max(rope.reach),
            rope: Some(rope),
            norm_bias: false,
            tied: written.tie_word_embeddings == Some(true),
            qk_norm: family == Family::Qwen3,
            qkv_bias: attention_bias || family == Family::Qwen2,
            output_bias: attention_bias,
            mlp_bias: written.mlp_bias == Some(true) && family == Family::Llama,
        })
    }

    /// Just a tied embedding, with no limit of length.
    pub fn without_layers(vocab: usize, width: usize) -> Self {
        let style =
            Style { heads: Heads { query: 1, kv: 1, dim: width }, eps: 0.0, layer_norm: false, gelu: None };
        let (mlp_width, rope, windows, qk_norm, qkv_bias, output_bias, mlp_bias, norm_bias) =
            Default::default();
        Self {
            vocab,
            width,
            mlp_width,
            style,
            rope,
            windows,
            max_positions: usize::MAX,
            tied: true,
            qk_norm,
            qkv_bias,
            output_bias,
            mlp_bias,
            norm_bias,
        }
    }

    /// The same decoder with only these layers.
    pub fn keep(&self, layers: &[usize]) -> Self {
        Self { windows: layers.iter().map(|&layer| self.windows[layer]).collect(), ..self.clone() }
    }

    /// What a tensor of the decoder that keeps `layers` was called before they were renumbered.
    pub fn name_in_source(name: &str, layers: &[usize]) -> String {
        let renumbered = || {
            let (index, rest) = name.strip_prefix("layers.")?.split_once('.')?;
            Some(format!("layers.{}.{rest}", layers[index.parse::<usize>().ok()?]))
        };
        renumbered().unwrap_or_else(|| name.into())
    }

    /// Makes the source's `config.json` describe this decoder's layers.
    pub fn write_layers(&self, config: &mut Value) {
        config["num_hidden_layers"] = self.windows.len().into();
        let sliding = config["use_sliding_window"] == true;
        if !config["layer_types"].is_null() || sliding {
            let name = |window: &Option<usize>| {
                if window.is_some() { "sliding_attention" } else { "full_attention" }
            };
            config["layer_types"] = self.windows.iter().map(name).collect();
        }
        if !config["max_window_layers"].is_null() || sliding {
            config["max_window_layers"] =
                self.windows.iter().take_while(|window| window.is_none()).count().into();
        }
    }

    /// The embedding or the head.
    pub fn table(&self, name: &str) -> ParamSpec {
        ParamSpec::new(name, &[self.vocab, self.width], Role::Table)
    }

    /// Every tensor, a tied one once.
    pub fn specs(&self) -> Vec<ParamSpec> {
        let (width, mlp) = (self.width, self.mlp_width);
        let (queries, keys) =
            (self.style.heads.query * self.style.heads.dim, self.style.heads.kv * self.style.heads.dim);

        let mut specs = vec![ParamSpec { alias: self.tied.then(|| HEAD.into()), ..self.table(EMBEDDING) }];
        specs.extend(
            self.rope.is_none().then(|| ParamSpec::new(POSITIONS, &[self.max_positions, width], Role::Table)),
        );
        let norm = |name: String| {
            ["weight", "bias"][..1 + usize::from(self.norm_bias)]
                .iter()
                .map(move |kind| ParamSpec::new(format!("{name}.{kind}"), &[width], Role::Vector))
        };
        for layer in 0..self.windows.len() {
            let vector =
                |name: &str, size| ParamSpec::new(format!("layers.{layer}.{name}"), &[size], Role::Vector);
            for (name, outs, ins, bias) in [
                ("self_attn.q_proj", queries, width, self.qkv_bias),
                ("self_attn.k_proj", keys, width, self.qkv_bias),
                ("self_attn.v_proj", keys, width, self.qkv_bias),
                ("self_attn.o_proj", width, queries, self.output_bias),
                ("mlp.gate_proj", mlp, width, self.mlp_bias),
                ("mlp.up_proj", mlp, width, self.mlp_bias),
                ("mlp.down_proj", width, mlp, self.mlp_bias),
            ] {
                if name == "mlp.gate_proj" && self.style.gelu.is_some() {
                    continue;
                }
                specs.push(ParamSpec::new(
                    format!("layers.{layer}.{name}.weight"),
                    &[outs, ins],
                    Role::Matrix,
                ));
                specs.extend(bias.then(|| vector(&format!("{name}.bias"), outs)));
            }
            if self.qk_norm {
                specs.extend(
                    ["self_attn.q_norm.weight", "self_attn.k_norm.weight"]
                        .map(|name| vector(name, self.style.heads.dim)),
                );
            }
            specs.extend(
                ["input_layernorm", "post_attention_layernorm"]
                    .into_iter()
                    .flat_map(|name| norm(format!("layers.{layer}.{name}"))),
            );
        }
        specs.extend(norm("norm".into()));
        specs.extend((!self.tied).then(|| self.table(HEAD)));
        specs
    }

    pub fn dimensions(&self) -> Dimensions {
        let Heads { query, kv, dim } = self.style.heads;
        Dimensions {
            vocab: self.vocab,
            width: self.width,
            layers: self.windows.len(),
            max_positions: self.max_positions,
            learned_positions: self.rope.is_none(),

            saved_per_layer: 4 * self.width
                + 2 * (query + kv) * dim
                + (2 + usize::from(self.style.gelu.is_none())) * self.mlp_width,
        }
    }

    /// Rows at these positions of their sequences, and at these slots among the keys.
    pub fn places(&self, positions: Arc<[u32]>, slots: Arc<[u32]>, backend: &Backend) -> Result<Places> {
        let rotation = self
            .rope
            .as_ref()
            .map(|rope| Rotation::new(&positions, &rope.frequencies, rope.amplitude, backend));
        Ok(Places { rotation: rotation.transpose()?, positions, slots })
    }

    /// The bytes of cached keys and values for one token.
    pub fn cache_bytes_per_token(&self) -> usize {
        self.windows.len() * 2 * self.style.heads.kv * self.style.heads.dim * size_of::<f32>()
    }
}
