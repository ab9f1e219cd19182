//! A scratch project to run the binary in.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use candle_core::{Device, Tensor};
use serde_json::Value;
use sha2::{Digest, Sha256};

/// The settings of the `cross_entropy` case in `fixtures/training/expected.json`.
pub const RECIPE: &str = r#"[target]
source = "target"

[model]
trainable = ["layers.*"]

[prune]
keep_layers = [0, 3]

[data]
kind = "tokenized"
path = "samples.jsonl"
seq_len = 64
order = "sequential"

[optimizer.adamw]
lr = 3e-3
betas = [0.9, 0.95]

[schedule]
kind = "cosine"
warmup_steps = 2
floor = 0.1

[train]
steps = 10
batch_size = 4
"#;

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn fixture(path: &str) -> PathBuf {
    repository("tests/fixtures").join(path)
}

pub fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to.parent().unwrap()).unwrap();
    if from.is_file() {
        return fs::write(to, fs::read(from).unwrap()).unwrap();
    }
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        copy(&entry.path(), &to.join(entry.file_name()));
    }
}

#[track_caller]
pub fn assert_near(found: &[f64], expected: &[f64], tolerance: f64) {
    let near = found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(near && found.len() == expected.len() && !found.is_empty(), "{found:?} is not {expected:?}");
}

pub fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

/// A small model from scratch, on `rows.jsonl`.
pub const SCRATCH: &str =
    "model = { kind = 'llama', vocab_size = 50, hidden_size = 32, intermediate_size = 64, \
num_hidden_layers = 1, num_attention_heads = 2 }
data = { kind = 'tokenized', path = 'rows.jsonl' }
optimizer.adamw.lr = 1e-2
train = { steps = 4, batch_size = 8 }
";

/// So many ids below `vocab` that nothing can predict.
pub fn noise(seed: usize, count: usize, vocab: usize) -> Vec<usize> {
    let draw = |place: usize| {
        Sha256::digest(format!("{seed} {place}"))[..4]
            .iter()
            .fold(0, |all, &byte| all << 8 | usize::from(byte))
    };
    (0..count).map(|place| draw(place) % vocab).collect()
}

/// A line of tokenized data, whose first `prompt` ids are no labels.
pub fn row(ids: &[usize], prompt: usize) -> String {
    let mask = Vec::from_iter((0..ids.len()).map(|place| u8::from(place >= prompt)));
    format!("{{\"input_ids\": {ids:?}, \"loss_mask\": {mask:?}}}\n")
}

