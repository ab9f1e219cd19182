//! Rows of JSONL, JSON, CSV, TSV, Parquet and Arrow files, streamed.

use std::cell::Cell;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::ops::ControlFlow;
use std::path::Path;

use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde_json::Value;

use super::{DataFile, FileTypes, Row, arrow_rows, csv_rows, parquet_rows};
use crate::error::{Error, FileContext, Result};
use crate::io::text::{MAX_JSON_VALUES, count_values};
use crate::io::{InputFile, Store};

pub const EXTENSIONS: [&str; 7] = ["jsonl", "ndjson", "json", "csv", "tsv", "parquet", "arrow"];
pub const FILE_TYPES: FileTypes = FileTypes {
    extensions: &EXTENSIONS,
    advice: "name a JSONL, JSON, CSV, TSV, Parquet or Arrow file, or a folder of them",
};
const MAX_ROW_BYTES: usize = 64 << 20;
const TOO_LONG: &str = "a row is longer than the limit of 64 MiB";
const BUFFER_BYTES: usize = 1 << 16;

pub type Visit<'a> = dyn FnMut(Row) -> Result<ControlFlow<()>> + 'a;

/// Calls `visit` with each row of each file, until it breaks. Only `columns` are guaranteed to have their values.
pub fn read_rows(store: &Store, files: &[DataFile], columns: &[&str], visit: &mut Visit) -> Result<()> {
    read(store, files, columns, false, visit)
}

/// The same for a manifest of clips. One that is delimited by tabs or `|` has no quoting, like Common Voice's and LJ
/// Speech's. With `|` it may have no header, and then its first cell is the first of `columns`.
pub fn read_manifest(store: &Store, file: &DataFile, columns: &[&str], visit: &mut Visit) -> Result<()> {
    read(store, std::slice::from_ref(file), columns, true, visit)
}

fn read(
    store: &Store,
    files: &[DataFile],
    columns: &[&str],
    is_manifest: bool,
    visit: &mut Visit,
) -> Result<()> {
    for file in files {
        let since_row = &Cell::new(Size::default());
        // The first buffer is filled completely, since the layout is detected from it.
        let text = || {
            let mut rest = file.open_text(store)?;
            let mut start = Vec::new();
            rest.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut start).reading(file.name.as_ref())?;
            Ok::<_, Error>(BufReader::with_capacity(
                BUFFER_BYTES,
                RowSizeLimit { text: Cursor::new(start).chain(rest), since_row },
            ))
        };
        let binary = || InputFile::open(&file.fetch(store)?);
        let mut table = Table { name: &file.name, columns, visit, since_row, flow: None };
        match file.format().0.as_str() {
            "jsonl" | "ndjson" | "json" => table.json(text()?)?,
            "csv" | "tsv" => csv_rows::read(text()?, &file.name, columns, is_manifest, |place, row| {
                table.emit(place, row)
            })?,
            "parquet" => parquet_rows::read(&binary()?, &file.name, columns, |place, row| {
                table.emit_binary(place, row)
            })?,
            "arrow" => {
                arrow_rows::read(&binary()?, &file.name, columns, |place, row| table.emit_binary(place, row))?
            }
            _ => {
                return Err(Error::input(format!("the format of {} is not known", file.name))
                    .hint(format!("its name must end in .{}", EXTENSIONS.join(", ."))));
            }
        }
        if table.flow.ok_or_else(|| file.empty("rows"))?.is_break() {
            break;
        }
    }
    Ok(())
}

/// An error quotes the text at fault, which may be invisible or look valid, like Python's `NaN`.
fn parse_line(line: &[u8], place: &str) -> Result<Value> {
    serde_json::from_slice(line).map_err(|error| {
        let mut message = format!("{place}: {}", error.to_string().replace(" at line 1 ", " at "));
        if let Some(rest) = line.get(error.column().saturating_sub(1)..).filter(|_| !error.is_eof()) {
            let excerpt: String = String::from_utf8_lossy(rest).chars().take(16).collect();
            message += &format!(", near {excerpt:?}");
        }
        Error::input(message)
            .hint("each line must be one JSON object in UTF-8, or the whole file one array of them")
    })
}

/// Whether it has the default layout of pandas' `to_json`: `{"column": {"0": ..., "1": ...}}`.
fn is_data_frame(value: &Value) -> bool {
    let is_column = |column: &Value| {
        column
            .as_object()
            .is_some_and(|cells| !cells.is_empty() && cells.keys().all(|index| index.parse::<u64>().is_ok()))
    };
    value.as_object().is_some_and(|columns| !columns.is_empty() && columns.values().all(is_column))
}

#[derive(Clone, Copy, Default)]
struct Size {
    bytes: usize,
    values: usize,
}

/// A reader that fails once too much has been read since the last row.
struct RowSizeLimit<'a, R> {
    text: R,
    since_row: &'a Cell<Size>,
}

