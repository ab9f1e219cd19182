//! Runs the cases on a backend and on the reference forms, and measures how far apart they are.

use std::time::Instant;

use candle_core::{DType, Device, Result, Tensor};
use serde::Serialize;

use super::cases;
use crate::error::{self, Error, FileContext};
use crate::io::{Store, atomic, hash};
use crate::monitor::{Monitor, Unit};
use crate::ops::Backend;
use crate::ops::cpu::paths;

/// How far a result may lie from its reference, as a share of the reference's largest number. That of
/// bf16 is four units in its last place.
const F32_TOLERANCE: f64 = 1e-4;
const BF16_TOLERANCE: f64 = 1.0 / 32.0;

#[derive(Debug, Serialize)]
pub struct Finding {
    pub op: String,
    pub precision: &'static str,
    /// The largest of any of its results, or why there is none.
    pub error: Option<f64>,
    pub failure: Option<String>,
    pub tolerance: f64,
}

impl Finding {
    pub fn agrees(&self) -> bool {
        self.error.is_some_and(|error| error <= self.tolerance)
    }
}

/// Whole numbers must be equal. A NaN counts as infinitely far.
fn distance(found: &Tensor, expected: &Tensor) -> Result<f64> {
    let numbers = |tensor: &Tensor| {
        tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1::<f64>()
    };
    let values = numbers(found)?;
    let reference = numbers(expected)?;
    let size = reference.iter().fold(1e-30, |size: f64, value| size.max(value.abs()));
    let gaps = values
        .iter()
        .zip(&reference)
        .map(|(a, b)| if (a - b).is_nan() { f64::INFINITY } else { (a - b).abs() });
    let gap = gaps.fold(if found.dims() == expected.dims() { 0.0 } else { f64::INFINITY }, f64::max);
    Ok(if expected.dtype().is_float() { gap / size } else { gap })
}

/// `thorough` adds larger sizes, and more sizes of attention heads.
pub fn run(backend: &Backend, thorough: bool, monitor: &Monitor) -> error::Result<Vec<Finding>> {
    let (precision, tolerance) = if backend.bf16 { ("bf16", BF16_TOLERANCE) } else { ("f32", F32_TOLERANCE) };
    let task =
        monitor.task(format!("check the {precision} kernels"), Unit::Items, 0, cases::ALL.len() as u64);
    let reference = Backend::REFERENCE.in_precision(backend.bf16);
    let each = (1..).zip(cases::ALL).map(|(done, &(op, case))| {
        monitor.proceed()?;
        let worst = (0..=usize::from(thorough)).try_fold(0.0, |worst: f64, size| {
            let found = case(backend, size)?;
            let expected = case(&reference, size)?;
            found
                .iter()
                .zip(&expected)
                .try_fold(worst, |worst, (a, b)| Result::Ok(worst.max(distance(a, b)?)))
        });
        task.advance(done);
        let failure = worst.as_ref().err().map(ToString::to_string);
        Ok(Finding { op: op.into(), precision, error: worst.ok(), failure, tolerance })
    });
    each.collect()
}

/// The CPU's own bf16 and int8 instructions, against their portable twins. Every bit must agree.
pub fn twins() -> Vec<Finding> {
    let each = paths::check_twins().into_iter().map(|(precision, name, agrees)| Finding {
        op: format!("matmul by {name}"),
        precision,
        error: agrees.then_some(0.0),
        failure: (!agrees).then(|| "WRONG: runs use its portable twin".into()),
        tolerance: 0.0,
    });
    each.collect()
}

impl Backend {
    /// Takes the GPU, if it has one. A build's first use of a GPU checks the kernels on it.
    pub fn open(&self, store: &Store) -> error::Result<()> {
        match self.open_unchecked(store)? {
            Some(device) => once(self, &device, store),
            None => Ok(()),
        }
    }
}

/// Refuses a backend on which any op disagrees. A pass is remembered for this program, GPU and precision.
fn once(backend: &Backend, device: &str, store: &Store) -> error::Result<()> {
    let program = store.hash(&std::env::current_exe().reading("this program".as_ref())?)?;
    let identity = hash::of_json(&serde_json::json!([program, device, backend.bf16]));
    let mark = store.kernels().join(format!("{}.checked", &identity[..24]));
    if mark.exists() {
        return Ok(());
    }
    let Some(wrong) = run(backend, false, &store.monitor)?.into_iter().find(|finding| !finding.agrees())
    else {
        return atomic::write(&mark, device);
    };
    let how = wrong.failure.unwrap_or(format!("it is off by {:.1e}", wrong.error.unwrap_or(0.0)));
    Err(Error::failed(format!(
        "the {} kernel for {} fails its check on the {device}: {how}",
        wrong.precision, wrong.op
    ))
    .hint("nothing was trained; `runner doctor` shows every kernel, and `device = \"cpu\"` needs none"))
}

/// The backend's large matmul, in FLOP/s.
pub fn matmul_rate(backend: &Backend) -> Result<f64> {
    const SIDE: usize = 8192;
    const REPEATS: usize = 8;
    let Some(gpu) = &backend.gpu else { return Ok(paths::matmul_rate(backend.bf16)) };
    let matrix = gpu.operand(&backend.send(cases::random(1, &[SIDE, SIDE])?)?)?;
    let seconds = [(); 2].map(|()| {
        let start = Instant::now();
        (0..REPEATS).try_for_each(|_| gpu.matmul(&matrix, &matrix.t()?).map(drop))?;
        matrix.device().synchronize().map(|()| start.elapsed().as_secs_f64())
    });
    let [warm_up, timed] = seconds;
    Ok((2 * REPEATS * SIDE.pow(3)) as f64 / warm_up.and(timed)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::cpu::simd::Level;

    #[test]
    fn the_cpu_agrees_on_every_instruction_set() {
        for level in Level::supported() {
            level.run(2, || agrees("cpu", false));
            level.run(2, || agrees("cpu", true));
        }
    }

    #[test]
    fn the_f32_kernels_agree_on_the_host() {
        agrees("host", false);
    }

    #[test]
    fn the_bf16_kernels_agree_on_the_host() {
        agrees("host", true);
    }

    fn agrees(device: &str, bf16: bool) {
        let findings = run(&Backend::choose(device, Some(bf16)).unwrap(), true, &Monitor::silent()).unwrap();
        for finding in findings {
            assert!(finding.agrees(), "{finding:?} on {device} with {}", crate::ops::instructions());
        }
    }

    #[test]
    fn a_failed_check_refuses_the_gpu_and_a_passed_one_is_not_repeated() {
        let (store, _folder) = Store::temporary();
        let check = |allocations| once(&Backend::on_host(allocations), "GPU", &store);
        assert!(
            check(0)
                .unwrap_err()
                .to_string()
                .starts_with("the f32 kernel for linear fails its check on the GPU")
        );
        check(usize::MAX).and_then(|()| check(0)).unwrap();
    }

    #[test]
    fn no_wrong_number_hides_among_right_ones() {
        let tensor = |values: [f32; 2]| Tensor::new(&values, &Device::Cpu).unwrap();
        assert_eq!(distance(&tensor([8.0, 1.0]), &tensor([8.0, 3.0])).unwrap(), 0.25);
        assert_eq!(distance(&tensor([f32::NAN, 3.0]), &tensor([8.0, 3.0])).unwrap(), f64::INFINITY);
    }
}
