//! The stage that turns rows into samples.

use std::ops::ControlFlow;
use std::sync::Arc;

use rayon::prelude::*;
use serde_json::json;

use super::shelf::Writer;
use super::{Counts, Entry, Planned, Request, Supply};
use crate::data::{Dataset, Reader, Row, read_rows, tokenizer};
use crate::error::Result;
use crate::monitor::Unit;
use crate::types::{Flow, Sample};

/// Rows that are converted together, and then committed.
const BATCH_ROWS: usize = 2048;

pub struct Tokenize {
    pub reader: Arc<dyn Reader>,
    pub request: Request,
}

impl Tokenize {
    fn entry(&self) -> Entry {
        let request = &self.request;
        let identity = json!({
            "reader": [self.reader.name(), self.reader.identity()],
            "files": request.contents(),
            "tokenizer": self.reader.needs_tokenizer().then(|| tokenizer::FILES.map(|file| request.reader.hashes.get(file))),
            "vocab": request.vocab,
            "seq_len": request.seq_len,
            "limit": request.limit,
        });
        Entry::new(&request.store, "tokenize", identity)
    }

    fn fill(&self, writer: &mut Writer) -> Result<()> {
        let Request { store, files, limit, seq_len, .. } = &self.request;
        let tokenizer = if self.reader.needs_tokenizer() { self.request.reader.tokenizer()? } else { None };
        let convert = |row: &Row| -> Result<Sample> {
            let sample = self.reader.sample(row, tokenizer.as_deref())?;
            self.request.check_ids(&sample.tokens).map(|()| sample)
        };
        let (done, limit) = (writer.counts.rows, limit.unwrap_or(usize::MAX));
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
        let (mut rows, mut seen) = (Vec::new(), 0);
        if done < limit {
            read_rows(store, files, &mut |row| {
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
}

impl Supply for Tokenize {
    fn stages(&self) -> Vec<Planned> {
        vec![Planned {
            name: "tokenize",
            detail: format!("{} rows of {}", self.reader.name(), self.request.input()),
            cached: Some(self.entry().counts().is_some()),
            needs: Vec::from_iter(self.reader.needs_tokenizer().then_some(Flow::Tokenizer)),
            gives: self.reader.gives(),
        }]
    }

    fn key(&self) -> String {
        self.entry().key
    }

    fn forecast(&self) -> Option<Counts> {
        self.entry().counts().filter(|counts| counts.samples > 0)
    }

    fn check(&self) -> Result<usize> {
        let counts = self.entry().shelf(|writer| self.fill(writer))?.counts;
        counts.report(&self.request).map(|()| counts.samples)
    }

    fn run(&self) -> Result<Dataset> {
        self.entry().shelf(|writer| self.fill(writer)).map(Dataset::new)
    }
}
