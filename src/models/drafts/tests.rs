//! The drafts against PyTorch: DFlash against its original code, DSpark against SpecForge, and the EAGLEs against
//! references.

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor};

use crate::data::{Batch, Draws, Rows, Sample};
use crate::generate::{Engine, Generator, argmax_tokens};
use crate::io::Store;
use crate::loss::{LossConfig, Losses, Normalisers, Tally};
use crate::models::{BuildContext, BuildOptions, Model, ModelConfig, Pass};
use crate::monitor::Monitor;
use crate::nn::RecurrentState;
use crate::ops::tests::{REFERENCE, assert_close, values};
use crate::ops::{Backend, Tape};
use crate::random::Key;
use crate::teacher::{LiveTeacher, TeacherOutputs};
use crate::testing::{fixture, open};

const WAYS: [(Backend, bool); 3] = [(Backend::CPU, false), (Backend::CPU, true), (REFERENCE, false)];
const DRAWS: fn() -> Draws = || Draws { key: Key::new(0), first: 0 };

struct Case {
    target: LiveTeacher,
    model: Box<dyn Model>,
    expected: HashMap<String, Tensor>,
    batch: Batch,
    backend: Backend,
}

impl Case {
    /// The fixture of this kind, with these keys of `[model]` besides.
    fn new(name: &str, keys: &str, (backend, recompute): (Backend, bool)) -> Self {
        let (store, folder) = (Store::temporary().0, fixture("drafts").join(name));
        let kind = name.trim_start_matches("exported_").trim_start_matches("windowed_");
        let target = open("drafts/target");
        let config: ModelConfig =
            toml::from_str(&format!("kind = '{kind}'\ninit = {folder:?}\n{keys}")).unwrap();
        let plan = config.plan(&BuildContext::new(&store, Some(&target))).unwrap();
        let vocabulary = plan.inherited_vocabulary().unwrap();
        let model = plan
            .build(BuildOptions {
                recompute,
                vocabulary: vocabulary.as_ref(),
                ..BuildOptions::frozen(&backend, &[])
            })
            .unwrap();
        let expected = candle_core::safetensors::load(folder.join("step.safetensors"), &Device::Cpu).unwrap();
        let rows =
            |name: &str| expected[name].to_dtype(DType::U32).unwrap().to_vec2::<u32>().unwrap().into_iter();
        let sample =
            |(ids, mask): (_, Vec<u32>)| Sample::new(ids, mask.into_iter().map(|on| on == 1).collect());
        let batch = rows("input_ids").zip(rows("loss_mask")).map(sample).collect();
        Self {
            target: LiveTeacher { target: target.load(&backend).unwrap(), rounds: false },
            model,
            expected,
            batch,
            backend,
        }
    }

    /// The fixture's kept anchors, as indices in the batch.
    fn anchors(&self) -> Vec<u32> {
        let (all, kept) = (&self.expected["anchors"], self.expected.get("kept").map(values));
        let each = values(all)
            .into_iter()
            .enumerate()
            .filter(|(index, _)| kept.as_ref().is_none_or(|kept| kept[*index] == 1.0));
        each.map(|(index, anchor)| (index / all.dims()[1] * 24) as u32 + anchor as u32).collect()
    }

    fn read(&self, rows: &Rows) -> TeacherOutputs<'_> {
        TeacherOutputs::of(Some(&self.target), &self.model.drafting().target_layers, true, &self.batch, rows)
            .unwrap()
    }

    fn states(&self, rows: &Rows, features: &Tensor) -> Tensor {
        let pass = Pass {
            draws: None,
            batch: &self.batch,
            rows,
            features: Some(features),
            guesses: &[],
            state: &RecurrentState::default(),
        };
        self.model.forward(&Tape::new(&self.backend, false), &pass).unwrap().hidden_states.detach()
    }

    /// Takes a step, and compares the named losses and every gradient with those under `prefix`.
    fn check(&self, rows: &Rows, guesses: &[(usize, u32)], terms: &[(&str, &str)], prefix: &str) -> Tally {
        let TeacherOutputs { features, predictions: teacher } = self.read(rows);
        let tape = Tape::new(&self.backend, true);
        let pass = Pass {
            draws: None,
            batch: &self.batch,
            rows,
            features: features.as_ref(),
            guesses,
            state: &RecurrentState::default(),
        };
        let predictions = self.model.forward(&tape, &pass).unwrap();
        let tables: String = terms.iter().map(|(_, table)| format!("{table}\n")).collect();
        let parts = toml::from_str::<LossConfig>(&tables).unwrap().parts();
        let step = Normalisers::of(&parts, rows);
        let scored = Losses::new(&parts, Key::new(0)).score(
            self.model.head(),
            &predictions,
            &pass,
            teacher.as_ref(),
            Some(&step),
        );
        let (scores, seeds) = scored.unwrap();
        tape.backward(seeds, &[]).unwrap();
        let tally = scores.read(&self.model.head().backend).unwrap();
        for (term, _) in &parts {
            let (name, _) = terms.iter().find(|(_, table)| table.starts_with(&**term)).unwrap();
            let expected = f64::from(values(&self.expected[&format!("{prefix}{name}")])[0]);
            assert!(
                (tally.loss(term) - expected).abs() < 1e-5,
                "{name} is {}, not {expected}",
                tally.loss(term)
            );
        }
        let (params, prefix) = (self.model.params(), format!("{prefix}grad."));
        assert_eq!(self.expected.keys().filter(|name| name.starts_with(&prefix)).count(), params.len());
        for param in params {
            let expected = &self.expected[&format!("{prefix}{}", param.name())];
            let found = param.gradient().unwrap_or_else(|_| expected.zeros_like().unwrap());
            assert_close(&found, expected, 1e-5, param.name());
        }
        tally
    }
}

