//! Every fast path against its reference implementation, forwards and backwards, at uneven sizes.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::cpu::simd::Level;
use super::*;
use crate::random::Key;

pub const REFERENCE: Backend = Backend::REFERENCE;

/// Runs `work` on the CPU once with each instruction set that this machine has, and names the results.
fn on_every_cpu_path<R: Send>(work: impl Fn(&Backend) -> R + Sync) -> Vec<(String, R)> {
    let each = Level::supported().into_iter();
    each.map(|level| level.run(2, || (instructions(), work(&Backend::CPU)))).collect()
}

/// The same, and then with the GPU's kernels on the host.
fn on_every_fast_path<R: Send>(work: impl Fn(&Backend) -> R + Sync) -> Vec<(String, R)> {
    let mut results = on_every_cpu_path(&work);
    results.push(("the GPU's kernels".into(), work(&Backend::choose("host", Some(false)).unwrap())));
    results
}

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() }
}

pub fn random(seed: u64, shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product()).map(|i| Key::new(seed).with(i).uniform() as f32 * 2.0 - 1.0);
    Tensor::from_vec(values.collect(), shape, &Device::Cpu).unwrap()
}

pub fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_dtype(DType::F32).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[track_caller]
pub fn assert_close(found: &Tensor, expected: &Tensor, tolerance: f32, what: &str) {
    assert_eq!(found.dims(), expected.dims(), "{what}");
    for (index, (found, expected)) in values(found).into_iter().zip(values(expected)).enumerate() {
        assert!((found - expected).abs() <= tolerance, "{what}[{index}] is {found}, not {expected}");
    }
}

fn spec(shape: &[usize]) -> ParamSpec {
    ParamSpec::new("weight", shape, if shape.len() == 1 { Role::Vector } else { Role::Matrix })
}

/// Runs `op` on every fast path and as its reference, and compares its output and every gradient.
#[track_caller]
pub fn compare(
    inputs: &[&[usize]],
    params: &[&[usize]],
    op: impl Fn(&Tape, &[Value], &[Param]) -> Result<Value> + Sync,
) {
    let run = |backend: &Backend| check::cases::differentiate(backend, inputs, params, &op).unwrap();
    let slow = run(&REFERENCE);
    for (path, results) in on_every_fast_path(run) {
        for (index, (fast, slow)) in results.iter().zip(&slow).enumerate() {
            let size = values(slow).into_iter().fold(1.0, |size: f32, value| size.max(value.abs()));
            assert_close(fast, slow, 1e-5 * size, &format!("result {index} on {path}"));
        }
    }
}

fn linear(weight: &Param, bias: Option<&Param>) -> Linear {
    Linear::new(weight.clone(), bias.cloned())
}

