//! Bad recipes and models are refused before any work, with the place and the mend.

use candle_core::{DType, Device, Tensor};
use serde_json::json;

use crate::refusals::Refusals;
use crate::support::*;

#[test]
fn a_misspelt_key_is_underlined() {
    let mut project = Project::new();
    project.write("typo.toml", "extends = \"recipe.toml\"\n\n[optimizer.adamw]\nweight_dekay = 0.1\n");
    let expected = "\
error: unknown key `optimizer.adamw.weight_dekay`
 --> typo.toml:4:1
  |
4 | weight_dekay = 0.1
  | ^^^^^^^^^^^^^^^^^^
  |
  = help: did you mean `weight_decay`?
";
    assert_eq!(project.command("typo.toml").expect(2, &[]).stderr, expected);
    project.write("child.toml", "extends = \"typo.toml\"");
    let mut refusals = Refusals::default();
    refusals.command(&project, "child.toml", &["typo.toml:4:1"]);
    refusals.command(&project, "recipe.toml --unset train.stesp", &["--unset", "did you mean `steps`?"]);
    refusals.command(&project, "plna", &["did you mean `plan`?"]);
    project.variables.push(("RUNNER__TRAIN__STEP", "3".into()));
    refusals.command(&project, "recipe.toml", &["RUNNER__TRAIN__STEP=3", "did you mean `steps`?"]);
    refusals.assert_snapshot("misspellings");
    assert!(!project.path("results").exists() && !project.path("cache").exists());
}

#[test]
fn parts_that_do_not_fit_are_refused() {
    let project = Project::new();
    copy(&fixture("models/qwen2"), &project.path("qwen2"));
    copy(&project.path("target"), &project.path("other"));
    project.write(
        "other/tokenizer.json",
        project.text("target/tokenizer.json").replace("<|endoftext|>", "<|other|>"),
    );
    let mut refusals = Refusals::default();
    for (settings, said) in [
        (
            "target=false model.source=target loss.kl={}",
            &["[loss.kl] needs the target's final hidden states", "add a [target]"][..],
        ),
        (
            "target=false model.source=target data.kind=prompts",
            &["[data] needs text generation by the target"],
        ),
        ("target=false", &["the model has no source"]),
        ("model.source=qwen2 prune=false", &["nothing uses the [target]", "recipe.toml:1"]),
        ("model.source=other loss.kl={}", &["different tokenizers", "<|other|>"]),
        ("target.source=qwen2 data.kind=chat", &["[data] needs a tokenizer"]),
        ("eval.speculative={}", &["[eval.speculative] needs held-out samples"]),
        (
            "data.holdout=2 eval.best.maximize=eval.acceptance_length",
            &["do not measure `eval.acceptance_length`"],
        ),
        ("data.holdout=2 eval.path=samples.jsonl", &["both name held-out data"]),
        ("data.holdout=16", &["none of the 16 samples"]),
        ("prune.keep_layers=[0,4]", &["no layer 4", "0 to 3"]),
        ("prune.keep_layers=[1,1]", &["repeated"]),
        ("model.trainable=['model.layers.*']", &["matches no tensor"]),
        (
            "optimizer.adamw.params=['layers.0.*']",
            &["layers.1.self_attn.q_proj.weight is trainable, but no optimizer updates it"],
        ),
        ("optimizer=false", &["no optimizer"]),
        ("loss.kl.weight=0", &["no term with any weight"]),
        ("--unset=train.steps", &["`steps` or `epochs`"]),
        ("data.path=nowhere.jsonl", &["nowhere.jsonl matches no file"]),
        ("data.path=https://127.0.0.1/rows.jsonl", &["has no `sha256`"]),
        (&format!("data.sha256={}", "a".repeat(64)), &["samples.jsonl has the SHA-256"]),
        ("target.source=./nowhere", &["nowhere does not exist"]),
        ("target.source=owner/model", &["not in the Hugging Face cache", "HF_HUB_OFFLINE"]),
    ] {
        refusals.attempt(&project, settings, said);
    }
    refusals.assert_snapshot("parts_that_do_not_fit");
}

#[test]
fn what_the_decoder_does_not_implement_is_refused_by_name() {
    let project = Project::new();
    let original = project.text("target/config.json");
    let mut refusals = Refusals::default();
    for (key, value, said) in [
        ("model_type", json!("gemma2"), "gemma2"),
        ("hidden_act", json!("gelu"), "`hidden_act`"),
        ("quantization_config", json!({"bits": 4}), "`quantization_config`"),
        ("rope_scaling", json!({"type": "dynamic", "factor": 2}), "dynamic"),
        ("architectures", json!(["LlamaForSequenceClassification"]), "LlamaForSequenceClassification"),
        ("hidden_size", json!("32"), "hidden_size"),
        ("num_attention_heads", json!(0), "`num_attention_heads` is 0"),
        ("intermediate_size", json!(45), "gate_proj.weight has shape [44, 32]"),
        ("attention_bias", json!(true), "have no tensor layers.0.self_attn.q_proj.bias"),
        ("tie_word_embeddings", json!(true), "but their weights differ"),
    ] {
        let input = format!("{key} = {value}");
        project.write("target/config.json", &original);
        project.edit_json("target/config.json", |config| config[key] = value);
        refusals.add(
            &project,
            &input,
            project.command("plan recipe.toml").expect(2, &[said, "recipe.toml:2"]),
        );
    }
    refusals.assert_snapshot("model_configs");
}

#[test]
fn damaged_weights_are_named() {
    let project = Project::new();
    let mut tensors: std::collections::HashMap<_, _> =
        project.tensors("target/model.safetensors").into_iter().collect();
    let mut refusals = Refusals::default();
    let mut refuse = |damage: &str, said: &str| {
        refusals.add(&project, damage, project.attempt("run", "").expect(2, &[said]))
    };
    project.halve("target/model.safetensors");
    refuse("half a file", "model.safetensors is not a valid safetensors file");
    project.write("target/model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    refuse("a pointer file", "Git LFS");
    tensors.insert("model.layers.1.mlp.extra".into(), Tensor::zeros(2, DType::F32, &Device::Cpu).unwrap());
    candle_core::safetensors::save(&tensors, project.path("target/model.safetensors")).unwrap();
    refuse("an extra tensor", "unexpected tensor, model.layers.1.mlp.extra");
    std::fs::rename(project.path("target/model.safetensors"), project.path("outside.safetensors")).unwrap();
    project
        .write("target/model.safetensors.index.json", r#"{"weight_map": {"a": "../outside.safetensors"}}"#);
    refuse("a shard elsewhere", "outside the folder");
    refusals.assert_snapshot("damaged_weights");
}
