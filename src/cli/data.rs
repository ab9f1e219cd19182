//! `runner data`

use std::io::{BufWriter, Write};

use clap::Args;
use indicatif::HumanCount;
use serde_json::json;

use super::output::{check_stdout, table};
use super::run::RunArguments;
use crate::chain::{Parents, Work};
use crate::data::tokenizer::Tokenizer;
use crate::data::{Dataset, Sample, Split};
use crate::error::Result;
use crate::graph::{self, Environment, Plan};
use crate::{redact, run};

const SHOWN_SAMPLES: usize = 3;
/// A special token repeated this often, such as an audio placeholder, is shown once with its count.
const LONG_RUN: usize = 8;

#[derive(Args)]
pub struct DataArguments {
    #[command(flatten)]
    run: RunArguments,
    /// How many samples to show from each data source [default: 3; with --json, all]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Print only JSON Lines: `ids`, `loss_mask` and `text` for each training sample
    #[arg(long)]
    json: bool,
}

impl DataArguments {
    pub fn execute(self, environment: &Environment) -> Result<String> {
        let Self { run, limit, json } = self;
        let show = |plan: &Plan| {
            let splits = run::prepare_data(plan)?;
            let tokenizer = plan.models.open_tokenizer()?;
            let view = View { plan, splits: &splits, tokenizer: tokenizer.as_deref() };
            if json {
                view.print_json(limit.unwrap_or(usize::MAX))
            } else {
                view.describe(limit.unwrap_or(SHOWN_SAMPLES))
            }
        };
        let request = run.load(environment)?;
        let environment = &request.environment;
        let shown = match request.plan(&mut Parents::new(environment, &|_, _| Ok(())))?.work {
            Work::Run(plan) => show(&plan),
            Work::Sweep(sweep) => {
                environment
                    .store
                    .monitor
                    .note("showing the data of the sweep's first trial; use --set to choose another");
                graph::plan(sweep.trials[0].recipe.clone(), environment).and_then(|plan| show(&plan))
            }
        };
        shown.map_err(|error| request.origins().locate(error))
    }
}

struct View<'a> {
    plan: &'a Plan,
    splits: &'a [Split],
    tokenizer: Option<&'a dyn Tokenizer>,
}

