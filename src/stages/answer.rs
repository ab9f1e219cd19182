//! The stage in which the target answers prompts.

use std::rc::Rc;
use std::time::{Duration, Instant};

use serde_json::json;

use super::counts::SampleCounts;
use super::entry::Entry;
use super::request::Request;
use super::samples::Writer;
use super::served::Served;
use super::stage::Stage;
use super::states::States;
use crate::cost::{Cost, SampleShape};
use crate::data::{Dataset, Prompts, Sample};
use crate::error::{Error, Result};
use crate::generate::{Engine, Generator, batch_state_bytes, state_budget};
use crate::io::server::ServerConfig;
use crate::monitor::{Task, Unit};
use crate::random::Key;

const REVISION: u32 = 1;
/// How often a server's answers are committed to disk.
const COMMIT_EVERY: Duration = Duration::from_millis(250);

pub struct Answer {
    pub request: Request,
    pub config: Prompts,
    /// The key of the stage that tokenizes the prompts.
    pub prompts: String,
    /// If set, this server generates the answers instead of the local target.
    pub server: Option<ServerConfig>,
}

impl Answer {
    pub const NAME: &str = "answer";

    fn entry(&self) -> Entry {
        let request = &self.request;
        let Prompts { prompt_column, max_new_tokens, temperature, .. } = &self.config;
        let mut identity = json!({
            "prompts": self.prompts,
            "target": request.target_identity(*temperature),
            "settings": { "prompt_column": prompt_column, "max_new_tokens": max_new_tokens, "temperature": temperature },
            "seed": (*temperature > 0.0).then_some(request.seed),
            "arithmetic": request.backend.arithmetic(),
        });
        if let Some(server) = &self.server {
            identity["arithmetic"] = json!({ "server": server.model });
        }
        Entry::new(&request.store, Self::NAME, REVISION, identity)
    }

    /// Loads the target only if some prompt is still unanswered. If `states` are enabled, its hidden states are stored
    /// during generation.
    pub fn run(
        &self,
        prompts: &Dataset,
        load: &dyn Fn() -> Result<Rc<Engine>>,
        states: Option<&States>,
    ) -> Result<Dataset> {
        let recorded = states.filter(|states| states.spec.records_answers());
        let fill = |done, writer: Option<&mut Writer>| {
            let starts_over = done == 0 && writer.is_some();
            if starts_over && let Some(states) = states {
                states.invalidate();
            }
            match &self.server {
                Some(server) => self.fill_from_server(server, load, prompts, done, writer),
                None => self.fill(&*load()?, prompts, done, writer, recorded),
            }
        };
        let answers = self.entry().samples_on_all_ranks(&self.request.ranks, fill)?;
        if answers.counts.samples == 0 {
            return Err(Error::input("the target's answers have no token in the model's vocabulary"));
        }
        Ok(Dataset::new(answers))
    }

    fn random_key(&self) -> Key {
        Key::new(self.request.seed).purpose("answer")
    }

    fn task(&self, done: usize, prompts: &Dataset) -> Task {
        let name = format!("generating answers for {}", self.request.input());
        self.request.store.monitor.task(name, Unit::Items, done as u64, prompts.len() as u64)
    }

    /// The prompt with its answer, or `None` if the answer is empty. The answer is cut at the first id outside the
    /// model's vocabulary, such as a padding id that only the target has.
    fn answered(&self, mut prompt: Sample, answer: &[u32]) -> Option<Sample> {
        let known = answer.iter().take_while(|&&token| (token as usize) < self.request.vocab).count();
        prompt.push_answer(&answer[..known]);
        (known > 0).then_some(prompt)
    }

    fn fill_from_server(
        &self,
        server: &ServerConfig,
        load: &dyn Fn() -> Result<Rc<Engine>>,
        prompts: &Dataset,
        done: usize,
        mut writer: Option<&mut Writer>,
    ) -> Result<()> {
        let task = self.task(done, prompts);
        let served =
            Served { request: &self.request, config: &self.config, server, prompts, key: self.random_key() };
        let mut committed = None;
        let outcome = served.answer_all(done, load, &mut |answers| {
            let Some(writer) = &mut writer else { return Ok(()) };
            for (prompt, answer) in answers {
                writer.push(&self.answered(prompt, &answer));
            }
            task.advance(writer.counts.rows as u64);
            if committed.is_none_or(|last: Instant| last.elapsed() > COMMIT_EVERY) {
                committed = Some(Instant::now());
                writer.commit()?;
            }
            Ok(())
        });
        // Answers that arrived before a failure are committed too.
        outcome.and(writer.map_or(Ok(()), Writer::commit))
    }

