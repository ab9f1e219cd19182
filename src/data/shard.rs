//! One file of token ids: its header, its integer type, and reading from it.

use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use npyz::{DType, Endianness, NpyHeader, TypeChar};

use super::dataset::Stream;
use super::id_type::IdType;
use crate::error::{Error, FileContext, Result};
use crate::io::InputFile;

/// An llm.c file starts with 256 int32 values: a magic number, a version, the number of ids, and padding.
const LLMC_HEADER_BYTES: usize = 1024;
const LLMC_KINDS: [(u32, u32, IdType); 2] = [(20_240_520, 1, IdType::U16), (20_240_801, 7, IdType::U32)];
/// The magic bytes of files that are not raw token ids, each with a description and a hint.
const FOREIGN: [(&[u8], &str, &str); 8] = [
    (b"\x1f\x8b\x08", "is gzipped", "unpack it with `gunzip`"),
    (b"\x28\xb5\x2f\xfd", "is compressed with zstd", "unpack it with `unzstd`"),
    (b"\xfd7zXZ\0", "is compressed with xz", "unpack it with `unxz`"),
    (b"BZh91AY&SY", "is compressed with bzip2", "unpack it with `bunzip2`"),
    (
        b"PK\x03\x04",
        "is a zip archive, as `torch.save` and `numpy.savez` write",
        "save the ids with `numpy.save`",
    ),
    (b"PAR1", "is a Parquet file", "read its rows with `kind = \"tokenized\"`"),
    (b"MMIDIDX", "is Megatron's index", "name the .bin file beside it"),
    (b"LITPKDS", "has lit-gpt's header", "`tail -c +25 FILE > ids.bin` drops it"),
];
const HEAD_BYTES: u64 = 1 << 16;
/// Fewer ids than this are too few to guess their type from.
const MIN_IDS: usize = 16;

pub struct Shard {
    pub path: PathBuf,
    start: u64,
    /// The bytes of one id.
    pub width: usize,
    signed: bool,
    pub count: usize,
}

/// What a header says.
struct Layout {
    start: usize,
    width: usize,
    signed: bool,
    count: Option<usize>,
}

impl Layout {
    fn bare(kind: IdType) -> Self {
        Self { start: 0, width: kind.width(), signed: matches!(kind, IdType::I32 | IdType::I64), count: None }
    }

    fn of_llmc(head: &[u8]) -> Option<Self> {
        let word = |index: usize| head.as_chunks().0.get(index).copied().map(u32::from_le_bytes);
        let (.., kind) = LLMC_KINDS
            .iter()
            .find(|(magic, version, _)| [word(0), word(1)] == [Some(*magic), Some(*version)])?;
        Some(Self {
            start: LLMC_HEADER_BYTES,
            count: word(2).map(|count| count as usize),
            ..Self::bare(*kind)
        })
    }

    fn of_npy(head: &[u8], path: &Path) -> Result<Self> {
        let hint = "save the ids as an array of little-endian integers, in C (row-major) order";
        let mut rest = &head[..head.len().min(4096)];
        let length = rest.len();
        let header = NpyHeader::from_reader(&mut rest).reading(path).map_err(|error| error.hint(hint))?;
        let is_in_rows = header.order() == npyz::Order::C || header.shape().len() < 2;
        match header.dtype() {
            DType::Plain(kind)
                if is_in_rows
                    && matches!(kind.type_char(), TypeChar::Int | TypeChar::Uint)
                    && kind.endianness() != Endianness::Big =>
            {
                let (width, signed) = (kind.size_field() as usize, kind.type_char() == TypeChar::Int);
                Ok(Self { start: length - rest.len(), width, signed, count: Some(header.len() as usize) })
            }
            other => Err(Error::input(format!(
                "{}: its header says {} in {:?} order",
                path.display(),
                other.descr(),
                header.order()
            ))
            .hint(hint)),
        }
    }
}

fn from_le_bytes(bytes: &[u8]) -> i64 {
    bytes.iter().rev().fold(0, |id: i64, &byte| id << 8 | i64::from(byte))
}

