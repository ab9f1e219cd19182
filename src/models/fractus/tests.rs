//! Fractus against its original code, and its causal form against itself.

use candle_core::{Device, Tensor};

use crate::data::{Batch, Rows, Sample};
use crate::io::Store;
use crate::models::{BuildContext, BuildOptions, DraftRequest, Model, ModelConfig, Pass, Predictions};
use crate::nn::RecurrentState;
use crate::ops::tests::{REFERENCE, assert_close, values};
use crate::ops::{Backend, Clipping, Param, SgdStep, Tape, blend};
use crate::testing::{cross_entropy, fixture};

const SIZES: &str = "kind = 'fractus'\nvocab_size = 61\nd_model = 16\nn_layers = 2\nn_heads = 2\nn_oscillators = 4\n\
                     coupling_rank = 2\nn_experts = 8\nexpert_d_ff = 24\n";

fn build(keys: &str, backend: &Backend, recompute: bool) -> Box<dyn Model> {
    let (store, config) =
        (Store::temporary().0, toml::from_str::<ModelConfig>(&format!("{SIZES}{keys}")).unwrap());
    let plan = config.plan(&BuildContext { seq_len: Some(8), ..BuildContext::new(&store, None) }).unwrap();
    plan.build(BuildOptions { recompute, ..BuildOptions::frozen(backend, &[]) }).unwrap()
}

fn golden(more: &str) -> String {
    let routing = if more.contains("routing") { "" } else { "routing = 'last'" };
    format!("siren_rank = 4\ninit = {:?}\n{routing}\n{more}", fixture("fractus/init.pt"))
}

/// Windows of 8 inputs, from the shard's window number `first` on.
fn windows(first: usize, count: usize) -> Batch {
    let shard = std::fs::read(fixture("fractus/shard.npy")).unwrap();
    let ids = Vec::from_iter(shard[128..].as_chunks().0.iter().copied().map(u32::from_le_bytes));
    (first..first + count).map(|window| Sample::new(ids[8 * window..][..9].into(), vec![true; 9])).collect()
}

fn forward(model: &dyn Model, tape: &Tape, batch: &Batch, carry: &RecurrentState) -> Predictions {
    model
        .forward(
            tape,
            &Pass {
                draws: None,
                batch,
                rows: &Rows::next_token(batch),
                features: None,
                guesses: &[],
                state: carry,
            },
        )
        .unwrap()
}

/// Finds the gradients of cross-entropy + 0.02 × load balance, and returns that loss.
fn backward(model: &dyn Model, tape: Tape, batch: &Batch, predictions: &Predictions) -> f64 {
    cross_entropy(model.head(), tape, batch, predictions, "load_balance.weight = 0.02")
}

#[test]
fn two_chunks_match_the_original_in_logits_carries_and_gradients() {
    let expected =
        candle_core::safetensors::load(fixture("fractus/steps.safetensors"), &Device::Cpu).unwrap();
    for (backend, recompute) in [(Backend::CPU, false), (Backend::CPU, true), (REFERENCE, false)] {
        let (model, mut carry) = (build(&golden(""), &backend, recompute), RecurrentState::default());
        for step in 1..=2 {
            let check = |name: &str, found: &Tensor| {
                let wanted = &expected[&format!("step{step}.{name}")];
                let size = values(wanted).into_iter().fold(1.0, |size: f32, value| size.max(value.abs()));
                assert_close(
                    &found.reshape(wanted.shape()).unwrap(),
                    wanted,
                    2e-5 * size,
                    &format!("step {step} {name}"),
                );
            };
            let (batch, tape) = (windows(3 * (step - 1), 3), Tape::new(&backend, true));
            let predictions = forward(&*model, &tape, &batch, &carry);
            check("logits", &model.head().logits(&predictions.hidden_states.detach(), 0..24).unwrap());
            backward(&*model, tape, &batch, &predictions);
            carry = predictions.state;
            check("thought_state", &carry.0["thought_state"]);
            for block in 0..2 {
                // The original keeps each head's sums on the diagonal of one square.
                let state = &carry.0[&format!("blocks.{block}.attn_state")];
                let head = |head: usize| {
                    state.get_on_dim(1, head)?.narrow(2, 0, 8)?.pad_with_zeros(2, 8 * head, 8 - 8 * head)
                };
                check(
                    &format!("blocks.{block}.attn_S"),
                    &Tensor::cat(&[head(0).unwrap(), head(1).unwrap()], 1).unwrap(),
                );
                check(&format!("blocks.{block}.attn_z"), &state.narrow(3, 8, 1).unwrap());
            }
            let params =
                Vec::from_iter(model.params().into_iter().filter(|param| !param.name().contains("_head.")));
            assert_eq!(
                expected.keys().filter(|name| name.starts_with(&format!("step{step}.grad."))).count(),
                params.len()
            );
            params
                .iter()
                .for_each(|param| check(&format!("grad.{}", param.name()), &param.gradient().unwrap()));
            let gradients = Vec::from_iter(params.iter().map(|param| param.gradient().unwrap()));
            let clipping = Clipping::new(&backend, &gradients, Some(1.0)).unwrap();
            for param in params {
                SgdStep { lr: 0.05, momentum: 0.0 }.apply(&backend, &clipping, &param, None).unwrap();
                param.drop_gradient();
            }
        }
    }
}

