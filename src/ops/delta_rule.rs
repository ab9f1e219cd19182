//! The recurrence of Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024).
//!
//! Each value head has a state S of `[key_dim, value_dim]`. With γ = exp(−exp(A_log)·softplus(a + dt_bias)) and
//! β = sigmoid(b), a token makes S ← γS, then S ← S + k·δᵀ with δ = β(v − Sᵀk), and gives Sᵀq.
//!
//! Every implementation scans in token order. A scan in chunks would differ from decoding in its last bits, and drafts would
//! then change the target's output.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};
use rayon::prelude::*;

use super::cpu::delta_rule::{Features, Gradients, Head};
use super::cpu::math::{add_scaled, exp, sigmoid};
use super::cpu::{map_rows, read, row, write};
use super::{DeltaHeads, DeltaRule, Param, Span, Tape, Value, reference};

/// The op on a CPU. A task is one value head of one span.
struct Scan {
    rule: DeltaRule,
    spans: Arc<[Span]>,
    inputs: [Tensor; 5],
    /// For each value head, exp(A_log) and `dt_bias`.
    rates: Vec<f32>,
    biases: Vec<f32>,
}

fn numbers(param: &Param) -> Result<Vec<f32>> {
    param.stored().to_dtype(DType::F32)?.to_vec1()
}

impl Scan {
    fn log_decay(&self, head: usize, a: f32) -> f32 {
        let step = a + self.biases[head];
        -self.rates[head] * (step.max(0.0) + exp(-step.abs()).ln_1p())
    }

    /// Runs `work` on each task, with its item of `items`.
    fn each<I: Send, R: Send>(
        &self,
        items: Vec<I>,
        work: impl Fn(usize, Head, I) -> R + Sync,
    ) -> Result<Vec<R>> {
        let heads = self.rule.heads;
        let locks = self.inputs.iter().map(read::<f32>).collect::<Result<Vec<_>>>()?;
        let [queries, keys, values, a, b]: [&[f32]; 5] = std::array::from_fn(|index| &*locks[index]);
        let each = items.into_par_iter().enumerate().map(|(task, item)| {
            let (rows, head) = (&self.spans[task / heads.value].rows, task % heads.value);
            let of_key = |data| features(data, rows.start, head / heads.group(), heads.key, heads.key_dim);
            let gates = rows.clone().map(|row| row * heads.value + head);
            let own = Head {
                queries: of_key(queries),
                keys: of_key(keys),
                values: features(values, rows.start, head, heads.value, heads.value_dim),
                decays: gates.clone().map(|at| exp(self.log_decay(head, a[at]))).collect(),
                betas: gates.map(|at| sigmoid(b[at])).collect(),
            };
            work(task, own, item)
        });
        Ok(each.collect())
    }

    /// The tasks' rows of `dim` numbers as one matrix, where each `group` consecutive heads are added up.
    fn gather<R: Sync>(
        &self,
        results: &[R],
        pick: fn(&R) -> &[f32],
        dim: usize,
        group: usize,
    ) -> Result<Tensor> {
        let heads = self.rule.heads.value;
        map_rows(self.inputs[0].dim(0)?, heads / group * dim, |index, out| {
            let span = self.spans.partition_point(|span| span.rows.end <= index);
            for (head, result) in row(results, span, heads).iter().enumerate() {
                let own = row(pick(result), index - self.spans[span].rows.start, dim);
                add_scaled(&mut out[head / group * dim..], 1.0, own);
            }
        })
    }

    /// Each task's outputs, and its prediction errors v − Sᵀk, which the backward pass needs.
    fn forward(&self, states: Option<&Tensor>) -> Result<Vec<[Vec<f32>; 2]>> {
        let DeltaHeads { value: heads, key_dim, value_dim, .. } = self.rule.heads;
        let Some(states) = states else {
            return self.each(vec![(); self.spans.len() * heads], |_, head, ()| head.forward(None, 0));
        };
        let mut results = Vec::new();
        write(states, |states| {
            let mut all = Vec::from_iter(states.chunks_exact_mut(key_dim * value_dim).map(Some));
            let wanted = self.spans.iter().flat_map(|span| span.state * heads..(span.state + 1) * heads);
            let own = wanted.map(|index| all[index].take()).collect();
            results =
                self.each(own, |task, head, state| head.forward(state, self.spans[task / heads].kept))?;
            Ok(())
        })?;
        Ok(results)
    }

