//! Whisper's encoder and Voxtral's projector, frozen: from samples to a decoder's embeddings.

use std::collections::HashMap;

use candle_core::{Device, Tensor};
use serde::Deserialize;
use serde_json::json;

use super::mel::{HOP, log_mel};
use super::section;
use crate::error::{Error, Result};
use crate::model::Repository;
use crate::model::decoder::DecoderConfig;
use crate::model::layer::{Layer, Modules, Places, Sight, Style, Work};
use crate::monitor::Monitor;
use crate::ops::{Backend, Gelu, Heads, Linear, Norm, Param, ParamSpec, Role, Tape, Value};
use crate::store::text::from_json;

pub const TOWER: &str = "audio_tower";
pub const PROJECTOR: &str = "multi_modal_projector";
const KERNEL: usize = 3;

/// A layer's modules: what a decoder calls each, and what Whisper does.
const MODULES: [(&str, &str); 5] = [
    ("input_layernorm", "self_attn_layer_norm"),
    ("post_attention_layernorm", "final_layer_norm"),
    ("self_attn.o_proj", "self_attn.out_proj"),
    ("mlp.up_proj", "fc1"),
    ("mlp.down_proj", "fc2"),
];

#[derive(Debug, Clone, Deserialize)]
pub struct AudioConfig {
    hidden_size: usize,
    /// Also the width of the frames that the projector joins into one token.
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_mel_bins: usize,
    /// The encoder's frames in one window.
    max_source_positions: usize,
    /// The id whose embeddings the audio replaces.
    #[serde(skip)]
    pub token: u32,
    /// The decoder's width.
    #[serde(skip)]
    pub width: usize,
}

impl AudioConfig {
    pub(super) fn parse(config: &serde_json::Value, decoder: &DecoderConfig) -> Result<Self> {
        let defaults = json!({
            "hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 20,
            "num_mel_bins": 128, "max_source_positions": 1500,
        });
        let written = section(config, "audio_config", defaults);
        for (key, value) in [("activation_function", &written), ("projector_hidden_act", config)]
            .map(|(key, table)| (key, &table[key]))
        {
            if !value.is_null() && value != "gelu" {
                return Err(Error::input(format!("`{key}` = {value} is not implemented")));
            }
        }
        let token: u32 =
            from_json(&config["audio_token_id"]).map_err(|error| error.within("`audio_token_id`"))?;
        let own = Self {
            token,
            width: decoder.width,
            ..from_json(&written).map_err(|error| error.within("`audio_config`"))?
        };
        let sizes = [
            own.hidden_size,
            own.intermediate_size,
            own.num_attention_heads,
            own.num_mel_bins,
            own.max_source_positions,
        ];
        let fits = sizes.iter().all(|size| (1..=1 << 16).contains(size))
            && own.num_hidden_layers <= 1024
            && own.hidden_size.is_multiple_of(own.num_attention_heads)
            && own.intermediate_size.is_multiple_of(own.hidden_size)
            && (own.max_source_positions * own.hidden_size).is_multiple_of(own.intermediate_size)
            && (token as usize) < decoder.vocab;
        if fits {
            Ok(own)
        } else {
            Err(Error::input("the sizes in `audio_config`, or `audio_token_id`, do not fit each other"))
        }
    }

    fn windows(&self, samples: usize) -> usize {
        samples.div_ceil(2 * self.max_source_positions * HOP).max(1)
    }

    /// The embeddings that a clip of so many samples becomes.
    pub fn tokens_for(&self, samples: usize) -> usize {
        self.windows(samples) * self.max_source_positions * self.hidden_size / self.intermediate_size
    }

    /// The FLOPs of encoding one window.
    pub fn flops(&self) -> f64 {
        let weights: usize = self.specs().iter().map(ParamSpec::count).sum();
        let attention = 2 * self.num_hidden_layers * self.max_source_positions * self.hidden_size;
        2.0 * self.max_source_positions as f64 * (weights + attention) as f64
    }

    pub fn specs(&self) -> Vec<ParamSpec> {
        let (width, wide, mut specs) = (self.hidden_size, self.intermediate_size, Vec::new());
        let mut module = |name: String, shape: &[usize], bias: bool| {
            let role = if shape.len() == 1 { Role::Vector } else { Role::Matrix };
            specs.push(ParamSpec::new(format!("{name}.weight"), shape, role));
            specs.extend(bias.then(|| ParamSpec::new(format!("{name}.bias"), &shape[..1], Role::Vector)));
        };
        module(format!("{TOWER}.conv1"), &[width, self.num_mel_bins, KERNEL], true);
        module(format!("{TOWER}.conv2"), &[width, width, KERNEL], true);
        module(format!("{TOWER}.embed_positions"), &[self.max_source_positions, width], false);
        for layer in 0..self.num_hidden_layers {
            let shapes: [&[usize]; 5] = [&[width], &[width], &[width, width], &[wide, width], &[width, wide]];
            for ((_, name), shape) in MODULES.into_iter().zip(shapes) {
                module(format!("{TOWER}.layers.{layer}.{name}"), shape, true);
            }
            for name in ["q", "k", "v"] {
                module(format!("{TOWER}.layers.{layer}.self_attn.{name}_proj"), &[width, width], name != "k");
            }
        }
        module(format!("{TOWER}.layer_norm"), &[width], true);
        module(format!("{PROJECTOR}.linear_1"), &[self.width, wide], false);
        module(format!("{PROJECTOR}.linear_2"), &[self.width, self.width], false);
        specs
    }
}

