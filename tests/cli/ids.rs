//! A run's `recipe.toml` holds every value that was worked out, and always leads back to that run.

use serde_json::Value;

use crate::support::*;

const BASE: &str = "data = { kind = 'tokenized', path = 'samples.jsonl', holdout = 2 }
optimizer.adamw.lr = 1e-3
train = { steps = 2, batch_size = 2, checkpoint_every = 1 }
";
const DRAFT: &str = "target.source = 'deep/model'\neval.speculative.timed_prompts = 1";

/// Each kind's name, whether it has a target, and as few of its keys as it needs.
const KINDS: [(&str, bool, &str); 8] = [
    ("pruned", true, "prune.keep = 2"),
    ("ranked", true, "prune = { keep = 2, by = 'importance' }"),
    (
        "llama",
        false,
        "model = { kind = 'llama', vocab_size = 320, hidden_size = 8, intermediate_size = 8, num_hidden_layers = 1, num_attention_heads = 2 }",
    ),
    ("gpt2", false, "model = { kind = 'gpt2', vocab_size = 320, n_embd = 8, n_layer = 1, n_head = 2 }"),
    ("fractus", false, ""),
    ("eagle_lite", true, "model.kind = 'eagle_lite'"),
    ("eagle3", true, "model.kind = 'eagle3'"),
    ("dflash", true, "model.kind = 'dflash'"),
];

const FRACTUS: &str = "data = { kind = 'tokens', path = 'ids.bin', seq_len = 8, order = 'streams' }
optimizer.adamw.lr = 1e-3
train = { steps = 2, batch_size = 2, checkpoint_every = 1 }
model = { kind = 'fractus', vocab_size = 320, d_model = 8, n_layers = 1, n_heads = 1, d_head = 8, n_experts = 4 }";

const ADVICE: &str = "If a value has changed, so has a default that stored runs rely on: add a row to \
                      src/recipe/changed_defaults.toml before you accept this snapshot.";

fn project(name: &str, has_target: bool, keys: &str) -> Project {
    let project = Project::new();
    copy(&fixture("pretraining/train.bin"), &project.path("ids.bin"));
    // Deep enough that the layers which a draft reads by default all differ.
    let deep = "model={kind='llama',vocab_size=320,hidden_size=8,intermediate_size=44,num_hidden_layers=12,\
                num_attention_heads=2,num_key_value_heads=1,max_position_embeddings=256}";
    project.run("deep", &format!("target=false prune=false train.steps=0 --unset=model.trainable {deep}"));
    let target = if has_target { DRAFT } else { "" };
    let recipe = if name == "fractus" { FRACTUS.into() } else { format!("{BASE}{target}\n{keys}") };
    project.write("recipe.toml", recipe);
    project.run("run", "");
    project
}

fn planned_id(project: &Project, arguments: &str) -> Value {
    project.command(&format!("plan {arguments} --json")).expect(0, &[]).json()["id"].take()
}

#[test]
fn every_kind_stores_its_resolved_values_and_resumes_from_them() {
    for (name, has_target, keys) in KINDS {
        let project = project(name, has_target, keys);
        let lock = project.json("run/lock.json");
        let stored: toml::Value = toml::from_str(&project.text("run/recipe.toml")).unwrap();
        let stored = serde_json::json!(stored);
        let mut lines = String::new();
        for (key, value) in lock["resolved"].as_object().unwrap() {
            assert_eq!(stored.pointer(&format!("/{}", key.replace('.', "/"))), Some(value), "{name}: {key}");
            lines += &format!("{key} = {value}\n");
        }
        insta::with_settings!({ description => ADVICE, prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!(format!("resolved_{name}"), lines);
        });

        project.copy_as_stopped_before("run", "stopped", 2);
        project.command("stopped/recipe.toml --out stopped").expect(0, &["resuming from step 1"]);
        project.assert_same_run("run", "stopped");
        assert_eq!(project.json("stopped/lock.json")["id"], lock["id"], "{name}");
        assert_eq!(project.text("stopped/recipe.toml"), project.text("run/recipe.toml"), "{name}");
    }
}

