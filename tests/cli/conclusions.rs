//! A sweep's table says what ran, and its winner is the right one.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use crate::support::*;
use crate::sweeps::rows;

fn draft(sweep: &str) -> Project {
    let project = Project::new();
    project.write("recipe.toml", format!("{RECIPE}{sweep}"));
    project
}

/// On rows that count upwards, which a model can learn.
fn learnable(sweep: &str) -> Project {
    let project = Project::scratch(sweep);
    let counting = |first: usize| row(&Vec::from_iter((first..first + 12).map(|id| id % 50)), 1);
    project.write("rows.jsonl", String::from_iter((0..50).map(counting)));
    project
}

fn column(project: &Project, sweep: &str, name: &str) -> Vec<String> {
    rows(project, sweep).iter().map(|row| row[name].clone()).collect()
}

fn planned(project: &Project, settings: &str, axis: &str) -> Vec<Value> {
    project.plan(settings)["trials"]
        .as_array()
        .unwrap()
        .iter()
        .map(|trial| trial["values"][axis].clone())
        .collect()
}

#[test]
fn a_table_that_an_axis_removes_stays_removed() {
    let grid = "[loss.cross_entropy]\n[sweep.grid]\n'loss.kl' = [false, {}]\n'loss.kl.temperature' = [1, 2]";
    let project = draft(grid);
    project.run("sweep", "data.holdout=4");
    let table = rows(&project, "sweep");
    assert_eq!(table.len(), 3);
    for row in table {
        let distils =
            project.text(&format!("sweep/trials/{}/recipe.toml", row["trial"])).contains("[loss.kl]");
        assert_eq!(
            [row["loss.kl"] != "false", !row["loss.kl.temperature"].is_empty()],
            [distils; 2],
            "{row:?}"
        );
    }
    let project = draft(
        "[sweep.grid]\noptimizer = [{ muon = false }, { muon = {} }]\n'optimizer.muon.lr' = [0.01, 0.02]",
    );
    assert_eq!(json!(planned(&project, "", "optimizer.muon.lr")), json!([null, 0.01, 0.02]));
    let project =
        draft("[sweep.grid]\n'schedule.kind' = ['constant', 'cosine']\n'schedule.floor' = [0.1, 0.2]");
    assert_eq!(planned(&project, "", "schedule.kind").len(), 3);
    let project = draft("[sweep.grid]\n'optimizer.adamw' = [{ lr = 0.1 }]\n'optimizer.adamw.lr' = [0.2]");
    project.attempt("sweep", "").expect(2, &["another axis overrides `optimizer.adamw`"]);
}

#[test]
fn flags_pin_remove_and_replace_axes() {
    let project = draft("[sweep.grid]\n'optimizer.adamw.lr' = [1e-3, 1e-2]\n'train.batch_size' = [1, 2]");
    let rates = |settings: &str| json!(planned(&project, settings, "optimizer.adamw.lr"));
    assert_eq!(rates("optimizer.adamw.lr=0.5"), json!([0.5, 0.5]));
    assert_eq!(rates("optimizer.adamw={lr=0.5}"), json!([0.5, 0.5]));
    assert_eq!(rates("optimizer.adamw.eps=0.5"), json!([1e-3, 1e-3, 1e-2, 1e-2]));
    for key in ["sweep.grid.optimizer.adamw.lr", "sweep.grid.\"optimizer.adamw.lr\"", "sweep.grid.optimizer"]
    {
        assert_eq!(project.plan(&format!("--unset={key}"))["axes"], json!(["train.batch_size"]), "{key}");
    }
    let project = draft("[sweep.random]\ntrials = 3\n'optimizer.adamw.lr' = { uniform = [10, 20] }");
    project.write(
        "child.toml",
        "extends = 'recipe.toml'\nsweep.random.'optimizer.adamw.lr' = { log_uniform = [1e-4, 1e-3] }",
    );
    let child = project.command("plan child.toml --json").expect(0, &[]).json();
    let flagged = project.plan("sweep.random.optimizer.adamw.lr={log_uniform=[1e-4,1e-3]}");
    for plan in [child, flagged] {
        assert!(plan["trials"][2]["values"]["optimizer.adamw.lr"].as_f64().unwrap() <= 1e-3);
    }
    assert_eq!(planned(&project, "optimizer.adamw.lr=0.5", "optimizer.adamw.lr"), [0.5]);
}

