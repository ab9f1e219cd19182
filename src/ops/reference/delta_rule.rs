//! The gated delta rule, a token at a time.

use candle_core::{Result, Tensor};

use super::layers::{select, sigmoid};
use crate::ops::{DeltaHeads, Span};

/// `inputs` are the queries, keys, values, a and b, and then `A_log` and `dt_bias`.
pub fn forward(
    heads: DeltaHeads,
    inputs: &[Tensor],
    spans: &[Span],
    states: Option<&Tensor>,
) -> Result<Tensor> {
    let [queries, keys, values, a, b, a_log, dt_bias] = inputs else { unreachable!("the op passes seven") };
    let DeltaHeads { key_dim, value_dim, .. } = heads;
    let owners = Vec::from_iter((0..heads.value).map(|head| (head / heads.group()) as u32));
    let softplus = (a.broadcast_add(dt_bias)?.exp()? + 1.0)?.log()?;
    let decays = softplus.broadcast_mul(&a_log.exp()?)?.neg()?.exp()?;
    let betas = sigmoid(b)?;
    let mut outputs = Vec::new();
    for span in spans {
        let zeros = || Tensor::zeros((heads.value, key_dim, value_dim), values.dtype(), values.device());
        let mut state = states.map_or_else(zeros, |states| states.get(span.state)?.force_contiguous())?;
        for (done, row) in (1..).zip(span.rows.clone()) {
            let column = |x: &Tensor| select(&x.get(row)?.reshape((heads.key, key_dim, 1))?, &owners, 0);
            let by_head = |x: &Tensor| x.get(row)?.reshape((heads.value, 1, ()));
            let key = column(keys)?;
            state = state.broadcast_mul(&by_head(&decays)?)?;
            let error = (by_head(values)? - state.broadcast_mul(&key)?.sum_keepdim(1)?)?;
            state = (state + key.broadcast_mul(&error.broadcast_mul(&by_head(&betas)?)?)?)?;
            outputs.push(state.broadcast_mul(&column(queries)?)?.sum(1)?.flatten_all()?);
            if let Some(states) = states.filter(|_| done == span.kept) {
                states.slice_set(&state.unsqueeze(0)?, 0, span.state)?;
            }
        }
    }
    Tensor::stack(&outputs, 0)
}
