//! The rows of a Parquet file as JSON, decoding only the columns that are needed.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use parquet::basic::ConvertedType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::Type;
use serde_json::Value;

use super::row::is_read;
use crate::error::{Error, FileContext, Result};
use crate::io::InputFile;

/// The rows of a column that are decoded at a time. Each may be large.
const BATCH_ROWS: usize = 16;

/// Passes each row and its location to `emit`, until that returns false. Columns that were not asked for are null, so
/// that errors can still list them.
pub fn read(
    file: &InputFile,
    name: &str,
    columns: &[&str],
    mut emit: impl FnMut(String, Value) -> Result<bool>,
) -> Result<()> {
    let path = Path::new(name);
    let reader = SerializedFileReader::new(file.raw()?).reading(path)?;
    let schema = reader.metadata().file_metadata().schema();
    let blank: Value = schema.get_fields().iter().map(|field| (field.name(), Value::Null)).collect();
    let mut needed = schema.get_fields().to_vec();
    needed.retain(|field| is_read(field.name(), columns));
    if needed.is_empty() {
        // The data kind's reader reports which column is missing.
        return emit(format!("{name}, row 1"), blank).map(drop);
    }
    let leaves = reader.metadata().file_metadata().schema_descr().columns().iter();
    let json_leaves = leaves.filter(|leaf| leaf.converted_type() == ConvertedType::JSON);
    let json_paths = Vec::from_iter(
        json_leaves
            .map(|leaf| leaf.path().parts().iter().fold(String::new(), |path, name| inside(&path, name))),
    );
    let projection = Type::group_type_builder(schema.name()).with_fields(needed).build().reading(path)?;
    // The crate panics on some damaged pages.
    let damaged = |_| Error::input(format!("{name} is damaged")).hint("copy or download it again");
    let rows = catch_unwind(AssertUnwindSafe(|| reader.get_row_iter(Some(projection)))).map_err(damaged)?;
    let mut rows = rows.reading(path)?.with_batch_size(BATCH_ROWS);
    for number in 1.. {
        let Some(row) = catch_unwind(AssertUnwindSafe(|| rows.next())).map_err(damaged)? else { break };
        file.check()?;
        let place = format!("{name}, row {number}");
        let mut value = blank.clone();
        for (column, field) in row.reading(Path::new(&place))?.get_column_iter() {
            value[column] = json(field, &inside("", column), &json_paths);
        }
        if !emit(place, value)? {
            break;
        }
    }
    Ok(())
}

/// The path of a field, without the names that only wrap a list's items.
fn inside(path: &str, name: &str) -> String {
    if ["list", "element", "item"].contains(&name) { path.into() } else { format!("{path}.{name}") }
}

/// Parses the strings at `json_paths`. A struct has the keys of all rows, so its null fields are omitted.
fn json(field: &Field, path: &str, json_paths: &[String]) -> Value {
    match field {
        Field::Str(text) if json_paths.iter().any(|json_path| json_path == path) => {
            serde_json::from_str(text).unwrap_or_else(|_| text.as_str().into())
        }
        // Some writers store text as plain bytes, which Parquet's own conversion would give as base64.
        Field::Bytes(bytes) => bytes.as_utf8().ok().into(),
        Field::Group(row) => {
            let present = row.get_column_iter().filter(|(_, field)| **field != Field::Null);
            present.map(|(name, field)| (name, json(field, &inside(path, name), json_paths))).collect()
        }
        Field::ListInternal(list) => {
            list.elements().iter().map(|item| json(item, path, json_paths)).collect()
        }
        other => other.to_json_value(),
    }
}
