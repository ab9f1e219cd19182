//! An input is what was hashed, from the first byte read to the last.

use std::fs::{self, File};

use crate::hub_server::{Fault, Hub};
use crate::support::*;

#[test]
fn the_cache_never_holds_rows_that_were_edited_while_it_was_filled() {
    let project = Project::scratch("");
    let second = noise_rows(0..8);
    project.write("data/0.jsonl", noise_rows(8..9).repeat(60_000));
    project.write("data/1.jsonl", &second);
    let mut child = project.start("run", "data.path=data");
    wait_for(&mut child, || project.stage("tokenize").is_some());
    project.write("data/1.jsonl", noise_rows(100..130));
    Outcome::of(child).expect(1, &["1.jsonl has changed since it was hashed"]);
    project.write("data/1.jsonl", second);
    project.run("run", "data.path=data");
    assert_eq!(project.json("run/split.json")["training_samples"], 60_008);
}

#[test]
fn a_token_file_that_changes_or_goes_saves_the_run_first() {
    let project = Project::scratch("");
    let original = fs::read(fixture("pretraining/train.bin")).unwrap();
    let stream = "model.vocab_size=320 data={kind='tokens',path='ids.bin',seq_len=8}";
    for (run, replacement) in [("replaced", Some(vec![0; original.len()])), ("removed", None)] {
        project.write("ids.bin", &original);
        let child = project.start_endless(run, stream);
        match replacement {
            Some(bytes) => project.write("ids.bin", bytes),
            None => fs::remove_file(project.path("ids.bin")).unwrap(),
        }
        let outcome = Outcome::of(child);
        assert!(outcome.code != Some(0) && outcome.stderr.contains("ids.bin"), "{outcome:?}");
        let steps = project.logged_lines(run);
        assert_eq!(project.list(&format!("{run}/checkpoints")), [format!("step-{steps:06}")]);
        project.write("ids.bin", &original);
        project.run(&format!("{run}-whole"), &format!("{stream} train.steps={steps}"));
        let weights =
            |run: &str| project.bytes(&format!("{run}/checkpoints/step-{steps:06}/weights.safetensors"));
        assert!(weights(run) == weights(&format!("{run}-whole")));
    }
}

#[test]
fn a_target_that_is_replaced_is_not_evaluated_against() {
    let project = Project::new();
    let child = project.start_endless("run", "data.holdout=2 eval.every=200");
    project
        .edit_tensor("target/model.safetensors", "model.layers.1.mlp.up_proj.weight", |weight| weight * 2.0);
    let outcome = Outcome::of(child).expect(1, &["model.safetensors has changed since it was hashed"]);
    assert_eq!(project.list("run/checkpoints").len(), 1, "{outcome:?}");
}

#[test]
fn a_file_of_the_same_size_and_time_is_hashed_again() {
    let project = Project::scratch("");
    let id = |fill: u8| {
        project.write("ids.bin", [fill, 0].repeat(1 << 20));
        File::options()
            .append(true)
            .open(project.path("ids.bin"))
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH)
            .unwrap();
        std::thread::sleep(std::time::Duration::from_millis(50));
        project.plan("data={kind='tokens',path='ids.bin',seq_len=8}")["id"].take()
    };
    assert_ne!(id(1), id(2));
}

#[test]
fn a_run_keeps_its_id_and_its_files_while_the_hub_is_away() {
    let mut project = Project::new();
    let hub = Hub::serve(&mut project);
    hub.model("owner/tiny", &fixture("models/llama"));
    let child = project.start_endless("run", "target.source=owner/tiny");
    signal(&child, "TERM");
    Outcome::of(child).expect(143, &[]);
    let id = project.json("run/lock.json")["id"].take();
    hub.state().fault = Some((".", Fault::Status(503), usize::MAX));
    assert_eq!(project.plan("target.source=owner/tiny train.steps=1000000")["id"], id);
    project.attempt("short", "target.source=owner/tiny").expect(0, &["using the cached copy"]);
    assert!(project.path("short/model/tokenizer.json").exists());
    let snapshot = format!("hub/hub/models--owner--tiny/snapshots/{}", crate::hub_server::COMMIT);
    fs::remove_file(project.path(&snapshot).join("tokenizer.json")).unwrap();
    project.attempt("lacking", "target.source=owner/tiny").expect(2, &["tokenizer.json of owner/tiny"]);
}

#[test]
fn a_clip_that_could_not_be_read_is_tried_again() {
    let project = Project::new();
    copy(&fixture("whisper/model"), &project.path("whisper"));
    copy(&fixture("audio/loose"), &project.path("clips"));
    let settings = "target.source=whisper --unset=data.seq_len data={kind='audio',path='clips',max_new_tokens=4,limit=3}";
    project.run("whole", settings);
    // As a failure to read the second clip leaves the cache.
    let stage = project.stage("transcribe").unwrap();
    project.edit_json(&format!("{stage}/receipt-000000.json"), |receipt| receipt["sha256"][1] = ().into());
    fs::remove_file(project.path(&stage).join("000001.safetensors")).unwrap();
    assert!(!project.run("again", settings).stderr.contains("skipped"));
    project.assert_same_run("whole", "again");
}
