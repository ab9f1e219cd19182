//! Drafts that read the target's states, their vocabularies, and warm starts.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::refusals::Refusals;
use crate::support::*;

const DFLASH: &str =
    "model={kind='dflash',num_hidden_layers=2,block_size=4,anchors=5,slot_decay_gamma=3,target_layers=[0,2]}";
const DSPARK: &str =
    "model={kind='dspark',num_hidden_layers=1,block_size=4,anchors=5,markov_rank=6,target_layers=[0,2]}";
const EAGLE3: &str = "model={kind='eagle3',depth=3,target_layers=[0,1,2]}";
const LITE: &str = "model={kind='eagle_lite',chain=4,anchors=5,window=3,window_rank=4}";
const KINDS: [&str; 4] = [DFLASH, EAGLE3, LITE, DSPARK];

fn project() -> Project {
    let project = Project::new();
    project.write(
        "recipe.toml",
        RECIPE.replace("trainable = [\"layers.*\"]", "").replace("[prune]\nkeep_layers = [0, 3]", ""),
    );
    project
}

#[track_caller]
fn assert_lossless(project: &Project, target: &str, draft: &str, prompt: &str) -> Vec<f64> {
    let generate = |flags: &str| {
        project
            .command(&format!("generate {target} --json --max-new-tokens 20 {prompt} {flags}"))
            .expect(0, &[])
            .json()
    };
    let drafted = generate(&format!("--draft {draft}"));
    assert_eq!(drafted["ids"], generate("")["ids"], "{draft}");
    numbers(&drafted["rounds"])
}

#[test]
fn every_draft_trains_with_every_term_resumes_exactly_and_accumulates_evenly() {
    let project = project();
    let terms = "loss={cross_entropy={target_label_fraction=0.5},kl={},total_variation={},feature={},lk={}}";
    let paced = "loss.confidence={} model={slot_weighting='dpace',sliding_window=5}";
    let mixing = "train.scheduled_sampling={mode='replace',token_fraction=0.5,temperature=1}";
    for (index, (kind, more)) in
        [(DFLASH, ""), (EAGLE3, mixing), (LITE, mixing), ("prune.keep=2", mixing), (DSPARK, paced)]
            .into_iter()
            .enumerate()
    {
        let settings = format!("{kind} {terms} {more} model.draft_vocab_size=200 train.checkpoint_every=5");
        let [whole, split, resumed] = ["whole", "split", "resumed"].map(|name| format!("{name}{index}"));
        project.run(&whole, &settings);
        project.run(&split, &format!("{settings} train.batch_size=1 train.accumulate=4"));
        for metric in ["train.loss", "loss.feature", "train.grad_norm"] {
            assert_near(&project.series(&split, metric), &project.series(&whole, metric), 2e-4);
        }
        copy(&project.path(&whole), &project.path(&resumed));
        std::fs::remove_file(project.path(&resumed).join("summary.json")).unwrap();
        std::fs::remove_dir_all(project.path(&resumed).join("checkpoints/step-000010")).unwrap();
        project
            .attempt(&resumed, &format!("{settings} train.recompute=true"))
            .expect(0, &["resuming from step 5"]);
        project.assert_same_run(&whole, &resumed);
        project.command(&format!("export {whole} --out again{index}")).expect(0, &[]);
        assert!(
            project.bytes(&format!("again{index}/model.safetensors"))
                == project.bytes(&format!("{whole}/model/model.safetensors"))
        );
        assert_lossless(&project, "target", &format!("{whole}/model"), "--ids 7");
    }
}

