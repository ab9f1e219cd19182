//! The decoder against `transformers`.

use std::collections::HashMap;

use candle_core::{Device, Tensor};

use proptest::prelude::*;

use super::*;
use crate::data::{Batch, Rows, Sample};
use crate::models::{BuildOptions, CausalLm, Feed};
use crate::ops::tests::{REFERENCE, assert_close, seeded};
use crate::ops::{Backend, Role, Tape};
use crate::testing::{base_model, cross_entropy, fixture};

const FAMILIES: [&str; 13] = [
    "gpt2",
    "llama",
    "llama3",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_moe_fp8",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma3",
    "gemma4",
    "gemma4_moe",
];

fn kernels() -> Backend {
    Backend::choose("host", Some(false)).unwrap()
}

fn expected(family: &str) -> (HashMap<String, Tensor>, Sample) {
    let path = fixture(&format!("models/{family}/expected.safetensors"));
    let tensors = candle_core::safetensors::load(path, &Device::Cpu).unwrap();
    let ids: Vec<u32> =
        tensors["input_ids"].to_vec1::<i64>().unwrap().into_iter().map(|id| id as u32).collect();
    let labelled = vec![true; ids.len()];
    (tensors, Sample::new(ids, labelled))
}

fn all_states(decoder: &Decoder, samples: &[&Sample]) -> Tensor {
    let batch: Batch = samples.iter().copied().cloned().collect();
    let tokens = Vec::from_iter(0..batch.tokens.len() as u32);
    decoder
        .hidden_states(&batch, StatesRequest { tokens: &tokens, last: true, layers: &[] })
        .unwrap()
        .last
        .unwrap()
}

#[test]
fn logits_match_transformers() {
    for (family, backend) in FAMILIES
        .into_iter()
        .flat_map(|family| [Backend::CPU, REFERENCE, kernels()].map(|backend| (family, backend)))
    {
        let (decoder, (tensors, sample)) = (base_model(family).load(&backend).unwrap(), expected(family));
        let logits = decoder.head.logits(&all_states(&decoder, &[&sample]), 0..sample.tokens.len()).unwrap();
        assert_close(&logits, &tensors["logits"], 1e-4, family);
    }
}

#[test]
fn every_gradient_matches_pytorch() {
    for family in FAMILIES.into_iter().filter(|&family| family != "mistral") {
        for (backend, recompute) in
            [(Backend::CPU, false), (Backend::CPU, true), (REFERENCE, false), (kernels(), false)]
        {
            let (source, (tensors, sample)) = (base_model(family), expected(family));
            let trained =
                Vec::from_iter(source.decoder.tensors().into_iter().filter(|spec| spec.role != Role::Buffer));
            let layers = Vec::from_iter(0..source.decoder.layers.len());
            let decoder = source
                .build(&BuildOptions {
                    trained: &trained,
                    recompute,
                    ..BuildOptions::frozen(&backend, &layers)
                })
                .unwrap();
            let batch: Batch = [sample].into_iter().collect();
            let (tape, rows) = (Tape::new(&backend, true), Rows::next_token(&batch));
            let states = decoder.forward(&tape, &batch, &rows.preceding(), None).unwrap();
            let loss = cross_entropy(&decoder.head, tape, &batch, &states.into(), "");
            assert!((loss - f64::from(tensors["loss"].to_vec1::<f32>().unwrap()[0])).abs() < 1e-5);
            assert_eq!(tensors.keys().filter(|name| name.starts_with("grad.")).count(), trained.len());
            // `transformers` scans a recurrence in chunks, which rounds otherwise.
            let tolerance = if family.starts_with("qwen3_5") { 1e-4 } else { 1e-5 };
            for param in decoder.params.iter().filter(|param| param.trains()) {
                let name = format!("grad.{}", param.name());
                assert_close(
                    &param.gradient().unwrap(),
                    &tensors[&name],
                    tolerance,
                    &format!("{family} {name}"),
                );
            }
        }
    }
}

