//! What a run reports of a draft is what a server would, and a run that learns nothing fails.

use serde_json::json;

use crate::support::*;

const WEIGHTS: &str = "target/model.safetensors";
const DECODED: &str = "train.steps=0 data.holdout=4 eval.speculative={max_new_tokens=20,timed_prompts=0}";

#[test]
fn a_target_that_is_not_finite_is_named() {
    let project = Project::new();
    project.edit_tensor(WEIGHTS, "model.layers.1.mlp.up_proj.weight", |weight| weight * f64::NAN);
    project.attempt("nan", DECODED).expect(2, &["model.layers.1.mlp.up_proj.weight is not finite"]);
    copy(&fixture("models/llama"), &project.path("target"));
    for name in ["up_proj", "down_proj"] {
        project.edit_tensor(WEIGHTS, &format!("model.layers.2.mlp.{name}.weight"), |weight| weight * 1e30);
    }
    project.attempt("overflow", DECODED).expect(1, &["the target: the output of layer 2 is not finite"]);
    project.command("generate target --ids 5,6").expect(1, &["layer 2 is not finite"]);
}

#[test]
fn a_perfect_draft_has_every_proposal_accepted() {
    let project = Project::new();
    for count in [4, 15] {
        project.run(
            &format!("run{count}"),
            &format!("{DECODED} prune=false eval.speculative.draft_tokens={count}"),
        );
        assert_eq!(project.metric(&format!("run{count}"), "eval.acceptance_length"), f64::from(count + 1));
    }
    assert_eq!(project.metric("run4", "eval.answers_cut"), 1.0);
    project.write(
        "target/generation_config.json",
        json!({ "eos_token_id": Vec::from_iter(0..200) }).to_string(),
    );
    project.run("ended", &format!("{DECODED} prune=false"));
    assert_eq!(
        ["eval.acceptance_length", "eval.answers_cut"].map(|name| project.metric("ended", name)),
        [5.0, 0.0]
    );
}

#[test]
fn the_card_gives_each_command_with_its_own_figure() {
    let project = Project::new();
    let eagle = "prune=false --unset=model.trainable model.kind=eagle3";
    project.run("run", &format!("{DECODED} {eagle} eval.speculative.timed_prompts=2"));
    let [low, speedup, high, count, length] = ["_low", "", "_high", "_draft_tokens", "_acceptance_length"]
        .map(|ending| project.metric("run", &format!("eval.speedup{ending}")));
    assert!(low < speedup && speedup < high && length <= count + 1.0);
    let card = project.text("run/model/README.md");
    let promise =
        format!("At a draft length of {count}, runner measured an acceptance length of {length:.2}.");
    assert_eq!(card.matches(&promise).count(), 4, "{card}");
    assert!(
        card.contains(&format!("--draft-tokens {count} ")) && card.contains(&format!("tokens\":{count}}}")),
        "{card}"
    );
    project.run("narrow", &format!("{DECODED} model.draft_vocab_size=50"));
    assert!(!project.text("narrow/model/README.md").contains("assistant_model"));
}

#[test]
fn a_generation_config_acts_as_in_transformers() {
    let project = Project::new();
    let expected: serde_json::Value =
        serde_json::from_slice(&std::fs::read(fixture("generation.json")).unwrap()).unwrap();
    project.run("draft", "");
    for case in expected["greedy"].as_array().unwrap() {
        project.write("target/generation_config.json", case["config"].to_string());
        let prompt = expected["prompt"].to_string().replace(['[', ']'], "");
        for draft in ["", "--draft draft/model"] {
            let done = project
                .command(&format!("generate target --ids {prompt} --max-new-tokens 40 --json {draft}"));
            assert_eq!(done.expect(0, &[]).json()["ids"], case["ids"], "{} {draft}", case["config"]);
        }
    }
}

#[test]
fn labels_follow_the_generation_config_unless_the_recipe_overrides_it() {
    let project = Project::new();
    project.write("prompts.jsonl", "{\"prompt\": \"one\"}\n{\"prompt\": \"two\"}\n");
    let loss = |run: &str, settings: &str| {
        project.run(
            run,
            &format!(
                "data={{kind='prompts',path='prompts.jsonl',max_new_tokens=30}} train.steps=1 {settings}"
            ),
        );
        project.metric(run, "train.loss")
    };
    let greedy = loss("greedy", "");
    assert_ne!(loss("sampled", "data.temperature=2"), greedy);
    project.edit_json("target/generation_config.json", |config| config["top_k"] = 1.into());
    assert_eq!(loss("narrow", "data.temperature=2"), greedy);
    assert_eq!(loss("wide", "data.temperature=2 data.top_k=0"), project.metric("sampled", "train.loss"));
    project.edit_json("target/generation_config.json", |config| config["repetition_penalty"] = 5.into());
    assert_ne!(loss("penalised", ""), greedy);
    assert_eq!(loss("off", "data.repetition_penalty=1"), greedy);
    project.edit_json("target/generation_config.json", |config| config["typical_p"] = 0.5.into());
    project
        .attempt("bad", "data={kind='prompts',path='prompts.jsonl'}")
        .expect(2, &["typical_p", "target.generation_config"]);
    assert_eq!(loss("ignored", "target.generation_config=false"), greedy);
}

#[test]
fn a_run_in_which_nothing_gets_a_gradient_fails() {
    let project = Project::new();
    let settings = "model.trainable=['lm_head.weight'] loss={feature={}}";
    for _ in 0..2 {
        project.attempt("run", settings).expect(1, &["no trained tensor got a gradient in 10 steps"]);
    }
    project.attempt("long", &format!("{settings} train.steps=100000")).expect(1, &["in 100 steps"]);
}