/// Ranges that never decrease, with empty ones and jumps among them, and the keys that they need.
fn bounds(moves: &[(u32, u32)]) -> (std::sync::Arc<[Range<u32>]>, usize) {
    let mut last = 0..0;
    let ranges = moves.iter().map(|&(lo, hi)| {
        let start = if lo == 0 { last.end } else { last.start + u32::from(lo < 4) };
        last = start..start.max(last.end + hi);
        last.clone()
    });
    (ranges.collect(), last.end as usize + 2)
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn linear_matches(m in 1..330usize, n in 1..620usize, k in 1..620usize) {
        compare(&[&[m, k], &[m, n]], &[&[n, k], &[n]], |tape, x, p| {
            tape.linear_onto(&x[1], &x[0], &linear(&p[0], Some(&p[1])))
        });
    }

    #[test]
    fn frozen_weights_match_in_every_type(m in 1..40usize, n in 1..330usize, k in 1..330usize) {
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            let stored = random(5, &[n, k]).to_dtype(dtype).unwrap();
            let frozen = |tape: &Tape| Param::frozen(spec(&[n, k]), stored.clone(), &tape.backend);
            compare(&[&[m, k]], &[], |tape, x, _| tape.linear(&x[0], &linear(&frozen(tape)?, None)));
            let tape = Tape::new(&Backend::CPU, false);
            let table = frozen(&tape).unwrap();
            assert_eq!(table.stored().dtype(), dtype);
            assert_close(&table.value().unwrap(), &stored, 0.0, "the weight read back");
            let last = tape.embedding(&table, &[n as u32 - 1]).unwrap().detach();
            assert_close(&last, &stored.narrow(0, n - 1, 1).unwrap(), 0.0, "its last row");
        }
    }

    #[test]
    fn a_row_does_not_depend_on_its_neighbours(m in 2..200usize, n in 1..400usize, k in 1..700usize) {
        let x = random(1, &[m, k]);
        let weight = random(2, &[n, k]).to_dtype(DType::BF16).unwrap();
        let results = on_every_cpu_path(|backend| {
            let tape = Tape::new(backend, false);
            let run = |x: Tensor, weight: Result<Param>| {
                tape.linear(&Value::constant(x), &linear(&weight.unwrap(), None)).unwrap().detach()
            };
            let all = run(x.clone(), Param::trained(spec(&[n, k]), weight.clone(), backend));
            let alone = run(x.narrow(0, m - 1, 1).unwrap(), Param::frozen(spec(&[n, k]), weight.clone(), backend));
            (all, alone)
        });
        for (path, (all, alone)) in results {
            assert_close(&alone, &all.narrow(0, m - 1, 1).unwrap(), 0.0, &format!("the last row on {path}"));
        }
    }

    #[test]
    fn attention_matches(
        moves in prop::collection::vec(((0..30u32, 0..3u32), (0..3u32, 0..2u32)), 1..150),
        kv in 1..3usize,
        group in 1..4usize,
        dim in prop::sample::select(vec![6usize, 16, 40]),
    ) {
        let (first, second): (Vec<_>, Vec<_>) = moves.into_iter().unzip();
        let segments = [bounds(&first), bounds(&second)];
        let [a, b] = [0, 1].map(|index| [segments[index].1, kv * dim]);
        compare(&[&[first.len(), kv * group * dim], &a, &a, &b, &b], &[], |tape, x, _| {
            let segment = |i: usize| Segment {
                keys: x[2 * i + 1].clone(),
                values: x[2 * i + 2].clone(),
                bounds: segments[i].0.clone(),
            };
            tape.attention(&x[0], &[segment(0), segment(1)], Heads { query: kv * group, kv, dim })
        });
    }

    #[test]
    fn row_wise_ops_match(rows in 1..300usize, heads in 1..4usize, half in 1..40usize) {
        let dim = 2 * half;
        let shape = [rows, heads * 2 * half];
        for (layer_norm, params) in [(false, &[&[dim][..]][..]), (true, &[&[dim], &[dim]])] {
            compare(&[&shape], params, |tape, x, p| {
                tape.norm(&x[0], &Norm::new(p[0].clone(), p.get(1).cloned(), 1e-2, layer_norm))
            });
        }
        for form in [Gelu::Erf, Gelu::Tanh] {
            compare(&[&shape, &shape], &[], |tape, x, _| tape.activate(&tape.add(&tape.add(&x[0], &x[1])?, &x[0])?, Activation::Gelu(form)));
        }
        compare(&[&shape, &shape], &[], |tape, x, _| tape.glu(&x[0], &x[1], Activation::Silu));
        let picks: Vec<u32> = (0..rows as u32).map(|row| row * row % rows as u32).collect();
        let frequencies = values(&random(3, &[half]));
        compare(&[&shape], &[], |tape, x, _| tape.rope(&x[0], &Rotation::new(&picks, &frequencies, 1.1, 2 * frequencies.len(), &tape.backend)?));
        compare(&[&shape], &[], |tape, x, _| tape.select_rows(&x[0], &picks));
        compare(&[], &[&shape], |tape, _, p| tape.embedding(&p[0], &picks));
    }

    #[test]
    fn objectives_match(rows in 1..9usize, width in 2..700usize, padding in -1..2isize) {
        let objectives = &check::cases::OBJECTIVES[..5];
        let target = (random(2, &[rows, width.saturating_add_signed(padding)]) * 4.0).unwrap();
        let tokens = |step: usize, gap: usize| Vec::from_iter((0..rows).map(|row| if row % gap == 1 { NONE } else { (row * step % width) as u32 }));
        let labels = tokens(37, 4);
        let scales = random(3, &[rows]);
        let teacher_logits = TeacherLogits { logits: target.clone(), argmax: Tensor::new(tokens(11, 3), &Device::Cpu).unwrap() };
        let truth = Truth { labels: &labels, target: Some(&teacher_logits) };
        let run = |backend: &Backend| {
            let scored = score(backend, (random(1, &[rows, width]) * 4.0).unwrap(), &truth, objectives, Some(&scales)).unwrap();
            [scored.argmax, scored.losses, scored.gradient.unwrap(), probabilities(backend, &target, width - 1, None, Sampling::at(0.8)).unwrap()]
        };
        let slow = run(&REFERENCE);
        for (path, results) in on_every_fast_path(run) {
            for ((fast, slow), tolerance) in results.iter().zip(&slow).zip([0.0, 2e-5, 1e-5, 1e-6]) {
                assert_close(fast, slow, tolerance, &path);
            }
        }
    }
}

