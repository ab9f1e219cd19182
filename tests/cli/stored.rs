//! What the first release stored, frozen in `fixtures/stored`, must always open, resume and reproduce.

use std::fs;

use crate::hub_server::sha256;
use crate::support::*;

const RUNS: [&str; 6] = ["pruned", "eagle_lite", "fractus", "eagle3", "dflash", "speech"];

fn project() -> Project {
    let project = Project::new();
    fs::remove_dir_all(project.path("target")).unwrap();
    copy(&fixture("stored/v1"), &project.path(""));
    copy(&fixture("stored/v1-drafts"), &project.path(""));
    copy(&repository("recipes/data/voxtral_smoke/model"), &project.path("voxtral"));
    copy(&repository("recipes/data/voxtral_smoke/clips/0_chirp_16k.wav"), &project.path("0_chirp_16k.wav"));
    project
}

/// The recipe that made a run, with the lines that the changelog gives for the defaults that have changed.
fn as_first_written(run: &str) -> String {
    let kept = if run == "pruned" { "--set data.holdout_from=end --set eval.overlap=allow" } else { "" };
    format!("{run}.toml {kept}")
}

/// Plans the stored recipe of the run in `folder`.
#[track_caller]
pub fn assert_same_id_and_cached_stages(project: &Project, folder: &str) {
    let plan = project.command(&format!("plan {folder}/recipe.toml --json")).expect(0, &[]).json();
    assert!(plan["nodes"].as_array().unwrap().iter().all(|node| node["cached"] != false), "{plan}");
    assert_eq!(plan["id"], project.json(&format!("{folder}/lock.json"))["id"], "{folder}");
}

/// The ids of a short greedy continuation.
#[track_caller]
pub fn generate(project: &Project, models: &str) -> Vec<f64> {
    let done = project.command(&format!("generate {models} --ids 5,6 --max-new-tokens 6 --json"));
    numbers(&done.expect(0, &[]).json()["ids"])
}

#[test]
fn a_run_that_kept_no_record_of_its_split_is_not_evaluated_on_what_it_trained_on() {
    let project = project();
    let longer = "--from runs/pruned --set train.steps=5 --out longer";
    project
        .command(&format!("pruned.toml {longer} --set data.holdout=4"))
        .expect(2, &["runs/pruned has trained on"]);
    project.command(&format!("pruned.toml {longer} --set data.holdout_from=end")).expect(0, &[]);
}

#[test]
fn runs_and_their_stages_open() {
    let project = project();
    let listed = project.command("list runs").expect(0, &[]).stdout;
    for run in RUNS {
        assert!(listed.contains(run), "{listed}");
        for recipe in [as_first_written(run), format!("runs/{run}/recipe.toml")] {
            project.command(&format!("{recipe} --out runs/{run}")).expect(0, &["already finished"]);
        }
        assert_same_id_and_cached_stages(&project, &format!("runs/{run}"));
        project.command(&format!("export runs/{run} --out {run}")).expect(0, &[]);
        let stored = match run {
            "speech" => project.text("speech.sha256")[..64].into(),
            _ => sha256(&project.bytes(&format!("runs/{run}/model/model.safetensors"))),
        };
        assert_eq!(sha256(&project.bytes(&format!("{run}/model.safetensors"))), stored, "{run}");
    }
    assert_eq!(generate(&project, "runs/fractus/model").len(), 6);
    let plain = generate(&project, "target");
    for draft in ["pruned", "eagle_lite", "eagle3", "dflash"] {
        assert_eq!(generate(&project, &format!("target --draft runs/{draft}/model")), plain, "{draft}");
    }
}

#[test]
fn compare_shows_the_keys_that_differ_and_the_stored_figures() {
    let compared = project().command("compare runs/pruned runs/eagle_lite runs/eagle3 runs/dflash");
    insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!("compare", compared.expect(0, &[]).stdout);
    });
}

#[test]
fn checkpoints_resume_and_records_reproduce() {
    let project = project();
    for run in RUNS {
        let (folder, recorded) =
            (format!("runs/{run}"), project.series(&format!("runs/{run}"), "train.loss"));
        assert!(
            !project
                .command(&format!("reproduce {folder}"))
                .expect(0, &[])
                .stdout
                .contains("settings differ from the record")
        );
        project.remove("results");
        fs::remove_file(project.path(&folder).join("summary.json")).unwrap();
        fs::remove_dir_all(project.path(&folder).join("checkpoints/step-000004")).unwrap();
        project.command(&format!("{folder}/recipe.toml --out {folder}")).expect(0, &["resuming from step 2"]);
        project.command(&format!("{folder}/recipe.toml --out {folder}")).expect(0, &["already finished"]);
        assert_near(&project.series(&folder, "train.loss"), &recorded, 1e-4);
    }
}

#[test]
fn a_sweep_keeps_its_finished_trials_and_runs_the_rest() {
    let project = project();
    let recorded = project.json("runs/sweep/sweep.json")["trials"].take();
    let trial = |index: usize| format!("runs/sweep/trials/{}", recorded[index]["id"].as_str().unwrap());
    let log = project.text(&format!("{}/metrics.jsonl", trial(0)));
    fs::remove_dir_all(project.path(&trial(1))).unwrap();
    project.command("sweep.toml --out runs/sweep").expect(0, &[]);
    assert_eq!(project.text(&format!("{}/metrics.jsonl", trial(0))), log);
    assert_near(
        &[project.metric(&trial(1), "train.loss")],
        &[recorded[1]["metrics"]["train.loss"].as_f64().unwrap()],
        1e-4,
    );
    project.command("plan runs/sweep/best.toml").expect(0, &[]);
}