fn cross_entropy(target_labels: bool) -> &'static str {
    if target_labels { "cross_entropy.target_label_fraction = 1" } else { "cross_entropy = {}" }
}

#[test]
fn dflash_matches_the_original_in_loss_accuracy_and_every_gradient() {
    for way in WAYS {
        let case = Case::new("dflash", "slot_decay_gamma = 4", way);
        let all = case.model.rows(&case.batch, DRAWS());
        let weights = Vec::from_iter(
            (0..5).map(|slot| all.weights[all.slots.iter().position(|&own| own == slot).unwrap()]),
        );
        let rows = Rows::chains(&case.batch, case.anchors(), &weights);
        let first = |features: &Tensor| features.reshape((72, 64)).unwrap().narrow(0, 0, 23).unwrap();
        assert_close(
            &first(&case.read(&rows).features.unwrap()),
            &first(&case.expected["features"]),
            1e-4,
            "features",
        );
        let tally = case.check(&rows, &[], &[("loss", cross_entropy(false))], "");
        assert_eq!(tally.accuracy() as f32, values(&case.expected["accuracy"])[0]);
    }
}

#[test]
fn dspark_matches_specforge_under_its_own_loss_and_speculators_under_the_lk_losses() {
    let published = [
        ("confidence", "confidence = {}"),
        ("cross_entropy", "cross_entropy.weight = 0.1"),
        ("total_variation", "total_variation.weight = 1.8"),
    ];
    let cases =
        [(&published[..], ""), (&[("lk", "lk = {}")], "hybrid."), (&[("lk", "lk.form = 'log'")], "log.")];
    for (way, (terms, prefix)) in WAYS.into_iter().flat_map(|way| cases.map(|case| (way.clone(), case))) {
        let case = Case::new("dspark", "", way);
        case.check(&case.model.rows(&case.batch, DRAWS()), &[], terms, prefix);
    }
}

#[test]
fn a_windowed_dflash_under_dpace_matches_specforge() {
    for way in WAYS {
        let case = Case::new("windowed_dflash", "slot_weighting = 'dpace'", way);
        case.check(
            &case.model.rows(&case.batch, DRAWS()),
            &[],
            &[("cross_entropy", cross_entropy(false))],
            "",
        );
    }
}

#[test]
fn eagle3_matches_pytorch() {
    for way in WAYS {
        let case = Case::new("eagle3", "depth = 4", way);
        let kl = "kl = {}";
        let tally = case.check(&case.model.rows(&case.batch, DRAWS()), &[], &[("kl", kl)], "");
        let by_depth = Vec::from_iter(tally.accuracy_by_slot().map(|(_, share)| share as f32));
        assert_eq!(by_depth, values(&case.expected["accuracy_by_depth"]));
    }
}

#[test]
fn eagle_lite_matches_pytorch_with_and_without_scheduled_sampling() {
    for (way, mixed) in WAYS.into_iter().flat_map(|way| [(way.clone(), false), (way, true)]) {
        let case = Case::new("eagle_lite", "", way);
        let rows = Rows::chains(&case.batch, case.anchors().into_iter().map(|t| t + 1), &[1.0; 5]);
        let guesses =
            argmax_tokens(case.model.head(), &case.states(&rows, &case.read(&rows).features.unwrap()))
                .unwrap();
        let guesses = Vec::from_iter(guesses.into_iter().enumerate().filter(|_| mixed));
        let terms = [("cross_entropy", cross_entropy(!mixed)), ("feature", "feature.weight = 0.5")];
        case.check(&rows, &guesses, &terms, if mixed { "mixed." } else { "plain." });
    }
}

