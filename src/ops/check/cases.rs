//! What the check computes. A case takes a size, 0 or the larger 1, and gives all its results.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};

use crate::io::weights::{ByteFormat, Quantized};
use crate::ops::cuda::Op;
use crate::ops::{
    self, Activation, AdamWStep, Backend, Clipping, DeltaHeads, DeltaRule, Dispatch, Draw, Gelu, Heads,
    Levels, Linear, MuonStep, NONE, Norm, Objective, Oscillators, Param, ParamSpec, Penalty, Proposal, Role,
    Rotation, Sampling, Segment, SgdStep, Span, Tape, TeacherLogits, Truth, Value,
};

pub type Case = fn(&Backend, usize) -> Result<Vec<Tensor>>;

pub const ALL: &[(Op, &str, Case)] = &[
    (Op::Linear, "linear", linear),
    (Op::Fp8, "FP8 weights", fp8),
    (Op::Int8, "int8 weights", int8),
    (Op::Norms, "norms", norms),
    (Op::Activations, "activations", activations),
    (Op::Rope, "RoPE", rope),
    (Op::Rows, "embedding and rows", rows),
    (Op::Attention, "attention", attention),
    (Op::Losses, "head and losses", losses),
    (Op::Sampling, "sampling", sampling),
    (Op::Experts, "experts", experts),
    (Op::DeltaNet, "Gated DeltaNet", delta_net),
    (Op::LinearAttention, "linear attention", linear_attention),
    (Op::Oscillators, "Fractus's router", oscillators),
    (Op::Updates, "clipping, AdamW, SGD and EMA", updates),
    (Op::Muon, "Muon", muon),
];

/// Evenly from −1 to 1, on the host.
pub fn random(seed: u64, shape: &[usize]) -> Result<Tensor> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(2 * seed + 1));
    let states = std::iter::successors(Some(seed + 1), next).skip(3).take(shape.iter().product());
    Tensor::from_vec(
        states.map(|state| (state >> 40) as f32 / (1 << 23) as f32 - 1.0).collect(),
        shape,
        &Device::Cpu,
    )
}

fn activation(backend: &Backend, seed: u64, shape: &[usize]) -> Result<Tensor> {
    let stored = random(seed, shape)?.to_dtype(if backend.bf16 { DType::BF16 } else { DType::F32 })?;
    backend.round(backend.send(stored.to_dtype(DType::F32)?)?)
}

