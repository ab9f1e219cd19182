//! The trait that each model family implements.

use serde_json::Value;

use crate::error::Result;
use crate::io::weights::{Pending, Stored};
use crate::models::audio::AudioSpec;
use crate::models::decoder::{DecoderSpec, HEAD};

pub trait Family: Send + Sync {
    /// The values of `model_type` that it reads.
    fn model_types(&self) -> &'static [&'static str];

    fn decoder(&self, config: &Value) -> Result<DecoderSpec>;

    /// Its encoder and its prompt, if it takes audio.
    fn audio(&self, _config: &Value, _decoder: &DecoderSpec) -> Result<Option<AudioSpec>> {
        Ok(None)
    }

    /// Refuses a pruning whose kept layers would not be a valid model of this family.
    fn check_kept(&self, _source: &DecoderSpec, _kept: &[usize]) -> Result<()> {
        Ok(())
    }

    /// Updates the source's `config.json` to describe this decoder's layers.
    fn write_layers(&self, decoder: &DecoderSpec, config: &mut Value) {
        config["num_hidden_layers"] = decoder.layers.len().into();
    }

    /// The keys of `generation_config.json` that refer to layers, and so are dropped for a pruned model.
    fn layer_keys(&self) -> &'static [&'static str] {
        &[]
    }

    /// Maps a checkpoint tensor to the spec's tensor names. A fused tensor gives several, and an unused one gives
    /// none.
    fn unpack(&self, stored: Stored, _decoder: &DecoderSpec) -> Vec<(String, Stored)> {
        vec![(stored.name.trim_start_matches("model.").into(), stored)]
    }

    /// The reverse of `unpack`, for all the tensors of a model.
    fn pack<'a>(&self, tensors: Vec<Pending<'a>>) -> Vec<Pending<'a>> {
        renamed(tensors, stored_name)
    }

    /// Whether its layers' matrices are stored as `[in, out]`.
    fn stores_transposed(&self) -> bool {
        false
    }

    /// What `transformers` calls the module of a stored name, in the model that it loads for this `config.json`.
    fn module_name(&self, stored: &str, _config: &Value) -> String {
        stored.into()
    }

    /// Raise it when the same checkpoint gives other results.
    fn revision(&self) -> u32 {
        1
    }
}

/// A tensor's checkpoint name in most causal models of `transformers`.
pub fn stored_name(name: &str) -> String {
    if name == HEAD { name.into() } else { format!("model.{name}") }
}

pub fn renamed<'a>(tensors: Vec<Pending<'a>>, name: impl Fn(&str) -> String) -> Vec<Pending<'a>> {
    tensors.into_iter().map(|tensor| Pending { name: name(&tensor.name), ..tensor }).collect()
}