pub fn noise_rows(seeds: impl Iterator<Item = usize>) -> String {
    seeds.map(|seed| row(&noise(seed, 12, 50), 1)).collect()
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// Checks the exit code, and that stderr has each of `phrases`.
    #[track_caller]
    pub fn expect(self, code: i32, phrases: &[&str]) -> Self {
        let said = phrases.iter().all(|phrase| self.stderr.contains(phrase));
        assert!(
            self.code == Some(code) && said,
            "wanted {code} and {phrases:?}, got {:?}:\n{}",
            self.code,
            self.stderr
        );
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

fn flag(word: &str) -> String {
    if word.starts_with("--") { word.into() } else { format!("--set={word}") }
}

/// A folder with `recipe.toml`, its `target` and its `samples.jsonl`, and caches of its own.
pub struct Project {
    folder: tempfile::TempDir,
    pub variables: Vec<(&'static str, String)>,
    /// The words before the binary's name.
    pub launcher: String,
}

impl Project {
    pub fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("runner é ").tempdir().unwrap();
        let inherited = ["PATH", "LD_LIBRARY_PATH", "SLURM_CONF"]
            .into_iter()
            .filter_map(|name| Some((name, std::env::var(name).ok()?)));
        let variables = inherited.chain([("HF_HUB_OFFLINE", "1".into())]).collect();
        let project = Self { folder, variables, launcher: String::new() };
        project.write("recipe.toml", RECIPE);
        copy(&fixture("models/llama"), &project.path("target"));
        copy(&fixture("training/samples.jsonl"), &project.path("samples.jsonl"));
        project
    }

    /// With [`SCRATCH`] and `more` as its recipe, and 40 rows of noise.
    pub fn scratch(more: &str) -> Self {
        let project = Self::new();
        project.write("recipe.toml", format!("{SCRATCH}{more}"));
        project.write("rows.jsonl", noise_rows(0..40));
        project
    }

    pub fn plan(&self, settings: &str) -> Value {
        let flags = String::from_iter(settings.split_whitespace().map(|word| flag(word) + " "));
        self.command(&format!("plan recipe.toml --json {flags}")).expect(0, &[]).json()
    }

    /// The lines of `runner data --json`.
    #[track_caller]
    pub fn samples(&self, settings: &str) -> Vec<Value> {
        let flags = String::from_iter(settings.split_whitespace().map(|word| flag(word) + " "));
        let printed = self.command(&format!("data recipe.toml --json {flags}")).expect(0, &[]).stdout;
        printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Rewrites one tensor of a safetensors file.
    pub fn edit_tensor(
        &self,
        file: &str,
        name: &str,
        edit: impl FnOnce(&Tensor) -> candle_core::Result<Tensor>,
    ) {
        let mut tensors = self.tensors(file);
        tensors.insert(name.into(), edit(&tensors[name]).unwrap());
        candle_core::safetensors::save(&tensors.into_iter().collect(), self.path(file)).unwrap();
    }

    /// Starts a run that would go on for long, and returns once it has taken some steps.
    pub fn start_endless(&self, out: &str, settings: &str) -> Child {
        let mut child =
            self.start(out, &format!("train.steps=1000000 train.checkpoint_every=1000000 {settings}"));
        wait_for(&mut child, || self.logged_lines(out) > 3);
        child
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.bytes(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.bytes(name)).unwrap()
    }

    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = self.json(name);
        edit(&mut value);
        self.write(name, value.to_string());
    }

    /// Runs a command that must succeed, and gives the folder after its last `results:`.
    #[track_caller]
    pub fn folder_after(&self, arguments: &str) -> String {
        let printed = self.command(arguments).expect(0, &[]).stdout;
        printed.lines().rev().find_map(|line| line.strip_prefix("results: ")).unwrap().into()
    }

    pub fn edit(&self, name: &str, old: &str, new: &str) {
        assert!(self.text(name).contains(old), "{name} has no {old}");
        self.write(name, self.text(name).replace(old, new));
    }

    pub fn remove(&self, folder: &str) {
        fs::remove_dir_all(self.path(folder)).unwrap();
    }

    pub fn halve(&self, name: &str) {
        let bytes = self.bytes(name);
        self.write(name, &bytes[..bytes.len() / 2]);
    }

    pub fn list(&self, name: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(name)).into_iter().flatten();
        let mut names: Vec<String> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The folder of the one cached stage of this kind.
    pub fn stage(&self, kind: &str) -> Option<String> {
        Some(format!(
            "cache/stages/{}",
            self.list("cache/stages").iter().find(|name| name.starts_with(kind))?
        ))
    }

    /// The label files of the one transcription stage.
    pub fn labels(&self) -> Vec<String> {
        let stage = self.stage("transcribe").unwrap();
        let names = self.list(&stage).into_iter().filter(|name| name.ends_with(".safetensors"));
        names.map(|name| format!("{stage}/{name}")).collect()
    }

    /// Copies a finished run as if it had been killed just before it saved its `last` step.
    pub fn copy_as_stopped_before(&self, run: &str, to: &str, last: usize) {
        copy(&self.path(run), &self.path(to));
        fs::remove_file(self.path(to).join("summary.json")).unwrap();
        fs::remove_dir_all(self.path(to).join("model")).unwrap();
        fs::remove_dir_all(self.path(to).join(format!("checkpoints/step-{last:06}"))).unwrap();
    }

    pub fn tensors(&self, name: &str) -> BTreeMap<String, Tensor> {
        candle_core::safetensors::load(self.path(name), &Device::Cpu).unwrap().into_iter().collect()
    }

    /// From here on, a shell runs these commands before the binary.
    pub fn under(&mut self, commands: &str) -> &Self {
        self.write("launch.sh", format!("{commands}\nexec \"$@\""));
        self.launcher = "sh launch.sh".into();
        self
    }

    /// Starts the binary with these arguments, which are split at spaces.
    pub fn spawn(&self, arguments: &str) -> Child {
        self.spawn_words(&Vec::from_iter(arguments.split_whitespace().map(String::from)))
    }

    pub fn spawn_words(&self, arguments: &[String]) -> Child {
        let mut words = self.launcher.split_whitespace().chain([env!("CARGO_BIN_EXE_runner")]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).args(arguments).current_dir(self.folder.path()).env_clear();
        command
            .env("RUNNER_CACHE", self.path("cache"))
            .env("HF_HOME", self.path("hub"))
            .envs(self.variables.clone());
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    pub fn command(&self, arguments: &str) -> Outcome {
        Outcome::of(self.spawn(arguments))
    }

    /// Starts `recipe.toml` in `out`. Each word of `settings` is a `--set`, unless it is a flag.
    pub fn start(&self, out: &str, settings: &str) -> Child {
        let flags = settings.split_whitespace().map(flag);
        self.spawn(&format!("recipe.toml --out {out} {}", flags.collect::<Vec<String>>().join(" ")))
    }

    pub fn attempt(&self, out: &str, settings: &str) -> Outcome {
        Outcome::of(self.start(out, settings))
    }

    #[track_caller]
    pub fn run(&self, out: &str, settings: &str) -> Outcome {
        self.attempt(out, settings).expect(0, &[])
    }

    /// A run's log, without the timings.
    pub fn log(&self, run: &str) -> Vec<Value> {
        let line = |line: &str| {
            let mut fields: serde_json::Map<String, Value> = serde_json::from_str(line).unwrap();
            fields.retain(|name, _| !name.starts_with("perf.") && !name.starts_with("eval.speedup"));
            fields.into()
        };
        self.text(&format!("{run}/metrics.jsonl")).lines().map(line).collect()
    }

    pub fn series(&self, run: &str, metric: &str) -> Vec<f64> {
        self.log(run).iter().filter_map(|line| line[metric].as_f64()).collect()
    }

    pub fn metric(&self, run: &str, name: &str) -> f64 {
        self.json(&format!("{run}/summary.json"))["metrics"][name]
            .as_f64()
            .unwrap_or_else(|| panic!("no {name}"))
    }

    pub fn logged_lines(&self, run: &str) -> usize {
        fs::read_to_string(self.path(run).join("metrics.jsonl")).unwrap_or_default().lines().count()
    }

    #[track_caller]
    pub fn assert_same_run(&self, a: &str, b: &str) {
        assert_eq!(self.log(a), self.log(b));
        let last = self.list(&format!("{a}/checkpoints")).pop().unwrap();
        for file in ["model/model.safetensors".into(), format!("checkpoints/{last}/optimizer.safetensors")] {
            assert!(
                self.bytes(&format!("{a}/{file}")) == self.bytes(&format!("{b}/{file}")),
                "{file} differs"
            );
        }
    }
}

/// Waits until `ready`, or until the process has ended.
pub fn wait_for(child: &mut Child, ready: impl Fn() -> bool) {
    let start = Instant::now();
    while !ready() && child.try_wait().unwrap().is_none() {
        assert!(start.elapsed() < Duration::from_secs(120), "the run hangs");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn signal(child: &Child, name: &str) {
    assert!(
        Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())]).status().unwrap().success()
    );
}
