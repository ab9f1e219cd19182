//! The order of sums: which results have the same bits on every instruction set and number of threads.

use half::{bf16, f16};
use proptest::prelude::*;

use super::gemm::Gemm;
use super::int8::{self, Kernel};
use super::matrix::{Matrix, Out};
use super::paths::check_native_kernels;
use super::simd::{Element, Level};
use crate::ops::Backend;
use crate::ops::check::cases;
use crate::ops::tests::{random, seeded, values};

/// Whether its multiply-add rounds once. The portable path on x86-64 rounds twice.
fn is_fused(level: Level) -> bool {
    level != Level::Portable || cfg!(any(target_arch = "aarch64", target_feature = "fma"))
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// `start + A·B`, each element as one chain of multiply-adds in rising k.
fn scalar_matmul<E: Element>(
    start: &[f32],
    a: Matrix<f32>,
    b: Matrix<E>,
    fused: bool,
    is_bf16: bool,
) -> Vec<f32> {
    let round = |value: f32| if is_bf16 { bf16::from_f32(value).to_f32() } else { value };
    let (depth, cols) = b.dims();
    let each = start.iter().enumerate().map(|(index, &start)| {
        let terms =
            (0..depth).map(|k| (round(a.at(index / cols, k)[0]), round(b.at(k, index % cols)[0].widen())));
        terms.fold(start, |sum, (a, b)| if fused { a.mul_add(b, sum) } else { a * b + sum })
    });
    each.collect()
}

/// With B stored as `E`, and with both matrices in each of their layouts.
fn assert_matmul_is_the_scalar_chain<E: Element>(m: usize, n: usize, k: usize) {
    let a = values(&random(1, &[m, k]));
    let a_transposed = values(&random(1, &[m, k]).t().unwrap());
    let stored = random(2, &[k, n]).to_dtype(E::DTYPE).unwrap();
    let b: Vec<E> = stored.flatten_all().unwrap().to_vec1().unwrap();
    let b_transposed: Vec<E> = stored.t().unwrap().flatten_all().unwrap().to_vec1().unwrap();
    let mut panels = vec![E::from_f64(0.0); k * n.next_multiple_of(16)];
    Matrix::new(&b, k, n).write_panels(&mut panels);
    let lefts = [Matrix::new(&a, m, k), Matrix::new(&a_transposed, k, m).t()];
    let rights = [Matrix::new(&b, k, n), Matrix::new(&b_transposed, n, k).t(), Matrix::panels(&panels, k, n)];
    let start = values(&random(3, &[m, n]));
    for (level, is_bf16) in Level::supported().into_iter().flat_map(|level| [(level, false), (level, true)]) {
        // A product of two bf16 numbers is exact, so then every path rounds as a fused one does.
        let fused = is_fused(level) || is_bf16;
        let alone = bits(&scalar_matmul(&vec![0.0; m * n], lefts[0], rights[0], fused, is_bf16));
        let added = bits(&scalar_matmul(&start, lefts[0], rights[0], fused, is_bf16));
        level.run(3, || {
            let gemm = Gemm::new(is_bf16);
            for (left, right) in lefts.into_iter().flat_map(|left| rights.map(|right| (left, right))) {
                assert!(bits(&gemm.matmul(left, right)) == alone, "{:?} on {level:?}", E::DTYPE);
                let mut sum = start.clone();
                gemm.parallel(Out::new(&mut sum, m, n), left, right, true);
                assert!(bits(&sum) == added, "{:?} on {level:?}, added", E::DTYPE);
            }
        });
    }
}

proptest! {
    #![proptest_config(seeded(8))]

    #[test]
    fn a_matmul_is_one_chain_of_multiply_adds_on_every_instruction_set(
        m in 1..60usize,
        n in 1..100usize,
        k in 1..320usize,
    ) {
        assert_matmul_is_the_scalar_chain::<f32>(m, n, k);
        assert_matmul_is_the_scalar_chain::<bf16>(m, n, k);
        assert_matmul_is_the_scalar_chain::<f16>(m, n, k);
    }

    #[test]
    fn every_int8_kernel_adds_exact_blocks_in_order_whatever_the_other_rows(m in 1..20usize, n in 1..70usize, k in 1..150usize) {
        let a = values(&random(1, &[m, k]));
        let weights = values(&random(2, &[n, k]));
        let (bytes, scales) = int8::quantize(&weights, k);
        let blocks = k.div_ceil(32);
        for (at, weight) in weights.iter().enumerate() {
            let scale = scales[at / k * blocks + at % k / 32];
            prop_assert!(scale < 1.01 / 127.0 && ((f32::from(bytes[at]) - 128.0) * scale - weight).abs() <= 0.5001 * scale);
        }
        let expected = Vec::from_iter((0..m * n).map(|index| {
            let (row, out) = (index / n, index % n);
            a[row * k..][..k].chunks(32).enumerate().fold(0.0, |sum, (block, inputs)| {
                let scale = inputs.iter().fold(0f32, |most, input| most.max(input.abs())) / 127.0;
                let whole = inputs.iter().map(|input| (input * (1.0 / scale)).round_ties_even());
                let dot: f32 = whole.zip(&bytes[out * k + 32 * block..]).map(|(input, &byte)| input * (f32::from(byte) - 128.0)).sum();
                sum + dot * (scale * scales[out * blocks + block])
            })
        }));
        let panels = int8::to_panels(&bytes, n, k);
        prop_assert_eq!(int8::from_panels(&panels, n, k), bytes);
        let mut scale_panels = vec![bf16::ZERO; n.next_multiple_of(16) * blocks];
        Matrix::new(&Vec::from_iter(scales.into_iter().map(bf16::from_f32)), n, blocks).t().write_panels(&mut scale_panels);
        for kernel in Kernel::supported() {
            let mut found = vec![f32::NAN; m * n];
            let rows = kernel.quantize(Matrix::new(&a, m, k));
            kernel.multiply(Out::new(&mut found, m, n), &rows, int8::Panels::new(&panels, &scale_panels, 0, n, k), (0, 0), false);
            prop_assert_eq!(bits(&found), bits(&expected), "{:?}", kernel);
        }
    }
}

#[test]
fn a_matmul_of_several_blocks_is_the_same_chain() {
    assert_matmul_is_the_scalar_chain::<bf16>(53, 401, 803);
    assert_matmul_is_the_scalar_chain::<bf16>(151, 70, 34);
}

#[test]
fn native_kernels_agree_with_the_portable_ones() {
    assert!(check_native_kernels().iter().all(|(.., agrees)| *agrees), "{:?}", check_native_kernels());
}

#[test]
fn narrow_matmuls_pass_on_what_is_not_finite() {
    for bad in [f32::NAN, f32::from_bits(u32::MAX), f32::INFINITY] {
        let mut row = [1.0; 40];
        row[35] = bad;
        let ones = Matrix::new(&[1f32; 40], 40, 1);
        let bytes = int8::to_panels(&[129; 40], 1, 40);
        let weights = super::matrix::Scales::Int8(int8::Panels::new(&bytes, &[bf16::ONE; 32], 0, 1, 40));
        for level in Level::supported() {
            level.run(1, || {
                assert!(!Gemm::new(true).matmul(Matrix::new(&row, 1, 40), ones)[0].is_finite());
                assert!(
                    !Gemm::F32.matmul(
                        Matrix::new(&row, 1, 40),
                        Matrix::panels(&bytes, 40, 1).scaled(Some(weights))
                    )[0]
                    .is_finite()
                );
            });
        }
    }
}

#[test]
fn bf16_ops_give_the_same_bits_on_every_instruction_set() {
    for &(_, op, case) in cases::ALL.iter().filter(|(_, op, _)| *op != "linear attention") {
        let each = Level::supported().into_iter().map(|level| {
            let tensors = level.run(2, || case(&Backend::CPU.in_precision(true), 0).unwrap());
            Vec::from_iter(tensors.iter().map(|tensor| bits(&values(tensor))))
        });
        assert!(itertools::Itertools::all_equal(&mut { each }), "{op}");
    }
}

#[test]
fn a_gram_matrix_has_the_bits_of_the_whole_matmul() {
    // 576 and 768 are two whole blocks, of AVX2 and of AVX-512.
    for (rows, cols) in [(1, 1), (37, 300), (421, 19), (576, 3), (768, 2), (850, 2)] {
        let data = values(&random(1, &[rows, cols]));
        let a = Matrix::new(&data, rows, cols);
        for level in Level::supported() {
            for a in [a, a.t()] {
                let agrees = |gemm: Gemm| bits(&gemm.gram(a)) == bits(&gemm.matmul(a, a.t()));
                assert!(level.run(3, || agrees(Gemm::F32) && agrees(Gemm::new(true))), "{level:?}");
            }
        }
    }
}

#[test]
#[should_panic(expected = "a matmul cannot add to uninitialised memory")]
fn a_matmul_refuses_to_read_uninitialised_memory() {
    let one = Matrix::new(&[1f32], 1, 1);
    Gemm::F32.serial(Out::uninit(&mut super::uninit(1), 1, 1), one, one, true);
}

/// Only matmuls use the multiply-add, so the other ops agree even where it is not fused.
#[test]
fn ops_give_the_same_bits_on_any_threads_and_on_instruction_sets_that_round_alike() {
    const WITH_MATMULS: [&str; 8] = [
        "linear",
        "head and losses",
        "FP8 weights",
        "int8 weights",
        "attention",
        "experts",
        "linear attention",
        "Muon",
    ];
    for &(_, op, case) in cases::ALL {
        let results = |level: Level, threads| {
            let tensors =
                level.run(threads, || [0, 1].map(|size| case(&Backend::CPU, size).unwrap()).concat());
            Vec::from_iter(tensors.iter().map(|tensor| bits(&values(tensor))))
        };
        let mut narrower: Option<(Level, Vec<Vec<u32>>)> = None;
        for level in Level::supported() {
            let found = results(level, 1);
            assert!(found == results(level, 3), "{op} on {level:?} depends on the number of threads");
            if let Some((other, expected)) = &narrower
                && (is_fused(level) == is_fused(*other) || !WITH_MATMULS.contains(&op))
            {
                assert!(found == *expected, "{op} differs between {level:?} and {other:?}");
            }
            narrower = Some((level, found));
        }
    }
}
