//! Voxtral, from audio files and from stored labels.

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};

use crate::support::*;

const GOLDEN: &str = "target.source=voxtral/target prune.keep_layers=[0,2,5] data.kind=pseudo_labels data.path=voxtral/labels \
                      data.seq_len=32 data.order=shuffled optimizer.adamw.lr=1e-2 train.steps=8";

fn golden() -> Project {
    let project = Project::new();
    copy(&fixture("voxtral"), &project.path("voxtral"));
    project
}

/// `recipe.toml` is the smoke recipe, on copies of its model and clips.
fn smoke() -> Project {
    let project = Project::new();
    copy(&repository("recipes"), &project.path("recipes"));
    copy(&repository("recipes/data/voxtral_smoke"), &project.path(""));
    project.write("recipe.toml", "extends = 'recipes/voxtral_smoke.toml'\ntarget.source = 'model'\ndata.path = 'clips'\ntrain.steps = 6");
    project
}

/// The 16 kHz clip, repeated to 31 s.
fn write_long_clip(project: &Project, name: &str) {
    let clip = project.bytes("clips/0_chirp_16k.wav");
    let data: Vec<u8> = clip[44..].iter().copied().cycle().take(2 * 496_000).collect();
    let size = |extra: u32| (data.len() as u32 + extra).to_le_bytes();
    project.write(name, [&clip[..4], &size(36), &clip[8..40], &size(0), &data].concat());
}

#[test]
fn eight_updates_match_the_original_under_every_spelling_of_the_names() {
    let project = golden();
    let (expected, hub) =
        (project.json("voxtral/expected.json"), project.tensors("voxtral/target/model.safetensors"));
    let spellings: [fn(&str) -> String; 3] = [
        |name| name.into(),
        |name| {
            name.strip_prefix("language_model.lm_").map_or_else(
                || format!("model.{}", name.replace(".model.", ".")),
                |head| format!("lm_{head}"),
            )
        },
        |name| name.replace(".model.", ".model.model."),
    ];
    for (index, spelling) in spellings.into_iter().enumerate() {
        let renamed: HashMap<String, Tensor> =
            hub.iter().map(|(name, tensor)| (spelling(name), tensor.clone())).collect();
        candle_core::safetensors::save(&renamed, project.path("voxtral/target/model.safetensors")).unwrap();
        let run = format!("run{index}");
        project.run(&run, GOLDEN);
        for (metric, tolerance) in [("loss", 1e-4), ("grad_norm", 1e-4), ("lr", 1e-12)] {
            assert_near(
                &project.series(&run, &format!("train.{metric}")),
                &numbers(&expected[metric]),
                tolerance,
            );
        }
        let dropped = |name: &&String| {
            (3..6).any(|layer| name.starts_with(&format!("language_model.model.layers.{layer}.")))
        };
        assert!(
            project
                .tensors(&format!("{run}/model/model.safetensors"))
                .keys()
                .eq(hub.keys().filter(|name| !dropped(name)))
        );
        assert_eq!(project.json(&format!("{run}/model/config.json"))["text_config"]["num_hidden_layers"], 3);
    }
}

#[test]
fn training_from_labels_never_touches_the_other_layers() {
    let project = golden();
    let mut tensors: HashMap<String, Tensor> =
        project.tensors("voxtral/target/model.safetensors").into_iter().collect();
    for (name, tensor) in &mut tensors {
        if name.starts_with("audio_tower") || [".1.", ".3.", ".4."].iter().any(|layer| name.contains(layer)) {
            *tensor = (&*tensor * f64::NAN).unwrap();
        }
    }
    candle_core::safetensors::save(&tensors, project.path("voxtral/target/model.safetensors")).unwrap();
    project.run("run", GOLDEN);
    assert_near(
        &project.series("run", "train.loss"),
        &numbers(&project.json("voxtral/expected.json")["loss"]),
        1e-4,
    );
    let plan = project.command("plan run/recipe.toml --json").json();
    assert!(
        plan["nodes"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|node| node["needs"].as_array().unwrap())
            .all(|need| need["from"] != "target")
    );
}

