//! The cases for gradient clipping and optimizer steps.

use candle_core::{DType, Device, Result, Tensor};

use super::inputs::{random, trained};
use crate::ops::{self, AdamWStep, Backend, Clipping, MuonStep, Param, SgdStep};

/// Two optimizer steps on weights of these shapes, each with two state tensors. Returns the gradient norms, the change
/// in each master weight, the copy of it that ops read, and the state.
fn train(
    backend: &Backend,
    shapes: &[&[usize]],
    update: impl Fn(&Clipping, &[(Param, [Tensor; 2])], u64) -> Result<()>,
) -> Result<Vec<Tensor>> {
    let members = (1..).zip(shapes).map(|(seed, shape)| {
        let zeros = || Tensor::zeros(*shape, DType::F32, backend.device()?);
        Ok((trained(backend, seed, shape)?, [zeros()?, zeros()?]))
    });
    let members: Vec<_> = members.collect::<Result<_>>()?;
    let mut results = Vec::new();
    for count in 1..3 {
        let gradients = (10 * count..).zip(&members).map(|(seed, (param, _))| {
            param.add_gradient(&backend.send(random(seed, &param.spec().shape)?)?)?;
            param.gradient()
        });
        let clipping =
            Clipping::new(backend, &gradients.collect::<Result<Vec<_>>>()?, (count == 1).then_some(3.0))?;
        update(&clipping, &members, count)?;
        results.extend([clipping.0.get(0)?, clipping.0.get(1)?]);
    }
    for (seed, (param, state)) in (1..).zip(members) {
        let change = (param.master()?.to_device(&Device::Cpu)? - random(seed, &param.spec().shape)?)?;
        results.extend([change, param.value()?].into_iter().chain(state));
    }
    Ok(results)
}

pub fn updates(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let shape: &[usize] = &[[13, 31], [131, 301]][size];
    train(backend, &[shape, shape, &[5]], |clipping, members, count| {
        let [(first, moments), (second, [velocity, average]), (third, _)] = members else { unreachable!() };
        let adamw = AdamWStep { lr: 0.1, betas: [0.9, 0.95], eps: 1e-3, weight_decay: 0.2, count };
        adamw.apply(backend, clipping, first, moments.each_ref())?;
        SgdStep { lr: 0.3, momentum: 0.9 }.apply(backend, clipping, second, Some(velocity))?;
        SgdStep { lr: 0.3, momentum: 0.0 }.apply(backend, clipping, third, None)?;
        ops::blend(backend, average, 0.7, second.master()?, 0.3)
    })
}

pub fn muon(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [short, long] = [[11, 70], [72, 261]][size];
    train(backend, &[&[short, long], &[2, long, short], &[short, long]], |clipping, members, _| {
        let steps = members.iter().map(|(param, [mean, _])| MuonStep {
            param,
            mean,
            rate: 1.0,
            keep: 0.99,
            momentum: 0.95,
        });
        MuonStep::apply_all(backend, clipping, &Vec::from_iter(steps))
    })
}
