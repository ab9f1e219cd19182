//! Quantising, and how the blocks lie in memory.

use half::bf16;
use rayon::prelude::*;

use crate::ops::cpu::simd::{Element, LANES, Vector, prefetch, wide};
use crate::ops::cpu::threads::GRAIN;

pub const BLOCK: usize = 32;
/// Four neighbours in k are multiplied at once.
pub(super) const QUADS: usize = BLOCK / 4;
/// A weight is stored as its value plus this, since the instructions want one side unsigned.
pub(super) const OFFSET: u8 = 128;

/// The largest magnitude. It compares bits, so a NaN wins and is passed on.
#[inline(always)]
fn max_abs(values: &[f32; BLOCK]) -> f32 {
    let mut bits = 0;
    for value in values {
        let size = value.to_bits() & 0x7fff_ffff;
        bits = if size > bits { size } else { bits };
    }
    f32::from_bits(bits)
}

/// Each value divided by `scale` and rounded. `scale` is at least 1/127 of the largest magnitude.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
fn quantized(values: &[f32; BLOCK], scale: f32) -> [i32; BLOCK] {
    // Adding 1.5·2²³ rounds to a whole number, and leaves it in the low bits.
    const ROUND: f32 = 12_582_912.0;
    let inverse = if scale >= f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 };
    let mut out = [0; BLOCK];
    for at in 0..BLOCK {
        out[at] = ((values[at] * inverse + ROUND).to_bits() as i8).into();
    }
    out
}

/// Converts a block to f32, padded with zeros.
#[inline(always)]
unsafe fn widened<V: Vector, E: Element>(values: &[E]) -> [f32; BLOCK] {
    let mut block = [0.0; BLOCK];
    if values.len() < BLOCK {
        block.iter_mut().zip(values).for_each(|(to, from)| *to = from.widen());
        return block;
    }
    for half in [0, LANES] {
        unsafe { E::load::<V>(values.as_ptr().add(half)).store(block.as_mut_ptr().add(half)) };
    }
    block
}

/// Each weight of a row-major matrix as a byte, and each block's scale, which bf16 holds exactly.
pub fn quantize<E: Element>(weights: &[E], width: usize) -> (Vec<u8>, Vec<f32>) {
    let blocks = width.div_ceil(BLOCK);
    let mut bytes = vec![0; weights.len()];
    let mut scales = vec![0.0; weights.len() / width * blocks];
    let rows = (weights.par_chunks(width), bytes.par_chunks_mut(width), scales.par_chunks_mut(blocks));
    rows.into_par_iter().for_each(|(weights, bytes, scales)| {
        wide!(
            V,
            for (index, bytes) in bytes.chunks_mut(BLOCK).enumerate() {
                // SAFETY: `wide!` chose instructions that the processor has.
                let values = unsafe { widened::<V, E>(&weights[index * BLOCK..]) };
                scales[index] = f32::from_bits(((max_abs(&values) / 127.0).to_bits() + 0xffff) & 0xffff_0000);
                let stored = quantized(&values, scales[index]);
                for (at, byte) in bytes.iter_mut().enumerate() {
                    *byte = stored[at] as u8 ^ OFFSET;
                }
            }
        )
    });
    (bytes, scales)
}

/// Where the byte of input `k` and of output `lane` lies in its panel.
#[inline(always)]
fn panel_offset(k: usize, lane: usize) -> usize {
    k / 4 * 4 * LANES + 4 * lane + k % 4
}

/// Lays out the bytes of a stack of `[outs, ins]` matrices as [`Panels`] reads them.
pub fn to_panels(bytes: &[u8], outs: usize, ins: usize) -> Vec<u8> {
    let size = ins.next_multiple_of(BLOCK) * LANES;
    let each = outs.div_ceil(LANES);
    let mut panels = vec![OFFSET; bytes.len() / (outs * ins) * each * size];
    panels.par_chunks_mut(size).enumerate().for_each(|(index, panel)| {
        let first = index % each * LANES;
        for lane in 0..LANES.min(outs - first) {
            let (quads, rest) = bytes[(index / each * outs + first + lane) * ins..][..ins].as_chunks::<4>();
            for (at, quad) in quads.iter().enumerate() {
                panel[panel_offset(4 * at, lane)..][..4].copy_from_slice(quad);
            }
            for (at, &byte) in rest.iter().enumerate() {
                panel[panel_offset(4 * quads.len() + at, lane)] = byte;
            }
        }
    });
    panels
}

/// The inverse of [`to_panels`].
pub fn from_panels(panels: &[u8], outs: usize, ins: usize) -> Vec<u8> {
    let size = ins.next_multiple_of(BLOCK) * LANES;
    let rows = panels
        .chunks_exact(outs.div_ceil(LANES) * size)
        .flat_map(|matrix| (0..outs).map(move |out| (matrix, out)));
    rows.flat_map(|(matrix, out)| {
        (0..ins).map(move |k| matrix[out / LANES * size + panel_offset(k, out % LANES)])
    })
    .collect()
}