#[test]
fn the_causal_dense_form_has_the_gradients_of_finite_differences() {
    let keys =
        "siren_rank = 0\ntop_k = 8\nrouting = 'token'\nrouter_input = 'alternating'\nembedding_std = 0.3";
    let (model, batch) = (build(keys, &Backend::CPU, false), windows(2, 2));
    let carry =
        forward(&*model, &Tape::new(&Backend::CPU, false), &windows(0, 2), &RecurrentState::default()).state;
    let loss = || {
        let tape = Tape::new(&Backend::CPU, true);
        model.params().iter().for_each(Param::drop_gradient);
        let predictions = forward(&*model, &tape, &batch, &carry);
        backward(&*model, tape, &batch, &predictions)
    };
    for param in model.params().iter().filter(|param| param.name().starts_with("blocks.1.")) {
        loss();
        let gradient = param.gradient().unwrap();
        let slope = Clipping::new(&Backend::CPU, std::slice::from_ref(&gradient), None)
            .unwrap()
            .norm(&Backend::CPU)
            .unwrap();
        let [up, down, _] = [1.0, -2.0, 1.0].map(|step| {
            blend(&Backend::CPU, param.master().unwrap(), 1.0, &gradient, 2e-3 * step / slope).unwrap();
            loss()
        });
        assert!(
            ((up - down) / 4e-3 - slope).abs() < 0.02 * slope + 1e-4,
            "{}: {slope}, not {}",
            param.name(),
            (up - down) / 4e-3
        );
    }
}

#[test]
fn only_with_token_routing_does_no_later_token_change_an_earlier_logit() {
    for (routing, causal) in [("token", true), ("last", false)] {
        let model = build(&golden(&format!("routing = '{routing}'")), &Backend::CPU, false);
        let states = |batch: &Batch| {
            values(
                &forward(&*model, &Tape::new(&Backend::CPU, false), batch, &RecurrentState::default())
                    .hidden_states
                    .detach(),
            )
        };
        let before = states(&windows(0, 1));
        for changed in 1..8 {
            let mut batch = windows(0, 1);
            batch.tokens[changed] = (batch.tokens[changed] + 7) % 61;
            let after = states(&batch);
            assert_eq!(after[..16 * changed] == before[..16 * changed], causal, "{routing} {changed}");
            assert_ne!(after, before);
        }
    }
}

#[test]
fn decoding_token_by_token_equals_the_forward_pass_of_each_chunk() {
    let model = build(&golden("routing = 'token'\ncarry_decay = 0.7"), &Backend::CPU, false);
    let (mut carry, mut text, mut whole) = (RecurrentState::default(), Vec::new(), Vec::new());
    for batch in (0..3).map(|chunk| windows(chunk, 1)) {
        let predictions = forward(&*model, &Tape::new(&Backend::CPU, false), &batch, &carry);
        text.extend(&batch.tokens[..8]);
        whole.push(predictions.hidden_states.detach());
        carry = predictions.state;
    }
    let (whole, prompts) = (Tensor::cat(&whole, 0).unwrap(), [Sample::default()]);
    for lengths in [Vec::from_iter(1..=24), vec![11, 12, 24]] {
        let mut drafter = model.drafter(&prompts, &[24]).unwrap();
        for length in lengths {
            let mut first = None;
            // The proposal after the first is forgotten again.
            let wanted = DraftRequest { sequence: 0, tokens: &text[..length], count: 2, min_confidence: 0.0 };
            drafter
                .propose(&[wanted], &|_| unreachable!(), &mut |_, states, _| {
                    Ok(vec![first.get_or_insert(states.clone()).rank() as u32])
                })
                .unwrap();
            assert_close(
                &first.unwrap(),
                &whole.narrow(0, length - 1, 1).unwrap(),
                2e-5,
                &format!("token {length}"),
            );
        }
    }
}
