//! The rows of an Arrow file as JSON, such as those in a folder of `save_to_disk`.

use std::io::BufReader;
use std::path::Path;

use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{DataType, Field};
use serde_json::Value;

use super::row::is_read;
use crate::error::{FileContext, Result};
use crate::io::InputFile;

/// The rows that are turned into JSON at a time. Each may be large.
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
    let mut magic = [0; 6];
    let reader: Box<dyn RecordBatchReader> = match file.read_exact_at(&mut magic, 0) {
        Ok(()) if magic == *b"ARROW1" => {
            Box::new(FileReader::try_new_buffered(file.raw()?, None).reading(path)?)
        }
        _ => Box::new(StreamReader::try_new(BufReader::new(file.raw()?), None).reading(path)?),
    };
    let schema = reader.schema();
    let fields = schema.fields();
    let blank: Value = fields.iter().map(|field| (field.name(), Value::Null)).collect();
    let needed = Vec::from_iter((0..fields.len()).filter(|&index| is_read(fields[index].name(), columns)));
    let mut number = 0;
    for batch in reader {
        file.check()?;
        let batch = batch.and_then(|batch| batch.project(&needed)).reading(path)?;
        for start in (0..batch.num_rows()).step_by(BATCH_ROWS) {
            for mut row in as_json(&batch.slice(start, BATCH_ROWS.min(batch.num_rows() - start)), path)? {
                let mut value = blank.clone();
                for field in needed.iter().map(|&index| &fields[index]) {
                    value[field.name()] = row[field.name()].take();
                    decode_fields(&mut value[field.name()], field);
                }
                number += 1;
                if !emit(format!("{name}, row {number}"), value)? {
                    return Ok(());
                }
            }
        }
    }
    Ok(())
}

/// Arrow pads each struct with null fields for the keys of all other rows. The JSON writer omits those.
fn as_json(batch: &RecordBatch, path: &Path) -> Result<Vec<Value>> {
    let mut writer = arrow_json::ArrayWriter::new(Vec::new());
    writer.write(batch).and_then(|()| writer.finish()).reading(path)?;
    serde_json::from_slice(&writer.into_inner()).reading(path)
}

/// Parses JSON columns, and reads binary columns as text.
fn decode_fields(value: &mut Value, field: &Field) {
    match (field.data_type(), value) {
        (
            DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _),
            Value::Array(items),
        ) => {
            items.iter_mut().for_each(|inner| decode_fields(inner, item));
        }
        (DataType::Struct(fields), value) => {
            for field in fields {
                if let Some(inner) = value.get_mut(field.name()) {
                    decode_fields(inner, field);
                }
            }
        }
        (_, value) if field.extension_type_name() == Some("arrow.json") => {
            if let Some(parsed) = value.as_str().and_then(|text| serde_json::from_str(text).ok()) {
                *value = parsed;
            }
        }
        // The JSON writer gives bytes in hexadecimal.
        (data_type, value) if is_binary(data_type) => {
            *value =
                value.as_str().and_then(|digits| String::from_utf8(hex::decode(digits).ok()?).ok()).into();
        }
        _ => {}
    }
}

fn is_binary(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_binary(values),
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView | DataType::FixedSizeBinary(_) => {
            true
        }
        _ => false,
    }
}
