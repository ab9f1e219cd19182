//! Held-out data is never trained on, and stands for all of the data.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use crate::support::*;

const MEMORISE: &str = "train.steps=150 train.batch_size=16";

fn split(project: &Project, run: &str) -> serde_json::Value {
    project.json(&format!("{run}/split.json"))
}

#[test]
fn repeated_noise_cannot_be_predicted() {
    let project = Project::scratch("");
    project.write("rows.jsonl", noise_rows(0..40).repeat(3));
    for (run, from, trained) in [("hash", "hash", 108), ("end", "end", 84)] {
        project.run(run, &format!("{MEMORISE} data.holdout=12 data.holdout_from={from}"));
        assert!(
            project.metric(run, "train.accuracy") > 0.8 && project.metric(run, "eval.accuracy") < 0.1,
            "{run}"
        );
        assert_eq!(split(&project, run)["training_samples"], trained);
    }
    project.run("leaky", &format!("{MEMORISE} data.holdout=12 data.holdout_from=end eval.overlap=allow"));
    assert!(project.metric("leaky", "eval.accuracy") > 0.8);
}

#[test]
fn rows_prompts_and_files_of_eval_path_are_left_out_and_counted() {
    let project = Project::scratch("");
    let exchange = |prompt, answer| row(&[noise(prompt, 6, 50), noise(answer, 6, 50)].concat(), 6);
    project.write("data/train.jsonl", noise_rows(0..20) + &exchange(100, 1));
    project.write("data/val.jsonl", noise_rows(17..25) + &exchange(100, 2));
    let settings = "data.path=data eval.path=data/val.jsonl";
    project
        .attempt("run", settings)
        .expect(0, &["data/val.jsonl is held out", "4 of 21 training samples repeat"]);
    assert_eq!([&split(&project, "run")["training_samples"], &split(&project, "run")["left_out"]], [17, 4]);
    project.run("allowed", &format!("{settings} eval.overlap=allow"));
    assert_eq!(split(&project, "allowed")["training_samples"], 30);
    project.attempt("same", "eval.path=rows.jsonl").expect(2, &["nothing to train on", "eval.overlap"]);
    project.attempt("part", "eval.path=rows.jsonl eval.limit=5").expect(0, &["5 of 40"]);
}

#[test]
fn held_out_documents_stay_out_of_a_token_stream() {
    let project = Project::scratch("");
    let documents = |seeds: std::ops::Range<usize>| -> String {
        seeds.map(|seed| format!("{{\"text\": \"{:?}\"}}\n", noise(seed, 20, 10))).collect()
    };
    for (name, seeds) in [("both", 0..12), ("own", 0..8), ("val", 8..12)] {
        project.write(&format!("{name}.jsonl"), documents(seeds));
    }
    let settings = "data={kind='text',tokenizer='char',seq_len=8} eval.path=val.jsonl";
    project
        .attempt("both", &format!("{settings} data.path=both.jsonl"))
        .expect(0, &["4 documents are also in the held-out data"]);
    project.run("own", &format!("{settings} data.path=own.jsonl"));
    project.assert_same_run("both", "own");
}

#[test]
fn a_holdout_spans_the_topics_whatever_the_seed_and_the_order() {
    let project = Project::scratch("");
    let topic = |first: usize| -> String {
        (0..60).map(|seed| row(&[noise(seed, 2, 50), (first..first + 10).collect()].concat(), 1)).collect()
    };
    project.write("rows.jsonl", topic(0) + &topic(20));
    project.write("turned.jsonl", topic(20) + &topic(0));
    project.run("run", "train.steps=60 data.holdout=0.2");
    assert!(project.metric("run", "eval.accuracy") > 0.7);
    project.run("other", "data.holdout=0.2 seed=9 data.path=turned.jsonl");
    assert_eq!(split(&project, "run")["held_out"], split(&project, "other")["held_out"]);
}

