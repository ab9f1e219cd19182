//! Decoding several sequences at once, with cached keys and values.

use candle_core::{DType, Tensor};

use super::Decoder;
use crate::error::Result;
use crate::ops::Tape;
use crate::types::{Batch, Overrides, Sample};

/// The most tokens in one pass, which bounds the memory of a prefill.
const PASS_TOKENS: usize = 1024;

pub struct Session<'a> {
    decoder: &'a Decoder,
    prompts: &'a [Sample],
    /// Each layer's keys and values. Sequence i has the rows from `starts[i]` to `starts[i + 1]`.
    cache: Vec<[Tensor; 2]>,
    starts: Vec<usize>,
    /// The tokens that each sequence has in the cache.
    cached: Vec<Vec<u32>>,
}

pub struct Feed<'a> {
    pub sequence: usize,
    /// The whole sequence. The cache keeps what it holds of it, and forgets the rest.
    pub tokens: &'a [u32],
    /// For how many of its last tokens the states are wanted.
    pub outputs: usize,
}

fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl<'a> Session<'a> {
    pub fn new(decoder: &'a Decoder, prompts: &'a [Sample], max_new_tokens: usize) -> Result<Self> {
        let config = &decoder.config;
        let mut starts = vec![0];
        for (index, prompt) in prompts.iter().enumerate() {
            starts.push(starts[index] + prompt.tokens.len() + max_new_tokens);
        }
        let shape = (starts[prompts.len()], config.style.heads.kv * config.style.heads.dim);
        let empty = || Tensor::zeros(shape, DType::F32, &decoder.backend.device);
        let cache = config.windows.iter().map(|_| Ok([empty()?, empty()?])).collect::<Result<_>>()?;
        let mut session = Self { decoder, prompts, cache, starts, cached: vec![Vec::new(); prompts.len()] };
        session.share_prefix()?;
        Ok(session)
    }

    /// Computes once what all the prompts begin with, such as a system message.
    fn share_prefix(&mut self) -> Result<()> {
        let prompts = self.prompts;
        let [first, _, ..] = prompts else { return Ok(()) };
        let shared = prompts.iter().map(|prompt| {
            let overridden = prompt.overrides.as_ref().and_then(|overrides| overrides.at.first());
            common_prefix(&first.tokens, &prompt.tokens).min(overridden.map_or(usize::MAX, |&at| at as usize))
        });
        let length = shared.min().unwrap_or(0);
        if length == 0 {
            return Ok(());
        }
        self.advance(&[Feed { sequence: 0, tokens: &first.tokens[..length], outputs: 1 }])?;
        for cache in self.cache.iter().flatten() {
            let prefix = cache.narrow(0, 0, length)?.force_contiguous()?;
            self.starts[1..prompts.len()].iter().try_for_each(|&start| cache.slice_set(&prefix, 0, start))?;
        }
        self.cached.fill(first.tokens[..length].to_vec());
        Ok(())
    }

    /// The prompts' overrides that fall into a pass, at its rows.
    fn overrides(&self, pass: &[(&Feed, usize)]) -> Result<Vec<Overrides>> {
        let (mut all, mut row) = (Vec::new(), 0);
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

    /// Reads what is new in each feed, and returns the wanted states. Feeds come in rising order.
    pub fn advance(&mut self, feeds: &[Feed]) -> Result<Tensor> {
        // For each new token: its feed, and its position.
        let mut new: Vec<(&Feed, usize)> = Vec::new();
        for feed in feeds {
            let (cached, length) = (&mut self.cached[feed.sequence], feed.tokens.len());
            assert!(
                self.starts[feed.sequence] + length <= self.starts[feed.sequence + 1],
                "the cache is full"
            );
            let kept = common_prefix(cached, feed.tokens).min(length - feed.outputs);
            cached.splice(kept.., feed.tokens[kept..].iter().copied());
            new.extend((kept..length).map(|position| (feed, position)));
        }
        let (decoder, mut states) = (self.decoder, Vec::new());
        for pass in new.chunks(PASS_TOKENS) {
            let batch = Batch {
                tokens: pass.iter().map(|(feed, position)| feed.tokens[*position]).collect(),
                positions: pass.iter().map(|(_, position)| *position as u32).collect(),
                overrides: self.overrides(pass)?,
                ..Batch::default()
            };
            let slots = pass.iter().map(|(feed, position)| (self.starts[feed.sequence] + position) as u32);
            let is_wanted =
                |(_, (feed, position)): &(u32, &(&Feed, usize))| position + feed.outputs >= feed.tokens.len();
            let wanted: Vec<u32> = (0..).zip(pass).filter(is_wanted).map(|(row, _)| row).collect();
            let places = decoder.places(batch.positions.as_slice().into(), slots.collect())?;
            let tape = Tape::new(&decoder.backend, false);
            states.push(decoder.run(&tape, &batch, places, &wanted, Some(&self.cache))?.detach());
        }
        Ok(Tensor::cat(&states, 0)?)
    }
}
