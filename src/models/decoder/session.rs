//! Decoding several sequences at once.

use std::ops::Range;
use std::rc::Rc;

use candle_core::Tensor;

use super::network::Decoder;
use crate::data::{Batch, Overrides, Sample};
use crate::error::{Error, Result};
use crate::models::decoding::{CausalLm, Decoding, Feed, HiddenLayer, is_finite};
use crate::models::head::Head;
use crate::nn::{
    CacheLayout, CachedTokens, DecodingBatch, EncoderStates, LayerInput, LayerState, common_prefix,
};
use crate::ops::{Tape, write_rows};

/// The most tokens in one pass, which bounds the memory of a prefill.
const PASS_TOKENS: usize = 1024;
/// A shorter shared prefix is not worth a separate forward pass, unless all the new prompts have it.
const SHARED_TOKENS: usize = 8;

impl CausalLm for Decoder {
    fn head(&self) -> &Head {
        &self.head
    }

    fn vocab_size(&self) -> usize {
        self.spec.vocab_size
    }

    fn max_positions(&self) -> usize {
        self.spec.max_positions
    }

    fn has_learned_positions(&self) -> bool {
        self.spec.learned_positions
    }

    fn state_bytes(&self, length: usize) -> usize {
        self.spec.state_bytes(length)
    }

    fn explain_overflow(&self, batch: &Batch) -> Error {
        let failure = |part: String| {
            Error::failed(format!("the output of {part} is not finite"))
                .hint("its weights are so large that they overflow; check the checkpoint")
        };
        let traced = self.trace(batch, |layer, _, output| {
            if is_finite(&self.backend, output)? { Ok(()) } else { Err(failure(format!("layer {layer}"))) }
        });
        traced.err().unwrap_or_else(|| failure("the final norm".into()))
    }

    fn start_decoding<'a>(
        &'a self,
        prompts: &[Sample],
        capacities: &[usize],
        kept: &'a [HiddenLayer],
    ) -> Result<Box<dyn Decoding + 'a>> {
        let layout = CacheLayout::new(capacities.iter().copied());
        let encoded = prompts.iter().enumerate();
        let (sequence_starts, states) = encoded
            .filter_map(|(index, prompt)| Some((layout.start(index), prompt.encoder_states.clone()?)))
            .unzip();
        let encoder = Rc::new(EncoderStates { sequence_starts, states });
        let batch = DecodingBatch { layout: &layout, encoder: &encoder, backend: &self.backend };
        let layers =
            self.layers.iter().map(|layer| layer.start_decoding(&batch)).collect::<Result<_, _>>()?;
        let shape = (layout.total_rows(), kept.len() * self.spec.hidden_size);
        let features = (!kept.is_empty()).then(|| self.backend.zeros(shape)).transpose()?;
        let cached = CachedTokens::new(prompts.len());
        let prompts = prompts.to_vec();
        let starting = Vec::from_iter(0..prompts.len());
        let mut session = Session { decoder: self, prompts, layout, cached, encoder, layers, kept, features };
        session.share_prefixes(&starting)?;
        Ok(Box::new(session))
    }
}

struct Session<'a> {
    decoder: &'a Decoder,
    prompts: Vec<Sample>,
    layout: CacheLayout,
    cached: CachedTokens,
    encoder: Rc<EncoderStates>,
    layers: Vec<LayerState>,
    kept: &'a [HiddenLayer],
    /// The hidden states of the `kept` layers, in the rows of `layout`.
    features: Option<Tensor>,
}

/// The length of a prompt's prefix whose hidden states do not depend on audio.
fn text_prefix(prompt: &Sample) -> usize {
    if prompt.encoder_states.is_some() {
        return 0;
    }
    let first_override = prompt.overrides.as_ref().and_then(|overrides| overrides.at.first());
    first_override.map_or(prompt.tokens.len(), |&at| at as usize)
}