impl<R: Read> Read for RowSizeLimit<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let Size { bytes, values } = self.since_row.get();
        if bytes > MAX_ROW_BYTES {
            return Err(std::io::Error::other(TOO_LONG));
        } else if values > MAX_JSON_VALUES {
            return Err(std::io::Error::other("a row has more than the limit of 4,000,000 values"));
        }
        let count = self.text.read(buffer)?;
        self.since_row.set(Size { bytes: bytes + count, values: values + count_values(&buffer[..count]) });
        Ok(count)
    }
}

struct Table<'a, 'b> {
    name: &'a str,
    columns: &'a [&'a str],
    since_row: &'a Cell<Size>,
    visit: &'a mut Visit<'b>,
    /// What `visit` returned for the last row.
    flow: Option<ControlFlow<()>>,
}

impl Table<'_, '_> {
    fn path(&self) -> &Path {
        Path::new(self.name)
    }

    /// Passes a row to `visit`, and returns whether to continue.
    fn emit(&mut self, place: String, value: Value) -> Result<bool> {
        let Value::Object(fields) = value else {
            return Err(Error::input(format!("{place}: the row is not an object"))
                .hint(r#"a row looks like {"column": ...}"#));
        };
        self.since_row.take();
        let mut row = Row { place, fields };
        row.add_nested_columns(self.columns);
        Ok(self.flow.insert((self.visit)(row)?).is_continue())
    }

    /// Reads one JSON array, or one object per line. Either may have either extension.
    fn json(&mut self, mut text: impl BufRead) -> Result<()> {
        if text.fill_buf().reading(self.path())?.trim_ascii_start().starts_with(b"[") {
            return self.json_array(text);
        }
        let mut line = Vec::new();
        for number in 1.. {
            line.clear();
            let place = format!("{}:{number}", self.name);
            if text.read_until(b'\n', &mut line).reading(Path::new(&place))? == 0 {
                break;
            } else if line.trim_ascii().is_empty() {
                continue;
            }
            let value = parse_line(line.trim_ascii_end(), &place)?;
            if number == 1
                && is_data_frame(&value)
                && text.fill_buf().reading(self.path())?.trim_ascii().is_empty()
            {
                return Err(Error::input(format!("{} holds a table by columns, not by rows", self.name))
                    .hint("in pandas, save it with `to_json(path, orient=\"records\", lines=True)`"));
            }
            if !self.emit(place, value)? {
                break;
            }
        }
        Ok(())
    }

    fn json_array(&mut self, text: impl Read) -> Result<()> {
        struct Each<F>(F);

        impl<'de, F: FnMut(usize, Value) -> bool> Visitor<'de> for Each<F> {
            type Value = ();

            fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str("an array of rows")
            }

            fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
                let mut number = 0;
                while let Some(item) = items.next_element()? {
                    number += 1;
                    if !(self.0)(number, item) {
                        return Err(de::Error::custom("left early"));
                    }
                }
                Ok(())
            }
        }

        let mut parser = serde_json::Deserializer::from_reader(text);
        let mut more = Ok(true);
        let parsed = parser.deserialize_seq(Each(|number, item| {
            more = self.emit(format!("{}, row {number}", self.name), item);
            matches!(more, Ok(true))
        }));
        if more? { parsed.and_then(|()| parser.end()).reading(self.path()) } else { Ok(()) }
    }

