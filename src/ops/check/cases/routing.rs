//! The cases for routing tokens to experts.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};

use super::inputs::{concat_results, differentiate, layer, random};
use crate::ops::{Backend, Dispatch, Oscillators, ParamSpec};

pub fn experts(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [tokens, count, k, ins, outs] = [[27, 5, 2, 19, 21], [150, 7, 3, 40, 24]][size];
    let gate_rows = Vec::from_iter((0..tokens as u32).map(|token| token % 4 * (token % 3)));
    let dispatch = Dispatch::new(backend, &backend.send(random(6, &[7, count])?)?, &gate_rows, k)?;
    let params: [&[usize]; 3] = [&[count, outs, ins], &[count, outs], &[count, outs, ins]];
    let results =
        differentiate(backend, &[&[tokens, ins], &[count, 1], &[tokens, k]], &params, |tape, x, p| {
            let transposed =
                layer(&p[2].clone().renamed(ParamSpec { inputs_first: true, ..p[2].spec().clone() }), None);
            let first = dispatch.project(tape, &dispatch.spread(tape, &x[0])?, &layer(&p[0], Some(&p[1])))?;
            let second = dispatch.project(tape, &dispatch.scale(tape, &first, &x[1])?, &transposed)?;
            let counts =
                (0..count).map(|index| [0, 3, 0, tokens - 3].get(index).copied().unwrap_or(0)).collect();
            tape.grouped(
                &tape.grouped(
                    &dispatch.combine(tape, &second, &x[2])?,
                    &layer(&p[0], Some(&p[1])),
                    &counts,
                )?,
                &transposed,
                &counts,
            )
        })?;
    let routed = [false, true].map(|renormalise| {
        differentiate(backend, &[&[tokens, count]], &[], |tape, x, _| {
            let gates = backend.widen(&x[0].detach())?;
            Dispatch::new(backend, &gates, &Vec::from_iter(0..tokens as u32), k)?.weights(
                tape,
                &x[0],
                renormalise,
            )
        })
    });
    Ok([results, concat_results(routed)?, vec![dispatch.choices, dispatch.counts]].concat())
}

/// Several tokens share a row of gates.
pub fn oscillators(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [rows, count, rank, experts] = [[9, 5, 3, 7], [21, 37, 2, 40]][size];
    let angle = |index: usize, of: usize| std::f32::consts::TAU * index as f32 / of as f32;
    let (sines, cosines): (Vec<f32>, Vec<f32>) =
        (0..experts).map(|expert| angle(expert, experts).sin_cos()).unzip();
    let directions = backend.send(Tensor::new(vec![cosines, sines], &Device::Cpu)?)?;
    let gate_rows: Arc<[u32]> = (0..2 * rows as u32).map(|token| token * token % rows as u32).collect();
    let choices = std::cell::Cell::new(Vec::new());
    let results =
        differentiate(backend, &[&[rows, 1]], &[&[count], &[count, rank], &[rank]], |tape, x, p| {
            // These frequencies bring the phases together. The mean of evenly spread phases is mostly rounding error.
            p[0].set(&Tensor::from_iter((0..count).map(|index| -6.0 * angle(index, count)), &Device::Cpu)?)?;
            let params = [p[0].clone(), p[1].clone(), p[2].clone()];
            let oscillators =
                Oscillators { params, directions: directions.clone(), sharpness: 4.0, top_k: 3 };
            let routes = tape.route_by_phase(&x[0], &oscillators, &gate_rows)?;
            choices.set(vec![routes.dispatch.choices]);
            tape.join(&[&tape.reshape(&routes.weights, 1)?, &routes.balance], 0)
        })?;
    Ok([results, choices.take()].concat())
}
