//! Sweeps, and the commands and pages that show results.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::refusals::Refusals;
use crate::support::*;

const GRID: &str = r#"
[sweep.grid]
"prune.keep_layers" = [[0, 3], [1, 2]]
optimizer.adamw.lr = [1e-3, 3e-3, 1e-2]
"#;

fn project(sweep: &str) -> Project {
    let project = Project::new();
    project.write("recipe.toml", format!("{RECIPE}{sweep}"));
    project
}

pub fn rows(project: &Project, sweep: &str) -> Vec<BTreeMap<String, String>> {
    csv::Reader::from_path(project.path(sweep).join("sweep.csv"))
        .unwrap()
        .deserialize()
        .map(Result::unwrap)
        .collect()
}

fn trials(project: &Project, settings: &str) -> Vec<Value> {
    project.command(&format!("plan recipe.toml --json {settings}")).expect(0, &[]).json()["trials"]
        .as_array()
        .unwrap()
        .clone()
}

fn folder(sweep: &str, trial: &Value) -> String {
    format!("{sweep}/trials/{}", trial["id"].as_str().unwrap())
}

#[test]
fn a_grid_ranks_ordinary_runs_and_a_new_value_runs_only_the_new_trials() {
    let project = project(GRID);
    let outcome = project.run("sweep", "sweep.parallel=2 data.holdout=4");
    assert!(outcome.stdout.contains("6 finished") && outcome.stdout.contains("higher eval.accuracy"));
    let table = rows(&project, "sweep");
    assert!(
        table.len() == 6 && table.iter().map(|row| -row["eval.accuracy"].parse::<f64>().unwrap()).is_sorted()
    );
    let best = format!("sweep/trials/{}", table[0]["trial"]);
    project.command("sweep/best.toml --out best").expect(0, &[]);
    project.assert_same_run("best", &best);
    assert!(project.text("sweep/sweep.md").contains(&table[0]["trial"]));

    let wider = "data.holdout=4 sweep.grid.\"optimizer.adamw.lr\"=[1e-3,3e-3,1e-2,2e-2]";
    let logs = || {
        Vec::from_iter(
            table.iter().map(|row| project.text(&format!("sweep/trials/{}/stderr.log", row["trial"]))),
        )
    };
    let before = logs();
    assert_eq!(project.run("sweep", wider).stderr.matches("after 10 steps").count(), 2);
    assert!(rows(&project, "sweep").len() == 8 && logs() == before);
    project.attempt("sweep", "train.steps=9").expect(2, &["a different sweep"]);
    project.attempt("sweep", "sweep=false").expect(2, &["holds a sweep"]);
    project.attempt("best", "").expect(2, &["holds a run"]);
}

#[test]
#[ignore = "slow"]
fn slow_a_killed_sweep_takes_its_trials_along_and_resumes() {
    let project = project(GRID);
    let settings = "train.steps=300 train.checkpoint_every=20";
    let all =
        Vec::from_iter(trials(&project, "--set train.steps=300").iter().map(|trial| folder("sweep", trial)));
    let mut child = project.start("sweep", settings);
    wait_for(&mut child, || project.path(&all[3]).join("checkpoints/step-000020").exists());
    child.kill().unwrap();
    child.wait().unwrap();
    let lock = std::fs::File::open(project.path(&all[3]).join(".lock")).unwrap();
    lock.lock().unwrap();
    drop(lock);
    assert!(
        project.logged_lines(&all[3]) < 300 && project.command("list sweep/trials").stdout.contains("killed")
    );

    let summaries =
        || Vec::from_iter(all[..3].iter().map(|trial| project.bytes(&format!("{trial}/summary.json"))));
    let before = summaries();
    project.run("sweep", settings);
    assert!(
        summaries() == before
            && project.text(&format!("{}/stderr.log", all[3])).contains("resuming from step")
    );
    assert!(rows(&project, "sweep").iter().map(|row| row["status"].as_str()).eq(["finished"; 6]));
    project.run("alone", &format!("{settings} sweep=false prune.keep_layers=[1,2]"));
    project.assert_same_run("alone", &all[3]);
}

#[test]
fn a_signal_saves_the_running_trial() {
    let project = project(GRID);
    let first = folder("sweep", &trials(&project, "--set train.steps=99999")[0]);
    let mut child = project.start("sweep", "train.steps=99999 train.checkpoint_every=99999");
    wait_for(&mut child, || project.logged_lines(&first) > 2);
    signal(&child, "TERM");
    Outcome::of(child).expect(143, &[]);
    assert_eq!(project.list(&format!("{first}/checkpoints")).len(), 1);
    assert_eq!(rows(&project, "sweep")[0]["status"], "interrupted");
}