#[test]
fn packed_samples_are_isolated() {
    let [first, second] =
        [vec![1, 2, 3], vec![4, 5, 6, 7, 8]].map(|ids| Sample::new(ids.clone(), vec![true; ids.len()]));
    for family in FAMILIES {
        let decoder = base_model(family).load(&Backend::CPU).unwrap();
        let together = all_states(&decoder, &[&first, &second]).narrow(0, 3, 5).unwrap();
        assert_close(&together, &all_states(&decoder, &[&second]), 0.0, family);
    }
    assert_eq!(Rows::next_token(&[first, second].into_iter().collect()).predicted, [1, 2, 4, 5, 6, 7]);
}

#[test]
fn cached_decoding_equals_one_pass_bit_for_bit() {
    for family in FAMILIES {
        let (decoder, (_, sample)) = (base_model(family).load(&Backend::CPU).unwrap(), expected(family));
        let whole = all_states(&decoder, &[&sample]);
        // So many prompts that their prefill takes several passes, one of them with no wanted row.
        let mut prompts = vec![Sample::unlabelled(
            [&sample.tokens[..4], &vec![9; if family == "gpt2" { 9 } else { 2100 }]].concat(),
        )];
        prompts.push(Sample::unlabelled(sample.tokens[..9].to_vec()));
        let mut session = decoder.start_decoding(&prompts, &[prompts[0].tokens.len(), 49], &[]).unwrap();
        let wrong = [&sample.tokens[..9], &[1, 1, 1]].concat();
        let long = Feed { sequence: 0, tokens: &prompts[0].tokens, committed: 0, outputs: 1 };
        session.advance(&[long, Feed { sequence: 1, tokens: &wrong, committed: 0, outputs: 4 }]).unwrap();
        for (length, outputs) in [(10, 1), (15, 5), (16, 1), (40, 24)] {
            let states = session
                .advance(&[Feed { sequence: 1, tokens: &sample.tokens[..length], committed: 0, outputs }])
                .unwrap();
            assert_close(&states, &whole.narrow(0, length - outputs, outputs).unwrap(), 0.0, family);
        }
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    /// Each move cuts a sequence anywhere, even behind what was committed, or starts it again with the beginning
    /// of another. It then adds some tokens.
    #[test]
    fn a_recurrent_layer_goes_back_to_any_length_and_any_prefix(
        moves in prop::collection::vec((0..3usize, 0..6usize, 0..40usize, prop::collection::vec(0..3u32, 1..12), 0..4usize), 1..14),
    ) {
        let decoder = base_model("qwen3_5").load(&Backend::CPU).unwrap();
        let mut texts = [11, 12, 13].map(|length| Vec::from_iter((0..length).map(|token| if token < 10 { token } else { length })));
        let mut session = decoder.start_decoding(&texts.clone().map(Sample::unlabelled), &[60; 3], &[]).unwrap();
        for (sequence, other, kept, more, proposed) in moves {
            let source = texts.get(other).unwrap_or(&texts[sequence]);
            texts[sequence] = [&source[..kept.min(source.len())], &more].concat();
            let sample = Sample::unlabelled(texts[sequence].clone());
            if other < texts.len() {
                session.restart(&[(sequence, &sample)]).unwrap();
            }
            let length = sample.tokens.len();
            let outputs = length.min(proposed + 1);
            let states = session.advance(&[Feed { sequence, tokens: &sample.tokens, committed: length + 1 - outputs, outputs }]);
            let whole = all_states(&decoder, &[&sample]);
            assert_close(&states.unwrap(), &whole.narrow(0, length - outputs, outputs).unwrap(), 0.0, "states");
        }
    }
}

#[test]
fn fp8_weights_stay_bytes_and_give_the_bits_of_their_values() {
    let (source, (_, sample)) = (base_model("qwen3_moe_fp8"), expected("qwen3_moe_fp8"));
    let trained = source.decoder.tensors();
    let widened = source
        .build(&BuildOptions { trained: &trained, ..BuildOptions::frozen(&Backend::CPU, &[0, 1]) })
        .unwrap();
    let frozen = source.load(&Backend::CPU).unwrap();
    assert_close(&all_states(&frozen, &[&sample]), &all_states(&widened, &[&sample]), 0.0, "states");
    for decoder in [frozen, source.load(&kernels()).unwrap()] {
        let quantised = decoder.params.iter().filter(|param| param.name().contains("_proj"));
        assert_eq!(Vec::from_iter(quantised.map(|param| param.stored_type())), [candle_core::DType::U8; 13]);
    }
}
