//! `runner doctor`

use clap::Args;
use serde_json::json;

use super::output::{Ending, Output, bytes, table};
use crate::error::Result;
use crate::io::Store;
use crate::ops::check::{self, Finding};
use crate::ops::{self, Backend, DeviceInfo};

#[derive(Args)]
pub struct DoctorArguments {
    /// The device to check: `auto`, `cpu`, `cuda` or `cuda:N`
    #[arg(long, default_value = "auto")]
    device: String,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

impl DoctorArguments {
    /// `commit` is the one that the binary was built from, if that is known.
    pub fn execute(self, store: &Store, commit: Option<&str>) -> Result<Output> {
        let threads = ops::set_threads(None);
        let devices = ops::devices();
        let backend = Backend::choose(&self.device, None)?;
        let cpu = format!("{} with {}, {threads} threads", std::env::consts::ARCH, ops::instructions());
        let (bf16_path, int8_path) = (ops::bf16_path(), ops::int8_path());
        let checked = backend.open_unchecked(store)?.unwrap_or("CPU".into());
        let [f32, bf16] = [false, true].map(|bf16| check::run(&backend.in_precision(bf16), &store.monitor));
        let findings = Vec::from_iter(f32?.into_iter().chain(bf16?).chain(check::native_matmuls()));
        let wrong = findings.iter().filter(|finding| !finding.agrees()).count();
        let ending = if wrong == 0 { Ending::Done } else { Ending::Failed };
        // After a kernel has crashed, the device cannot be used any more.
        let rate = (wrong == 0).then(|| check::matmul_rate(&backend)).transpose()?;
        let version = env!("CARGO_PKG_VERSION");
        if self.json {
            let report = json!({
                "format": 1, "version": version, "commit": commit, "cpu": cpu, "cpu_bf16": bf16_path, "cpu_int8": int8_path,
                "gpus": devices.unwrap_or_default(), "cache": store.cache.to_string_lossy(),
                "checked": checked, "checks": findings, "matmul_flops": rate,
            });
            return Ok(Output { text: format!("{report:#}\n"), ending });
        }
        let describe = |DeviceInfo { ordinal, name, architecture, memory_bytes }: &DeviceInfo| {
            format!("GPU:    cuda:{ordinal}, {name}, sm_{architecture}, {}\n", bytes(Some(*memory_bytes)))
        };
        let gpus = devices
            .map_or_else(|why| format!("GPU:    {why}\n"), |devices| devices.iter().map(describe).collect());
        let header = ["op", "precision", "largest error", "tolerance", "verdict"].map(String::from);
        let verdict = match rate {
            Some(rate) => format!(
                "all checks passed; a large matmul ({}) runs at {:.0} GFLOP/s",
                backend.arithmetic(),
                rate / 1e9
            ),
            None => format!("{wrong} of {} checks FAILED", findings.len()),
        };
        let built_from = commit.map(|commit| format!(" ({commit})")).unwrap_or_default();
        let text = format!(
            "runner: {version}{built_from}\nCPU:    {cpu}; bf16 matmul: {bf16_path}, int8 matmul: {int8_path}\n{gpus}cache:  {}\n\nKernels on the {checked}, compared with their reference implementations:\n{}{verdict}\n",
            store.cache.display(),
            table(header, findings.iter().map(row)),
        );
        Ok(Output { text, ending })
    }
}

fn row(finding @ Finding { op, precision, error, failure, tolerance }: &Finding) -> Vec<String> {
    let verdict = failure.clone().unwrap_or(if finding.agrees() { "ok" } else { "WRONG" }.into());
    let error = error.map(|error| format!("{error:.1e}")).unwrap_or_default();
    vec![op.to_string(), precision.to_string(), error, format!("{tolerance:.1e}"), verdict]
}
