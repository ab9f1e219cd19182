//! What release 0.2.0 stored, frozen in `fixtures/stored/v2`, must always open, resume and reproduce.

use std::collections::BTreeMap;
use std::fs;
use std::io::Cursor;
use std::time::SystemTime;

use candle_core::quantized::gguf_file;
use candle_core::{Device, Tensor};
use serde_json::json;

use crate::hub_server::sha256;
use crate::stored::{assert_same_id_and_cached_stages, generate};
use crate::support::*;

/// The parent of `runs/finetune`.
const PARENT: &str = "results/pretrain/6ada8f63433c";
/// Each has checkpoints of steps 2 and 4.
const RUNS: [&str; 6] = ["runs/finetune", "runs/dspark", "runs/bf16", "runs/lora", "runs/whisper", PARENT];
const BEST_TRIAL: &str = "runs/sweep/trials/5d1f44586e3b";
const PAUSED_TRIAL: &str = "runs/sweep/trials/abb93350d605";

fn project() -> Project {
    let project = Project::new();
    project.remove("target");
    for shared in ["base.toml", "prompts.jsonl", "target"] {
        copy(&fixture("stored/v1").join(shared), &project.path(shared));
    }
    copy(&fixture("stored/v2"), &project.path(""));
    copy(&repository("recipes/data/voxtral_smoke/clips/0_chirp_16k.wav"), &project.path("0_chirp_16k.wav"));
    project
}

/// When each file of each cached stage was written.
fn stage_times(project: &Project) -> BTreeMap<String, SystemTime> {
    let mut times = BTreeMap::new();
    for stage in project.list("cache/stages") {
        for name in project.list(&format!("cache/stages/{stage}")).iter().filter(|name| *name != ".lock") {
            let file = format!("cache/stages/{stage}/{name}");
            let time = fs::metadata(project.path(&file)).unwrap().modified().unwrap();
            times.insert(file, time);
        }
    }
    times
}

fn flat(tensor: &Tensor) -> Vec<f64> {
    tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap().into_iter().map(f64::from).collect()
}

/// Every weight of an f32 model, in the order of the tensors' names.
fn weights(project: &Project, model: &str) -> Vec<f64> {
    project.tensors(&format!("{model}/model.safetensors")).values().flat_map(flat).collect()
}

fn gguf_tensors(bytes: Vec<u8>) -> BTreeMap<String, Vec<f64>> {
    let mut file = Cursor::new(bytes);
    let content = gguf_file::Content::read(&mut file).unwrap();
    let mut tensors = BTreeMap::new();
    for name in content.tensor_infos.keys() {
        let tensor = content.tensor(&mut file, name, &Device::Cpu).unwrap();
        tensors.insert(name.clone(), flat(&tensor.dequantize(&Device::Cpu).unwrap()));
    }
    tensors
}

/// Runs a stored recipe in its own folder. The lines logged up to step 2 must stay: they hold timings, so
/// they would change if the run started again.
#[track_caller]
fn resume_from_step_2(project: &Project, run: &str) {
    let log = format!("{run}/metrics.jsonl");
    let before = project.text(&log);
    let second_step = before.lines().filter(|line| line.contains("\"train.loss\"")).nth(1).unwrap();
    project.command(&format!("{run}/recipe.toml --out {run}")).expect(0, &[]);
    assert!(project.text(&log).contains(second_step), "{run} started again");
    assert_eq!(project.json(&format!("{run}/summary.json"))["status"], "finished", "{run}");
}

#[test]
fn finished_runs_keep_their_ids_and_export_their_weights() {
    let project = project();
    for run in RUNS {
        assert_same_id_and_cached_stages(&project, run);
        let log = project.text(&format!("{run}/metrics.jsonl"));
        project.command(&format!("{run}/recipe.toml --out {run}")).expect(0, &[]);
        assert_eq!(project.text(&format!("{run}/metrics.jsonl")), log, "{run}");
        project.command(&format!("export {run} --out exported")).expect(0, &[]);
        let stored = match run {
            "runs/whisper" => project.text("whisper.sha256")[..64].into(),
            _ => sha256(&project.bytes(&format!("{run}/model/model.safetensors"))),
        };
        assert_eq!(sha256(&project.bytes("exported/model.safetensors")), stored, "{run}");
        project.remove("exported");
    }
    for draft in ["runs/dspark/model", "runs/bf16/model"] {
        assert_eq!(generate(&project, &format!("target --draft {draft}")), [304.0; 6], "{draft}");
    }
}

