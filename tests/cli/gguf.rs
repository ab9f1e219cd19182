//! GGUF files against those of llama.cpp's converter, and recipes that name their servers.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::hub_server::sha256;
use crate::refusals::Refusals;
use crate::support::*;

const OWN: &str = "prune=false model.trainable=['*'] train.steps=2";
const EAGLE3: &str = "model={kind='eagle3',depth=2,target_layers=[0,1,2]}";
const DFLASH: &str = "model={kind='dflash',num_hidden_layers=1,block_size=4,anchors=3,target_layers=[0,2]}";

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn number(&mut self, bytes: usize) -> u64 {
        self.0.split_off(..bytes).unwrap().iter().rev().fold(0, |all, &byte| all << 8 | u64::from(byte))
    }

    fn text(&mut self) -> String {
        let length = self.number(8) as usize;
        String::from_utf8(self.0.split_off(..length).unwrap().into()).unwrap()
    }

    /// With its type, or that of its items.
    fn value(&mut self, kind: u64) -> (u64, Value) {
        let value = match kind {
            4 => json!(self.number(4)),
            5 => json!(self.number(4) as i32),
            6 => json!(f64::from(f32::from_bits(self.number(4) as u32))),
            7 => json!(self.number(1) == 1),
            8 => json!(self.text()),
            _ => {
                let kind = self.number(4);
                return (kind, (0..self.number(8)).map(|_| self.value(kind).1).collect());
            }
        };
        (kind, value)
    }
}

struct Gguf {
    keys: BTreeMap<String, (u64, Value)>,
    /// Each with its shape, its type and its bytes.
    tensors: BTreeMap<String, (Vec<u64>, u64, Vec<u8>)>,
}

fn read(bytes: &[u8]) -> Gguf {
    let mut reader = Reader(bytes.strip_prefix(b"GGUF\x03\0\0\0").unwrap());
    let [tensors, keys] = [(); 2].map(|()| reader.number(8));
    let keys = BTreeMap::from_iter((0..keys).map(|_| {
        let (name, kind) = (reader.text(), reader.number(4));
        (name, reader.value(kind))
    }));
    let infos = Vec::from_iter((0..tensors).map(|_| {
        let name = reader.text();
        let shape = Vec::from_iter((0..reader.number(4)).map(|_| reader.number(8)));
        (name, shape, reader.number(4), reader.number(8) as usize)
    }));
    let data = &bytes[(bytes.len() - reader.0.len()).next_multiple_of(32)..];
    let tensors = infos.into_iter().map(|(name, shape, kind, offset)| {
        let in_32 = BTreeMap::from([(0, 128), (1, 64), (8, 34), (27, 256), (30, 64)])[&kind];
        let length = (shape.iter().product::<u64>() * in_32 / 32) as usize;
        (name, (shape, kind, data[offset..offset + length].to_vec()))
    });
    Gguf { keys, tensors: tensors.collect() }
}

#[track_caller]
fn export(project: &Project, arguments: &str) -> Gguf {
    _ = std::fs::remove_file(project.path("out.gguf"));
    project.command(&format!("export {arguments} --format gguf --out out.gguf")).expect(0, &[]);
    read(&project.bytes("out.gguf"))
}

/// Copies a fixture, and gives it a tokenizer if it has none.
fn prepare(project: &Project, fixture_name: &str, folder: &str) {
    copy(&fixture(fixture_name), &project.path(folder));
    if !project.path(folder).join("tokenizer.json").exists() {
        copy(&fixture("gguf/tokenizer.json"), &project.path(folder).join("tokenizer.json"));
        copy(
            &fixture("models/llama/tokenizer_config.json"),
            &project.path(folder).join("tokenizer_config.json"),
        );
    }
}

