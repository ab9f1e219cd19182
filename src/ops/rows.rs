//! Ops that only move data: embedding, selection, replacement, joining, splitting, and writing into a cache.

use candle_core::{DType, Result, Tensor, bail};

use super::cpu::math::add_scaled;
use super::cpu::{self, map_rows, read, row, write};
use super::storage::with_matrix;
use super::{Backend, Param, Tape, Value, blend, reference};

fn check(op: &str, indices: &[u32], rows: usize) -> Result<()> {
    match indices.iter().find(|&&index| index as usize >= rows) {
        Some(index) => bail!("{op}: index {index} is out of range for size {rows}"),
        None => Ok(()),
    }
}

/// Adds row i of `grad` to row `indices[i]` of `total`, in order.
fn scatter_add(total: &mut [f32], indices: &[u32], grad: &Tensor) -> Result<()> {
    let width = grad.dim(1)?;
    for (&index, grad) in indices.iter().zip(read::<f32>(grad)?.chunks_exact(width)) {
        add_scaled(&mut total[index as usize * width..][..width], 1.0, grad);
    }
    Ok(())
}

impl Tape {
    pub fn embedding(&self, table: &Param, ids: &[u32]) -> Result<Value> {
        check(table.name(), ids, table.spec().shape[0])?;
        if let Some(gpu) = &self.backend.gpu {
            return gpu.embedding(self, table, ids);
        } else if !self.backend.fast() {
            return self.plain(&[], &[table], |t| reference::layers::select(&t[0], ids, 0));
        }
        let output = with_matrix!(table, |table| map_rows(ids.len(), table.dims().1, |index, out| {
            table.read_row(ids[index] as usize, out)
        }))?;
        let owner = table.clone();
        let ids = ids.to_vec();
        self.record(&[], &[table], output, move |grad| {
            write(&owner.gradient()?, |total| scatter_add(total, &ids, &grad))?;
            Ok(Vec::new())
        })
    }

    /// A small weight as an activation, in rows of this width.
    pub fn weight(&self, param: &Param, width: usize) -> Result<Value> {
        let value = param.value()?.to_dtype(self.backend.dtype())?.reshape(((), width))?;
        let backend = self.backend.clone();
        let owner = param.clone();
        self.record(&[], &[param], value, move |grad| {
            let grad = backend.widen(&grad)?.reshape(owner.spec().shape.as_slice())?;
            blend(&backend, &owner.gradient()?, 1.0, &grad, 1.0).map(|()| Vec::new())
        })
    }

    /// `x`, with the constant `rows` in place of its rows at `indices`.
    pub fn replace_rows(&self, x: &Value, indices: &[u32], rows: &Tensor) -> Result<Value> {
        let indices = indices.to_vec();
        let backend = self.backend.clone();
        let rows = backend.send(rows.to_dtype(DType::F32)?)?;
        let replaced = move |x: &Tensor, rows: &Tensor| {
            let copy = x.force_contiguous()?;
            write_rows(&backend, &copy, &indices, rows).map(|()| copy)
        };
        self.record(&[x], &[], replaced(&x.tensor, &rows)?, move |grad| {
            Ok(vec![Some(replaced(&grad, &rows.zeros_like()?)?)])
        })
    }