#[test]
fn shared_inputs_and_recomputation_keep_every_gradient() {
    compare(&[&[9, 20]], &[&[20, 20], &[20, 20]], |tape, x, p| {
        let gate = linear(&p[0], None);
        let up = linear(&p[1], None);
        let block = move |tape: &Tape, x: &[Value]| {
            let [a, b] = tape.linears(&x[0], [&gate, &up])?;
            Ok(vec![tape.linear_onto(&x[0], &tape.glu(&a, &b, Activation::Silu)?, &gate)?])
        };
        let outputs = if !tape.backend.reference {
            tape.recompute(&[&x[0]], &[&p[0], &p[1]], block)
        } else {
            block(tape, x)
        };
        Ok(outputs?.remove(0))
    });
}

#[test]
fn moving_numbers_matches_candles_autograd() {
    compare(&[&[6, 3], &[6, 5], &[2, 4]], &[], |tape, x, _| {
        if tape.backend.reference {
            return tape.plain(&[&x[0], &x[1], &x[2]], &[], |t| {
                let joined = Tensor::cat(&[&Tensor::cat(&t[..2], 1)?.reshape((12, 4))?, &t[2]], 0)?;
                joined.index_select(&Tensor::new(&[0u32, 3], &Device::Cpu)?, 1)
            });
        }
        let reshaped = tape.reshape(&tape.join(&[&x[0], &x[1]], 1)?, 4)?;
        tape.select_columns(&tape.join(&[&reshaped, &x[2]], 0)?, &[0, 3])
    });
}

#[test]
fn grouped_matmuls_and_their_mix_match() {
    let counts: std::sync::Arc<[usize]> = [3, 0, 50, 1].into();
    for (inputs_first, shape) in [(false, [4, 21, 19]), (true, [4, 19, 21])] {
        compare(&[&[54, 19], &[26, 2]], &[&shape, &[4, 21]], |tape, x, p| {
            let weight = p[0].clone().renamed(ParamSpec { inputs_first, ..p[0].spec().clone() });
            let outputs = tape.grouped(&x[0], &linear(&weight, Some(&p[1])), &counts)?;
            tape.mix_rows(&outputs, &(0..52).map(|index| index * 5 % 54).collect(), &x[1])
        });
    }
}

