//! What a run computes.

use candle_core::DType;
use serde_json::{Value, json};

use crate::support::*;

fn expected() -> Value {
    serde_json::from_slice(&std::fs::read(fixture("training/expected.json")).unwrap()).unwrap()
}

const MIX: &str =
    "loss.cross_entropy.weight=0.3 loss.kl={weight=0.5,temperature=2} loss.total_variation.weight=0.35";

#[test]
fn ten_steps_follow_pytorch() {
    let (project, expected) = (Project::new(), expected());
    let all_weights = "--unset=model.trainable schedule.kind=linear schedule.floor=0 \
                       optimizer.adamw.weight_decay=0.1 optimizer.adamw.weight_decay_on=matrices";
    for (case, settings) in [
        ("cross_entropy", ""),
        ("all_weights", all_weights),
        ("target_labels", "loss.cross_entropy.target_label_fraction=1"),
        ("mix", MIX),
        ("reverse_kl", "loss.kl.direction=reverse"),
    ] {
        project.run(case, settings);
        for (metric, tolerance) in [("loss", 1e-4), ("grad_norm", 1e-4), ("lr", 1e-12), ("accuracy", 1e-6)] {
            assert_near(
                &project.series(case, &format!("train.{metric}")),
                &numbers(&expected[case][metric]),
                tolerance,
            );
        }
        for (term, values) in expected[case]["terms"].as_object().unwrap() {
            assert_near(&project.series(case, &format!("loss.{term}")), &numbers(values), 1e-4);
        }
    }
}

#[test]
fn the_split_of_a_step_does_not_matter() {
    let project = Project::new();
    project.run("whole", MIX);
    project.run("split", &format!("{MIX} train.batch_size=1 train.accumulate=4"));
    for metric in ["train.loss", "train.grad_norm", "loss.kl", "loss.total_variation"] {
        assert_near(&project.series("split", metric), &project.series("whole", metric), 2e-5);
    }
    assert_eq!(project.json("split/lock.json")["id"], project.json("whole/lock.json")["id"]);
}

#[test]
fn threads_and_recomputation_leave_every_bit() {
    let project = Project::new();
    let settings = "--unset=model.trainable train.batch_size=16";
    project.run("one", &format!("{settings} train.threads=1"));
    project.run("five", &format!("{settings} train.threads=5 train.recompute=true"));
    project.assert_same_run("one", "five");
}

#[test]
fn the_portable_path_follows_pytorch_too() {
    let mut project = Project::new();
    project.variables.push(("RUNNER_SIMD", "portable".into()));
    project.run("run", MIX);
    assert_near(&project.series("run", "train.loss"), &numbers(&expected()["mix"]["loss"]), 1e-4);
}

#[test]
fn bf16_follows_f32_loosely() {
    let project = Project::new();
    project.run("run", "train.precision=bf16");
    assert_near(&project.series("run", "train.loss"), &numbers(&expected()["cross_entropy"]["loss"]), 0.05);
}

#[test]
fn every_key_of_the_id_changes_the_run() {
    let project = Project::new();
    let base = "data.order=shuffled data.holdout=5 loss.kl={} loss.cross_entropy={} eval.speculative={max_new_tokens=16,timed_prompts=0} \
                prune.keep_layers=[0,1,2]";
    project.run("base", base);
    let changes = "seed=1 model.trainable=['layers.0.*'] prune.keep_layers=[1,2,3] prune.keep=3 data.seq_len=12 data.order=random \
        data.order=streams data.limit=14 data.holdout=0.5 data.drop_last=false loss.cross_entropy.weight=2 \
        loss.cross_entropy.target_label_fraction=0.5 loss.kl.weight=2 loss.kl.temperature=3 loss.kl.direction=reverse \
        loss.total_variation={} optimizer.adamw.lr=1e-3 optimizer.adamw.betas=[0.5,0.9] optimizer.adamw.eps=0.1 \
        optimizer.adamw.weight_decay=0.5 optimizer.adamw.weight_decay_on=matrices schedule.kind=linear schedule.floor=0.5 \
        schedule.warmup_steps=3 schedule.warmup_fraction=0.5 schedule.warmup_from=0.5 train.steps=9 train.epochs=2 train.batch_size=3 \
        train.accumulate=2 train.clip_norm=false train.precision=bf16 eval.every=5 eval.limit=2 eval.order=random eval.batches=1 \
        eval.speculative.draft_tokens=1 eval.speculative.max_new_tokens=9 eval.speculative.temperature=1";
    for (index, change) in changes.split_whitespace().enumerate() {
        let out = format!("run{index}");
        project.run(&out, &format!("{base} {change}"));
        assert_ne!(project.log(&out), project.log("base"), "{change} does nothing");
        assert_ne!(
            project.json(&format!("{out}/lock.json"))["id"],
            project.json("base/lock.json")["id"],
            "{change}"
        );
    }
}

#[test]
fn importance_matches_pytorch_and_chooses_the_layers() {
    let project = Project::new();
    project.run("run", "prune.keep=2 prune.by=importance");
    let importance = numbers(&expected()["importance"]);
    let ranking = project.json(&format!("{}/figures.json", project.stage("rank").unwrap()));
    assert_near(&numbers(&ranking["figures"]), &importance, 1e-5);
    let top =
        (0..4).filter(|&layer| importance.iter().filter(|&&other| other > importance[layer]).count() < 2);
    assert_eq!(project.json("run/summary.json")["layers"], json!(top.collect::<Vec<_>>()));
    project.command("export run --out again").expect(0, &[]);
    assert!(project.bytes("again/model.safetensors") == project.bytes("run/model/model.safetensors"));
}

