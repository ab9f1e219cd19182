//! The kinds of data, and their stages.

use serde_json::{Value, json};

use crate::refusals::Refusals;
use crate::support::*;

const PROMPTS: &str = "data.kind=prompts data.path=chat/rows.jsonl data.prompt_column=question data.max_new_tokens=12 data.seq_len=200";

fn project() -> Project {
    let project = Project::new();
    copy(&fixture("chat"), &project.path("chat"));
    project
}

fn rows(project: &Project) -> Vec<Value> {
    project.text("chat/rows.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn every_form_of_the_same_data_trains_the_same() {
    let project = project();
    let sharegpt = rows(&project).into_iter().map(|row| {
        json!({"conversations": [{"from": "human", "value": row["question"]}, {"from": "gpt", "value": row["answer"]}]})
    });
    project.write("sharegpt.json", format!("{:#}", sharegpt.collect::<Value>()));
    for (index, row) in rows(&project).iter().enumerate() {
        let cell = |name: &str| row[name].as_str().unwrap().replace('"', "\"\"");
        project.write(
            &format!("parts/{index}.CSV"),
            format!("question,answer\r\n\"{}\",\"{}\"\r\n", cell("question"), cell("answer")),
        );
    }
    let (chat, columns) =
        ("data.kind=chat data.seq_len=256", "data.prompt_column=question data.response_column=answer");
    project.run("jsonl", &format!("{chat} {columns} data.path=chat/rows.jsonl"));
    for (index, (path, columns)) in [
        ("chat/rows.parquet", columns),
        ("parts", columns),
        ("['parts/[0-2].*','parts/[3-9].*']", columns),
        ("chat/messages.parquet", ""),
        ("sharegpt.json", ""),
    ]
    .into_iter()
    .enumerate()
    {
        project.run(&format!("run{index}"), &format!("{chat} {columns} data.path={path}"));
        project.assert_same_run("jsonl", &format!("run{index}"));
    }
    project.run("ids", "");
    project.run("parquet", "data.path=chat/samples.parquet");
    project.assert_same_run("ids", "parquet");
}

#[test]
fn the_labels_of_prompts_are_the_targets_greedy_answers() {
    let project = project();
    project.run("run", &format!("{PROMPTS} prune=false train.steps=1 train.batch_size=6"));
    assert_eq!(project.series("run", "train.accuracy"), [1.0]);
    let counts = &project.json(&format!("{}/state.json", project.stage("answer").unwrap()))["counts"];
    assert!(counts["samples"] == 6 && (7..=72).contains(&counts["labels"].as_u64().unwrap()));
}

#[test]
fn whatever_changes_a_stage_changes_its_key() {
    let project = project();
    let answers = || project.list("cache/stages").iter().filter(|name| name.starts_with("answer")).count();
    project.run("first", PROMPTS);
    project.run("shared", &format!("{PROMPTS} optimizer.adamw.lr=0.1 seed=5 data.holdout=1 prune.keep=1"));
    assert_eq!(answers(), 1);
    let changes = "data.max_new_tokens=5 data.temperature=1 data.prompt_column=answer data.seq_len=190 data.limit=5 train.precision=bf16";
    let mut expected = 1;
    let mut differs = |settings: &str| {
        expected += 1;
        project.run(&format!("run{expected}"), &format!("{PROMPTS} {settings}"));
        assert_eq!(answers(), expected, "{settings}");
    };
    changes.split(' ').for_each(&mut differs);
    differs("data.temperature=1 seed=1");
    project.edit_json("target/generation_config.json", |config| config["eos_token_id"] = 7.into());
    differs("");
    project.write("target/chat_template.jinja", "{{ messages[0].content }}");
    differs("");
    project.edit_json("target/config.json", |config| config["rope_theta"] = 50.into());
    differs("");
    project.write("chat/rows.jsonl", r#"{"question": "Why?"}"#);
    differs("");
}

#[test]
fn a_prompt_that_leaves_no_label_is_skipped_and_counted() {
    let project = Project::new();
    let long = json!({"input_ids": vec![5; 44], "loss_mask": ([vec![0; 40], vec![1; 4]].concat())});
    project.write(
        "rows.jsonl",
        format!("{long}\n{}\n", json!({"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]})),
    );
    let settings = "data.path=rows.jsonl data.seq_len=16";
    for out in ["fresh", "cached"] {
        project.attempt(out, settings).expect(0, &["1 of 2 rows are skipped", "`seq_len` of 41"]);
        assert_eq!(project.series(out, "train.tokens"), [3.0; 10]);
    }
    project
        .attempt("none", &format!("{settings} data.limit=1"))
        .expect(2, &["no label is left", "data.seq_len=16", "41"]);
}

#[test]
fn a_sample_of_rows_depends_only_on_their_contents() {
    let project = Project::new();
    // A row's length tells which it is.
    let row = |length: usize| {
        json!({"input_ids": vec![5; length], "loss_mask": vec![1; length]}).to_string() + "\n"
    };
    project.write("rows.jsonl", String::from_iter((10..50).map(row)));
    project.write("reversed.jsonl", String::from_iter((10..50).rev().map(row)));
    let read = |run: &str, settings: &str| {
        project.run(run, &format!("data.path=rows.jsonl train.epochs=1 train.batch_size=1 {settings}"));
        Vec::from_iter(project.series(run, "train.tokens").into_iter().map(|length| length as usize))
    };
    let sample = read("sample", "data.sample=6");
    assert!(sample.len() == 6 && sample.is_sorted(), "{sample:?}");
    assert_eq!(read("seed", "data.sample=6 seed=1"), sample);
    assert!(read("reversed", "data.sample=6 data.path=reversed.jsonl").iter().rev().eq(&sample));
    let larger = read("larger", "data.sample=12");
    assert!(larger.len() == 12 && sample.iter().all(|row| larger.contains(row)), "{larger:?}");
    assert_eq!(read("all", "data.sample=99").len(), 40);

    project.write("recipe.toml", RECIPE.replace("[data]", "[data]\nlimit = 3"));
    assert_eq!(read("over-limit", "data.sample=6"), sample);
    project.write("recipe.toml", RECIPE.replace("[data]", "[data]\nsample = 3"));
    let first = read("over-sample", "data.limit=6");
    assert_eq!(first, [10, 11, 12, 13, 14, 15]);
    assert_ne!(first, sample);
    project.write("recipe.toml", RECIPE.replace("[data]", "[data]\nsample = 3\nlimit = 3"));
    project.attempt("both", "").expect(2, &["limit", "sample"]);
}

#[test]
fn a_bad_row_is_named_and_leaves_no_run_behind() {
    let project = Project::new();
    let good = r#"{"input_ids": [5, 6], "loss_mask": [0, 1], "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], "prompt": "a"}"#;
    let mut refusals = Refusals::default();
    for (kind, row, said) in [
        (
            "tokenized",
            r#"{"input_ids": [5, 320], "loss_mask": [0, 1]}"#,
            "id 320, outside the vocabulary of 320",
        ),
        ("tokenized", r#"{"input_ids": [5, 6"#, "EOF"),
        (
            "chat",
            r#"{"messages": [{"role": "narrator", "content": "a"}]}"#,
            "`messages[0]`: the role `narrator`",
        ),
        ("chat", r#"{"messages": [{"role": "user", "content": null}]}"#, "no text"),
        ("prompts", r#"{"promt": "a"}"#, "did you mean `promt`?"),
    ] {
        project.write("rows.jsonl", format!("{good}\n\n{row}\n"));
        let outcome = project.attempt("run", &format!("data.kind={kind} data.path=rows.jsonl"));
        refusals.add(&project, row, outcome.expect(2, &["rows.jsonl:3", said]));
        assert!(!project.path("run").exists());
    }
    refusals.assert_snapshot("rows");
}

#[test]
fn files_as_people_save_them_give_the_clean_result_or_name_the_cause() {
    let project = Project::new();
    let run = |name: &str, text: &str| {
        project.write(name, text);
        let columns = "kind = 'chat', prompt_column = 'question', response_column = 'answer'";
        let recipe = format!(
            "\u{feff}extends = 'recipe.toml'\r\n\r\ntrain.steps = 1\r\ndata = {{ {columns}, path = '{name}' }}\r\n"
        );
        project.write("saved.TOML", recipe);
        _ = std::fs::remove_dir_all(project.path("run"));
        project.command("saved.TOML --out run")
    };
    run("a.csv", "question,answer,system\nCafé?,Oui,Brief\n").expect(0, &[]);
    let clean = project.log("run");
    for (name, text) in [
        ("my données/A.CSV", "\u{feff}\r\nQUESTION;Answer;System;\r\n\r\nCafé?;Oui;Brief;\r\n;;;\r\n"),
        ("a.csv", "question\tanswer\tsystem\rCafé?\tOui\tBrief"),
        ("a.csv", "question, answer, system\nCafé?, Oui, Brief\n"),
        (
            "a.json",
            "\n\n    [\n{\"Question\": \"Caf\\u00e9?\", \"answer\": \"Oui\", \"system\": \"Brief\", \"tools\": null}]",
        ),
    ] {
        run(name, text).expect(0, &[]);
        assert_eq!(project.log("run"), clean, "{text}");
    }
    let mut refusals = Refusals::default();
    for (name, text, said) in [
        ("a.csv", "question,answer\n", "a.csv holds no rows"),
        ("a.csv", "question,answer\nCafé?\n", "a.csv:2: the row has no `answer`"),
        ("a.jsonl", "{\"question\": \"Café?\", \"answer\": null}", "a.jsonl:1: `answer` is null"),
    ] {
        refusals.add(&project, &format!("{text:?}"), run(name, text).expect(2, &[said]));
    }
    refusals.assert_snapshot("tables");

    let parts = json!([{"type": "text", "text": "Caf"}, {"type": "text", "text": "é?"}]);
    let messages = json!([{"role": "System", "content": "Brief"}, {"role": "user", "content": parts}, {"role": "assistant", "content": "Oui"}]);
    project.write("parts.jsonl", json!({ "messages": messages }).to_string());
    project.run("parts", "data.kind=chat data.path=parts.jsonl train.steps=1");
    assert_eq!(project.log("parts"), clean);
}
