//! Runs the cases on a backend and on the reference implementations, and measures how far apart they are.

use std::path::Path;
use std::time::Instant;

use candle_core::{DType, Device, Result, Tensor};
use serde::Serialize;

use super::cases::{self, Case};
use crate::error::{self, FileContext};
use crate::io::{Store, atomic, hash};
use crate::monitor::{Monitor, Unit};
use crate::ops::Backend;
use crate::ops::cpu::paths;
use crate::ops::cuda::{Gpu, Op};

/// The largest allowed error, as a fraction of the reference's largest absolute value. For bf16 it is four ULPs.
const F32_TOLERANCE: f64 = 1e-4;
const BF16_TOLERANCE: f64 = 1.0 / 32.0;

#[derive(Debug, Serialize)]
pub struct Finding {
    pub op: String,
    pub precision: &'static str,
    /// The largest error in any of the op's results. If it could not run, this is `None` and `failure` says why.
    pub error: Option<f64>,
    pub failure: Option<String>,
    pub tolerance: f64,
}

impl Finding {
    pub fn agrees(&self) -> bool {
        self.error.is_some_and(|error| error <= self.tolerance)
    }
}

/// The largest error: relative for floats, and absolute for integers. A NaN or a wrong shape counts as infinite.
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
fn finding(backend: &Backend, op: &str, case: Case, thorough: bool) -> Finding {
    let (precision, tolerance) = if backend.bf16 { ("bf16", BF16_TOLERANCE) } else { ("f32", F32_TOLERANCE) };
    let reference = Backend::REFERENCE.in_precision(backend.bf16);
    let worst = (0..=usize::from(thorough)).try_fold(0.0, |worst: f64, size| {
        let found = case(backend, size)?;
        let expected = case(&reference, size)?;
        found.iter().zip(&expected).try_fold(worst, |worst, (a, b)| Result::Ok(worst.max(distance(a, b)?)))
    });
    let failure = worst.as_ref().err().map(ToString::to_string);
    Finding { op: op.into(), precision, error: worst.ok(), failure, tolerance }
}

/// The short check of one op, which a run makes before it first uses it.
pub fn quick_check(backend: &Backend, op: Op) -> Finding {
    let &(_, name, case) = cases::ALL.iter().find(|(own, ..)| *own == op).expect("every op has a case");
    finding(backend, name, case, false)
}

/// The thorough check of every op.
pub fn run(backend: &Backend, monitor: &Monitor) -> error::Result<Vec<Finding>> {
    let precision = if backend.bf16 { "bf16" } else { "f32" };
    let task =
        monitor.task(format!("checking the {precision} kernels"), Unit::Items, 0, cases::ALL.len() as u64);
    let each = (1..).zip(cases::ALL).map(|(done, &(_, op, case))| {
        monitor.check_stop()?;
        let finding = finding(backend, op, case, true);
        task.advance(done);
        Ok(finding)
    });
    each.collect()
}

/// Compares the CPU's native bf16 and int8 matmuls with their portable versions. Every bit must agree.
pub fn native_matmuls() -> Vec<Finding> {
    let each = paths::check_native_kernels().into_iter().map(|(precision, name, agrees)| Finding {
        op: format!("matmul with {name}"),
        precision,
        error: agrees.then_some(0.0),
        failure: (!agrees).then(|| "WRONG: runs use the portable kernel instead".into()),
        tolerance: 0.0,
    });
    each.collect()
}

impl Backend {
    /// Opens the GPU, if the backend has one. Each op is then checked on it before its first use.
    pub fn open(&self, store: &Store) -> error::Result<()> {
        let Some((device, gpu)) = self.open_unchecked(store)?.zip(self.gpu.as_ref()) else { return Ok(()) };
        let program = store.hash(&std::env::current_exe().reading("this program".as_ref())?)?;
        let marks = store.kernels().join(&hash::of_json(&serde_json::json!([program, device]))[..24]);
        gpu.check_ops_with(Box::new(move |gpu, op| check_once(gpu, op, &device, &marks)));
        Ok(())
    }
}

/// Checks an op unless it has passed before. A pass is recorded in a marker file, whose path starts with `marks`.
fn check_once(gpu: &Gpu, op: Op, device: &str, marks: &Path) -> Result<()> {
    let mark = marks.with_extension(format!("{op:?}.{}.checked", gpu.real.as_str()));
    if mark.exists() {
        return Ok(());
    }
    let backend = Backend { gpu: Some(gpu.clone()), bf16: gpu.real == DType::BF16, ..Backend::CPU };
    let finding = quick_check(&backend, op);
    if finding.agrees() {
        // Without the mark, the next run only checks again.
        _ = atomic::write(&mark, device);
        return Ok(());
    }
    let how =
        finding.failure.unwrap_or(format!("its relative error is {:.1e}", finding.error.unwrap_or(0.0)));
    Err(candle_core::Error::Msg(format!(
        "the {} kernel for {} fails its check on the {device}: {how}. Runs that do not use it are not affected, \
         `device = \"cpu\"` needs no kernel, and `runner selftest` writes a report that you can send us",
        finding.precision, finding.op
    )))
}

/// The backend's speed on a large matmul, in FLOP/s.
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
        let findings = run(&Backend::choose(device, Some(bf16)).unwrap(), &Monitor::silent()).unwrap();
        let wrong = Vec::from_iter(findings.iter().filter(|finding| !finding.agrees()));
        assert!(wrong.is_empty(), "{wrong:?} on {device} with {}", crate::ops::instructions());
    }

    #[test]
    fn a_failed_check_says_which_and_a_passed_one_is_not_repeated() {
        let folder = tempfile::tempdir().unwrap();
        let check = |allocations, op| {
            check_once(&Backend::on_host(allocations).gpu.unwrap(), op, "GPU", &folder.path().join("marks"))
        };
        let refusal = check(0, Op::Norms).unwrap_err().to_string();
        assert!(refusal.starts_with("the f32 kernel for norms fails its check on the GPU"), "{refusal}");
        check(usize::MAX, Op::Norms).and_then(|()| check(0, Op::Norms)).unwrap();
        assert!(check(0, Op::Rope).is_err());
    }

    /// Nearly every case needs these two, so their failure stops the others too.
    #[test]
    fn an_op_is_checked_before_its_first_use_and_its_failure_stops_no_other() {
        let basic = [Op::Linear, Op::Rows];
        for &(op, name, case) in cases::ALL {
            let backend = Backend::on_host(usize::MAX);
            let asked = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
            let seen = asked.clone();
            backend.gpu.as_ref().unwrap().check_ops_with(Box::new(move |_, own| {
                seen.lock().unwrap().push(own);
                if own == op { Err(candle_core::Error::Msg("wrong".into())) } else { Ok(()) }
            }));
            assert_eq!(case(&backend, 0).unwrap_err().to_string(), "wrong", "{name}");
            let &(.., linear) = &cases::ALL[0];
            assert_eq!(linear(&backend, 0).is_ok(), !basic.contains(&op), "{name}");
            assert!(asked.lock().unwrap().iter().filter(|own| **own == Op::Linear).count() <= 2);
        }
    }

    #[test]
    fn no_wrong_number_hides_among_right_ones() {
        let tensor = |values: [f32; 2]| Tensor::new(&values, &Device::Cpu).unwrap();
        assert_eq!(distance(&tensor([8.0, 1.0]), &tensor([8.0, 3.0])).unwrap(), 0.25);
        assert_eq!(distance(&tensor([f32::NAN, 3.0]), &tensor([8.0, 3.0])).unwrap(), f64::INFINITY);
    }
}
