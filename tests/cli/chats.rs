//! Conversations in their common shapes, through templates that each show one habit of real ones.

use serde_json::{Value, json};

use crate::support::*;

const CHAT: &str = "model.source = 'target'\ndata = { kind = 'chat', path = 'rows.jsonl', seq_len = 256 }
optimizer.adamw.lr = 2e-2\ntrain = { steps = 1, batch_size = 1 }\n";
const CALLS: &str =
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}";

/// Writes each message as `[r]BODY$`, where `$` is the end token, and asks for an answer with `[a]OPENER`.
pub fn template(body: &str, opener: &str) -> String {
    format!(
        "{{% set ns = namespace(seen=false) %}}{{% for t in tools or [] %}}{{{{ t | tojson }}}}{{% endfor %}}\
         {{% for m in messages %}}[{{{{ m.role[0] }}}}]{body}<|im_end|>{{% endfor %}}{{% if add_generation_prompt %}}[a]{opener}{{% endif %}}"
    )
}

pub fn with_calls() -> Project {
    project(&template(&format!("{{{{ m.content }}}}{CALLS}"), ""))
}

fn project(template: &str) -> Project {
    let project = Project::new();
    project.write("recipe.toml", CHAT);
    project.write("target/chat_template.jinja", template);
    project
}

/// The samples of one row, as `runner data` marks them.
#[track_caller]
fn marked(project: &Project, row: Value, flags: &str) -> Vec<String> {
    project.write("rows.jsonl", row.to_string());
    let shown = project
        .command(&format!("data recipe.toml {flags}"))
        .expect(0, &[])
        .stdout
        .replace("<|im_end|>", "$");
    let samples = shown.split("── data").skip(1);
    samples.map(|sample| sample.split_once('\n').unwrap().1.split("\n\n").next().unwrap().into()).collect()
}

