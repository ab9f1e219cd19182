//! The gradient's norm, and the optimizers. Their `clipping` is the tensor that [`Gpu::clipping`] gives.

use std::collections::BTreeMap;

use candle_core::{DType, Result, Tensor};

use super::driver::{Argument, Grid, Op, Source, arguments};
use super::gpu::Gpu;
use crate::ops::reference::optim::{ITERATIONS, QUINTIC, SMALLEST_NORM};
use crate::ops::{MuonStep, Param, ParamSpec};

/// The most numbers that Muon orthogonalises as one stack, unless a single tensor has more.
const STACK: usize = 1 << 27;

/// The blocks that share a sum of so many squares.
fn parts(size: usize, most: usize) -> usize {
    size.div_ceil(1 << 14).min(most)
}

/// What Muon takes beside its state, for these weights: its largest stack twice, and that stack's Gram matrices.
pub fn muon_workspace_bytes(specs: &[ParamSpec], real: DType) -> f64 {
    let each = specs.iter().map(|spec| {
        let alike = specs.iter().filter(|other| other.shape == spec.shape).count();
        let numbers = alike.min((STACK / spec.count()).max(1)) * spec.count();
        let (outs, ins) = spec.outs_and_ins();
        let grams = numbers / outs.max(ins) * outs.min(ins);
        (2 * numbers + grams) * real.size_in_bytes() + grams * size_of::<f32>()
    });
    each.max().unwrap_or(0) as f64
}

impl Gpu {
    fn squares(&self, x: &Tensor, sums: &Tensor, size: usize, parts: usize) -> Result<()> {
        self.launch(
            Source::Update,
            "squares",
            Grid::blocks(sums.elem_count()),
            arguments![x, sums, size, parts],
        )
    }

    /// The norm, and clipping's multiplier.
    pub fn clipping(&self, tensors: &[Tensor], limit: Option<f64>) -> Result<Tensor> {
        let each = Vec::from_iter(tensors.iter().map(|tensor| parts(tensor.elem_count(), 1024)));
        let sums = self.empty(each.iter().sum::<usize>(), DType::F32)?;
        let out = self.empty(2, DType::F64)?;
        let mut done = 0;
        for (tensor, parts) in tensors.iter().zip(each) {
            self.squares(tensor, &sums.narrow(0, done, parts)?, tensor.elem_count(), parts)?;
            done += parts;
        }
        self.launch(
            Source::Update,
            "clip",
            Grid::blocks(1),
            arguments![&sums, &out, done, limit.unwrap_or(0.0)],
        )?;
        Ok(out)
    }

    pub fn blend(&self, tensor: &Tensor, keep: f64, other: &Tensor, scale: f64) -> Result<()> {
        let count = tensor.elem_count();
        self.launch(
            Source::Update,
            "blend",
            Grid::packs(1, count),
            arguments![tensor, other, count, keep, scale],
        )
    }

    /// Runs an optimizer's kernel, which takes its state and its constants.
    pub fn update(
        &self,
        name: &'static str,
        param: &Param,
        clipping: &Tensor,
        state: &[Option<&Tensor>],
        constants: &[f64],
    ) -> Result<()> {
        let gradient = param.gradient()?;
        let count = param.spec().count();
        let mut all = arguments![param.master()?, param.rounded(), &gradient, clipping].to_vec();
        all.extend(state.iter().map(|&tensor| Argument::from(tensor)).chain([count.into()]));
        all.extend(constants.iter().map(|&constant| Argument::from(constant)));
        self.launch(Source::Update, name, Grid::packs(1, count), &all)
    }

    /// Matrices of one shape share their matmuls.
    pub fn muon(&self, steps: &[MuonStep], clipping: &Tensor) -> Result<()> {
        self.require(Op::Muon)?;
        let mut alike: BTreeMap<&[usize], Vec<&MuonStep>> = BTreeMap::new();
        steps.iter().for_each(|step| alike.entry(&step.param.spec().shape).or_default().push(step));
        for steps in alike.values() {
            for stack in steps.chunks((STACK / steps[0].param.spec().count()).max(1)) {
                self.muon_stack(stack, clipping)?;
            }
        }
        Ok(())
    }

    fn muon_stack(&self, steps: &[&MuonStep], clipping: &Tensor) -> Result<()> {
        let shape = &steps[0].param.spec().shape;
        let count = steps[0].param.spec().count();
        let rows = shape[shape.len() - 2];
        let cols = shape[shape.len() - 1];
        let size = rows * cols;
        let side = rows.min(cols);
        let each = count / (rows * cols);
        let flat = Grid::packs(1, count);
        let mut x = self.empty((steps.len() * each, rows, cols), self.real)?;
        let parts = parts(size, 64);
        let sums = self.empty(each * parts, DType::F32)?;
        for (index, &&MuonStep { param, mean, momentum, .. }) in steps.iter().enumerate() {
            let gradient = param.gradient()?;
            let own = x.narrow(0, index * each, each)?;
            let arguments = arguments![&gradient, clipping, mean, count, momentum, 1.0 - momentum];
            self.launch(Source::Update, "muon_momentum", flat, arguments)?;
            self.squares(&gradient, &sums, size, parts)?;
            let arguments = arguments![&gradient, &sums, &own, each, size, parts, SMALLEST_NORM];
            self.launch(Source::Update, "muon_normalise", Grid::packs(each, size), arguments)?;
        }
        let squared = self.empty((x.dim(0)?, side, side), DType::F32)?;
        let [a, b, c] = QUINTIC;
        for _ in 0..ITERATIONS {
            // A tall matrix is multiplied from the right, which saves transposing it.
            let wide = if rows > cols { x.t()? } else { x.clone() };
            let factor = self.matmul(&wide, &wide.t()?)?;
            let lines = x.dim(0)? * side;
            self.matmul_into(&squared, &factor, &factor, false)?;
            let arguments = arguments![&factor, &squared, lines, side, a, b, c];
            self.launch(Source::Update, "muon_polynomial", Grid::packs(lines, side), arguments)?;
            x = if rows > cols { self.matmul(&x, &factor) } else { self.matmul(&factor, &x) }?;
        }
        steps.iter().enumerate().try_for_each(|(index, &&MuonStep { param, keep, rate, .. })| {
            let own = x.narrow(0, index * each, each)?;
            self.launch(
                Source::Update,
                "muon_step",
                flat,
                arguments![param.master()?, param.rounded(), &own, count, keep, rate],
            )
        })
    }
}
