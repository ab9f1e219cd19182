//! Speculative decoding is lossless, and counts its rounds correctly.

use std::collections::HashMap;
use std::sync::LazyLock;

use candle_core::{DType, Device, Tensor};

use super::*;
use crate::data::{Batch, Dataset, Sample};
use crate::distributed::Ranks;
use crate::error::Result;
use crate::io::Store;
use crate::models::{
    BuildContext, BuildOptions, Choose, Decoder, DraftRequest, Drafter, Features, Head, HiddenLayer,
    LogitsSettings, Model, ModelConfig, Pass, Predictions, StateDict, StatesRequest, Vocabulary,
};
use crate::monitor::Monitor;
use crate::ops::tests::{assert_close, values};
use crate::ops::{self, Backend, Param, Sampling, Tape};
use crate::random::Key;
use crate::testing::{base_model, fixture, open, pruned};

static PLAIN: LazyLock<LogitsSettings> = LazyLock::new(LogitsSettings::default);

fn generator<'a>(target: &'a Decoder, monitor: &'a Monitor, max_new_tokens: usize) -> Generator<'a> {
    Generator::new(target, &[], &PLAIN, max_new_tokens, Key::new(1), monitor)
}

fn run(generator: Generator, prompts: &[Sample]) -> Vec<Completion> {
    generator.generate(prompts, 0).unwrap()
}

#[test]
fn greedy_output_matches_transformers_with_and_without_a_draft() {
    for family in ["gpt2", "llama", "llama3", "mistral", "qwen2", "qwen3"] {
        let path = fixture(&format!("models/{family}/expected.safetensors"));
        let expected = candle_core::safetensors::load(path, &Device::Cpu).unwrap();
        let ids = |name: &str| expected[name].to_dtype(DType::U32).unwrap().to_vec1::<u32>().unwrap();
        let prompts = [10, 3, 31].map(|length| Sample::unlabelled(ids("input_ids")[..length].to_vec()));
        let (target, monitor) = (base_model(family).load(&Backend::CPU).unwrap(), Monitor::silent());
        let plain = run(generator(&target, &monitor, 24), &prompts);
        assert_eq!(plain[0].ids, ids("greedy"), "{family}");
        let draft = pruned(family, &Vec::from_iter(0..target.spec.layers.len() - 1));
        for count in [1, 4, 30] {
            let drafted = run(
                Generator { draft: Some((&*draft, count)), ..generator(&target, &monitor, 24) },
                &prompts,
            );
            for (drafted, plain) in drafted.iter().zip(&plain) {
                assert_eq!((&drafted.ids, drafted.rounds.iter().sum()), (&plain.ids, 23), "{family}");
            }
        }
    }
}

/// Proposes what the model inside finds least likely.
struct Contrary(Box<dyn Model>);

struct ContraryDrafter<'a>(Box<dyn Drafter + 'a>);

impl Drafter for ContraryDrafter<'_> {
    fn restart(&mut self, prompts: &[(usize, &Sample)]) -> Result<()> {
        self.0.restart(prompts)
    }
    fn propose(&mut self, wanted: &[DraftRequest], target: &Features, choose: &mut Choose) -> Result<()> {
        self.0.propose(wanted, target, &mut |head, states, owners| choose(head, &states.neg()?, owners))
    }
}

impl Model for Contrary {
    fn params(&self) -> Vec<Param> {
        self.0.params()
    }
    fn forward(&self, tape: &Tape, pass: &Pass) -> Result<Predictions> {
        self.0.forward(tape, pass)
    }
    fn head(&self) -> &Head {
        self.0.head()
    }
    fn drafter<'a>(&'a self, prompts: &[Sample], capacities: &[usize]) -> Result<Box<dyn Drafter + 'a>> {
        Ok(Box::new(ContraryDrafter(self.0.drafter(prompts, capacities)?)))
    }
    fn state_dict(&self, dtype: Option<DType>) -> Result<StateDict<'_>> {
        self.0.state_dict(dtype)
    }
}