impl Session<'_> {
    /// The length of the prefix that a sequence's prompt can share with these `tokens` of `other`.
    fn shared_length(&self, sequence: usize, other: usize, tokens: &[u32]) -> usize {
        let prompt = &self.prompts[sequence];
        common_prefix(&prompt.tokens, tokens).min(text_prefix(prompt)).min(text_prefix(&self.prompts[other]))
    }

    /// The longest cached prefix, up to `length`, that a sequence can continue from. A recurrent layer may not be
    /// able to go back that far.
    fn reusable_length(&self, sequence: usize, length: usize) -> usize {
        let cached = length.min(self.cached.get(sequence).len());
        self.layers.iter().fold(cached, |length, layer| layer.reusable_length(sequence, length))
    }

    /// Prefix caching: a prefix that several prompts share, such as a system message, is computed once. Each
    /// `starting` sequence copies the longest prefix that another has cached, or that an earlier one is about to
    /// compute.
    fn share_prefixes(&mut self, starting: &[usize]) -> Result<()> {
        let in_all = starting
            .iter()
            .map(|&own| self.shared_length(own, starting[0], &self.prompts[starting[0]].tokens));
        let least = in_all.min().unwrap_or(0);
        for (place, &sequence) in starting.iter().enumerate() {
            let own = self.reusable_length(sequence, usize::MAX);
            let ready = (0..self.prompts.len())
                .map(|other| {
                    (
                        self.reusable_length(
                            other,
                            self.shared_length(sequence, other, self.cached.get(other)),
                        ),
                        other,
                    )
                })
                .max();
            let most_ready = ready.map_or(0, |(length, _)| length);
            let unread = starting[..place]
                .iter()
                .map(|&other| (self.shared_length(sequence, other, &self.prompts[other].tokens), other))
                .filter(|&(length, _)| {
                    length >= most_ready + SHARED_TOKENS || most_ready < least && length >= least
                });
            let Some((length, other)) = unread.max().or(ready).filter(|&(length, _)| length > own) else {
                continue;
            };
            let tokens = &self.prompts[sequence].tokens[..length].to_vec();
            if self.reusable_length(other, length) < length {
                self.advance(&[Feed { sequence: other, tokens, committed: length, outputs: 1 }])?;
            }
            for mixer in self.layers.iter_mut().flat_map(LayerState::mixers) {
                mixer.fork(other, sequence, length)?;
            }
            if let Some(features) = &self.features {
                self.layout.copy_prefix(features, other, sequence, length)?;
            }
            self.cached.replace(sequence, tokens);
        }
        Ok(())
    }

    /// The prompts' audio embeddings that fall into a forward pass, indexed by its rows.
    fn overrides(&self, pass: &[(&Feed, usize)]) -> Result<Vec<Overrides>> {
        let mut all = Vec::new();
        let mut row = 0;
        for run in pass.chunk_by(|a, b| a.0.sequence == b.0.sequence) {
            let (feed, start) = run[0];
            if let Some(Overrides { at, embeddings }) = &self.prompts[feed.sequence].overrides {
                let [first, last] =
                    [start, start + run.len()].map(|edge| at.partition_point(|&at| (at as usize) < edge));
                let at: Vec<u32> = at[first..last].iter().map(|at| at - start as u32 + row).collect();
                if first < last {
                    all.push(Overrides { at, embeddings: embeddings.narrow(0, first, last - first)? });
                }
            }
            row += run.len() as u32;
        }
        Ok(all)
    }
}

impl Decoding for Session<'_> {
    fn advance(&mut self, feeds: &[Feed]) -> Result<Tensor> {
        // For each new token: its feed, and its position.
        let mut new: Vec<(&Feed, usize)> = Vec::new();
        for feed in feeds {
            let length = feed.tokens.len();
            let unwanted = length - feed.outputs;
            let cached = self.cached.replace(feed.sequence, feed.tokens);
            let accepted = self.reusable_length(feed.sequence, cached.min(unwanted));
            for mixer in self.layers.iter_mut().flat_map(LayerState::mixers) {
                mixer.commit(feed.sequence, accepted, feed.committed.min(unwanted))?;
            }
            new.extend((accepted..length).map(|position| (feed, position)));
        }
        let decoder = self.decoder;
        let mut states = Vec::new();
        for pass in new.chunks(PASS_TOKENS) {
            let batch = Batch {
                tokens: pass.iter().map(|(feed, position)| feed.tokens[*position]).collect(),
                positions: pass.iter().map(|(_, position)| *position as u32).collect(),
                overrides: self.overrides(pass)?,
                ..Batch::default()
            };
            let rows = pass
                .iter()
                .map(|&(feed, position)| (position as u32, self.layout.row(feed.sequence, position)));
            let input = LayerInput {
                encoder: self.encoder.clone(),
                tokens: batch.tokens[..].into(),
                ..LayerInput::new(rows.collect())
            };
            let wanted =
                (0..).zip(pass).filter(|(_, (feed, position))| position + feed.outputs >= feed.tokens.len());
            let wanted = Vec::from_iter(wanted.map(|(row, _)| row));
            let tape = Tape::new(&decoder.backend, false);
            let (last, features) =
                decoder.run(&tape, &batch, &input, &wanted, self.kept, Some(&mut self.layers))?;
            if let (Some(all), Some(new)) = (&self.features, features) {
                write_rows(&decoder.backend, all, &input.positions.key_rows, &new)?;
            }
            states.push(last.detach());
        }
        Ok(Tensor::cat(&states, 0)?)
    }

    fn restart(&mut self, prompts: &[(usize, &Sample)]) -> Result<()> {
        let tape = Tape::new(&self.decoder.backend, false);
        for &(sequence, prompt) in prompts {
            let earlier = std::mem::replace(&mut self.prompts[sequence], prompt.clone());
            let kept = self.shared_length(sequence, sequence, self.cached.get(sequence));
            self.cached.truncate(sequence, kept.min(text_prefix(&earlier)));
            if let Some(states) = &prompt.encoder_states {
                for mixer in self.layers.iter_mut().flat_map(LayerState::mixers) {
                    mixer.set_encoder_states(&tape, sequence, states)?;
                }
            }
        }
        self.share_prefixes(&Vec::from_iter(prompts.iter().map(|(sequence, _)| *sequence)))
    }

    /// Its keys and values stay, since a later prompt may begin as it did.
    fn free(&mut self, sequence: usize) {
        self.layers.iter_mut().flat_map(LayerState::mixers).for_each(|mixer| mixer.free(sequence));
    }

    fn features(&self, spans: &[(usize, Range<usize>)]) -> Result<Tensor> {
        let all = self.features.as_ref().expect("a session for a draft keeps what the draft reads");
        let each = spans.iter().map(|(sequence, span)| {
            all.narrow(0, self.layout.start(*sequence) as usize + span.start, span.len())
        });
        Ok(Tensor::cat(&each.collect::<Result<Vec<_>, _>>()?, 0)?)
    }
}