fn trained(backend: &Backend, seed: u64, shape: &[usize]) -> Result<Param> {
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

fn all(each: impl IntoIterator<Item = Result<Vec<Tensor>>>) -> Result<Vec<Tensor>> {
    Ok(each.into_iter().collect::<Result<Vec<_>>>()?.concat())
}

fn layer(weight: &Param, bias: Option<&Param>) -> Linear {
    Linear::new(weight.clone(), bias.cloned())
}

fn linear(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [m, n, k] = [[37, 21, 43], [301, 264, 520]][size];
    differentiate(backend, &[&[m, k]], &[&[n, k], &[n]], |tape, x, p| {
        let stored = random(7, &[n, k])?.to_dtype(DType::BF16)?;
        let frozen = layer(&Param::frozen(p[0].spec().clone(), stored, backend)?, None);
        let [first, second] = tape.linears(&x[0], [&layer(&p[0], None), &frozen])?;
        tape.linear_onto(&tape.add(&first, &second)?, &x[0], &layer(&p[0], Some(&p[1])))
    })
}

/// The sum of a linear layer and of two among three experts, which `gate_rows` choose.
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

/// As a linear layer and an embedding; and in the larger size, as a stack of experts.
fn fp8(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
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

/// The same. A CPU also rounds the inputs to int8, so these are whole numbers, with a 127 in each block.
fn int8(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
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

fn norms(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [rows, heads, width] = [[35, 3, 27], [131, 1, 1096]][size];
    all([(0, 0.3), (1, 0.0), (1, 1.0), (2, 0.0)].map(|(params, offset)| {
        differentiate(backend, &[&[rows, heads * width]], &vec![&[width][..]; params], |tape, x, p| {
            let (weight, bias) = (p.first().cloned(), p.get(1).cloned());
            tape.norm(
                &x[0],
                &Norm { size: width, weight, offset, layer_norm: bias.is_some(), bias, eps: 1e-2 },
            )
        })
    }))
}

fn activations(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let shape: &[usize] = &[[7, 43], [67, 520]][size];
    let three = Param::frozen(
        ParamSpec::new("scalar", &[1], Role::Buffer),
        Tensor::new(&[3f32], &Device::Cpu)?,
        backend,
    )?;
    let gelus = [Gelu::Erf, Gelu::Tanh].map(Activation::Gelu);
    all([Activation::Silu, Activation::Sigmoid, Activation::SoftCap(1.5)].into_iter().chain(gelus).map(
        |kind| {
            differentiate(backend, &[shape; 3], &[], |tape, x, _| {
                let alone = tape.activate(&tape.scale_by(&x[0], &three)?, kind)?;
                tape.join(&[&alone, &tape.glu(&tape.scale(&x[1], 2.5)?, &x[2], kind)?], 0)
            })
        },
    ))
}

/// Of whole heads, and of their first features.
fn rope(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [rows, heads, half] = [[19, 3, 5], [75, 2, 64]][size];
    let positions = Vec::from_iter((0..rows as u32).map(|row| row * row * 7));
    all([2 * half, 3 * half].map(|dim| {
        let rotation = Rotation::new(&positions, &random(3, &[half])?.to_vec1()?, 1.1, dim, backend)?;
        differentiate(backend, &[&[rows, heads * dim]], &[], |tape, x, _| tape.rope(&x[0], &rotation))
    }))
}

fn rows(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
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

/// Packed causal samples; a context with gaps, beside blocks that see only themselves; and a few queries after a long
/// context, alone and with such a block.
fn attention(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let shapes: &[[usize; 3]] =
        [&[[2, 3, 64], [1, 2, 128]][..], &[[3, 1, 6], [1, 1, 80], [1, 1, 256], [1, 1, 512]]][size];
    let count = [77, 140][size];
    let causal = (0..count).map(|query| if query < 9 { 0..query + 1 } else { 9..query + 1 });
    let context = (0..count).map(|query| query / 40 * 50..query / 40 * 50 + query % 40 / 4 * 5);
    let blocks = (0..count).map(|query| query / 4 * 4..query / 4 * 4 + 4 * u32::from(query >= 4));
    let long: Arc<[Range<u32>]> = [0..0, 0..70, 3..519, 3..520].into();
    let decoding = if size == 0 { vec![long] } else { vec![long, vec![0..4; 4].into()] };
    let masks: [Vec<Arc<[Range<u32>]>>; 3] =
        [vec![causal.collect()], vec![context.collect(), blocks.collect()], decoding];
    all(shapes.iter().flat_map(|shape| masks.iter().map(move |mask| (shape, mask))).map(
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

fn losses(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [rows, width, target_width] = [[7, 301, 299], [5, 20_011, 20_016]][size];
    let exact = backend.exact();
    let objectives = [
        (Objective::CrossEntropy { target_labels: false }, 0.3),
        (Objective::CrossEntropy { target_labels: true }, 0.9),
        (Objective::Kl { temperature: 2.0, reverse: false }, 0.5),
        (Objective::Kl { temperature: 0.7, reverse: true }, 1.5),
        (Objective::TotalVariation, 0.7),
        (Objective::Lk { log: false }, 0.4),
        (Objective::Lk { log: true }, 0.6),
    ];
    let logits = |seed, width| exact.send((random(seed, &[rows, width])? * 6.0)?);
    let tokens = |step, gap| (0..rows as u32).map(move |row| if row % gap == 1 { NONE } else { row * step });
    let target = TeacherLogits {
        logits: logits(2, target_width)?,
        argmax: exact.send(Tensor::from_iter(tokens(11, 3), &Device::Cpu)?)?,
    };
    let truth = Truth { labels: &Vec::from_iter(tokens(37, 4)), target: Some(&target) };
    let scales = exact.send(random(3, &[rows])?)?;
    let mut results = Vec::new();
    for objectives in objectives.chunks(1).chain([&objectives[..]]) {
        let scored = ops::score(&exact, logits(1, width)?, &truth, objectives, Some(&scales))?;
        results.extend([scored.losses, scored.argmax].into_iter().chain(scored.gradient));
    }
    let [states, wanted] = [4, 5].map(|seed| activation(backend, seed, &[rows, 43]));
    let (distances, slopes) = ops::smooth_l1(&exact, &states?, &wanted?, Some(&scales))?;
    let argmax = ops::argmax(&exact, &target.logits, width - 9)?;

    // From a head, whose logits a GPU pads.
    let tape = Tape::new(&exact, true);
    let states = tape.leaf(activation(backend, 6, &[rows, 8])?);
    let head = layer(&trained(backend, 7, &[width, 8])?, None);
    let logits = tape.linear(&states, &head)?;
    let scored = ops::score(&exact, logits.detach(), &truth, &objectives[..3], Some(&scales))?;
    let seeds = Vec::from_iter(scored.gradient.map(|gradient| (logits, gradient)));
    results.extend(tape.backward(seeds, &[states])?.into_iter().flatten());
    results.extend([scored.losses, head.weight.gradient()?, distances, argmax]);
    Ok(results.into_iter().chain(slopes).collect())
}

/// A target's draws, against proposals that were certain, and against those of a draft with fewer tokens.
fn sampling(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [rows, width] = [[9, 301], [6, 5003]][size];
    let logits = backend.send((random(1, &[rows, width])? * 6.0)?)?;
    let places = |step: usize| Vec::from_iter((0..(rows * width) as u32).step_by(step));
    ops::penalise(backend, &logits, &places(5), Penalty::Repetition(1.3))?;
    ops::penalise(backend, &logits, &places(7), Penalty::Ban)?;
    let columns = (0..width as u32 - 20).map(|token| if token % 4 == 3 { NONE } else { token });
    let columns = backend.send(Tensor::from_iter(columns, &Device::Cpu)?)?;
    let drafts = ops::probabilities(backend, &logits, width - 40, Some(&columns), Sampling::at(0.7))?;
    let proposed: Vec<u32> = backend.read(&ops::argmax(backend, &drafts, width - 20)?)?;
    let points: Vec<f32> = random(2, &[rows])?.abs()?.to_vec1()?;
    let draws = Vec::from_iter((0..rows).map(|index| {
        let proposal =
            Proposal { token: proposed[index], row: if index % 3 == 1 { NONE } else { index as u32 } };
        let coin = points[rows - 1 - index].into();
        Draw { point: points[index].into(), against: (index % 3 > 0).then_some((proposal, coin)) }
    }));
    let plain = Sampling::at(0.8);
    let settings = [
        plain,
        Sampling { top_k: 40, top_p: 0.8, ..plain },
        Sampling { top_p: 0.0, ..plain },
        Sampling { min_p: 0.3, ..plain },
    ];
    let each = settings.map(|sampling| {
        let probabilities = ops::probabilities(backend, &logits, width - 9, None, sampling)?;
        Ok(vec![ops::draw(backend, &probabilities, Some(&drafts), &draws)?, probabilities])
    });
    Ok([all(each)?, vec![drafts]].concat())
}

fn experts(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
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
    Ok([results, all(routed)?, vec![dispatch.choices, dispatch.counts]].concat())
}

/// Training from zeros; and decoding, which changes some stored states.
fn delta_net(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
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

fn linear_attention(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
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

/// Several tokens share a row of gates.
fn oscillators(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [rows, count, rank, experts] = [[9, 5, 3, 7], [21, 37, 2, 40]][size];
    let angle = |index: usize, of: usize| std::f32::consts::TAU * index as f32 / of as f32;
    let (sines, cosines): (Vec<f32>, Vec<f32>) =
        (0..experts).map(|expert| angle(expert, experts).sin_cos()).unzip();
    let directions = backend.send(Tensor::new(vec![cosines, sines], &Device::Cpu)?)?;
    let gate_rows: Arc<[u32]> = (0..2 * rows as u32).map(|token| token * token % rows as u32).collect();
    let left = std::cell::Cell::new(Vec::new());
    let results =
        differentiate(backend, &[&[rows, 1]], &[&[count], &[count, rank], &[rank]], |tape, x, p| {
            // These frequencies gather the phases. The mean of evenly spread ones is mostly rounding.
            p[0].set(&Tensor::from_iter((0..count).map(|index| -6.0 * angle(index, count)), &Device::Cpu)?)?;
            let params = [p[0].clone(), p[1].clone(), p[2].clone()];
            let oscillators =
                Oscillators { params, directions: directions.clone(), sharpness: 4.0, top_k: 3 };
            let routes = tape.route_by_phase(&x[0], &oscillators, &gate_rows)?;
            left.set(vec![routes.dispatch.choices]);
            tape.join(&[&tape.reshape(&routes.weights, 1)?, &routes.balance], 0)
        })?;
    Ok([results, left.take()].concat())
}

/// Two updates of weights of these shapes, each with two tensors of state. It gives how the weights and
/// the copies that ops read changed, the state, and the norms.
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

fn updates(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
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

fn muon(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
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
