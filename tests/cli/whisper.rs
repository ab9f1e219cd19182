//! Whisper as a target and as a draft, and clips inside Parquet.

use serde_json::json;

use crate::refusals::Refusals;
use crate::speech_files::tone;
use crate::support::*;

const RECIPE: &str = "target.source = 'whisper/model'
model.trainable = ['layers.*']
prune.keep_layers = [0, 3]
data = { kind = 'audio', path = 'clips', max_new_tokens = 20 }
optimizer.adamw.lr = 1e-2
train = { steps = 8, batch_size = 2, checkpoint_every = 4 }
";

fn project() -> Project {
    let project = Project::new();
    project.write("recipe.toml", RECIPE);
    copy(&fixture("whisper"), &project.path("whisper"));
    for clip in ["0_chirp_16k.wav", "6_burst_16k_float.wav"] {
        copy(&repository("recipes/data/voxtral_smoke/clips").join(clip), &project.path("clips").join(clip));
    }
    project
}

/// Checks each case of this list in `expected.json`, and returns the most tokens that a round committed.
#[track_caller]
fn assert_transcripts(project: &Project, list: &str, flags: &str) -> f64 {
    let expected = project.json("whisper/expected.json");
    let mut most = 0.0;
    for case in expected[list].as_array().unwrap() {
        let [clip, language] = ["clip", "language"].map(|key| case[key].as_str().unwrap());
        let input = format!("--audio clips/{clip} --language {language} --max-new-tokens 20");
        let found = project.command(&format!("generate whisper/model {input} --json {flags}"));
        let found = found.expect(0, &[]).json();
        for key in ["prompt_ids", "ids", "text"] {
            assert_eq!(found[key], case[key], "{key} of {input} {flags}");
        }
        if found["rounds"].is_array() {
            most = numbers(&found["rounds"]).into_iter().fold(most, f64::max);
        }
    }
    most
}

#[test]
fn transcripts_match_transformers() {
    let project = project();
    assert_transcripts(&project, "multilingual", "");
    project.write(
        "whisper/model/generation_config.json",
        project.bytes("whisper/generation_config_english.json"),
    );
    assert_transcripts(&project, "english", "");
    project
        .command("generate whisper/model --audio clips/0_chirp_16k.wav --language de")
        .expect(2, &["knows only English"]);
}

#[test]
fn a_pruned_draft_trains_resumes_and_is_exported_as_a_whole_whisper() {
    let project = project();
    let settings = "eval.path=clips eval.overlap=allow eval.speculative={}";
    project.run("run", settings);
    let losses = project.series("run", "train.loss");
    assert!(losses[7] < losses[0], "{losses:?}");
    for metric in ["eval.speedup", "eval.speedup_decoder", "perf.encoder_seconds_per_clip"] {
        assert!(project.metric("run", metric) > 0.0, "{metric}");
    }
    project.copy_as_stopped_before("run", "resumed", 8);
    project.attempt("resumed", settings).expect(0, &["resuming from step 4"]);
    project.assert_same_run("run", "resumed");

    let config = project.json("run/model/config.json");
    assert_eq!(json!([config["decoder_layers"], config["encoder_layers"]]), json!([2, 2]));
    let mut generation = project.json("whisper/model/generation_config.json");
    generation.as_object_mut().unwrap().remove("alignment_heads").unwrap();
    assert_eq!(project.json("run/model/generation_config.json"), generation);
    for file in ["preprocessor_config.json", "tokenizer.json"] {
        assert!(
            project.bytes(&format!("run/model/{file}")) == project.bytes(&format!("whisper/model/{file}"))
        );
    }
    let mut source = project.tensors("whisper/model/model.safetensors");
    source.retain(|name, _| !name.contains("decoder.layers.2.") && !name.contains("decoder.layers.3."));
    let exported = project.tensors("run/model/model.safetensors");
    assert!(exported.keys().eq(source.keys()), "{:?}", exported.keys());
    for (name, tensor) in &exported {
        let [own, original] =
            [tensor, &source[name]].map(|tensor| tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap());
        assert_eq!(own != original, name.starts_with("model.decoder.layers."), "{name}");
    }
    let card = project.text("run/model/README.md");
    assert!(card.contains("--audio CLIP") && card.contains("assistant_model=draft"), "{card}");
    assert!(assert_transcripts(&project, "multilingual", "--draft run/model") > 1.0);
}