    /// For Parquet and Arrow rows, which do not pass through `RowSizeLimit`.
    fn emit_binary(&mut self, place: String, row: Value) -> Result<bool> {
        let is_long = |cell: &Value| cell.as_str().is_some_and(|text| text.len() > MAX_ROW_BYTES);
        if row.as_object().is_some_and(|cells| cells.values().any(is_long)) {
            return Err(Error::input(format!("{place}: {TOO_LONG}")));
        }
        self.emit(place, row)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::data::DataPath;
    use crate::data::search::Search;
    use crate::testing::fixture;

    const COLUMNS: [&str; 6] = ["q", "a", "prompt", "response", "question", "answer"];

    fn rows(path: &Path) -> Result<Vec<Value>> {
        let store = Store::temporary().0;
        let mut rows = Vec::new();
        let files =
            DataPath::One(path.to_string_lossy().into()).resolve(&store, None, &Search::all(&FILE_TYPES))?;
        read_rows(&store, &files, &COLUMNS, &mut |row| {
            rows.push(row.fields.into());
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(rows)
    }

    fn saved(name: &str, bytes: impl AsRef<[u8]>) -> Result<Vec<Value>> {
        let folder = tempfile::Builder::new().prefix("a [b] ").tempdir().unwrap();
        std::fs::write(folder.path().join(name), bytes).unwrap();
        rows(folder.path())
    }

    #[test]
    fn every_format_gives_the_same_rows() {
        assert_eq!(rows(&fixture("chat/rows.parquet")).unwrap(), rows(&fixture("chat/rows.jsonl")).unwrap());
        let lines = "{\"q\": \"é, \\\"x\\\"\", \"a\": \"1\"}\n{\"q\": \"two\\nlines\", \"a\": \"2\"}\n";
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(lines.as_bytes()).unwrap();
        let utf16: Vec<u8> = format!("\u{feff}{lines}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let clean = saved("a.jsonl", lines).unwrap();
        assert_eq!(clean.len(), 2);
        for (name, bytes) in [
            ("A.JSONL", format!("\u{feff}\r\n{}", lines.replace('\n', "\r\n\r\n")).into_bytes()),
            ("a.jsonl.gz", gzip.finish().unwrap()),
            ("utf16.jsonl", utf16),
            ("lines.json", lines.into()),
            ("a.json", format!("\n\n     [{}]", lines.trim().replace('\n', ",\n")).into_bytes()),
            ("a.csv", "\u{feff}q,a\r\n\"é, \"\"x\"\"\",1\r\n,\r\n\"two\r\nlines\",2".into()),
            ("semicolons.csv", "q; a\n\"é, \"\"x\"\"\";1\n\"two\nlines\";2\n".into()),
            ("a.tsv", "q\ta\n\"é, \"\"x\"\"\"\t1\n\"two\nlines\"\t2\n".into()),
        ] {
            assert_eq!(saved(name, bytes).unwrap(), clean, "{name}");
        }
    }

    #[test]
    fn a_header_may_repeat_or_contain_a_delimiter() {
        for (name, text) in [
            ("appended.csv", "q,a\nx, y\nq,a\nx, y\n"),
            ("joined.csv", "\u{feff}\"q\",\"a\"\nx, y\n\u{feff}\"q\",\"a\"\nx, y\n"),
            ("quoted.csv", "q,a,\"notes, if any\"\nx, y,\nx, y,\n"),
            ("semicolons.csv", "q;a;notes, if any\nx; y;\nx; y;\n"),
            ("a.tsv", "q\ta\tnotes, if any, or not\nx\t y\t\nx\t y\t\n"),
        ] {
            let rows = saved(name, text).unwrap();
            assert!(
                rows.len() == 2 && rows.iter().all(|row| row["q"] == "x" && row["a"] == " y"),
                "{name}: {rows:?}"
            );
        }
        assert_eq!(saved("one_column.csv", "q\nx\nq\n").unwrap().len(), 2);
    }

    #[test]
    fn text_that_arrow_holds_as_bytes_is_text() {
        let column: arrow_array::ArrayRef =
            std::sync::Arc::new(arrow_array::BinaryArray::from_vec(vec!["Café".as_bytes()]));
        let batch = arrow_array::RecordBatch::try_from_iter([("q", column)]).unwrap();
        let mut file = arrow_ipc::writer::StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
        file.write(&batch).unwrap();
        assert_eq!(
            saved("a.arrow", file.into_inner().unwrap()).unwrap(),
            [serde_json::json!({ "q": "Café" })]
        );
    }

    #[test]
    fn text_that_parquet_holds_as_bytes_is_text() {
        let schema =
            parquet::schema::parser::parse_message_type("message rows { required binary q; }").unwrap();
        let mut file =
            parquet::file::writer::SerializedFileWriter::new(Vec::new(), schema.into(), Default::default())
                .unwrap();
        let mut group = file.next_row_group().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        column
            .typed::<parquet::data_type::ByteArrayType>()
            .write_batch(&["Café".into()], None, None)
            .unwrap();
        column.close().and_then(|()| group.close()).unwrap();
        assert_eq!(
            saved("a.parquet", file.into_inner().unwrap()).unwrap(),
            [serde_json::json!({ "q": "Café" })]
        );
    }

    #[test]
    fn a_bad_row_is_named() {
        for (name, bytes, place) in [
            ("a.jsonl", &b"{}\n\n{\"q\": }\n"[..], "a.jsonl:3"),
            ("a.jsonl", b"{}\n{\"q\": \"\xe9\"}\n", "a.jsonl:2"),
            ("a.jsonl", b"{\"q\": NaN}\n", "near \"NaN}\""),
            ("a.json", b"{\"q\":{\"0\":\"x\",\"1\":\"y\"}}", "by columns"),
            ("a.json", b"[{}, 7]", "a.json, row 2"),
            ("a.json", b"[{},\n{}", "line 2"),
            ("a.csv", b"q,a\n1,2\n1,2,3\n", "a.csv:3"),
            ("a.csv", b"q,a\n1,\"2\n3,4\n", "a.csv: line 2: a quote is never closed"),
            ("a.tsv", b"q\ta\n1\t2\n\"Hello\" she said\t3\n", "a.tsv: line 3: a cell continues"),
            ("a.csv", b"q,a,q\n1,2,3\n", "two columns are named `q`"),
            ("a.csv", b"q, a\n1, \"2\"\n", "a.csv:2: a quote follows a space"),
            ("a.parquet", b"not parquet", "a.parquet"),
        ] {
            let message = saved(name, bytes).unwrap_err().to_string();
            assert!(message.contains(place), "{message}");
        }
    }
}