#[test]
fn keys_and_tensors_are_those_of_llama_cpps_converter() {
    let cases = std::fs::read_to_string(fixture("gguf/expected.jsonl")).unwrap();
    assert_eq!(cases.lines().count(), 11);
    for case in cases.lines().map(|line| line.parse::<Value>().unwrap()) {
        let (project, name) = (Project::new(), format!("{} in {}", case["model"], case["dtype"]));
        prepare(&project, case["model"].as_str().unwrap(), "model");
        for (key, value) in case["config"].as_object().into_iter().flatten() {
            project.edit_json("model/config.json", |config| config[key] = value.clone());
        }
        let target = case["target"]
            .as_str()
            .inspect(|target| prepare(&project, target, "own"))
            .map_or("", |_| "--target own");
        let found = export(&project, &format!("model --dtype {} {target}", case["dtype"].as_str().unwrap()));
        for (key, expected) in case["keys"].as_object().unwrap() {
            let (kind, mut value) =
                found.keys.get(key).unwrap_or_else(|| panic!("{name} lacks {key}")).clone();
            if let Some(items) = value.as_array().filter(|items| items.len() > 8) {
                let texts = items.iter().map(|item| item.as_str().map_or(item.to_string(), String::from));
                value = json!(sha256(Vec::from_iter(texts).join("\n").as_bytes())[..16]);
            }
            assert_eq!(json!([kind, value]), *expected, "{name}: {key}");
        }
        let expected = case["tensors"].as_object().unwrap();
        assert_eq!(found.tensors.len(), expected.len(), "{name}: {:?}", found.tensors.keys());
        for (tensor, (shape, kind, bytes)) in &found.tensors {
            let expected = &expected[tensor];
            assert_eq!(json!([shape, kind]), json!([expected[0], expected[1]]), "{name}: {tensor}");
            if expected[2].is_array() {
                let values =
                    Vec::from_iter(bytes.as_chunks().0.iter().map(|&own| f64::from(f32::from_le_bytes(own))));
                assert_near(&values, &numbers(&expected[2]), 1e-5);
            } else {
                assert_eq!(sha256(bytes)[..16], expected[2], "{name}: {tensor}");
            }
        }
    }
}

#[test]
fn a_run_knows_its_target_and_a_draft_vocabulary_brings_its_head() {
    let project = Project::new();
    let head = export(&project, "target").tensors.remove("output.weight").unwrap().2;
    for (run, kind) in [("eagle3", EAGLE3), ("dflash", DFLASH)] {
        project.run(run, &format!("{OWN} {kind} model.draft_vocab_size=50 train.checkpoint_every=1 export.serve_with=['llama.cpp','vllm']"));
        let file = export(&project, run);
        assert_eq!(file.keys["general.architecture"].1, run);
        assert_eq!(file.keys["tokenizer.ggml.tokens"].1.as_array().unwrap().len(), 320);
        let exported = project.bytes(&format!("{run}/model/model.safetensors"));
        let exported = safetensors::SafeTensors::deserialize(&exported).unwrap().tensor("d2t").unwrap();
        let offsets = exported.data().as_chunks().0.iter().map(|&own| i64::from_le_bytes(own));
        let ids = Vec::from_iter((0..).zip(offsets).map(|(row, offset)| row + offset));
        assert_eq!(file.tensors["d2t"].2, Vec::from_iter(ids.iter().flat_map(|id| id.to_le_bytes())));
        let rows = Vec::from_iter(ids.iter().flat_map(|&id| head[id as usize * 128..][..128].to_vec()));
        assert_eq!(file.tensors["output.weight"].2 == rows, run == "dflash");
        assert!(export(&project, &format!("{run}/model --target target")).tensors == file.tensors);
        assert!(export(&project, &format!("{run} --step 1")).tensors != file.tensors);
        assert!(
            project.text(&format!("{run}/model/README.md")).contains(&format!("--spec-type draft-{run}"))
        );
    }
    project.run("pruned", "train.steps=1");
    assert_eq!(export(&project, "pruned").keys["llama.block_count"].1, 2);
}

#[test]
fn a_dspark_is_a_dflash_with_two_more_heads() {
    let project = Project::new();
    project.run("run", &format!("{OWN} {DFLASH} model={{kind='dspark',markov_rank=6,sliding_window=8}}"));
    let file = export(&project, "run");
    let key = |name: &str| &file.keys[&format!("dflash.{name}")].1;
    assert_eq!(json!(["block_size", "attention.sliding_window"].map(key)), json!([4, 8]));
    let exported = project.bytes("run/model/model.safetensors");
    let exported = safetensors::SafeTensors::deserialize(&exported).unwrap();
    for (theirs, ours) in [
        ("markov_w1.weight", "markov_head.markov_w1.weight"),
        ("markov_w2.weight", "markov_head.markov_w2.weight"),
        ("conf_proj.bias", "confidence_head.proj.bias"),
    ] {
        assert_eq!(file.tensors[theirs].2, exported.tensor(ours).unwrap().data(), "{theirs}");
    }
    assert!(project.text("run/model/README.md").contains("--spec-type draft-dspark"));
}

