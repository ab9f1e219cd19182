//! `recipes/voxtral_distill.toml` as it is shipped, against a hub on loopback.

use serde_json::json;

use crate::hub_server::Hub;
use crate::speech_files::*;
use crate::support::*;

const RECIPE: &str = "recipes/voxtral_distill.toml";
const MODEL: &str = "mistralai/Voxtral-Mini-3B-2507";
const DATASET: &str = "openslr/librispeech_asr";
const REVISION: &str = "71cacbfb7e2354c4226d01e70d77d5fca3d04ba1";
const PARQUET: &str = "clean/train.100/0000.parquet";
/// The recipe's `data.sample`.
const SAMPLE: usize = 410;

fn tones(count: usize) -> Vec<Vec<u8>> {
    Vec::from_iter((0..count).map(|index| tone(100 + 7 * index, 0.05)))
}

fn serve(clips: &[Vec<u8>]) -> (Project, Hub) {
    let mut project = Project::new();
    let hub = Hub::serve(&mut project);
    copy(&repository(RECIPE), &project.path(RECIPE));
    write_narrow_voxtral(&project, "served/model");
    project.write(&format!("served/data/{PARQUET}"), librispeech(clips));
    project.write("served/data/clean/train.100/0001.parquet", "another shard");
    hub.model(MODEL, &project.path("served/model"));
    hub.dataset_at(DATASET, REVISION, &project.path("served/data"));
    (project, hub)
}

fn large_downloads(hub: &Hub) -> Vec<String> {
    let mut names = hub.state().downloads.clone();
    names.retain(|name| name.ends_with(".safetensors") || name.ends_with(".parquet"));
    names.sort();
    names
}

fn assert_is_a_whole_run(project: &Project, hub: &Hub, run: &str, clips: usize, steps: usize) {
    assert_eq!(large_downloads(hub), [PARQUET, SHARDS[0], SHARDS[1]]);
    let labels = project.labels();
    assert_eq!(labels.len(), clips);
    let transcript = project.tensors(&labels[0])["teacher_token_ids"].flatten_all().unwrap();
    assert_eq!(json!(transcript.to_vec1::<i64>().unwrap()), json!(CHAIN[1..]));

    assert_eq!(project.series(run, "train.loss").len(), steps);
    assert_eq!(project.list(&format!("{run}/checkpoints")), [format!("step-{steps:06}")]);
    assert!(project.metric(run, "eval.acceptance_length") > 1.0);
    assert_eq!(project.json(&format!("{run}/model/config.json"))["text_config"]["num_hidden_layers"], 4);
    let card = project.text(&format!("{run}/model/README.md"));
    let command = format!("runner generate {MODEL} --draft THIS_FOLDER --draft-tokens");
    assert!(card.contains(&command) && card.contains("register_forward_pre_hook"), "{card}");
    assert!(!card.contains("--prompt") && !card.contains("vllm serve"), "{card}");

    project.write("clip.wav", tone(440, 0.1));
    let generate = format!("generate {MODEL} --draft {run}/model --audio clip.wav --json");
    assert_eq!(project.command(&generate).expect(0, &[]).json()["ids"], json!(CHAIN[1..]));
}

#[test]
#[ignore = "slow"]
fn slow_the_recipe_runs_unchanged() {
    let (project, hub) = serve(&tones(SAMPLE + 40));
    project.command(RECIPE).expect(0, &[]);
    let run = format!("results/voxtral_distill/{}", project.list("results/voxtral_distill")[0]);
    assert_is_a_whole_run(&project, &hub, &run, SAMPLE, 200);
    let losses = project.series(&run, "train.loss");
    assert!(losses[199] < losses[0], "{losses:?}");
    project.command(RECIPE).expect(0, &["already finished"]);
}

#[test]
fn the_plan_counts_what_a_shortened_run_then_downloads() {
    let (project, hub) = serve(&tones(SAMPLE + 40));
    let disk = |flags: &str| {
        let plan = project.command(&format!("plan {RECIPE} --json {flags}")).expect(0, &[]).json();
        plan["estimate"]["disk_bytes"].as_u64().unwrap() as usize
    };
    let cold = disk("");
    let label_bytes = 375 * WIDTH * 2;
    let more = disk(&format!("--set data.sample={}", SAMPLE + 10)) - cold;
    assert!((10 * label_bytes..20 * label_bytes).contains(&more), "{more}");
    assert_eq!(large_downloads(&hub), [""; 0]);

    let short = "--set data.sample=8 --set data.holdout=2 --set train.steps=3 --set train.checkpoint_every=1";
    project.command(&format!("{RECIPE} --out run {short}")).expect(0, &[]);
    assert_is_a_whole_run(&project, &hub, "run", 8, 3);
    let weights: usize = SHARDS.iter().map(|name| project.bytes(&format!("served/model/{name}")).len()).sum();
    assert_eq!(cold - disk(""), weights + project.bytes(&format!("served/data/{PARQUET}")).len());
}

#[test]
fn a_refusal_by_the_hub_points_to_the_other_speech_recipes() {
    let others = ["recipes/speech/whisper_distill.toml", "recipes/voxtral_smoke.toml"];
    for (gated, page) in [(MODEL, MODEL.into()), (DATASET, format!("datasets/{DATASET}"))] {
        let (project, hub) = serve(&tones(4));
        hub.gate(gated);
        project.command(RECIPE).expect(2, &[&page, "HF_TOKEN", others[0], others[1]]);
        assert_eq!(large_downloads(&hub), [""; 0]);
        assert!(!project.path("results").exists());
    }
    let offline = Project::new();
    copy(&repository(RECIPE), &offline.path(RECIPE));
    offline.command(RECIPE).expect(2, &["the hub is offline", others[0], others[1]]);
}

#[test]
fn bad_clips_fail_before_any_weights_are_requested() {
    let unreadable = [tones(8), vec![b"no audio".into(), b"nor this".into()]].concat();
    let long = vec![tone(200, 31.0), tone(300, 31.0)];
    for (clips, said) in [
        (unreadable, ["2 of 10 clips cannot be used", "max_failed_fraction"]),
        (long, ["758 tokens", "seq_len"]),
    ] {
        let (project, hub) = serve(&clips);
        project.command(RECIPE).expect(2, &said);
        assert_eq!(large_downloads(&hub), [PARQUET]);
        let heard = hub.state().heard.clone();
        assert!(SHARDS.iter().all(|shard| !heard.contains(shard)), "{heard}");
    }
}
