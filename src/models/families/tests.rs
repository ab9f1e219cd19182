//! Whisper against `transformers`, and the manual's family.

use std::rc::Rc;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};

use super::Family;
use crate::data::audio::{language, read_clip};
use crate::data::{Batch, Rows, Sample};
use crate::generate::{Engine, Generator};
use crate::io::{Source, Store, text};
use crate::models::loading::Init;
use crate::models::{
    AudioProcessor, BaseModel, BuildContext, BuildOptions, CausalLm, Decoder, Feed, ModelConfig,
};
use crate::monitor::Monitor;
use crate::ops::tests::{REFERENCE, assert_close};
use crate::ops::{Backend, Param, Tape};
use crate::random::Key;
use crate::testing::{cross_entropy, fixture, open};

#[path = "../../../docs/examples/plain_gelu.rs"]
mod plain_gelu;

fn backends() -> [Backend; 3] {
    [Backend::CPU, REFERENCE, Backend::choose("host", Some(false)).unwrap()]
}

fn clip(name: &str) -> Vec<f32> {
    read_clip(&fixture("../../recipes/data/voxtral_smoke/clips").join(name)).unwrap()
}

#[test]
fn whispers_logits_and_gradients_match_transformers() {
    let expected =
        candle_core::safetensors::load(fixture("whisper/expected.safetensors"), &Device::Cpu).unwrap();
    let ids: Vec<u32> =
        expected["input_ids"].to_dtype(DType::U32).unwrap().flatten_all().unwrap().to_vec1().unwrap();
    for (backend, recompute) in backends().into_iter().zip([false, false, true]) {
        let base = open("whisper/model");
        let encoded =
            AudioProcessor::load(&base, &backend).unwrap().encode(&clip("0_chirp_16k.wav")).unwrap();
        let some = Tensor::from_iter((0..1500u32).step_by(25), &Device::Cpu).unwrap();
        assert_close(&encoded.index_select(&some, 0).unwrap(), &expected["encoder_output"], 1e-4, "encoder");

        let trained = base.decoder.tensors();
        let options =
            BuildOptions { trained: &trained, recompute, ..BuildOptions::frozen(&backend, &[0, 1, 2, 3]) };
        let decoder = base.build(&options).unwrap();
        let mut sample = Sample::unlabelled(ids[..4].into()).with_audio(None, encoded.clone());
        sample.push_answer(&ids[4..]);
        // Before it lies a sample of another clip, which has no label and must not be heard.
        let other = Sample::unlabelled(ids[..3].into()).with_audio(None, encoded.neg().unwrap());
        let batch: Batch = [other, sample].into_iter().collect();
        let all = Vec::from_iter(0..batch.tokens.len() as u32);
        let states = decoder.forward(&Tape::new(&backend, false), &batch, &all, None).unwrap().detach();
        assert_close(
            &decoder.head.logits(&states, 3..all.len()).unwrap(),
            &expected["logits"],
            1e-4,
            "logits",
        );

        let tape = Tape::new(&backend, true);
        let predictions =
            decoder.forward(&tape, &batch, &Rows::next_token(&batch).preceding(), None).unwrap().into();
        let loss = cross_entropy(&decoder.head, tape, &batch, &predictions, "");
        assert_close(
            &Tensor::new(&[loss as f32], &Device::Cpu).unwrap(),
            &expected["loss"].flatten_all().unwrap(),
            1e-4,
            "loss",
        );
        assert_eq!(expected.keys().filter(|name| name.starts_with("grad.")).count(), trained.len());
        for param in &decoder.params {
            assert_close(
                &param.gradient().unwrap(),
                &expected[&format!("grad.{}", param.name())],
                1e-4,
                param.name(),
            );
        }
    }
}

