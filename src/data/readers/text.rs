//! `kind = "text"`: plain text and columns of documents, read in pieces that can be tokenized separately.

use std::collections::HashSet;
use std::io::Read;
use std::ops::ControlFlow;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::tokenizer::{cut, pieces};
use crate::data::tokens::Windows;
use crate::data::{ContentKey, DataFile, FileTypes, read_rows};
use crate::error::{Error, FileContext, Result};
use crate::io::Store;
use crate::io::text::check_encoding;

pub const FILE_TYPES: FileTypes = FileTypes {
    extensions: &["txt", "jsonl", "ndjson", "json", "csv", "tsv", "parquet", "arrow"],
    advice: "name a .txt, JSONL or Parquet file, or a folder of them",
};
pub const CHARACTERS: &str = "char";
pub const BPE: &str = "bpe";
const PIECE_BYTES: u64 = 1 << 16;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Text {
    /// A folder, a hub id, a run or a recipe; `bpe`, to train a byte-level BPE tokenizer on the training text; or
    /// `char`, for one token per character of the training files. By default, the model's tokenizer.
    #[schemars(extend("format" = "source", "x-outside-id" = true))]
    pub tokenizer: Option<String>,
    /// The vocabulary size of a `bpe` tokenizer, by default 8,192. A short text may give fewer tokens.
    #[schemars(range(min = 257, max = 4_194_304))]
    pub tokenizer_size: Option<usize>,
    /// A branch, tag or commit of a hub tokenizer.
    #[schemars(extend("x-outside-id" = true))]
    pub revision: Option<String>,
    /// The column of the documents, in files that have rows.
    #[serde(default = "default_text_column")]
    pub text_column: String,
    #[serde(flatten)]
    pub windows: Windows,
}

fn default_text_column() -> String {
    "text".into()
}

pub struct Piece {
    /// Its lines end in `\n` alone.
    pub text: String,
    /// Its file and line, for messages.
    pub place: String,
    pub opens_document: bool,
}

impl Piece {
    /// Splits it at or before byte `at`, at a point where tokenizers split anyway.
    fn split(mut self, at: usize) -> [Self; 2] {
        let at = if at < self.text.len() {
            cut(&self.text.as_bytes()[..self.text.floor_char_boundary(at)])
        } else {
            self.text.len()
        };
        let rest = Self {
            text: self.text.split_off(at),
            place: self.place.clone(),
            opens_document: self.opens_document && at == 0,
        };
        [self, rest]
    }
}

impl Text {
    /// Calls `visit` with each document in a file's rows and its location. Blank documents are skipped.
    fn documents(
        &self,
        store: &Store,
        file: &DataFile,
        visit: &mut dyn FnMut(&str, &str) -> Result<()>,
    ) -> Result<()> {
        if !FILE_TYPES.extensions.contains(&file.format().0.as_str()) {
            return Err(Error::input(format!("the format of {} is not known", file.name))
                .hint(format!("its name must end in .{}", FILE_TYPES.extensions.join(", ."))));
        }
        read_rows(store, std::slice::from_ref(file), &[&self.text_column], &mut |row| {
            let is_blank = |text: &serde_json::Value| {
                text.as_str().map_or(text.is_null(), |text| text.trim().is_empty())
            };
            if !row.cell(&self.text_column).is_some_and(is_blank) {
                let text = row.text(&self.text_column).map_err(|error| error.within(&row.place))?;
                visit(&text.replace("\r\n", "\n"), &row.place)?;
            }
            Ok(ControlFlow::Continue(()))
        })
    }

    /// The content hashes of the documents in the rows of these files.
    pub fn document_keys(&self, store: &Store, files: &[DataFile]) -> Result<HashSet<ContentKey>> {
        let mut keys = HashSet::new();
        for file in files.iter().filter(|file| has_rows(file)) {
            self.documents(store, file, &mut |text, _| {
                keys.insert(ContentKey::of_bytes(text));
                store.monitor.check_stop()
            })?;
        }
        Ok(keys)
    }

    /// Calls `visit` with each piece of each document, which is a row or a whole `.txt` file. Returns how many rows
    /// were skipped for being in `held_out`.
    pub fn read(
        &self,
        store: &Store,
        files: &[DataFile],
        held_out: &HashSet<ContentKey>,
        visit: &mut dyn FnMut(Piece) -> Result<()>,
    ) -> Result<usize> {
        let mut emit = |text: String, place, opens_document| {
            if text.is_empty() { Ok(()) } else { visit(Piece { text, place, opens_document }) }
        };
        let mut left_out = 0;
        for file in files {
            if has_rows(file) {
                self.documents(store, file, &mut |text, place| {
                    if !held_out.is_empty() && held_out.contains(&ContentKey::of_bytes(text)) {
                        left_out += 1;
                        return Ok(());
                    }
                    pieces(text).try_for_each(|(start, piece)| emit(piece.into(), place.into(), start == 0))
                })?;
                continue;
            }
            let mut reader = file.open_text(store)?;
            let mut buffer = Vec::new();
            let mut line = 1;
            let mut at_start = true;
            loop {
                let more = reader
                    .by_ref()
                    .take(PIECE_BYTES)
                    .read_to_end(&mut buffer)
                    .reading(Path::new(&file.name))?
                    > 0;
                let rest = buffer.split_off(if more { cut(&buffer) } else { buffer.len() });
                let lines = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count();
                let text = std::str::from_utf8(&buffer).map_err(|error| {
                    Error::input(format!(
                        "{}:{}: this is not UTF-8",
                        file.name,
                        line + lines(&buffer[..error.valid_up_to()])
                    ))
                    .hint("save the file as UTF-8")
                })?;
                if at_start {
                    check_encoding(text, Path::new(&file.name))?;
                }
                emit(text.replace("\r\n", "\n"), format!("{}, from line {line}", file.name), at_start)?;
                line += lines(&buffer);
                at_start &= buffer.is_empty();
                buffer = rest;
                if !more {
                    break;
                }
            }
            if at_start {
                return Err(file.empty("text"));
            }
        }
        Ok(left_out)
    }
}

/// Passes each piece to `visit` with whether it is held out. The piece that contains byte `start` of the text is split
/// there.
pub fn holding_out(
    start: Option<usize>,
    mut visit: impl FnMut(Piece, bool) -> Result<()>,
) -> impl FnMut(Piece) -> Result<()> {
    let mut left = start.unwrap_or(usize::MAX);
    move |piece| {
        let length = piece.text.len();
        let parts = piece.split(left);
        left = left.saturating_sub(length);
        parts
            .into_iter()
            .zip([false, true])
            .filter(|(part, _)| !part.text.is_empty())
            .try_for_each(|(part, is_held_out)| visit(part, is_held_out))
    }
}

pub fn has_rows(file: &DataFile) -> bool {
    file.format().0 != "txt"
}
