//! Kills at random moments, a disk that fills, and a folder that cannot be written.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::Instant;

use crate::support::*;

/// Labelling, training, saving and exporting each take a fair part of it.
const RUN: &str = "data={kind='prompts',path='prompts.jsonl',max_new_tokens=6,temperature=1,holdout=2,order='shuffled'} \
                   train.steps=8 train.checkpoint_every=2 train.keep_checkpoints=2 train.ema.decay=0.9 \
                   eval={every=4,best={minimize='eval.loss'}}";
const SWEEP: &str = "sweep={parallel=2,grid={seed=[1,2]}}";

fn project() -> Project {
    let project = Project::new();
    project.write(
        "prompts.jsonl",
        String::from_iter((0..200).map(|n| format!("{{\"prompt\": \"What is {n}?\"}}\n"))),
    );
    project
}

/// The stages' files, and each run's losses, weights and optimizer state, by their paths.
fn contents(project: &Project) -> Vec<(String, Vec<u8>)> {
    let patterns =
        ["cache/stages/*/*.bin", "out/**/*.safetensors", "out/**/state.json", "out/**/metrics.jsonl"];
    let paths =
        patterns.into_iter().flat_map(|pattern| glob::glob(project.path(pattern).to_str().unwrap()).unwrap());
    let names =
        paths.map(|path| path.unwrap().strip_prefix(project.path("")).unwrap().to_str().unwrap().to_owned());
    let read = |name: String| match name.strip_suffix("/metrics.jsonl") {
        Some(run) => (name.clone(), serde_json::to_vec(&project.log(run)).unwrap()),
        None => (name.clone(), project.bytes(&name)),
    };
    names.map(read).collect()
}

#[track_caller]
fn assert_same(found: &Project, expected: &Project) {
    let [found, expected] = [found, expected].map(contents);
    assert!(expected.len() > 12);
    assert_eq!(
        Vec::from_iter(found.iter().map(|(name, _)| name)),
        Vec::from_iter(expected.iter().map(|(name, _)| name))
    );
    found
        .iter()
        .zip(&expected)
        .for_each(|(found, expected)| assert!(found == expected, "{} differs", found.0));
}

fn survives_kills(settings: &str, wanted: usize) {
    let (whole, start) = (project(), Instant::now());
    whole.run("out", settings);
    let (mut reach, mut kills, mut draw) = (start.elapsed() / 3, 0, 7u64);
    while kills < wanted {
        let (broken, before) = (project(), kills);
        for attempt in 1.. {
            draw = draw.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let mut child = broken.start("out", settings);
            // The waits grow, so that it ends however busy the machine becomes.
            std::thread::sleep(
                reach.mul_f64((draw >> 40) as f64 / f64::from(1 << 24) * (1.0 + f64::from(attempt) / 20.0)),
            );
            child.kill().unwrap();
            match Outcome::of(child) {
                Outcome { code: None, .. } => kills += 1,
                ended => {
                    ended.expect(0, &[]);
                    break;
                }
            }
        }
        reach /= if kills - before < 3 { 2 } else { 1 };
        assert_same(&broken, &whole);
    }
}

#[test]
fn a_run_and_a_sweep_survive_a_few_kills() {
    survives_kills(RUN, 4);
    survives_kills(&format!("{RUN} {SWEEP}"), 2);
}

#[test]
#[ignore = "slow"]
fn slow_a_run_survives_140_kills() {
    survives_kills(RUN, 140);
}

#[test]
#[ignore = "slow"]
fn slow_a_sweep_survives_60_kills() {
    survives_kills(&format!("{RUN} {SWEEP}"), 60);
}

/// A limit on the size of files fails writes as a full disk does: in a stage, the log, a checkpoint and the export.
#[test]
fn a_write_that_fails_half_way_names_its_file_and_loses_nothing() {
    let (whole, mut full) = (project(), project());
    whole.run("out", RUN);
    for blocks in [0, 2, 16, 60, 100, 160, 250] {
        full.under(&format!("trap '' XFSZ; ulimit -f {blocks}"))
            .attempt("out", RUN)
            .expect(1, &["cannot write", "free space"]);
    }
    full.under("").run("out", RUN);
    assert_same(&full, &whole);
}

#[test]
fn a_read_only_folder_is_named_and_a_finished_run_in_one_still_shows() {
    let mut project = Project::new();
    // Root may write anywhere, unless it gives that up.
    if project.path("").metadata().unwrap().uid() == 0 {
        project.launcher = "setpriv --bounding-set=-dac_override --inh-caps=-dac_override".into();
    }
    let permit = |folder: &str, mode| {
        fs::create_dir_all(project.path(folder)).unwrap();
        fs::set_permissions(project.path(folder), fs::Permissions::from_mode(mode)).unwrap();
    };
    for folder in ["cache", "out"] {
        permit(folder, 0o555);
        project.attempt("out", "").expect(1, &["cannot write", folder, "permissions"]);
        permit(folder, 0o755);
    }
    let summary = project.run("out", "").stdout;
    permit("out", 0o555);
    assert_eq!(project.run("out", "").stdout, summary);
    project.command("export out --out copy").expect(0, &[]);
    permit("out", 0o755);
}
