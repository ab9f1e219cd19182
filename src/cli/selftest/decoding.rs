//! Timing labelling and decoding, on random weights of a real model's shape.

use std::cell::OnceCell;
use std::rc::Rc;
use std::time::Instant;

use serde_json::{Value, json};

use super::runs::Outcome;
use crate::data::{Dataset, Sample};
use crate::distributed::Ranks;
use crate::error::Result;
use crate::generate::{Engine, Generator};
use crate::io::Store;
use crate::models::{LogitsSettings, random_decoder};
use crate::ops::{Backend, DeviceInfo};
use crate::random::Key;

/// A GPU with less memory than this gets the smaller model.
const LARGE_GPU_BYTES: u64 = 23_000_000_000;

/// How much is timed.
struct Work {
    prompts: usize,
    /// The lengths of those prompts, and of a long one.
    contexts: [usize; 2],
    new_tokens: usize,
}

pub struct Timing<'a> {
    backend: &'a Backend,
    store: &'a Store,
    name: &'static str,
    config: Value,
    work: Work,
    engine: OnceCell<Result<Engine>>,
}

impl<'a> Timing<'a> {
    pub fn new(backend: &'a Backend, gpu: Option<&DeviceInfo>, tiny: bool, store: &'a Store) -> Self {
        let (name, [width, inner, layers, heads]) = match gpu {
            _ if tiny => ("a tiny Qwen3", [16, 32, 1, 8]),
            Some(gpu) if gpu.memory_bytes >= LARGE_GPU_BYTES => ("Qwen3-8B", [4096, 12_288, 36, 32]),
            _ => ("Qwen3-0.6B", [1024, 3072, 28, 16]),
        };
        let config = json!({
            "model_type": "qwen3", "vocab_size": 151_936, "hidden_size": width, "intermediate_size": inner,
            "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128,
            "max_position_embeddings": 40_960, "rope_theta": 1e6, "rms_norm_eps": 1e-6,
        });
        let work = match gpu {
            Some(_) if !tiny => Work { prompts: 256, contexts: [128, 8192], new_tokens: 64 },
            _ => Work { prompts: 8, contexts: [16, 256], new_tokens: 16 },
        };
        Self { backend, store, name, config, work, engine: OnceCell::new() }
    }

    pub fn contexts(&self) -> [usize; 2] {
        self.work.contexts
    }

    /// It samples with Qwen3's own settings.
    fn generator(&self, new_tokens: usize) -> Result<Generator<'_>> {
        let build = || {
            self.backend.open(self.store)?;
            let logits = LogitsSettings { top_k: 20, top_p: 0.95, ..LogitsSettings::default() };
            Ok(Engine::new(Rc::new(random_decoder(&self.config, self.backend)?), &[], logits))
        };
        let engine = self.engine.get_or_init(build).as_ref().map_err(Clone::clone)?;
        Ok(Generator { temperature: 0.6, ..engine.generator(new_tokens, Key::new(0), &self.store.monitor) })
    }

    fn prompt(number: usize, length: usize) -> Sample {
        let key = Key::new(1).with(number);
        Sample::unlabelled((0..length).map(|position| key.with(position).below(100_000) as u32).collect())
    }

    pub fn labelling(&self) -> Result<Outcome> {
        let Work { prompts, contexts: [length, _], new_tokens } = self.work;
        // This compiles and checks the kernels.
        self.generator(2)?.generate(&[Self::prompt(0, length)], 0)?;
        let samples = Dataset::new(Vec::from_iter((0..prompts).map(|number| Self::prompt(number, length))));
        let mut tokens = 0;
        let start = Instant::now();
        self.generator(new_tokens)?.answer_all(
            &Ranks::single(),
            &samples,
            0,
            &|_| {},
            |_, completions| {
                tokens += completions.iter().map(|completion| completion.ids.len()).sum::<usize>();
                Ok(())
            },
        )?;
        let rate = tokens as f64 / start.elapsed().as_secs_f64();
        Ok(Outcome {
            passed: tokens == prompts * new_tokens,
            summary: format!("{}: {rate:.0} tokens/s, for {prompts} prompts of {length} tokens", self.name),
            details: json!({
                "model": self.name, "arithmetic": self.backend.arithmetic(), "prompts": prompts, "prompt_tokens": length,
                "new_tokens": tokens, "tokens_per_second": rate,
            }),
        })
    }

    pub fn decoding(&self, context: usize) -> Result<Outcome> {
        let count = self.work.new_tokens;
        let decode = |new_tokens: usize| {
            let generator = self.generator(new_tokens)?;
            self.backend.take_traffic();
            let times = generator.generate(&[Self::prompt(0, context)], 0)?.remove(0).times;
            Result::<_>::Ok((times, self.backend.take_traffic()))
        };
        let (_, prefill_traffic) = decode(1)?;
        let (times, total_traffic) = decode(1 + count)?;
        let rate = count as f64 / (times[count] - times[0]);
        let traffic =
            total_traffic.zip(prefill_traffic).map(|(all, prefill)| all.beyond(prefill, count as u64));
        Ok(Outcome {
            passed: true,
            summary: format!("{}: {rate:.1} tokens/s, after a prefill of {:.2} s", self.name, times[0]),
            details: json!({
                "model": self.name, "arithmetic": self.backend.arithmetic(), "prefill_seconds": times[0],
                "tokens_per_second": rate, "for_each_token": traffic,
            }),
        })
    }
}