#[test]
fn an_interrupted_run_resumes_to_the_weights_of_the_finished_one() {
    let project = project();
    assert_eq!(project.json("stopped/summary.json")["status"], "interrupted");
    let cached = stage_times(&project);
    resume_from_step_2(&project, "stopped");
    assert_eq!(stage_times(&project), cached);
    assert_near(&project.series("stopped", "train.loss"), &project.series("runs/long", "train.loss"), 1e-4);
    // AVX2 and AVX-512 give the same bits. Other instructions round differently.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        assert_eq!(weights(&project, "stopped/model"), weights(&project, "runs/long/model"));
    }
}

#[test]
fn checkpoints_resume_and_records_reproduce_without_computing_a_stage_again() {
    let project = project();
    let cached = stage_times(&project);
    for run in RUNS {
        let recorded = project.series(run, "train.loss");
        project.command(&format!("reproduce {run} --out again")).expect(0, &[]);
        assert_near(&project.series("again", "train.loss"), &recorded, 1e-4);
        let [old, new] = [run, "again"].map(|folder| project.json(&format!("{folder}/lock.json")));
        for field in ["id", "states", "parents"] {
            assert_eq!(new[field], old[field], "{field} of {run}");
        }
        project.remove("again");
        fs::remove_file(project.path(run).join("summary.json")).unwrap();
        project.remove(&format!("{run}/checkpoints/step-000004"));
        resume_from_step_2(&project, run);
        assert_near(&project.series(run, "train.loss"), &recorded, 1e-4);
    }
    assert_eq!(stage_times(&project), cached);
    assert_near(&[project.metric("runs/lora", "eval.twice.target_perplexity")], &[59805.4893], 1e-3);
    assert_eq!(project.metric("runs/bf16", "target.agreement"), 1.0);
}

#[test]
fn list_table_compare_and_report_show_the_stored_values() {
    let project = project();
    let listed = project.command("list runs --json").expect(0, &[]).json();
    let listed = listed.as_array().unwrap();
    let names = Vec::from_iter(listed.iter().map(|run| run["name"].as_str().unwrap()));
    assert_eq!(names, ["bf16", "dspark", "finetune", "long", "lora", "sweep", "whisper"]);
    assert!(listed.iter().all(|run| run["status"] == "finished"), "{listed:?}");
    assert_near(&[listed[1]["metrics"]["loss.confidence"].as_f64().unwrap()], &[0.555754], 1e-6);

    let table = project.command("table runs/sweep --format json").expect(0, &[]).json();
    assert_eq!(table[0]["values"], json!({ "optimizer": "adamw" }));
    assert_eq!(table[1]["values"], json!({ "optimizer": "muon" }));
    let loss = ["mean", "std", "count"].map(|key| table[0]["metrics"]["eval.loss"][key].as_f64().unwrap());
    assert_near(&loss, &[5.716209, 0.004453, 2.0], 1e-6);

    let compared = project.command("compare runs/lora runs/dspark").expect(0, &[]).stdout;
    for row in [["lora.alpha", "4.0", ""], ["model.markov_rank", "", "2"], ["eval.loss", "5.582", "5.485"]] {
        let has_row = |line: &str| row.iter().all(|cell| line.contains(cell));
        assert!(compared.lines().any(has_row), "no {row:?} in\n{compared}");
    }

    // The prompt of `samples/`, and what the model wrote after it.
    project.command(&format!("report {PARENT}")).expect(0, &[]);
    let report = project.text(&format!("{PARENT}/report.html"));
    assert!(report.contains("Twice") && report.contains("...."));
}