#[test]
fn an_edited_copy_is_another_run() {
    let project = project("eagle3", true, "model.kind = 'eagle3'");
    let id = project.json("run/lock.json")["id"].take();
    let stored = project.text("run/recipe.toml");
    // One key that the recipe set, one at its default, and two that were worked out.
    for (line, edit) in [
        ("lr = 0.001", "lr = 0.002"),
        ("seed = 0", "seed = 1"),
        ("fc_norm = false", "fc_norm = true"),
        ("intermediate_size = 44", "intermediate_size = 40"),
    ] {
        assert!(stored.contains(line), "{line} in {stored}");
        project.write("run/recipe.toml", stored.replace(line, edit));
        assert_ne!(planned_id(&project, "run/recipe.toml"), id, "{edit}");
        project.command("run/recipe.toml --out run").expect(2, &["holds a different run"]);
    }
    project.write("run/recipe.toml", format!("# A comment changes nothing.\n{stored}"));
    assert_eq!(planned_id(&project, "run/recipe.toml"), id);
    assert_eq!(
        planned_id(&project, "run/recipe.toml --set seed=1"),
        planned_id(&project, "recipe.toml --set seed=1")
    );
}

#[test]
fn a_changed_recipe_is_given_the_command_that_resumes_the_run() {
    let project = project("pruned", true, "prune.keep = 2");
    project.copy_as_stopped_before("run", "it's stopped", 2);
    project.write("recipe.toml", project.text("recipe.toml").replace("1e-3", "1e-2"));
    let arguments = ["recipe.toml", "--out", "it's stopped"].map(String::from);
    let refused = Outcome::of(project.spawn_words(&arguments)).expect(2, &["holds a different run"]);
    let command = refused.stderr.split('`').find_map(|part| part.strip_prefix("runner ")).unwrap();
    Outcome::of(project.spawn_words(&shlex::split(command).unwrap())).expect(0, &["resuming from step 1"]);
    project.assert_same_run("run", "it's stopped");

    project.write("samples.jsonl", project.text("samples.jsonl").repeat(2));
    let refused = project.attempt("run", "").expect(2, &["its inputs have changed"]);
    assert!(!refused.stderr.contains("resumes that run"), "{}", refused.stderr);
}

#[test]
fn variables_override_files_and_set_overrides_variables() {
    let mut project = Project::new();
    project.write("child.toml", "extends = 'recipe.toml'\nseed = 1\ntrain.batch_size = 3");
    for (name, value) in [
        ("RUNNER__SEED", "2"),
        ("RUNNER__TRAIN__BATCH_SIZE", "5"),
        ("RUNNER__OPTIMIZER__ADAMW__LR", "0.5"),
        ("RUNNER__OPTIMIZER__ADAMW__EPS", "1e-4"),
        ("RUNNER__DATA__ORDER", "random"),
        ("RUNNER__DESCRIPTION", "2024"),
        ("RUNNER__PRUNE__KEEP_LAYERS", "[1]"),
    ] {
        project.variables.push((name, value.into()));
    }
    let recipe = &project.command("plan child.toml --json --set seed=3").expect(0, &[]).json()["recipe"];
    for (pointer, expected) in [
        ("/seed", "3"),
        ("/train/batch_size", "5"),
        ("/train/steps", "10"),
        ("/optimizer/adamw/lr", "0.5"),
        ("/optimizer/adamw/eps", "0.0001"),
        ("/optimizer/adamw/betas", "[0.9,0.95]"),
        ("/data/order", "\"random\""),
        ("/description", "\"2024\""),
        ("/prune/keep_layers", "[1]"),
    ] {
        assert_eq!(recipe.pointer(pointer).unwrap().to_string(), expected, "{pointer}");
    }
}
