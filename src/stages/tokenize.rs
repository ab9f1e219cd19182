//! The stage that turns rows into samples.

use std::ops::ControlFlow;
use std::sync::Arc;

use rayon::prelude::*;
use serde_json::json;

use super::counts::SampleCounts;
use super::entry::Entry;
use super::request::Request;
use super::samples::Writer;
use super::stage::Stage;
use crate::data::{Dataset, Reader, Row, Sample, Selection, read_selected_rows, tokenizer};
use crate::error::Result;
use crate::flow::Flow;
use crate::monitor::Unit;

const REVISION: u32 = 1;
/// The most rows that are converted together, and then committed.
const BATCH_ROWS: usize = 2048;
const BATCH_BYTES: usize = 8 << 20;

pub struct Tokenize {
    pub reader: Arc<dyn Reader>,
    pub request: Request,
}

impl Tokenize {
    fn entry(&self) -> Entry {
        let request = &self.request;
        let mut identity = json!({
            "reader": [self.reader.name(), self.reader.identity()],
            "files": request.contents(),
            "tokenizer": self.reader.needs_tokenizer().then(|| tokenizer::FILES.map(|file| request.model_files.hashes.get(file))),
            "vocab": request.vocab,
            "seq_len": request.seq_len,
            "limit": request.limit(),
        });
        if let Selection::Sample(count) = request.selection {
            identity["sample"] = count.into();
        }
        Entry::new(&request.store, "tokenize", REVISION, identity)
    }

    pub fn run(&self) -> Result<Dataset> {
        self.entry().samples(|writer| self.fill(writer)).map(Dataset::new)
    }

    fn fill(&self, writer: &mut Writer) -> Result<()> {
        let Request { store, files, selection, seq_len, .. } = &self.request;
        let tokenizer =
            if self.reader.needs_tokenizer() { self.request.model_files.tokenizer()? } else { None };
        let convert = |row: &Row| -> Result<Sample> {
            let sample = self.reader.sample(row, tokenizer.as_deref(), *seq_len)?;
            self.request.check_ids(&sample.tokens).map(|()| sample)
        };
        let done = writer.counts.rows;
        let task =
            store.monitor.task(format!("tokenize {}", self.request.input()), Unit::Items, done as u64, 0);
        let mut flush = |rows: Vec<Row>| {
            for sample in rows
                .par_iter()
                .map(|row| convert(row).map_err(|error| error.within(&row.place)))
                .collect::<Vec<_>>()
            {
                let kept = writer.counts.fit(sample?, *seq_len, self.reader.gives() == Flow::Prompts);
                writer.push(kept.as_ref());
            }
            task.advance(writer.counts.rows as u64);
            writer.commit()?;
            store.monitor.proceed()
        };
        let (mut rows, mut seen, mut bytes) = (Vec::new(), 0, 0);
        if selection.count().is_none_or(|count| done < count) {
            read_selected_rows(store, files, &self.reader.columns(), *selection, &mut |row| {
                seen += 1;
                if seen > done {
                    bytes += row.memory();
                    rows.push(row);
                }
                if rows.len() == BATCH_ROWS || bytes >= BATCH_BYTES {
                    bytes = 0;
                    flush(std::mem::take(&mut rows))?;
                }
                Ok(ControlFlow::Continue(()))
            })?;
        }
        flush(rows)
    }
}

impl Stage for Tokenize {
    fn name(&self) -> &'static str {
        "tokenize"
    }

    fn detail(&self) -> String {
        format!("{} rows of {}", self.reader.name(), self.request.input())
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

    fn forecast(&self, _: Option<SampleCounts>) -> Option<SampleCounts> {
        self.entry().counts().filter(|counts| counts.samples > 0)
    }

    fn check(&self) -> Result<Option<usize>> {
        let counts = self.entry().samples(|writer| self.fill(writer))?.counts;
        self.request.report(&counts).map(|()| Some(counts.samples))
    }
}