#[test]
fn random_axes_give_as_many_different_trials_as_were_asked_for() {
    let drawn = |trials: usize, axis: &str, draw: &str| {
        let project = draft(&format!(
            "[sweep]\nrank = false\n[sweep.random]\ntrials = {trials}\n'{axis}' = {{ {draw} }}"
        ));
        project.write("samples.jsonl", noise_rows(0..60));
        BTreeSet::from_iter(planned(&project, "", axis).iter().map(Value::to_string))
    };
    assert_eq!(drawn(4, "seed", "choice = [1, 2, 3, 4]").len(), 4);
    let narrow = drawn(8, "schedule.floor", "uniform = [0.9999, 0.99999]");
    assert!(narrow.len() == 8 && narrow.iter().all(|value| value.len() <= 9), "{narrow:?}");
    assert!(drawn(5, "train.batch_size", "uniform = [1.5, 3.5]").iter().eq(["2", "3"]));
    assert!(
        drawn(6, "data.holdout", "uniform = [10, 40]")
            .iter()
            .all(|value| (10..=40).contains(&value.parse().unwrap()))
    );
    let project = draft("[sweep.random]\ntrials = 5\nseed = { choice = [1, 2] }");
    project.command("plan recipe.toml").expect(0, &["only 2 different combinations"]);
}

#[test]
fn tokenizers_rank_by_bits_for_each_byte() {
    let project = Project::scratch("[sweep.grid]\n'data.tokenizer' = ['char', 'target']");
    let text = "The answer is four, and the café is near the station.\n";
    project.write("text.txt", text.repeat(40));
    project.write("val.txt", text.repeat(30));
    let settings = "--unset=model.vocab_size data={kind='text',path='text.txt',seq_len=8} eval.path=val.txt";
    assert!(project.run("sweep", settings).stdout.contains("lower eval.bits_per_byte"));
    let tokenizer = tokenizers::Tokenizer::from_file(project.path("target/tokenizer.json")).unwrap();
    for row in rows(&project, "sweep") {
        let count = match row["data.tokenizer"].as_str() {
            "char" => text.chars().count(),
            _ => tokenizer.encode(text, false).unwrap().len(),
        };
        let [loss, bits] = ["eval.loss", "eval.bits_per_byte"].map(|name| row[name].parse::<f64>().unwrap());
        assert_near(
            &[bits / (loss / std::f64::consts::LN_2 * count as f64 / text.len() as f64)],
            &[1.0],
            0.01,
        );
    }
    project
        .attempt("loss", &format!("{settings} sweep.minimize=eval.loss"))
        .expect(2, &["different tokenizers", "bits_per_byte"]);
}

#[test]
fn a_goal_must_mean_the_same_in_every_trial() {
    let project = draft("[sweep.grid]\n'model.draft_vocab_size' = [2, 40, 83]");
    let goal = |settings: &str| project.plan(&format!("data.holdout=4 {settings}"))["goal"]["metric"].take();
    assert_eq!([goal(""), goal("eval.speculative={}")], ["eval.accuracy", "eval.acceptance_length"]);
    project
        .attempt("loss", "data.holdout=4 sweep.minimize=eval.loss")
        .expect(2, &["different draft vocabularies"]);
    project.run("sweep", "data.holdout=4");
    let runs =
        String::from_iter(column(&project, "sweep", "trial").iter().map(|id| format!(" sweep/trials/{id}")));
    let compared = project.command(&format!("compare{runs}")).expect(0, &[]).stdout;
    assert!(compared.contains("eval.loss *") && !compared.contains("eval.accuracy *"), "{compared}");

    let project = draft("[sweep.grid]\n'data.limit' = [8, 16]");
    project.attempt("sweep", "data.holdout=4").expect(2, &["hold out different samples", "eval.path"]);
    assert!(project.run("sweep", "data.holdout=4 sweep.rank=false").stdout.contains("not ranked"));
    assert!(!project.path("sweep/best.toml").exists());
    project.write("val.jsonl", noise_rows(0..4));
    project.run("fair", "eval.path=val.jsonl");
}

#[test]
fn the_held_out_loss_does_not_weigh_slots() {
    let project = draft("[sweep.grid]\n'model.slot_decay_gamma' = [0.2, 20]");
    let model = "prune=false --unset=model.trainable model={kind='dflash',num_hidden_layers=1,block_size=4}";
    project.run("sweep", &format!("{model} train.steps=0 data.holdout=4"));
    let losses = column(&project, "sweep", "eval.loss");
    assert!(losses.len() == 2 && losses[0] == losses[1], "{losses:?}");
}

#[test]
fn other_inputs_are_another_sweep_and_finished_trials_stay_listed() {
    let project = learnable("[sweep.grid]\n'optimizer.adamw.lr' = [1e-5, 1e-4, 1e-2]");
    let id = project.plan("")["id"].take();
    project.run("sweep", "");
    for _ in 0..2 {
        let fewer = project.run("sweep", "sweep.grid.optimizer.adamw.lr=[1e-5]").stdout;
        assert_eq!(fewer.matches("better than the best above").count(), 2, "{fewer}");
        assert!(
            project.text("sweep/best.toml").contains("lr = 0.00001")
                && project.text("sweep/sweep.md").contains("`0.01`")
        );
    }
    project.write("rows.jsonl", noise_rows(0..9));
    assert_ne!(project.plan("")["id"], id);
    project.attempt("sweep", "").expect(2, &["a different sweep"]);
}

