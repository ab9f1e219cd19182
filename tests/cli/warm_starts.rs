//! A warm start takes all that its weights mean, or is refused; and only weights with one start are merged.

use serde_json::json;

use crate::support::*;

const EAGLE3: &str = "prune=false --unset=model.trainable model.kind=eagle3 data.holdout=4";

fn same_evaluation(project: &Project, a: &str, b: &str) {
    for metric in ["eval.loss", "eval.accuracy"] {
        assert_near(&[project.metric(a, metric)], &[project.metric(b, metric)], 1e-6);
    }
}

#[test]
fn names_map_through_the_pruning() {
    let project = Project::new();
    let weights = |run: &str| project.bytes(&format!("{run}/model/model.safetensors"));
    for (name, pruning) in [("listed", ""), ("ranked", "prune={keep=2,by='importance'}")] {
        project.run(name, &format!("{pruning} train.steps=0"));
        for (index, init) in ["target", "target/model.safetensors"].iter().enumerate() {
            project.run(&format!("{name}{index}"), &format!("{pruning} train.steps=0 model.init={init}"));
            assert!(weights(name) == weights(&format!("{name}{index}")), "{name} from {init}");
        }
    }
    project.run("three", "prune.keep_layers=[0,2,3] train.steps=0");
    project.run("two", "model.init=three/model train.steps=0");
    assert!(weights("two") == weights("listed"));
    project.run("trained", "");
    for init in ["trained/model", "trained/checkpoints/step-000010"] {
        let settings = format!("prune.keep_layers=[1,2] model.init={init}");
        project
            .attempt("bad", &settings)
            .expect(2, &["has the source's layers [0, 3], but the model keeps [1, 2]"]);
    }
}

#[test]
fn a_checkpoint_gives_its_runs_vocabulary_and_architecture() {
    let project = Project::new();
    project.write("val.jsonl", project.text("samples.jsonl"));
    project.write("other.jsonl", noise_rows(0..20));
    let common =
        "prune=false --unset=model.trainable model.kind=eagle3 eval={path='val.jsonl',overlap='allow'}";
    project.run(
        "run",
        &format!("{common} model={{depth=3,fc_norm=true,draft_vocab_size=60}} train.checkpoint_every=5"),
    );
    let again = format!("{common} train.steps=0 data.path=other.jsonl");
    project.run("export", &format!("{again} model.init=run/model"));
    same_evaluation(&project, "run", "export");
    std::fs::remove_dir_all(project.path("run/model")).unwrap();
    project.run("checkpoint", &format!("{again} model.init=run/checkpoints/step-000010"));
    same_evaluation(&project, "run", "checkpoint");
    copy(&project.path("run/checkpoints/step-000010"), &project.path("loose"));
    project
        .attempt("bad", &format!("{again} model.init=loose"))
        .expect(2, &["other settings", "runner export"]);
    let deeper = format!("{again} model.init=export/model");
    assert_ne!(project.plan(&deeper)["id"], project.plan(&format!("{deeper} model.depth=7"))["id"]);
}

#[test]
fn a_model_from_scratch_takes_its_unset_keys_from_init() {
    let project = Project::new();
    let common = "target=false prune=false --unset=model.trainable train.steps=0 data.holdout=4";
    for family in ["llama", "llama3", "mistral"] {
        copy(&fixture(&format!("models/{family}")), &project.path(family));
        project.write("samples.jsonl", noise_rows(0..12));
        let warm = format!("{common} model={{kind='llama',init='{family}'}}");
        if family == "mistral" {
            project.attempt("bad", &warm).expect(2, &["`sliding_window`"]);
            continue;
        }
        project.run(&format!("{family}-source"), &format!("{common} model.source={family}"));
        project.run(&format!("{family}-init"), &warm);
        same_evaluation(&project, &format!("{family}-source"), &format!("{family}-init"));
    }
    let warm = format!("{common} model={{kind='llama',init='llama'}}");
    for (key, phrase) in [
        ("rope_theta=10000", "`rope_theta` 1000.0, but the model has 10000.0"),
        ("rms_norm_eps=1e-6", "epsilon"),
        ("num_hidden_layers=2", "the model does not have: layers.2."),
        ("tie_word_embeddings=true", "separate lm_head.weight"),
    ] {
        project.attempt("bad", &format!("{warm} model.{key}")).expect(2, &[phrase]);
    }
    project.run("insisted", &format!("{warm} model.rope_theta=10000 model.init_mismatch=skip"));

    let sizes = "kind='gpt2',vocab_size=50,n_embd=16,n_layer=1,n_head=2,n_positions=64";
    project.run(
        "untied",
        &format!("{common} train.steps=5 model={{{sizes},tie_word_embeddings=false,bias=false}}"),
    );
    project.run("gpt2", &format!("{common} model={{kind='gpt2',init='untied/model'}}"));
    same_evaluation(&project, "untied", "gpt2");
    let file = format!("{common} model={{{sizes},init='untied/model/model.safetensors'}}");
    project.attempt("bad", &file).expect(2, &["separate lm_head.weight"]);
}