    /// On a GPU, the budget for decoding state. All ranks use the same one, since a resume may give a prompt to
    /// another rank. Every rank must call it, with the target loaded.
    fn gpu_budget(&self, is_resumed: bool) -> Result<Option<usize>> {
        let Request { backend, ranks, .. } = &self.request;
        if !backend.is_gpu() {
            return Ok(None);
        }
        let budgets = ranks.all_gather(state_budget(backend, ranks.local_world_size))?;
        let smallest = budgets.into_iter().min().expect("there is at least one rank");
        let chosen = if ranks.is_main() { self.entry().fixed_budget(0, smallest, is_resumed) } else { Ok(0) };
        Ok(Some(ranks.all_gather_results(chosen)?[0]))
    }

    fn fill(
        &self,
        engine: &Engine,
        prompts: &Dataset,
        done: usize,
        mut writer: Option<&mut Writer>,
        states: Option<&States>,
    ) -> Result<()> {
        let Request { store, seq_len, ranks, .. } = &self.request;
        let mut recorder = states.map_or(Ok(None), States::recorder)?;
        let kept_layers = states.filter(|_| recorder.is_some()).map(|states| states.spec.hidden_layers());
        let generator = Generator {
            kept_layers: kept_layers.as_deref().unwrap_or_default(),
            max_length: *seq_len,
            state_budget: self.gpu_budget(done > 0)?,
            temperature: self.config.temperature as f32,
            ..engine.generator(self.config.max_new_tokens, self.random_key(), &store.monitor)
        };
        let task = self.task(done, prompts);
        generator.answer_all(ranks, prompts, done, &|done| task.advance(done), |batch, completions| {
            let Some(writer) = &mut writer else { return Ok(()) };
            for (prompt, completion) in batch.into_iter().zip(completions) {
                let sample = self.answered(prompt, &completion.ids);
                if let (Some(recorder), Some(sample), Some(states)) =
                    (&mut recorder, &sample, &completion.hidden_states)
                {
                    recorder.push(writer.counts.samples, sample, states)?;
                }
                writer.push(&sample);
            }
            // Commit the hidden states first, so that a crash leaves no answer without them.
            if let Some(recorder) = &mut recorder {
                recorder.commit(false)?;
            }
            writer.commit()
        })
    }
}

impl Stage for Answer {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn detail(&self) -> String {
        let writer = if self.server.is_some() { ", from the server" } else { "" };
        format!("up to {} new tokens{writer}", self.config.max_new_tokens)
    }

    fn key(&self) -> String {
        self.entry().key
    }

    fn folder(&self) -> Option<std::path::PathBuf> {
        Some(self.entry().folder)
    }

    fn revision(&self) -> u32 {
        REVISION
    }

    fn is_cached(&self) -> Option<bool> {
        Some(self.entry().counts().is_some())
    }

    /// Until the answers are cached, each is assumed to have the maximum length.
    fn forecast(&self, prompts: Option<SampleCounts>) -> Option<SampleCounts> {
        let prompts = prompts?;
        let answer_length = self
            .request
            .seq_len
            .saturating_sub(prompts.tokens / prompts.samples)
            .min(self.config.max_new_tokens);
        let labels = prompts.samples * answer_length;
        let longest = prompts.longest + answer_length;
        let guess = SampleCounts { tokens: prompts.tokens + labels, labels, longest, ..prompts };
        let SampleCounts { samples, tokens, labels, longest, .. } = self.entry().counts().unwrap_or(guess);
        Some(SampleCounts {
            samples,
            tokens,
            labels,
            longest,
            unlabelled: prompts.unlabelled + prompts.samples - samples,
            ..prompts
        })
    }

    fn cost(&self, prompts: Option<SampleCounts>, shape: SampleShape) -> Result<Cost> {
        let prompts = prompts.map(|counts| counts.samples).or(self.request.selection.count());
        let Some(prompts) = prompts.filter(|_| self.entry().counts().is_none()) else {
            return Ok(Cost::default());
        };
        let backend = &self.request.backend;
        let target = self.request.target().cost(shape, backend)?;
        let disk = prompts as f64 * shape.tokens * 4.0;
        if self.server.is_some() {
            return Ok(Cost { flops: 0.0, memory: target.weight_bytes, disk });
        }
        Ok(Cost {
            flops: prompts as f64 * 1.2 * target.flops,
            memory: target.weight_bytes
                + batch_state_bytes(backend, target.state_bytes, prompts as f64, target.weight_bytes),
            disk,
        })
    }

    fn check(&self) -> Result<Option<usize>> {
        Ok(None)
    }
}
