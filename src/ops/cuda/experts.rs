//! Experts, in tiles of rows that each belong to one of them. `kernels/experts.cu` explains the layout.

use candle_core::{DType, Result, Tensor};

use super::driver::{Grid, Source, arguments};
use super::gpu::Gpu;
use super::linear::matrices;
use super::rows::Groups;
use crate::ops::{Linear, Tape, Value};

#[derive(Clone)]
pub struct Tiles {
    gpu: Gpu,
    /// The rows of one.
    size: usize,
    starts: Tensor,
    tile_owners: Tensor,
    owners: Tensor,
    sources: Tensor,
    /// `[tokens, k]`
    places: Tensor,
}

/// How many tiles hold so many choices however those fall, and the rows of one.
fn tiling(choices: usize, experts: usize) -> (usize, usize) {
    let size = (choices / experts).next_power_of_two().clamp(16, 1024);
    (choices / size + experts.min(choices), size)
}

/// The rows of those tiles that hold no token.
pub fn padding_rows(choices: usize, experts: usize) -> usize {
    let (count, size) = tiling(choices, experts);
    count * size - choices
}

impl Gpu {
    /// The choices, each expert's count of them, and their tiles.
    pub fn dispatch(&self, gates: &Tensor, gate_rows: &[u32], k: usize) -> Result<(Tensor, Tensor, Tiles)> {
        let tokens = gate_rows.len();
        let total = gate_rows.len() * k;
        let experts = gates.dim(1)?;
        let (count, size) = tiling(total, experts);
        let list = |length: usize| self.empty(length, DType::U32);
        let choices = list(total)?.reshape((tokens, k))?;
        let counts = list(experts)?;
        let gate_rows = self.list(gate_rows)?;
        let arguments = arguments![gates, &gate_rows, &choices, tokens, experts, k];
        self.launch(Source::Experts, "choose_experts", Grid::threads(tokens), arguments)?;
        self.launch(
            Source::Experts,
            "count_choices",
            Grid::blocks(experts),
            arguments![&choices, &counts, total],
        )?;
        let [starts, tile_owners, owners, sources] =
            [experts + 1, count, count * size, count * size].map(list);
        let starts = starts?;
        let tile_owners = tile_owners?;
        let owners = owners?;
        let sources = sources?;
        let places = self.like(&choices)?;
        let arguments = arguments![
            &choices,
            &counts,
            &starts,
            &tile_owners,
            &owners,
            &sources,
            &places,
            total,
            k,
            size,
            count
        ];
        self.launch(
            Source::Experts,
            "place_choices",
            Grid { threads: 32, ..Grid::blocks(experts) },
            arguments,
        )?;
        Ok((choices, counts, Tiles { gpu: self.clone(), size, starts, tile_owners, owners, sources, places }))
    }

    pub fn routing_weights(
        &self,
        tape: &Tape,
        logits: &Value,
        choices: &Tensor,
        renormalise: bool,
    ) -> Result<Value> {
        let (gpu, choices) = (self.clone(), choices.clone());
        let input = self.operand(&logits.tensor)?;
        let (tokens, experts) = input.dims2()?;
        let k = choices.dim(1)?;
        let shares = self.empty(input.shape(), DType::F32)?;
        let weights = self.empty((tokens, k), self.real)?;
        let arguments = arguments![&input, &choices, &shares, &weights, tokens, experts, k, renormalise];
        self.launch(Source::Experts, "routing_weights", Grid::warps(tokens), arguments)?;
        tape.record(&[logits], &[], weights, move |grad| {
            let grad = gpu.operand(&grad)?;
            let d_logits = gpu.empty(shares.shape(), gpu.real)?;
            let arguments = arguments![&shares, &choices, &grad, &d_logits, tokens, experts, k];
            gpu.launch(Source::Experts, "routing_backward", Grid::threads(tokens * experts), arguments)?;
            Ok(vec![Some(d_logits)])
        })
    }

    fn combined(&self, x: &Tensor, places: &Tensor, weights: Option<&Tensor>) -> Result<Tensor> {
        let (tokens, k) = places.dims2()?;
        let width = x.dim(1)?;
        let out = self.empty((tokens, width), self.real)?;
        let arguments = arguments![x, places, weights, &out, tokens, k, width];
        self.launch(Source::Experts, "combine", Grid::packs(tokens, width), arguments)?;
        Ok(out)
    }

