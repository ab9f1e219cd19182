//! `runner eval`

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use crate::mock_server::{MockServer, failure, ok};
use crate::support::*;

fn project() -> Project {
    let project = Project::new();
    project.write(
        "a.jsonl",
        String::from_iter((0..6).map(|n| format!("{{\"prompt\": \"What is {}?\"}}\n", n * 37))),
    );
    project.write("b.txt", "One two\r\n\r\nThree four\r\n");
    project
}

fn column(rows: &Value, name: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}

#[test]
fn each_draft_set_length_and_batch_size_has_a_row_that_agrees_with_a_run() {
    let project = project();
    project
        .write("train.jsonl", String::from_iter((0..30).map(|n| format!("{{\"prompt\": \"Why {n}?\"}}\n"))));
    project.run(
        "run",
        "data={kind='prompts',path='train.jsonl',max_new_tokens=12} train.steps=30 eval={path='a.jsonl',speculative={draft_tokens=3,timed_prompts=0}}",
    );
    let flags = "--prompts a.jsonl b.txt --draft-tokens 1,3 --batch-sizes 1,4 --max-new-tokens 12";
    let rows = project
        .command(&format!("eval target --draft run --draft target {flags} --json"))
        .expect(0, &["do not fill"])
        .json();
    assert_eq!(rows.as_array().unwrap().len(), 16);
    assert_eq!(
        json!(["draft", "prompts", "draft_tokens", "batch_size"].map(|name| &rows[3][name])),
        json!(["run", "a.jsonl", 3, 4])
    );
    let lengths = numbers(&column(&rows, "acceptance_length"));
    assert_eq!(lengths[2..4], [project.metric("run", "eval.acceptance_length"); 2]);
    assert!(lengths[2] > 1.0 && rows[2]["acceptance_length_error"].as_f64().unwrap() > 0.0);
    // The target is its own perfect draft.
    assert_eq!(lengths[8..], [2.0, 2.0, 4.0, 4.0, 2.0, 2.0, 4.0, 4.0]);
    assert!(numbers(&column(&rows, "speedup")).iter().all(|&speedup| speedup > 0.0));
    let text =
        project.command("eval target --draft run --prompts b.txt --max-new-tokens 4").expect(0, &[]).stdout;
    assert!(text.contains("acceptance length") && text.contains("--draft ngram"), "{text}");
    project
        .command("eval target --prompts a.jsonl --prompt-column question")
        .expect(2, &["a.jsonl", "question"]);
}

#[test]
fn prompt_lookup_counts_every_pass_of_the_target() {
    let project = project();
    let own =
        project.command("generate target --prompts a.jsonl --max-new-tokens 60 --json").expect(0, &[]).stdout;
    // With one proposal a round, from the text alone. A round's proposal is also judged where it is the answer's last token.
    let (mut tokens, mut rounds) = (0.0, 0.0);
    for line in own.lines().map(|line| line.parse::<Value>().unwrap()) {
        let text = [numbers(&line["prompt_ids"]), numbers(&line["ids"])].concat();
        let mut known = numbers(&line["prompt_ids"]).len() + 1;
        while known < text.len() {
            let guess = (2..=4)
                .rev()
                .find_map(|n| (n..known).rev().find(|&end| text[end - n..end] == text[known - n..known]));
            let committed = if guess.is_some_and(|at| text[at] == text[known]) { 2 } else { 1 };
            (known, tokens, rounds) = (known + committed, tokens + committed as f64, rounds + 1.0);
        }
    }
    let rows = project
        .command("eval target --draft ngram --prompts a.jsonl --max-new-tokens 60 --draft-tokens 1 --json")
        .expect(0, &[])
        .json();
    assert!(tokens > rounds);
    assert_eq!(rows[0]["acceptance_length"], tokens / rounds);
}

#[test]
fn a_server_is_measured_by_what_its_counters_gain() {
    let project = project();
    let answered = Arc::new(AtomicUsize::new(100));
    let drafted = MockServer::start(move |request| {
        if request.path == "/metrics" {
            let count = answered.load(SeqCst);
            let [rounds, proposed, accepted] = [4 * count, 11 * count, 6 * count + 500];
            return ok(format!(
                "llamacpp:spec_decode_num_drafts_total {rounds}\nllamacpp:spec_decode_num_draft_tokens_total {proposed}\n\
                 llamacpp:spec_decode_num_accepted_tokens_total {accepted}\n"
            ));
        }
        answered.fetch_add(1, SeqCst);
        ok(json!({ "usage": { "completion_tokens": 10 } }))
    });
    let plain = MockServer::start(|request| match request.path.as_str() {
        "/metrics" => failure("501 Not Implemented", "no metrics"),
        _ => ok(json!({ "usage": { "completion_tokens": 10 } })),
    });
    let command = |flags: String| project.command(&format!("eval --prompts b.txt --json {flags}"));
    let rows =
        command(format!("--server {}/v1 --baseline {} --concurrency 1,2", drafted.address, plain.address))
            .expect(0, &[])
            .json();
    assert_eq!(
        json!(["acceptance_length", "draft_tokens", "batch_size"].map(|name| column(&rows, name))),
        json!([[2.5, 2.5], [3, 3], [1, 2]])
    );
    assert!(rows[0]["speedup"].is_f64());
    let asked = &plain.requests()[0];
    assert_eq!(
        json!([asked.path, asked.body["model"], asked.body["messages"][0]["content"]]),
        json!(["/v1/chat/completions", "tiny", "One two"])
    );
    assert!(command(format!("--server {}", drafted.address)).expect(0, &[]).json()[0]["speedup"].is_null());
    command(format!("--server {}", plain.address))
        .expect(2, &["reports no speculative decoding metrics", "--metrics"]);
}
