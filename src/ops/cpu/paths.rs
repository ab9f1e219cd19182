//! Which instructions the bf16 and int8 matmuls use. Each native kernel is compared with the portable one before its
//! first use, and the portable one replaces it if a single bit differs.

use std::sync::OnceLock;
use std::time::Instant;

use super::gemm::Gemm;
use super::int8::{self, Kernel};
use super::matrix::{Matrix, Out};
use super::pack::Operands;
use super::simd::{LANES, instructions};

/// Rows, columns and depth: whole tiles and partial ones, and an odd depth.
const SIZES: [[usize; 3]; 3] = [[1, 64, 64], [13, 115, 70], [35, 37, 43]];

impl Gemm {
    pub const F32: Self = Self { operands: Operands::F32, int8: int8_kernel };

    pub fn new(is_bf16: bool) -> Self {
        static AGREES: OnceLock<bool> = OnceLock::new();
        if !is_bf16 {
            return Self::F32;
        }
        let native = native_bf16().filter(|&own| cached(&AGREES, || bf16_agrees(own)));
        Self { operands: native.unwrap_or(Operands::Rounded), ..Self::F32 }
    }
}

fn native_bf16() -> Option<Operands> {
    #[cfg(target_arch = "x86_64")]
    if super::simd::allows_extensions() && super::bf16::native::is_supported() {
        return Some(Operands::Pairs);
    }
    None
}

fn int8_kernel() -> Kernel {
    static AGREES: [OnceLock<bool>; 4] = [const { OnceLock::new() }; 4];
    let agrees = |&kernel: &Kernel| cached(&AGREES[kernel.index()], || int8_agrees(kernel));
    Kernel::supported().into_iter().rfind(agrees).unwrap_or(Kernel::PORTABLE)
}

/// Caches a check's result. It holds no lock during the check, since a rayon thread that waits may steal work that
/// asks again.
fn cached(cell: &OnceLock<bool>, check: impl FnOnce() -> bool) -> bool {
    let found = cell.get().copied().unwrap_or_else(check);
    *cell.get_or_init(|| found)
}

/// The name of the instructions that bf16 matmuls use.
pub fn bf16_path() -> String {
    if Gemm::new(true).operands == Operands::Rounded {
        format!("{} (emulated)", instructions())
    } else {
        "AVX512-BF16".into()
    }
}

/// The same for int8.
pub fn int8_path() -> &'static str {
    int8_kernel().name()
}

/// About how long a pass takes with int8 weights, as a share of its time in f32.
pub fn int8_time_share() -> f64 {
    if int8_path().ends_with("VNNI") { 0.5 } else { 0.85 }
}

/// For each of the processor's own paths: its type, its name, and whether it gives the portable kernel's bits.
pub fn check_native_kernels() -> Vec<(&'static str, &'static str, bool)> {
    let bf16 = native_bf16().map(|own| ("bf16", "AVX512-BF16", bf16_agrees(own)));
    let int8 = Kernel::supported().into_iter().filter(|&kernel| kernel != Kernel::PORTABLE);
    bf16.into_iter().chain(int8.map(|kernel| ("int8", kernel.name(), int8_agrees(kernel)))).collect()
}

/// Pseudo-random values of both signs, with magnitudes from 2⁻⁷⁰ to 4.
fn test_values(seed: u32, count: usize) -> Vec<f32> {
    let each = (0..count as u32).map(|index| {
        let bits = (index ^ seed << 20).wrapping_mul(0x9e37_79b9).rotate_left(15).wrapping_mul(0x85eb_ca6b);
        let exponent = 128 - if bits.is_multiple_of(11) { bits % 71 } else { bits % 5 };
        f32::from_bits(bits & 0x807f_ffff | exponent << 23)
    });
    each.collect()
}

fn bits(results: &[Vec<f32>]) -> Vec<u32> {
    results.iter().flatten().map(|value| value.to_bits()).collect()
}

fn bf16_agrees(native: Operands) -> bool {
    SIZES.into_iter().all(|[m, n, k]| {
        let (a, b) = (test_values(1, m * k), test_values(2, k * n.next_multiple_of(LANES)));
        let panels = Vec::from_iter(b.iter().map(|&value| half::bf16::from_f32(super::bf16::round(value))));
        let [own, portable] = [native, Operands::Rounded].map(|operands| {
            let gemm = Gemm { operands, ..Gemm::F32 };
            bits(&[
                gemm.matmul(Matrix::new(&a, m, k), Matrix::new(&b, n, k).t()),
                gemm.matmul(Matrix::new(&a, k, m).t(), Matrix::new(&b, k, n)),
                gemm.matmul(Matrix::new(&a, m, k), Matrix::panels(&panels, k, n)),
            ])
        });
        own == portable
    })
}

fn int8_agrees(kernel: Kernel) -> bool {
    SIZES.into_iter().all(|[m, n, k]| {
        let a = test_values(1, m * k);
        let bytes = int8::to_panels(&int8::quantize(&test_values(2, n * k), k).0, n, k);
        let scales =
            Vec::from_iter(test_values(3, bytes.len() / int8::BLOCK).into_iter().map(half::bf16::from_f32));
        let weights = int8::Panels::new(&bytes, &scales, 0, n, k);
        let [own, portable] = [kernel, Kernel::PORTABLE].map(|kernel| {
            let mut c = test_values(4, m * n);
            kernel.multiply(
                Out::new(&mut c, m, n),
                &kernel.quantize(Matrix::new(&a, m, k)),
                weights,
                (0, 0),
                true,
            );
            bits(&[c])
        });
        own == portable
    })
}

/// This machine's matmul speed in FLOP/s, from a probe of a few milliseconds.
pub fn matmul_rate(is_bf16: bool) -> f64 {
    const N: usize = 384;
    let gemm = Gemm::new(is_bf16);
    let a = vec![0.5f32; N * N];
    let mut c = vec![0.0; N * N];
    let seconds = (0..16).map(|_| {
        let start = Instant::now();
        gemm.parallel(Out::new(&mut c, N, N), Matrix::new(&a, N, N), Matrix::new(&a, N, N), false);
        start.elapsed().as_secs_f64()
    });
    2.0 * (N * N * N) as f64 / seconds.fold(f64::INFINITY, f64::min)
}