#[test]
fn bad_label_files_are_named_and_run_no_code() {
    let project = golden();
    copy(&fixture("pickles/reduce.pt"), &project.path("voxtral/labels/reduce.pt"));
    assert!(!project.run("run", GOLDEN).stdout.contains("ran code"));
    project
        .attempt("bad", &format!("{GOLDEN} target.source=target prune=false"))
        .expect(2, &["[data] needs audio input"]);
    project.attempt("bad", &format!("{GOLDEN} data.seq_len=5")).expect(2, &["no label is left", "seq_len"]);
    let ids = |ids: &[i64]| Tensor::new(ids, &Device::Cpu).unwrap();
    let embeddings = Tensor::zeros((3, 24), DType::BF16, &Device::Cpu).unwrap();
    let file = HashMap::from([
        ("input_ids", ids(&[1, 24, 24])),
        ("teacher_token_ids", ids(&[5])),
        ("audio_embeds", embeddings),
    ]);
    candle_core::safetensors::save(&file, project.path("voxtral/labels/odd.safetensors")).unwrap();
    project.attempt("bad", GOLDEN).expect(2, &["odd.safetensors", "[3, 24]", "2 audio tokens"]);
    project.halve("voxtral/labels/0001.pt");
    project.attempt("bad", GOLDEN).expect(2, &["0001.pt", "truncated"]);
}

#[test]
fn the_smoke_recipe_runs_the_whole_audio_path() {
    let project = smoke();
    project.command("recipes/voxtral_smoke.toml --out run").expect(0, &[]);
    let losses = project.series("run", "train.loss");
    assert!(losses[39] < losses[0] / 2.0, "{losses:?}");
    assert!(
        project.metric("run", "eval.acceptance_length") >= 1.0 && project.metric("run", "eval.speedup") > 0.0
    );
    for file in ["preprocessor_config.json", "tekken.json", "generation_config.json"] {
        assert!(project.bytes(&format!("run/model/{file}")) == project.bytes(&format!("model/{file}")));
    }
}

#[test]
fn transcripts_are_the_targets_own_and_train_again_as_label_files() {
    let project = smoke();
    project.run("run", "data.holdout_from=end");
    let labels = project.stage("transcribe").unwrap();
    project.run(
        "again",
        &format!("data.holdout_from=end data.kind=pseudo_labels data.path={labels} eval.speculative.max_new_tokens=12"),
    );
    project.assert_same_run("run", "again");
    project.run("whole", "prune=false train.steps=0");
    assert_eq!(project.metric("whole", "eval.accuracy"), 1.0);
}

#[test]
fn transcripts_match_transformers_with_and_without_a_draft() {
    let project = smoke();
    project.run("run", "");
    write_long_clip(&project, "long.wav");
    let short: Value =
        serde_json::from_slice(&std::fs::read(fixture("audio/expected.json")).unwrap()).unwrap();
    for (clip, expected) in [("clips/0_chirp_16k.wav", &short), ("long.wav", &short["long"])] {
        let generate = |flags: &str| {
            project
                .command(&format!("generate model --audio {clip} --max-new-tokens 12 --json {flags}"))
                .expect(0, &[])
                .json()
        };
        for found in [generate(""), generate("--draft run/model")] {
            assert_eq!(
                json!([found["prompt_ids"], found["ids"], found["text"]]),
                json!([expected["prompt_ids"], expected["greedy"], expected["text"]])
            );
        }
        assert_eq!(generate("--language auto")["prompt_ids"], expected["prompt_ids_no_language"]);
        assert_eq!(
            generate("--draft model")["rounds"],
            json!([5, 5, 1]),
            "the draft must hear the audio too"
        );
    }
    project.command("generate target --audio long.wav").expect(2, &["does not take audio"]);
}

#[test]
fn manifests_and_nested_folders_give_the_same_run() {
    let project = smoke();
    project.run("folder", "");
    let clips = project.list("clips");
    for (index, clip) in clips.iter().enumerate() {
        copy(
            &project.path("clips").join(clip),
            &project.path(&format!("libri/{}/7/{}", index / 3, clip.to_uppercase())),
        );
    }
    project.write("libri/0/7/0-7.trans.txt", "0-7-0 WORDS");
    let lines = |line: &dyn Fn(&String) -> String| clips.iter().map(line).collect::<String>();
    project.write(
        "lists/a.csv",
        format!("\u{feff}Path;text\r\n{}", lines(&|clip| format!("../clips/{clip};x\r\n"))),
    );
    project.write("b.tsv", format!("id\taudio\n{}", lines(&|clip| format!("1\tclips/{clip}\n"))));
    project.write(
        "c.jsonl",
        lines(&|clip| format!("{}\n", json!({"audio": {"path": project.path("clips").join(clip)}}))),
    );
    for path in ["libri", "lists/a.csv", "b.tsv", "c.jsonl"] {
        project.attempt("folder", &format!("data.path={path}")).expect(0, &["already finished"]);
    }
    project.write("parts.csv", "audio,offset\nclips/1_tone_22k.wav,0.2\n");
    project.attempt("bad", "data.path=parts.csv").expect(2, &["parts.csv:2", "`offset`"]);
    project.write("d.csv", "id,text\n1,x\n");
    project.attempt("bad", "data.path=d.csv").expect(2, &["d.csv:2", "audio_column"]);
}