#[test]
fn a_perfect_draft_commits_five_a_round_and_a_wrong_one_commits_one() {
    let (source, monitor) = (base_model("llama"), Monitor::silent());
    let (target, prompts) = (source.load(&Backend::CPU).unwrap(), [Sample::unlabelled(vec![5, 6, 7])]);
    let plain = run(generator(&target, &monitor, 21), &prompts).remove(0);
    let twin = || pruned("llama", &[0, 1, 2, 3]);
    for (draft, rounds) in [(&*twin(), vec![5; 4]), (&Contrary(twin()), vec![1; 20])] {
        let drafted = Generator { draft: Some((draft, 4)), ..generator(&target, &monitor, 21) };
        let whole = run(drafted, &prompts).remove(0);
        assert_eq!((&whole.ids, whole.rounds), (&plain.ids, rounds));
        let stop = plain.ids.iter().position(|token| *token == plain.ids[7]).unwrap();
        assert_eq!(
            run(Generator { stop_tokens: &plain.ids[7..8], ..drafted }, &prompts)[0].ids,
            plain.ids[..=stop]
        );
    }
}

/// The target writes answers of four tokens, with a draft that proposes two at a time.
fn assert_distribution_is_kept(target: &Decoder, sampled: Generator, prompt: Vec<u32>) {
    const DRAWS: usize = 20_000;
    let temperature = sampled.temperature;

    // The exact probability of every likely answer of four tokens, from whole forward passes.
    let mut exact = vec![(Vec::new(), 1.0)];
    for _ in 0..4 {
        let longer = exact.iter().flat_map(|(answer, probability): &(Vec<u32>, f64)| {
            let batch: Batch = [Sample::unlabelled([&prompt[..], answer].concat())].into_iter().collect();
            let request = StatesRequest { tokens: &[batch.tokens.len() as u32 - 1], last: true, layers: &[] };
            let states = target.hidden_states(&batch, request).unwrap().last.unwrap();
            let next = (target.head.logits(&states, 0..1).unwrap() / f64::from(temperature)).unwrap();
            let next = candle_nn::ops::softmax(&next, 1).unwrap().to_vec2::<f32>().unwrap().remove(0);
            (0..)
                .zip(next)
                .map(move |(token, next)| ([&answer[..], &[token]].concat(), probability * f64::from(next)))
        });
        exact = longer.filter(|(_, probability)| *probability > 0.002).collect();
    }
    assert!(exact.len() > 10 && exact.iter().map(|(_, probability)| probability).sum::<f64>() > 0.5);

    let completions = run(sampled, &vec![Sample::unlabelled(prompt); DRAWS]);
    assert!(
        (1..=3).all(|committed| completions.iter().filter(|done| done.rounds[0] == committed).count() > 500)
    );
    let mut counts: HashMap<&[u32], f64> = HashMap::new();
    completions.iter().for_each(|completion| *counts.entry(&completion.ids).or_default() += 1.0);
    for (answer, probability) in &exact {
        let (seen, expected) =
            (counts.get(answer.as_slice()).copied().unwrap_or(0.0), probability * DRAWS as f64);
        assert!((seen - expected).abs() < 4.0 * expected.sqrt(), "{answer:?}: {seen} times, not {expected}");
    }
}

#[test]
fn sampling_with_a_draft_keeps_the_targets_distribution() {
    let (target, monitor) = (base_model("qwen3").load(&Backend::CPU).unwrap(), Monitor::silent());
    let draft = pruned("qwen3", &[0, 1, 2]);
    let sampled =
        Generator { draft: Some((&*draft, 2)), temperature: 0.2, ..generator(&target, &monitor, 4) };
    assert_distribution_is_kept(&target, sampled, vec![5, 6, 7]);
}

#[test]
fn sampling_with_dspark_keeps_the_targets_distribution_where_it_stops_early_too() {
    let (base, monitor, store) = (open("drafts/target"), Monitor::silent(), Store::temporary().0);
    let config: ModelConfig =
        toml::from_str(&format!("kind = 'dspark'\ninit = {:?}", fixture("drafts/dspark"))).unwrap();
    let plan = config.plan(&BuildContext::new(&store, Some(&base))).unwrap();
    let draft = plan.build(BuildOptions::frozen(&Backend::CPU, &[])).unwrap();
    let target = base.load(&Backend::CPU).unwrap();
    let sampled = Generator {
        draft: Some((&*draft, 2)),
        temperature: 1.0,
        min_confidence: 0.3,
        ..generator(&target, &monitor, 4)
    };
    assert_distribution_is_kept(&target, sampled, vec![12, 20]);
}

