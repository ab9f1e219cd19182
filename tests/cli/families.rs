//! The families with experts, recurrences, towers and FP8 weights, as targets and as models that train.

use serde_json::{Value, json};

use crate::refusals::Refusals;
use crate::support::*;

/// Each fixture, with layers to keep of it.
const FAMILIES: [(&str, &str); 7] = [
    ("qwen3_moe", "[1,3]"),
    ("qwen3_moe_fp8", "[1]"),
    ("qwen3_5", "[1,2]"),
    ("qwen3_5_moe", "[1,2]"),
    ("gemma3", "[1,2]"),
    ("gemma4", "[1,2,3,4]"),
    ("gemma4_moe", "[1,2]"),
];
const PROMPTS: &str = "data={kind='prompts',path='prompts.jsonl',max_new_tokens=10,holdout=3} \
                       eval.speculative={draft_tokens=3,timed_prompts=0}";

fn project(family: &str) -> Project {
    let project = Project::new();
    for file in ["config.json", "model.safetensors"] {
        copy(&fixture(&format!("models/{family}/{file}")), &project.path(&format!("target/{file}")));
    }
    let prompts = (0..12).map(|number| format!("{{\"prompt\": \"Tell me, what is {}?\"}}\n", number * 37));
    project.write("prompts.jsonl", String::from_iter(prompts));
    project
}

fn answers(project: &Project, flags: &str) -> String {
    project
        .command(&format!("generate target --prompts prompts.jsonl --max-new-tokens 14 {flags}"))
        .expect(0, &[])
        .stdout
}

#[test]
fn every_kind_of_draft_trains_for_them_and_leaves_their_output_as_it_is() {
    for (family, kept) in FAMILIES {
        let project = project(family);
        let own = "prune=false model.trainable=['*']";
        let drafts = [
            format!("prune.keep_layers={kept}"),
            format!("{own} model={{kind='eagle3',depth=2,target_layers=[0,1]}}"),
            format!(
                "{own} model={{kind='dflash',num_hidden_layers=1,block_size=4,anchors=4,target_layers=[0]}}"
            ),
            format!(
                "{own} model={{kind='dspark',num_hidden_layers=1,anchors=4,markov_rank=4,target_layers=[0]}}"
            ),
            format!("{own} model={{kind='eagle_lite',chain=3,anchors=4,window=3,window_rank=4}}"),
        ];
        let plain = answers(&project, "");
        for (index, draft) in drafts.iter().enumerate() {
            let run = format!("run{index}");
            project.run(&run, &format!("{draft} {PROMPTS} loss.kl={{}} optimizer.adamw.lr=2e-2"));
            let losses = project.series(&run, "train.loss");
            assert!(losses[9] < losses[0], "{family}, {draft}: {losses:?}");
            assert_eq!(answers(&project, &format!("--draft {run}")), plain, "{family}, {draft}");
        }
        assert_eq!(answers(&project, "--draft target"), plain, "{family}");
    }
}

#[test]
fn they_train_whole_and_resume_to_the_same_bytes() {
    for (family, _) in FAMILIES {
        let project = project(family);
        let settings =
            "prune=false model.trainable=['*'] optimizer.muon.lr=1e-2 train.steps=4 train.checkpoint_every=2";
        project.run("whole", settings);
        project.copy_as_stopped_before("whole", "resumed", 4);
        project.run("resumed", settings);
        project.assert_same_run("whole", "resumed");
    }
}

/// The tiny checkpoints were written by `transformers`, so it loads an export that has their names and shapes.
#[test]
fn a_pruned_export_is_a_text_model_with_its_sources_tensors_and_loss() {
    for (family, kept) in FAMILIES {
        let project = project(family);
        let held_out = "train.steps=0 data.holdout=4";
        project.run("pruned", &format!("prune.keep_layers={kept} {held_out}"));
        project.run("again", &format!("prune=false model.source=pruned {held_out}"));
        // FP8 weights are rounded to bf16 on the way out.
        let tolerance = if family.ends_with("fp8") { 1e-2 } else { 0.0 };
        assert_near(
            &[project.metric("again", "eval.loss")],
            &[project.metric("pruned", "eval.loss")],
            tolerance,
        );
        let config = project.json("pruned/model/config.json");
        assert!(config["text_config"].is_null() && config["quantization_config"].is_null(), "{config}");
        assert!(config["architectures"][0].as_str().unwrap().ends_with("ForCausalLM"));

        project.run("whole", &format!("prune=false {held_out}"));
        let [source, exported] =
            ["target/model.safetensors", "whole/model/model.safetensors"].map(|file| project.tensors(file));
        for (name, tensor) in exported {
            let nested = [
                name.clone(),
                format!("language_model.{name}"),
                name.replacen("model.", "model.language_model.", 1),
            ];
            let own = nested
                .iter()
                .find_map(|name| source.get(name))
                .unwrap_or_else(|| panic!("{family} has no {name}"));
            assert_eq!(own.dims(), tensor.dims(), "{name}");
            assert!(
                own.dtype() != tensor.dtype()
                    || own.eq(&tensor).unwrap().min_all().unwrap().to_scalar::<u8>().unwrap() == 1
            );
        }
    }
}