/// A weight as `[ins, outs]`. Each panel of 16 outputs has, for every four inputs, each output's four bytes.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    pub(super) bytes: &'a [u8],
    /// For each panel and block, those of its 16 outputs.
    pub(super) scales: &'a [bf16],
    pub(super) blocks: usize,
}

impl<'a> Panels<'a> {
    /// The matrix with this index in a stack.
    pub fn new(bytes: &'a [u8], scales: &'a [bf16], index: usize, outs: usize, ins: usize) -> Self {
        let blocks = ins.div_ceil(BLOCK);
        let count = outs.next_multiple_of(LANES) * blocks;
        Self {
            bytes: &bytes[index * count * BLOCK..][..count * BLOCK],
            scales: &scales[index * count..][..count],
            blocks,
        }
    }

    pub fn get(&self, k: usize, out: usize) -> f32 {
        let first = out / LANES * self.blocks;
        let byte = self.bytes[first * BLOCK * LANES + panel_offset(k, out % LANES)];
        f32::from((byte ^ OFFSET) as i8) * self.scales[(first + k / BLOCK) * LANES + out % LANES].to_f32()
    }

    /// The weights of up to 16 inputs from `k` on, for 16 outputs from `out` on. Both are multiples of 16.
    ///
    /// # Safety
    /// As for [`Vector`].
    #[inline(always)]
    pub unsafe fn read_lines<V: Vector>(&self, k: usize, out: usize, lines: &mut [[f32; LANES]]) {
        let first = out / LANES * self.blocks;
        let scales = unsafe { V::load_bf16(self.scales[(first + k / BLOCK) * LANES..][..LANES].as_ptr()) };
        let bytes = &self.bytes[first * BLOCK * LANES + panel_offset(k, 0)..][..LANES * LANES];
        for (index, line) in lines.iter_mut().enumerate() {
            let from = bytes[panel_offset(index / 4 * 4, 0)..].as_ptr();
            prefetch(from.wrapping_add(2048));
            // SAFETY: there are four bytes for each of the 16 outputs.
            let quads = unsafe { from.cast::<[u32; LANES]>().read_unaligned() };
            for (lane, value) in line.iter_mut().enumerate() {
                *value = ((u32::from_le(quads[lane]) >> (8 * (index % 4)) & 0xff) as i32 - i32::from(OFFSET))
                    as f32;
            }
            unsafe { V::load_f32(line.as_ptr()).mul(scales).store(line.as_mut_ptr()) };
        }
    }
}

/// The words of a block of activations that come before its numbers. The first cancels what the weights'
/// [`OFFSET`] adds to the block's sum, and the second is the scale.
pub(super) const HEADER: usize = 2;

/// Rows of activations, quantised in blocks.
pub struct Rows {
    pub(super) words: Vec<i32>,
    pub(super) blocks: usize,
    /// Whether four numbers take two words, as the 16-bit pairs (0, 2) and (1, 3), rather than one.
    pub(super) is_wide: bool,
}

impl Rows {
    pub(super) const fn block_words(is_wide: bool) -> usize {
        HEADER + if is_wide { 2 * QUADS } else { QUADS }
    }

    /// The rows lie `step` apart.
    pub(super) fn quantize(data: &[f32], (rows, width): (usize, usize), step: usize, is_wide: bool) -> Self {
        let blocks = width.div_ceil(BLOCK);
        let size = Self::block_words(is_wide);
        let mut words = vec![0; rows * blocks * size];
        let each = words.par_chunks_mut(blocks * size).enumerate().with_min_len(GRAIN.div_ceil(width));
        each.for_each(|(row, out)| {
            let values = &data[row * step..][..width];
            // SAFETY: `wide!` chose instructions that the processor has.
            wide!(
                V,
                for index in 0..blocks {
                    write_block(
                        &unsafe { widened::<V, f32>(&values[index * BLOCK..]) },
                        is_wide,
                        &mut out[index * size..],
                    );
                }
            )
        });
        Self { words, blocks, is_wide }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
fn write_block(values: &[f32; BLOCK], is_wide: bool, out: &mut [i32]) {
    let scale = max_abs(values) / 127.0;
    let whole = quantized(values, scale);
    let mut sum = 0;
    let mut bytes = [0i8; BLOCK];
    for at in 0..BLOCK {
        sum += whole[at];
        bytes[at] = whole[at] as i8;
    }
    out[0] = -i32::from(OFFSET) * sum;
    out[1] = scale.to_bits() as i32;
    if is_wide {
        let mut pairs = [0i16; BLOCK];
        for at in (0..QUADS).map(|quad| 4 * quad) {
            [pairs[at], pairs[at + 1], pairs[at + 2], pairs[at + 3]] =
                [whole[at] as i16, whole[at + 2] as i16, whole[at + 1] as i16, whole[at + 3] as i16];
        }
        // SAFETY: any bits are numbers of both types.
        *out[HEADER..].first_chunk_mut().expect("a block has room") =
            unsafe { std::mem::transmute::<[i16; BLOCK], [i32; 2 * QUADS]>(pairs) };
    } else {
        // SAFETY: the same.
        *out[HEADER..].first_chunk_mut().expect("a block has room") =
            unsafe { std::mem::transmute::<[i8; BLOCK], [i32; QUADS]>(bytes) };
    }
}
