//! Whole recipes through the GPU's kernels, run on the host, against the same recipes on the CPU.

use std::fs;

use super::run;
use crate::cost::CONTEXT_BYTES;
use crate::distributed::Ranks;
use crate::error::Result;
use crate::graph::{self, Environment, Plan};
use crate::io::Store;
use crate::ops::Traffic;
use crate::recipe::{Layered, Overrides};
use crate::testing::fixture;

const BASE: &str = "optimizer.adamw.lr = 3e-3\ntrain = { steps = 4, batch_size = 2, checkpoint_every = 2 }";
const DRAFT: &str = "target.source=@fixtures/models/llama data={kind='tokenized',path='@fixtures/training/samples.jsonl',seq_len=32} \
     loss={cross_entropy={target_label_fraction=0.5},kl={},total_variation={},feature={}}";
const WINDOWS: &str = "data={kind='tokens',path='@fixtures/fractus/shard.npy',seq_len=8,holdout=2}";
const DEVICES: [(&str, &str); 3] = [("cpu", "f32"), ("host", "f32"), ("host", "bf16")];
const FRACTUS: &str = "model={kind='fractus',vocab_size=61,d_model=16,n_layers=2,n_heads=2,d_head=8,n_oscillators=4,\
     coupling_rank=2,n_experts=8,expert_d_ff=24,siren_rank=4} loss={cross_entropy={},load_balance={weight=0.02}}";

struct Bench {
    store: Store,
    folder: tempfile::TempDir,
    settings: String,
}

impl Bench {
    fn new(settings: &str) -> Self {
        let (store, folder) = Store::temporary();
        fs::write(folder.path().join("recipe.toml"), BASE).unwrap();
        Self { store, folder, settings: settings.into() }
    }

    fn plan(&self, device: &str, precision: &str) -> Plan {
        let settings = format!("{} train.device={device} train.precision={precision}", self.settings);
        // Each path starts at the repository, which may have spaces in its own.
        let located = |setting: &str| {
            setting
                .replace("@fixtures", &fixture("").to_string_lossy())
                .replace("@recipes", &fixture("../../recipes").to_string_lossy())
        };
        let overrides =
            Overrides { set: settings.split_whitespace().map(located).collect(), ..Overrides::default() };
        let layered = Layered::load(&self.folder.path().join("recipe.toml"), &overrides).unwrap();
        graph::plan(
            layered.evaluate().unwrap().0,
            &Environment::new(self.store.clone(), Ranks::single(), None),
        )
        .unwrap()
    }

    /// Each step's loss, and then the held-out one.
    fn run(&self, name: &str, device: &str, precision: &str, pause: Option<u64>) -> Result<Vec<f64>> {
        let path = self.folder.path().join(name);
        let summary = run(&self.plan(device, precision), &path, pause)?;
        let log = fs::read_to_string(path.join("metrics.jsonl")).unwrap();
        let losses =
            log.lines().filter_map(|line| line.parse::<serde_json::Value>().unwrap()["train.loss"].as_f64());
        Ok(losses.chain(summary.metrics.get("eval.loss").copied()).collect())
    }

    fn weights(&self, name: &str) -> Vec<u8> {
        fs::read(self.folder.path().join(name).join("checkpoints/step-000004/weights.safetensors")).unwrap()
    }
}

#[track_caller]
fn assert_follows(found: &[f64], expected: &[f64], share: f64) {
    let near = found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= share * b.abs());
    assert!(near && found.len() == expected.len(), "{found:?} is not {expected:?}");
}

/// It starts on the kernels and ends on the CPU, or the reverse.
fn moves_between_devices(settings: &str) {
    let bench = Bench::new(settings);
    let expected = bench.run("cpu", "cpu", "f32", None).unwrap();
    for [first, second] in [["host", "cpu"], ["cpu", "host"]] {
        bench.run(&format!("from {first}"), first, "f32", Some(2)).unwrap();
        assert_follows(&bench.run(&format!("from {first}"), second, "f32", None).unwrap(), &expected, 1e-4);
    }
}

fn follows_in_bf16_and_resumes_exactly(settings: &str) {
    let bench = Bench::new(settings);
    // Rounding can choose other experts, so there the CPU rounds too.
    let expected =
        bench.run("cpu", "cpu", if settings.contains("_moe") { "bf16" } else { "f32" }, None).unwrap();
    let rounded = bench.run("bf16", "host", "bf16", None).unwrap();
    assert_follows(&rounded, &expected, 2e-2);
    assert_ne!(rounded, expected);
    bench.run("resumed", "host", "bf16", Some(2)).unwrap();
    assert_eq!(bench.run("resumed", "host", "bf16", None).unwrap(), rounded);
    assert!(bench.weights("resumed") == bench.weights("bf16"));
}

