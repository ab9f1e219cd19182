//! Moving and adding rows. These keep the type of what they are given.

use candle_core::{DType, Result, Tensor};

use super::driver::{Grid, Op, Source, arguments};
use super::gpu::Gpu;
use crate::io::weights::ByteFormat;
use crate::ops::param::Quantization;
use crate::ops::{NONE, Param, Tape, Value};

/// Which rows are added up, as `sum_rows` in `rows.cu` explains.
#[derive(Default)]
pub(super) struct Groups<'a> {
    pub count: usize,
    pub unit: usize,
    pub order: Option<&'a Tensor>,
    pub starts: Option<&'a Tensor>,
    pub targets: Option<&'a Tensor>,
}

impl Gpu {
    /// Along the first axis.
    pub(super) fn gather(&self, x: &Tensor, indices: &Tensor) -> Result<Tensor> {
        let rows = indices.elem_count();
        let rest = &x.dims()[1..];
        let out = self.empty([&[rows], rest].concat(), x.dtype())?;
        let width = rest.iter().product();
        let arguments = arguments![x, indices, &out, rows, width];
        self.of(x.dtype()).launch(Source::Rows, "gather_rows", Grid::packs(rows, width), arguments)?;
        Ok(out)
    }

    /// A weight in the matmuls' type. With `owners`, a copy of each of those among its matrices of `height` rows.
    pub(super) fn weights(&self, weight: &Param, owners: Option<&Tensor>, height: usize) -> Result<Tensor> {
        let stored = weight.stored();
        let width = stored.dim(stored.rank() - 1)?;
        let stack = stored.reshape(((), height, width))?;
        let Some(Quantization { scales, block, format }) = weight.quantization() else {
            return owners.map_or(Ok(stack.clone()), |owners| self.gather(&stack, owners));
        };
        let count = owners.map_or(stack.dim(0)?, Tensor::elem_count);
        let (out, rows) = (self.empty((count, height, width), self.real)?, count * height);
        let is_int8 = *format == ByteFormat::Int8;
        self.require(if is_int8 { Op::Int8 } else { Op::Fp8 })?;
        let arguments = arguments![stored, scales, owners, &out, rows, height, width, *block, is_int8];
        self.launch(Source::Rows, "dequantize", Grid::packs(rows, width), arguments).map(|()| out)
    }

    pub fn write_rows(&self, cache: &Tensor, cache_rows: &[u32], rows: &Tensor) -> Result<()> {
        let (count, width) = rows.dims2()?;
        let rows = self.cast(rows, cache.dtype())?;
        let cache_rows = self.repeated_list(cache_rows)?;
        let arguments = arguments![&rows, &cache_rows, cache, count, width];
        self.of(cache.dtype()).launch(Source::Rows, "scatter_rows", Grid::packs(count, width), arguments)
    }

    pub(super) fn sum_rows(&self, totals: &Tensor, x: &Tensor, groups: Groups) -> Result<()> {
        let Groups { count, unit, order, starts, targets } = groups;
        let width = x.dims()[1..].iter().product();
        let entries = order.unwrap_or(x).dim(0)?;
        let arguments = arguments![x, order, starts, targets, totals, unit, entries, width];
        self.of(x.dtype()).launch(Source::Rows, "sum_rows", Grid::columns(count, width), arguments)
    }

    /// Adds a sum down `rows` rows to `total` in two passes, so that many blocks share the work. `first` adds
    /// each so many rows to one row of the parts.
    pub(super) fn sum_down(
        &self,
        total: &Tensor,
        rows: usize,
        first: impl FnOnce(&Tensor, usize) -> Result<()>,
    ) -> Result<()> {
        let unit = rows.div_ceil(256).max(32);
        let parts = self.zeros((rows.div_ceil(unit).max(1), total.elem_count()), DType::F32)?;
        first(&parts, unit)?;
        self.sum_rows(total, &parts, Groups { count: 1, unit: parts.dim(0)?, ..Groups::default() })
    }

    pub(super) fn add_columns(&self, total: &Tensor, x: &Tensor) -> Result<()> {
        self.sum_down(total, x.dim(0)?, |parts, unit| {
            self.sum_rows(parts, x, Groups { count: parts.dim(0)?, unit, ..Groups::default() })
        })
    }

    /// Adds row i of `x` to row `indices[i]` of `totals`. The host sorts them, so each total has one writer.
    pub(super) fn scatter_add(&self, totals: &Tensor, indices: &[u32], x: &Tensor) -> Result<()> {
        let present = (0..).zip(indices).filter(|(_, index)| **index != NONE);
        let mut pairs = Vec::from_iter(present.map(|(row, &index): (u64, _)| u64::from(index) << 32 | row));
        pairs.sort_unstable();
        let mut starts = vec![0];
        let mut targets = Vec::new();
        for run in pairs.chunk_by(|a, b| a >> 32 == b >> 32) {
            starts.push(starts[targets.len()] + run.len() as u32);
            targets.push((run[0] >> 32) as u32);
        }
        let order = self.list(&Vec::from_iter(pairs.iter().map(|&pair| pair as u32)))?;
        let count = targets.len();
        let starts = self.list(&starts)?;
        let targets = self.list(&targets)?;
        self.sum_rows(
            totals,
            x,
            Groups { count, unit: 1, order: Some(&order), starts: Some(&starts), targets: Some(&targets) },
        )
    }

    pub fn embedding(&self, tape: &Tape, table: &Param, ids: &[u32]) -> Result<Value> {
        let gpu = self.clone();
        let owner = table.clone();
        let saved = ids.to_vec();
        let rows = self.weights(table, Some(&self.list(ids)?), 1)?.squeeze(1)?;
        tape.record(&[], &[table], rows, move |grad| {
            gpu.scatter_add(&owner.gradient()?, &saved, &grad).map(|()| Vec::new())
        })
    }

    /// [`NONE`] gives a row of zeros.
    pub fn select_rows(&self, tape: &Tape, x: &Value, indices: &[u32]) -> Result<Value> {
        let gpu = self.clone();
        let shape = x.tensor.dims2()?;
        let saved = indices.to_vec();
        tape.record(&[x], &[], self.gather(&x.tensor.contiguous()?, &self.list(indices)?)?, move |grad| {
            let distinct = saved.is_sorted_by(|a, b| a < b) && saved.last() != Some(&NONE);
            let total = gpu.zeros(shape, if distinct { grad.dtype() } else { DType::F32 })?;
            if distinct {
                gpu.write_rows(&total, &saved, &grad)
            } else {
                gpu.scatter_add(&total, &saved, &grad)
            }?;
            Ok(vec![Some(total)])
        })
    }

    pub fn select_columns(&self, tape: &Tape, x: &Value, indices: &[u32]) -> Result<Value> {
        let (rows, width) = x.tensor.dims2()?;
        let count = indices.len();
        let indices = self.list(indices)?;
        let gpu = self.clone();
        let copy = move |gpu: &Gpu, wide: &Tensor, chosen: &Tensor, back: bool| {
            let arguments = arguments![wide, &indices, chosen, rows, count, width, back];
            gpu.of(wide.dtype()).launch(Source::Rows, "move_columns", Grid::packs(rows, count), arguments)
        };
        let out = self.empty((rows, count), x.tensor.dtype())?;
        copy(self, &x.tensor.contiguous()?, &out, false)?;
        tape.record(&[x], &[], out, move |grad| {
            let total = gpu.zeros((rows, width), grad.dtype())?;
            copy(&gpu, &total, &grad, true).map(|()| vec![Some(total)])
        })
    }
}
