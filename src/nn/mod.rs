//! The blocks that models are made of. A layer is a list of sublayers, and each sublayer is one file with
//! its spec, which declares its tensors, and its code.

mod attention;
mod cross_attention;
mod dropout;
mod kv_cache;
mod layer;
mod mlp;
mod modules;
mod positions;
mod recurrent;
mod rope;
mod sublayer;

pub use attention::{Attention, AttentionSpec, Projections};
pub use cross_attention::CrossAttentionSpec;
pub use dropout::Dropout;
pub use kv_cache::{CacheLayout, HeldTokens, KvCache, common_prefix};
pub use layer::{Layer, LayerSpec, LayerState, SublayerSpec};
pub use mlp::{Activation, Mlp, MlpSpec};
pub use modules::{LinearSpec, NormKind, NormSpec, Params};
pub use positions::{Mask, Positions};
pub use recurrent::RecurrentState;
pub use rope::Rope;
pub use sublayer::{DecodingBatch, EncoderStates, LayerInput, Sublayer};