fn said(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

#[test]
fn every_shape_of_a_tool_call_gives_one_sample() {
    let project = with_calls();
    let (asked, result, answer) = (said("user", "q"), said("tool", "r"), said("assistant", "a"));
    let function = json!({ "name": "f", "arguments": { "x": 1 } });
    let as_text = json!({ "name": "f", "arguments": "{\"x\": 1}" });
    let calls = [
        json!({ "role": "assistant", "content": null, "tool_calls": [{ "type": "function", "function": function }] }),
        json!({ "role": "assistant", "tool_calls": [{ "function": as_text }] }),
        json!({ "role": "assistant", "content": "", "tool_calls": [function] }),
        json!({ "role": "assistant", "tool_calls": json!([{ "function": function }]).to_string() }),
        json!({ "role": "assistant", "function_call": as_text }),
        json!({ "from": "function_call", "value": function.to_string() }),
        json!({ "role": "assistant", "content": [{ "type": "tool_use", "id": "1", "name": "f", "input": { "x": 1 } }] }),
    ];
    let results = [
        result,
        said("function", "r"),
        json!({ "from": "observation", "value": "r" }),
        json!({ "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "1", "content": "r" }] }),
    ];
    for (call, result) in calls.iter().zip(results.iter().cycle()) {
        let row = json!({ "messages": [asked, call, result, answer], "tools": "[{\"name\": \"f\"}]" });
        assert_eq!(marked(&project, row, ""), [r#"{"name": "f"}[u]q$[a]⟦f{"x": 1}$⟧[t]r$[a]⟦a$⟧"#], "{call}");
    }
}

#[test]
fn a_call_reaches_a_template_in_the_shape_that_it_writes() {
    let call = json!({ "role": "assistant", "tool_calls": [{ "function": { "name": "f", "arguments": "{\"x\":1}" } }] });
    let row = json!({ "messages": [said("user", "q"), call, said("tool", "r"), call] });
    let function = "m.tool_calls[0].function";
    let by_null = format!(
        "{{% if m.content is none %}}{{{{ {function}.arguments }}}}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
    );
    assert_eq!(
        marked(&project(&template(&by_null, "")), row.clone(), ""),
        [r#"[u]q$[a]⟦{"x":1}$⟧[t]r$[a]⟦{"x":1}$⟧"#]
    );
    let remembers = format!(
        "{{{{ m.content }}}}{{% if m.tool_calls %}}{{{{ '' if ns.seen else '!' }}}}{{% set ns.seen = true %}}\
         {{% for k, v in {function}.arguments | items %}}{{{{ k }}}}={{{{ v }}}}{{% endfor %}}{{% endif %}}"
    );
    assert_eq!(
        marked(&project(&template(&remembers, "")), row.clone(), ""),
        ["[u]q$[a]⟦!x=1$⟧[t]r$[a]⟦x=1$⟧"]
    );
    let deaf = project(&template("{{ m.content }}", ""));
    deaf.write("rows.jsonl", row.to_string());
    deaf.attempt("run", "")
        .expect(2, &["rows.jsonl:1", "leaves out the tool call of message 3", "data.chat_template"]);
}

#[test]
fn reasoning_is_trained_after_the_prompt_that_the_model_would_get() {
    let thought = |text: &str| said("assistant", &format!("<think>{text}</think>a"));
    let row = json!({ "messages": [said("user", "q"), thought("r"), said("user", "p"), thought("s")] });
    let strips = project(&template("{{ m.content.split('</think>') | last }}", "<think>"));
    assert_eq!(
        marked(&strips, row, ""),
        ["[u]q$[a]<think>⟦r</think>a$⟧", "[u]q$[a]a$[u]p$[a]<think>⟦s</think>a$⟧"]
    );

    let last_only = "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}";
    let project = project(&template(last_only, "{{ '<think></think>' if enable_thinking is false }}"));
    let answer = json!({ "role": "assistant", "content": "a", "reasoning": "r" });
    assert_eq!(
        marked(&project, json!({ "messages": [said("user", "q"), answer] }), ""),
        ["[u]q$[a]⟦<think>r</think>a$⟧"]
    );
    let mut row = json!({ "messages": [said("user", "q"), said("assistant", "a"), said("user", "p"), said("assistant", "b")] });
    let off = "--set data.chat_template_kwargs.enable_thinking=false";
    assert_eq!(marked(&project, row.clone(), off), ["[u]q$[a]⟦a$⟧[u]p$[a]<think></think>⟦b$⟧"]);
    row["chat_template_kwargs"] = json!({ "enable_thinking": true });
    assert_eq!(marked(&project, row, off), ["[u]q$[a]⟦a$⟧[u]p$[a]⟦<think></think>b$⟧"]);
}

#[test]
fn columns_of_prompts_and_answers_are_known_by_their_names() {
    let project = with_calls();
    let history = json!([said("user", "q"), said("assistant", "old"), said("user", "p")]);
    let cases = [
        (json!({ "instruction": "i", "input": "", "output": "a" }), "", "[u]i$[a]⟦a$⟧"),
        (json!({ "prompt": "q", "completion": "a" }), "", "[u]q$[a]⟦a$⟧"),
        (
            json!({ "prompt": history, "completion": [said("assistant", "a")] }),
            "",
            "[u]q$[a]old$[u]p$[a]⟦a$⟧",
        ),
        (json!({ "x": { "y": history } }), "--set data.messages_column=x.y", "[u]q$[a]⟦old$⟧[u]p$"),
    ];
    for (row, flags, expected) in cases {
        assert_eq!(marked(&project, row, flags), [expected]);
    }
    project.write("rows.jsonl", json!({ "instruction": "i", "input": "n", "output": "a" }).to_string());
    assert_eq!(project.samples("")[0]["text"], "[u]i\n\nn<|im_end|>[a]a<|im_end|>");
    assert_eq!(
        project.samples("data.prompt_column=['input','instruction']")[0]["text"],
        "[u]n\n\ni<|im_end|>[a]a<|im_end|>"
    );
}

#[test]
fn templates_are_chosen_as_in_transformers_and_exported() {
    let project = project(&template("{{ m.content }}", ""));
    project.write("target/additional_chat_templates/tool_use.jinja", template("T{{ m.content }}", "T"));
    let row = json!({ "messages": [said("user", "q"), said("assistant", "a")], "tools": [] });
    assert_eq!(marked(&project, row.clone(), ""), ["[u]Tq$[a]T⟦a$⟧"]);
    project.run("named", "");
    assert!(project.path("named/model/additional_chat_templates/tool_use.jinja").exists());

    let own = "data.chat_template=own.jinja";
    project.write("own.jinja", template("O{{ m.content }}", "O"));
    assert_eq!(marked(&project, row, &format!("--set {own}")), ["[u]Oq$[a]O⟦a$⟧"]);
    project.run("own", own);
    assert_eq!(project.text("own/model/chat_template.jinja"), project.text("own.jinja"));
    project.write("own.jinja", template("P{{ m.content }}", "P"));
    project.attempt("own", own).expect(2, &["its inputs have changed"]);
}

#[test]
fn an_export_stops_at_the_marker_that_it_was_trained_with() {
    let project = with_calls();
    project.write("target/generation_config.json", r#"{"eos_token_id": 319}"#);
    project.edit_json("target/tokenizer_config.json", |config| {
        config["added_tokens_decoder"] = json!({ "316": { "content": "<new>", "special": false } });
    });
    project.write("rows.jsonl", json!({ "prompt": "q", "completion": "<new>" }).to_string());
    let ids = project.samples("")[0]["ids"].as_array().unwrap().clone();
    assert_eq!(ids[ids.len() - 2], 316);
    project.run("run", "train.steps=40");
    let answer =
        project.command("generate run/model --prompt q --max-new-tokens 9 --json").expect(0, &[]).json();
    assert_eq!(answer["ids"], json!(ids[ids.len() - 2..]));
}