#[test]
fn unreadable_clips_are_named_skipped_and_counted() {
    let project = smoke();
    project.run("clean", "");
    project.write("clips/3_noise.wav", "not audio");
    project.write("clips/5_cut.flac", project.bytes("clips/2_chord_44k_stereo.flac"));
    project.halve("clips/5_cut.flac");
    project
        .attempt("run", "")
        .expect(2, &["3_noise.wav", "5_cut.flac", "2 of 10 clips", "max_failed_fraction"]);
    project
        .attempt("run", "data.max_failed_fraction=0.2")
        .expect(0, &["3_noise.wav", "5_cut.flac", "2 of 10 clips"]);
    project.assert_same_run("clean", "run");
}

#[test]
fn a_long_clip_trains_or_is_told_the_length_that_it_needs() {
    let project = smoke();
    write_long_clip(&project, "clips/0_long.wav");
    project
        .attempt("short", "")
        .expect(0, &["1 of 9 rows are skipped", "758 tokens", "0_long.wav is skipped"]);
    let written = || {
        let time = |name: &str| std::fs::metadata(project.path(name)).unwrap().modified().unwrap();
        Vec::from_iter(project.labels().into_iter().map(|name| (time(&name), name)))
    };
    let before = written();
    assert_eq!(before.len(), 8);
    project.run("long", "data.seq_len=770 data.order=sequential");
    let mut after = written();
    assert!(after.remove(1).1.ends_with("000001.safetensors"));
    assert_eq!(after, before, "only the long clip is transcribed");
    assert_eq!(project.series("long", "train.tokens")[0], 395.0 + 770.0);
    assert_eq!(project.list("cache/stages").iter().filter(|name| name.starts_with("transcribe")).count(), 1);
    project.attempt("none", "data.seq_len=300").expect(2, &["383 tokens", "seq_len"]);
}

#[test]
fn transcripts_that_max_new_tokens_cuts_are_counted() {
    let project = smoke();
    project
        .attempt("cut", "train.steps=0")
        .expect(0, &["8 of 8 transcripts are cut at the `max_new_tokens` of 12"]);
    // With an end token that only some transcripts hold, only the others are cut.
    let transcript = |name: &String| {
        project.tensors(name)["teacher_token_ids"].flatten_all().unwrap().to_vec1::<i64>().unwrap()
    };
    let transcripts = Vec::from_iter(project.labels().iter().map(transcript));
    let lacking = |token: &i64| transcripts.iter().filter(|ids| !ids.contains(token)).count();
    let end = transcripts.iter().flatten().find(|token| lacking(token) > 0).unwrap();
    project.edit_json("model/generation_config.json", |config| config["eos_token_id"] = json!(end));
    project
        .attempt("some", "train.steps=0")
        .expect(0, &[&format!("{} of 8 transcripts are cut", lacking(end))]);
}

#[test]
fn transcription_goes_on_from_its_whole_batches() {
    let project = smoke();
    copy(&project.path("clips"), &project.path("clips-again"));
    let settings = "data.path=['clips','clips-again']";
    project.run("first", settings);
    let stage = project.stage("transcribe").unwrap();
    let written =
        |name: &str| std::fs::metadata(project.path(&stage).join(name)).unwrap().modified().unwrap();
    let before = written("000003.safetensors");
    project.halve(&format!("{stage}/000009.safetensors"));
    project.attempt("second", settings).expect(0, &["is damaged, and will be rebuilt"]);
    assert_eq!(written("000003.safetensors"), before);
    project.assert_same_run("first", "second");
}

#[test]
fn missing_clips_and_labels_are_named_before_any_download() {
    let project = smoke();
    project
        .command("recipes/voxtral_distill.toml --set data.path=data/audio")
        .expect(2, &["data/audio", "put WAV, FLAC, MP3, M4A, Ogg or Opus clips there"]);
    project
        .command("recipes/voxtral_distill_from_labels.toml")
        .expect(2, &["data/pseudo_labels", ".pt or .safetensors"]);
}