#[test]
fn each_real_file_is_read_once_and_none_is_skipped_in_silence() {
    let project = Project::scratch("");
    project.write("data/v1/a.jsonl", noise_rows(0..10));
    for (target, link) in [("v1", "latest"), (".", "here"), (".", "again"), ("v1/a.jsonl", "b.jsonl")] {
        symlink(target, project.path("data").join(link)).unwrap();
    }
    for (index, path) in ["data", "data/**/*.jsonl", "data/*/*/a.jsonl", "data/l*/a.jsonl"].iter().enumerate()
    {
        project.run(&format!("run{index}"), &format!("data.path={path}"));
        assert_eq!(split(&project, &format!("run{index}"))["training_samples"], 10, "{path}");
    }
    let refused = |name: &std::path::Path, phrase: &str| {
        project.attempt("bad", "data.path=data").expect(2, &[phrase]);
        std::fs::remove_file(name).unwrap();
    };
    project.write("data/c.jsonl", "\n");
    refused(&project.path("data/c.jsonl"), "c.jsonl holds no rows");
    for name in ["c.jsonl", "v2"] {
        symlink("gone", project.path("data").join(name)).unwrap();
        refused(&project.path("data").join(name), &format!("{name} is a broken link"));
    }
    let latin = project.path("data").join(std::ffi::OsStr::from_bytes(b"caf\xe9.jsonl"));
    std::fs::write(&latin, noise_rows(0..1)).unwrap();
    refused(&latin, "is not UTF-8");
    copy(&fixture("pretraining/train.bin"), &project.path("ids/0.bin"));
    project.write("ids/1.bin", "");
    project.attempt("bad", "data={kind='tokens',path='ids',seq_len=8}").expect(2, &["1.bin holds no token"]);
}

#[test]
fn a_run_cannot_hold_out_what_its_parents_trained_on() {
    let project = Project::scratch("");
    project.run("a", "data.holdout=4");
    project
        .attempt("b", "--from=a train.steps=6 data.holdout=12")
        .expect(2, &["a has trained on 8 of the 12"]);
    assert!(!project.path("b").exists());
    project.run("b", "--from=a train.steps=6 data.holdout=4");
    project.write("new.jsonl", noise_rows(100..120));
    project.run("c", "--from=b train.steps=8 data.path=new.jsonl");
    project
        .attempt("d", "--from=c train.steps=9 data.path=new.jsonl eval.path=rows.jsonl")
        .expect(2, &["36 of the 40"]);
    project
        .attempt("e", "model.init=a/model data.holdout=12")
        .expect(0, &["`init` have been trained on 8 of the 12"]);

    copy(&fixture("pretraining/train.bin"), &project.path("ids.bin"));
    let stream = "model.vocab_size=320 data={kind='tokens',path='ids.bin',seq_len=8}";
    project.run("s", &format!("{stream} data.holdout=0.1"));
    project
        .attempt("t", &format!("{stream} --from=s train.steps=6 data.holdout=0.2"))
        .expect(2, &["s has trained on"]);
    project.run("t", &format!("{stream} --from=s train.steps=6 data.holdout=0.05"));
}

#[test]
fn fractus_cannot_see_the_future_unless_it_says_so() {
    let project = Project::new();
    let model = "kind = 'fractus', vocab_size = 8, d_model = 16, n_layers = 1, n_heads = 2, n_experts = 8, expert_d_ff = 16, \
                 siren_rank = 0, router_input = 'alternating', embedding_std = 0.3";
    let rest = "data = { kind = 'random', seq_len = 2 }\noptimizer.adamw.lr = 2e-2\n\
                train = { steps = 200, batch_size = 64 }\neval.batches = 40";
    project.write("recipe.toml", format!("model = {{ {model} }}\n{rest}"));
    assert!(!project.run("run", "").stdout.contains("not causal"));
    assert!(project.metric("run", "eval.accuracy") < 0.14);
    assert!(project.run("last", "model.routing=last train.steps=1").stdout.contains("not causal"));
    assert!(project.text("last/model/README.md").contains("not causal"));
}