    fn backward(&self, errors: Vec<Vec<f32>>, grad: &Tensor) -> Result<Vec<Option<Tensor>>> {
        let heads = self.rule.heads;
        let grad = &*read::<f32>(grad)?;
        let a = &*read::<f32>(&self.inputs[3])?;
        let results = self.each(errors, |task, own, errors| {
            let (rows, head) = (&self.spans[task / heads.value].rows, task % heads.value);
            let mut all =
                own.backward(&errors, features(grad, rows.start, head, heads.value, heads.value_dim));
            // From here on, `log_decays` and `betas` hold the gradients of a and b.
            let mut d_params = [0.0; 2];
            for (token, row) in rows.clone().enumerate() {
                let (a, beta) = (a[row * heads.value + head], own.betas[token]);
                d_params[0] += all.log_decays[token] * self.log_decay(head, a);
                all.log_decays[token] *= -self.rates[head] * sigmoid(a + self.biases[head]);
                d_params[1] += all.log_decays[token];
                all.betas[token] *= beta * (1.0 - beta);
            }
            (all, d_params)
        })?;
        let (results, d_params): (Vec<Gradients>, Vec<[f32; 2]>) = results.into_iter().unzip();
        for (index, param) in [&self.rule.a_log, &self.rule.dt_bias].into_iter().enumerate() {
            if param.trains() {
                write(&param.gradient()?, |total| {
                    d_params
                        .iter()
                        .enumerate()
                        .for_each(|(task, own)| total[task % heads.value] += own[index]);
                    Ok(())
                })?;
            }
        }
        Ok(vec![
            Some(self.gather(&results, |own| &own.queries, heads.key_dim, heads.group())?),
            Some(self.gather(&results, |own| &own.keys, heads.key_dim, heads.group())?),
            Some(self.gather(&results, |own| &own.values, heads.value_dim, 1)?),
            Some(self.gather(&results, |own| &own.log_decays, 1, 1)?),
            Some(self.gather(&results, |own| &own.betas, 1, 1)?),
        ])
    }
}

fn features(data: &[f32], first_row: usize, head: usize, heads: usize, dim: usize) -> Features<'_> {
    Features { data: &data[(first_row * heads + head) * dim..], step: heads * dim, dim }
}

impl Tape {
    /// `inputs` are the queries, keys, values, a and b. The spans follow each other from row 0. In training they start
    /// from a zero state. In decoding they start from `states`, an f32 `[sequences, value heads, key_dim, value_dim]`
    /// that is updated in place.
    pub fn delta_rule(
        &self,
        inputs: [&Value; 5],
        rule: &DeltaRule,
        spans: &Arc<[Span]>,
        states: Option<&Tensor>,
    ) -> Result<Value> {
        let DeltaHeads { key, value, key_dim, value_dim } = rule.heads;
        let params = [&rule.a_log, &rule.dt_bias];
        let rows = spans
            .iter()
            .try_fold(0, |end, Span { rows, .. }| (rows.start == end && rows.end > end).then_some(rows.end));
        let widths = [key * key_dim, key * key_dim, value * value_dim, value, value];
        if inputs
            .iter()
            .zip(widths)
            .any(|(x, width)| rows.is_none_or(|rows| x.tensor.dims() != [rows, width]))
        {
            bail!("delta_rule: {:?} and {spans:?} do not fit {inputs:?}", rule.heads);
        }
        if let Some(states) = states
            && (self.tracks(&inputs, &params)
                || states.dims()[1..] != [value, key_dim, value_dim]
                || !spans.is_sorted_by(|a, b| a.state < b.state)
                || spans.iter().any(|span| span.state >= states.dims()[0]))
        {
            bail!(
                "delta_rule: {states:?} must fit {spans:?}, and cannot be used when gradients are recorded"
            );
        }
        if let Some(gpu) = &self.backend.gpu {
            return gpu.delta_rule(self, inputs, rule, spans, states);
        } else if !self.backend.fast() {
            return self
                .plain(&inputs, &params, |t| reference::delta_rule::forward(rule.heads, t, spans, states));
        }
        let scan = Scan {
            rule: rule.clone(),
            spans: spans.clone(),
            inputs: inputs.map(Value::detach),
            rates: numbers(&rule.a_log)?.into_iter().map(exp).collect(),
            biases: numbers(&rule.dt_bias)?,
        };
        let results = scan.forward(states)?;
        let output = scan.gather(&results, |[outputs, _]| outputs, value_dim, 1)?;
        let errors = results.into_iter().map(|[_, errors]| errors).collect();
        self.record(&inputs, &params, output, move |grad| scan.backward(errors, &grad))
    }
}
