//! The grouped matmul for rows that are sorted by expert, and the weighted sum that combines them into tokens again.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};
use rayon::prelude::*;

use super::cpu::gemm::Gemm;
use super::cpu::math::{add_scaled, dot};
use super::cpu::matrix::{Matrix, Out};
use super::cpu::simd::{Element, wide};
use super::cpu::{self, map_rows, read, row, write};
use super::storage::with_matrices;
use super::{Linear, Param, Tape, Value, reference};

/// A stack of matrices, each with its bias, and how many consecutive rows each of them takes.
#[derive(Clone)]
struct Groups {
    stack: Linear,
    counts: Arc<[usize]>,
    outs: usize,
    ins: usize,
    gemm: Gemm,
}

fn part<'a>(data: &'a [f32], rows: &Range<usize>, width: usize) -> Matrix<'a, f32> {
    Matrix::new(&data[rows.start * width..], rows.len(), width)
}

impl Groups {
    fn spans(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let spans = self.counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count)..*end));
        spans.enumerate().filter(|(_, rows)| !rows.is_empty())
    }

    /// Each group's rows of `x` times `matrix(group)`, plus the group's row of `biases`, as `[rows, width]`.
    fn matmul<'a, E: Element>(
        &self,
        x: &[f32],
        matrix: impl Fn(usize) -> Matrix<'a, E> + Sync,
        biases: Option<&[f32]>,
        width: usize,
    ) -> Result<Tensor> {
        let rows = self.counts.iter().sum();
        let mut data = cpu::uninit(rows * width);
        let mut rest = &mut data[..];
        let parts = self.spans().map(|(group, rows)| {
            let out = rest.split_off_mut(..rows.len() * width).expect("the groups partition the rows");
            (group, rows, out)
        });
        Vec::from_iter(parts).into_par_iter().for_each(|(group, rows, out)| {
            let out = match biases {
                Some(biases) => {
                    for out in out.chunks_exact_mut(width) {
                        out.write_copy_of_slice(row(biases, group, width));
                    }
                    // SAFETY: every row holds the bias now.
                    Out::new(unsafe { out.assume_init_mut() }, rows.len(), width)
                }
                None => Out::uninit(out, rows.len(), width),
            };
            let matrix = matrix(group);
            self.gemm.parallel(out, part(x, &rows, matrix.dims().0), matrix, biases.is_some());
        });
        // SAFETY: the groups cover the rows, and each one's matmul wrote all of its own.
        cpu::tensor(unsafe { cpu::assume_init(data) }, rows, width)
    }

    fn forward(&self, x: &[f32]) -> Result<Tensor> {
        let Self { stack: Linear { weight, bias, .. }, outs, .. } = self;
        let bias = bias.as_ref().map(|bias| bias.stored().to_dtype(DType::F32)).transpose()?;
        let bias = bias.as_ref().map(read::<f32>).transpose()?;
        let bias = bias.as_deref();
        with_matrices!(weight, |stack| self.matmul(x, |group| stack.get(group).t(), bias, *outs))
    }

    /// Accumulates the parameters' gradients, and returns the input's.
    fn backward(&self, x: &[f32], grad: &[f32]) -> Result<Tensor> {
        let Self { stack: Linear { weight, bias, .. }, outs, ins, .. } = self;
        let each_group = |param: &Param, add: &(dyn Fn(&Range<usize>, &mut [f32]) + Sync)| {
            write(&param.gradient()?, |total| {
                let mut own = Vec::from_iter(
                    total.chunks_exact_mut(param.spec().count() / self.counts.len()).map(Some),
                );
                let parts =
                    Vec::from_iter(self.spans().filter_map(|(group, rows)| Some((rows, own[group].take()?))));
                parts.into_par_iter().for_each(|(rows, total)| add(&rows, total));
                Ok(())
            })
        };
        if weight.trains() {
            each_group(weight, &|rows, total| {
                let x = part(x, rows, *ins);
                let d_y = part(grad, rows, *outs);
                let (left, right) = if weight.spec().inputs_first { (x, d_y) } else { (d_y, x) };
                self.gemm.parallel(Out::new(total, left.dims().1, right.dims().1), left.t(), right, true);
            })?;
        }
        if let Some(bias) = bias.as_ref().filter(|bias| bias.trains()) {
            each_group(bias, &|rows, total| {
                wide!(rows.clone().for_each(|index| add_scaled(total, 1.0, row(grad, index, *outs))))
            })?;
        }
        with_matrices!(weight, |stack| self.matmul(grad, |group| stack.get(group), None, *ins))
    }
}

