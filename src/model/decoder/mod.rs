//! The Llama-style decoder, for training and for decoding.

mod config;
mod layer;
mod rope;
mod session;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::Tensor;

pub use config::DecoderConfig;
use layer::{Layer, Places, Work};
pub use session::{Feed, Session};

use super::Head;
use crate::error::Result;
use crate::ops::{Backend, Param, Rotation, Tape, Value};
use crate::types::Batch;

pub const EMBEDDING: &str = "embed_tokens.weight";
pub const NORM: &str = "norm.weight";
pub const HEAD: &str = "lm_head.weight";

pub struct Decoder {
    pub config: DecoderConfig,
    pub backend: Backend,
    pub head: Head,
    embedding: Param,
    layers: Vec<Layer>,
    norm: Param,
    params: Vec<Param>,
    recompute: bool,
}

impl Decoder {
    /// `params` follow `config.specs()`.
    pub fn new(config: DecoderConfig, params: Vec<Param>, backend: &Backend, recompute: bool) -> Self {
        let by_name: HashMap<&str, &Param> = params.iter().map(|param| (param.name(), param)).collect();
        let find = |name: &str| by_name.get(name).map(|&param| param.clone());
        let [embedding, norm] = [EMBEDDING, NORM].map(|name| by_name[name].clone());
        let head = Head::new(find(HEAD).unwrap_or_else(|| embedding.clone()), backend);
        let layers = (0..config.windows.len()).map(|index| Layer::new(&config, index, &find)).collect();
        Self { config, backend: backend.clone(), head, embedding, layers, norm, params, recompute }
    }

    pub fn params(&self) -> Vec<Param> {
        self.params.clone()
    }

    /// The final, normed states of the tokens at the rising indices `wanted`.
    pub fn forward(&self, tape: &Tape, batch: &Batch, wanted: &[u32]) -> Result<Value> {
        self.run(tape, batch, self.packed(batch)?, wanted, None)
    }

    /// The same, without a gradient.
    pub fn states(&self, batch: &Batch, wanted: &[u32]) -> Result<Tensor> {
        Ok(self.forward(&Tape::new(&self.backend, false), batch, wanted)?.detach())
    }

    /// Shows `visit` the residual stream before and after each layer.
    pub fn trace(
        &self,
        batch: &Batch,
        mut visit: impl FnMut(usize, &Tensor, &Tensor) -> Result<()>,
    ) -> Result<()> {
        let tape = Tape::new(&self.backend, false);
        let work = Work { places: self.packed(batch)?, only: None, cache: None };
        let mut x = tape.embedding(&self.embedding, &batch.tokens)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let next = layer.forward(&tape, &x, &work)?;
            visit(index, &x.detach(), &next.detach())?;
            x = next;
        }
        Ok(())
    }

    fn packed(&self, batch: &Batch) -> Result<Places> {
        self.places(batch.positions.as_slice().into(), (0..batch.tokens.len() as u32).collect())
    }

    fn places(&self, positions: Arc<[u32]>, slots: Arc<[u32]>) -> Result<Places> {
        let rope = &self.config.rope;
        let rotation = Rotation::new(&positions, &rope.frequencies, rope.amplitude, &self.backend.device)?;
        Ok(Places { positions, slots, rotation })
    }

    fn run(
        &self,
        tape: &Tape,
        batch: &Batch,
        places: Places,
        wanted: &[u32],
        cache: Option<&[[Tensor; 2]]>,
    ) -> Result<Value> {
        let mut x = tape.embedding(&self.embedding, &batch.tokens)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let mut work =
                Work { places: places.clone(), only: None, cache: cache.map(|cache| cache[index].clone()) };
            if index + 1 == self.layers.len() && !wanted.iter().copied().eq(0..batch.tokens.len() as u32) {
                let pick = |from: &[u32]| wanted.iter().map(|&row| from[row as usize]).collect();
                work.only = Some((wanted.into(), self.places(pick(&places.positions), pick(&places.slots))?));
            }
            x = if self.recompute {
                let again = layer.clone();
                tape.recompute(&[&x], &layer.params(), move |tape, x| {
                    Ok(vec![again.forward(tape, &x[0], &work)?])
                })?
                .remove(0)
            } else {
                layer.forward(tape, &x, &work)?
            };
        }
        Ok(tape.rms_norm(&x, &self.norm, self.config.eps)?)
    }
}
