//! Rows, token ids, clips and checkpoints in the files that other tools write.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn packed_nested_and_saved_rows_read_as_plain_ones() {
    let project = crate::chats::with_calls();
    copy(&fixture("formats"), &project.path("f"));
    let read =
        |path: &str| project.samples(&format!("data.path=f/{path} data.messages_column=request.messages"));
    let plain = read("rows.jsonl");
    assert_eq!(plain[1]["text"], r#"{"name": "f", "y": null}[u]y<|im_end|>[a]f{"y": 1}<|im_end|>"#);
    fs::copy(
        project.path("f/saved/train/data-00000-of-00001.arrow"),
        project.path("f/saved/train/cache-1.arrow"),
    )
    .unwrap();
    for path in ["rows.jsonl.zst", "rows.jsonl.xz", "rows.parquet", "saved/train"] {
        assert_eq!(read(path), plain, "{path}");
    }
    for packed in ["rows.jsonl.zst", "rows.jsonl.xz"] {
        let twice = fs::read(project.path(&format!("f/{packed}"))).unwrap().repeat(2);
        project.write(&format!("f/joined_{packed}"), twice);
        assert_eq!(read(&format!("joined_{packed}")).len(), 2 * plain.len(), "{packed}");
    }
    project.attempt("run", "data.path=f/saved").expect(2, &["the splits `", "name the folder of one"]);
    project.write("packed/a.jsonl.lz4", "x");
    project.attempt("run", "data.path=packed").expect(2, &["a.jsonl.lz4", "unlz4"]);
}

fn stream(project: &Project, settings: &str) -> Vec<Value> {
    project
        .samples(&format!("{settings} data.seq_len=8"))
        .iter()
        .map(|sample| sample["ids"].clone())
        .collect()
}