#[test]
fn an_unpruned_draft_hears_the_clip_and_is_always_right() {
    let project = project();
    project.run("run", "prune=false train.steps=0 eval.path=clips");
    let generate = "generate whisper/model --draft run/model --audio clips/6_burst_16k_float.wav";
    let found = project.command(&format!("{generate} --max-new-tokens 16 --draft-tokens 4 --json"));
    assert_eq!(found.expect(0, &[]).json()["rounds"], json!([5, 5, 5]));
}

#[test]
fn drafts_that_read_hidden_states_change_no_transcript() {
    let project = project();
    for (run, model) in [
        ("eagle3", "model={kind='eagle3',depth=3,target_layers=[0,1,2]}"),
        ("dflash", "model={kind='dflash',num_hidden_layers=1,block_size=4,target_layers=[0,2]}"),
    ] {
        project.run(run, &format!("prune=false --unset=model.trainable {model} train.steps=30"));
        assert!(assert_transcripts(&project, "multilingual", &format!("--draft {run}/model")) > 1.0, "{run}");
    }
}

#[test]
fn what_a_whisper_cannot_take_is_refused() {
    let project = project();
    project.write("long.wav", tone(440, 30.5));
    project.write("prompts.jsonl", r#"{"prompt": "What is 1?"}"#);
    let mut refusals = Refusals::default();
    for (flags, said) in [
        ("--audio long.wav", &["long.wav", "30.5 s", "30 s at most"][..]),
        ("--audio clips/0_chirp_16k.wav --language sv", &["does not know the language `sv`"]),
        ("--prompt Hello", &["takes no text", "--audio"]),
        ("--ids 5,6", &["takes no text", "--audio"]),
    ] {
        refusals.command(&project, &format!("generate whisper/model {flags}"), said);
    }
    for (settings, said) in [
        ("data.path=long.wav", &["long.wav", "30 s at most"][..]),
        ("data.language=sv", &["does not know the language `sv`", "data.language"]),
        ("data={kind='tokenized',path='samples.jsonl'}", &["needs audio", "kind = \"audio\""]),
        ("data={kind='prompts',path='prompts.jsonl'}", &["needs audio", "kind = \"audio\""]),
        ("data={kind='text',path='prompts.jsonl'}", &["needs audio", "kind = \"audio\""]),
    ] {
        refusals.attempt(&project, settings, said);
    }
    refusals.assert_snapshot("whisper");
}

fn assert_parquet_trains_as_a_folder(selection: &str, clips: usize, paths: &[&str]) {
    let project = project();
    copy(&fixture("audio"), &project.path("audio"));
    let settings = format!("{selection} data.max_new_tokens=6 train.steps={clips} train.batch_size=1");
    project.run("folder", &format!("{settings} data.path=audio/loose"));
    assert_eq!(project.labels().len(), clips);
    for path in paths {
        project.run(path, &format!("{settings} data.path=audio/parquet/{path}"));
        project.assert_same_run("folder", path);
    }
}

#[test]
fn a_sample_of_clips_in_parquet_trains_as_that_of_a_folder() {
    assert_parquet_trains_as_a_folder("data.sample=3", 3, &["struct.parquet"]);
}

#[test]
#[ignore = "slow"]
fn slow_clips_in_parquet_train_as_the_same_clips_in_a_folder() {
    assert_parquet_trains_as_a_folder("", 12, &["struct.parquet", "shards"]);
}
