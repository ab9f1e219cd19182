//! Attention, with a launch for each segment. `kernels/attention.cu` explains the arguments.

use std::ops::Range;

use candle_core::{DType, Result, Tensor, bail};

use super::driver::{Argument, Grid, Source, Tiling, arguments};
use super::gpu::Gpu;
use crate::ops::{Heads, Segment, Tape, Value};

/// Its tiles must fit in shared memory.
const LARGEST_HEAD: usize = 512;
/// So many blocks keep a large card busy.
const ENOUGH_BLOCKS: usize = 256;
/// Fewer keys are not worth a block of their own.
const SPLIT_KEYS: usize = 256;

impl Tiling {
    /// Wider rows get smaller tiles, which fit in the shared memory that every GPU has.
    pub(super) fn new(dim: usize, real: DType, architecture: u32) -> Self {
        if architecture == 90 && real == DType::BF16 && [64, 128].contains(&dim) {
            return Self { dim, rows: 64, step: 64, buffers: 2, warpgroups: true };
        }
        let (rows, step, buffers) = match dim * real.size_in_bytes() {
            ..=128 => (64, 64, 2),
            129..=256 => (64, 32, 2),
            257..=512 => (32, 16, 2),
            513..=1024 => (16, 16, 2),
            _ => (16, 8, 1),
        };
        Self { dim, rows, step, buffers, warpgroups: false }
    }

    /// For a kernel that holds `owned` tiles of its own rows, beside the buffers.
    fn shared_bytes(self, owned: usize, real: DType) -> usize {
        let Self { dim, rows, step, buffers, warpgroups } = self;
        let row_bytes = dim.next_multiple_of(16) * real.size_in_bytes() + if warpgroups { 0 } else { 16 };
        (owned * rows + 2 * buffers * step) * row_bytes + 2 * step * 16
    }
}

/// The first row of each tile, and the end of the last. A tile ends early at a query that shares no key
/// with the one before, unless both see so few that one sweep covers them.
fn tiles(bounds: &[Range<u32>], group: usize, size: usize) -> Vec<u32> {
    let mut starts = vec![0];
    for (query, own) in bounds.iter().enumerate() {
        let first = query * group;
        let start = starts[starts.len() - 1];
        if start < first
            && own.start >= bounds[query - 1].end
            && (own.end - bounds[start / group].start) as usize > size
        {
            starts.push(first);
        }
        while starts[starts.len() - 1] + size < first + group {
            starts.push(starts[starts.len() - 1] + size);
        }
    }
    starts.into_iter().chain([bounds.len() * group]).map(|row| row as u32).collect()
}

/// Among how many blocks the keys of each of so many `blocks` are shared out. Decoding has few queries and many keys.
fn splits(bounds: &[Range<u32>], blocks: usize) -> usize {
    let longest = bounds.iter().map(Range::len).max().unwrap_or(0);
    (longest / SPLIT_KEYS).min(ENOUGH_BLOCKS / blocks).max(1)
}

/// A [`Segment`] as the kernels take it.
struct DeviceSegment {
    keys: Tensor,
    values: Tensor,
    bounds: Tensor,
    tiles: Tensor,
}

struct Attention {
    gpu: Gpu,
    heads: Heads,
    tiling: Tiling,
    queries: Tensor,
    segments: Vec<DeviceSegment>,
    logsumexp: Tensor,
}

/// Of a sum over segments: the f32 results before and after one of them, and where the last one's goes.
type Sums<'a> = (Option<&'a Tensor>, Option<&'a Tensor>, &'a Tensor);

impl Attention {
    /// For a kernel with so many blocks for each key head, which holds `owned` tiles of its own rows.
    fn launch(&self, name: &'static str, blocks: usize, owned: usize, own: &[Argument]) -> Result<()> {
        let Self { gpu, heads, tiling, .. } = self;
        let count = self.queries.dim(0)?;
        let shared_bytes = tiling.shared_bytes(owned, gpu.real);
        let grid = Grid { blocks: blocks * heads.kv, threads: 2 * tiling.rows, shared_bytes };
        let all = [own, arguments![count, heads.kv, heads.group(), heads.scale()]].concat();
        gpu.launch(Source::Attention(self.tiling), name, grid, &all)
    }

    /// `add` adds each segment to the sum.
    fn over_segments(&self, add: impl Fn(&DeviceSegment, Sums) -> Result<()>) -> Result<Tensor> {
        let out = self.gpu.like(&self.queries)?;
        let last = self.segments.len() - 1;
        let partial = (last > 0).then(|| self.gpu.empty(out.shape(), DType::F32)).transpose()?;
        for (index, segment) in self.segments.iter().enumerate() {
            let before = partial.as_ref().filter(|_| index > 0);
            let after = partial.as_ref().filter(|_| index < last);
            add(segment, (before, after, &out))?;
        }
        Ok(out)
    }

