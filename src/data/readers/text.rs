//! `kind = "text"`: plain text and columns of documents, read in pieces that can be tokenized apart.

use std::io::Read;
use std::ops::ControlFlow;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::tokens::Windows;
use crate::data::{DataFile, Wanted, read_rows};
use crate::error::{Error, FileContext, Result};
use crate::io::Store;

pub const WANTED: Wanted = Wanted {
    extensions: &["txt", "jsonl", "ndjson", "json", "csv", "tsv", "parquet"],
    advice: "name a .txt, JSONL or Parquet file, or a folder of them",
};
pub const CHARACTERS: &str = "char";
const PIECE_BYTES: u64 = 1 << 16;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Text {
    /// A folder or a hub id; or `char`, for an id for each character of the training files. By
    /// default, the model's own.
    #[schemars(extend("format" = "source", "x-outside-id" = true))]
    pub tokenizer: Option<String>,
    /// A branch, tag or commit of a hub tokenizer.
    #[schemars(extend("x-outside-id" = true))]
    pub revision: Option<String>,
    /// The column of the documents, in files that have rows.
    #[serde(default = "column")]
    pub text_column: String,
    #[serde(flatten)]
    pub windows: Windows,
}

fn column() -> String {
    "text".into()
}

pub struct Piece {
    /// Its lines end in `\n` alone.
    pub text: String,
    pub place: String,
    pub opens_document: bool,
}

impl Text {
    /// A document is a row, or a whole `.txt` file. Empty ones are passed over.
    pub fn read(
        &self,
        store: &Store,
        files: &[DataFile],
        visit: &mut dyn FnMut(Piece) -> Result<()>,
    ) -> Result<()> {
        let mut give = |text: &str, place, opens_document| match text {
            "" => Ok(()),
            _ => visit(Piece { text: text.replace("\r\n", "\n"), place, opens_document }),
        };
        for file in files {
            if file.format().0 != "txt" {
                read_rows(store, std::slice::from_ref(file), &mut |row| {
                    let blank = row.cell(&self.text_column).is_some_and(|text| {
                        text.as_str().map_or(text.is_null(), |text| text.trim().is_empty())
                    });
                    let text = if blank {
                        String::new()
                    } else {
                        row.text(&self.text_column).map_err(|error| error.within(&row.place))?
                    };
                    give(&text, row.place, true).map(ControlFlow::Continue)
                })?;
                continue;
            }
            let mut reader = file.open_text(store)?;
            let mut buffer = Vec::new();
            let mut line = 1;
            let mut opens = true;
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
                give(text, format!("{}, from line {line}", file.name), opens)?;
                (line, opens, buffer) = (line + lines(&buffer), opens && buffer.is_empty(), rest);
                if !more {
                    break;
                }
            }
        }
        Ok(())
    }
}

/// The last place at which tokenizers would split the text anyway: before a space between two words.
/// Text without one is cut before its last whole character that is no line break.
fn cut(bytes: &[u8]) -> usize {
    let between_words =
        |three: &[u8]| three[0].is_ascii_graphic() && three[1] == b' ' && three[2].is_ascii_alphabetic();
    let any = || bytes.iter().rposition(|&byte| byte & 0xC0 != 0x80 && byte != b'\n').unwrap_or(bytes.len());
    bytes.windows(3).rposition(between_words).map_or_else(any, |at| at + 1)
}
