//! `[target.server]`, against mocks that give the local target's answers.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde_json::{Value, json};

use crate::mock_server::{MockServer, Reply, Request, failure, ok};
use crate::refusals::Refusals;
use crate::support::*;

const DATA: &str = "data={kind='prompts',path='prompts.jsonl',max_new_tokens=9} train.steps=3";
const PROMPTS: usize = 40;

/// The lines of `generate --json`.
#[derive(Clone)]
struct Answers(Arc<Vec<Value>>);

impl Answers {
    fn of(project: &Project, model: &str) -> Self {
        let printed =
            project.command(&format!("generate {model} --prompts prompts.jsonl --max-new-tokens 9 --json"));
        Self(Arc::new(printed.expect(0, &[]).stdout.lines().map(|line| line.parse().unwrap()).collect()))
    }

    fn number(&self, request: &Request) -> usize {
        self.0.iter().position(|own| own["prompt_ids"] == request.body["prompt"]).unwrap()
    }

    /// As vLLM replies to every other prompt, and as llama.cpp to the rest.
    fn reply(&self, request: &Request) -> Reply {
        let number = self.number(request);
        let own = &self.0[number];
        let [sent, written] = ["prompt_ids", "ids"].map(|key| own[key].as_array().unwrap().len());
        let mut reply = json!({
            "choices": [{ "text": own["text"], "finish_reason": if written == 9 { "length" } else { "stop" } }],
            "usage": { "prompt_tokens": sent, "completion_tokens": written },
        });
        if number.is_multiple_of(2) {
            reply["choices"][0]["token_ids"] = own["ids"].clone();
        } else {
            reply["__verbose"] = json!({ "tokens": own["ids"] });
        }
        ok(reply)
    }
}

fn project() -> (Project, Answers) {
    let project = Project::new();
    project.write(
        "prompts.jsonl",
        String::from_iter((0..PROMPTS).map(|n| format!("{{\"prompt\": \"What is {}?\"}}\n", n * 37))),
    );
    let answers = Answers::of(&project, "target");
    (project, answers)
}

fn on(server: &MockServer) -> String {
    format!("{DATA} target.server={{url='{}/v1',model='tiny',concurrency=4}}", server.address)
}

#[test]
fn faults_and_timing_change_neither_the_samples_nor_their_order() {
    let (project, answers) = project();
    let server = MockServer::start(move |request| match request.number {
        2 => failure("429 Too Many Requests\r\nretry-after: 1", "busy"),
        11 => failure("503 Service Unavailable", "loading"),
        15 => None,
        19 => ok(json!({ "choices": [{ "text": "", "finish_reason": "abort" }] })),
        number => {
            std::thread::sleep(Duration::from_millis(noise(number, 1, 30)[0] as u64));
            answers.reply(request)
        }
    });
    project
        .attempt("served", &on(&server))
        .expect(0, &["429", "503", "trying again", "agrees with the target"]);
    project.run("local", DATA);
    project.assert_same_run("served", "local");
    assert_eq!(project.samples(&on(&server)), project.samples(DATA));
    assert_eq!(server.requests().len(), PROMPTS + 4);
    assert!((2..=4).contains(&server.heard.most_open.load(SeqCst)));

    let id = |more: &str| project.plan(&format!("{} {more}", on(&server)))["id"].clone();
    assert_eq!(
        id(""),
        id("target.server={url='http://127.0.0.1:1',concurrency=9,api_key_env='K',timeout=5}")
    );
    assert!(id("") != id("target.server.model=other") && id("") != project.plan(DATA)["id"]);
}

#[test]
fn a_stage_that_fails_or_is_killed_goes_on_where_it_was() {
    let (project, answers) = project();
    let own = answers.clone();
    let stalling = MockServer::start(move |request| {
        if own.number(request) >= 20 {
            std::thread::sleep(Duration::from_secs(100));
        }
        own.reply(request)
    });
    let settings = format!("{} target.server={{timeout=2,max_retries=1}}", on(&stalling));
    let mut child = project.start("run", &on(&stalling));
    wait_for(&mut child, || stalling.requests().len() >= 24);
    child.kill().and_then(|()| child.wait()).unwrap();
    project.attempt("run", &settings).expect(1, &["prompt 21", "gave no answer", "trying again"]);

    let sound = MockServer::start(move |request| answers.reply(request));
    project.run("run", &on(&sound));
    assert_eq!(sound.requests().len(), PROMPTS - 20);
    assert_eq!(project.samples(&on(&sound)), project.samples(DATA));
}