fn runs_alike(settings: &str) {
    moves_between_devices(settings);
    follows_in_bf16_and_resumes_exactly(settings);
}

/// It also decodes as the CPU does.
fn drafts_alike(settings: &str) {
    // Rounding can move the target's argmax out of a draft vocabulary, and that row's whole loss with it.
    follows_in_bf16_and_resumes_exactly(settings);
    let settings = &format!("{settings} model.draft_vocab_size=200");
    moves_between_devices(settings);
    let decoding =
        "train.steps=0 data.holdout=2 eval.speculative={draft_tokens=2,max_new_tokens=5,timed_prompts=0}";
    let bench = Bench::new(&format!("{settings} {decoding}"));
    let [cpu, kernels, rounded] = DEVICES.map(|(device, precision)| {
        let folder = bench.folder.path().join(format!("{device} {precision}"));
        let mut metrics = run(&bench.plan(device, precision), &folder, None).unwrap().metrics;
        metrics.retain(|name, _| name.starts_with("eval."));
        metrics
    });
    assert_follows(&Vec::from_iter(kernels.into_values()), &Vec::from_iter(cpu.values().copied()), 1e-4);
    assert_follows(&[rounded["eval.loss"]], &[cpu["eval.loss"]], 2e-2);
}

#[test]
fn a_pruned_draft() {
    drafts_alike(&format!("{DRAFT} prune={{keep=2,by='importance'}} train.recompute=true"));
}

/// Pruned, for themselves.
#[test]
fn experts_recurrences_shared_keys_and_fp8() {
    for (family, kept) in
        [("qwen3_moe_fp8", "[1]"), ("qwen3_5_moe", "[0,1]"), ("gemma4", "[1,2,3,4]"), ("gemma4_moe", "[0,2]")]
    {
        // Another expert would also change the target's label, and with it the row's whole loss.
        let labels = "loss.cross_entropy.target_label_fraction=0";
        drafts_alike(&format!(
            "{DRAFT} {labels} target.source=@fixtures/models/{family} prune.keep_layers={kept}"
        ));
    }
}

#[test]
fn the_other_families() {
    for family in ["llama3", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "gemma3"] {
        let model = format!("model.source=@fixtures/models/{family} train.steps=2");
        let bench = Bench::new(&format!("{WINDOWS} {model}"));
        let [cpu, kernels, rounded] = DEVICES.map(|(device, precision)| {
            bench.run(&format!("{device} {precision}"), device, precision, None).unwrap()
        });
        assert_follows(&kernels, &cpu, 1e-4);
        assert_follows(&rounded, &cpu, 2e-2);
    }
}

#[test]
fn a_target_that_answers_prompts() {
    let data = "data={kind='prompts',path='@recipes/data/email_prompts.jsonl',limit=4,max_new_tokens=4}";
    let [cpu, kernels, rounded] = DEVICES.map(|(device, precision)| {
        let bench =
            Bench::new(&format!("target.source=@fixtures/models/llama prune.keep=1 loss.kl={{}} {data}"));
        bench.run("run", device, precision, None).unwrap()
    });
    assert_follows(&kernels, &cpu, 1e-4);
    // Rounding can change an answer, and then the losses are of other text.
    assert_follows(&rounded, &cpu, 0.2);
}

#[test]
fn dflash() {
    drafts_alike(&format!(
        "{DRAFT} model={{kind='dflash',num_hidden_layers=2,block_size=4,anchors=5,target_layers=[0,2]}}"
    ));
}

#[test]
fn dspark_with_a_window_and_the_losses_that_aim_at_acceptance() {
    let model = "kind='dspark',num_hidden_layers=1,block_size=3,anchors=5,target_layers=[0,2],markov_rank=6";
    drafts_alike(&format!(
        "{DRAFT} model={{{model},sliding_window=5,slot_weighting='dpace'}} loss.lk={{}} loss.confidence={{}}"
    ));
}

#[test]
fn eagle3() {
    drafts_alike(&format!("{DRAFT} model={{kind='eagle3',depth=3,target_layers=[0,1,2],fc_norm=true}}"));
}

#[test]
fn stored_states() {
    runs_alike(&format!(
        "{DRAFT} model={{kind='eagle3',depth=2,target_layers=[0,1,2]}} target.states=stored"
    ));
}

