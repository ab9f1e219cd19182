//! Decoding with a model that keeps a state of its own, and so needs no session.

use std::time::Instant;

use super::{Completion, Distribution};
use crate::error::Result;
use crate::model::{Model, Wanted};
use crate::monitor::Monitor;
use crate::types::{Key, Sample};

pub struct Alone<'a> {
    pub model: &'a dyn Model,
    pub max_new_tokens: usize,
    pub temperature: f32,
    pub stop_tokens: &'a [u32],
    pub key: Key,
    pub monitor: &'a Monitor,
}

impl Alone<'_> {
    pub fn generate(&self, prompt: &Sample) -> Result<Completion> {
        let (start, mut drafter) =
            (Instant::now(), self.model.drafter(std::slice::from_ref(prompt), self.max_new_tokens)?);
        let (mut tokens, mut done) = (prompt.tokens.clone(), Completion::default());
        while done.ids.len() < self.max_new_tokens
            && !done.ids.last().is_some_and(|last| self.stop_tokens.contains(last))
        {
            self.monitor.proceed()?;
            drafter.propose(
                &[Wanted { sequence: 0, tokens: &tokens, count: 1 }],
                None,
                &mut |head, states, _| {
                    let token = Distribution::read(head, states, usize::MAX, self.temperature)?[0]
                        .draw(self.key.with(tokens.len()));
                    done.ids.push(token);
                    Ok(vec![token])
                },
            )?;
            tokens.extend(done.ids.last());
            done.times.push(start.elapsed().as_secs_f64());
        }
        Ok(done)
    }
}
