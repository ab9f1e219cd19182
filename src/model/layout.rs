//! How each family of checkpoints names its settings and its tensors.

use serde_json::Value;

use super::decoder::{DecoderConfig, HEAD};
use super::fractus;
use super::gpt2::Gpt2;
use super::voxtral::{AudioConfig, Voxtral};
use crate::error::Result;
use crate::store::weights::{Pending, Stored};

pub trait Layout: Send + Sync {
    fn decoder(&self, config: &Value) -> Result<DecoderConfig>;
    fn audio(&self, _config: &Value, _decoder: &DecoderConfig) -> Result<Option<AudioConfig>> {
        Ok(None)
    }
    /// Makes the source's `config.json` describe a decoder with other layers.
    fn write_layers(&self, decoder: &DecoderConfig, config: &mut Value);
    /// What a stored tensor holds, by decoder-relative name.
    fn unpack(&self, stored: Stored) -> Vec<(String, Stored)>;
    /// The reverse of `unpack`, for all the tensors of a model.
    fn pack<'a>(&self, tensors: Vec<Pending<'a>>) -> Vec<Pending<'a>>;
}

pub fn of(config: &Value) -> &'static dyn Layout {
    match config["model_type"].as_str() {
        Some("gpt2") => &Gpt2,
        Some("voxtral") => &Voxtral,
        Some(fractus::MODEL_TYPE) => &fractus::Plain,
        _ => &Causal,
    }
}

/// Llama and its relatives.
pub struct Causal;

impl Causal {
    pub fn stored_name(name: &str) -> String {
        if name == HEAD { name.into() } else { format!("model.{name}") }
    }
}

impl Layout for Causal {
    fn decoder(&self, config: &Value) -> Result<DecoderConfig> {
        DecoderConfig::parse(config)
    }

    fn write_layers(&self, decoder: &DecoderConfig, config: &mut Value) {
        decoder.write_layers(config);
    }

    fn unpack(&self, stored: Stored) -> Vec<(String, Stored)> {
        vec![(stored.name.trim_start_matches("model.").into(), stored)]
    }

    fn pack<'a>(&self, tensors: Vec<Pending<'a>>) -> Vec<Pending<'a>> {
        tensors
            .into_iter()
            .map(|tensor| Pending { name: Self::stored_name(&tensor.name), ..tensor })
            .collect()
    }
}
