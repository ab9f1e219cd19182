//! Reading text and JSON files.

use std::io::{BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::InputFile;
use crate::error::{Error, FileContext, Result};

/// The largest JSON file that is read whole: a config, an index or a record.
const MAX_JSON_BYTES: u64 = 256 << 20;
/// A parsed value takes about a hundred bytes, however short its text is.
pub const MAX_JSON_VALUES: usize = 4_000_000;

/// A cheap upper bound on the number of values in this JSON.
pub fn count_values(json: &[u8]) -> usize {
    json.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count()
}

/// Decodes a stream to UTF-8, following its byte-order mark if it has one.
pub fn decoded(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(bytes)
}

/// Refuses UTF-32, and UTF-16 without a byte-order mark. Those often decode without an error, to text that is up to
/// three quarters NULs. A few stray NULs pass.
pub fn check_encoding(text: &str, path: &Path) -> Result<()> {
    let nuls = text.bytes().filter(|&byte| byte == 0).count();
    if nuls <= 1 + text.len() / 50 || nuls > text.len().div_ceil(4) * 3 {
        return Ok(());
    }
    Err(Error::input(format!(
        "{} has many NUL characters, so it is probably UTF-32, or UTF-16 without a byte-order mark",
        path.display()
    ))
    .hint("save the file as UTF-8"))
}

pub fn read_text(path: &Path, max_bytes: u64) -> Result<String> {
    let too_large =
        || Error::input(format!("{} is larger than the limit of {} MiB", path.display(), max_bytes >> 20));
    let file = InputFile::open(path)?;
    if file.stamp.size > max_bytes {
        return Err(too_large());
    }
    let mut text = Vec::with_capacity(file.stamp.size as usize + 1);
    decoded(BufReader::new(file)).take(max_bytes + 1).read_to_end(&mut text).reading(path)?;
    if text.len() as u64 > max_bytes {
        return Err(too_large());
    }
    let text = String::from_utf8(text).reading(path).map_err(|error| error.hint("save the file as UTF-8"))?;
    check_encoding(&text, path)?;
    Ok(text)
}

/// Deserializes a value. An error names the field that is wrong.
pub fn from_json<T: DeserializeOwned>(value: &Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| Error::input(error.to_string()))
}

/// The text of a JSON file that is within the limits.
pub fn read_json_text(path: &Path) -> Result<String> {
    let text = read_text(path, MAX_JSON_BYTES)?;
    if count_values(text.as_bytes()) > MAX_JSON_VALUES {
        return Err(Error::input(format!("{} has more than the limit of 4,000,000 values", path.display())));
    }
    Ok(text)
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let value = serde_json::from_str(&read_json_text(path)?).reading(path)?;
    from_json(&value).map_err(|error| error.within(path.display()))
}

/// The outer error means that the file's `format` is newer than this version reads. The inner one means that the file
/// is missing or damaged.
pub fn read_stored<T: DeserializeOwned>(path: &Path, newest: u32) -> Result<Result<T>> {
    let value = read_json_text(path).and_then(|text| serde_json::from_str::<Value>(&text).reading(path));
    match value.as_ref().ok().and_then(|value| value.get("format")?.as_u64()) {
        Some(format) if format > u64::from(newest) => {
            let message =
                format!("{} has format {format}, and this version reads up to {newest}", path.display());
            Err(Error::input(message).hint("upgrade runner"))
        }
        _ => Ok(value.and_then(|value| from_json(&value).map_err(|error| error.within(path.display())))),
    }
}

/// Only checks the `format`, for a file that is read later.
pub fn check_format(path: &Path, newest: u32) -> Result<()> {
    read_stored::<serde::de::IgnoredAny>(path, newest).map(drop)
}