    /// `places` and `weights` are `[tokens, k]`.
    pub fn mix_rows(&self, tape: &Tape, x: &Value, places: &Tensor, weights: &Value) -> Result<Value> {
        let (gpu, places) = (self.clone(), places.clone());
        let (tokens, k) = places.dims2()?;
        let input = gpu.operand(&x.tensor)?;
        let shares = gpu.operand(&weights.tensor)?;
        tape.record(&[x, weights], &[], self.combined(&input, &places, Some(&shares))?, move |grad| {
            let d_x = gpu.zeros(input.shape(), gpu.real)?;
            let d_shares = gpu.like(&shares)?;
            let arguments =
                arguments![&input, &places, &shares, &grad, &d_x, &d_shares, tokens * k, k, input.dim(1)?];
            gpu.launch(Source::Experts, "combine_backward", Grid::warps(tokens * k), arguments)?;
            Ok(vec![Some(d_x), Some(d_shares)])
        })
    }
}

impl Tiles {
    pub fn spread(&self, tape: &Tape, x: &Value) -> Result<Value> {
        let Self { gpu, places, .. } = self.clone();
        let output = gpu.gather(&gpu.operand(&x.tensor)?, &self.sources)?;
        tape.record(&[x], &[], output, move |grad| Ok(vec![Some(gpu.combined(&grad, &places, None)?)]))
    }

    pub fn combine(&self, tape: &Tape, x: &Value, weights: &Value) -> Result<Value> {
        self.gpu.mix_rows(tape, x, &self.places, weights)
    }

    /// Adds each expert's rows of `x`, `unit` for each tile, to its row of `totals`.
    fn sum_by_expert(&self, totals: &Tensor, x: &Tensor, unit: usize) -> Result<()> {
        let count = self.starts.elem_count() - 1;
        let starts = Some(&self.starts);
        self.gpu.sum_rows(totals, x, Groups { count, unit, starts, ..Groups::default() })
    }

    /// For each row, its expert's row of `table`.
    pub fn rows_of(&self, tape: &Tape, table: &Value) -> Result<Value> {
        let tiles = self.clone();
        let shape = table.tensor.dims2()?;
        tape.record(&[table], &[], self.gpu.gather(&table.tensor, &self.owners)?, move |grad| {
            let totals = tiles.gpu.zeros(shape, DType::F32)?;
            tiles.sum_by_expert(&totals, &grad, tiles.size).map(|()| vec![Some(totals)])
        })
    }

    fn by_tile(&self, x: &Tensor) -> Result<Tensor> {
        self.gpu.operand(x)?.reshape(((), self.size, x.dim(1)?))
    }

    /// A copy of its expert's `[out, in]` matrix for each tile.
    fn weights(&self, Linear { weight, .. }: &Linear) -> Result<Tensor> {
        self.gpu.out_in(weight, Some(&self.tile_owners))
    }

    pub fn project(&self, tape: &Tape, x: &Value, stack: &Linear) -> Result<Value> {
        let gpu = &self.gpu;
        let input = self.by_tile(&x.tensor)?;
        let out = gpu.empty((x.tensor.dim(0)?, stack.weight.spec().outs_and_ins().0), gpu.real)?;
        if let Some(bias) = &stack.bias {
            gpu.add_rows(&out, [None; 2], Some(bias.stored()), Some(&self.owners))?;
        }
        gpu.matmul_into(&self.by_tile(&out)?, &input, &self.weights(stack)?.t()?, stack.bias.is_some())?;
        let tiles = self.clone();
        let saved = stack.clone();
        tape.record(&[x], &Vec::from_iter(stack.params()), out, move |grad| {
            let gpu = &tiles.gpu;
            let Linear { weight, bias, .. } = &saved;
            let d_y = tiles.by_tile(&grad)?;
            if weight.trains() {
                let (_, rows, cols) = matrices(weight, weight.stored())?.dims3()?;
                let parts = gpu.empty((input.dim(0)?, rows, cols), DType::F32)?;
                gpu.weight_gradient(weight, &parts, [&input, &d_y], false)?;
                tiles.sum_by_expert(&weight.gradient()?, &parts, 1)?;
            }
            if let Some(bias) = bias.as_ref().filter(|bias| bias.trains()) {
                tiles.sum_by_expert(&bias.gradient()?, &grad, tiles.size)?;
            }
            Ok(vec![Some(gpu.matmul(&d_y, &tiles.weights(&saved)?)?.flatten_to(1)?)])
        })
    }
}