impl View<'_> {
    /// Streams to stdout, since the output may not fit in memory.
    fn print_json(&self, limit: usize) -> Result<String> {
        let mut out = BufWriter::new(std::io::stdout().lock());
        let mut written = Ok(());
        let each = self
            .splits
            .iter()
            .flat_map(|split| (0..split.training.len().min(limit)).map(|index| split.training.get(index)));
        for sample in each {
            self.plan.environment.store.monitor.check_stop()?;
            let Sample { tokens, labelled, .. } = sample?;
            let text = self.tokenizer.map(|own| own.decode_all(&tokens)).transpose()?;
            let mask = Vec::from_iter(labelled.into_iter().map(u8::from));
            written = writeln!(out, "{}", json!({ "ids": tokens, "loss_mask": mask, "text": text }));
            if written.is_err() {
                break;
            }
        }
        check_stdout(written.and_then(|()| out.flush()))?;
        Ok(String::new())
    }

    /// The sample's text (its ids if there is no tokenizer), with the tokens that count in the loss in
    /// brackets.
    fn marked(&self, sample: &Sample) -> Result<String> {
        let decode = |ids: &[u32]| match self.tokenizer {
            Some(tokenizer) => tokenizer.decode_all(ids),
            None => Ok(ids.iter().map(|id| format!(" {id}")).collect()),
        };
        let mut text = String::new();
        let mut start = 0;
        for part in sample.labelled.chunk_by(|a, b| a == b) {
            // Tokenizers drop a leading space when decoding, so the previous token is decoded too and then
            // cut off.
            let before = &sample.tokens[start.max(1) - 1..start];
            let mut ids = before.to_vec();
            let mut runs = Vec::new();
            for same in sample.tokens[start..start + part.len()].chunk_by(|a, b| a == b) {
                let is_long =
                    same.len() >= LONG_RUN && self.tokenizer.is_some_and(|own| own.is_special(same[0]));
                ids.extend(if is_long { &same[..1] } else { same });
                runs.extend(is_long.then(|| (decode(&same[..1]), same.len())));
            }
            let whole = decode(&ids)?;
            let mut own = whole.strip_prefix(&decode(before)?).unwrap_or(&whole).to_owned();
            for (token, count) in runs {
                let token = token?;
                own = own.replacen(&token, &format!("{token}×{count}"), 1);
            }
            text += &if part[0] { format!("⟦{own}⟧") } else { own };
            start += part.len();
        }
        Ok(text)
    }

    /// Counts the answers that ended without one of the target's EOS tokens.
    fn unfinished(&self, samples: &Dataset) -> Result<usize> {
        let stop_tokens =
            self.plan.models.target.as_ref().map_or(&[][..], |target| &target.generation.stop_tokens);
        let is_cut = |index| {
            Ok(usize::from(samples.get(index)?.tokens.last().is_none_or(|last| !stop_tokens.contains(last))))
        };
        (0..samples.len()).map(is_cut).sum()
    }

    fn counts(&self, index: usize) -> Result<Vec<(&'static str, Option<String>)>> {
        let (data, split) = (&self.plan.recipe.data, &self.splits[index]);
        let kind = &data.sources()[index].kind;
        let counts = self.plan.training[index].forecast().unwrap_or_default();
        let count = |number: usize| Some(HumanCount(number as u64).to_string());
        let of_rows = |number: usize| count(number).filter(|_| counts.rows > 0);
        let mean = |total: usize| Some(format!("{:.1}", total as f64 / counts.samples.max(1) as f64));
        let is_answered = kind.max_new_tokens().is_some();
        let cut = if is_answered { self.unfinished(&self.plan.split.all[index].get()?)? } else { counts.cut };
        let weights: f64 = data.mix.iter().map(|entry| entry.weight).sum();
        Ok(vec![
            ("rows", of_rows(counts.rows)),
            ("skipped: no label", of_rows(counts.unlabelled)),
            ("skipped: the prompt fills seq_len", of_rows(counts.too_long)),
            ("left out: duplicates of held-out data", count(split.left_out)),
            ("held-out samples", count(split.held_out.as_ref().map_or(0, Dataset::len))),
            ("training samples", count(split.training.len())),
            ("tokens per sample, mean", mean(counts.tokens)),
            ("tokens per sample, max", count(counts.longest)),
            ("trained tokens per sample, mean", mean(counts.labels)),
            ("answers cut off", of_rows(cut)),
            (
                "share of the samples",
                data.mix.get(index).map(|entry| format!("{:.1}%", 100.0 * entry.weight / weights)),
            ),
        ])
    }

    fn describe(&self, limit: usize) -> Result<String> {
        let name = |index: usize| self.plan.recipe.data.mix.get(index).map_or("data", |entry| &entry.name);
        let mut text = String::new();
        for (source, split) in self.splits.iter().enumerate() {
            for index in 0..split.training.len().min(limit) {
                let sample = split.training.get(index)?;
                let trained = sample.labelled.iter().filter(|&&is_label| is_label).count();
                text += &format!(
                    "── {}, sample {}: {} tokens, {trained} ⟦trained⟧\n",
                    name(source),
                    index + 1,
                    sample.tokens.len()
                );
                text += &format!("{}\n\n", redact::printable(self.marked(&sample)?.trim_end_matches('\n')));
            }
        }
        let columns = (0..self.splits.len()).map(|index| self.counts(index)).collect::<Result<Vec<_>>>()?;
        let row = |at: usize| {
            let cells = columns.iter().map(|column| column[at].1.clone().unwrap_or_default());
            Vec::from_iter([columns[0][at].0.into()].into_iter().chain(cells))
        };
        let rows =
            (0..columns[0].len()).filter(|&at| columns.iter().any(|column| column[at].1.is_some())).map(row);
        Ok(text
            + &table(
                [String::new()].into_iter().chain((0..columns.len()).map(|index| name(index).into())),
                rows,
            ))
    }
}
