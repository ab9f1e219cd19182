//! Tensors' memory as slices, and the memory of new results.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ops::{Deref, Range};

use candle_core::{
    CpuStorage, Device, InplaceOp1, Layout, Result, Storage, StorageRef, Tensor, WithDType, bail,
};
use rayon::prelude::*;

use super::threads::GRAIN;

/// A contiguous CPU tensor, locked for reading, as a slice.
pub struct Read<'a, T> {
    storage: StorageRef<'a>,
    range: Range<usize>,
    slice: fn(&CpuStorage) -> Result<&[T]>,
}

pub fn read<T: WithDType>(tensor: &Tensor) -> Result<Read<'_, T>> {
    let (storage, layout) = tensor.storage_and_layout();
    match (&*storage, layout.contiguous_offsets()) {
        (Storage::Cpu(_), Some((start, end))) if tensor.dtype() == T::DTYPE => {
            Ok(Read { storage, range: start..end, slice: T::cpu_storage_as_slice })
        }
        _ => bail!("expected a contiguous {:?} tensor on the CPU, found {tensor:?}", T::DTYPE),
    }
}

impl<T> Deref for Read<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let Storage::Cpu(storage) = &*self.storage else { unreachable!("`read` checked the device") };
        &(self.slice)(storage).expect("`read` checked the type")[self.range.clone()]
    }
}

/// Runs `edit` on the memory of a contiguous f32 tensor. Every clone of the tensor sees the change.
pub fn write(tensor: &Tensor, edit: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<()> {
    struct Edit<F>(Cell<Option<F>>);

    impl<F: FnOnce(&mut [f32]) -> Result<()>> InplaceOp1 for Edit<F> {
        fn name(&self) -> &'static str {
            "write"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            match (storage, layout.contiguous_offsets(), self.0.take()) {
                (CpuStorage::F32(data), Some((start, end)), Some(edit)) => edit(&mut data[start..end]),
                _ => bail!("write: expected a contiguous f32 tensor, found {layout:?}"),
            }
        }
    }

    tensor.inplace_op1(&Edit(Cell::new(Some(edit))))
}

/// The same on any device, whose numbers go to the host and back.
#[cfg(feature = "mpi")]
pub fn edit_on_host(tensor: &Tensor, edit: impl FnOnce(&mut [f32])) -> Result<()> {
    let host = tensor.to_device(&Device::Cpu)?;
    write(&host, |numbers| {
        edit(numbers);
        Ok(())
    })?;
    if tensor.device().is_cpu() { Ok(()) } else { tensor.slice_set(&host.to_device(tensor.device())?, 0, 0) }
}

pub fn tensor(data: Vec<f32>, rows: usize, width: usize) -> Result<Tensor> {
    Tensor::from_vec(data, (rows, width), &Device::Cpu)
}

/// What [`uninit`] memory holds in tests: a NaN that no arithmetic gives.
#[cfg(test)]
const UNWRITTEN: u32 = 0x7fc0_dead;

/// Memory for a result that will be written whole. Zeroing it first would take one thread a twentieth of a
/// small model's step.
pub fn uninit(count: usize) -> Box<[MaybeUninit<f32>]> {
    #[cfg(test)]
    return vec![MaybeUninit::new(f32::from_bits(UNWRITTEN)); count].into();
    #[cfg(not(test))]
    Box::new_uninit_slice(count)
}

/// The result that was written into [`uninit`] memory.
///
/// # Safety
/// Every element must have been written. In tests, it panics if one was not.
pub unsafe fn assume_init(data: Box<[MaybeUninit<f32>]>) -> Vec<f32> {
    // SAFETY: the caller wrote every element.
    let data = unsafe { data.assume_init() }.into_vec();
    #[cfg(test)]
    assert!(data.iter().all(|value| value.to_bits() != UNWRITTEN), "an element was never written");
    data
}

/// `[rows, width]` numbers, each row starting as zeros and filled by `fill(index, row)` on some thread.
pub fn filled(rows: usize, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
    let mut data = uninit(rows * width);
    let each = data.par_chunks_mut(width).enumerate().with_min_len(GRAIN.div_ceil(width));
    each.for_each(|(index, row)| {
        row.iter_mut().for_each(|value| _ = value.write(0.0));
        // SAFETY: the row holds zeros now.
        fill(index, unsafe { row.assume_init_mut() });
    });
    // SAFETY: the rows cover the memory.
    unsafe { assume_init(data) }
}

/// The same as a tensor.
pub fn map_rows(rows: usize, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Result<Tensor> {
    tensor(filled(rows, width, fill), rows, width)
}

/// Row `index` of a row-major matrix.
#[inline(always)]
pub fn row<T>(data: &[T], index: usize, width: usize) -> &[T] {
    &data[index * width..][..width]
}

#[cfg(test)]
#[test]
#[should_panic(expected = "an element was never written")]
fn tests_catch_an_element_that_was_never_written() {
    let mut data = uninit(2);
    data[0].write(1.0);
    // SAFETY: in tests `uninit` gives initialised memory.
    unsafe { assume_init(data) };
}
