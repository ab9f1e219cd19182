//! `[eval.tasks]`

use serde_json::{Value, json};

use crate::support::*;

const ALONE: &str = "model = { kind = 'pretrained', source = 'target' }\n";
pub const QUIZ: &str = "[eval.tasks.quiz]\nkind = 'multiple_choice'\npath = 'rows.jsonl'\nprompt = 'question'\nchoices = 'options'\nanswer = 'label'\n";

pub fn with_rows(recipe: &str) -> Project {
    let project = Project::new();
    copy(&fixture("tasks"), &project.path(""));
    project.write("recipe.toml", recipe);
    project
}

fn rows(project: &Project, file: &str) -> Vec<Value> {
    project.text(file).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn scores_are_those_of_the_harness() {
    let project = with_rows("");
    let expected = project.json("expected.json");
    let cases = expected.as_object().unwrap();
    let tasks = Value::from_iter(cases.iter().map(|(name, case)| (name, case["task"].clone())));
    let tables = toml::to_string(&json!({ "eval": { "tasks": tasks } })).unwrap();
    project.write("recipe.toml", format!("{ALONE}{tables}"));
    project.run("run", "");
    for (name, case) in cases {
        let (ours, theirs) =
            (rows(&project, &format!("run/tasks/{name}.jsonl")), case["rows"].as_array().unwrap());
        assert_eq!(ours.len(), theirs.len());
        for (ours, theirs) in ours.iter().zip(theirs) {
            if theirs[0].is_string() {
                assert_eq!(ours["text"], theirs[0]);
                continue;
            }
            let found = ours.get("log_probabilities").cloned().unwrap_or(json!([ours["log_probability"]]));
            let wanted = Value::from_iter(theirs.as_array().unwrap().iter().map(|pair| pair[0].clone()));
            assert_near(&numbers(&found), &numbers(&wanted), 1e-3);
        }
        for (theirs, value) in case["metrics"].as_object().unwrap() {
            let ours = theirs.replace("acc", "accuracy").replace("_stderr", "_error");
            let (found, value) =
                (project.metric("run", &format!("eval.{name}.{ours}")), value.as_f64().unwrap());
            assert!((found - value).abs() <= 1e-4 * value, "{name}.{ours}: {found} is not {value}");
        }
    }
}

#[test]
fn what_the_model_writes_is_matched_and_extracted() {
    let task = "[eval.tasks.say]\nkind = 'generate'\npath = 'rows.jsonl'\nprompt = 'question'\nanswer = 'reply'\nmax_new_tokens = 12\n";
    let project = with_rows(&format!("{ALONE}{task}"));
    project.run("first", "");
    let written =
        Vec::from_iter(rows(&project, "first/tasks/say.jsonl").into_iter().map(|row| row["text"].clone()));
    let answers =
        rows(&project, "rows.jsonl").into_iter().zip(&written).enumerate().map(|(number, (row, text))| {
            let reply = if number < 3 { text.clone() } else { "never".into() };
            format!("{}\n", json!({ "question": row["question"], "reply": reply }))
        });
    project.write("rows.jsonl", String::from_iter(answers));
    project.run("second", "");
    assert_eq!(project.metric("second", "eval.say.exact_match"), 0.25);
    project.edit_json("target/generation_config.json", |config| config["repetition_penalty"] = 3.into());
    project.run("penalised", "");
    let question = rows(&project, "rows.jsonl")[1]["question"].as_str().unwrap().to_owned();
    let words = ["generate", "target", "--raw", "--json", "--max-new-tokens=12", "--prompt", &question]
        .map(String::from);
    let penalised = Outcome::of(project.spawn_words(&words)).json()["text"].clone();
    assert!(rows(&project, "penalised/tasks/say.jsonl")[1]["text"] == penalised && penalised != written[1]);
    project.edit_json("target/generation_config.json", |config| config["repetition_penalty"] = 1.into());
    project.run("third", "eval.tasks.say.extract='([a-z])'");
    for (row, text) in rows(&project, "third/tasks/say.jsonl").iter().zip(written) {
        assert_eq!(row["extracted"], json!(text.as_str().unwrap().chars().rfind(char::is_ascii_lowercase)));
    }
}

#[test]
fn the_target_is_scored_once_and_a_task_chooses_and_ranks() {
    let project = with_rows(&format!("{ALONE}{QUIZ}"));
    project.run("alone", "");
    for (out, answer) in [
        ("index", "{{options.index(options[label])}}"),
        ("float", "{{label|float}}"),
        ("text", "{{options[label]}}"),
    ] {
        project.run(out, &format!("eval.tasks.quiz.answer='{answer}'"));
        assert_eq!(project.metric(out, "eval.quiz.accuracy"), project.metric("alone", "eval.quiz.accuracy"));
    }
    project.write("recipe.toml", format!("{RECIPE}{QUIZ}"));
    let best = "eval.every=2 eval.best.maximize=eval.quiz.accuracy_norm train.checkpoint_every=4";
    let first = project.run("run", best);
    let target = project.metric("alone", "eval.quiz.accuracy");
    assert_eq!(project.metric("run", "eval.quiz.target_accuracy"), target);
    let highest = project.series("run", "eval.quiz.accuracy_norm").into_iter().fold(0.0, f64::max);
    assert_eq!(project.metric("run", "eval.quiz.accuracy_norm"), highest);
    assert!(first.stdout.contains("checkpoint was selected by eval.quiz.accuracy_norm,"));

    let figures = format!("{}/figures.json", project.stage("scores").unwrap());
    let written = || project.path(&figures).metadata().unwrap().modified().unwrap();
    let before = written();
    project.run("sweep", "sweep={maximize='eval.quiz.accuracy',grid={'train.steps'=[0,2]}}");
    assert!(project.text("sweep/sweep.csv").contains("eval.quiz.accuracy") && written() == before);
    project.attempt("alone2", "expect.'eval.quiz.accuracy'={value=2,tolerance=0.1}").expect(3, &[]);
    project.command("reproduce run").expect(0, &[]);
}

#[test]
fn a_recurrent_model_answers_too() {
    let project = with_rows(&format!("{ALONE}{QUIZ}"));
    let fractus = "model={kind='fractus',d_model=16,n_layers=1,n_heads=2,n_experts=4} --unset=model.source data={kind='text',path='rows.jsonl',text_column='question',tokenizer='target',seq_len=8} optimizer.adamw.lr=1e-3 train.steps=1";
    project.attempt("run", fractus).expect(2, &["training data too", "eval.overlap"]);
    project.run("run", &format!("{fractus} eval.tasks.quiz.limit=3 eval.overlap=allow"));
    let scores = numbers(&rows(&project, "run/tasks/quiz.jsonl")[0]["log_probabilities"]);
    assert!(scores.len() > 1 && scores.iter().all(|score| (-200.0..0.0).contains(score)), "{scores:?}");
}

#[test]
fn mistakes_are_named_before_training() {
    let project = with_rows(&format!("{RECIPE}{QUIZ}"));
    let refused = |setting: &str, phrases: &[&str]| {
        project.attempt("run", setting).expect(2, phrases);
        assert_eq!(project.logged_lines("run"), 0);
    };
    refused("eval.tasks.quiz.prompt='{{question'", &["not a valid template", "eval.tasks.quiz.prompt"]);
    refused("eval.tasks.quiz.prompt='Q:{{questoin}}'", &["rows.jsonl:1", "questoin", "question"]);
    refused("eval.tasks.quiz.choices=reply", &["rows.jsonl:1", "no list"]);
    refused("eval.tasks.quiz.answer=reply", &["rows.jsonl:", "none of its"]);
    refused("eval.tasks.quiz.choices=['question','reply']", &["also a column", "{{ question }}"]);
    refused("eval.tasks.quiz.prompt='Q:{question}'", &["also a column"]);
    refused("eval.tasks.quiz.shots=2", &["shots_path"]);
    refused("eval.tasks.quiz.shots=9 eval.tasks.quiz.shots_path=shots.jsonl", &["only 3"]);
    refused("eval.best.maximize=eval.quiz.exact_match", &["eval.quiz.exact_match"]);
    refused("prune=false model={kind='dflash'}", &["eval.tasks.quiz"]);
    project.write("rows.jsonl", project.text("rows.jsonl") + "{\"question\": \"a\", \"options\": [\"b\"]}\n");
    refused("", &["rows.jsonl:13", "label"]);
    project.write("recipe.toml", format!("{ALONE}{QUIZ}"));
    refused("train.steps=3", &["data"]);
}