#[test]
fn a_sweep_keeps_its_trials_and_reproduces_and_a_paused_trial_resumes() {
    let project = project();
    let recorded = project.json("runs/sweep/sweep.json");
    let logs = || [BEST_TRIAL, PAUSED_TRIAL].map(|trial| project.text(&format!("{trial}/metrics.jsonl")));
    let before = logs();
    project.command("runs/sweep/recipe.toml --out runs/sweep").expect(0, &[]);
    assert_eq!(logs(), before);
    assert_eq!(project.json("runs/sweep/sweep.json")["ranking"], recorded["ranking"]);
    let best = project.command("plan runs/sweep/best.toml --json").expect(0, &[]).json();
    assert_eq!(best["id"], recorded["trials"][0]["id"]);

    project.command("reproduce runs/sweep --out again").expect(0, &[]);
    let again = project.json("again/sweep.json");
    for index in 0..4 {
        let trials = [&again["trials"][index], &recorded["trials"][index]];
        for field in ["id", "status", "seed", "values"] {
            assert_eq!(trials[0][field], trials[1][field], "{field} of trial {index}");
        }
        let [new, old] = trials.map(|trial| trial["metrics"]["eval.loss"].as_f64().unwrap());
        assert_near(&[new], &[old], 1e-4);
    }

    resume_from_step_2(&project, PAUSED_TRIAL);
    project.command(&format!("reproduce {PAUSED_TRIAL} --out whole")).expect(0, &[]);
    assert_near(&project.series(PAUSED_TRIAL, "train.loss"), &project.series("whole", "train.loss"), 1e-4);
}

#[test]
fn a_chain_reuses_its_parent() {
    let project = project();
    let log = project.text(&format!("{PARENT}/metrics.jsonl"));
    project.command("finetune.toml --set train.steps=3 --out shorter").expect(0, &[]);
    assert_eq!(project.json("shorter/lock.json")["parents"]["model"]["id"], "6ada8f63433c");
    assert_eq!(project.text(&format!("{PARENT}/metrics.jsonl")), log);
    let recorded = project.series("runs/finetune", "train.loss");
    assert_near(&project.series("shorter", "train.loss"), &recorded[..3], 1e-4);
}

#[test]
fn a_bundle_of_a_chain_reproduces_with_nothing_else() {
    let project = Project::new();
    copy(&fixture("stored/v2/bundle"), &project.path("bundle"));
    project.command("reproduce bundle --out again").expect(0, &[]);
    assert_near(&project.series("again", "train.loss"), &project.series("bundle", "train.loss"), 1e-4);
}

#[test]
fn an_adapter_loads_and_the_peft_and_gguf_exports_keep_their_tensors() {
    let project = project();
    let load = "small.toml --set model.source=runs/lora/adapter --set train.steps=0 --out loaded";
    project.command(load).expect(0, &[]);
    assert_near(&weights(&project, "loaded/model"), &weights(&project, "runs/lora/model"), 1e-6);
    for (adapter, flag) in [("adapter", ""), ("adapter-ema", "--ema")] {
        project.command(&format!("export runs/lora --format peft {flag} --out {adapter}")).expect(0, &[]);
        let file = format!("{adapter}/adapter_model.safetensors");
        assert!(project.bytes(&file) == project.bytes(&format!("runs/lora/{file}")), "{file} differs");
    }
    project.command("export runs/lora --format gguf --dtype f16 --out again.gguf").expect(0, &[]);
    assert_eq!(gguf_tensors(project.bytes("again.gguf")), gguf_tensors(project.bytes("lora.gguf")));
}

#[test]
fn the_split_the_lineage_and_the_location_are_read() {
    let mut project = project();
    let longer = "runs/lora/recipe.toml --from runs/lora --set train.steps=5 --out longer";
    project.command(&format!("{longer} --set data.holdout=4")).expect(2, &[]);
    project.command(longer).expect(0, &[]);
    let held_out = |run: &str| project.json(&format!("{run}/split.json"))["held_out"].take();
    assert_eq!(held_out("longer"), held_out("runs/lora"));

    project.command("merge runs/long runs/lora --out merged").expect(0, &[]);
    let [long, lora] = ["runs/long/model", "runs/lora/model"].map(|model| weights(&project, model));
    let mean = Vec::from_iter(long.iter().zip(&lora).map(|(a, b)| (a + b) / 2.0));
    assert_near(&weights(&project, "merged"), &mean, 1e-6);
    let start = |folder: &str| project.json(&format!("{folder}/lineage.json"))["start"].take();
    assert_eq!(start("merged"), start("runs/lora"));

    // The stored `.location` is `~/runs/lora`.
    project.variables.push(("HOME", project.path("").display().to_string()));
    fs::rename(project.path("runs/lora"), project.path("moved")).unwrap();
    assert_same_id_and_cached_stages(&project, "moved");
}