#[test]
fn sampling_sends_every_setting_and_a_seed_for_each_prompt() {
    let (project, answers) = project();
    let server = MockServer::start(move |request| answers.reply(request));
    project.samples(&format!("{} data={{temperature=0.7,top_k=5}} --unset=target.server.model", on(&server)));
    let sampled = Vec::from_iter(
        server.requests().into_iter().map(|own| own.body).filter(|own| own["temperature"] == 0.7),
    );
    let seeds =
        std::collections::HashSet::<String>::from_iter(sampled.iter().map(|own| own["seed"].to_string()));
    assert_eq!((sampled.len(), seeds.len()), (PROMPTS, PROMPTS));
    let fields =
        ["model", "top_k", "top_p", "min_p", "repeat_penalty", "max_tokens"].map(|name| &sampled[0][name]);
    assert_eq!(json!(fields), json!(["tiny", 5, 1.0, 0.0, 1.0, 9]));
}

#[test]
fn a_server_that_takes_only_text_gets_the_rendered_prompt() {
    let (project, _) = project();
    project.write("prompts.jsonl", "{\"prompt\": \"What is 1?\"}\n");
    let server = MockServer::start(|request| {
        match request.body["top_k"].is_null() && request.body["prompt"].is_string() {
            true => ok(json!({ "choices": [{ "text": "", "finish_reason": "stop" }] })),
            false => failure("400 Bad Request", "unknown field"),
        }
    });
    let samples = project.samples(&on(&server));
    assert_eq!(
        server.requests()[2].body["prompt"],
        "<|im_start|>user\nWhat is 1?<|im_end|>\n<|im_start|>assistant\n"
    );
    assert!(samples[0]["text"].as_str().unwrap().ends_with("assistant\n<|im_end|>"));
}

#[test]
fn the_key_goes_only_to_its_server_and_into_no_record() {
    const KEY: &str = "sk-not-to-be-seen";
    let (mut project, answers) = project();
    let elsewhere = MockServer::start(|_| None);
    project.variables.extend([("THE_KEY", KEY.into()), ("HTTP_PROXY", elsewhere.address.clone())]);
    let location = format!("307 Temporary Redirect\r\nlocation: {}/v1/completions", elsewhere.address);
    let server = MockServer::start(move |request| match request.number {
        0 => failure(&location, "moved"),
        1 => failure("401 Unauthorized", &format!("bad key {KEY}")),
        _ => answers.reply(request),
    });
    let url = format!("target.server={{url='{}/v1?token={KEY}',api_key_env='THE_KEY'}}", server.address);
    let said = [(2, "redirects"), (2, "[the key]"), (0, "")].map(|(code, phrase)| {
        project.attempt("run", &format!("{} {url}", on(&server))).expect(code, &[phrase])
    });
    assert!(said.iter().all(|own| !(own.stdout.clone() + &own.stderr).contains(KEY)));
    assert!(
        elsewhere.requests().is_empty()
            && server.requests().iter().all(|own| own.head.contains(&format!("Bearer {KEY}")))
    );
    project.command("reproduce run").expect(2, &["would send your environment variable THE_KEY"]);
    project.command("reproduce run --set target.server.api_key_env=THE_KEY").expect(0, &[]);
    project
        .attempt("pasted", &format!("{} target.server.api_key_env=hf_aB3", on(&server)))
        .expect(2, &["not the name"]);
    let files =
        glob::glob(project.path("**/*").to_str().unwrap()).unwrap().flatten().filter(|path| path.is_file());
    for path in files {
        assert!(!String::from_utf8_lossy(&std::fs::read(&path).unwrap()).contains(KEY), "{}", path.display());
    }
}

#[test]
fn another_model_a_short_context_and_settings_that_cannot_be_sent_are_refused() {
    let (project, answers) = project();
    project.run("other", "");
    let others = Answers::of(&project, "other/model");
    let other = MockServer::start(move |request| others.reply(request));
    project.attempt("refused", &on(&other)).expect(2, &["seems to serve a different model"]);
    let short = MockServer::start(move |request| match answers.number(request) {
        12 => ok(json!({ "choices": [{ "text": "a", "token_ids": [70], "finish_reason": "length" }] })),
        _ => answers.reply(request),
    });
    project.attempt("refused", &on(&short)).expect(2, &["prompt 13", "cut an answer off"]);

    let mut refusals = Refusals::default();
    let server = "target.server.url=http://127.0.0.1:1/v1";
    refusals.attempt(&project, server, &["nothing uses the server"]);
    refusals.attempt(&project, &format!("{DATA} target.server.url=localhost:8000"), &["http"]);
    refusals.attempt(
        &project,
        &format!("{DATA} {server} target.server.api_key_env=NOT_SET"),
        &["is not set"],
    );
    project.write("target/generation_config.json", r#"{"no_repeat_ngram_size": 2}"#);
    refusals.attempt(&project, &format!("{DATA} {server}"), &["no_repeat_ngram_size"]);
    refusals.assert_snapshot("target_server");
}
