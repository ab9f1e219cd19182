//! Stops, crashes and damage lose nothing.

use std::fs;

use crate::support::*;

const LONG: &str = "train.steps=400 train.checkpoint_every=7 train.keep_checkpoints=2 train.log_every=1000 data.order=shuffled \
                    data.holdout=3 eval.every=10 eval.best.minimize=eval.loss loss.cross_entropy.target_label_fraction=0.5";

#[test]
fn kills_at_any_moment_end_in_the_same_bytes() {
    let project = Project::new();
    project.run("whole", LONG);
    let mut kills = 0;
    for lines in (0..441).step_by(19).chain([441, 441, 441]) {
        let mut child = project.start("broken", LONG);
        wait_for(&mut child, || project.logged_lines("broken") >= lines);
        std::thread::sleep(std::time::Duration::from_micros(lines as u64 * 7919 % 6000));
        child.kill().unwrap();
        kills += usize::from(Outcome::of(child).code.is_none());
    }
    assert!(kills > 5);
    project.run("broken", LONG);
    project.assert_same_run("whole", "broken");
    assert_eq!(project.list("broken/checkpoints"), ["best", "step-000399", "step-000400"]);
    for file in ["best/state.json", "step-000400/state.json"] {
        assert_eq!(
            project.text(&format!("broken/checkpoints/{file}")),
            project.text(&format!("whole/checkpoints/{file}"))
        );
    }
}

#[test]
fn signals_save_and_stop_and_a_folder_has_one_owner() {
    let project = Project::new();
    let settings = "train.steps=1000000 train.checkpoint_every=1000000 train.log_every=1000000 schedule.kind=constant data.order=shuffled";
    for (name, code) in [("INT", 130), ("TERM", 143)] {
        let (lines, mut child) = (project.logged_lines("run"), project.start("run", settings));
        wait_for(&mut child, || project.logged_lines("run") > lines + 5);
        project.attempt("run", settings).expect(1, &["another process"]);
        signal(&child, name);
        Outcome::of(child).expect(code, &["same command"]);
        let steps = project.logged_lines("run");
        assert_eq!(project.list("run/checkpoints").pop().unwrap(), format!("step-{steps:06}"));
        assert_eq!(project.json("run/summary.json")["status"], "interrupted");
    }
    project.run("whole", &format!("{settings} train.steps={}", project.logged_lines("run")));
    assert_eq!(project.log("run"), project.log("whole"));
}

#[test]
fn a_damaged_checkpoint_falls_back_to_the_one_before() {
    let project = Project::new();
    project.run("whole", "train.checkpoint_every=4");
    for (index, file) in
        ["weights.safetensors", "optimizer.safetensors", "state.json", "state.json"].into_iter().enumerate()
    {
        let run = format!("run{index}");
        copy(&project.path("whole"), &project.path(&run));
        fs::remove_file(project.path(&run).join("summary.json")).unwrap();
        let file = format!("{run}/checkpoints/step-000010/{file}");
        match index {
            3 => {
                project.edit_json(&file, |state| state["state"]["progress"]["position"]["offset"] = 0.into())
            }
            _ => project.halve(&file),
        }
        project.attempt(&run, "").expect(0, &["step-000010 is damaged", "resuming from step 8"]);
        project.assert_same_run("whole", &run);
    }
}

#[test]
#[ignore = "slow"]
fn slow_a_resume_at_the_last_step_keeps_the_optimizer_in_the_best() {
    let project = Project::new();
    let settings =
        "eval.path=samples.jsonl eval.overlap=allow eval.batches=2000 eval.best.minimize=eval.loss";
    project.run("whole", settings);
    let mut child = project.start("run", settings);
    wait_for(&mut child, || project.logged_lines("run") >= 11);
    signal(&child, "INT");
    Outcome::of(child).expect(130, &[]);
    project.run("run", settings);
    let best = |run: &str| project.bytes(&format!("{run}/checkpoints/best/optimizer.safetensors"));
    assert!(best("run") == best("whole"));
}

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let project = Project::new();
    project.run("run", "");
    fs::remove_file(project.path("run/summary.json")).unwrap();
    project.edit_json("run/checkpoints/step-000010/state.json", |state| state["format"] = 99.into());
    project.attempt("run", "").expect(2, &["state.json has format 99", "upgrade"]);
    assert_eq!(project.logged_lines("run"), 10);
}

#[test]
fn a_non_finite_loss_names_its_step_and_keeps_the_checkpoint() {
    let project = Project::new();
    let settings = "optimizer.adamw.lr=1e30 train.checkpoint_every=1";
    project.attempt("run", settings).expect(1, &["non-finite at step 2", "step-000001"]);
    assert_eq!(project.list("run/checkpoints"), ["step-000001"]);
    assert_eq!(project.json("run/summary.json")["status"], "failed");
    project.attempt("rare", "optimizer.adamw.lr=1e30").expect(1, &["non-finite at step 3", "NaN"]);
    assert!(!project.path("rare/model").exists());
}