#[test]
fn truncation_matches_transformers() {
    let expected: serde_json::Value = crate::io::text::read_json(&fixture("generation.json")).unwrap();
    let numbers = |list: &serde_json::Value| serde_json::from_value::<Vec<f32>>(list.clone()).unwrap();
    let backends = [Backend::CPU, Backend::on_host(usize::MAX)];
    for (backend, case) in itertools::iproduct!(&backends, expected["sampled"].as_array().unwrap()) {
        let LogitsSettings { top_k, top_p, min_p, .. } =
            serde_json::from_value(case["config"].clone()).unwrap();
        let logits =
            Tensor::new(vec![numbers(&expected["probabilities"])], &Device::Cpu).unwrap().log().unwrap();
        let sampling = Sampling { temperature: 1.0, top_k, top_p, min_p };
        let probabilities =
            values(&ops::probabilities(backend, &logits, logits.elem_count(), None, sampling).unwrap());
        let near =
            probabilities.iter().zip(numbers(&case["probabilities"])).all(|(a, b)| (a - b).abs() < 1e-6);
        assert!(near, "{}: {probabilities:?}", case["config"]);
    }
}

/// Prompts of many lengths. Some begin alike, in groups, and two are equal.
fn varied_prompts() -> Vec<Sample> {
    let prompt = |number: u32| {
        let shared = (0..12 * (number % 3)).map(|place| 7 + place * (number % 3));
        let own = (0..1 + number * 5 % 7).map(|place| 20 + (number % 13 * 31 + place * 17) % 200);
        Sample::unlabelled([5, 6].into_iter().chain(shared).chain(own).collect())
    };
    (0..20).chain([4]).map(prompt).collect()
}

fn answer_all(generator: Generator, samples: &[Sample]) -> Vec<Completion> {
    let mut all = Vec::new();
    let take = |_, completions| {
        all.extend(completions);
        Ok(())
    };
    generator.answer_all(&Ranks::single(), &Dataset::new(samples.to_vec()), 0, &|_| {}, take).unwrap();
    all
}

#[test]
fn prompts_that_join_a_running_batch_get_the_answers_and_states_that_they_get_alone() {
    let (target, monitor) = (base_model("llama").load(&Backend::CPU).unwrap(), Monitor::silent());
    let (prompts, draft) = (varied_prompts(), pruned("llama", &[0, 1, 2]));
    let stop_tokens = Vec::from_iter((0..320).step_by(6));
    let layers = &[HiddenLayer::After(1), HiddenLayer::Final];
    let plain =
        Generator { stop_tokens: &stop_tokens, kept_layers: layers, ..generator(&target, &monitor, 12) };
    for own in
        [plain, Generator { temperature: 1.0, ..plain }, Generator { draft: Some((&*draft, 3)), ..plain }]
    {
        let together = answer_all(Generator { max_batch_size: 3, ..own }, &prompts);
        assert!(together.iter().any(|one| one.ids.len() != together[0].ids.len()));
        for (number, (prompt, found)) in prompts.iter().zip(together).enumerate() {
            let alone = own.generate(std::slice::from_ref(prompt), number).unwrap().remove(0);
            assert_eq!((&found.ids, found.rounds), (&alone.ids, alone.rounds));
            if own.draft.is_none() {
                let read = [&prompt.tokens[..], &found.ids[..found.ids.len() - 1]].concat();
                let request = StatesRequest { tokens: &[read.len() as u32 - 1], last: false, layers };
                let whole =
                    target.hidden_states(&Batch::from_iter([Sample::unlabelled(read)]), request).unwrap();
                assert_close(&found.hidden_states.unwrap(), &whole.features.unwrap(), 0.0, "kept states");
            }
        }
    }
}

#[test]
fn known_answers_give_the_rounds_of_real_decoding_whether_they_are_too_short_or_too_long() {
    let (target, monitor) = (base_model("llama").load(&Backend::CPU).unwrap(), Monitor::silent());
    let prompts = varied_prompts();
    let stop_tokens = Vec::from_iter((0..320).step_by(9));
    let plain = |length| Generator { stop_tokens: &stop_tokens, ..generator(&target, &monitor, length) };
    for layers in [&[0, 1, 2, 3][..], &[0, 1, 2]] {
        let draft = pruned("llama", layers);
        let real =
            Generator { draft: Some((&*draft, 3)), whole_rounds: true, max_batch_size: 4, ..plain(12) };
        let outcome =
            |all: Vec<Completion>| Vec::from_iter(all.into_iter().map(|one| (one.ids, one.accepted)));
        for length in [5, 12, 20] {
            let mut answered = prompts.clone();
            for (sample, known) in answered.iter_mut().zip(run(plain(length), &prompts)) {
                sample.push_answer(&known.ids);
            }
            let replayed = answer_all(Generator { known_answers: Some(&|_| Ok(None)), ..real }, &answered);
            assert_eq!(outcome(replayed), outcome(answer_all(real, &prompts)));
        }
    }
}

