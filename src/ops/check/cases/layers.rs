//! The cases for linear layers, norms, activations, RoPE and indexing.

use candle_core::{DType, Device, Result, Tensor};

use super::inputs::{activation, concat_results, differentiate, layer, random};
use crate::io::weights::{ByteFormat, Quantized};
use crate::ops::{Activation, Backend, Dispatch, Gelu, Norm, Param, ParamSpec, Role, Rotation, Tape, Value};

pub fn linear(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [m, n, k] = [[37, 21, 43], [301, 264, 520]][size];
    differentiate(backend, &[&[m, k]], &[&[n, k], &[n]], |tape, x, p| {
        let stored = random(7, &[n, k])?.to_dtype(DType::BF16)?;
        let frozen = layer(&Param::frozen(p[0].spec().clone(), stored, backend)?, None);
        let [first, second] = tape.linears(&x[0], [&layer(&p[0], None), &frozen])?;
        tape.linear_onto(&tape.add(&first, &second)?, &x[0], &layer(&p[0], Some(&p[1])))
    })
}

/// A linear layer's output. With a `stack` of three experts, it adds the outputs of the two that `gate_rows` choose.
fn through_matrix_and_stack(
    tape: &Tape,
    x: &Value,
    matrix: &Param,
    stack: Option<&Param>,
    gate_rows: &[u32],
) -> Result<Value> {
    let Some(stack) = stack else { return tape.linear(x, &layer(matrix, None)) };
    let backend = tape.backend();
    let dispatch = Dispatch::new(backend, &backend.send(random(6, &[3, 3])?)?, gate_rows, 2)?;
    let routed = dispatch.project(tape, &dispatch.spread(tape, x)?, &layer(stack, None))?;
    let weights = Value::constant(activation(backend, 2, &[gate_rows.len(), 2])?);
    tape.linear_onto(&dispatch.combine(tape, &routed, &weights)?, x, &layer(matrix, None))
}

/// FP8 weights as a linear layer and as an embedding, and in the larger size also as a stack of experts.
pub fn fp8(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [m, n, k, block] = [[7, 37, 43, 10], [75, 144, 320, 128]][size];
    let frozen = |shape: &[usize]| {
        let rows = shape.iter().product::<usize>() / k;
        let bytes = Tensor::from_iter(
            (0..rows * k).map(|at| (at * at % 127 + at % 3 / 2 * 128) as u8),
            &Device::Cpu,
        )?;
        let scales = (random(8, &[rows, k.div_ceil(block)])? / 400.0)?;
        let value = Quantized { bytes: bytes.reshape(shape)?, scales, block, format: ByteFormat::Fp8 };
        Param::frozen_quantized(ParamSpec::new("weight", shape, Role::Matrix), value, backend)
    };
    let (matrix, stack) = (frozen(&[n, k])?, frozen(&[3, n, k])?);
    let ids = Vec::from_iter((0..m as u32).map(|row| row * 5 % 3));
    let results = differentiate(backend, &[&[m, k]], &[], |tape, x, _| {
        let input = tape.add(&x[0], &tape.embedding(&matrix, &ids)?)?;
        through_matrix_and_stack(tape, &input, &matrix, (size > 0).then_some(&stack), &ids)
    })?;
    Ok([results, vec![stack.value()?]].concat())
}

/// Like `fp8`. A CPU also quantizes the inputs, so they are integers with a 127 in each block, which int8 holds exactly.
pub fn int8(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [m, n, k] = [[7, 37, 43], [75, 144, 320]][size];
    let frozen = |shape: &[usize]| {
        Param::frozen_int8(ParamSpec::new("weight", shape, Role::Matrix), random(8, shape)?, backend)
    };
    let (matrix, stack) = (frozen(&[n, k])?, frozen(&[3, n, k])?);
    let whole = (0..m * k).map(|at| if at % k % 32 == 0 { 127.0 } else { (at * at % 255) as f32 - 127.0 });
    let ids = Vec::from_iter((0..m as u32).map(|row| row * 5 % 3));
    let tape = Tape::new(backend, true);
    let x = tape.leaf(backend.send_activation(Tensor::from_iter(whole, &Device::Cpu)?.reshape((m, k))?)?);
    let output = through_matrix_and_stack(&tape, &x, &matrix, (size > 0).then_some(&stack), &ids)?;
    let results = [output.detach(), tape.embedding(&matrix, &ids)?.detach(), stack.value()?];
    let gradient = tape.backward(vec![(output, activation(backend, 3, &[m, n])?)], &[x])?;
    Ok(results.into_iter().chain(gradient.into_iter().flatten()).collect())
}

pub fn norms(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [rows, heads, width] = [[35, 3, 27], [131, 1, 1096]][size];
    concat_results([(0, 0.3), (1, 0.0), (1, 1.0), (2, 0.0)].map(|(params, offset)| {
        differentiate(backend, &[&[rows, heads * width]], &vec![&[width][..]; params], |tape, x, p| {
            let (weight, bias) = (p.first().cloned(), p.get(1).cloned());
            tape.norm(
                &x[0],
                &Norm { size: width, weight, offset, layer_norm: bias.is_some(), bias, eps: 1e-2 },
            )
        })
    }))
}

pub fn activations(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let shape: &[usize] = &[[7, 43], [67, 520]][size];
    let three = Param::frozen(
        ParamSpec::new("scalar", &[1], Role::Buffer),
        Tensor::new(&[3f32], &Device::Cpu)?,
        backend,
    )?;
    let gelus = [Gelu::Erf, Gelu::Tanh].map(Activation::Gelu);
    concat_results(
        [Activation::Silu, Activation::Sigmoid, Activation::SoftCap(1.5)].into_iter().chain(gelus).map(
            |kind| {
                differentiate(backend, &[shape; 3], &[], |tape, x, _| {
                    let alone = tape.activate(&tape.scale_by(&x[0], &three)?, kind)?;
                    tape.join(&[&alone, &tape.glu(&tape.scale(&x[1], 2.5)?, &x[2], kind)?], 0)
                })
            },
        ),
    )
}

/// RoPE on whole heads, and partial RoPE on only their first features.
pub fn rope(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [rows, heads, half] = [[19, 3, 5], [75, 2, 64]][size];
    let positions = Vec::from_iter((0..rows as u32).map(|row| row * row * 7));
    concat_results([2 * half, 3 * half].map(|dim| {
        let rotation = Rotation::new(&positions, &random(3, &[half])?.to_vec1()?, 1.1, dim, backend)?;
        differentiate(backend, &[&[rows, heads * dim]], &[], |tape, x, _| tape.rope(&x[0], &rotation))
    }))
}

pub fn rows(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [count, width] = [[23, 13], [151, 264]][size];
    let repeated = Vec::from_iter((0..count as u32).map(|row| row * row % 11));
    let rising = [0, 2, 3, 9];
    differentiate(backend, &[&[count, width]], &[&[count, width]], |tape, x, p| {
        let both =
            tape.join(&[&tape.embedding(&p[0], &repeated)?, &tape.select_rows(&x[0], &repeated)?], 1)?;
        let replaced = tape.replace_rows(&both, &[1, 2], &random(4, &[2, 2 * width])?)?;
        let [left, right] = tape.split(&replaced, [5, 2 * width - 5])?;
        tape.select_columns(
            &tape.join(&[&tape.join(&[&right, &left], 1)?, &tape.select_rows(&both, &rising)?], 0)?,
            &[0, 5, 12, 20, 21],
        )
    })
}
