//! `[[data.mix]]`

use serde_json::json;

use crate::support::*;

const MIXTURE: &str = "model.source = 'target'
optimizer.adamw.lr = 1e-2
train = { steps = 10, batch_size = 4, checkpoint_every = 3 }

[data]
seq_len = 64
holdout = 3

[[data.mix]]
kind = 'tokenized'
path = 'short.jsonl'
weight = 3

[[data.mix]]
name = 'prose'
kind = 'text'
path = 'a.txt'
seq_len = 20
";

/// Samples of 5 tokens, and windows of 21.
pub fn project(more: &str) -> Project {
    let project = Project::new();
    project.write("recipe.toml", format!("{MIXTURE}{more}"));
    project.write("short.jsonl", String::from_iter((0..12).map(|seed| row(&noise(seed, 5, 300), 2))));
    project.write("a.txt", String::from_iter(noise(0, 200, 99).iter().map(|number| format!("{number} "))));
    project
}

#[test]
fn sources_are_drawn_by_weight_measured_apart_and_resumed_exactly() {
    let project = project("");
    project.run("run", "");
    assert_eq!(project.series("run", "train.tokens"), [3.0 * 5.0 + 21.0; 10]);
    let [all, short, prose] =
        ["", "short.", "prose."].map(|source| project.metric("run", &format!("eval.{source}loss")));
    // The held-out samples have 3 labels, and 20.
    assert_near(&[all], &[(3.0 * short + 20.0 * prose) / 23.0], 1e-5);
    project.copy_as_stopped_before("run", "stopped", 10);
    project.command("stopped/recipe.toml --out stopped").expect(0, &["resuming from step 9"]);
    project.assert_same_run("run", "stopped");
    assert!(project.command("reproduce run").expect(0, &[]).stdout.contains("bit-identical"));

    project.run("one", "data.mix.1.weight=0");
    assert_eq!(project.series("one", "train.tokens"), [20.0; 10]);
    assert!(project.metric("one", "eval.prose.loss") > prose);
    let shown = project.command("data recipe.toml").expect(0, &[]).stdout;
    assert!(shown.contains("75.0%") && shown.contains("── prose, sample 1"), "{shown}");
}

#[test]
fn weights_are_swept_on_one_held_out_set() {
    let project = project("[sweep]\nminimize = 'eval.prose.loss'\ngrid = { 'data.mix.1.weight' = [0, 9] }");
    project.run("sweep", "");
    assert_eq!(project.plan("sweep=false")["id"], project.plan("sweep=false data.mix.1.weight=1")["id"]);
    let best: toml::Table = project.text("sweep/best.toml").parse().unwrap();
    assert_eq!(json!(best)["data"]["mix"][1]["weight"], 9.0);
    project.write("recipe.toml", format!("{MIXTURE}[sweep.grid]\n'data.mix.0.holdout' = [2, 3]"));
    project.attempt("other", "").expect(2, &["is not comparable"]);
}

#[test]
fn what_one_source_holds_out_stays_out_of_the_others() {
    let project =
        project("[[data.mix]]\nkind = 'tokenized'\npath = 'copy.jsonl'\nholdout = 1\nholdout_from = 'end'");
    project.write("copy.jsonl", project.text("short.jsonl") + &row(&[1, 2, 3], 2));
    project.attempt("run", "").expect(0, &["3 of 12 training samples repeat held-out ones"]);
}

#[test]
fn a_bad_mixture_is_refused_at_its_key() {
    let project = project("");
    for (settings, phrase) in [
        ("data.mix.2.weight=1", "has no table 2"),
        ("data.mix.prose.weight=1", "data.mix.0.weight"),
        ("data.mix.0.wieght=1", "did you mean `weight`"),
        ("data.mix.0.weight=0 data.mix.1.weight=0", "any weight"),
        ("data.mix.0.name=prose", "cannot name"),
        ("data.mix.0.stride=4", "`data.mix.0.stride` does nothing"),
        ("data.prompt_column=q", "`data.prompt_column` does nothing"),
        ("data.order=streams", "cannot be read in `streams`"),
    ] {
        project.attempt("run", settings).expect(2, &[phrase]);
    }
    project.write("recipe.toml", MIXTURE.replace("a.txt", "b.txt"));
    project.attempt("run", "").expect(2, &["recipe.toml:17", "b.txt matches no file"]);
}

#[test]
fn a_stored_mixture_of_kinds_means_the_same_and_compares_by_key() {
    let project = Project::new();
    project.write("prompts.jsonl", json!({ "prompt": "q" }).to_string());
    project.write(
        "chats.jsonl",
        json!({ "messages": [{ "role": "user", "content": "p" }, { "role": "assistant", "content": "a" }] })
            .to_string(),
    );
    let mix = "--unset=data data={max_new_tokens=3,mix=[{kind='prompts',path='prompts.jsonl'},{kind='chat',path='chats.jsonl'}]}";
    project.run("run", mix);
    project.command("run/recipe.toml --out run").expect(0, &["already finished"]);
    project.run("other", &format!("{mix} data.mix.1.weight=2"));
    let shown = project.command("compare run other").expect(0, &[]).stdout;
    assert!(shown.contains("data.mix.1.weight") && !shown.contains("data.mix.0"), "{shown}");
}
