//! `[vars]`, expressions and `[sweep.variants]`.

use serde_json::{Value, json};

use crate::refusals::Refusals;
use crate::support::*;

pub const RECIPE: &str = r#"vars = { lr = 1e-2, width = 32 }
model = { kind = "llama", vocab_size = 50, hidden_size = "${vars.width}", intermediate_size = "${2 * vars.width}", num_hidden_layers = 1, num_attention_heads = 2 }
data = { kind = "tokenized", path = "rows.jsonl" }
optimizer.adamw.lr = "${vars.lr}"
train = { steps = 4, batch_size = 8 }
"#;
pub const SWEEP: &str = r#"
[sweep.grid]
"vars.lr" = [3e-3, 1e-2, 3e-2]
[sweep.variants.optimizer]
plain = {}
muon = { "optimizer.muon" = { lr = "${vars.lr}", scale = "match_adamw" } }
"#;

pub fn project(more: &str) -> Project {
    let project = Project::scratch("");
    project.write("recipe.toml", format!("{RECIPE}{more}"));
    project
}

fn of_trials(plan: &Value, pointer: &str) -> Value {
    plan["trials"].as_array().unwrap().iter().map(|trial| json!(trial.pointer(pointer))).collect()
}

#[test]
fn a_run_has_only_the_results_of_its_expressions() {
    let project = project(
        "description = 'at ${vars.lr}, for $${HOME} and ${ {\"a\": \"}\"}.a }'\nschedule.warmup_steps = '${train.steps / 2 + seed}'",
    );
    let plan = project.plan("");
    assert_eq!(plan["id"], Project::scratch("schedule.warmup_steps = 2").plan("")["id"]);
    assert_eq!(plan["computed"]["model.intermediate_size"], 64);
    let shown = project.command("plan recipe.toml --set vars.width=48").expect(0, &[]).stdout;
    assert!(shown.contains("model.intermediate_size = 96, from ${2 * vars.width}"), "{shown}");
    assert_eq!(project.plan("train.steps=${vars.width//4}")["recipe"]["schedule"]["warmup_steps"], 4);
    assert_eq!(
        project.plan("model.hidden_size=16 model.intermediate_size=8")["recipe"]["model"]["hidden_size"],
        16
    );
    assert!(project.plan("schedule.warmup_steps=1 train.ema=${{'decay':0.5}if(seed)else(false)}")["recipe"]["train"]["ema"].is_null());

    project.run("run", "");
    assert!(!project.text("run/recipe.toml").contains("vars"));
    let again = project.command("plan run/recipe.toml --json").expect(0, &[]).json();
    assert_eq!(
        [&again["id"], &again["recipe"]["description"]],
        [&plan["id"], &json!("at 0.01, for ${HOME} and }")]
    );
}

#[test]
fn a_path_starts_at_the_file_that_has_its_beginning() {
    let project = project("");
    project.write("deep/mine.jsonl", noise_rows(50..90));
    project.write("mine.jsonl", noise_rows(90..130));
    let path = |template: &str, flags: &str| {
        project.write(
            "deep/child.toml",
            format!("extends = '../recipe.toml'\nvars.file = 'mine.jsonl'\ndata.path = \"{template}\""),
        );
        let plan = project.command(&format!("plan deep/child.toml --json {flags}")).expect(0, &[]).json();
        plan["computed"]["data.path"].as_str().unwrap().to_owned()
    };
    assert_eq!(path("${vars.file}", ""), "deep/mine.jsonl");
    assert_eq!(path("${vars.file}", "--set vars.file=mine.jsonl"), "mine.jsonl");
    assert_eq!(path("${vars.file}.jsonl", "--set vars.file=mine"), "deep/mine.jsonl");
    assert_eq!(path("${vars.file}/mine.jsonl", "--set vars.file=deep"), "deep/mine.jsonl");
}