/// Rejects a headerless file that could be read as ids, but most likely not as the ones that were written.
fn check_headerless(head: &[u8], dtype: Option<IdType>, vocab: usize, path: &Path) -> Result<()> {
    let refuse =
        |what: String, hint: &str| Err(Error::input(format!("{} {what}", path.display())).hint(hint));
    let width = dtype.unwrap_or(IdType::U16).width();
    let is_text = |text: &str| text.chars().all(|letter| !letter.is_control() || letter.is_whitespace());
    // With a small vocabulary, a wider integer is a valid id only if its upper half is 0.
    let holds_ids = |wider: &usize| {
        head.len() >= MIN_IDS * wider
            && head.chunks_exact(*wider).all(|id| (0..vocab as i64).contains(&from_le_bytes(id)))
    };
    if let Some((_, what, hint)) = FOREIGN.iter().find(|(start, ..)| head.starts_with(start)) {
        refuse((*what).into(), hint)
    } else if path.with_file_name("index.json").exists() && path.to_string_lossy().contains("chunk-") {
        refuse(
            "is a chunk of litdata, which starts with a header of offsets".into(),
            "read it with litdata, and save the ids with `numpy.save`",
        )
    } else if head.len() >= 4 * MIN_IDS
        && head
            .utf8_chunks()
            .next()
            .is_some_and(|text| text.valid().len() + 3 >= head.len() && is_text(text.valid()))
    {
        refuse("holds text, not ids".into(), "name it .txt, and set `kind = \"text\"`")
    } else if let Some(wider) = [8, 4].into_iter().filter(|wider| *wider > width).find(holds_ids) {
        let name = if wider == 8 { "i64" } else { "u32" };
        refuse(
            format!("has no header, and seems to hold ids of {wider} bytes, not {width}"),
            &format!("set `dtype = \"{name}\"`; or use a .npy file, which records its type"),
        )
    } else if dtype.is_none() && vocab > 1 << 16 {
        refuse(
            format!("has no header, and u16 cannot hold a vocabulary of {vocab}"),
            "set `dtype` to the type that it was written in, such as `\"u32\"`",
        )
    } else {
        Ok(())
    }
}

impl Shard {
    /// Opens a file whose header gives its type, or else one of raw `dtype` ids. `vocab` is used to detect a wrong
    /// type.
    pub fn open(path: &Path, dtype: Option<IdType>, vocab: usize) -> Result<Self> {
        let mut head = Vec::new();
        InputFile::open(path)?.take(HEAD_BYTES).read_to_end(&mut head).reading(path)?;
        let layout = match Layout::of_llmc(&head) {
            Some(layout) => layout,
            None if head.starts_with(b"\x93NUMPY") => Layout::of_npy(&head, path)?,
            None => check_headerless(&head, dtype, vocab, path)
                .map(|()| Layout::bare(dtype.unwrap_or(IdType::U16)))?,
        };
        if dtype.is_some_and(|dtype| dtype.width() != layout.width) {
            return Err(Error::input(format!(
                "the header of {} says that an id has {} bytes",
                path.display(),
                layout.width
            ))
            .hint("remove `dtype`")
            .key("data.dtype"));
        }
        Self::new(path, layout)
    }

    /// A file that is known to hold only ids of this type.
    pub fn of_type(path: &Path, kind: IdType) -> Result<Self> {
        Self::new(path, Layout::bare(kind))
    }

    fn new(path: &Path, Layout { start, width, signed, count }: Layout) -> Result<Self> {
        let bytes = InputFile::open(path)?.stamp.size.saturating_sub(start as u64) as usize;
        if !bytes.is_multiple_of(width) || count.is_some_and(|count| count != bytes / width) {
            let expected = count.map_or("a whole number of".into(), |count| format!("its header's {count}"));
            return Err(Error::input(format!(
                "{} has {bytes} bytes of ids, which is not {expected} ids of {width} bytes",
                path.display()
            ))
            .hint("the file may be truncated, or `dtype` may be wrong"));
        }
        Ok(Self { path: path.into(), start: start as u64, width, signed, count: bytes / width })
    }

    pub fn read(&self, range: Range<usize>) -> Result<Vec<i64>> {
        let mut bytes = vec![0; range.len() * self.width];
        InputFile::open(&self.path)?
            .read_exact_at(&mut bytes, self.start + (range.start * self.width) as u64)?;
        let sign_shift = if self.signed { 64 - 8 * self.width } else { 0 };
        Ok(bytes.chunks_exact(self.width).map(|id| from_le_bytes(id) << sign_shift >> sign_shift).collect())
    }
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
