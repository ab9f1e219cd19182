//! A decoder's forward pass.

use std::rc::Rc;

use candle_core::{DType, Tensor};

use super::spec::{DecoderSpec, EMBEDDING, HEAD, POSITIONS};
use crate::data::{Batch, Draws};
use crate::error::Result;
use crate::models::build::BuildOptions;
use crate::models::decoding::HiddenLayer;
use crate::models::head::Head;
use crate::nn::{Dropout, EncoderStates, Layer, LayerInput, LayerState, Params, Positions};
use crate::ops::{Backend, Norm, Param, Tape, Value, write_rows};

/// Which hidden states of a batch are wanted.
#[derive(Clone, Copy)]
pub struct StatesRequest<'a> {
    /// Token indices in the batch, in increasing order. Each sample is run only up to its last one.
    pub tokens: &'a [u32],
    /// Whether their final, normed states are wanted.
    pub last: bool,
    /// The layers whose states are wanted at every token that is read.
    pub layers: &'a [HiddenLayer],
}

pub struct HiddenStates {
    pub last: Option<Tensor>,
    /// For every token of the batch, the layers' hidden states concatenated, or zeros if the token was not run.
    pub features: Option<Tensor>,
}

pub struct Decoder {
    pub spec: DecoderSpec,
    pub backend: Backend,
    pub head: Head,
    pub params: Vec<Param>,
    pub(super) layers: Vec<Layer>,
    embedding: Param,
    positions: Option<Param>,
    norm: Norm,
    recompute: bool,
}

impl Decoder {
    /// `params` are in the order of `spec.tensors()`.
    pub fn new(spec: DecoderSpec, params: Vec<Param>, options: &BuildOptions) -> Self {
        let &BuildOptions { backend, recompute, adapters, .. } = options;
        let by_name = Params::new(&params).adapted_by(adapters);
        let embedding = by_name.get(EMBEDDING);
        let positions = by_name.find(POSITIONS);
        let head = Head::new(by_name.find(HEAD).unwrap_or_else(|| embedding.clone()), backend)
            .capped(spec.logit_softcap);
        let norm = spec.norm.build(&by_name);
        let layers = spec.layers.iter().enumerate();
        let layers =
            layers.map(|(index, layer)| layer.build(&by_name.under(&format!("layers.{index}.")))).collect();
        drop(by_name);
        Self { spec, backend: backend.clone(), head, params, layers, embedding, positions, norm, recompute }
    }

    /// The final hidden states of the tokens at the increasing indices `wanted`. `dropout` is a rate, with its random
    /// keys.
    pub fn forward(
        &self,
        tape: &Tape,
        batch: &Batch,
        wanted: &[u32],
        dropout: Option<(f64, Draws)>,
    ) -> Result<Value> {
        let dropout = dropout.map(|(rate, draws)| {
            let samples = draws.purpose("dropout").samples(batch);
            let keys = Vec::from_iter(
                samples.flat_map(|(tokens, key)| (0..tokens.len()).map(move |position| key.with(position))),
            );
            Dropout::new(rate, batch.needed(wanted).iter().map(|&index| keys[index as usize]).collect())
        });
        let (batch, wanted) = batch.through(wanted);
        Ok(self.run(tape, &batch, &LayerInput { dropout, ..packed(&batch) }, &wanted, &[], None)?.0)
    }

    /// Runs without gradients, and only as many layers as the request needs.
    pub fn hidden_states(&self, batch: &Batch, request: StatesRequest) -> Result<HiddenStates> {
        let (read, rows) = batch.through(request.tokens);
        let rows = if request.last { &rows[..] } else { &[] };
        let tape = Tape::new(&self.backend, false);
        let (last, features) = self.run(&tape, &read, &packed(&read), rows, request.layers, None)?;
        let features = features.map(|features| {
            let all = self.backend.zeros((batch.tokens.len(), features.dim(1)?))?;
            write_rows(&self.backend, &all, &batch.needed(request.tokens), &features).map(|()| all)
        });
        Ok(HiddenStates { last: request.last.then(|| last.detach()), features: features.transpose()? })
    }

    /// Calls `visit` with each layer's index, input and output, in f32.
    pub fn trace(
        &self,
        batch: &Batch,
        mut visit: impl FnMut(usize, &Tensor, &Tensor) -> Result<()>,
    ) -> Result<()> {
        let tape = Tape::new(&self.backend, false);
        let input = packed(batch);
        let mut x = self.embed(&tape, batch)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let next = layer.forward(&tape, &x, &input)?;
            visit(index, &self.backend.widen(&x.detach())?, &self.backend.widen(&next.detach())?)?;
            x = next;
        }
        Ok(())
    }

    fn embed(&self, tape: &Tape, batch: &Batch) -> Result<Value> {
        let mut x =
            tape.scale(&tape.embedding(&self.embedding, &batch.tokens)?, self.spec.embedding_scale)?;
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

    /// The final hidden states of `rows`, and every token's hidden states at the `kept` layers, concatenated. With
    /// decoding `states`, the tokens continue the cached sequences.
    pub(super) fn run(
        &self,
        tape: &Tape,
        batch: &Batch,
        input: &LayerInput,
        rows: &[u32],
        kept: &[HiddenLayer],
        mut states: Option<&mut [LayerState]>,
    ) -> Result<(Value, Option<Tensor>)> {
        let count = self.layers.len();
        let kept_depth = HiddenLayer::depth(kept, count);
        let depth = if rows.is_empty() && states.is_none() { kept_depth } else { count };
        // The last layer can skip the rows that nothing reads.
        let skips_rows = kept_depth < count
            && depth == count
            && rows.len() < batch.tokens.len()
            && input.dropout.is_none();
        let mut x = self.embed(tape, batch)?;
        if let Some(dropout) = &input.dropout {
            x = dropout.apply(tape, &x)?;
        }
        let mut outputs = Vec::new();
        for (index, layer) in self.layers[..depth].iter().enumerate() {
            let input = if skips_rows && index + 1 == count {
                input.narrowed_to(rows)
            } else {
                input.for_part(index)
            };
            x = match &mut states {
                Some(states) => states[index].extend(tape, &x, &input)?,
                None if self.recompute => layer.forward_recomputed(tape, &x, &input)?,
                None => layer.forward(tape, &x, &input)?,
            };
            outputs.push(kept.contains(&HiddenLayer::After(index)).then(|| x.detach()));
        }
        let features = kept.iter().map(|place| match *place {
            HiddenLayer::After(layer) => Ok(outputs[layer].clone().expect("a wanted layer's output is kept")),
            HiddenLayer::Final => Ok(tape.norm(&x, &self.norm)?.detach()),
        });
        let features: Vec<Tensor> = features.collect::<Result<_>>()?;
        if !skips_rows && rows.len() < batch.tokens.len() {
            x = tape.select_rows(&x, rows)?;
        }
        Ok((tape.norm(&x, &self.norm)?, (!kept.is_empty()).then(|| Tensor::cat(&features, 1)).transpose()?))
    }
}

fn packed(batch: &Batch) -> LayerInput {
    let (sequence_starts, states) = batch.encoder_states.iter().cloned().unzip();
    let encoder = Rc::new(EncoderStates { sequence_starts, states });
    LayerInput {
        encoder,
        tokens: batch.tokens[..].into(),
        ..LayerInput::new(Positions::packed(&batch.positions))
    }
}