#[test]
fn variants_are_named_layers_in_their_written_order() {
    let project = project(SWEEP);
    let plan = project.plan("");
    assert_eq!(plan["axes"], json!(["optimizer", "vars.lr"]));
    assert_eq!(
        of_trials(&plan, "/values/optimizer"),
        json!(["plain", "plain", "plain", "muon", "muon", "muon"])
    );
    assert_eq!(plan["trials"][5]["computed"]["optimizer.muon.lr"], 3e-2);
    let alone = project.plan("sweep=false vars.lr=3e-2 optimizer.muon={lr=3e-2,scale='match_adamw'}");
    assert_eq!(plan["trials"][5]["id"], alone["id"]);

    let count = |settings: &str| project.plan(settings)["trials"].as_array().unwrap().len();
    assert_eq!(count("vars.lr=0.5"), 2);
    assert_eq!(count("sweep.variants.optimizer.plain=false"), 3);
    assert_eq!(count("sweep.variants.optimizer.muon=false optimizer.adamw.lr=0.5"), 1);
    assert_eq!(count("sweep.variants.optimizer.long={'train.steps'=8}"), 9);
    assert_eq!(count("sweep.exclude=[{optimizer='muon','vars.lr'=1e-2}]"), 5);
    assert_eq!(
        count("vars.rates=[1,2] vars.n=2 sweep.seeds=${vars.n} sweep.grid.'vars.lr'=${vars.rates}"),
        8
    );
    assert_ne!(project.plan("vars.width=16")["id"], plan["id"]);
    // A flag wins over a variant, and an axis that a trial does not read is not its own.
    assert!(project.plan("optimizer.muon.lr=0.5")["trials"][5]["computed"]["optimizer.muon.lr"].is_null());
    assert_eq!(
        of_trials(&project.plan("optimizer.adamw.lr=0.5"), "/values/vars.lr"),
        json!([null, 3e-3, 1e-2, 3e-2])
    );
    let drawn =
        project.plan("vars.n=2 train.steps=${vars.n} sweep.random={trials=2,'vars.n'={uniform=[2,90]}}");
    assert!(drawn["trials"][0]["values"]["vars.n"].is_u64());
}

#[test]
fn bad_expressions_and_variants_are_refused_where_they_are_written() {
    let project = project("");
    let long = String::from_iter((0..70).map(|n| format!("vars.v{n} = '${{vars.v{}}}'\n", n + 1)));
    let mut refusals = Refusals::default();
    for (lines, phrase) in [
        ("seed = '${vars.sed}'\nvars.seed = 1", "did you mean `seed`?"),
        ("seed = '${width}'", "did you mean `vars.width`?"),
        ("seed = '${data.seq_len}'", "no fixed default"),
        ("vars.wdith = 8", "nothing uses the variable `vars.wdith`"),
        ("seed = '${vars.a}'\nvars.a = '${vars.b}'\nvars.b = '${seed}'", "form a cycle"),
        ("seed = '${vars.width / 5}'", "gives 6.4"),
        ("seed = '1${vars.width}'", "must be a single expression"),
        ("seed = '${vars.width'", "no closing"),
        ("seed = '${1 +}'", "not valid"),
        ("seed = '${1 // 0}'", "fails"),
        ("description = '${\"x\" * 2000000}'", "limit of 1 MiB"),
        (&format!("seed = '${{vars.v0}}'\n{long}vars.v70 = 1"), "limit of 64"),
        ("unset = ['${vars.lr}']", "before expressions are evaluated"),
        ("sweep.grid.'vars.rate' = [1, 2]", "nothing uses the variable `vars.rate`"),
        ("sweep.variants.size.big = { 'vars.widht' = 64 }", "did you mean `width`?"),
        ("sweep.variants.size.big = { 'model.hiden_size' = 64 }", "did you mean `hidden_size`?"),
        ("sweep.variants.size.odd = { 'model.hidden_size' = '${vars.lr}' }", "in the trial with size = odd"),
        ("sweep.variants.size = { big = 64 }", "a name with a table"),
        ("sweep.variants.size = {}", "has no variant"),
        (
            "sweep.variants.size.big = { 'vars.width' = 64 }\nsweep.grid.'vars.width' = [16]",
            "another axis overrides",
        ),
    ] {
        project.write("bad.toml", format!("extends = 'recipe.toml'\n{lines}"));
        refusals.add(
            &project,
            lines.lines().next().unwrap(),
            project.command("bad.toml").expect(2, &[phrase, "bad.toml:"]),
        );
    }
    refusals.assert_snapshot("variables");
    project.attempt("run", "vars.lrr=1").expect(2, &["did you mean `lr`?", "--set"]);
    project.attempt("run", "vars.lr=1 optimizer.adamw.lr=2").expect(2, &["nothing uses"]);
}