pub struct Encoder {
    pub config: AudioConfig,
    backend: Backend,
    monitor: Monitor,
    /// Each reads a frame and its two neighbours as one row.
    convolutions: [Linear; 2],
    positions: Param,
    layers: Vec<Layer>,
    norm: Norm,
    projector: [Linear; 2],
}

impl Encoder {
    pub fn load(repository: &Repository, config: AudioConfig, backend: &Backend) -> Result<Self> {
        let (stored, mut params) = (repository.tensors()?, HashMap::new());
        for spec in config.specs() {
            let value = stored[&spec.name].read()?;
            let value = if value.rank() == 3 { value.flatten_from(1)? } else { value };
            params.insert(
                spec.name.clone(),
                Param::frozen(ParamSpec { shape: value.dims().into(), ..spec }, value, backend)?,
            );
        }
        let find = |name: String| params.get(&name).cloned();
        let heads = config.num_attention_heads;
        let heads = Heads { query: heads, kv: heads, dim: config.hidden_size / heads };
        let style = Style { heads, eps: 1e-5, layer_norm: true, gelu: Some(Gelu::Erf) };
        let layers = (0..config.num_hidden_layers).map(|index| {
            let find = |module: &str, kind: &str| {
                let module =
                    MODULES.iter().find(|(ours, _)| *ours == module).map_or(module, |(_, theirs)| theirs);
                find(format!("{TOWER}.layers.{index}.{module}.{kind}"))
            };
            Layer::new(style, Sight::Everything, &Modules(&find))
        });
        let tower = Modules(&|module, kind| find(format!("{TOWER}.{module}.{kind}")));
        let projector = Modules(&|module, kind| find(format!("{PROJECTOR}.{module}.{kind}")));
        Ok(Self {
            layers: layers.collect(),
            config,
            backend: backend.clone(),
            monitor: repository.source.store.monitor.clone(),
            convolutions: ["conv1", "conv2"].map(|name| tower.linear(name)),
            positions: tower.linear("embed_positions").weight,
            norm: tower.norm("layer_norm", style),
            projector: ["linear_1", "linear_2"].map(|name| projector.linear(name)),
        })
    }

    /// `[tokens, the decoder's width]`, in f32 on the host.
    pub fn encode(&self, samples: &[f32]) -> Result<Tensor> {
        let (frames, bins) = (2 * self.config.max_source_positions, self.config.num_mel_bins);
        let mel = log_mel(samples, self.config.windows(samples.len()) * frames, bins);
        let windows = mel.chunks(frames * bins).map(|mel| {
            self.window(self.backend.send(Tensor::from_slice(mel, (frames, bins), &Device::Cpu)?)?)
        });
        Ok(self
            .backend
            .widen(&Tensor::cat(&windows.collect::<Result<Vec<_>>>()?, 0)?)?
            .to_device(&Device::Cpu)?)
    }

    fn window(&self, mel: Tensor) -> Result<Tensor> {
        let (tape, mut x) = (Tape::new(&self.backend, false), Value::constant(mel));
        for (convolution, stride) in self.convolutions.iter().zip([1, 2]) {
            x = tape.gelu(&tape.linear(&neighbourhoods(&x.detach(), stride)?, convolution)?, Gelu::Erf)?;
        }
        let frames: Vec<u32> = (0..self.config.max_source_positions as u32).collect();
        x = tape.add(&x, &tape.embedding(&self.positions, &frames)?)?;
        let places = Places { positions: frames.as_slice().into(), slots: frames.into(), rotation: None };
        let work = Work { places, only: None, cache: None };
        for layer in &self.layers {
            self.monitor.proceed()?;
            x = layer.forward(&tape, &x, &work)?;
        }
        let joined = Value::constant(
            tape.norm(&x, &self.norm)?.detach().reshape(((), self.config.intermediate_size))?,
        );
        let hidden = tape.gelu(&tape.linear(&joined, &self.projector[0])?, Gelu::Erf)?;
        Ok(tape.linear(&hidden, &self.projector[1])?.detach())
    }
}

/// Every `stride`-th frame with its neighbours, in the order of a convolution's `[in, kernel]` weights.
fn neighbourhoods(x: &Tensor, stride: usize) -> candle_core::Result<Value> {
    let (frames, padded) = (x.dim(0)? as u32, x.pad_with_zeros(0, 1, 1)?);
    let taps = (0..KERNEL as u32).map(|tap| {
        padded.index_select(&Tensor::from_iter((tap..frames + tap).step_by(stride), x.device())?, 0)
    });
    Ok(Value::constant(
        Tensor::stack(&taps.collect::<Result<Vec<_>, _>>()?, 2)?.flatten_from(1)?.contiguous()?,
    ))
}