fn on_device(backend: &Backend, layers: &[usize], vocabulary: Option<&Vocabulary>) -> Box<dyn Model> {
    let base = base_model("llama");
    let plan =
        ModelConfig::default().plan(&BuildContext::new(&base.files.source.store, Some(&base))).unwrap();
    plan.spec.build(&BuildOptions { vocabulary, ..BuildOptions::frozen(backend, layers) }).unwrap()
}

#[test]
fn the_kernels_sample_the_cpus_tokens_after_long_and_short_prompts() {
    let monitor = Monitor::silent();
    let logits = &LogitsSettings {
        repetition_penalty: 1.3,
        no_repeat_ngram_size: 2,
        top_k: 50,
        top_p: 0.9,
        ..PLAIN.clone()
    };
    let prompts = [3, 530].map(|length| Sample::unlabelled((0..length).map(|at| at * at % 311).collect()));
    let vocabulary = Vocabulary::from(Vec::from_iter((0..300).filter(|token| token % 7 != 0)));
    let [cpu, kernels] = [Backend::CPU, Backend::on_host(usize::MAX)].map(|backend| {
        let target = base_model("llama").load_first(2, &backend).unwrap();
        let draft = on_device(&backend, &[0], Some(&vocabulary));
        let sampled =
            Generator { temperature: 0.9, logits, max_length: 600, ..generator(&target, &monitor, 10) };
        let each = [
            (sampled, &prompts[..]),
            (Generator { draft: Some((&*draft, 3)), ..sampled }, &prompts[..1]),
            (Generator { lookup_tokens: 3, logits: &PLAIN, temperature: 0.1, ..sampled }, &prompts[..1]),
        ];
        let answers = each.into_iter().flat_map(|(own, prompts)| run(own, prompts));
        let answers = Vec::from_iter(answers.map(|done| (done.ids, done.rounds)));
        // As a server's answers are checked.
        (sampled.disagreements(&prompts[0], &answers[0].0).unwrap(), answers)
    });
    assert_eq!(kernels, cpu);
}

#[test]
fn a_decoded_token_waits_once_and_reads_a_few_bytes() {
    let backend = Backend::choose("host", Some(true)).unwrap();
    let (target, monitor) = (base_model("llama").load(&backend).unwrap(), Monitor::silent());
    let draft = Contrary(on_device(&backend, &[0], None));
    let logits = &LogitsSettings { repetition_penalty: 1.2, top_k: 20, top_p: 0.8, ..PLAIN.clone() };
    let greedy = generator(&target, &monitor, 0);
    let sampled = Generator { temperature: 0.7, logits, ..greedy };
    let drafted = Generator { draft: Some((&draft, 2)), whole_rounds: true, ..greedy };
    let each =
        [("greedy", greedy), ("sampled", sampled), ("a round of 2 proposals", drafted)].map(|(name, own)| {
            let [short, long] = [2, 4].map(|max_new_tokens| {
                run(Generator { max_new_tokens, ..own }, &[Sample::unlabelled(vec![5, 6, 7])]);
                backend.take_traffic().unwrap()
            });
            let traffic = long.beyond(short, 2);
            assert_eq!(traffic.waits, if own.draft.is_some() { 3 } else { 1 }, "{name}");
            format!("{name}: {traffic:?}\n")
        });
    insta::assert_snapshot!(each.concat());
}

#[test]
fn a_gpus_batch_follows_its_free_memory_and_its_precision() {
    let monitor = Monitor::silent();
    let prompts = vec![Sample::unlabelled(vec![5]); 256];
    let batch_size = |bf16: bool, taken_bytes: usize| {
        let backend = Backend::choose("host", Some(bf16)).unwrap();
        let target = base_model("llama").load(&backend).unwrap();
        let taken = Tensor::zeros((1, taken_bytes / 4), DType::F32, &Device::Cpu).unwrap();
        ops::argmax(&backend, &taken, 1).unwrap();
        let long = Generator { max_length: 2048, ..generator(&target, &monitor, 2048) };
        long.batch_size(&prompts, batching::state_budget(&backend, 1))
    };
    // A sequence takes 1 MiB in f32, and the shim's GPU has 64.
    assert_eq!([batch_size(false, 4), batch_size(true, 4), batch_size(false, 40 << 20)], [44, 88, 16]);
}
