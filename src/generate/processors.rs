//! Logits processors. They act alike on a target's logits and on its draft's, so drafting stays lossless.

use candle_core::{Device, Tensor};

use crate::error::Result;
use crate::models::{GenerationConfig, Head};
use crate::ops::NONE;

/// Far enough below any logit to get no probability, at any temperature.
const SUPPRESSED: f32 = -1e30;

/// What has come before the token that a row of logits is for.
#[derive(Debug, Clone, Copy)]
pub struct History {
    /// The tokens of the answer so far, proposed ones included.
    pub new_tokens: usize,
}

pub trait LogitsProcessor {
    /// Changes `[rows, columns]` logits of this head in place.
    fn process(&self, head: &Head, logits: &Tensor, rows: &[History]) -> Result<()>;
}

pub fn processors(config: &GenerationConfig) -> Vec<Box<dyn LogitsProcessor>> {
    let mut all: Vec<Box<dyn LogitsProcessor>> = Vec::new();
    if !config.suppress_tokens.is_empty() || !config.begin_suppress_tokens.is_empty() {
        let always = config.suppress_tokens.clone();
        all.push(Box::new(SuppressTokens { always, at_begin: config.begin_suppress_tokens.clone() }));
    }
    all
}

struct SuppressTokens {
    always: Vec<u32>,
    at_begin: Vec<u32>,
}

impl LogitsProcessor for SuppressTokens {
    fn process(&self, head: &Head, logits: &Tensor, rows: &[History]) -> Result<()> {
        let width = logits.dim(1)? as u32;
        let mut indices = Vec::new();
        for (row, history) in (0..).zip(rows) {
            let at_begin = if history.new_tokens == 0 { &self.at_begin[..] } else { &[] };
            let columns = self.always.iter().chain(at_begin).map(|&token| head.column(token));
            indices.extend(
                columns.filter(|&column| column != NONE && column < width).map(|column| row * width + column),
            );
        }
        if !indices.is_empty() {
            let values = head.backend.send(Tensor::new(vec![SUPPRESSED; indices.len()], &Device::Cpu)?)?;
            let indices = head.backend.send(Tensor::new(indices, &Device::Cpu)?)?;
            logits.flatten_all()?.scatter_set(&indices, &values, 0)?;
        }
        Ok(())
    }
}
