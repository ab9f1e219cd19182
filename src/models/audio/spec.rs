//! The spec of a family's audio encoder and prompt, without weights.

use serde::Deserialize;

use super::mel::HOP;
use crate::data::tokenizer::Tokenizer;
use crate::error::Result;
use crate::io::Source;
use crate::nn::{AttentionSpec, LayerSpec, LinearSpec, Mask, MlpSpec, NormKind, NormSpec, Projections};
use crate::ops::{Activation, Gelu, Heads, ParamSpec, Role};

pub(super) const KERNEL: usize = 3;
/// The order in which exports hold an encoder layer's modules.
const STORED_ORDER: [&str; 8] =
    ["self_attn_layer_norm", "final_layer_norm", "out_proj", "fc1", "fc2", "q_proj", "k_proj", "v_proj"];

/// Whisper's attention, in which only the keys have no bias.
pub fn whisper_projections(module: &str, hidden_size: usize, heads: usize) -> Projections {
    let heads = Heads { query: heads, kv: heads, dim: hidden_size / heads };
    let mut projections = Projections::new(module, hidden_size, heads, [true, false, true, true]);
    projections.output.name = format!("{module}.out_proj");
    projections
}

/// Whisper's self-attention and MLP, and the norm that follows a stack of such layers.
pub fn whisper_layer(
    hidden_size: usize,
    heads: usize,
    intermediate_size: usize,
    mask: Mask,
) -> (LayerSpec, NormSpec) {
    let norm = NormSpec::new("layer_norm", NormKind::LayerNorm { bias: true }, hidden_size, 1e-5);
    let projections = whisper_projections("self_attn", hidden_size, heads);
    let attention = AttentionSpec::new(norm.named("self_attn_layer_norm"), projections, mask);
    let mlp = MlpSpec {
        norm: norm.named("final_layer_norm"),
        post_norm: None,
        activation: Activation::Gelu(Gelu::Erf),
        gate: None,
        up: LinearSpec::new("fc1", hidden_size, intermediate_size, true),
        down: LinearSpec::new("fc2", intermediate_size, hidden_size, true),
    };
    (LayerSpec::transformer(attention, mlp), norm)
}

/// Whisper's encoder, which reads windows of 30 s.
#[derive(Debug, Clone, Deserialize)]
pub struct EncoderSpec {
    /// The prefix of its tensor names.
    #[serde(skip)]
    pub prefix: &'static str,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_mel_bins: usize,
    /// The frames of its output for one window.
    pub max_source_positions: usize,
}

impl EncoderSpec {
    pub(super) fn layer(&self) -> (LayerSpec, NormSpec) {
        whisper_layer(self.hidden_size, self.num_attention_heads, self.intermediate_size, Mask::Bidirectional)
    }

    fn tensors(&self) -> Vec<ParamSpec> {
        let width = self.hidden_size;
        let mut tensors = Vec::new();
        for (name, channels) in [("conv1", self.num_mel_bins), ("conv2", width)] {
            tensors.push(ParamSpec::new(format!("{name}.weight"), &[width, channels, KERNEL], Role::Matrix));
            tensors.push(ParamSpec::new(format!("{name}.bias"), &[width], Role::Vector));
        }
        tensors.push(ParamSpec::new(
            "embed_positions.weight",
            &[self.max_source_positions, width],
            Role::Table,
        ));
        let (layer, norm) = self.layer();
        for index in 0..self.num_hidden_layers {
            let mut own = layer.tensors(&format!("layers.{index}."));
            own.sort_by_key(|spec| STORED_ORDER.iter().position(|module| spec.name.contains(module)));
            tensors.extend(own);
        }
        tensors.extend(norm.tensors());
        tensors
            .into_iter()
            .map(|spec| ParamSpec { name: format!("{}{}", self.prefix, spec.name), ..spec })
            .collect()
    }
}

/// Audio that takes the place of tokens in the prompt.
#[derive(Debug, Clone)]
pub struct AudioEmbedding {
    /// The id whose embeddings it replaces.
    pub token: u32,
    /// Two linear layers with a GELU between them, which map several concatenated frames to one embedding.
    pub projector: [LinearSpec; 2],
}

/// What a family makes its transcription prompt from.
pub struct PromptRequest<'a> {
    /// If `None`, the model detects the language.
    pub language: Option<&'a str>,
    pub source: &'a Source,
    pub tokenizer: Option<&'a dyn Tokenizer>,
    /// `generation_config.json`
    pub generation: &'a serde_json::Value,
}

/// The tokens around a clip.
#[derive(Debug, Clone)]
pub struct AudioPrompt {
    pub before: Vec<u32>,
    /// Candidate language tokens. If there are any, the model's most likely one is inserted before `after`.
    pub detected: Vec<u32>,
    pub after: Vec<u32>,
}

impl AudioPrompt {
    pub fn new(before: Vec<u32>, after: Vec<u32>) -> Self {
        Self { before, detected: Vec::new(), after }
    }
}

#[derive(Debug, Clone)]
pub struct AudioSpec {
    pub encoder: EncoderSpec,
    /// If `None`, the decoder uses cross-attention to the encoder's output, and a clip must fit in one window.
    pub embedding: Option<AudioEmbedding>,
    pub prompt: fn(&PromptRequest) -> Result<AudioPrompt>,
}

impl AudioSpec {
    pub fn tensors(&self) -> Vec<ParamSpec> {
        let projector = self.embedding.iter().flat_map(|embedding| &embedding.projector);
        self.encoder.tensors().into_iter().chain(projector.flat_map(LinearSpec::tensors)).collect()
    }

    pub fn token(&self) -> Option<u32> {
        self.embedding.as_ref().map(|embedding| embedding.token)
    }

    /// The shape of the output for one window.
    pub fn output_shape(&self) -> [usize; 2] {
        let EncoderSpec { max_source_positions: frames, hidden_size, .. } = self.encoder;
        match &self.embedding {
            Some(AudioEmbedding { projector: [first, second], .. }) => {
                [frames * hidden_size / first.in_features, second.out_features]
            }
            None => [frames, hidden_size],
        }
    }

    pub fn window_samples(&self) -> usize {
        2 * self.encoder.max_source_positions * HOP
    }

    pub(super) fn windows(&self, samples: usize) -> usize {
        samples.div_ceil(self.window_samples()).max(1)
    }

    /// The maximum length of a clip in samples, if there is one.
    pub fn max_samples(&self) -> Option<usize> {
        self.embedding.is_none().then(|| self.window_samples())
    }

    /// The number of prompt tokens for a clip of this many samples.
    pub fn audio_tokens(&self, samples: usize) -> usize {
        if self.embedding.is_some() { self.windows(samples) * self.output_shape()[0] } else { 0 }
    }

    /// The length of the whole prompt for such a clip.
    pub fn prompt_length(&self, prompt: &AudioPrompt, samples: usize) -> usize {
        prompt.before.len() + self.audio_tokens(samples) + prompt.detected.len().min(1) + prompt.after.len()
    }

    fn parameters(&self) -> usize {
        self.tensors().iter().map(ParamSpec::count).sum()
    }

    /// The FLOPs of encoding one window.
    pub fn flops(&self) -> f64 {
        let EncoderSpec { max_source_positions: frames, num_hidden_layers, hidden_size, .. } = self.encoder;
        2.0 * frames as f64 * (self.parameters() + 2 * num_hidden_layers * frames * hidden_size) as f64
    }
}