    /// Concatenates along `axis`, as `torch.cat` does.
    pub fn join(&self, parts: &[&Value], axis: usize) -> Result<Value> {
        let tensors: Vec<&Tensor> = parts.iter().map(|part| &part.tensor).collect();
        let sizes: Vec<usize> = tensors.iter().map(|tensor| tensor.dim(axis)).collect::<Result<_>>()?;
        self.record(parts, &[], Tensor::cat(&tensors, axis)?.contiguous()?, move |grad| {
            let starts = sizes.iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size)));
            starts
                .zip(&sizes)
                .map(|(start, &size)| grad.narrow(axis, start, size)?.contiguous().map(Some))
                .collect()
        })
    }

    /// Splits the columns into parts of these widths.
    pub fn split<const N: usize>(&self, x: &Value, widths: [usize; N]) -> Result<[Value; N]> {
        if widths.iter().sum::<usize>() != x.tensor.dim(1)? {
            bail!("split: {widths:?} do not fit {x:?}");
        }
        let starts = widths.iter().scan(0, |end, width| Some(std::mem::replace(end, *end + width)));
        let parts = starts.zip(widths).map(|(start, width)| x.tensor.narrow(1, start, width)?.contiguous());
        let parts = self.record_many(&[x], &[], parts.collect::<Result<_>>()?, |mut grads| {
            if grads.iter().any(|grad| grad.dtype() != grads[0].dtype()) {
                grads = grads.iter().map(|grad| grad.to_dtype(DType::F32)).collect::<Result<_>>()?;
            }
            Ok(vec![Some(Tensor::cat(&grads, 1)?.contiguous()?)])
        })?;
        Ok(std::array::from_fn(|index| parts[index].clone()))
    }

    /// Reshapes to `[-1, width]`.
    pub fn reshape(&self, x: &Value, width: usize) -> Result<Value> {
        let shape = x.tensor.shape().clone();
        self.record(&[x], &[], x.tensor.reshape((shape.elem_count() / width, width))?, move |grad| {
            Ok(vec![Some(grad.reshape(shape)?)])
        })
    }

    /// The indices must be distinct.
    pub fn select_columns(&self, x: &Value, indices: &[u32]) -> Result<Value> {
        let (rows, width) = x.tensor.dims2()?;
        check("select_columns", indices, width)?;
        if let Some(gpu) = &self.backend.gpu {
            return gpu.select_columns(self, x, indices);
        } else if !self.backend.fast() {
            return self.plain(&[x], &[], |t| reference::layers::select(&t[0], indices, 1));
        }
        let data = &*read::<f32>(&x.tensor)?;
        let output = map_rows(rows, indices.len(), |i, out| {
            out.iter_mut().zip(indices).for_each(|(out, &column)| *out = data[i * width + column as usize]);
        })?;
        let indices = indices.to_vec();
        self.record(&[x], &[], output, move |grad| {
            let grad = &*read::<f32>(&grad)?;
            let total = map_rows(rows, width, |i, out| {
                let columns = indices.iter().zip(row(grad, i, indices.len()));
                columns.for_each(|(&column, grad)| out[column as usize] += grad);
            });
            Ok(vec![Some(total?)])
        })
    }

    pub fn select_rows(&self, x: &Value, indices: &[u32]) -> Result<Value> {
        let (rows, width) = x.tensor.dims2()?;
        check("select_rows", indices, rows)?;
        if let Some(gpu) = &self.backend.gpu {
            return gpu.select_rows(self, x, indices);
        } else if !self.backend.fast() {
            return self.plain(&[x], &[], |t| reference::layers::select(&t[0], indices, 0));
        }
        let data = &*read::<f32>(&x.tensor)?;
        let output = map_rows(indices.len(), width, |i, out| {
            out.copy_from_slice(row(data, indices[i] as usize, width))
        })?;
        let indices = indices.to_vec();
        self.record(&[x], &[], output, move |grad| {
            let mut total = cpu::filled(rows, width, |_, _| {});
            scatter_add(&mut total, &indices, &grad)?;
            Ok(vec![Some(cpu::tensor(total, rows, width)?)])
        })
    }
}

/// Writes row i of `rows` to row `cache_rows[i]` of `cache`, in place.
pub fn write_rows(backend: &Backend, cache: &Tensor, cache_rows: &[u32], rows: &Tensor) -> Result<()> {
    check("write_rows", cache_rows, cache.dim(0)?)?;
    if rows.dims() != [cache_rows.len(), cache.dim(1)?] {
        bail!("write_rows: {} rows of {cache:?} do not fit {rows:?}", cache_rows.len());
    } else if let Some(gpu) = &backend.gpu {
        return gpu.write_rows(cache, cache_rows, rows);
    }
    let mut done = 0;
    for run in cache_rows.chunk_by(|a, b| a + 1 == *b) {
        cache.slice_set(&rows.narrow(0, done, run.len())?, 0, run[0] as usize)?;
        done += run.len();
    }
    Ok(())
}
