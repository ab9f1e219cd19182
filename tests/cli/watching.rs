//! Test data, samples of text, stopping early, and decoding from a run that has not ended.

use serde_json::Value;

use crate::support::*;

#[test]
fn test_data_is_read_once_and_chooses_nothing() {
    let project = Project::scratch("[eval]\npath = 'valid.jsonl'\nevery = 2\nbest.minimize = 'eval.loss'\n");
    project.write("valid.jsonl", noise_rows(100..108));
    project.write("test.jsonl", noise_rows(200..208));
    project.run("plain", "");
    let printed = project.run("run", "eval.test.path=test.jsonl").stdout;
    assert_eq!(project.series("run", "eval.loss"), project.series("plain", "eval.loss"));
    for text in [printed, project.text("run/model/README.md"), project.text("run/report.html")] {
        assert!(
            text.contains("checkpoint was selected by eval.loss,") && text.contains("read once"),
            "{text}"
        );
    }
    project.run("again", "model.init=run train.steps=0 eval.path=test.jsonl");
    assert_near(&[project.metric("run", "test.loss")], &[project.metric("again", "eval.loss")], 1e-6);
    for chooser in ["eval.best.minimize=test.loss", "sweep={minimize='test.loss',grid={seed=[1,2]}}"] {
        project.attempt("bad", &format!("eval.test.path=test.jsonl {chooser}")).expect(2, &["test.loss"]);
    }

    project.write("test.jsonl", noise_rows(104..112));
    project
        .attempt("bad", "eval.test.path=test.jsonl")
        .expect(2, &["4 held-out samples are in the test data"]);
    project.write("test.jsonl", noise_rows(0..30));
    project.run("drawn", "eval.test.path=test.jsonl --unset=eval.path data.holdout=2");

    // Test rows that are also training rows are left out of training.
    project.write("test.jsonl", noise_rows(0..8));
    assert_eq!(
        project.samples("eval.test.path=test.jsonl --limit=99").len() + 8,
        project.samples("--limit=99").len()
    );
}

#[test]
fn samples_reach_the_report_as_text() {
    let project = Project::new();
    project.run("run", "eval={every=5,samples={prompts=['<b>Hi'],max_new_tokens=8}}");
    assert_eq!(project.list("run/samples"), ["step-000000.json", "step-000005.json", "step-000010.json"]);
    let written = project.command("generate run --prompt <b>Hi --max-new-tokens 8 --json").json();
    assert_eq!(project.json("run/samples/step-000010.json")["samples"][0]["text"], written["text"]);
    let report = project.text("run/report.html");
    assert!(report.contains("&lt;b&gt;Hi") && !report.contains("<b>Hi"));
    let events = project.list("run/tensorboard/samples").pop().unwrap();
    assert!(
        String::from_utf8_lossy(&project.bytes(&format!("run/tensorboard/samples/{events}"))).contains("Hi")
    );
}

#[test]
fn patience_stops_at_the_same_step_after_a_resume() {
    let project = Project::scratch("[eval]\nevery = 2\nbest = { minimize = 'eval.loss', patience = 3 }\n");
    let settings = "data.holdout=8 train.steps=200 train.checkpoint_every=1 train.keep_checkpoints=9";
    project.run("run", settings).expect(0, &["stopping at step"]);
    let summary = project.json("run/summary.json");
    let steps = summary["steps"].as_u64().unwrap();
    assert_eq!(
        (steps, summary["status"].as_str()),
        (summary["exported_step"].as_u64().unwrap() + 6, Some("finished"))
    );
    project.copy_as_stopped_before("run", "resumed", steps as usize);
    project.run("resumed", settings).expect(0, &["resuming"]);
    project.assert_same_run("run", "resumed");
    project.attempt("bad", "data.holdout=8 --unset=eval.every").expect(2, &["eval.every"]);
}

#[test]
fn a_trial_that_gave_up_ranks_below_those_that_halving_stopped() {
    let project = Project::scratch("");
    copy(&fixture("pretraining/train.bin"), &project.path("train.bin"));
    project.run("sweep", "model.vocab_size=320 data={kind='tokens',path='train.bin',seq_len=16,holdout=0.2} \
        train.steps=16 eval={every=1,best={minimize='eval.loss',patience=1}} \
        sweep={minimize='eval.loss',halving={min_steps=2,factor=2},grid={'optimizer.adamw.lr'=[1e-5,1e-4,1e-3,5]}}");
    assert!(project.text("sweep/sweep.md").contains("its lead at the end is not known"));
    let rows = crate::sweeps::rows(&project, "sweep");
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| row["status"].as_str())),
        ["finished", "stopped", "stopped", "finished"]
    );
}

#[test]
fn generate_takes_a_checkpoint_a_live_run_and_a_file() {
    let project = Project::new();
    project.run("run", "train.checkpoint_every=4");
    project.command("export run --step 4 --out four").expect(0, &[]);
    let ids = |arguments: &str| {
        let printed = project
            .command(&format!("generate {arguments} --max-new-tokens 12 --json"))
            .expect(0, &[])
            .stdout;
        Vec::from_iter(
            printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["ids"].clone()),
        )
    };
    let each = [ids("four --prompt Hello"), ids("four --prompt cat")].concat();
    project.write("prompts.txt", "\u{feff}Hello\r\n\r\ncat\r\n");
    project.write("prompts.csv", "question\nHello\ncat\n");
    assert_eq!(ids("run/checkpoints/step-000004 --prompts prompts.txt"), each);
    assert_eq!(ids("four --prompts prompts.csv --prompt-column question"), each);
    project.command("generate four --prompts prompts.csv").expect(2, &["prompts.csv", "--prompt-column"]);

    let mut child = project.start("live", "train.steps=1000000 train.checkpoint_every=5");
    wait_for(&mut child, || project.logged_lines("live") > 6);
    let outcome = project.command("generate live --prompt Hello --max-new-tokens 2");
    signal(&child, "KILL");
    child.wait().unwrap();
    outcome.expect(0, &["using the checkpoint at step"]);
}

#[test]
fn dropout_is_keyed_and_leaves_evaluation_alone() {
    let project = Project::scratch("");
    let gpt2 = "model={kind='gpt2',vocab_size=50,n_embd=16,n_layer=1,n_head=2}";
    for (name, model) in [("llama", ""), ("gpt2", gpt2)] {
        let run = |out: &str, more: &str| {
            let out = format!("{name}-{out}");
            project.run(&out, &format!("{model} data.holdout=8 train.checkpoint_every=2 {more}"));
            out
        };
        let (plain, dropped) = (run("plain", ""), run("dropped", "model.dropout=0.3"));
        assert_eq!(project.series(&plain, "eval.loss")[0], project.series(&dropped, "eval.loss")[0]);
        assert_ne!(project.series(&plain, "train.loss")[0], project.series(&dropped, "train.loss")[0]);
        project.copy_as_stopped_before(&dropped, &format!("{name}-resumed"), 4);
        project.assert_same_run(&dropped, &run("resumed", "model.dropout=0.3"));
        let split =
            run("split", "model.dropout=0.3 train.batch_size=2 train.accumulate=4 train.recompute=true");
        assert_near(&project.series(&split, "train.loss"), &project.series(&dropped, "train.loss"), 1e-5);
    }
}