#[test]
fn a_diverged_trial_is_a_row_with_its_reason() {
    let project = project("[sweep.grid]\n'optimizer.adamw.lr' = [1e30, 1e-3]");
    project.attempt("sweep", "").expect(1, &["failed: training became non-finite"]);
    let table = rows(&project, "sweep");
    assert_eq!([&table[0]["status"], &table[1]["status"]], ["finished", "failed"]);
    assert!(table[1]["reason"].contains("non-finite"));
    let missing = "sweep.grid.\"optimizer.adamw.lr\"=[1e-3] expect.\"train.loss\"={value=0,tolerance=0}";
    assert!(project.attempt("sweep", missing).expect(3, &[]).stdout.contains("missed 1"));
    project.attempt("sweep", "sweep.grid.\"optimizer.adamw.lr\"=[1e30]").expect(1, &[]);
    assert!(!project.path("sweep/best.toml").exists());
}

#[test]
fn parallel_trials_label_their_data_once_and_seeds_give_a_mean_and_a_spread() {
    let project =
        project("[sweep]\nseeds = 2\nparallel = 4\n[sweep.grid]\n'optimizer.adamw.lr' = [1e-3, 1e-2]");
    project.write(
        "prompts.jsonl",
        (0..12).map(|number| format!("{{\"prompt\": \"question {number}\"}}\n")).collect::<String>(),
    );
    let outcome = project.run(
        "sweep",
        "data={kind='prompts',path='prompts.jsonl',max_new_tokens=8,order='shuffled'} train.steps=2",
    );
    assert_eq!(project.list("cache/stages").iter().filter(|stage| stage.starts_with("answer")).count(), 1);
    let sweep = project.json("sweep/sweep.json");
    let [a, b] = [0, 1].map(|seed| {
        let trial = &sweep["trials"][sweep["ranking"][0]["trials"][seed].as_u64().unwrap() as usize];
        assert_eq!(trial["seed"], seed);
        trial["metrics"]["train.loss_smoothed"].as_f64().unwrap()
    });
    let score = &sweep["ranking"][0]["score"];
    assert_near(
        &numbers(&json!([score["mean"], score["deviation"]])),
        &[(a + b) / 2.0, (a - b).abs() / 2f64.sqrt()],
        1e-12,
    );
    assert!(a != b && outcome.stdout.contains(" ± "));
}

#[test]
fn halving_promotes_the_best_and_leaves_no_trace_in_them() {
    let project =
        project("[sweep.grid]\n'optimizer.adamw.lr' = [0, 1e-5, 1e-4, 3e-3]\n[sweep.halving]\nmin_steps = 3");
    let settings = "eval.path=samples.jsonl eval.overlap=allow sweep.minimize=eval.loss eval.every=4 train.ema.decay=0.5";
    for _ in 0..2 {
        project.run("sweep", settings);
        let table = rows(&project, "sweep");
        let column = |name: &str| Vec::from_iter(table.iter().map(|row| row[name].clone()));
        assert_eq!(column("optimizer.adamw.lr"), ["0.003", "0.0001", "0.00001", "0"]);
        assert_eq!(
            [column("steps"), column("status")],
            [["10", "6", "3", "3"], ["finished", "stopped", "stopped", "stopped"]]
        );
    }
    project.run("alone", &format!("{settings} sweep=false"));
    project.assert_same_run("alone", &format!("sweep/trials/{}", rows(&project, "sweep")[0]["trial"]));
}

#[test]
fn a_pause_is_judged_by_the_best_evaluation_if_that_is_the_product() {
    let project = project("[sweep.grid]\n'optimizer.adamw.lr' = [3e-3, 10]\n[sweep.halving]\nmin_steps = 5");
    project.run("sweep", "sweep.minimize=eval.loss eval={path='samples.jsonl',overlap='allow',every=2,best={minimize='eval.loss'}}");
    let stopped = rows(&project, "sweep").remove(1);
    let logged = project.series(&format!("sweep/trials/{}", stopped["trial"]), "eval.loss");
    assert!(logged[2] > logged[0] && stopped["eval.loss"].parse() == Ok(logged[0]), "{logged:?}");
}

#[test]
fn axes_hold_whole_tables_and_paths_move_together_and_are_excluded() {
    let project = Project::new();
    let sweep = r#"
extends = "../recipe.toml"
unset = ["prune", "model", "optimizer"]
sweep.rank = false
sweep.exclude = [{ model = { kind = "dflash" }, optimizer.adamw.lr = 1 }]
sweep.grid = { model = [{ kind = "dflash" }, { kind = "eagle3" }], "data.path" = ["../samples.jsonl"] }
sweep.zip = { "optimizer.adamw.lr" = [1.0, 2.0], "train.steps" = [3, 4] }
"#;
    project.write("sweeps/kinds.toml", sweep);
    let plan = project.command("plan sweeps/kinds.toml --json").expect(0, &[]).json();
    let each = plan["trials"]
        .as_array()
        .unwrap()
        .iter()
        .map(|trial| json!([trial["values"]["model"]["kind"], trial["estimate"]["steps"]]));
    assert_eq!(Value::from_iter(each), json!([["dflash", 4], ["eagle3", 3], ["eagle3", 4]]));
    assert_eq!(plan["estimate"]["steps"], 11);
    assert!(
        project.command("plan sweeps/kinds.toml").stdout.contains("in total")
            && !project.path("results").exists()
    );
}

