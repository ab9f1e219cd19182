//! The rows of a Parquet file as JSON, decoding only the columns that are needed.

use std::path::Path;

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::Type;
use serde_json::Value;

use crate::error::{FileContext, Result};
use crate::io::InputFile;

/// The rows of a column that are decoded at a time. Each may be large.
const BATCH_ROWS: usize = 16;

/// Gives each row and its place, while `give` wants more. Other columns are null, so that messages can name them.
pub fn read(
    file: &InputFile,
    name: &str,
    columns: &[&str],
    mut give: impl FnMut(String, Value) -> Result<bool>,
) -> Result<()> {
    let path = Path::new(name);
    let reader = SerializedFileReader::new(file.raw()?).reading(path)?;
    let schema = reader.metadata().file_metadata().schema();
    let blank: Value = schema.get_fields().iter().map(|field| (field.name(), Value::Null)).collect();
    let mut needed = schema.get_fields().to_vec();
    needed.retain(|field| columns.iter().any(|column| column.eq_ignore_ascii_case(field.name())));
    if needed.is_empty() {
        // Its reader says which column it misses.
        return give(format!("{name}, row 1"), blank).map(drop);
    }
    let projection = Type::group_type_builder(schema.name()).with_fields(needed).build().reading(path)?;
    let rows = reader.get_row_iter(Some(projection)).reading(path)?.with_batch_size(BATCH_ROWS);
    for (number, row) in (1..).zip(rows) {
        file.check()?;
        let place = format!("{name}, row {number}");
        let mut value = blank.clone();
        for (column, field) in row.reading(Path::new(&place))?.get_column_iter() {
            value[column] = json(field);
        }
        if !give(place, value)? {
            break;
        }
    }
    Ok(())
}

/// Some writers store text as plain bytes, which Parquet's own conversion would give as base64.
fn json(field: &Field) -> Value {
    match field {
        Field::Bytes(bytes) => bytes.as_utf8().ok().into(),
        Field::Group(row) => row.get_column_iter().map(|(name, field)| (name, json(field))).collect(),
        Field::ListInternal(list) => list.elements().iter().map(json).collect(),
        other => other.to_json_value(),
    }
}
