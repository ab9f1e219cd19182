//! Random inputs and parameters for the cases, and running an op forwards and backwards on them.

use candle_core::{DType, Device, Result, Tensor};

use crate::ops::{Backend, Linear, Param, ParamSpec, Role, Tape, Value};

/// Uniform random numbers from −1 to 1, on the CPU.
pub fn random(seed: u64, shape: &[usize]) -> Result<Tensor> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(2 * seed + 1));
    let states = std::iter::successors(Some(seed + 1), next).skip(3).take(shape.iter().product());
    Tensor::from_vec(
        states.map(|state| (state >> 40) as f32 / (1 << 23) as f32 - 1.0).collect(),
        shape,
        &Device::Cpu,
    )
}

pub fn activation(backend: &Backend, seed: u64, shape: &[usize]) -> Result<Tensor> {
    let stored = random(seed, shape)?.to_dtype(if backend.bf16 { DType::BF16 } else { DType::F32 })?;
    backend.round(backend.send(stored.to_dtype(DType::F32)?)?)
}

pub fn trained(backend: &Backend, seed: u64, shape: &[usize]) -> Result<Param> {
    let role = if shape.len() == 1 { Role::Vector } else { Role::Matrix };
    Param::trained(ParamSpec::new("weight", shape, role), random(seed, shape)?, backend)
}

/// The output of `op` on random inputs and parameters of these shapes, and then all their gradients.
pub fn differentiate(
    backend: &Backend,
    inputs: &[&[usize]],
    params: &[&[usize]],
    op: impl Fn(&Tape, &[Value], &[Param]) -> Result<Value>,
) -> Result<Vec<Tensor>> {
    let tape = Tape::new(backend, true);
    let inputs = (1..).zip(inputs).map(|(seed, shape)| Ok(tape.leaf(activation(backend, seed, shape)?)));
    let params = (50..).zip(params).map(|(seed, shape)| trained(backend, seed, shape));
    let inputs: Vec<Value> = inputs.collect::<Result<_>>()?;
    let params: Vec<Param> = params.collect::<Result<_>>()?;
    let output = op(&tape, &inputs, &params)?;
    let result = output.detach();
    let seed = activation(backend, 99, output.tensor.dims())?;
    let grads = tape.backward(vec![(output, seed)], &inputs)?.into_iter();
    let grads = grads.map(|grad| grad.ok_or_else(|| candle_core::Error::msg("an input got no gradient")));
    [Ok(result)].into_iter().chain(grads).chain(params.iter().map(Param::gradient)).collect()
}

/// The results of several checks, as one list.
pub fn concat_results(each: impl IntoIterator<Item = Result<Vec<Tensor>>>) -> Result<Vec<Tensor>> {
    Ok(each.into_iter().collect::<Result<Vec<_>>>()?.concat())
}

pub fn layer(weight: &Param, bias: Option<&Param>) -> Linear {
    Linear::new(weight.clone(), bias.cloned())
}