#[test]
fn the_export_is_what_was_evaluated_and_its_card_says_how_to_serve_it() {
    let project = project();
    for (index, kind) in KINDS.into_iter().enumerate() {
        let (run, best) = (format!("run{index}"), "eval.best.maximize=eval.slot_02.accuracy");
        let evaluation = "data.holdout=4 eval.every=5 eval.speculative={max_new_tokens=9,timed_prompts=1}";
        let outcome = project.run(&run, &format!("{kind} model.draft_vocab_size=100 {evaluation} {best}"));
        assert!(outcome.stdout.contains("Accuracy by slot") && outcome.stdout.contains("eval.streak"));
        let step = project.json(&format!("{run}/summary.json"))["exported_step"].clone();
        let logged = project
            .log(&run)
            .into_iter()
            .find(|line| line["step"] == step && line["eval.loss"].is_f64())
            .unwrap();
        for (name, value) in logged.as_object().unwrap().iter().skip(1) {
            assert_eq!(project.metric(&run, name), value.as_f64().unwrap(), "{kind} {name}");
        }
        let card = project.text(&format!("{run}/model/README.md"));
        assert!(
            card.contains("eval.acceptance_length") && card.contains("vllm serve TARGET") == (kind != LITE),
            "{card}"
        );
    }
    let [dflash, eagle3] = ["run0", "run1"].map(|run| project.json(&format!("{run}/model/config.json")));
    assert_eq!(dflash["dflash_config"], json!({"mask_token_id": 319, "target_layer_ids": [0, 2]}));
    assert_eq!(
        json!([dflash["rope_theta"], dflash["rope_parameters"]["rope_theta"], dflash["num_target_layers"]]),
        json!([1e3, 1e3, 4])
    );
    assert_eq!(eagle3["eagle_aux_hidden_state_layer_ids"], json!([1, 2, 3]));
    assert_eq!(eagle3["eagle_config"]["eagle_aux_hidden_state_layer_ids"], json!([0, 1, 2]));
    assert!(
        String::from_utf8_lossy(&project.bytes("run1/model/model.safetensors"))
            .contains(r#""t2d":{"dtype":"BOOL","shape":[320]"#)
    );
}

/// Trains each kind of draft for each family, and decodes past the length that it was trained on.
fn assert_drafts_work(families: &[&str], kinds: &[&str]) {
    let project = project();
    let long = format!("--ids {}", Vec::from_iter((0..200).map(|id| (id % 90).to_string())).join(","));
    for &family in families {
        let prompt = if family == "gpt2" { "--ids 5,6" } else { &long };
        copy(&fixture(&format!("models/{family}")), &project.path(family));
        for kind in kinds {
            let run = format!("{family}-{kind}");
            project.run(&run, &format!("target.source={family} model.kind={kind} data={{kind='random',seq_len=32}} --unset=data.path train.steps=1"));
            let positions = &project.json(&format!("{run}/model/config.json"))["max_position_embeddings"];
            assert!(family == "gpt2" || positions.as_u64() >= Some(256), "{run}");
            assert_lossless(&project, family, &format!("{run}/model"), prompt);
        }
    }
}

#[test]
#[ignore = "slow"]
fn slow_every_draft_works_with_every_family() {
    assert_drafts_work(
        &["llama3", "mistral", "qwen2", "qwen3", "gpt2"],
        &["dflash", "dspark", "eagle3", "eagle_lite"],
    );
}

#[test]
fn each_draft_works_with_another_family() {
    for (family, kind) in [("qwen3", "dflash"), ("mistral", "eagle3"), ("gpt2", "eagle_lite")] {
        assert_drafts_work(&[family], &[kind]);
    }
}

#[test]
fn drafts_train_on_random_tokens_and_on_text() {
    let project = project();
    project.write("play.txt", "To be, or not to be, that is the question. ".repeat(20));
    project.run(
        "endless",
        &format!("{EAGLE3} model.draft_vocab_size=9 data={{kind='random',seq_len=4}} --unset=data.path"),
    );
    project.run("text", &format!("{LITE} data={{kind='text',path='play.txt',seq_len=16,holdout=2}}"));
}

/// For each kind of draft of the smoke Voxtral, the tokens that each round commits.
fn transcribe_with_drafts(settings: &str) -> [Vec<f64>; 4] {
    let project = Project::new();
    copy(&repository("recipes"), &project.path("recipes"));
    project
        .write("recipe.toml", "extends = 'recipes/voxtral_smoke.toml'\nunset = ['prune', 'model.trainable']");
    [0, 1, 2, 3].map(|index| {
        let run = format!("run{index}");
        project.run(&run, &format!("{} {settings}", KINDS[index]));
        let clip = "--audio recipes/data/voxtral_smoke/clips/0_chirp_16k.wav";
        let rounds =
            assert_lossless(&project, "recipes/data/voxtral_smoke/model", &format!("{run}/model"), clip);
        let card = project.text(&format!("{run}/model/README.md"));
        let unfit = card.split_once("## Not supported").unwrap().1;
        assert!(
            card.contains("--audio CLIP") && unfit.contains("- vLLM") && unfit.contains("- SGLang"),
            "{card}"
        );
        rounds
    })
}

#[test]
#[ignore = "slow"]
fn slow_every_draft_learns_to_transcribe() {
    for (kind, rounds) in KINDS.iter().zip(transcribe_with_drafts("train.steps=300 optimizer.adamw.lr=3e-3"))
    {
        assert!(rounds.iter().any(|&committed| committed > 2.0), "{kind}: {rounds:?}");
    }
}

#[test]
fn no_draft_changes_a_transcript() {
    transcribe_with_drafts("train.steps=2 data.limit=2 --unset=data.holdout eval=false");
}

#[test]
fn a_warm_start_keeps_the_sizes_and_the_vocabulary_on_other_data() {
    let project = project();
    project.run("first", &format!("{EAGLE3} model.draft_vocab_size=50 model.intermediate_size=20"));
    project.write(
        "other.jsonl",
        json!({"input_ids": [1, 300, 301, 302], "loss_mask": [0, 1, 1, 1]}).to_string(),
    );
    let again = "model={kind='eagle3',init='first/model'} data.path=other.jsonl";
    project.attempt("copy", &format!("{again} train.steps=0")).expect(0, &["loaded 13 tensors"]);
    assert!(project.bytes("copy/model/model.safetensors") == project.bytes("first/model/model.safetensors"));
    assert_eq!(project.json("copy/model/config.json"), project.json("first/model/config.json"));
    project.run("from", &format!("{EAGLE3} model.draft_vocab_size=50 model.intermediate_size=20 data.path=other.jsonl train.steps=12 --from=first"));
    let vocabulary = |run: &str| {
        project
            .json(&format!("{run}/checkpoints/{}/state.json", project.list(&format!("{run}/checkpoints"))[0]))
            ["state"]["origin"]["vocabulary"]
            .clone()
    };
    assert!(vocabulary("from") == vocabulary("first") && vocabulary("from").as_array().unwrap().len() == 50);

    project
        .attempt("bad", &format!("{again} model.draft_vocab_size=60"))
        .expect(2, &["draft vocabulary of 50"]);
    project
        .attempt("bad", &format!("{again} model.intermediate_size=24"))
        .expect(2, &["gate_proj.weight with shape [20, 32]", "init_mismatch"]);
    project
        .attempt(
            "skip",
            &format!("{again} model.intermediate_size=24 model.init_mismatch=skip train.steps=0"),
        )
        .expect(0, &["loaded 10 tensors", "skipped 3: midlayer.mlp.gate_proj"]);
    project
        .attempt(
            "crop",
            &format!("{again} model.intermediate_size=16 model.init_mismatch=crop train.steps=0"),
        )
        .expect(0, &["cropped 2", "skipped 1: midlayer.mlp.down_proj"]);
}

#[test]
fn a_decoder_starts_from_renamed_tensors_even_where_they_are_frozen() {
    let project = Project::new();
    project.run("first", "");
    let tensors = project.tensors("first/checkpoints/step-000010/weights.safetensors");
    let renamed: HashMap<String, _> =
        tensors.into_iter().map(|(name, tensor)| (format!("_orig_mod.net.{name}"), tensor)).collect();
    candle_core::safetensors::save(&renamed, project.path("w.safetensors")).unwrap();
    let settings = "model={init='w.safetensors',trainable=['norm.weight']} train.steps=0";
    project.attempt("bad", settings).expect(2, &["no tensor that fits", "init_rename"]);
    project
        .attempt("second", &format!("{settings} model.init_rename={{'net.'=''}}"))
        .expect(0, &["loaded 18", "found nothing for 3"]);
    assert!(
        project.bytes("second/model/model.safetensors") == project.bytes("first/model/model.safetensors")
    );
}

#[test]
fn drafts_of_other_trainers_load_in_both_layouts() {
    let project = project();
    copy(&fixture("drafts"), &project.path(""));
    project.edit_json("target/generation_config.json", |config| config["eos_token_id"] = json!([]));
    let rounds = |draft: &str| assert_lossless(&project, "target", draft, "--ids 27,28");
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        std::fs::remove_file(project.path("target").join(file)).unwrap();
    }
    assert_eq!(rounds("dflash")[..7], numbers(&project.json("dflash/decode.json")[0]["rounds"])[..7]);
    for (kind, layers) in
        [("dflash", "aux_hidden_state_layer_ids"), ("eagle3", "eagle_aux_hidden_state_layer_ids")]
    {
        let (expected, own) = (rounds(kind), project.json(&format!("{kind}/config.json")));
        let ids = if kind == "dflash" { json!([2, 4]) } else { json!([1, 3, 4]) };
        let mut nested = own.clone();
        nested.as_object_mut().unwrap().retain(|key, _| !key.ends_with("_config") && key != "architectures");
        let config = json!({"speculators_model_type": kind, "transformer_layer_config": nested, layers: ids, "mask_token_id": 3});
        project.write(&format!("{kind}/config.json"), config.to_string());
        assert_eq!(rounds(kind), expected, "{kind}");
    }
    let expected = rounds("dspark");
    assert!(expected.contains(&5.0), "{expected:?}");
    assert!(rounds("dspark --min-confidence 1").iter().all(|&committed| committed == 1.0));
    let (mut nested, mut config) = (project.json("dspark/config.json"), json!({}));
    nested.as_object_mut().unwrap().shift_remove("architectures");
    let own = nested.as_object_mut().unwrap().shift_remove("dflash_config").unwrap();
    for (key, value) in [
        ("speculators_model_type", json!("dspark")),
        ("transformer_layer_config", nested),
        ("aux_hidden_state_layer_ids", json!([2, 4])),
        ("sample_from_anchor", json!(true)),
        ("block_size", json!(4)),
    ] {
        config[key] = value;
    }
    for key in ["mask_token_id", "markov_rank"] {
        config[key] = own[key].clone();
    }
    project.write("dspark/config.json", config.to_string());
    assert_eq!(rounds("dspark"), expected);
    project.edit_json("dspark/config.json", |config| config["markov_head_type"] = json!("rnn"));
    project.command("generate target --draft dspark --ids 4").expect(2, &["`markov_head_type`"]);
    project
        .command("generate target --draft dflash --min-confidence 0.5 --ids 4")
        .expect(2, &["confidence head"]);
    project
        .attempt(
            "evaluated",
            "model.source=dflash data={kind='random',seq_len=16} --unset=data.path train.steps=0",
        )
        .expect(0, &["loaded 25"]);
    assert!(project.metric("evaluated", "eval.slot_05.accuracy") < 1.0);
    project.edit_json("eagle3/config.json", |config| config["qkv_bias"] = Value::Bool(true));
    project
        .command("generate target --draft eagle3 --ids 4")
        .expect(2, &["`qkv_bias` = true is not implemented"]);
    project.command("generate dflash --ids 4").expect(2, &["is a draft", "--draft"]);
    copy(&fixture("models/qwen3"), &project.path("qwen3"));
    project
        .command("generate qwen3 --draft dflash --ids 4")
        .expect(2, &["the target that the draft was trained for"]);
}