#[test]
fn only_runs_with_one_start_are_merged() {
    let project = Project::new();
    project.run("a", "");
    project.run("b", "seed=1 data.order=shuffled");
    project.run("later", "--from=b train.steps=12");
    project.run("c", "prune.keep_layers=[1,2]");
    project.command("export c --out exported").expect(0, &[]);
    project.command("merge a later --out mean").expect(0, &[]);
    for other in ["c", "c/model", "exported"] {
        project
            .command(&format!("merge a {other} --out bad"))
            .expect(2, &["same weights", "[0, 3] and [1, 2]"]);
    }
    for seed in 0..2 {
        project.run(&format!("drawn{seed}"), &format!("{EAGLE3} seed={seed}"));
    }
    project.command("merge drawn0 drawn1 --out bad").expect(2, &["did not start from the same weights"]);
    assert!(!project.path("bad").exists());
}

#[test]
fn defaults_fit_a_small_target() {
    let project = Project::new();
    let six = "model={kind='llama',vocab_size=320,hidden_size=8,intermediate_size=8,num_hidden_layers=6,\
               num_attention_heads=2,max_position_embeddings=128}";
    project.run("six", &format!("target=false prune=false train.steps=0 --unset=model.trainable {six}"));
    project.run("draft", &format!("{EAGLE3} target.source=six/model"));
    assert_eq!(project.json("draft/lock.json")["resolved"]["model.target_layers"], json!([0, 2, 4]));
    project.run("block", &format!("{EAGLE3} target.source=six/model model.kind=dflash train.steps=0"));
    assert_eq!(project.json("block/lock.json")["resolved"]["model.target_layers"], json!([0, 1, 2, 3, 4]));
    let student = "target.source=six/model model.source=target prune.keep=1 loss.kl={} --unset=data.seq_len";
    assert_eq!(project.plan(student)["recipe"]["data"]["seq_len"], 128);
}

#[test]
fn each_file_is_applied_once_after_its_parents() {
    let project = Project::new();
    project.write("fast.toml", "extends = 'recipe.toml'\noptimizer.adamw.lr = 0.5");
    project.write("short.toml", "extends = './recipe.toml'\ntrain.steps = 3");
    project.write("both.toml", "extends = ['fast.toml', 'short.toml']");
    let recipe = project.command("plan both.toml --json").expect(0, &[]).json()["recipe"].take();
    assert_eq!(json!([recipe["optimizer"]["adamw"]["lr"], recipe["train"]["steps"]]), json!([0.5, 3]));
}

#[test]
fn going_on_from_a_finished_schedule_shows_the_jump() {
    let project = Project::new();
    project.run("run", "");
    let longer = "--from run --set train.steps=100";
    for command in [format!("plan recipe.toml {longer}"), format!("recipe.toml {longer}")] {
        project.command(&command).expect(0, &["the learning rate jumps from 4.03e-4 at step 10 to 2.96e-3"]);
    }
    project.run("flat", "schedule.kind=constant");
    assert!(!project.run("on", "schedule.kind=constant --from=flat train.steps=12").stderr.contains("jumps"));
}