#[test]
fn tied_weights_stay_tied_in_their_own_type() {
    let project = Project::new();
    project.write("small.jsonl", r#"{"input_ids": [3, 4, 5, 6], "loss_mask": [0, 1, 1, 1]}"#);
    for (family, dtype) in [("llama3", DType::BF16), ("mistral", DType::F16)] {
        copy(&fixture("models").join(family), &project.path(family));
        let out = format!("{family}-run");
        project.run(
            &out,
            &format!(
                "target.source={family} prune=false data.path=small.jsonl model.trainable=['lm_head.weight']"
            ),
        );
        let trained = project.tensors(&format!("{out}/checkpoints/step-000010/weights.safetensors"));
        assert_eq!(Vec::from_iter(trained.keys()), ["embed_tokens.weight"]);
        let exported = project.tensors(&format!("{out}/model/model.safetensors"));
        assert!(
            !exported.contains_key("lm_head.weight")
                && exported.values().all(|tensor| tensor.dtype() == dtype)
        );
        assert_eq!(project.json(&format!("{out}/model/config.json"))["tie_word_embeddings"], true);
        let losses = project.series(&out, "train.loss");
        assert!(losses[9] < losses[0]);
    }
}

#[test]
fn an_export_keeps_its_layers_windows_and_the_whole_context() {
    let project = Project::new();
    project.write("small.jsonl", r#"{"input_ids": [3, 4, 5, 6], "loss_mask": [0, 1, 1, 1]}"#);
    for (family, layers, types) in
        [("qwen2", "[1,3]", ["full", "sliding"]), ("qwen3", "[2,3]", ["sliding", "full"])]
    {
        copy(&fixture("models").join(family), &project.path(family));
        let out = format!("{family}-run");
        project.run(
            &out,
            &format!(
                "target.source={family} prune.keep_layers={layers} data.path=small.jsonl data.seq_len=32"
            ),
        );
        let config = project.json(&format!("{out}/model/config.json"));
        assert_eq!(config["layer_types"], json!(types.map(|kind| format!("{kind}_attention"))));
        assert_eq!([&config["num_hidden_layers"], &config["max_position_embeddings"]], [2, 256]);
        let generate = format!(
            "generate {family} --json --max-new-tokens 20 --ids {}",
            Vec::from_iter((0..200).map(|id| (id % 90).to_string())).join(",")
        );
        let (plain, drafted) = (
            project.command(&generate).json(),
            project.command(&format!("{generate} --draft {out}/model")).json(),
        );
        assert_eq!(drafted["ids"], plain["ids"]);
        assert_eq!(
            numbers(&drafted["rounds"]).iter().sum::<f64>() + 1.0,
            numbers(&plain["ids"]).len() as f64
        );
    }
}

#[test]
fn an_unpruned_draft_is_always_accepted() {
    let project = Project::new();
    project.edit_json("target/generation_config.json", |config| config["eos_token_id"] = json!([]));
    project.run(
        "run",
        "prune=false train.steps=0 data.holdout=3 eval.speculative={max_new_tokens=21,timed_prompts=2}",
    );
    assert_eq!(
        ["eval.top1_agreement", "eval.acceptance_length"].map(|name| project.metric("run", name)),
        [1.0, 5.0]
    );
    assert_near(
        &[project.metric("run", "eval.perplexity")],
        &[project.metric("run", "eval.loss").exp()],
        1e-9,
    );
    assert!(project.metric("run", "eval.speedup") > 0.0);
    assert_eq!(project.log("run").len(), 1);
}

#[test]
fn the_held_out_loss_is_the_training_loss_of_the_same_samples() {
    let project = Project::new();
    project
        .run("run", "eval.path=samples.jsonl eval.overlap=allow eval.limit=4 eval.batch_size=3 eval.every=4");
    let steps: Vec<Value> = project
        .log("run")
        .iter()
        .filter(|line| line["eval.loss"].is_f64())
        .map(|line| line["step"].clone())
        .collect();
    assert_eq!(steps, [0, 4, 8, 10]);
    let (held_out, training) =
        (project.series("run", "eval.loss"), numbers(&expected()["cross_entropy"]["loss"]));
    assert_near(&held_out[..3], &[training[0], training[4], training[8]], 1e-4);
    assert_eq!(project.json("run/summary.json")["metrics_before"]["eval.loss"], held_out[0]);
}

#[test]
fn the_best_checkpoint_is_the_product() {
    let project = Project::new();
    project.run(
        "run",
        "data.holdout=4 train.steps=60 optimizer.adamw.lr=1e-2 eval.every=3 eval.best.minimize=eval.loss",
    );
    let losses = project.series("run", "eval.loss");
    let best = (0..losses.len()).min_by(|&a, &b| losses[a].total_cmp(&losses[b])).unwrap();
    assert!(0 < best && best < losses.len() - 1, "{losses:?}");
    assert_eq!(project.metric("run", "eval.loss"), losses[best]);
    assert_eq!(project.json("run/summary.json")["exported_step"], 3 * best);
    project.command("export run --out best").expect(0, &[]);
    project.command("export run --step 60 --out last").expect(0, &[]);
    let product = project.bytes("run/model/model.safetensors");
    assert!(
        project.bytes("best/model.safetensors") == product
            && project.bytes("last/model.safetensors") != product
    );
}
