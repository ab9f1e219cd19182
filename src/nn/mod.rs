//! The blocks that models are made of. A layer is a list of sublayers, and each sublayer is one file with
//! its spec, which declares its tensors, and its code.

mod attention;
mod cross_attention;
mod delta_net;
mod dropout;
mod history;
mod kv_cache;
mod layer;
mod mlp;
mod modules;
mod moe;
mod output;
mod per_layer;
mod positions;
mod recurrent;
mod rope;
mod sublayer;

pub use attention::{Attention, AttentionSpec, KvSource, Projections};
pub use cross_attention::CrossAttentionSpec;
pub use delta_net::DeltaNetSpec;
pub use dropout::Dropout;
pub use kv_cache::{CacheLayout, CachedTokens, KvCache, common_prefix};
pub use layer::{Layer, LayerSpec, LayerState, SublayerSpec};
pub use mlp::{Mlp, MlpSpec};
pub use modules::{Adapters, LinearSpec, NormKind, NormSpec, Params};
pub use moe::{MoeSpec, RouterSpec, SharedExpertSpec};
pub use per_layer::PerLayerInputSpec;
pub use positions::{Mask, Positions};
pub use recurrent::RecurrentState;
pub use rope::Rope;
pub use sublayer::{DecodingBatch, EncoderStates, LayerInput, Sublayer};
