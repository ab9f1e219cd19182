//! One attention for every mask: causal, packed, windowed, bidirectional and cached.

use candle_core::{Result, Tensor, bail};

use super::cpu::attention::{Attention, Keys};
use super::cpu::gemm::Gemm;
use super::cpu::{self, read};
use super::{Heads, Segment, Tape, Value, reference};

fn check(queries: &Tensor, segments: &[Segment], heads: Heads) -> Result<()> {
    let (rows, width) = queries.dims2()?;
    if !heads.query.is_multiple_of(heads.kv) {
        bail!("attention: the query heads of {heads:?} are not a multiple of its KV heads");
    }
    for Segment { keys, values, bounds } in segments {
        let (count, key_width) = keys.tensor.dims2()?;
        let fits = (width, key_width, bounds.len()) == (heads.query * heads.dim, heads.kv * heads.dim, rows);
        if !fits || keys.tensor.dims() != values.tensor.dims() {
            bail!(
                "attention: {heads:?} and {} bounds do not fit {queries:?}, {keys:?} and {values:?}",
                bounds.len()
            );
        }
        if bounds.iter().any(|range| range.start > range.end || range.end as usize > count)
            || !bounds.is_sorted_by(|a, b| a.start <= b.start && a.end <= b.end)
        {
            bail!("attention: bounds must lie within the {count} keys, and never decrease");
        }
    }
    Ok(())
}

fn on_cpu<R>(
    queries: &Tensor,
    segments: &[Segment],
    heads: Heads,
    gemm: Gemm,
    run: impl FnOnce(Attention) -> R,
) -> Result<R> {
    let locks = segments.iter().map(|s| Ok((read::<f32>(&s.keys.tensor)?, read::<f32>(&s.values.tensor)?)));
    let locks: Vec<_> = locks.collect::<Result<_>>()?;
    let views =
        locks.iter().zip(segments).map(|((keys, values), s)| Keys { keys, values, bounds: &s.bounds });
    Ok(run(Attention { queries: &read(queries)?, segments: views.collect(), heads, gemm }))
}

impl Tape {
    /// The segments share one softmax. A query that attends to no key gives zeros.
    pub fn attention(&self, queries: &Value, segments: &[Segment], heads: Heads) -> Result<Value> {
        check(&queries.tensor, segments, heads)?;
        let pairs = segments.iter().flat_map(|segment| [&segment.keys, &segment.values]);
        let inputs: Vec<&Value> = [queries].into_iter().chain(pairs).collect();
        if let Some(gpu) = &self.backend.gpu {
            return gpu.attention(self, &inputs, segments, heads);
        } else if !self.backend.fast() {
            return self
                .plain(&inputs, &[], |t| reference::attention::forward(&t[0], &t[1..], segments, heads));
        }
        let queries = queries.detach();
        let segments = segments.to_vec();
        let (rows, width) = queries.dims2()?;
        let key_width = heads.kv * heads.dim;
        let gemm = self.backend.gemm();
        let (output, logsumexp) = on_cpu(&queries, &segments, heads, gemm, |attention| attention.forward())?;
        let output = cpu::tensor(output, rows, width)?;
        self.record(&inputs, &[], output.clone(), move |grad| {
            let output = read::<f32>(&output)?;
            let grad = read::<f32>(&grad)?;
            let grads = on_cpu(&queries, &segments, heads, gemm, |a| a.backward(&output, &logsumexp, &grad))?;
            let mut all = vec![Some(cpu::tensor(grads.queries, rows, width)?)];
            for data in grads.segments.into_iter().flat_map(|(keys, values)| [keys, values]) {
                let count = data.len() / key_width;
                all.push(Some(cpu::tensor(data, count, key_width)?));
            }
            Ok(all)
        })
    }
}
