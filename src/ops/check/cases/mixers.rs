//! The cases for ops that move information between tokens.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::inputs::{concat_results, differentiate, random};
use crate::ops::{Backend, DeltaHeads, DeltaRule, Heads, Levels, Norm, Param, Segment, Span, Tape, Value};

/// Three masks: packed causal samples; a context with gaps, plus blocks that attend only within themselves; and
/// decoding, with a few queries after a long context, alone and with such a block.
pub fn attention(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let shapes: &[[usize; 3]] =
        [&[[2, 3, 64], [1, 2, 128], [1, 1, 80]][..], &[[3, 1, 6], [1, 1, 256], [1, 1, 512]]][size];
    let count = [77, 140][size];
    let causal = (0..count).map(|query| if query < 9 { 0..query + 1 } else { 9..query + 1 });
    let context = (0..count).map(|query| query / 40 * 50..query / 40 * 50 + query % 40 / 4 * 5);
    let blocks = (0..count).map(|query| query / 4 * 4..query / 4 * 4 + 4 * u32::from(query >= 4));
    let long: Arc<[Range<u32>]> = [0..0, 0..70, 3..519, 3..520].into();
    let decoding = if size == 0 { vec![long] } else { vec![long, vec![0..4; 4].into()] };
    let masks: [Vec<Arc<[Range<u32>]>>; 3] =
        [vec![causal.collect()], vec![context.collect(), blocks.collect()], decoding];
    concat_results(shapes.iter().flat_map(|shape| masks.iter().map(move |mask| (shape, mask))).map(
        |(&[kv, group, dim], mask)| {
            let keys =
                mask.iter().flat_map(|bounds| [[bounds[bounds.len() - 1].end as usize + 3, kv * dim]; 2]);
            let shapes = Vec::from_iter([[mask[0].len(), kv * group * dim]].into_iter().chain(keys));
            differentiate(
                backend,
                &Vec::from_iter(shapes.iter().map(|shape| &shape[..])),
                &[],
                |tape, x, _| {
                    let segments = x[1..].chunks(2).zip(mask).map(|(pair, bounds)| Segment {
                        keys: pair[0].clone(),
                        values: pair[1].clone(),
                        bounds: bounds.clone(),
                    });
                    // Larger scores make each query's weights uneven.
                    let queries = (0..3).try_fold(x[0].clone(), |sum, _| tape.add(&sum, &sum))?;
                    tape.attention(&queries, &Vec::from_iter(segments), Heads { query: kv * group, kv, dim })
                },
            )
        },
    ))
}

/// Training, which starts from a zero state, and decoding, which updates stored states in place.
pub fn delta_net(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [long, key_dim, value_dim] = [[9, 5, 7], [141, 70, 67]][size];
    let heads = DeltaHeads { key: 2, value: 4, key_dim, value_dim };
    let spans = [(0..1, 0, 1), (1..long, 1, 4), (long..long + 3, 3, 0)];
    let spans: Arc<[Span]> = spans.map(|(rows, state, kept)| Span { rows, state, kept }).into();
    let before = spans.iter().flat_map(|span| 0..span.rows.len() as u32).collect();
    let widths = [2 * key_dim, 2 * key_dim, 4 * value_dim];
    let (rows, channels) = (long + 3, widths.iter().sum());
    let run = |tape: &Tape, x: &[Value], p: &[Param], states: Option<&Tensor>| {
        let [queries, keys, values] = tape.split(&tape.causal_conv(&x[0], &p[0], &before)?, widths)?;
        let keys = tape.norm(&keys, &Norm::fixed(key_dim, (key_dim as f32).powf(-0.5), 1e-6))?;
        let rule = DeltaRule { heads, a_log: p[1].clone(), dt_bias: p[2].clone() };
        tape.delta_rule([&queries, &keys, &values, &x[1], &x[2]], &rule, &spans, states)
    };
    let states = backend.send(random(9, &[4, 4, key_dim, value_dim])?)?;
    let decoded = std::cell::Cell::new(None);
    let inputs: [&[usize]; 3] = [&[rows, channels], &[rows, 4], &[rows, 4]];
    let results = differentiate(backend, &inputs, &[&[channels, 1, 4], &[4], &[4]], |tape, x, p| {
        decoded.set(Some(run(&Tape::new(backend, false), x, p, Some(&states))?.detach()));
        run(tape, x, p, None)
    })?;
    Ok(results.into_iter().chain(decoded.take()).chain([states]).collect())
}

pub fn linear_attention(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [long, dim] = [[9, 5], [141, 33]][size];
    let state = backend.send(random(9, &[3, 2, 2, dim, dim + 1])?.abs()?)?;
    let levels = Levels { offsets: [1.0, -0.4].into(), spans: [0..1, 1..long, long..long + 7].into(), state };
    let shape: &[usize] = &[long + 7, 2 * dim];
    let after = std::cell::Cell::new(None);
    let results = differentiate(backend, &[shape, shape, shape, &[1, 2]], &[], |tape, x, _| {
        let (output, state) = tape.linear_attention([&x[0], &x[1], &x[2]], &x[3], &levels)?;
        after.set(Some(state));
        Ok(output)
    })?;
    Ok(results.into_iter().chain(after.take()).collect())
}
