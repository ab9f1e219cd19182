//! `kind = "tokens"`: files of token ids, read in place.

use std::io::{BufRead, Read};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::{DataFile, FileTypes, IdType};
use crate::error::{Error, FileContext, Result};
use crate::io::{InputFile, Store};

pub const FILE_TYPES: FileTypes = FileTypes {
    extensions: &["bin", "npy", "ds"],
    advice: "put a .bin or .npy file of token ids there, or name your own with --set data.path=...",
};
/// The suffixes of companion files, which describe the token file beside them.
const COMPANIONS: [&str; 3] = [".idx", ".ds.index", ".ds.metadata"];

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Tokens {
    /// The little-endian integer type of a file with no header. By default `u16`; it must be set if the file or the
    /// vocabulary suggests a wider type.
    pub dtype: Option<IdType>,
    #[serde(flatten)]
    pub windows: Windows,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct Windows {
    /// The number of tokens between the starts of consecutive windows, by default `seq_len`.
    #[schemars(range(min = 1))]
    pub stride: Option<usize>,
    /// With `order = "sequential"`, where the first pass starts, rounded down to a whole step.
    pub start_token: Option<usize>,
}

impl Tokens {
    /// The token files among `files`, each with the type that its companion file declares.
    pub fn declare(&self, store: &Store, mut files: Vec<DataFile>) -> Result<Vec<DataFile>> {
        let first = files[0].name.clone();
        files.retain(|file| !COMPANIONS.iter().any(|ending| file.name.ends_with(ending)));
        if files.is_empty() {
            return Err(Error::input(format!("{first} is only the index or metadata of a token file"))
                .hint("name the .bin or .ds file beside it"));
        }
        for file in &mut files {
            file.id_type = match file.format().0.as_str() {
                "bin" => megatron_type(store, file)?,
                "ds" => datatrove_type(store, file)?,
                _ => None,
            };
            if let Some((declared, _)) =
                file.id_type.zip(self.dtype).filter(|(declared, set)| declared.width() != set.width())
            {
                return Err(Error::input(format!(
                    "the file beside {} says that an id has {} bytes",
                    file.name,
                    declared.width()
                ))
                .hint("remove `dtype`")
                .key("data.dtype"));
            }
        }
        Ok(files)
    }
}

/// Reads the type from `NAME.idx`, which starts with a magic string, an 8-byte version and the dtype code.
fn megatron_type(store: &Store, file: &DataFile) -> Result<Option<IdType>> {
    let Some(index) = file.beside(store, &format!("{}idx", &file.name[..file.name.len() - 3])) else {
        return Ok(None);
    };
    let path = index.fetch(store)?;
    let mut head = Vec::new();
    InputFile::open(&path)?.take(18).read_to_end(&mut head).reading(&path)?;
    match head.strip_prefix(b"MMIDIDX\0\0").and_then(|rest| rest.get(8)) {
        None => Ok(None),
        Some(4) => Ok(Some(IdType::I32)),
        Some(5) => Ok(Some(IdType::I64)),
        Some(8) => Ok(Some(IdType::U16)),
        Some(code) => {
            Err(Error::input(format!("{} names the type {code}, which is not supported", index.name))
                .hint("save the ids as uint16, int32 or int64"))
        }
    }
}

/// From `NAME.ds.metadata`, whose first line is `TOKENIZER|BYTES`.
fn datatrove_type(store: &Store, file: &DataFile) -> Result<Option<IdType>> {
    if let Some(mask) = file.beside(store, &format!("{}.loss", file.name)) {
        return Err(Error::input(format!(
            "{} masks some of the labels, but in a token stream every token is a label",
            mask.name
        ))
        .hint("remove it to train on all of them, or use rows of `kind = \"tokenized\"`"));
    }
    let Some(metadata) = file.beside(store, &format!("{}.metadata", file.name)) else { return Ok(None) };
    let mut line = String::new();
    metadata.open_text(store)?.take(1 << 12).read_line(&mut line).reading(metadata.name.as_ref())?;
    Ok(match line.trim().rsplit_once('|') {
        Some((_, "2")) => Some(IdType::U16),
        Some((_, "4")) => Some(IdType::U32),
        _ => None,
    })
}
