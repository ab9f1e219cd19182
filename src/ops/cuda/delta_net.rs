//! Gated DeltaNet's convolution and recurrence. `kernels/conv.cu` and `kernels/delta_net.cu` explain the arguments.

use candle_core::{DType, Result, Tensor};

use super::driver::{Argument, Grid, LINE_LANES, Source, arguments};
use super::gpu::Gpu;
use crate::ops::cpu::delta_rule::RESTART;
use crate::ops::{DeltaHeads, DeltaRule, Param, Span, Tape, Value};

struct Scan {
    gpu: Gpu,
    rule: DeltaRule,
    /// The queries, keys, values, a and b.
    inputs: Vec<Tensor>,
    /// `[spans, 4]`
    spans: Tensor,
}

impl Scan {
    fn launch(&self, name: &'static str, grid: Grid, own: &[Argument]) -> Result<()> {
        let Self { gpu, rule: DeltaRule { heads, a_log, dt_bias }, inputs, spans } = self;
        let tensors = arguments![
            &inputs[0],
            &inputs[1],
            &inputs[3],
            &inputs[4],
            a_log.stored(),
            dt_bias.stored(),
            spans
        ];
        let sizes = arguments![heads.value, heads.group(), heads.key_dim, heads.value_dim];
        let held = heads.key_dim.max(heads.value_dim).div_ceil(LINE_LANES);
        gpu.launch(Source::DeltaNet { held }, name, grid, &[&tensors[..], sizes, own].concat())
    }

    /// For states of so many `lines`.
    fn grid(&self, lines: usize) -> Result<Grid> {
        Ok(Grid::lines(self.spans.dim(0)? * self.rule.heads.value, lines))
    }

    fn backward(&self, errors: &Tensor, grad: &Tensor) -> Result<Vec<Option<Tensor>>> {
        let Self { gpu, rule, inputs, .. } = self;
        let DeltaHeads { value: heads, key_dim, value_dim, .. } = rule.heads;
        let rows = grad.dim(0)?;
        let grad = gpu.operand(grad)?;
        let d_deltas = gpu.like(errors)?;
        self.launch("delta_values_backward", self.grid(value_dim)?, arguments![&grad, &d_deltas])?;
        let restarts =
            gpu.empty((rows / RESTART + self.spans.dim(0)?, heads, key_dim, value_dim), DType::F32)?;
        let shares = gpu.empty((3, rows, heads, key_dim), DType::F32)?;
        let [of_queries, of_keys, of_decays] = [shares.get(0)?, shares.get(1)?, shares.get(2)?];
        let own = arguments![&grad, errors, &d_deltas, &restarts, &of_queries, &of_keys, &of_decays];
        self.launch("delta_keys_backward", self.grid(key_dim)?, own)?;
        let grads = inputs.iter().map(|input| gpu.like(input)).collect::<Result<Vec<_>>>()?;
        let of_params = [gpu.empty((rows, heads), DType::F32)?, gpu.empty((rows, heads), DType::F32)?];
        let read = [errors, &d_deltas, &of_queries, &of_keys, &of_decays];
        let all = read.into_iter().chain(&grads).chain(&of_params).map(Argument::from).chain([rows.into()]);
        self.launch("delta_finish", Grid::warps(rows * heads), &Vec::from_iter(all))?;
        for (param, parts) in [&rule.a_log, &rule.dt_bias].into_iter().zip(&of_params) {
            if param.trains() {
                gpu.add_columns(&param.gradient()?, parts)?;
            }
        }
        Ok(grads.into_iter().map(Some).collect())
    }
}

impl Gpu {
    pub fn causal_conv(&self, tape: &Tape, x: &Value, weight: &Param, before: &[u32]) -> Result<Value> {
        let (gpu, owner) = (self.clone(), weight.clone());
        let input = self.operand(&x.tensor)?;
        let (rows, width) = input.dims2()?;
        let taps = weight.spec().count() / width;
        let before = self.list(before)?;
        let convolve = move |gpu: &Gpu, x: &Tensor, weight: &Param, before: &Tensor, backward: bool| {
            let out = gpu.like(x)?;
            let arguments = arguments![x, weight.stored(), before, &out, rows, width, taps, backward];
            gpu.launch(Source::Conv, "causal_conv", Grid::packs(rows, width), arguments).map(|()| out)
        };
        tape.record(&[x], &[weight], convolve(self, &input, weight, &before, false)?, move |grad| {
            let grad = gpu.operand(&grad)?;
            if owner.trains() {
                let totals = owner.gradient()?;
                let arguments = arguments![&input, &grad, &before, &totals, rows, width, taps];
                gpu.launch(Source::Conv, "conv_weight_backward", Grid::threads(width * taps), arguments)?;
            }
            Ok(vec![Some(convolve(&gpu, &grad, &owner, &before, true)?)])
        })
    }

    pub fn delta_rule(
        &self,
        tape: &Tape,
        inputs: [&Value; 5],
        rule: &DeltaRule,
        spans: &[Span],
        states: Option<&Tensor>,
    ) -> Result<Value> {
        let value_dim = rule.heads.value_dim;
        let numbers = spans.iter().flat_map(|span| [span.rows.start, span.rows.end, span.state, span.kept]);
        let scan = Scan {
            gpu: self.clone(),
            rule: rule.clone(),
            inputs: inputs.iter().map(|input| self.operand(&input.tensor)).collect::<Result<_>>()?,
            spans: self
                .list(&Vec::from_iter(numbers.map(|number| number as u32)))?
                .reshape((spans.len(), 4))?,
        };
        let params = [&rule.a_log, &rule.dt_bias];
        let values = &scan.inputs[2];
        let out = self.like(values)?;
        let errors =
            tape.tracks(&inputs, &params).then(|| self.empty(values.shape(), DType::F32)).transpose()?;
        scan.launch("delta_forward", scan.grid(value_dim)?, arguments![values, states, &out, &errors])?;
        tape.record(&inputs, &params, out, move |grad| {
            scan.backward(&errors.expect("a tracked op keeps them"), &grad)
        })
    }
}