    /// The first segment, which is the context, is taken in so many `splits`.
    fn forward(&self, splits: usize) -> Result<Tensor> {
        let Self { gpu, heads, queries, logsumexp, .. } = self;
        self.over_segments(|DeviceSegment { keys, values, bounds, tiles }, (before, after, out)| {
            let launch = |after: Option<&Tensor>, logsumexp: &Tensor, splits: usize| {
                let own =
                    arguments![queries, keys, values, bounds, tiles, before, after, out, logsumexp, splits];
                self.launch("attention_forward", (tiles.elem_count() - 1) * splits, 1, own)
            };
            if before.is_some() || splits == 1 {
                return launch(after, logsumexp, 1);
            }
            let parts = gpu.empty(splits * out.elem_count(), DType::F32)?;
            let part_logsumexp = gpu.empty(splits * logsumexp.elem_count(), DType::F32)?;
            launch(Some(&parts), &part_logsumexp, splits)?;
            let count = queries.dim(0)?;
            let own = arguments![
                &parts,
                &part_logsumexp,
                after,
                out,
                logsumexp,
                splits,
                count,
                heads.kv,
                heads.group()
            ];
            gpu.launch(
                Source::Attention(self.tiling),
                "attention_merge",
                Grid::threads(out.elem_count()),
                own,
            )
        })
    }

    fn backward(&self, output: &Tensor, grad: &Tensor) -> Result<Vec<Option<Tensor>>> {
        let Self { gpu, heads, queries, logsumexp, .. } = self;
        let count = self.queries.dim(0)?;
        let grad = gpu.operand(grad)?;
        let means = gpu.like(logsumexp)?;
        let arguments = arguments![output, &grad, &means, count, heads.kv, heads.group()];
        gpu.launch(
            Source::Attention(self.tiling),
            "attention_means",
            Grid::threads(count * heads.query * 8),
            arguments,
        )?;
        let d_queries =
            self.over_segments(|DeviceSegment { keys, values, bounds, tiles }, (before, after, out)| {
                let own = arguments![
                    queries, keys, values, bounds, tiles, before, after, out, logsumexp, &means, &grad
                ];
                self.launch("attention_queries_backward", tiles.elem_count() - 1, 2, own)
            })?;
        let mut all = vec![Some(d_queries)];
        for DeviceSegment { keys, values, bounds, .. } in &self.segments {
            let d_keys = gpu.like(keys)?;
            let d_values = gpu.like(keys)?;
            let count = keys.dim(0)?;
            let own = arguments![
                queries, keys, values, bounds, logsumexp, &means, &grad, &d_keys, &d_values, count
            ];
            self.launch("attention_keys_backward", count.div_ceil(self.tiling.rows), 2, own)?;
            all.extend([Some(d_keys), Some(d_values)]);
        }
        Ok(all)
    }
}

impl Gpu {
    pub fn attention(
        &self,
        tape: &Tape,
        inputs: &[&Value],
        segments: &[Segment],
        heads: Heads,
    ) -> Result<Value> {
        let queries = self.operand(&inputs[0].tensor)?;
        let count = inputs[0].tensor.dim(0)?;
        if heads.dim > LARGEST_HEAD || count == 0 || count * heads.query * heads.group() > i32::MAX as usize {
            bail!(
                "attention: a GPU takes heads of up to {LARGEST_HEAD}, and not {count} queries of {heads:?}"
            );
        }
        let tiling = Tiling::new(heads.dim, self.real, self.driver()?.architecture());
        let seen = segments.iter().map(|Segment { keys, values, bounds }| {
            let pairs = Vec::from_iter(bounds.iter().map(|range| [range.start, range.end]));
            Ok(DeviceSegment {
                keys: self.operand(&keys.tensor)?,
                values: self.operand(&values.tensor)?,
                bounds: self.repeated_list(pairs.as_flattened())?,
                tiles: self.repeated_list(&tiles(bounds, heads.group(), tiling.rows))?,
            })
        });
        let seen: Vec<DeviceSegment> = seen.collect::<Result<_>>()?;
        let splits = splits(&segments[0].bounds, (seen[0].tiles.elem_count() - 1) * heads.kv);
        let logsumexp = self.empty(count * heads.query, DType::F32)?;
        let attention = Attention { gpu: self.clone(), heads, tiling, queries, segments: seen, logsumexp };
        let output = attention.forward(splits)?;
        tape.record(inputs, &[], output.clone(), move |grad| attention.backward(&output, &grad))
    }
}

#[cfg(test)]
#[test]
fn tiles_part_decoded_sequences_and_join_short_ranges() {
    assert_eq!(tiles(&[0..90, 100..190, 100..191], 3, 64), [0, 3, 9]);
    assert_eq!(tiles(&Vec::from_iter((0..50).map(|key| key..key + 1)), 3, 64), [0, 64, 128, 150]);
}

#[cfg(test)]
#[test]
fn a_long_context_is_split_until_the_card_is_busy() {
    let of = |keys: u32, blocks: usize| splits(&[0..1, 0..keys], blocks);
    assert_eq!([of(300, 8), of(2048, 8), of(32_768, 8), of(32_768, 2048)], [1, 8, 32, 1]);
}

/// The other tests' shim stands in for a Hopper card.
#[cfg(test)]
#[test]
fn cards_without_warpgroups_agree_too() {
    let gpu = super::host::gpu_with_architecture(usize::MAX, 80).of(DType::BF16);
    let backend = crate::ops::Backend { gpu: Some(gpu), bf16: true, ..crate::ops::Backend::CPU };
    let finding = crate::ops::check::quick_check(&backend, super::Op::Attention);
    assert!(finding.agrees(), "{finding:?}");
}
