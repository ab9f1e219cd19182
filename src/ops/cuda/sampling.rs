//! Choosing tokens. `kernels/sampling.cu` explains the arguments.

use candle_core::{DType, Result, Tensor};

use super::driver::{Argument::Padded, Grid, Source, arguments, pitch};
use super::gpu::Gpu;
use crate::ops::{Draw, NONE, Penalty, Sampling};

impl Gpu {
    pub fn penalise(&self, logits: &Tensor, places: &[u32], penalty: Penalty) -> Result<()> {
        let (factor, bans) = match penalty {
            Penalty::Repetition(factor) => (factor, false),
            Penalty::Ban => (1.0, true),
        };
        let count = places.len();
        let places = self.list(places)?;
        let arguments =
            arguments![Padded(Some(logits)), &places, count, logits.dim(1)?, pitch(logits)?, factor, bans];
        self.launch(Source::Sampling, "penalise", Grid::threads(count), arguments)
    }

    pub fn probabilities(
        &self,
        logits: &Tensor,
        limit: usize,
        columns: Option<&Tensor>,
        Sampling { temperature, top_k, top_p, min_p }: Sampling,
    ) -> Result<Tensor> {
        let rows = logits.dim(0)?;
        let width = columns.map_or(limit, Tensor::elem_count);
        let out = self.empty((rows, width), DType::F32)?;
        let top_k = if top_k < width { top_k } else { 0 };
        let arguments = arguments![
            Padded(Some(logits)),
            columns,
            &out,
            limit,
            pitch(logits)?,
            width,
            temperature,
            top_k,
            top_p,
            min_p
        ];
        self.launch(Source::Sampling, "token_probabilities", Grid::rows(rows, width), arguments).map(|()| out)
    }

    pub fn draw(&self, probabilities: &Tensor, drafts: Option<&Tensor>, draws: &[Draw]) -> Result<Tensor> {
        let (rows, width) = probabilities.dims2()?;
        let word = |fraction: f64| (fraction * 2f64.powi(32)) as u32;
        let words = draws.iter().flat_map(|Draw { point, against }| match against {
            Some((proposal, coin)) => [word(*point), proposal.token, proposal.row, word(*coin)],
            None => [word(*point), NONE, NONE, 0],
        });
        let draws = self.list(&Vec::from_iter(words))?;
        let tokens = self.empty(rows, DType::U32)?;
        let draft_width = drafts.map_or(Ok(0), |drafts| drafts.dim(1))?;
        let arguments = arguments![probabilities, drafts, &draws, &tokens, width, draft_width];
        self.launch(Source::Sampling, "draw", Grid::rows(rows, width), arguments).map(|()| tokens)
    }
}