#[test]
fn from_continues_with_the_optimizer_and_the_data_position() {
    let project = Project::new();
    let settings = "schedule.kind=constant data.order=shuffled";
    project.run("whole", settings);
    project.run("short", &format!("{settings} train.steps=6 train.checkpoint_every=3"));
    project.run("longer", &format!("{settings} --from=short/checkpoints/step-000003"));
    assert_eq!(project.log("longer"), project.log("whole")[3..]);
    assert!(
        project.bytes("longer/model/model.safetensors") == project.bytes("whole/model/model.safetensors")
    );
    project.command("longer/recipe.toml --out longer").expect(0, &["already finished"]);
    project.run("judged", "--from=whole train.steps=0 data.holdout=2 eval.overlap=allow");
    assert!(
        project.bytes("judged/model/model.safetensors") == project.bytes("whole/model/model.safetensors")
    );

    project.attempt("bad", "--from=short train.steps=6").expect(2, &["at step 6, which leaves none"]);
    project.attempt("bad", "--from=short prune.keep_layers=[1,2]").expect(2, &["keeps the layers [0, 3]"]);
    project
        .attempt("bad", "--from=short --unset=model.trainable")
        .expect(2, &["embed_tokens.weight is trainable in only one"]);
    project.attempt("bad", "--from=target").expect(2, &["neither a checkpoint"]);
    assert!(!project.path("bad").exists());
}

#[test]
fn a_folder_holds_one_run() {
    let project = Project::new();
    let first = project.run("run", "");
    let log = project.text("run/metrics.jsonl");
    let again = project.attempt("run", "train.threads=1 name=other").expect(0, &["already finished"]);
    assert_eq!(again.stdout, first.stdout);
    project.command("run/recipe.toml --out run").expect(0, &["already finished"]);
    project.attempt("run", "seed=1").expect(2, &["holds a different run"]);
    project.write("samples.jsonl", project.text("samples.jsonl").repeat(2));
    project.attempt("run", "").expect(2, &["holds a different run"]);
    project.attempt(".", "").expect(2, &["would overwrite its recipe.toml"]);
    assert_eq!(project.text("run/metrics.jsonl"), log);
}

#[test]
#[ignore = "slow"]
fn slow_labelling_resumes_after_a_kill() {
    let [whole, broken] = [Project::new(), Project::new()];
    let settings = "data.kind=prompts data.path=prompts.jsonl data.max_new_tokens=40 data.temperature=1 data.seq_len=200";
    for project in [&whole, &broken] {
        project.write(
            "prompts.jsonl",
            (0..1500).map(|n| format!("{{\"prompt\": \"What is {n}?\"}}\n")).collect::<String>(),
        );
    }
    whole.run("run", settings);
    let file =
        |project: &Project, name: &str| format!("{}/{name}", project.stage("answer").unwrap_or_default());
    let mut child = broken.start("run", settings);
    let rows = || {
        serde_json::from_slice::<serde_json::Value>(
            &fs::read(broken.path(&file(&broken, "state.json"))).ok()?,
        )
        .ok()?["counts"]["rows"]
            .as_u64()
    };
    wait_for(&mut child, || broken.stage("answer").is_some() && rows() > Some(0));
    child.kill().unwrap();
    assert!(Outcome::of(child).code.is_none() && rows() < Some(1500));
    broken.run("run", settings);
    assert_eq!(broken.text(&file(&broken, "state.json")), whole.text(&file(&whole, "state.json")));
    assert_eq!(broken.log("run"), whole.log("run"));
}

#[test]
fn damaged_answers_are_made_again() {
    let project = Project::new();
    let settings = "data.kind=prompts data.path=prompts.jsonl data.max_new_tokens=8 data.temperature=1";
    project.write(
        "prompts.jsonl",
        String::from_iter((0..40).map(|n| format!("{{\"prompt\": \"What is {n}?\"}}\n"))),
    );
    project.run("run", settings);
    project.halve(&format!("{}/tokens.bin", project.stage("answer").unwrap()));
    project.attempt("again", settings).expect(0, &["is damaged, and will be rebuilt"]);
    project.assert_same_run("run", "again");
}

#[test]
fn a_resume_removes_the_checkpoints_that_a_kill_left_over() {
    let project = Project::new();
    project.run("run", "train.checkpoint_every=4");
    fs::remove_file(project.path("run/summary.json")).unwrap();
    project.attempt("run", "train.keep_checkpoints=2").expect(0, &["resuming from step 10"]);
    assert_eq!(project.list("run/checkpoints"), ["step-000008", "step-000010"]);
}
