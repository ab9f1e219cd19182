//! The Llama-style decoder, for training and for decoding.

mod config;

mod rope;
mod session;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{DType, Tensor};

pub use config::{DecoderConfig, check_sizes};

pub use session::{Feed, Session};

use super::Head;
use super::layer::{Layer, Modules, Places, Sight, Work};
use crate::error::Result;
use crate::ops::{Backend, Norm, Param, Rotation, Tape, Value};
use crate::types::Batch;

pub const EMBEDDING: &str = "embed_tokens.weight";
const POSITIONS: &str = "embed_positions.weight";
pub const HEAD: &str = "lm_head.weight";

pub struct Decoder {
    pub config: DecoderConfig,
    pub backend: Backend,
    pub head: Head,
    embedding: Param,
    positions: Option<Param>,
    layers: Vec<Layer>,
    norm: Norm,
    params: Vec<Param>,
    recompute: bool,
}

impl Decoder {
    /// `params` follow `config.specs()`.
    pub fn new(config: DecoderConfig, params: Vec<Param>, backend: &Backend, recompute: bool) -> Self {
        let by_name: HashMap<&str, &Param> = params.iter().map(|param| (param.name(), param)).collect();
        let find = |name: &str| by_name.get(name).map(|&param| param.clone());
        let embedding = by_name[EMBEDDING].clone();
        let positions = find(POSITIONS);
        let head = Head::new(find(HEAD).unwrap_or_else(|| embedding.clone()), backend);
        let norm = Modules(&|module, kind| find(&format!("{module}.{kind}"))).norm("norm", config.style);
        let layers = config.windows.iter().enumerate().map(|(index, &window)| {
            let modules = Modules(&|module, kind| find(&format!("layers.{index}.{module}.{kind}")));
            Layer::new(config.style, Sight::Past(window), &modules)
        });
        let layers = layers.collect();
        Self { config, backend: backend.clone(), head, embedding, positions, layers, norm, params, recompute }
    }

    pub fn params(&self) -> Vec<Param> {
        self.params.clone()
    }

    /// The final, normed states of the tokens at the rising indices `wanted`.
    pub fn forward(&self, tape: &Tape, batch: &Batch, wanted: &[u32]) -> Result<Value> {
        let (batch, wanted) = batch.through(wanted);
        self.run(tape, &batch, self.packed(&batch)?, &wanted, None)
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
        let mut x = self.embed(&tape, batch)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let next = layer.forward(&tape, &x, &work)?;
            visit(index, &x.detach(), &next.detach())?;
            x = next;
        }
        Ok(())
    }

    fn embed(&self, tape: &Tape, batch: &Batch) -> Result<Value> {
        let mut x = tape.embedding(&self.embedding, &batch.tokens)?;
        if let Some(positions) = &self.positions {
            x = tape.add(&x, &tape.embedding(positions, &batch.positions)?)?;
        }
        if batch.overrides.is_empty() {
            return Ok(x);
        }
        let at: Vec<u32> = batch.overrides.iter().flat_map(|overrides| &overrides.at).copied().collect();
        let rows = batch.overrides.iter().map(|overrides| overrides.embeddings.to_dtype(DType::F32));
        Ok(tape.replace_rows(&x, &at, &Tensor::cat(&rows.collect::<Result<Vec<_>, _>>()?, 0)?)?)
    }

    fn packed(&self, batch: &Batch) -> Result<Places> {
        self.places(batch.positions.as_slice().into(), (0..batch.tokens.len() as u32).collect())
    }

    fn places(&self, positions: Arc<[u32]>, slots: Arc<[u32]>) -> Result<Places> {
        let rotation =
            self.config.rope.as_ref().map(|rope| {
                Rotation::new(&positions, &rope.frequencies, rope.amplitude, &self.backend.device)
            });
        Ok(Places { rotation: rotation.transpose()?, positions, slots })
    }

    fn run(
        &self,
        tape: &Tape,
        batch: &Batch,
        places: Places,
        wanted: &[u32],
        cache: Option<&[[Tensor; 2]]>,
    ) -> Result<Value> {
        let mut x = self.embed(tape, batch)?;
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
        Ok(tape.norm(&x, &self.norm)?)
    }
}