#[test]
fn token_files_say_their_type_or_are_refused() {
    let project = Project::scratch("");
    let ids = noise(1, 81, 70_000);
    let write = |name: &str, width: usize| {
        project.write(name, Vec::from_iter(ids.iter().flat_map(|id| id.to_le_bytes()[..width].to_vec())))
    };
    let with =
        |path: &str| format!("model.vocab_size=70000 model.hidden_size=4 data.kind=tokens data.path={path}");
    let expected = Vec::from_iter(ids.windows(9).step_by(8).map(|window| json!(window)));
    write("megatron/a.bin", 4);
    project.write("megatron/a.idx", b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0\x04");
    write("trove/a.ds", 4);
    project.write("trove/a.ds.metadata", "gpt2|4\n81\n");
    write("wide.bin", 8);
    write("bare.npy", 4);
    for path in ["megatron", "megatron/a*", "trove", "wide.bin data.dtype=i64", "bare.npy data.dtype=i32"] {
        assert_eq!(stream(&project, &with(path)), expected, "{path}");
    }
    project.write("lfs.bin", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n");
    project.write("text.bin", "It was a dark and stormy night. ".repeat(9));
    project.write("lit.bin", [&b"LITPKDS"[..], &[1; 193]].concat());
    write("narrow.bin", 2);
    copy(&fixture("formats/rows.jsonl.xz"), &project.path("packed.bin.xz"));
    for (path, phrase) in [
        ("bare.npy", "dtype = \"u32\""),
        ("wide.bin data.dtype=u32", "dtype = \"i64\""),
        ("narrow.bin", "u16 cannot hold"),
        ("megatron data.dtype=u16", "remove `dtype`"),
        ("lfs.bin", "git lfs pull"),
        ("text.bin", "holds text"),
        ("packed.bin.xz", "unxz"),
        ("lit.bin", "tail -c +25"),
    ] {
        project.attempt("run", &format!("{} data.seq_len=8", with(path))).expect(2, &[phrase]);
    }
}

#[test]
fn documents_start_as_their_tokenizer_starts_a_text() {
    let project = Project::new();
    let start = project.json("target/tokenizer.json")["added_tokens"][0].clone();
    let name = start["content"].as_str().unwrap();
    project.edit_json("target/tokenizer.json", |tokenizer| {
        let form = json!([{ "SpecialToken": { "id": name, "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
        let special = json!({ name: { "id": name, "ids": [start["id"]], "tokens": [name] } });
        tokenizer["post_processor"] = json!({ "type": "TemplateProcessing", "single": form, "pair": form, "special_tokens": special });
    });
    project.write("rows.jsonl", "{\"text\": \"x\"}\n{\"text\": \"y\"}\n");
    let samples = project.samples("data.kind=text data.path=rows.jsonl data.seq_len=5");
    assert_eq!(samples[0]["text"], format!("{name}x<|im_end|>{name}y<|im_end|>"));
}

#[test]
fn a_tokenizer_is_trained_on_the_training_text_alone_and_exported() {
    let project = Project::scratch("");
    // The held-out word repeats more than any other, and so would take fewer tokens than its share of the text.
    let words = String::from_iter(
        noise(2, 900, 40).iter().map(|word| format!("w{}ord ", (b'a' + *word as u8 % 20) as char)),
    );
    project.write("a.txt", words + &" zzzzzzzzzzzzzzz".repeat(30));
    let text = "--unset=model.vocab_size data={kind='text',path='a.txt',tokenizer='bpe',tokenizer_size=280,seq_len=8,holdout=0.1}";
    project.run("run", text);
    let vocab = project.json("run/model/tokenizer.json")["model"]["vocab"].as_object().unwrap().clone();
    assert!(vocab.len() == 280 && vocab.contains_key("ord") && !vocab.contains_key("zz"));
    assert!(project.samples(text).iter().all(|sample| !sample["text"].as_str().unwrap().contains('z')));
    assert!(project.metric("run", "eval.bits_per_byte") > 0.0);
    project.command("generate run/model --prompt é --max-new-tokens 2").expect(0, &[]);
    project.command("cache clear").expect(0, &[]);
    project.run("again", text);
    project.assert_same_run("run", "again");
    project.attempt("bad", &format!("{text} data.holdout=4")).expect(2, &["as a fraction"]);
    project.attempt("bad", &format!("{text} data.tokenizer=char")).expect(2, &["tokenizer_size"]);
}

#[test]
fn the_manifests_of_common_voice_and_lj_speech_list_all_their_clips() {
    let project = Project::new();
    copy(&fixture("whisper/model"), &project.path("whisper"));
    project.write("recipe.toml", "target.source = 'whisper'\ndata = { kind = 'audio', path = 'all', max_new_tokens = 3, max_failed_fraction = 0 }\ntrain.steps = 0\n");
    for (index, folder) in
        (0..3).flat_map(|index| ["all", "cv/clips", "lj/wavs"].map(|folder| (index, folder)))
    {
        project.write(&format!("{folder}/{index}.wav"), crate::speech_files::tone(300 + 900 * index, 0.3));
    }
    project.write("cv/train.tsv", "path\tsentence\n0.wav\t\"Open\n1.wav\tclose\"\n2.wav\t\"Well\", no.\n");
    project.write("lj/metadata.csv", "0|\"One, two|One, two\n1|a, b|a, b\n2|c|c\n");
    let plain = project.samples("");
    assert!(plain.len() == 3 && plain[0]["text"].is_string());
    for path in ["cv/train.tsv", "lj/metadata.csv"] {
        assert_eq!(project.samples(&format!("data.path={path}")), plain, "{path}");
    }
    project.write("all/3.wma", "not decoded");
    project.command("data recipe.toml").expect(2, &["3.wma", "ffmpeg -i"]);
}

#[test]
fn pickled_weights_train_as_safetensors_do() {
    let project = Project::new();
    project.run("plain", "");
    fs::remove_file(project.path("target/model.safetensors")).unwrap();
    copy(&fixture("formats/pytorch_model.bin"), &project.path("target/pytorch_model.bin"));
    project.run("pickled", "");
    project.assert_same_run("plain", "pickled");
}

#[test]
fn an_eagle3_keeps_its_own_embedding_whatever_its_config_calls_it() {
    const EMBEDDING: &str = "embed_tokens.weight";
    let project = Project::new();
    let draft = "prune=false --unset=model.trainable model.kind=eagle3 model.depth=2 data.holdout=4";
    project.run("first", draft);
    project
        .edit_json("first/model/config.json", |config| config["architectures"] = json!(["LlamaForCausalLM"]));
    let theirs = project.tensors("target/model.safetensors").remove(&format!("model.{EMBEDDING}")).unwrap();
    let start = |out: &str, embedding| {
        let mut tensors =
            std::collections::HashMap::<_, _>::from_iter(project.tensors("first/model/model.safetensors"));
        tensors.insert(EMBEDDING.into(), embedding);
        copy(&project.path("first/model"), &project.path(&format!("{out}_init")));
        candle_core::safetensors::save(&tensors, project.path(&format!("{out}_init/model.safetensors")))
            .unwrap();
        project.run(
            out,
            &format!("{draft} --unset=model.kind model.source={out}_init train.steps=0")
                .replace("model.depth=2", "")
                .replace("model.kind=eagle3", ""),
        );
        (
            project.metric(out, "eval.loss"),
            project.tensors(&format!("{out}/model/model.safetensors")).contains_key(EMBEDDING),
        )
    };
    let loss = project.metric("first", "eval.loss");
    assert_eq!(start("copy", theirs.clone()), (loss, false));
    let (other, is_kept) = start("own", theirs.neg().unwrap());
    assert!(other != loss && is_kept);
}

#[test]
fn wide_text_that_would_decode_to_nuls_is_refused() {
    let project = Project::new();
    let recipe = "model={kind='llama',hidden_size=8,intermediate_size=8,num_hidden_layers=1,num_attention_heads=2}\n\
                  data={kind='text',path='a.txt',tokenizer='char',seq_len=8}\n\
                  optimizer.adamw.lr=1e-3\ntrain.steps=1\n";
    project.write("text.toml", recipe);
    let text = "To be, or not to be.\n".repeat(20);
    let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let utf32 = |text: &str| Vec::from_iter(text.chars().flat_map(|own| u32::from(own).to_le_bytes()));
    for bytes in [utf16, utf32(&text), utf32(&format!("\u{feff}{text}"))] {
        project.write("a.txt", bytes);
        project.command("text.toml").expect(2, &["a.txt has many NUL characters", "as UTF-8"]);
    }
    project.write("a.txt", format!("{text}\0{text}\0"));
    project.command("text.toml").expect(0, &[]);
}
