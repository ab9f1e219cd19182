//! The parts that run this binary again, as a user would. A kernel that crashes then ends only its own process.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use indicatif::DecimalBytes;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::error::{Error, FileContext, Result};
use crate::io::{shipped, text};
use crate::monitor::Monitor;
use crate::train::checkpoint;
use crate::train::log::STEP_SECONDS;
use crate::train::step::{LOSS, TOKENS};

/// How far a loss may differ from the CPU's in f32, relative to that loss or to 1, whichever is larger.
const TOLERANCES: [(&str, f64); 2] = [("f32", 1e-3), ("bf16", 2e-2)];
/// Over more steps, rounding differences between two devices grow too large.
const COMPARED_STEPS: &str = "train.steps=4";

pub struct Outcome {
    pub passed: bool,
    pub summary: String,
    pub details: Value,
}

pub struct Smoke {
    /// Under `recipes/`.
    pub recipe: &'static str,
    settings: &'static [&'static str],
    pub is_tiny: bool,
}

const fn tiny(recipe: &'static str) -> Smoke {
    Smoke { recipe, settings: &[], is_tiny: true }
}

pub const SMOKE: [Smoke; 10] = [
    tiny("smoke/pruned.toml"),
    tiny("smoke/eagle_lite.toml"),
    tiny("smoke/eagle3.toml"),
    tiny("smoke/dflash.toml"),
    tiny("smoke/dspark.toml"),
    tiny("smoke/lora.toml"),
    tiny("smoke/pretrain.toml"),
    tiny("smoke/fractus.toml"),
    // Transcripts are short, so that rounding seldom changes one.
    Smoke { settings: &["data.max_new_tokens=4"], ..tiny("voxtral_smoke.toml") },
    Smoke { recipe: "ivme_smoke.toml", settings: &["train.accumulate=1"], is_tiny: false },
];

/// A folder with the shipped recipes and a cache of its own.
pub struct Runs<'a> {
    folder: TempDir,
    program: PathBuf,
    device: &'a str,
}

impl<'a> Runs<'a> {
    pub fn new(device: &'a str) -> Result<Self> {
        let folder = tempfile::tempdir().writing(&std::env::temp_dir())?;
        shipped::unpack(&folder.path().join("recipes"))?;
        Ok(Self { folder, program: std::env::current_exe().reading("this program".as_ref())?, device })
    }

    fn runner(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.current_dir(self.folder.path()).env("RUNNER_CACHE", self.folder.path().join("cache"));
        command
    }

    fn recipe(&self, mut command: Command, recipe: &str, device: &str, settings: &[&str]) -> Command {
        command.arg(format!("recipes/{recipe}")).arg(format!("--set=train.device={device}"));
        command.args(settings.iter().map(|setting| format!("--set={setting}")));
        command
    }

    /// What it printed, and whether it succeeded. Without any output, a failure is an error.
    fn output(&self, command: &mut Command) -> Result<(Vec<u8>, bool)> {
        let output = command.output().reading(&self.program)?;
        if output.status.success() || !output.stdout.is_empty() {
            return Ok((output.stdout, output.status.success()));
        }
        let said = String::from_utf8_lossy(&output.stderr);
        let reason = said.lines().find_map(crate::launch::local::reason);
        Err(Error::failed(reason.map_or_else(|| format!("it ended with {}", output.status), String::from)))
    }

    /// Runs or resumes in `run/`, which it then removes. Returns the summary, and each step's metrics.
    fn train(&self, recipe: &str, device: &str, settings: &[&str]) -> Result<(Value, Vec<Value>)> {
        let run = self.folder.path().join("run");
        let read = |_| {
            let log = run.join("metrics.jsonl");
            let lines = fs::read_to_string(&log).reading(&log)?;
            let lines: Vec<Value> =
                lines.lines().map(serde_json::from_str).collect::<Result<_, _>>().reading(&log)?;
            let steps = lines.into_iter().filter(|line| line[LOSS.name].is_number());
            Ok((text::read_json(&run.join("summary.json"))?, steps.collect()))
        };
        let outcome =
            self.output(self.recipe(self.runner(), recipe, device, settings).arg("--out=run")).and_then(read);
        if run.exists() {
            fs::remove_dir_all(&run).writing(&run)?;
        }
        outcome
    }

    pub fn check_kernels(&self) -> Result<Outcome> {
        let (printed, passed) =
            self.output(self.runner().args(["doctor", "--json", "--device", self.device]))?;
        let mut details: Value = serde_json::from_slice(&printed).reading("the doctor's report".as_ref())?;
        details["cache"].take();
        let checks = details["checks"].as_array().map_or(&[][..], Vec::as_slice);
        let agrees = |check: &&Value| {
            check["error"].as_f64().is_some_and(|error| Some(error) <= check["tolerance"].as_f64())
        };
        let wrong = checks.iter().filter(|check| !agrees(check));
        let wrong = Vec::from_iter(wrong.map(|check| format!("{} in {}", check["op"], check["precision"])));
        let summary = match passed {
            true => format!("all {} checks match the reference implementations", checks.len()),
            false => format!("wrong: {}", wrong.join(", ")),
        };
        Ok(Outcome { passed, summary, details })
    }

