//! The parts of the self-test in order, and its report. A part that fails does not stop the others.

use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};

use super::decoding::Timing;
use super::runs::{Outcome, Runs, SMOKE};
use crate::cli::output::{Ending, Output, table};
use crate::error::{Error, Result};
use crate::io::{Store, atomic};
use crate::monitor::Monitor;
use crate::ops::{self, Backend};
use crate::redact;

const FORMAT: u32 = 1;

#[derive(Args)]
pub struct SelftestArguments {
    /// The device to test: `auto`, `cpu`, `cuda` or `cuda:N`
    #[arg(long, default_value = "auto")]
    device: String,
    /// The file to write the report to
    #[arg(long, value_name = "FILE", default_value = "runner-selftest.json")]
    out: PathBuf,
    /// Use only tiny models. This is quick, but the timings are not meaningful
    #[arg(long)]
    tiny: bool,
    /// Run only the parts whose name contains this text, such as `decoding`. It can be repeated
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
}

#[derive(Serialize)]
struct Part {
    name: String,
    passed: bool,
    summary: String,
    seconds: f64,
    details: Value,
}

struct Report<'a> {
    arguments: &'a SelftestArguments,
    commit: Option<&'a str>,
    monitor: &'a Monitor,
    parts: Vec<Part>,
}

impl Report<'_> {
    fn write(&self, is_complete: bool) -> Result<()> {
        let SelftestArguments { device, out, tiny, only } = self.arguments;
        let report = json!({
            "format": FORMAT, "version": env!("CARGO_PKG_VERSION"), "commit": self.commit, "device": device, "tiny": tiny, "only": only,
            "complete": is_complete, "parts": self.parts,
        });
        atomic::write_json(out, &report)
    }

    /// The report is written after each part, since a fault on the device may end the process.
    fn add(&mut self, name: &str, work: impl FnOnce() -> Result<Outcome>) -> Result<()> {
        let only = &self.arguments.only;
        if !only.is_empty() && !only.iter().any(|text| name.contains(text)) {
            return Ok(());
        }
        let start = Instant::now();
        let outcome = work();
        self.monitor.check_stop()?;
        let Outcome { passed, summary, details } = outcome.unwrap_or_else(|error| Outcome {
            passed: false,
            summary: redact::shown(&error.to_string()),
            details: Value::Null,
        });
        self.monitor.note(format!("{name}: {}{summary}", if passed { "" } else { "FAILED, " }));
        self.parts.push(Part {
            name: name.into(),
            passed,
            summary,
            seconds: start.elapsed().as_secs_f64(),
            details,
        });
        self.write(false)
    }
}

impl SelftestArguments {
    /// `commit` is the one that the binary was built from, if that is known.
    pub fn execute(self, store: &Store, commit: Option<&str>) -> Result<Output> {
        ops::set_threads(None);
        let backend = Backend::choose(&self.device, None)?;
        let gpu = backend.device_info()?;
        let device = gpu.as_ref().map_or("cpu".into(), |gpu| format!("cuda:{}", gpu.ordinal));
        let mut report = Report { arguments: &self, commit, monitor: &store.monitor, parts: Vec::new() };
        report.write(false)?;

        let runs = Runs::new(&device)?;
        report.add("kernels", || runs.check_kernels())?;
        for smoke in SMOKE.iter().filter(|smoke| smoke.is_tiny || !self.tiny) {
            report.add(smoke.recipe, || runs.compare_with_cpu(smoke))?;
        }
        report.add("kill and resume", || runs.kill_and_resume(&store.monitor))?;
        report.add("step", || runs.time_step(self.tiny))?;
        let timing = Timing::new(&backend, gpu.as_ref(), self.tiny, store);
        report.add("labelling", || timing.labelling())?;
        for context in timing.contexts() {
            report.add(&format!("decoding after {context} tokens"), || timing.decoding(context))?;
        }
        if report.parts.is_empty() {
            return Err(Error::input("`--only` matches no part of the self-test").hint(
                "the parts are `kernels`, `smoke`, `kill and resume`, `step`, `labelling` and `decoding`",
            ));
        }
        report.write(true)?;

        let row = |Part { name, passed, summary, .. }: &Part| {
            vec![name.clone(), if *passed { "ok" } else { "FAILED" }.into(), summary.clone()]
        };
        let failed = report.parts.iter().filter(|part| !part.passed).count();
        let verdict = if failed == 0 {
            "all passed".into()
        } else {
            format!("{failed} of {} FAILED", report.parts.len())
        };
        let text = format!(
            "{}{verdict} on {}, in {:.0} s\nreport: {}\n",
            table(["part", "verdict", "result"].map(String::from), report.parts.iter().map(row)),
            gpu.map_or("the CPU".into(), |gpu| format!("the {}", gpu.name)),
            report.parts.iter().map(|part| part.seconds).sum::<f64>(),
            self.out.display(),
        );
        Ok(Output { text, ending: if failed == 0 { Ending::Done } else { Ending::Failed } })
    }
}