#[test]
fn specforge_gets_the_same_logits_from_the_exports() {
    for (name, keys) in [("exported_dflash", ""), ("exported_eagle3", "depth = 3")] {
        let case = Case::new(name, keys, (Backend::CPU, false));
        let rows = case.model.rows(&case.batch, DRAWS());
        let states = case.states(&rows, &case.read(&rows).features.unwrap());
        let places = Tensor::from_iter(
            rows.chains_and_slots().map(|(chain, slot)| (3 * chain + slot) as u32),
            &Device::Cpu,
        )
        .unwrap();
        let expected = case.expected["logits"].flatten_to(1).unwrap().index_select(&places, 0).unwrap();
        assert_close(&case.model.head().logits(&states, 0..27).unwrap(), &expected, 1e-4, name);

        let (again, folder) = (tempfile::tempdir().unwrap(), fixture("drafts").join(name));
        crate::export::huggingface::write(&*case.model, again.path(), None).unwrap();
        let [now, then] = [again.path(), &folder].map(|folder| {
            let mut config: serde_json::Value =
                crate::io::text::read_json(&folder.join("config.json")).unwrap();
            // Only a later run reads the depth.
            config.as_object_mut().unwrap().shift_remove("ttt_length");
            (config, std::fs::read(folder.join("model.safetensors")).unwrap())
        });
        assert!(now == then, "{name} is no longer exported as SpecForge read it");
    }
}

#[test]
fn every_draft_decodes_round_for_round_alone_and_in_a_batch() {
    #[derive(serde::Deserialize)]
    struct Decoded {
        prompt: Vec<u32>,
        ids: Vec<u32>,
        rounds: Vec<usize>,
        #[serde(default)]
        min_confidence: f32,
    }
    for kind in ["dflash", "windowed_dflash", "dspark", "eagle3", "eagle_lite"] {
        let Case { target, model, .. } = Case::new(kind, "", (Backend::CPU, false));
        let all: Vec<Decoded> =
            crate::io::text::read_json(&fixture("drafts").join(kind).join("decode.json")).unwrap();
        let engine = Engine::new(std::rc::Rc::new(target.target), &[], Default::default());
        let monitor = Monitor::silent();
        for all in all.chunk_by(|one, next| one.min_confidence == next.min_confidence) {
            let prompts =
                Vec::from_iter(all.iter().map(|decoded| Sample::unlabelled(decoded.prompt.clone())));
            let generator = Generator {
                draft: Some((&*model, model.drafting().usual)),
                min_confidence: all[0].min_confidence,
                ..engine.generator(40, Key::new(0), &monitor)
            };
            let generate = |prompts: &[Sample]| generator.generate(prompts, 0).unwrap();
            let alone = prompts.chunks(1).flat_map(generate);
            for (found, expected) in alone.chain(generate(&prompts)).zip(all.iter().cycle()) {
                assert_eq!(found.ids[..30], expected.ids, "{kind}");
                assert_eq!(found.rounds[..expected.rounds.len()], expected.rounds, "{kind}");
            }
        }
    }
}

#[test]
fn a_block_does_not_see_the_future() {
    let case = Case::new("dflash", "block_size = 4", (Backend::CPU, false));
    let rows = Rows::chains(&case.batch, [2, 3], &[1.0; 3]);
    let features = case.read(&rows).features.unwrap();
    let changed_from = |start: usize| {
        let noise = crate::ops::tests::random(1, &[72 - start, 64]);
        values(&case.states(&rows, &Tensor::cat(&[features.narrow(0, 0, start).unwrap(), noise], 0).unwrap()))
    };
    assert_eq!(changed_from(3), values(&case.states(&rows, &features)));
    assert_ne!(changed_from(2), changed_from(3));
}

#[test]
fn a_block_predicts_the_tokens_after_its_anchor() {
    let Case { model, .. } = Case::new("dflash", "block_size = 4", (Backend::CPU, false));
    let batch: Batch = [Sample::new((10..18).collect(), vec![true; 8])].into_iter().collect();
    let rows = model.rows(&batch, DRAWS());
    assert_eq!(rows.anchors, [1, 2, 3, 4, 5, 6]);
    let own = rows
        .chains
        .iter()
        .zip(&rows.predicted)
        .filter(|(chain, _)| batch.tokens[rows.anchors[**chain as usize] as usize] == 12);
    assert!(own.map(|(_, &at)| batch.tokens[at as usize]).eq([13, 14, 15]));
}

#[test]
fn chains_in_plain_text_are_whole() {
    let Case { model, .. } = Case::new("eagle_lite", "anchors = 500", (Backend::CPU, false));
    let batch: Batch = [Sample::new(vec![4; 14], vec![true; 14])].into_iter().collect();
    let mut rows = model.rows(&batch, DRAWS());
    assert_eq!(rows.predicted.len(), 500 * 5);
    // With a window of 3 and chains of 5, the token before an anchor lies in 2..7.
    rows.anchors.dedup();
    assert_eq!(rows.anchors, [3, 4, 5, 6, 7]);
}