    pub fn compare_with_cpu(&self, smoke: &Smoke) -> Result<Outcome> {
        let losses = |device: &str, precision: &str| {
            let own = [COMPARED_STEPS, &format!("train.precision={precision}")];
            let (summary, steps) = self.train(smoke.recipe, device, &[smoke.settings, &own].concat())?;
            let all = steps.iter().map(|step| &step[LOSS.name]).chain([&summary["metrics"]["eval.loss"]]);
            Result::<_>::Ok(Vec::from_iter(all.filter_map(Value::as_f64)))
        };
        let expected = losses("cpu", "f32")?;
        let mut details = json!({ "cpu": expected });
        let mut gaps = Vec::new();
        let mut passed = true;
        for (precision, tolerance) in TOLERANCES {
            let found = losses(self.device, precision)?;
            let gap =
                found.iter().zip(&expected).map(|(a, b)| (a - b).abs() / b.max(1.0)).fold(0.0, f64::max);
            passed &= gap <= tolerance && found.len() == expected.len();
            gaps.push(format!("{:.3}% in {precision}", 100.0 * gap));
            details[precision] = json!({ "losses": found, "gap": gap, "tolerance": tolerance });
        }
        Ok(Outcome {
            passed,
            summary: format!("losses differ from the CPU's by {}", gaps.join(" and ")),
            details,
        })
    }

    pub fn kill_and_resume(&self, monitor: &Monitor) -> Result<Outcome> {
        const RECIPE: &str = "smoke/eagle3.toml";
        const SETTINGS: [&str; 2] = ["train.steps=100", "train.checkpoint_every=10"];
        let (unbroken, _) = self.train(RECIPE, self.device, &SETTINGS)?;
        let mut command = self.recipe(self.runner(), RECIPE, self.device, &SETTINGS);
        command.arg("--out=run").stdout(Stdio::null()).stderr(Stdio::null());
        let mut child = command.spawn().reading(&self.program)?;
        let saved = || checkpoint::steps(&self.folder.path().join("run")).into_iter().max();
        while saved().is_none() && monitor.check_stop().is_ok() && matches!(child.try_wait(), Ok(None)) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let status = child.kill().and_then(|()| child.wait()).reading(&self.program)?;
        monitor.check_stop()?;
        let step = saved().filter(|_| status.code().is_none());
        let (resumed, _) = self.train(RECIPE, self.device, &SETTINGS)?;
        let step = step.ok_or_else(|| Error::failed("the run ended before it could be killed"))?;
        let hashes = [&unbroken["weights_sha256"], &resumed["weights_sha256"]];
        let passed = hashes[0].is_string() && hashes[0] == hashes[1];
        let summary =
            format!("resumed from step {step}, to {} weights", if passed { "the same" } else { "DIFFERENT" });
        Ok(Outcome { passed, summary, details: json!({ "step": step, "weights_sha256": hashes }) })
    }

    pub fn time_step(&self, tiny: bool) -> Result<Outcome> {
        const RECIPE: &str = "smoke/timing.toml";
        let (name, settings): (_, &[&str]) = match self.device {
            _ if tiny => {
                ("a tiny GPT-2", &["model={n_embd=24,n_layer=1}", "train.batch_size=1", "data.seq_len=16"])
            }
            "cpu" => ("GPT-2 124M", &["train={batch_size=1,steps=4}", "data.seq_len=256"]),
            _ => ("GPT-2 124M", &[]),
        };
        let mut plan = self.runner();
        plan.args(["plan", "--json"]);
        let (printed, _) = self.output(&mut self.recipe(plan, RECIPE, self.device, settings))?;
        let plan: Value = serde_json::from_slice(&printed).reading("the plan".as_ref())?;
        let (summary, steps) = self.train(RECIPE, self.device, settings)?;
        let seconds = Vec::from_iter(steps.iter().filter_map(|step| step[STEP_SECONDS.name].as_f64()));
        // The first steps compile kernels and fill the allocator.
        let later = &seconds[seconds.len() / 2..];
        let mean = later.iter().sum::<f64>() / later.len() as f64;
        let tokens = steps.last().and_then(|step| step[TOKENS.name].as_f64()).unwrap_or_default();
        let peak =
            if self.device == "cpu" { "perf.peak_memory_bytes" } else { "perf.peak_device_memory_bytes" };
        let [peak, planned] = [&summary["metrics"][peak], &plan["estimate"]["memory_bytes"]]
            .map(|bytes| bytes.as_f64().unwrap_or_default() as u64);
        Ok(Outcome {
            passed: true,
            summary: format!(
                "{name}: {mean:.3} s per step of {tokens} tokens; peak memory {}, and `plan` estimated {}",
                DecimalBytes(peak),
                DecimalBytes(planned)
            ),
            details: json!({ "model": name, "step_seconds": seconds, "tokens": tokens, "peak_bytes": peak, "planned_bytes": planned }),
        })
    }
}
