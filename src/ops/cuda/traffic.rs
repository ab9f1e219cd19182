//! Counting what passes between the host and a GPU. Those counts bound a step's speed, and need no card to be known.

use std::sync::{Arc, Mutex};

use candle_core::Tensor;
use serde::Serialize;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Traffic {
    /// Of kernels and matmuls. The copies and small sums that candle launches itself are not seen.
    pub launches: u64,
    /// Ops that candle computes and differentiates, each with many launches.
    pub plain_ops: u64,
    /// Reads that found work in the queue. The reads that follow one of those find it empty.
    pub waits: u64,
    pub bytes_sent: u64,
    pub bytes_read: u64,
}

impl Traffic {
    /// The mean of so many `repeats`, which are all that this has beyond `less`.
    pub fn beyond(self, less: Self, repeats: u64) -> Self {
        let each = |count: fn(Self) -> u64| count(self).saturating_sub(count(less)).div_ceil(repeats);
        Self {
            launches: each(|own| own.launches),
            plain_ops: each(|own| own.plain_ops),
            waits: each(|own| own.waits),
            bytes_sent: each(|own| own.bytes_sent),
            bytes_read: each(|own| own.bytes_read),
        }
    }
}

#[derive(Default)]
struct State {
    traffic: Traffic,
    is_busy: bool,
}

/// Clones count together.
#[derive(Clone, Default)]
pub struct Meter(Arc<Mutex<State>>);

fn bytes(tensor: &Tensor) -> u64 {
    (tensor.elem_count() * tensor.dtype().size_in_bytes()) as u64
}

impl Meter {
    fn with<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        change(&mut self.0.lock().expect("no holder of this lock panics"))
    }

    pub fn launch(&self) {
        self.with(|state| {
            state.traffic.launches += 1;
            state.is_busy = true;
        });
    }

    pub fn plain_op(&self) {
        self.with(|state| {
            state.traffic.plain_ops += 1;
            state.is_busy = true;
        });
    }

    pub fn send(&self, tensor: &Tensor) {
        self.with(|state| state.traffic.bytes_sent += bytes(tensor));
    }

    pub fn read(&self, tensor: &Tensor) {
        self.with(|state| {
            state.traffic.waits += u64::from(std::mem::take(&mut state.is_busy));
            state.traffic.bytes_read += bytes(tensor);
        });
    }

    /// The counts since they were last taken.
    pub fn take(&self) -> Traffic {
        self.with(|state| std::mem::take(&mut state.traffic))
    }
}
