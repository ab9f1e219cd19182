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
use crate::data::{DataFile, Dataset, Reader, Row, Sample, Selection, read_selected_rows, tokenizer};
use crate::error::Result;
use crate::flow::Flow;
use crate::monitor::{Monitor, Unit};

/// The most rows that are tokenized between commits.
const BATCH_ROWS: usize = 2048;
const BATCH_BYTES: usize = 8 << 20;
/// Planning counts rows only if the files are at most this large in total.
const COUNTED_BYTES: u64 = 32 << 20;

pub struct Tokenize {
    reader: Arc<dyn Reader>,
    request: Request,
    entry: Entry,
    revision: u32,
    /// The hashes of the chat templates that are not already part of the model's identity.
    pub templates: Vec<String>,
}

impl Tokenize {
    pub fn new(reader: Arc<dyn Reader>, request: Request) -> Result<Self> {
        let source = &request.model_files.source;
        // Revision 1 caches stay valid if the chat template is a plain one.
        let is_plain =
            !reader.needs_tokenizer() || request.chat_template.is_none() && tokenizer::is_plain(source)?;
        let revision = if is_plain { 1 } else { 2 };
        let for_tools = (!is_plain && source.has(tokenizer::TOOL_TEMPLATE))
            .then(|| source.hash(tokenizer::TOOL_TEMPLATE));
        let chosen = request.chat_template.as_ref().map(|file| file.hash.clone());
        let templates = Vec::from_iter(chosen.or(for_tools.transpose()?));
        let mut identity = json!({
            "reader": [reader.name(), reader.identity()],
            "files": request.contents(),
            "tokenizer": reader.needs_tokenizer().then(|| tokenizer::FILES.map(|file| request.model_files.hashes.get(file))),
            "vocab": request.vocab,
            "seq_len": request.seq_len,
            "limit": request.limit(),
        });
        if let Selection::Sample(count) = request.selection {
            identity["sample"] = count.into();
        }
        if !templates.is_empty() {
            identity["templates"] = json!(templates);
        }
        let entry = Entry::new(&request.store, "tokenize", revision, identity);
        Ok(Self { reader, request, entry, revision, templates })
    }

    pub fn run(&self) -> Result<Dataset> {
        self.entry.samples(|writer| self.fill(writer)).map(Dataset::new)
    }

    fn fill(&self, writer: &mut Writer) -> Result<()> {
        let Request { store, files, selection, seq_len, .. } = &self.request;
        let model = &self.request.model_files;
        let tokenizer = match &self.request.chat_template {
            Some(template) => tokenizer::open_with(&model.source, Some(template.name.as_ref()))?,
            None if self.reader.needs_tokenizer() => model.tokenizer()?,
            None => None,
        };
        let convert = |row: &Row| -> Result<Vec<Sample>> {
            let samples = self.reader.samples(row, tokenizer.as_deref(), *seq_len)?;
            samples.iter().try_for_each(|sample| self.request.check_ids(&sample.tokens)).map(|()| samples)
        };
        let done = writer.counts.rows;
        let task =
            store.monitor.task(format!("tokenizing {}", self.request.input()), Unit::Items, done as u64, 0);
        let mut flush = |rows: Vec<Row>| {
            for samples in rows
                .par_iter()
                .map(|row| convert(row).map_err(|error| error.within(&row.place)))
                .collect::<Vec<_>>()
            {
                let fit = |sample| writer.counts.fit(sample, *seq_len, self.reader.gives() == Flow::Prompts);
                let kept = Vec::from_iter(samples?.into_iter().filter_map(fit));
                writer.push(&kept);
            }
            task.advance(writer.counts.rows as u64);
            writer.commit()?;
            store.monitor.check_stop()
        };
        let mut rows = Vec::new();
        let mut seen = 0;
        let mut bytes = 0;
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
        self.entry.key.clone()
    }

    fn folder(&self) -> Option<std::path::PathBuf> {
        Some(self.entry.folder.clone())
    }

    fn revision(&self) -> u32 {
        self.revision
    }

    fn is_cached(&self) -> Option<bool> {
        Some(self.entry.counts().is_some())
    }

    fn forecast(&self, _: Option<SampleCounts>) -> Option<SampleCounts> {
        self.entry.counts().filter(|counts| counts.samples > 0)
    }

    fn rough_count(&self) -> Option<usize> {
        let Request { store, files, selection, .. } = &self.request;
        let size = |file: &DataFile| {
            if !file.is_local() {
                return None;
            }
            Some(file.fetch(store).ok()?.metadata().ok()?.len())
        };
        if files.iter().map(size).sum::<Option<u64>>().is_none_or(|bytes| bytes > COUNTED_BYTES) {
            return selection.count();
        }
        let count = || {
            let mut rows = 0;
            let quiet = store.with_monitor(Monitor::silent());
            read_selected_rows(&quiet, files, &self.reader.columns(), *selection, &mut |_| {
                rows += 1;
                Ok(ControlFlow::Continue(()))
            })?;
            Ok(rows)
        };
        store.shared(json!(["rows", self.entry.key]), count).ok()
    }

    fn check(&self) -> Result<Option<usize>> {
        let counts = self.entry.samples(|writer| self.fill(writer))?.counts;
        self.request.report(&counts).map(|()| Some(counts.samples))
    }
}
