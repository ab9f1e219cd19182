//! Routing by coupled oscillators. `kernels/oscillators.cu` explains the arguments.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};

use super::driver::{Argument, Grid, Source, arguments};
use super::gpu::Gpu;
use super::rows::Groups;
use crate::ops::{Oscillators, Tape, Value};

pub struct PhaseGates {
    gpu: Gpu,
    oscillators: Oscillators,
    signal: Tensor,
    /// `[rows, experts]`, in f32.
    pub gates: Tensor,
}

impl Gpu {
    pub fn phase_gates(&self, signal: &Value, oscillators: &Oscillators) -> Result<PhaseGates> {
        let signal = self.operand(&signal.tensor)?;
        let gates = self.empty((signal.dim(0)?, oscillators.directions.dim(1)?), DType::F32)?;
        let own = PhaseGates { gpu: self.clone(), oscillators: oscillators.clone(), signal, gates };
        own.launch("phase_gates", arguments![&own.gates])?;
        Ok(own)
    }
}

impl PhaseGates {
    fn source(&self) -> Source {
        Source::Oscillators { held: self.oscillators.params[0].spec().count().div_ceil(32) }
    }

    fn launch(&self, name: &'static str, own: &[Argument]) -> Result<()> {
        let Oscillators { params, directions, sharpness, .. } = &self.oscillators;
        let [omega, factor, strengths] = params.each_ref().map(|param| param.stored());
        let (rows, experts) = self.gates.dims2()?;
        let (count, rank) = factor.dims2()?;
        let shared = arguments![
            &self.signal,
            omega,
            factor,
            strengths,
            directions,
            rows,
            count,
            rank,
            experts,
            *sharpness
        ];
        self.gpu.launch(self.source(), name, Grid::warps(rows), &[shared, own].concat())
    }

    /// The signal's gradient. It adds to those of the parameters.
    fn backward(&self, d_gates: &Tensor) -> Result<Tensor> {
        let Self { gpu, oscillators: Oscillators { params, .. }, signal, gates } = self;
        let rows = signal.dim(0)?;
        let d_signal = gpu.like(signal)?;
        let shares = params.iter().map(|param| gpu.empty((rows, param.spec().count()), DType::F32));
        let shares: Vec<Tensor> = shares.collect::<Result<_>>()?;
        self.launch(
            "phase_gates_backward",
            arguments![gates, d_gates, &d_signal, &shares[0], &shares[1], &shares[2]],
        )?;
        for (param, shares) in params.iter().zip(&shares).filter(|(param, _)| param.trains()) {
            gpu.add_columns(&param.gradient()?, shares)?;
        }
        Ok(d_signal)
    }

    /// The weights of the tokens' `choices`, and the balance. Token t has row `gate_rows[t]` of the gates.
    pub fn weights(
        self,
        tape: &Tape,
        signal: &Value,
        gate_rows: &Arc<[u32]>,
        choices: &Tensor,
    ) -> Result<[Value; 2]> {
        let gpu = self.gpu.clone();
        let (tokens, k) = choices.dims2()?;
        let experts = self.gates.dim(1)?;
        let rows = gpu.list(gate_rows)?;
        let totals = gpu.zeros(experts, DType::F32)?;
        gpu.sum_down(&totals, tokens, |parts, unit| {
            gpu.sum_rows(
                parts,
                &self.gates,
                Groups { count: parts.dim(0)?, unit, order: Some(&rows), ..Groups::default() },
            )
        })?;
        let choices = choices.clone();
        let launch = move |own: &Self, name: &'static str, threads: usize, more: &[Argument]| {
            let shared = arguments![&own.gates, &rows, &choices, &totals, tokens, experts, k];
            own.gpu.launch(own.source(), name, Grid::threads(threads), &[shared, more].concat())
        };
        let [weights, balance] = [gpu.empty((tokens, k), gpu.real)?, gpu.empty((1, 1), gpu.real)?];
        launch(&self, "gate_weights", tokens, arguments![&weights, &balance])?;
        let params = self.oscillators.params.clone();
        let gate_rows = gate_rows.clone();
        let outputs =
            tape.record_many(&[signal], &params.each_ref(), vec![weights, balance], move |grads| {
                let [d_weights, d_balance] = [gpu.operand(&grads[0])?, gpu.operand(&grads[1])?];
                let of_tokens = gpu.empty((tokens, experts), DType::F32)?;
                launch(
                    &self,
                    "gate_weights_backward",
                    tokens * experts,
                    arguments![&d_weights, &d_balance, &of_tokens],
                )?;
                let d_gates = gpu.zeros(self.gates.shape(), DType::F32)?;
                gpu.scatter_add(&d_gates, &gate_rows, &of_tokens)?;
                Ok(vec![Some(self.backward(&d_gates)?)])
            })?;
        Ok([outputs[0].clone(), outputs[1].clone()])
    }
}