#[test]
fn a_sentencepiece_tokenizer_gets_scores_in_the_order_of_its_merges() {
    let project = Project::new();
    let tokens = ["<unk>", "<s>", "</s>", "<0x0A>", "▁", "a", "b", "▁a", "ab", "▁ab"];
    let added = (0..3).map(|id| {
        json!({ "id": id, "content": tokens[id], "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false })
    });
    let model = json!({
        "type": "BPE", "byte_fallback": true, "unk_token": "<unk>", "vocab": Value::from_iter(tokens.into_iter().zip(0..)),
        "merges": ["a b", "▁ ab", "▁a b", "▁ a"],
    });
    let start = json!({ "SpecialToken": { "id": "<s>", "type_id": 0 } });
    let single = json!([start, { "Sequence": { "id": "A", "type_id": 0 } }]);
    let file = json!({
        "version": "1.0", "added_tokens": Value::from_iter(added), "model": model,
        "pre_tokenizer": { "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false },
        "post_processor": { "type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": { "<s>": { "id": "<s>", "ids": [1], "tokens": ["<s>"] } } },
    });
    project.write("target/tokenizer.json", file.to_string());
    let keys = export(&project, "target").keys;
    let key = |name: &str| &keys[&format!("tokenizer.ggml.{name}")].1;
    assert_eq!(
        json!(["model", "add_bos_token", "bos_token_id", "add_space_prefix"].map(key)),
        json!(["llama", true, 1, true])
    );
    assert_eq!(numbers(key("scores"))[6..10], [-3.0, -2.0, 0.0, -1.0]);
    assert_eq!(numbers(key("token_type"))[..11], [2.0, 3.0, 3.0, 6.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 5.0]);
}

#[test]
fn what_a_server_cannot_load_is_refused_by_name_and_left_off_the_card() {
    let project = Project::new();
    let mut refusals = Refusals::default();
    prepare(&project, "models/mistral", "mistral");
    prepare(&project, "models/qwen2", "qwen2");
    project.edit_json("qwen2/config.json", |config| config["use_sliding_window"] = json!(false));
    copy(&fixture("models/gpt2"), &project.path("gpt2"));
    copy(&fixture("whisper/model"), &project.path("whisper"));
    for (server, settings, phrase) in [
        ("llama.cpp", format!("{OWN} {EAGLE3} model.fc_norm=true"), "`fc_norm`"),
        ("llama.cpp", format!("{OWN} {EAGLE3} target.source=qwen2"), "qwen2"),
        ("llama.cpp", "target.source=mistral prune.keep_layers=[0]".into(), "`sliding_window`"),
        ("llama.cpp", "model.draft_vocab_size=50".into(), "draft vocabulary"),
        ("llama.cpp", format!("{OWN} {EAGLE3} model.target_layers=[0,1]"), "three target layers"),
        ("sglang", format!("{OWN} {DFLASH} target.source=qwen2"), "Qwen2"),
        ("sglang", format!("{OWN} {DFLASH} model.draft_vocab_size=50"), "draft vocabulary"),
        ("sglang", format!("{OWN} {EAGLE3} model.target_layers=[0,1,3]"), "last layer"),
        ("vllm", format!("{OWN} {EAGLE3} model.target_layers=[0,1,1]"), "to a draft twice"),
        ("vllm", format!("{OWN} model.kind=eagle_lite"), "kind"),
        ("ollama", String::new(), "llama.cpp"),
    ] {
        refusals.attempt(&project, &format!("{settings} export.serve_with=['{server}']"), &[phrase]);
    }
    let all = "export.serve_with=['vllm','sglang','llama.cpp']";
    assert_eq!(
        project.plan(&format!("{OWN} {EAGLE3} {all}"))["id"],
        project.plan(&format!("{OWN} {EAGLE3}"))["id"]
    );

    project.run("normed", &format!("{OWN} {EAGLE3} model.fc_norm=true"));
    let card = project.text("normed/model/README.md");
    assert!(
        card.contains("vllm serve") && !card.contains("llama-server") && card.contains("- llama.cpp: "),
        "{card}"
    );
    for (arguments, phrase) in [
        ("normed", "`fc_norm`"),
        ("normed/model", "--target"),
        ("gpt2", "tokenizer.json"),
        ("whisper", "whisper"),
    ] {
        refusals.command(&project, &format!("export {arguments} --format gguf --out out.gguf"), &[phrase]);
    }
    prepare(&project, "models/qwen3", "qwen3");
    project.edit_json("qwen3/config.json", |config| config["layer_types"] = json!(vec!["full_attention"; 4]));
    refusals.command(&project, "export qwen3 --format gguf --out out.gguf", &["`beta_fast`"]);
    project.run("narrow", "train.steps=1 model.draft_vocab_size=50");
    refusals.command(&project, "export narrow --format gguf --out out.gguf", &["draft vocabulary"]);
    refusals.command(&project, "export normed --dtype q8_0 --out folder", &["--format gguf"]);
    refusals.command(&project, "export target --format gguf --out recipe.toml", &["already exists"]);
    project
        .edit_json("target/tokenizer.json", |file| file["pre_tokenizer"]["add_prefix_space"] = json!(true));
    refusals.command(&project, "export target --format gguf --out out.gguf", &["`pre_tokenizer`"]);
    assert!(!project.path("out.gguf").exists());
    refusals.assert_snapshot("servers");
}
