//! A decoder made of some of a checkpoint's layers, as a model that trains, drafts and exports.

use std::path::Path;
use std::sync::Arc;

use candle_core::DType;

use super::decoder::{Decoder, Feed, Session};
use super::{Build, Choose, Drafter, Head, Model, Pass, Predictions, Repository, Wanted, export};
use crate::error::Result;
use crate::ops::{Param, Tape};
use crate::types::Sample;

pub struct Pruned {
    decoder: Decoder,
    repository: Arc<Repository>,
    layers: Vec<usize>,
}

impl Pruned {
    pub fn load(repository: &Arc<Repository>, build: &Build) -> Result<Self> {
        Ok(Self {
            decoder: repository.build(build)?,
            repository: repository.clone(),
            layers: build.layers.to_vec(),
        })
    }
}

impl Model for Pruned {
    fn params(&self) -> Vec<Param> {
        self.decoder.params()
    }

    fn forward(&self, tape: &Tape, pass: &Pass) -> Result<Predictions> {
        self.decoder.forward(tape, &pass.with_guesses(), &pass.rows.preceding()).map(Into::into)
    }

    fn head(&self) -> &Head {
        &self.decoder.head
    }

    fn drafter<'a>(&'a self, prompts: &'a [Sample], max_new_tokens: usize) -> Result<Box<dyn Drafter + 'a>> {
        let session = Session::new(&self.decoder, prompts, max_new_tokens, &[])?;
        let config = &self.decoder.config;
        let context = if config.rope.is_none() { config.max_positions } else { usize::MAX };
        Ok(Box::new(TokenByToken { session, head: self.head(), vocab: config.vocab, context }))
    }

    fn export(&self, folder: &Path, dtype: Option<DType>) -> Result<()> {
        export::write(folder, &self.repository, &self.decoder, &self.layers, dtype)
    }
}

struct TokenByToken<'a> {
    session: Session<'a>,
    head: &'a Head,
    vocab: usize,
    /// Past so many tokens it has no positions, and proposes nothing.
    context: usize,
}

impl Drafter for TokenByToken<'_> {
    fn propose(&mut self, wanted: &[Wanted], _: Option<&Session>, choose: &mut Choose) -> Result<()> {
        // A padding slot that only the target has can be read as any token: the target checks the result.
        let known = |&token: &u32| if (token as usize) < self.vocab { token } else { 0 };
        let mut texts: Vec<Vec<u32>> =
            wanted.iter().map(|wanted| wanted.tokens.iter().map(known).collect()).collect();
        for slot in 0..wanted.iter().map(|wanted| wanted.count).max().unwrap_or(0) {
            let owners: Vec<usize> = (0..wanted.len())
                .filter(|&index| slot < wanted[index].count && texts[index].len() <= self.context)
                .collect();
            if owners.is_empty() {
                break;
            }
            let feed =
                |&index: &usize| Feed { sequence: wanted[index].sequence, tokens: &texts[index], outputs: 1 };
            let states = self.session.advance(&owners.iter().map(feed).collect::<Vec<_>>())?;
            for (&index, token) in owners.iter().zip(choose(self.head, &states, &owners)?) {
                texts[index].push(token);
            }
        }
        Ok(())
    }
}
