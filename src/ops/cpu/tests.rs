//! The order of sums: which results have the same bits on every instruction set and number of threads.

use half::{bf16, f16};
use proptest::prelude::*;

use super::gemm;
use super::matrix::{Matrix, Out};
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
fn scalar_matmul<E: Element>(start: &[f32], a: Matrix<f32>, b: Matrix<E>, fused: bool) -> Vec<f32> {
    let (depth, cols) = b.dims();
    let each = start.iter().enumerate().map(|(index, &start)| {
        let terms = (0..depth).map(|k| (a.at(index / cols, k)[0], b.at(k, index % cols)[0].widen()));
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
    for level in Level::supported() {
        let alone = bits(&scalar_matmul(&vec![0.0; m * n], lefts[0], rights[0], is_fused(level)));
        let added = bits(&scalar_matmul(&start, lefts[0], rights[0], is_fused(level)));
        level.run(3, || {
            for (left, right) in lefts.into_iter().flat_map(|left| rights.map(|right| (left, right))) {
                assert!(bits(&gemm::matmul(left, right)) == alone, "{:?} on {level:?}", E::DTYPE);
                let mut sum = start.clone();
                gemm::parallel(Out::new(&mut sum, m, n), left, right, true);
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
}

#[test]
fn a_gram_matrix_has_the_bits_of_the_whole_matmul() {
    for (rows, cols) in [(1, 1), (37, 300), (301, 19)] {
        let data = values(&random(1, &[rows, cols]));
        let a = Matrix::new(&data, rows, cols);
        for level in Level::supported() {
            for a in [a, a.t()] {
                assert!(level.run(3, || bits(&gemm::gram(a)) == bits(&gemm::matmul(a, a.t()))), "{level:?}");
            }
        }
    }
}

#[test]
#[should_panic(expected = "a matmul cannot add to uninitialised memory")]
fn a_matmul_refuses_to_read_uninitialised_memory() {
    let one = Matrix::new(&[1f32], 1, 1);
    gemm::serial(Out::uninit(&mut super::uninit(1), 1, 1), one, one, true);
}

/// Only matmuls use the multiply-add, so the other ops agree even where it is not fused.
#[test]
fn ops_give_the_same_bits_on_any_threads_and_on_instruction_sets_that_round_alike() {
    const WITH_MATMULS: [&str; 6] =
        ["linear", "FP8 weights", "attention", "experts", "linear attention", "Muon"];
    for &(op, case) in cases::ALL {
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
