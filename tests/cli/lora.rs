//! `[lora]`, and PEFT's adapters as sources.

use candle_core::{DType, Tensor};
use serde_json::json;

use crate::refusals::Refusals;
use crate::support::*;

const WEIGHTS: &str = "adapter_model.safetensors";
/// For the usual recipe, with all its layers.
const LORA: &str = "lora={rank=2,alpha=4} prune=false optimizer.adamw.lr=2e-2";

/// With the recipe that PEFT followed, the family's model, and the adapter that PEFT trained as `peft`.
fn as_in_peft(family: &str) -> Project {
    let project = Project::new();
    for file in ["recipe.toml", "samples.jsonl"] {
        copy(&fixture(&format!("lora/{file}")), &project.path(file));
    }
    copy(&fixture(&format!("models/{family}")), &project.path(&format!("models/{family}")));
    copy(&fixture(&format!("lora/{family}")), &project.path("peft"));
    project
}

fn flat(tensor: &Tensor) -> Vec<f64> {
    tensor.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

/// The loss of the first sample, with the model of these settings.
fn first_loss(project: &Project, name: &str, settings: &str) -> f64 {
    project.run(name, &format!("train.steps=1 {settings}"));
    project.series(name, "train.loss")[0]
}

#[test]
fn losses_gradients_and_adapters_are_pefts() {
    let all: serde_json::Value =
        serde_json::from_slice(&std::fs::read(fixture("lora/expected.json")).unwrap()).unwrap();
    for (family, expected) in all.as_object().unwrap() {
        let project = as_in_peft(family);
        let modules = expected["modules"].as_array().map(|own| format!("lora.modules={}", json!(own)));
        project.run("run", &format!("model.source=models/{family} {}", modules.unwrap_or_default()));
        let losses = numbers(&expected["losses"]);
        assert_near(&project.series("run", "train.loss"), &losses[..3], 1e-4);
        assert_near(&project.series("run", "train.grad_norm"), &numbers(&expected["gradient_norms"]), 1e-4);
        let [ours, theirs] =
            ["run/adapter", "peft"].map(|folder| project.tensors(&format!("{folder}/{WEIGHTS}")));
        assert!(ours.keys().eq(theirs.keys()), "{family}: {:?}", ours.keys());
        // Under SGD these are the sums of the gradients.
        for (name, tensor) in &ours {
            assert_near(&flat(tensor), &flat(&theirs[name]), 1e-5);
        }
        for (index, source) in ["peft", "run/adapter"].into_iter().enumerate() {
            let loss =
                first_loss(&project, &format!("from{index}"), &format!("model.source={source} lora=false"));
            assert_near(&[loss], &losses[3..], 1e-4);
        }
    }
}

#[test]
fn an_adapter_is_a_source_beside_its_base_a_start_a_target_and_a_base_for_another() {
    let project = as_in_peft("llama");
    project.run("run", "model.source=models/llama");
    let expected = first_loss(&project, "merged", "model.source=run lora=false");
    assert!((first_loss(&project, "plain", "model.source=models/llama") - expected).abs() > 0.01);
    copy(&project.path("models/llama"), &project.path("both"));
    copy(&project.path("peft"), &project.path("both"));
    let uses = [
        "model.source=both lora=false",
        "model={source='models/llama',init='peft'}",
        "target.source=peft",
        "model.source=peft",
    ];
    for (index, settings) in uses.into_iter().enumerate() {
        assert_near(&[first_loss(&project, &format!("use{index}"), settings)], &[expected], 1e-4);
    }
    // Its base exists nowhere else, so it holds that.
    assert_eq!(
        project.json("use3/adapter/adapter_config.json")["base_model_name_or_path"],
        "./use3/adapter/base"
    );
    let generate = |model: &str| {
        project.command(&format!("generate {model} --prompt hello --max-new-tokens 8")).expect(0, &[]).stdout
    };
    assert_eq!(generate("./peft"), generate("run"));
    assert_eq!(generate("./use3/adapter"), generate("use3"));

    project.command("bundle use3 --out bundle").expect(0, &[]);
    project.remove("models");
    project.command("reproduce bundle").expect(0, &[]);
}

#[test]
fn an_adapter_finds_its_own_base_and_never_another_model_of_that_name() {
    let project = as_in_peft("llama");
    copy(&project.path("models/llama"), &project.path("model"));
    project.run("results/first", "model.source=model");
    let expected = first_loss(&project, "merged", "model.source=results/first lora=false");
    let found = first_loss(&project, "adapted", "model.source=results/first/adapter lora=false");
    assert_near(&[found], &[expected], 1e-4);

    project.run("reused", "model.source=models/llama").expect(0, &["reusing"]);
    assert_eq!(
        project.json("reused/adapter/adapter_config.json")["base_model_name_or_path"],
        "./models/llama"
    );

    copy(&project.path("results/first/model"), &project.path("results/model"));
    project
        .attempt("ambiguous", "model.source=results/first/adapter")
        .expect(2, &["may be", "absolute path"]);
}

#[test]
fn checkpoints_hold_only_the_adapter_and_resume_exactly() {
    let project = Project::new();
    let settings = &format!(
        "{LORA} prune.keep_layers=[1,3] loss.kl={{}} optimizer.muon.lr=0.02 train.checkpoint_every=5 train.ema.decay=0.5"
    );
    let settings =
        &settings.replace("prune=false", "").replace("optimizer.adamw.lr=2e-2", "optimizer.adamw=false");
    project.run("run", settings);
    let kept = project.tensors("run/checkpoints/step-000010/weights.safetensors");
    assert!(kept.len() == 2 * 7 * 2 && kept.keys().all(|name| name.contains(".lora_")), "{:?}", kept.keys());
    project.copy_as_stopped_before("run", "resumed", 10);
    project.run("resumed", settings);
    project.assert_same_run("run", "resumed");
    project.run("recomputed", &format!("{settings} train.recompute=true"));
    project.command("export run --format peft --out exported").expect(0, &[]);
    let adapter = |folder: &str| project.bytes(&format!("{folder}/{WEIGHTS}"));
    assert!(
        ["resumed/adapter", "recomputed/adapter", "exported"]
            .iter()
            .all(|own| adapter(own) == adapter("run/adapter"))
    );
    assert!(project.text("run/adapter/README.md").starts_with("---\nlibrary_name: peft\ntags:"));
    assert!(adapter("run/adapter-ema") != adapter("run/adapter"));
    assert_eq!(project.json("run/adapter/base/config.json")["num_hidden_layers"], 2);
}

#[test]
fn the_same_adapter_has_the_same_id() {
    let project = Project::new();
    let id = |lora: &str| project.plan(&format!("prune=false lora={lora}"))["id"].clone();
    let plain = id("{rank=2,modules=['q_proj','v_proj']}");
    assert_eq!(id("{rank=2,alpha=2,modules=['v_proj','q_proj']}"), plain);
    assert_ne!(id("{rank=2,alpha=4,modules=['q_proj','v_proj']}"), plain);
}

#[test]
fn an_int8_base_trains_alike_and_is_merged_exactly() {
    let project = Project::new();
    let settings = format!("{LORA} lora.modules=['v_proj']");
    project.run("exact", &settings);
    project.run("int8", &format!("{settings} lora.base_precision=int8"));
    let [exact, int8] = ["exact", "int8"].map(|run| project.series(run, "train.loss"));
    assert_near(&int8, &exact, 0.01 * exact[0]);
    assert_ne!(int8, exact);
    let source = project.tensors("target/model.safetensors");
    for (name, tensor) in project.tensors("int8/model/model.safetensors") {
        assert_eq!(flat(&tensor) == flat(&source[&name]), !name.contains("v_proj"), "{name}");
    }
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let project = as_in_peft("llama");
    let mut refusals = Refusals::default();
    let source = "model.source=models/llama";
    refusals.attempt(&project, &format!("{source} lora.modules=['q_prog']"), &["did you mean `q_proj`"]);
    refusals.attempt(
        &project,
        &format!("{source} model.trainable=['norm.weight']"),
        &["only the adapters train"],
    );
    refusals.attempt(
        &project,
        "target.source=models/llama model.kind=eagle3",
        &["[lora] adapts a pretrained"],
    );
    let original = project.text("peft/adapter_config.json");
    let changes = [
        ("use_dora", json!(true)),
        ("peft_type", json!("IA3")),
        ("bias", json!("all")),
        ("modules_to_save", json!(["lm_head"])),
        ("init_lora_weights", json!("pissa")),
        ("alpha_pattern", json!({ "q_proj": 4 })),
        ("a_later_variant", json!(1)),
        ("r", json!(8)),
        ("target_modules", json!(["q_proj"])),
    ];
    for (key, value) in changes {
        project.edit_json("peft/adapter_config.json", |config| config[key] = value);
        refusals.attempt(&project, "model.source=peft", &[key]);
        project.write("peft/adapter_config.json", &original);
    }
    copy(&fixture("models/mistral"), &project.path("other/deeper/model"));
    for (base, phrase) in [("other/deeper/model", "its own base"), ("/gone/model", "base_model_name_or_path")]
    {
        project
            .edit_json("peft/adapter_config.json", |config| config["base_model_name_or_path"] = base.into());
        refusals.attempt(&project, "model.source=peft", &[phrase]);
    }
    refusals.assert_snapshot("lora");
}