#[test]
fn a_ranking_keeps_layers_of_the_kinds_that_were_planned_and_all_of_them_train() {
    let project = project("qwen3_5_moe");
    project.run("run", "prune={keep=2,by='importance'} train.steps=2");
    assert_eq!(
        project.json("run/model/config.json")["layer_types"],
        json!(["linear_attention", "linear_attention"])
    );
    let trained = project.tensors("run/checkpoints/step-000002/weights.safetensors");
    assert!(
        trained.contains_key("layers.1.linear_attn.A_log")
            && trained.contains_key("layers.1.mlp.experts.down_proj")
    );
}

#[test]
fn a_warm_start_reads_experts_one_by_one_and_in_fp8() {
    let project = project("qwen3_moe_fp8");
    let settings = "prune=false train.steps=2";
    project.run("cold", settings);
    project.run("warm", &format!("{settings} model.init=target"));
    assert_eq!(project.series("warm", "train.loss"), project.series("cold", "train.loss"));
}

#[test]
fn what_they_do_not_implement_is_refused_by_name() {
    let mut refusals = Refusals::default();
    let fp8 = |key: &str, value: Value| {
        let mut table = json!({"quant_method": "fp8", "weight_block_size": [4, 8]});
        table[key] = value;
        table
    };
    for (family, key, value, said) in [
        ("qwen3_moe", "num_experts_per_tok", json!(6), "only 5 experts"),
        ("qwen3_moe", "num_experts", json!(6), "gate.weight has shape [5, 20]"),
        (
            "qwen3_moe_fp8",
            "quantization_config",
            fp8("quant_method", json!("compressed-tensors")),
            "compressed-tensors",
        ),
        (
            "qwen3_moe_fp8",
            "quantization_config",
            fp8("activation_scheme", json!("static")),
            "`activation_scheme`",
        ),
        (
            "qwen3_moe_fp8",
            "quantization_config",
            fp8("weight_block_size", Value::Null),
            "`weight_block_size`",
        ),
        (
            "qwen3_moe_fp8",
            "quantization_config",
            fp8("weight_block_size", json!([8, 8])),
            "each block of [8, 8]",
        ),
        ("qwen3_moe_fp8", "quantization_config", Value::Null, "F8_E4M3"),
        ("qwen3_5_moe", "attn_output_gate", json!(false), "`attn_output_gate`"),
        ("qwen3_5_moe", "output_gate_type", json!("sigmoid"), "`output_gate_type`"),
        ("qwen3_5_moe", "linear_num_key_heads", json!(3), "must divide"),
        (
            "qwen3_5_moe",
            "layer_types",
            json!(["sliding_attention", "full_attention", "full_attention"]),
            "sliding_attention",
        ),
        ("gemma4", "use_bidirectional_attention", json!("all"), "`use_bidirectional_attention`"),
        ("gemma4", "attn_logit_softcapping", json!(50.0), "`attn_logit_softcapping`"),
        ("gemma4", "num_kv_shared_layers", json!(4), "no earlier layer"),
        ("gemma4", "per_layer_config", json!({"1": {"sliding_window": 3}}), "sliding_window"),
        ("gemma4", "hidden_activation", json!("relu"), "relu"),
    ] {
        let project = project(family);
        let input = format!("{family}: {key} = {value}");
        project.edit_json("target/config.json", |config| config[key] = value);
        refusals.add(&project, &input, project.attempt("run", "prune=false").expect(2, &[said]));
    }
    let gemma = project("gemma4");
    refusals.attempt(&gemma, "prune.keep_layers=[0,4]", &["layer 4 reads the keys and values"]);
    refusals.attempt(&gemma, "prune.keep_layers=[1,2]", &["must end with a full-attention layer"]);
    let draft = "prune=false model={kind='eagle3',trainable=['*']}";
    refusals.attempt(&project("gemma3"), &format!("{draft} export.serve_with=['vllm']"), &["hidden states"]);
    refusals.attempt(
        &gemma,
        &format!("{draft} export.serve_with=['llama.cpp']"),
        &["cannot be exported to GGUF"],
    );
    refusals.attempt(
        &project("qwen3_5"),
        "prune.keep_layers=[1,2] export.serve_with=['vllm']",
        &["recurrent"],
    );
    refusals.assert_snapshot("families");
}