#[test]
fn no_trial_runs_on_data_that_was_replaced() {
    let project = learnable("[sweep.grid]\nseed = [1, 2]");
    let original = project.bytes("rows.jsonl");
    let first =
        format!("sweep/trials/{}", project.plan("train.steps=400")["trials"][0]["id"].as_str().unwrap());
    let mut child = project.start("sweep", "train.steps=400");
    wait_for(&mut child, || project.logged_lines(&first) > 0);
    project.write("rows.jsonl", noise_rows(0..40));
    Outcome::of(child).expect(1, &["inputs have changed"]);
    project.write("rows.jsonl", original);
    project.run("sweep", "train.steps=400");
    assert!(column(&project, "sweep", "train.loss").iter().all(|loss| loss.parse::<f64>().unwrap() < 0.1));
}

#[test]
fn a_seed_without_a_finite_score_fails_its_combination() {
    let project = learnable("[sweep]\nseeds = 2\n[sweep.grid]\n'optimizer.adamw.lr' = [1e-2, 1e-4]");
    project.run("sweep", "");
    let winner = format!("sweep/trials/{}/summary.json", column(&project, "sweep", "trial")[0]);
    project.edit_json(&winner, |summary| {
        _ = summary["metrics"].as_object_mut().unwrap().remove("train.loss_smoothed")
    });
    assert!(project.attempt("sweep", "").expect(1, &[]).stdout.contains("not finite"));
    assert!(project.text("sweep/best.toml").contains("lr = 0.0001"));
}

const HALVING: &str = "sweep.halving.min_steps = 2\n";

#[test]
fn halving_refuses_what_it_cannot_tell_apart_and_merges_what_is_one_run() {
    let project = learnable(HALVING);
    for axis in ["train.steps=[20,200]", "train.epochs=[1,2]"] {
        project.attempt("sweep", &format!("sweep.grid.{axis}")).expect(2, &["halving cannot tell"]);
    }
    let late = "train.steps=12 schedule.kind=wsd sweep.grid.schedule.floor=[0.1,0.2]";
    project.attempt("sweep", late).expect(2, &["halving cannot tell"]);
    project.run("sweep", "sweep.grid={'train.clip_norm'=[1,1.0],'optimizer.adamw.lr'=[1e-2,1e-4]}");
    assert_eq!(column(&project, "sweep", "status"), ["finished", "stopped"]);
    // The averages do not reach the goal, so no pause can choose.
    assert!(project.run("tie", "sweep.grid.train.ema.decay=[0.5,0.9]").stdout.contains("2 finished"));
}

#[test]
fn the_runner_up_goes_on_when_the_survivor_diverges() {
    let project = learnable("sweep.halving.min_steps = 3\nsweep.grid.'optimizer.sgd.lr' = [0.3, 300]");
    let settings = "optimizer.adamw=false train={steps=400,clip_norm=false} schedule.warmup_steps=400";
    project.attempt("sweep", settings).expect(1, &["non-finite"]);
    assert_eq!(column(&project, "sweep", "status"), ["finished", "failed"]);
    let failed = format!("sweep/trials/{}", column(&project, "sweep", "trial")[1]);
    assert!(project.logged_lines(&failed) > 3 && project.text("sweep/best.toml").contains("lr = 0.3"));
}

fn ranking(project: &Project, sweep: &str) -> Value {
    let columns = ["trial", "status", "steps", "optimizer.adamw.lr", "eval.loss"]
        .map(|name| column(project, sweep, name));
    json!([columns, project.text(&format!("{sweep}/best.toml"))])
}

proptest! {
    #![proptest_config(Config { cases: 5, rng_seed: RngSeed::Fixed(3), failure_persistence: None, max_shrink_iters: 0, ..Config::default() })]

    #[test]
    fn the_ranking_depends_on_the_recipe_alone(
        rates in Just(vec![0.0, 1e-4, 1e-3, 1e-2, 3e-2, 0.3]).prop_shuffle(),
        history in prop::collection::vec((0..6usize, 1..4usize, 1..3usize, prop::option::of(0..300u64)), 1..4),
        halves in prop::bool::weighted(0.8),
    ) {
        let project = learnable(if halves { HALVING } else { "" });
        let settings = |rates: &[f64], seeds: usize| {
            let rates = format!("{rates:?}").replace(' ', "");
            format!("data.holdout=4 train.steps=12 sweep.parallel=2 sweep.seeds={seeds} sweep.grid.optimizer.adamw.lr={rates}")
        };
        for (first, count, seeds, stop_after) in history {
            let child = project.start("grown", &settings(&rates[first..6.min(first + count)], seeds));
            if let Some(milliseconds) = stop_after {
                std::thread::sleep(std::time::Duration::from_millis(milliseconds));
                signal(&child, "TERM");
            }
            Outcome::of(child);
        }
        project.run("grown", &settings(&rates, 1));
        project.run("fresh", &settings(&Vec::from_iter(rates.iter().copied().rev()), 1));
        prop_assert_eq!(ranking(&project, "grown"), ranking(&project, "fresh"));
    }
}