#[test]
fn lora_on_an_int8_base_that_is_its_own_target() {
    let settings = format!("{DRAFT} loss.cross_entropy.target_label_fraction=0 prune.keep=2 lora.rank=3");
    runs_alike(&settings);
    // Only a CPU rounds the inputs to int8 too.
    follows_in_bf16_and_resumes_exactly(&format!(
        "{settings} lora.base_precision=int8 target.precision=int8"
    ));
}

#[test]
fn a_model_with_lora_holds_the_very_weights_of_its_target() {
    for (settings, shares) in [
        ("", true),
        ("lora.base_precision=int8 target.precision=int8", true),
        ("target.precision=int8", false),
    ] {
        let bench = Bench::new(&format!("{DRAFT} lora.rank=3 {settings}"));
        let plan = bench.plan("cpu", "f32");
        let base = plan.models.model.spec.base().unwrap();
        assert_eq!(std::sync::Arc::ptr_eq(base, plan.models.target.as_ref().unwrap()), shares, "{settings}");
    }
}

#[test]
fn eagle_lite() {
    let mixing = "train.scheduled_sampling={mode='replace',token_fraction=0.5}";
    drafts_alike(&format!(
        "{DRAFT} {mixing} model={{kind='eagle_lite',chain=4,anchors=5,window=3,window_rank=4}}"
    ));
}

#[test]
fn gpt2_with_muon_and_averaged_weights() {
    let model = "model={kind='gpt2',vocab_size=61,n_embd=16,n_layer=2,n_head=2,n_positions=8}";
    runs_alike(&format!("{WINDOWS} {model} optimizer.muon.lr=0.02 train.ema.decay=0.9"));
}

#[test]
fn dropout() {
    runs_alike(&format!(
        "{WINDOWS} model={{kind='gpt2',vocab_size=61,n_embd=16,n_layer=1,n_head=2,n_positions=8,dropout=0.2}}"
    ));
}

#[test]
fn tasks() {
    let rows = "path='@fixtures/tasks/rows.jsonl',limit=3,prompt='question',answer='reply'";
    let bench = Bench::new(&format!(
        "model.source=@fixtures/models/llama train.steps=0 eval.tasks.score={{kind='loglikelihood',{rows}}} \
         eval.tasks.write={{kind='generate',max_new_tokens=3,{rows}}} \
         eval.tasks.pick={{kind='multiple_choice',choices=['{{{{reply}}}}','{{{{question}}}}'],{rows}}}"
    ));
    let [cpu, kernels, rounded] = DEVICES.map(|(device, precision)| {
        let folder = bench.folder.path().join(format!("{device} {precision}"));
        let metrics = run(&bench.plan(device, precision), &folder, None).unwrap().metrics;
        let figures = [metrics["eval.score.perplexity"].ln(), metrics["eval.pick.accuracy_norm"]];
        (figures, fs::read_to_string(folder.join("tasks/write.jsonl")).unwrap())
    });
    assert_follows(&kernels.0, &cpu.0, 1e-5);
    assert_follows(&rounded.0, &cpu.0, 2e-2);
    assert_eq!(kernels.1, cpu.1);
}

#[test]
fn fractus() {
    runs_alike(&format!("{WINDOWS} {FRACTUS}"));
}

/// The kernels encode and transcribe the clips too.
fn trains_alike_from_clips(target: &str) {
    let data = "data={kind='audio',path='@recipes/data/voxtral_smoke/clips',max_new_tokens=4,limit=2}";
    let losses = DEVICES.map(|(device, precision)| {
        // A store of its own, so that no run reads another's transcripts.
        let bench = Bench::new(&format!("{data} prune.keep=1 {target}"));
        bench.run("run", device, precision, None).unwrap()
    });
    assert_follows(&losses[1], &losses[0], 1e-4);
    assert_follows(&losses[2], &losses[0], 2e-2);
}

#[test]
fn voxtral_from_its_clips() {
    trains_alike_from_clips("target.source=@recipes/data/voxtral_smoke/model data.seq_len=512");
}

#[test]
fn whisper_from_its_clips() {
    trains_alike_from_clips("target.source=@fixtures/whisper/model");
}

#[test]
fn frozen_weights_are_exported_as_they_came() {
    let model =
        "model={kind='gpt2',vocab_size=61,n_embd=16,n_layer=1,n_head=2,n_positions=8,trainable=['norm.*']}";
    let bench = Bench::new(&format!("{WINDOWS} {model}"));
    let [cpu, rounded] = [("cpu", "f32"), ("host", "bf16")].map(|(device, precision)| {
        bench.run(device, device, precision, None).unwrap();
        let path = bench.folder.path().join(device).join("model/model.safetensors");
        candle_core::safetensors::load(path, &candle_core::Device::Cpu).unwrap()["transformer.wte.weight"]
            .to_vec2::<f32>()
            .unwrap()
    });
    assert_eq!(cpu, rounded);
}

