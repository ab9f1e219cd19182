//! A Parquet file with clips inside: a binary column, or the struct of `bytes` and `path` that `datasets` writes.

use std::fs::File;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use parquet::basic::{ConvertedType, Type};
use parquet::column::reader::get_typed_column_reader;
use parquet::data_type::ByteArrayType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor};

use super::Audio;
use crate::data::DataFile;
use crate::error::{Error, FileContext, Result};
use crate::io::{InputFile, Store};

/// Called with the row group, the row's index in the file, and its clip, or `None` if that is null.
type Visit<'a> = dyn FnMut(usize, usize, Option<&[u8]>) -> ControlFlow<()> + 'a;

/// It keeps no file open, since a dataset may have thousands of shards.
pub struct Shard {
    /// Its path or URL.
    name: String,
    path: PathBuf,
    /// The index of the clips among the leaf columns.
    column: usize,
}

pub fn is_parquet(file: &DataFile) -> bool {
    file.format().0 == "parquet"
}

/// The number of rows, from the footer.
pub fn count_rows(path: &Path) -> Option<usize> {
    open_reader(&InputFile::open(path).ok()?, "").ok()?.metadata().file_metadata().num_rows().try_into().ok()
}

impl Shard {
    /// Downloads the file if need be.
    pub fn open(store: &Store, file: &DataFile, config: &Audio) -> Result<Self> {
        let path = file.fetch(store)?;
        let reader = open_reader(&InputFile::open(&path)?, &file.name)?;
        let schema = reader.metadata().file_metadata().schema_descr();
        let columns = column_names(schema);
        let name = config.column(&columns).map_err(|error| error.within(&file.name))?;
        let column = binary_column(schema, name).ok_or_else(|| {
            Error::input(format!("{} has no column `{name}` with the bytes of audio files", file.name)).hint(format!(
                "set `data.audio_column` to the one of `{}` that has them; a Parquet file of paths must be local",
                columns.join("`, `")
            ))
        })?;
        Ok(Self { name: file.name.clone(), path, column })
    }

    /// Whether a local file holds clips, rather than their paths. The schema alone does not tell: `datasets`
    /// leaves `bytes` null beside a real `path`, and some writers store text as plain bytes.
    pub fn holds_clips(store: &Store, file: &DataFile, config: &Audio) -> Result<bool> {
        // Any other file is read as a manifest, whose reader reports what is wrong with it.
        let Ok(shard) = Self::open(store, file, config) else { return Ok(false) };
        let is_text = |bytes: &[u8]| str::from_utf8(bytes).is_ok_and(|text| !text.contains('\0'));
        let flow = shard.scan(store, None, &mut |_, _, clip| match clip.is_none_or(is_text) {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(()),
        })?;
        Ok(flow.is_break())
    }

    /// The name of the clip in this row, for messages.
    pub fn row_name(&self, row: usize) -> String {
        format!("{}, row {}", self.name, row + 1)
    }

    /// Calls `visit` with the rows of one row group, or of all, until it breaks. Only one page of the clips' column is
    /// in memory at a time.
    pub fn scan(
        &self,
        store: &Store,
        only_group: Option<usize>,
        visit: &mut Visit,
    ) -> Result<ControlFlow<()>> {
        let name = Path::new(&self.name);
        let file = InputFile::open(&self.path)?;
        let reader = open_reader(&file, &self.name)?;
        let schema = reader.metadata().file_metadata().schema_descr();
        if !schema.columns().get(self.column).is_some_and(is_binary) {
            return Err(Error::failed(format!("{} has changed since it was opened", self.name)));
        }
        let mut first_row = 0usize;
        for (group, metadata) in reader.metadata().row_groups().iter().enumerate() {
            let count = usize::try_from(metadata.num_rows()).reading(name)?;
            let rows = first_row..first_row.saturating_add(count);
            first_row = rows.end;
            if only_group.is_some_and(|only| only != group) {
                continue;
            }
            let column = reader.get_row_group(group).and_then(|group| group.get_column_reader(self.column));
            let mut column = get_typed_column_reader::<ByteArrayType>(column.reading(name)?);
            for row in rows {
                store.monitor.check_stop()?;
                let mut values = Vec::new();
                let read = column.read_records(1, Some(&mut Vec::new()), None, &mut values);
                file.check()?;
                if read.reading(Path::new(&self.row_name(row)))?.0 == 0 {
                    return Err(Error::input(format!(
                        "{}: the clips' column ends early",
                        self.row_name(row)
                    ))
                    .hint("the file is damaged; copy or download it again"));
                }
                if visit(group, row, values.first().map(|value| value.data())).is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}

fn open_reader(file: &InputFile, name: &str) -> Result<SerializedFileReader<File>> {
    SerializedFileReader::new(file.raw()?).reading(Path::new(name))
}

fn column_names(schema: &SchemaDescriptor) -> Vec<&str> {
    schema.root_schema().get_fields().iter().map(|field| field.name()).collect()
}

/// Whether each row has at most one value, of bytes that are not marked as text.
fn is_binary(leaf: &ColumnDescPtr) -> bool {
    leaf.physical_type() == Type::BYTE_ARRAY
        && leaf.converted_type() == ConvertedType::NONE
        && leaf.max_rep_level() == 0
}

/// The leaf column `name` or `name.bytes`. An exact match is preferred to a case-insensitive one.
fn binary_column(schema: &SchemaDescriptor, name: &str) -> Option<usize> {
    let names = [name.to_owned(), format!("{name}.bytes")];
    let find = |same: fn(&str, &str) -> bool| {
        let is_named = |leaf: &ColumnDescPtr| names.iter().any(|name| same(name, &leaf.path().string()));
        schema.columns().iter().position(|leaf| is_binary(leaf) && is_named(leaf))
    };
    find(|a, b| a == b).or_else(|| find(str::eq_ignore_ascii_case))
}