/// Decodes all the cases in one batch, plainly and with a pruned draft.
fn assert_transcribes(base: &Arc<BaseModel>, cases: &Value, backend: &Backend) {
    let cases = cases.as_array().unwrap();
    let logits = base.generation.logits_settings("").unwrap();
    let engine = Engine::new(Rc::new(base.load(backend).unwrap()), &base.generation.stop_tokens, logits);
    let processor = AudioProcessor::load(base, backend).unwrap();
    let prompts = Vec::from_iter(cases.iter().map(|case| {
        let code = language(case["language"].as_str().unwrap_or("auto")).unwrap();
        let prompt = base.audio_prompt(code.as_deref()).unwrap();
        processor.prompt(&prompt, &clip(case["clip"].as_str().unwrap()), &*engine.model).unwrap()
    }));
    let plan = ModelConfig::default().plan(&BuildContext::new(&base.files.source.store, Some(base))).unwrap();
    let draft = plan.spec.build(&BuildOptions::frozen(backend, &[0, 1, 3])).unwrap();
    let monitor = Monitor::silent();
    for draft in [None, Some((&*draft, 3))] {
        let generator = Generator { draft, ..engine.generator(20, Key::new(0), &monitor) };
        for ((case, prompt), done) in cases.iter().zip(&prompts).zip(generator.generate(&prompts, 0).unwrap())
        {
            let text = base
                .files
                .tokenizer()
                .unwrap()
                .unwrap()
                .decode(&base.generation.text_ids(&done.ids))
                .unwrap();
            assert_eq!(
                json!([prompt.tokens, done.ids, text]),
                json!([case["prompt_ids"], case["ids"], case["text"]])
            );
        }
    }
}

#[test]
fn whispers_transcripts_match_transformers_in_every_language_and_with_a_draft() {
    let expected: Value = text::read_json(&fixture("whisper/expected.json")).unwrap();
    assert_transcribes(&open("whisper/model"), &expected["multilingual"], &Backend::CPU);
    let one = json!([expected["multilingual"][5]]);
    assert_transcribes(&open("whisper/model"), &one, &Backend::choose("host", Some(false)).unwrap());

    let (store, folder) = Store::temporary();
    for file in ["config.json", "model.safetensors", "tokenizer.json"] {
        std::fs::copy(fixture("whisper/model").join(file), folder.path().join(file)).unwrap();
    }
    std::fs::copy(
        fixture("whisper/generation_config_english.json"),
        folder.path().join("generation_config.json"),
    )
    .unwrap();
    let english = BaseModel::open(Source::folder(&store, folder.path()).unwrap()).unwrap();
    assert_transcribes(&english, &expected["english"], &Backend::CPU);
    assert!(english.audio_prompt(Some("de")).unwrap_err().to_string().contains("knows only English"));
}

#[test]
fn the_manuals_family_builds_a_decoder_whose_cache_gives_the_same_bits() {
    let config = json!({
        "vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 9,
    });
    let spec = plain_gelu::PlainGelu.decoder(&config).unwrap();
    let init = Init { seed: 0, deviation: 0.5, residual_deviation: 0.5 };
    let params = spec
        .tensors()
        .into_iter()
        .map(|spec| Param::frozen(spec.clone(), init.draw(&spec).unwrap(), &Backend::CPU).unwrap());
    let decoder = Decoder::new(
        spec.clone(),
        params.collect(),
        &crate::models::BuildOptions::frozen(&Backend::CPU, &[]),
    );
    assert_eq!(decoder.params.len(), 1 + 2 * 16 + 2);
    let prompts = [Sample::unlabelled(vec![3, 1, 4, 1, 5])];
    let batch: Batch = prompts.iter().cloned().collect();
    let whole = decoder.forward(&Tape::new(&Backend::CPU, false), &batch, &[4], None).unwrap().detach();
    let mut state = decoder.start_decoding(&prompts, &[5], &[]).unwrap();
    let mut read = |length| {
        state.advance(&[Feed { sequence: 0, tokens: &batch.tokens[..length], committed: length, outputs: 1 }])
    };
    read(3).unwrap();
    assert_close(&read(5).unwrap(), &whole, 0.0, "the last token");
}
