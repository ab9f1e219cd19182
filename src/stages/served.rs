//! Generating the answer stage's answers on a server.

use std::rc::Rc;

use super::request::Request;
use crate::data::{Dataset, Prompts, Sample};
use crate::error::{Error, Result};
use crate::generate::{Engine, RemoteRequest, RemoteTarget};
use crate::io::server::{Server, ServerConfig, concurrently};
use crate::random::Key;

/// How many greedy answers are checked against the local target, and how many tokens of each.
const CHECKED_ANSWERS: usize = 8;
const CHECKED_TOKENS: usize = 64;
/// The fraction of those tokens that may differ. Rounding and 8-bit weights change a few percent, while another size of
/// the same model changes about 20%.
const TOLERATED: f64 = 0.12;
/// With several ranks, they check for a stop signal after every `ROUND` × `concurrency` prompts.
const ROUND: usize = 64;

pub struct Served<'a> {
    pub request: &'a Request,
    pub config: &'a Prompts,
    pub server: &'a ServerConfig,
    pub prompts: &'a Dataset,
    pub key: Key,
}

/// Prompts, each with the new tokens of its answer.
type Answers = Vec<(Sample, Vec<u32>)>;
type Take<'a> = dyn FnMut(Answers) -> Result<()> + 'a;

impl Served<'_> {
    fn job(&self, index: usize, temperature: f64) -> Result<(usize, RemoteRequest)> {
        let prompt = self.prompts.get(index)?.tokens;
        let max_new_tokens = self.config.max_new_tokens.min(self.request.seq_len - prompt.len());
        Ok((index, RemoteRequest { prompt, max_new_tokens, temperature, key: self.key.with(index) }))
    }

    fn ask(
        &self,
        target: &RemoteTarget,
        indices: std::ops::Range<usize>,
        temperature: f64,
        take: &mut Take,
    ) -> Result<()> {
        let target = target.clone();
        let answer = move |(index, request): (usize, RemoteRequest)| match target.answer(&request) {
            Ok(answer) => Ok((Sample::unlabelled(request.prompt), answer)),
            Err(error) if error.is_stop() => Err(error),
            Err(error) => Err(error.within(format!("prompt {}", index + 1))),
        };
        let jobs = indices.map(|index| self.job(index, temperature));
        concurrently(self.server.concurrency, &self.request.store.monitor, jobs, answer, take)
    }

    /// Connects, and checks that the server's greedy answers to a few prompts from `first` on match the local target.
    /// Returns those answers too.
    fn connect(
        &self,
        first: usize,
        load: &dyn Fn() -> Result<Rc<Engine>>,
    ) -> Result<(RemoteTarget, Answers)> {
        let Request { store, logits, model_files, .. } = self.request;
        let local = self.request.target();
        let tokenizer = model_files.tokenizer()?.expect("the graph supplies what a kind of data needs");
        let server = Server::new(self.server, &store.monitor)?;
        let (_, request) = self.job(first, 0.0)?;
        let settings = (&local.generation.stop_tokens[..], logits);
        let (target, answer) =
            RemoteTarget::connect(server, self.server.model.as_deref(), tokenizer, settings, &request)?;
        let mut answers = vec![(Sample::unlabelled(request.prompt), answer)];
        self.ask(&target, first + 1..self.prompts.len().min(first + CHECKED_ANSWERS), 0.0, &mut |batch| {
            answers.extend(batch);
            Ok(())
        })?;

        let engine = load()?;
        let generator = engine.generator(0, self.key, &store.monitor);
        let (mut checked, mut differing) = (0, 0);
        for (prompt, answer) in &answers {
            let answer = &answer[..answer.len().min(CHECKED_TOKENS)];
            let known =
                answer.iter().take_while(|&&token| (token as usize) < local.decoder.vocab_size).count();
            differing += generator.disagreements(prompt, &answer[..known])? + answer.len() - known;
            checked += answer.len();
        }
        if differing as f64 > 1.0 + TOLERATED * checked as f64 {
            return Err(Error::input(format!(
                "{} seems to serve a different model than {}: {differing} of {checked} greedy tokens differ",
                target.server.name, local.files.name
            ))
            .hint("serve the same weights as `target.source`, quantized to no fewer than 8 bits"));
        }
        store.monitor.note(format!(
            "the server agrees with the target at {} of {checked} tokens",
            checked - differing
        ));
        Ok((target, answers))
    }

    /// Passes the prompts from index `first` on to `take`, in order and with their answers. Every rank must call it,
    /// but only the main rank sends requests.
    pub fn answer_all(
        &self,
        mut first: usize,
        load: &dyn Fn() -> Result<Rc<Engine>>,
        take: &mut Take,
    ) -> Result<()> {
        let Request { ranks, store, .. } = self.request;
        let (count, temperature) = (self.prompts.len(), self.config.temperature);
        let round = if ranks.world_size > 1 { ROUND * self.server.concurrency } else { count };
        let mut target = None;
        while first < count {
            ranks.check_stop(&store.monitor)?;
            let mut work = || match &target {
                Some(target) => {
                    self.ask(target, first..count.min(first + round), temperature, take).map(|()| round)
                }
                None => {
                    let (connected, greedy) = self.connect(first, load)?;
                    target = Some(connected);
                    let done = if temperature == 0.0 { greedy.len() } else { 0 };
                    take(greedy.into_iter().take(done).collect()).map(|()| done)
                }
            };
            let done =
                if ranks.is_main() { work().map_err(|error| error.key("target.server")) } else { Ok(0) };
            first += ranks.all_gather_results(done)?[0];
        }
        Ok(())
    }
}
