//! `kind = "tokens"`: files of token ids, read where they lie.

use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::{Stream, Wanted};
use crate::error::{Error, FileContext, Result};
use crate::io::InputFile;

pub const WANTED: Wanted = Wanted {
    extensions: &["bin", "npy"],
    advice: "put a .bin or .npy file of token ids there, or name your own with --set data.path=...",
};

/// llm.c starts a file with 256 numbers: a magic one, a version, and the count of ids.
const LLMC_HEADER_BYTES: usize = 1024;
const LLMC_KINDS: [(u32, u32, IdType); 2] = [(20_240_520, 1, IdType::U16), (20_240_801, 7, IdType::U32)];

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Tokens {
    /// The little-endian type of a `.bin` file without a header, by default `u16`.
    pub dtype: Option<IdType>,
    #[serde(flatten)]
    pub windows: Windows,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct Windows {
    /// The tokens from one window's start to the next one's, by default `seq_len`.
    #[schemars(range(min = 1))]
    pub stride: Option<usize>,
    /// With `order = "sequential"`, where the first pass starts, rounded down to a whole step.
    pub start_token: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum IdType {
    U16 = 2,
    U32 = 4,
}

/// Where a file's ids lie.
pub struct Shard {
    pub path: PathBuf,
    start: u64,
    /// The bytes of one id.
    pub width: usize,
    signed: bool,
    pub count: usize,
    /// Whether only the recipe says what the type is.
    pub headerless: bool,
}

impl Shard {
    pub fn open(path: &Path, dtype: Option<IdType>) -> Result<Self> {
        let file = InputFile::open(path)?;
        let mut head = Vec::new();
        let size = file.stamp.size;
        file.take(1 << 16).read_to_end(&mut head).reading(path)?;
        let word = |index: usize| head.as_chunks().0.get(index).copied().map(u32::from_le_bytes);
        let llmc = LLMC_KINDS
            .iter()
            .find(|(magic, version, _)| [word(0), word(1)] == [Some(*magic), Some(*version)]);
        let (start, width, signed, claimed) = match llmc {
            Some(&(.., kind)) => {
                (LLMC_HEADER_BYTES, kind as usize, false, word(2).map(|count| count as usize))
            }
            None if head.starts_with(b"\x93NUMPY") => {
                npy_header(&head).map_err(|error| error.within(path.display()))?
            }
            None if head.starts_with(b"\x1f\x8b\x08") => {
                return Err(Error::input(format!("{} is gzipped", path.display())).hint("unpack it"));
            }
            None => (0, dtype.unwrap_or(IdType::U16) as usize, false, None),
        };
        if dtype.is_some_and(|dtype| dtype as usize != width) {
            return Err(Error::input(format!(
                "the header of {} says that an id has {width} bytes",
                path.display()
            ))
            .hint("remove `dtype`")
            .key("data.dtype"));
        }
        let bytes = size.saturating_sub(start as u64) as usize;
        if !bytes.is_multiple_of(width) || claimed.is_some_and(|count| count != bytes / width) {
            let expected =
                claimed.map_or("a whole number of".into(), |count| format!("its header's {count}"));
            return Err(Error::input(format!(
                "{} has {bytes} bytes of ids, which is not {expected} ids of {width} bytes",
                path.display()
            ))
            .hint("the file may be cut short, or `dtype` may be wrong"));
        }
        Ok(Self {
            path: path.into(),
            start: start as u64,
            width,
            signed,
            count: bytes / width,
            headerless: start == 0,
        })
    }

    pub fn read(&self, range: Range<usize>) -> Result<Vec<i64>> {
        let mut bytes = vec![0; range.len() * self.width];
        InputFile::open(&self.path)?
            .read_exact_at(&mut bytes, self.start + (range.start * self.width) as u64)?;
        let spare = if self.signed { 64 - 8 * self.width } else { 0 };
        let id = |bytes: &[u8]| {
            bytes.iter().rev().fold(0, |id: i64, &byte| id << 8 | i64::from(byte)) << spare >> spare
        };
        Ok(bytes.chunks_exact(self.width).map(id).collect())
    }
}

/// Where the numbers start, their bytes, whether they are signed, and their count.
fn npy_header(head: &[u8]) -> Result<(usize, usize, bool, Option<usize>)> {
    let prefix = if head.get(6) == Some(&1) { 10 } else { 12 };
    let length = head
        .get(8..prefix)
        .unwrap_or_default()
        .iter()
        .rev()
        .fold(0, |sum, &byte| sum << 8 | usize::from(byte));
    let text = String::from_utf8_lossy(head.get(prefix..prefix + length).unwrap_or_default());
    let pattern = r"'descr': '[<|]([iu])([1248])', 'fortran_order': False, 'shape': \(([\d, ]+)\)";
    let found = regex::Regex::new(pattern).expect("a valid pattern").captures(&text).ok_or_else(|| {
        Error::input(format!("its header is {:.200}", text.trim()))
            .hint("save the ids as an array of little-endian whole numbers, in row order")
    })?;
    let count =
        found[3].split(',').filter_map(|size| size.trim().parse().ok()).fold(1, usize::saturating_mul);
    Ok((prefix + length, usize::from(found[2].as_bytes()[0] - b'0'), &found[1] == "i", Some(count)))
}

/// Shards follow each other as one stream.
impl Stream for Vec<Shard> {
    fn len(&self) -> usize {
        self.iter().map(|shard| shard.count).sum()
    }

    fn read(&self, Range { mut start, mut end }: Range<usize>) -> Result<Vec<u32>> {
        let mut ids = Vec::with_capacity(end - start);
        for shard in self {
            if start < end.min(shard.count) {
                ids.extend(shard.read(start..end.min(shard.count))?.into_iter().map(|id| id as u32));
            }
            (start, end) = (start.saturating_sub(shard.count), end.saturating_sub(shard.count));
        }
        Ok(ids)
    }
}