#[test]
fn running_out_of_device_memory_names_the_keys_to_change() {
    let bench = Bench::new(&format!("{DRAFT} prune.keep=2"));
    let error = run(&bench.plan("host:50", "f32"), &bench.folder.path().join("run"), None).unwrap_err();
    assert_eq!(error.to_string(), "the GPU ran out of memory");
    assert!(error.0.hint.unwrap().contains("`train.batch_size`"));
}

/// Each method, with the data left to the caller.
fn methods() -> Vec<(&'static str, String)> {
    let target = "target={source='@fixtures/models/llama',states='live'} loss.kl={}";
    let block = "num_hidden_layers=1,block_size=4,anchors=12,target_layers=[0,2]";
    let scratch = "model={kind='gpt2',vocab_size=61,n_embd=32,n_layer=2,n_head=2,n_positions=64}";
    vec![
        ("pruned", format!("{target} prune.keep=2")),
        (
            "EAGLE-lite",
            format!("{target} model={{kind='eagle_lite',chain=4,anchors=12,window=3,window_rank=4}}"),
        ),
        ("EAGLE-3", format!("{target} model={{kind='eagle3',depth=3,target_layers=[0,1,2]}}")),
        ("DFlash with D-PACE", format!("{target} model={{kind='dflash',slot_weighting='dpace',{block}}}")),
        ("DSpark", format!("{target} loss.confidence={{}} model={{kind='dspark',markov_rank=6,{block}}}")),
        ("LoRA on int8", "model.source=@fixtures/models/llama lora={rank=4,base_precision='int8'}".into()),
        ("experts", "model.source=@fixtures/models/qwen3_moe".into()),
        ("Gated DeltaNet", "model.source=@fixtures/models/qwen3_5".into()),
        ("GPT-2", scratch.into()),
        ("Muon, recomputing", format!("{scratch} optimizer.muon.lr=0.02 train.recompute=true")),
        ("Fractus", FRACTUS.into()),
    ]
}

/// For a bf16 run with no evaluation: the shim's traffic, its peak memory, and the planned memory without the
/// CUDA context.
fn observe(settings: &str) -> (Traffic, [f64; 2]) {
    let bench = Bench::new(&format!("{settings} train.checkpoint_every=9"));
    let plan = bench.plan("host", "bf16");
    let summary = run(&plan, &bench.folder.path().join("run"), None).unwrap();
    let planned = graph::estimate(&plan).unwrap().memory_bytes as f64 - CONTEXT_BYTES;
    (plan.backend.take_traffic().unwrap(), [summary.metrics["perf.peak_device_memory_bytes"], planned])
}

#[test]
fn a_step_waits_once_and_makes_so_many_launches_and_copies() {
    let sampling = (
        "scheduled sampling",
        format!("{FRACTUS} train.scheduled_sampling={{mode='replace',token_fraction=0.5}}"),
    );
    let each = methods().into_iter().chain([sampling]).map(|(name, settings)| {
        let data = "data={kind='tokens',path='@fixtures/fractus/shard.npy',seq_len=8} train={batch_size=1,accumulate=2}";
        let [short, long] = [1, 2].map(|steps| observe(&format!("{settings} {data} train.steps={steps}")).0);
        let traffic = long.beyond(short, 1);
        // Scheduled sampling copies its predictions to the host, as the tokens of each micro-batch.
        assert_eq!(traffic.waits, if name == "scheduled sampling" { 3 } else { 1 }, "{name}");
        format!("{name}: {traffic:?}\n")
    });
    insta::assert_snapshot!(String::from_iter(each));
}

#[test]
fn the_planned_memory_covers_what_the_shim_sees() {
    let each = methods().into_iter().map(|(name, settings)| {
        let data =
            "data={kind='tokens',path='@fixtures/fractus/shard.npy',seq_len=32} train={batch_size=4,steps=2}";
        let [seen, planned] = observe(&format!("{settings} {data}")).1;
        (name, seen, planned / seen)
    });
    let all = Vec::from_iter(each);
    // The estimate has an allowance for gaps between allocations, which the shim does not count.
    assert!(all.iter().all(|(.., ratio)| (1.0..1.5).contains(ratio)), "{all:#?}");
}
