//! The stage that turns rows into samples.

use std::ops::ControlFlow;
use std::sync::Arc;

use rayon::prelude::*;
use serde_json::json;

use super::shelf::Writer;
use super::{Counts, Entry};
use crate::data::{DataFile, Dataset, Reader, Row, Tokenizer, read_rows};
use crate::error::{Error, Result};
use crate::model::Repository;
use crate::monitor::Unit;
use crate::types::Sample;

/// Rows that are converted together, and then committed.
const BATCH_ROWS: usize = 2048;

#[derive(Clone)]
pub struct Tokenize {
    pub reader: Arc<dyn Reader>,
    pub files: Vec<DataFile>,
    /// The model whose tokenizer is used.
    pub repository: Arc<Repository>,
    pub vocab: usize,
    pub seq_len: usize,
    pub limit: Option<usize>,
}

impl Tokenize {
    pub fn entry(&self) -> Entry {
        let tokenizer = self
            .reader
            .needs_tokenizer()
            .then(|| Tokenizer::FILES.map(|file| self.repository.hashes.get(file)));
        let identity = json!({
            "reader": [self.reader.name(), self.reader.identity()],
            "files": Vec::from_iter(self.files.iter().map(DataFile::identity)),
            "tokenizer": tokenizer,
            "vocab": self.vocab,
            "seq_len": self.seq_len,
            "limit": self.limit,
        });
        Entry::new(&self.repository.source.store, "tokenize", identity)
    }

    /// The files, for people.
    pub fn input(&self) -> String {
        let name = self.files[0].name.rsplit('/').next().unwrap_or_default();
        if self.files.len() == 1 { name.into() } else { format!("{name} and {} more", self.files.len() - 1) }
    }

    pub fn run(&self) -> Result<Dataset> {
        let (dataset, counts) = self.entry().samples(|writer| self.fill(writer))?;
        self.report(&counts)?;
        Ok(dataset)
    }

    fn fill(&self, writer: &mut Writer) -> Result<()> {
        let store = &self.repository.source.store;
        let tokenizer = if self.reader.needs_tokenizer() { self.repository.tokenizer()? } else { None };
        let (done, limit) = (writer.counts.rows, self.limit.unwrap_or(usize::MAX));
        let task = store.monitor.task(format!("tokenize {}", self.input()), Unit::Items, done as u64, 0);
        let mut flush = |rows: Vec<Row>| {
            let convert =
                |row: &Row| self.convert(row, tokenizer.as_deref()).map_err(|error| error.within(&row.place));
            for sample in rows.par_iter().map(convert).collect::<Vec<_>>() {
                self.keep(sample?, writer);
            }
            task.advance(writer.counts.rows as u64);
            writer.commit()?;
            store.monitor.proceed()
        };
        let (mut rows, mut seen) = (Vec::new(), 0);
        if done < limit {
            read_rows(store, &self.files, &mut |row| {
                seen += 1;
                rows.extend((seen > done).then_some(row));
                if rows.len() == BATCH_ROWS {
                    flush(std::mem::take(&mut rows))?;
                }
                Ok(if seen < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
            })?;
        }
        flush(rows)
    }

    fn convert(&self, row: &Row, tokenizer: Option<&Tokenizer>) -> Result<Sample> {
        let sample = self.reader.sample(row, tokenizer)?;
        match sample.tokens.iter().position(|&token| token as usize >= self.vocab) {
            Some(at) => Err(Error::input(format!(
                "token {at} has the id {}, outside the vocabulary of {}",
                sample.tokens[at], self.vocab
            ))
            .hint("the data must be tokenized with this model's tokenizer")),
            None => Ok(sample),
        }
    }

    fn keep(&self, mut sample: Sample, writer: &mut Writer) {
        let (counts, prompt) = (&mut writer.counts, sample.prompt_len());
        counts.rows += 1;
        if prompt == 0 || prompt == sample.tokens.len() && self.reader.answering().is_none() {
            counts.unlabelled += 1;
        } else if prompt >= self.seq_len {
            counts.too_long += 1;
            counts.needed_len = counts.needed_len.max(prompt + 1);
        } else {
            counts.cut += usize::from(sample.tokens.len() > self.seq_len);
            sample.truncate(self.seq_len);
            writer.push(&sample);
        }
    }

    fn report(&self, counts: &Counts) -> Result<()> {
        let Counts { rows, samples, cut, too_long, needed_len, unlabelled, .. } = *counts;
        let (input, seq_len) = (self.input(), self.seq_len);
        let raise = format!("a `seq_len` of {needed_len} or more would keep them");
        if samples == 0 && too_long > 0 {
            let message = format!(
                "{input}: no label is left, since {too_long} prompts fill the whole `seq_len` of {seq_len}"
            );
            return Err(Error::input(message).hint(raise).key("data.seq_len"));
        } else if samples == 0 {
            return Err(Error::input(format!("{input}: none of its {rows} rows has a label"))
                .hint("a row needs an assistant's answer, or a 1 in its `loss_mask` after the first token"));
        }
        let monitor = &self.repository.source.store.monitor;
        for (count, what) in [
            (
                too_long,
                format!("are skipped, since their prompts fill the whole `seq_len` of {seq_len}; {raise}"),
            ),
            (unlabelled, "are skipped, since they have no label".into()),
            (cut, format!("are cut to the `seq_len` of {seq_len}")),
        ] {
            if count > 0 {
                monitor.warn(format!("{input}: {count} of {rows} rows {what}"));
            }
        }
        Ok(())
    }
}
