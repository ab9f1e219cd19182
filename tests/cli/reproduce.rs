//! `[expect]`, and the verdicts of `runner reproduce`.

use serde_json::json;

use crate::pretraining::project;
use crate::support::*;

#[test]
fn expected_figures_pass_or_exit_with_3() {
    let mut project = project();
    let expected = &project.json("ids/expected.json")["muon"];
    let table = format!(
        "[expect]\n'eval.loss' = {{ value = {}, tolerance = 1e-3, source = 'PyTorch' }}\n'train.loss' = {{ value = {}, tolerance = 1e-3 }}",
        expected["eval_loss"], expected["loss"]
    );
    project.command("reproduce recipe.toml").expect(2, &["has no expected metrics"]);
    project.write("recipe.toml", project.text("recipe.toml") + &table);
    project.variables.push(("RUNNER__TRAIN__STEPS", "3".into()));
    let passed = project.command("reproduce recipe.toml --out run").expect(0, &[]).stdout;
    assert!(
        ["PyTorch", "train.loss, step 10", "11 of 11"].iter().all(|phrase| passed.contains(phrase)),
        "{passed}"
    );
    assert!(project.attempt("short", "").expect(3, &[]).stdout.contains("none"));
    project.variables.pop();
    let missed = project.attempt("run", "expect.'eval.loss'.value=1").expect(3, &["already finished"]).stdout;
    assert!(missed.contains("10 of 11") && project.text("run/verdict.md").contains("MISS"));
    project.run("run", "--unset=expect.'train.loss'");
    project
        .attempt("bad", "expect.'eval.los'={value=1,tolerance=1}")
        .expect(2, &["did you mean `eval.loss`?"]);
    project.attempt("bad", "expect.eval.loss={value=1,tolerance=1}").expect(2, &["needs quotes"]);
}

#[test]
fn a_record_reproduces_from_another_checkout_and_says_what_differs() {
    let (first, second) = (project(), project());
    first.run("results/record", "");
    for file in ["recipe.toml", "lock.json", "summary.json", "metrics.jsonl"] {
        copy(&first.path("results/record").join(file), &second.path("results/record").join(file));
    }
    drop(first);
    let verdict = |flags: &str, code: i32, phrases: &[&str]| {
        let said = second.command(&format!("reproduce results/record {flags}")).expect(code, &[]).stdout;
        assert!(phrases.iter().all(|phrase| said.contains(phrase)) && !said.contains("perf."), "{said}");
    };
    verdict("", 0, &["bit-identical"]);
    verdict("--set train.threads=1", 0, &["bit-identical", "-again-1"]);
    verdict(
        "--set train.batch_size=4 --set train.accumulate=1",
        0,
        &["within tolerance", "`batch_size` was 2"],
    );
    verdict("--set optimizer.muon.lr=0.1", 3, &["different from", "these settings differ from the record"]);
    second.edit_json("results/record/lock.json", |lock| {
        (lock["version"], lock["device"]) = (json!("0.0.1"), json!("cuda"))
    });
    second.write("ids/train.bin", &second.bytes("ids/train.bin")[200..]);
    verdict("", 3, &["different from", "train.bin has the hash", "version was 0.0.1", "device was cuda"]);
    second.command("reproduce results/record --out results/record").expect(2, &["holds a"]);
    second.command("reproduce ids").expect(2, &["not a finished run"]);
}