#[test]
fn what_a_draft_cannot_do_is_refused_by_name() {
    let project = project();
    let narrow =
        "model={kind='llama',hidden_size=16,intermediate_size=8,num_hidden_layers=1,num_attention_heads=2}";
    project.write("short.jsonl", json!({"input_ids": [1, 5, 6], "loss_mask": [0, 0, 1]}).to_string());
    let mut refusals = Refusals::default();
    for (settings, phrases) in [
        (
            format!("{DFLASH} train.scheduled_sampling.mode=replace"),
            ["[train.scheduled_sampling]", "reads mask tokens"],
        ),
        (format!("{narrow} loss.feature={{}}"), ["[loss.feature]", "same hidden size"]),
        (format!("{DFLASH} prune.keep=2"), ["no layers to prune", "[prune]"]),
        (format!("{DFLASH} target=false"), ["no target", "[target]"]),
        (format!("{DFLASH} model.target_layers=[1,4]"), ["[1, 4]", "0 to 3"]),
        (format!("{DFLASH} model.mask_token_id=320"), ["mask token 320", "vocabulary"]),
        (format!("{EAGLE3} model.draft_vocab_size=321"), ["only 320 tokens", "lower `draft_vocab_size`"]),
        (format!("{LITE} model.block_size=3"), ["does nothing", "dflash"]),
        (format!("{DFLASH} loss.confidence={{}}"), ["[loss.confidence]", "dspark"]),
        (format!("{DFLASH} model.slot_weighting=dpace"), ["dpace", "remove `slot_decay_gamma`"]),
        (format!("{DFLASH} model.sliding_window=3"), ["`sliding_window` is 3", "raise"]),
        (
            format!("{DSPARK} data.holdout=2 eval.speculative.min_confidence=0.5"),
            ["no loss term trains", "add [loss.confidence]"],
        ),
        (format!("{DFLASH} data.path=short.jsonl"), ["long enough", "two labelled tokens"]),
    ] {
        refusals.add(&project, &settings, project.attempt("bad", &settings).expect(2, &phrases));
    }
    refusals.assert_snapshot("drafts");
    // DFlash's `anchors` has no upper limit, which must not lift that of another kind.
    project.attempt("bad", &format!("{LITE} model.anchors=65537")).expect(2, &["`model.anchors`", "≤ 65536"]);
    project.write("mixed.jsonl", project.text("short.jsonl") + "\n" + &project.text("samples.jsonl"));
    project
        .attempt("mixed", &format!("{DFLASH} data.path=mixed.jsonl train.batch_size=1"))
        .expect(0, &["step 1 are too short"]);
    assert_eq!(project.series("mixed", "train.loss").len(), 9);
}

#[test]
fn every_key_of_a_draft_changes_its_losses() {
    let project = project();
    let shared =
        "intermediate_size=8 num_attention_heads=8 num_key_value_heads=1 head_dim=4 draft_vocab_size=90";
    for (kind, keys) in [
        (
            DFLASH,
            "num_hidden_layers=1 block_size=3 anchors=2 slot_decay_gamma=1 target_layers=[1,2] mask_token_id=3",
        ),
        (EAGLE3, "target_layers=[0,0,2] depth=2 depth_decay=0.5 head_from_target=true fc_norm=true"),
        (
            DSPARK,
            "markov_rank=3 sample_from_anchor=false slot_weighting=dpace slot_decay_gamma=1 sliding_window=4",
        ),
        (LITE, "chain=3 anchors=2 window=2 window_rank=2"),
    ] {
        let mut seen = Vec::new();
        for key in ["trainable=['*']"].into_iter().chain(keys.split(' ')).chain(shared.split(' ')) {
            project.run("run", &format!("{kind} model.{key} train.steps=2"));
            let losses = project.series("run", "train.loss");
            assert!(!seen.contains(&losses), "{kind} {key}");
            seen.push(losses);
            std::fs::remove_dir_all(project.path("run")).unwrap();
        }
    }
}