#[test]
fn linear_attention_matches_across_sub_blocks_and_from_a_carried_state() {
    let state = random(9, &[3, 2, 2, 5, 6]).abs().unwrap();
    let levels = Levels { offsets: [1.0, -0.4].into(), spans: [0..1, 1..110, 110..158].into(), state };
    let states = std::sync::Mutex::new(Vec::new());
    compare(&[&[158, 10], &[158, 10], &[158, 10], &[1, 2]], &[], |tape, x, _| {
        let (output, state) = tape.linear_attention([&x[0], &x[1], &x[2]], &x[3], &levels)?;
        states.lock().unwrap().push(state);
        Ok(output)
    });
    let states = states.into_inner().unwrap();
    states[1..].iter().for_each(|state| assert_close(state, &states[0], 1e-4, "the state"));
}

#[test]
fn linear_attention_survives_extreme_inputs() {
    let survives = |backend: &Backend, size: f32| {
        let tape = Tape::new(backend, true);
        let full = |value: f32, rows| Tensor::full(value, (rows, 1), &Device::Cpu).unwrap();
        let levels = Levels {
            offsets: [0.0].into(),
            spans: std::iter::once(0..3).collect(),
            state: Tensor::zeros((1, 1, 1, 1, 2), DType::F32, &Device::Cpu).unwrap(),
        };
        let x = tape.leaf(full(size, 3));
        let (y, _) = tape.linear_attention([&x; 3], &Value::constant(full(1.0, 1)), &levels).unwrap();
        assert_close(&y.detach(), &full(size.max(0.0), 3), 1e-3, "the output");
        assert!(
            values(&tape.backward(vec![(y, full(1.0, 3))], &[x]).unwrap().remove(0).unwrap())
                .iter()
                .all(|grad| grad.is_finite())
        );
    };
    for size in [500.0, -500.0] {
        survives(&REFERENCE, size);
        on_every_fast_path(|backend| survives(backend, size));
    }
}

#[test]
fn arguments_that_would_leave_part_of_a_result_unwritten_are_refused() {
    let tape = Tape::new(&Backend::CPU, false);
    let constant = |shape: &[usize]| Value::constant(random(1, shape));

    let levels =
        Levels { offsets: [0.0].into(), spans: [0..1, 2..3].into(), state: random(2, &[2, 1, 1, 1, 2]) };
    let error = tape.linear_attention([&constant(&[3, 1]); 3], &constant(&[1, 1]), &levels).unwrap_err();
    assert!(error.to_string().contains("the spans [0..1, 2..3] must follow each other from row 0"));

    let bounds = std::iter::once(0..1).collect();
    let segment = Segment { keys: constant(&[1, 2]), values: constant(&[1, 2]), bounds };
    let error =
        tape.attention(&constant(&[1, 3]), &[segment], Heads { query: 3, kv: 2, dim: 1 }).unwrap_err();
    assert!(error.to_string().contains("are not a multiple of its KV heads"));
}

#[test]
fn replaced_rows_pass_no_gradient() {
    let tape = Tape::new(&Backend::CPU, true);
    let column = |values: &[f32]| Tensor::from_slice(values, (values.len(), 1), &Device::Cpu).unwrap();
    let x = tape.leaf(column(&[1.0, 2.0, 3.0, 4.0]));
    let y = tape.replace_rows(&x, &[0, 2], &column(&[8.0, 9.0])).unwrap();
    assert_eq!([values(&x.detach()), values(&y.detach())], [[1.0, 2.0, 3.0, 4.0], [8.0, 2.0, 9.0, 4.0]]);
    let grads = tape.backward(vec![(y, column(&[5.0; 4]))], &[x]).unwrap();
    assert_eq!(values(grads[0].as_ref().unwrap()), [0.0, 5.0, 0.0, 5.0]);
}

