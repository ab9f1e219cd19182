//! Routing tokens to experts by coupled oscillators. The work is so small that a CPU uses the reference implementation.

use std::sync::Arc;

use candle_core::{Result, bail};

use super::{Dispatch, Oscillators, Tape, Value, reference};

pub struct Routes {
    pub dispatch: Dispatch,
    /// The routing weights of each token's experts, as `[tokens, top_k]`.
    pub weights: Value,
    /// The load-balancing loss E·Σ(P − 1/E)², where P is an expert's mean gate.
    pub balance: Value,
}

impl Tape {
    /// Routes token t by row `gate_rows[t]` of the column `signal`. Experts are chosen by f32 gates, since the gates
    /// of neighbouring experts would tie in bf16.
    pub fn route_by_phase(
        &self,
        signal: &Value,
        oscillators: &Oscillators,
        gate_rows: &Arc<[u32]>,
    ) -> Result<Routes> {
        let Oscillators { params, directions, top_k, .. } = oscillators;
        let [omega, factor, strengths] = params.each_ref().map(|param| param.spec());
        if signal.tensor.dim(1)? != 1 || factor.shape != [omega.count(), strengths.count()] {
            bail!(
                "route_by_phase: {signal:?} and a coupling of {:?} do not fit the oscillators",
                factor.shape
            );
        } else if let Some(gpu) = &self.backend.gpu {
            let gates = gpu.phase_gates(signal, oscillators)?;
            let dispatch = Dispatch::new(&self.backend, &gates.gates, gate_rows, *top_k)?;
            let [weights, balance] = gates.weights(self, signal, gate_rows, &dispatch.choices)?;
            return Ok(Routes { dispatch, weights, balance });
        }
        let mut exact = signal.detach();
        let gates = self.plain(&[signal], &params.each_ref(), |t| {
            let gates = reference::oscillators::gates(oscillators, &t[0], [&t[1], &t[2], &t[3]])?;
            exact = gates.detach();
            Ok(gates)
        })?;
        let dispatch = Dispatch::new(&self.backend, &exact, gate_rows, *top_k)?;
        let gates = self.select_rows(&gates, gate_rows)?;
        let weights = self.plain(&[&gates], &[], |t| {
            let kept = t[0].gather(&dispatch.choices, 1)?;
            kept.broadcast_div(&kept.sum_keepdim(1)?)
        })?;
        let even = 1.0 / directions.dim(1)? as f64;
        let balance =
            self.plain(&[&gates], &[], |t| (t[0].mean_keepdim(0)? - even)?.sqr()?.sum_keepdim(1)? / even)?;
        Ok(Routes { dispatch, weights, balance })
    }
}