impl Tape {
    /// Sends the first `counts[0]` rows through the stack's first matrix, the next `counts[1]` through
    /// its second, and so on. A matrix that gets no row costs nothing.
    pub fn grouped(&self, x: &Value, stack: &Linear, counts: &Arc<[usize]>) -> Result<Value> {
        let spec = stack.weight.spec();
        let params = Vec::from_iter(stack.params());
        let (outs, ins) = spec.outs_and_ins();
        if x.tensor.dims() != [counts.iter().sum(), ins] || counts.len() * outs * ins != spec.count() {
            bail!("grouped {}: {:?} does not fit {} groups of {x:?}", spec.name, spec.shape, counts.len());
        }
        let groups =
            Groups { stack: stack.clone(), counts: counts.clone(), outs, ins, gemm: self.backend.gemm() };
        if let Some(gpu) = &self.backend.gpu {
            return gpu.grouped(self, x, stack, groups.spans());
        } else if !self.backend.fast() {
            return self.plain(&[x], &params, |t| {
                reference::layers::grouped(&t[0], spec, &t[1], t.get(2), groups.spans())
            });
        }
        let input = x.detach();
        let output = groups.forward(&read(&x.tensor)?)?;
        self.record(&[x], &params, output, move |grad| {
            Ok(vec![Some(groups.backward(&read(&input)?, &read(&grad)?)?)])
        })
    }

    /// Multiplies each row by its element of the column `factors`.
    pub fn scale_rows(&self, x: &Value, factors: &Value) -> Result<Value> {
        self.mix_rows(x, &(0..x.tensor.dim(0)? as u32).collect(), factors)
    }

    /// For `weights` of `[rows, k]`, row t is Σ weights[t, j] · x[sources[t·k + j]]. The sources must be distinct.
    pub(super) fn mix_rows(&self, x: &Value, sources: &Arc<[u32]>, weights: &Value) -> Result<Value> {
        let (count, width) = x.tensor.dims2()?;
        let (rows, k) = weights.tensor.dims2()?;
        if sources.len() != rows * k || sources.iter().any(|&source| source as usize >= count) {
            bail!("mix_rows: {} sources do not fit {x:?} and {weights:?}", sources.len());
        }
        if let Some(gpu) = &self.backend.gpu {
            return gpu.mix_rows(self, x, &gpu.list(sources)?.reshape((rows, k))?, weights);
        } else if !self.backend.fast() {
            return self.plain(&[x, weights], &[], |t| reference::layers::mix_rows(&t[0], sources, &t[1]));
        }
        let saved = [x.detach(), weights.detach()];
        let sources = sources.clone();
        let output = {
            let x = &*read::<f32>(&saved[0])?;
            let weights = &*read::<f32>(&saved[1])?;
            map_rows(rows, width, |index, out| {
                wide!((index * k..(index + 1) * k).for_each(|at| add_scaled(
                    out,
                    weights[at],
                    row(x, sources[at] as usize, width)
                )))
            })?
        };
        self.record(&[x, weights], &[], output, move |grad| {
            let x = &*read::<f32>(&saved[0])?;
            let weights = &*read::<f32>(&saved[1])?;
            let grad = &*read::<f32>(&grad)?;
            let mut readers = vec![None; count];
            sources.iter().enumerate().for_each(|(at, &source)| readers[source as usize] = Some(at));
            let d_x = map_rows(count, width, |index, out| {
                if let Some(at) = readers[index] {
                    wide!(add_scaled(out, weights[at], row(grad, at / k, width)));
                }
            })?;
            let each = sources.par_iter().enumerate().with_min_len(256);
            let d_weights = each
                .map(|(at, &source)| wide!(dot(row(grad, at / k, width), row(x, source as usize, width))));
            Ok(vec![Some(d_x), Some(cpu::tensor(d_weights.collect(), rows, k)?)])
        })
    }
}