#[test]
fn a_padding_token_of_the_target_is_left_out() {
    let target = Tensor::new(&[[0.0, 3f32.ln(), 50.0]], &Device::Cpu).unwrap();
    let logits = Tensor::zeros((1, 2), DType::F32, &Device::Cpu).unwrap();
    let kl = [(Objective::Kl { temperature: 1.0, reverse: false }, 1.0)];
    let scored = score(
        &Backend::CPU,
        logits,
        &Truth {
            labels: &[0],
            target: Some(&TeacherLogits {
                logits: target.clone(),
                argmax: Tensor::new(&[1u32], &Device::Cpu).unwrap(),
            }),
        },
        &kl,
        None,
    )
    .unwrap();
    assert!((values(&scored.losses)[0] - 0.13081).abs() < 1e-5);
    assert_eq!(values(&argmax(&Backend::CPU, &target, 2).unwrap()), [1.0]);
}

#[test]
fn adamw_and_the_norm_match() {
    let shape = [130, 301];
    let run = |backend: &Backend| {
        let param = Param::trained(spec(&shape), random(1, &shape), backend).unwrap();
        let moments = [(); 2].map(|()| Tensor::zeros(&shape, DType::F32, &Device::Cpu).unwrap());
        let mut squares = 0.0;
        for count in 1..4 {
            param.add_gradient(&random(count + 1, &shape)).unwrap();
            let clipping = Clipping::new(backend, &[param.gradient().unwrap()], Some(57.0)).unwrap();
            squares += clipping.norm(&Backend::CPU).unwrap().powi(2);
            let step = AdamWStep { lr: 0.1, betas: [0.9, 0.95], eps: 1e-3, weight_decay: 0.2, count };
            step.apply(backend, &clipping, &param, [&moments[0], &moments[1]]).unwrap();
        }
        (param.value().unwrap(), squares)
    };
    let slow = run(&REFERENCE);
    for (path, fast) in on_every_fast_path(run) {
        assert_close(&fast.0, &slow.0, 1e-6, &path);
        assert!((fast.1 / slow.1 - 1.0).abs() < 1e-6);
    }
}

#[test]
fn muon_matches_and_updates_a_stack_as_its_matrices() {
    let updated = |backend: &Backend, weight: Tensor, gradient: Tensor| {
        let mean = weight.zeros_like().unwrap();
        let param = Param::trained(spec(weight.dims()), weight.force_contiguous().unwrap(), backend).unwrap();
        for _ in 0..2 {
            param.add_gradient(&gradient).unwrap();
            let step = MuonStep { param: &param, mean: &mean, rate: 0.1, keep: 0.9, momentum: 0.95 };
            let clipping = Clipping(Tensor::new(&[0.0, 0.5], &Device::Cpu).unwrap());
            MuonStep::apply_all(backend, &clipping, &[step]).unwrap();
            blend(backend, param.master().unwrap(), 1.0, &mean, 2.0).unwrap();
        }
        param.value().unwrap()
    };
    for shape in [[2, 4, 8], [2, 70, 33], [2, 33, 70]] {
        let whole = |backend: &Backend| updated(backend, random(1, &shape), random(2, &shape));
        let slow = whole(&REFERENCE);
        for (path, fast) in on_every_fast_path(whole) {
            assert_close(&fast, &slow, 1e-5, &format!("the stack on {path}"));
        }
        on_every_cpu_path(|backend| {
            let alone =
                updated(backend, random(1, &shape).get(1).unwrap(), random(2, &shape).get(1).unwrap());
            assert_close(&alone, &whole(backend).get(1).unwrap(), 0.0, "its second matrix");
        });
    }
}

#[test]
fn exp_is_accurate() {
    for x in (-68_000..88_000).map(|x| x as f32 / 1000.0) {
        assert!((f64::from(cpu::math::exp(x)) / f64::from(x).exp() - 1.0).abs() < 2e-7, "exp({x})");
    }
    assert_eq!(cpu::math::exp(f32::NEG_INFINITY), 0.0);
    assert!(cpu::math::exp(f32::NAN).is_nan());
}