#[test]
fn a_bad_sweep_is_refused_before_any_trial() {
    let wide = format!("{:?}", Vec::from_iter(1..=100));
    let mut refusals = Refusals::default();
    for (sweep, phrases) in [
        ("grid.'train.stesp' = [1]", ["train.stesp", "`steps`"]),
        ("grid.'train.steps' = [1, 'many']", ["whole number", "many"]),
        ("grid.'train.steps' = 3", ["must be a list", "recipe.toml"]),
        (
            "grid.'prune.keep_layers' = [[0], [9]]",
            ["in the trial with prune.keep_layers = [9]", "no layer 9"],
        ),
        ("grid.'data.holdout' = [1, 16]", ["data.holdout = 16", "leaves none"]),
        ("grid.name = ['a']", ["`name` cannot be an axis", "recipe.toml"]),
        ("zip = { seed = [1, 2], 'train.steps' = [1] }", ["has 1 values", "as many"]),
        ("seeds = 2\ngrid.seed = [1]", ["`seed` is swept twice", "keep one"]),
        ("seeds = 2\nminimize = 'train.los'", ["no `train.los`", "`train.loss`"]),
        ("grid.seed = [1]\nexclude = [{ seed = 2 }]", ["matches no trial", "`seed`"]),
        ("random.'optimizer.adamw.lr' = { log_uniform = [0, 1] }", ["positive", "log_uniform"]),
        ("random.'optimizer.adamw.lr' = { normal = [0, 1] }", ["needs a distribution", "choice"]),
        ("parallel = 2", ["no axis", "[sweep.grid]"]),
        (&format!("grid = {{ seed = {wide}, 'train.steps' = {wide} }}"), ["limit of 4096", "[sweep.random]"]),
    ] {
        let project = project(&format!("[sweep]\n{sweep}"));
        refusals.add(&project, sweep, project.attempt("sweep", "").expect(2, &phrases));
        assert!(!project.path("sweep").exists(), "{sweep}");
    }
    refusals.assert_snapshot("sweeps");
}

#[test]
fn users_text_stays_text_in_the_pages_and_the_csv() {
    let project = project("");
    let names = ["=cmd|'x'.jsonl", "<script>alert(\"x\")<.jsonl"];
    names.iter().enumerate().for_each(|(index, name)| {
        project.write(name, project.text("samples.jsonl") + &"\n".repeat(index + 1))
    });
    let top = "name = '<script>x'\ndescription = '</pre><script>y'\n";
    project.write("recipe.toml", format!("{top}{RECIPE}[sweep.grid]\n'data.path' = {}", json!(names)));
    project.run("sweep", "sweep.rank=false");
    let mut paths = Vec::from_iter(rows(&project, "sweep").iter().map(|row| row["data.path"].clone()));
    paths.sort();
    assert_eq!(paths, [&format!("'{}", names[0]), names[1]]);
    let own = format!("sweep/trials/{}/report.html", project.list("sweep/trials")[0]);
    for (page, scripts) in [(project.text("sweep/report.html"), 1), (project.text(&own), 0)] {
        assert!(
            page.matches("<script>").count() == scripts
                && page.contains("&lt;script&gt;x")
                && page.contains("<svg")
        );
        assert!(!page.contains("src="));
    }
}

#[test]
fn compare_list_and_cache_show_what_runs_left() {
    let project = Project::new();
    project.run("results/a", "");
    project.run("results/deep/b", "optimizer.adamw.lr=0.01");
    let compared = project.command("compare results/a results/deep/b").expect(0, &[]).stdout;
    assert!(
        compared.contains("optimizer.adamw.lr")
            && compared.contains("train.loss")
            && !compared.contains("data.path")
    );
    project.command("compare results/a target").expect(2, &["not a run folder"]);
    assert_eq!(project.command("list").stdout.matches("finished").count(), 2);
    assert!(project.command("cache").stdout.contains("tokenize-"));
    project.command("cache clear answer").expect(2, &["no stage"]);
    assert!(
        project.command("cache clear").stdout.contains("removed 1")
            && project.list("cache/stages").is_empty()
    );
}

#[test]
fn a_run_that_cannot_fit_is_stopped_with_the_keys_to_change() {
    let project = Project::new();
    let huge = "data={kind='random',seq_len=200000} --unset=data.path train.batch_size=100000";
    project.attempt("run", huge).expect(2, &["of memory", "train.batch_size", "train.recompute", "--force"]);
    assert!(!project.path("run").exists());
    // With --force it gets as far as reading the data, which is too short for one window.
    let short = format!("{huge} data={{kind='text',path='recipe.toml'}}");
    project.attempt("run", &short).expect(2, &["of memory"]);
    assert!(!project.attempt("run", &format!("{short} --force")).expect(2, &[]).stderr.contains("of memory"));
}
