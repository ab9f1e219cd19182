//! The rows of a CSV or TSV file as JSON.

use std::collections::HashSet;
use std::io::{BufRead, Read};
use std::path::Path;

use serde_json::Value;

use super::quotes::QuoteChecker;
use super::row::is_read;
use crate::error::{Error, FileContext, Result};

const DELIMITERS: [u8; 4] = *b",;\t|";

struct Dialect {
    delimiter: u8,
    has_quoting: bool,
    has_header: bool,
    /// Set if the header has a space after a delimiter. Such a space is then not part of any cell.
    is_spaced: bool,
}

impl Dialect {
    /// Detects it from the file's first line, since spreadsheets choose the delimiter by locale.
    fn detect(first_line: &[u8], name: &str, columns: &[&str], is_manifest: bool) -> Self {
        let first_delimiter = first_line.iter().find(|byte| DELIMITERS.contains(byte));
        let is_piped_manifest = is_manifest && first_delimiter == Some(&b'|');
        let sniffed = csv_nose::Sniffer::new().sniff_bytes(first_line).map(|found| found.dialect.delimiter);
        let likeliest = match sniffed {
            _ if is_piped_manifest => b'|',
            Ok(found) if DELIMITERS.contains(&found) && first_line.contains(&found) => found,
            _ if name.to_lowercase().contains(".tsv") => b'\t',
            _ => b',',
        };
        let header = String::from_utf8_lossy(first_line);
        let names_a_column =
            |delimiter: &u8| header.split(char::from(*delimiter)).any(|cell| is_read(cell.trim(), columns));
        // A column's name may contain another delimiter, as in `prompt;notes, if any`.
        let is_quoted = header.contains('"');
        let delimiter = match is_piped_manifest || is_quoted || names_a_column(&likeliest) {
            true => likeliest,
            false => DELIMITERS.into_iter().find(names_a_column).unwrap_or(likeliest),
        };
        let is_tabbed_manifest = is_manifest && delimiter == b'\t';
        let mut outside_quotes = first_line.split(|byte| *byte == b'"').step_by(2);
        Self {
            delimiter,
            has_quoting: !is_piped_manifest && !is_tabbed_manifest,
            has_header: !is_piped_manifest || names_a_column(&delimiter),
            is_spaced: outside_quotes.any(|part| part.windows(2).any(|pair| pair == [delimiter, b' '])),
        }
    }

    /// Some programs quote every cell, even in a format that has no quoting.
    fn unquoted<'a>(&self, cell: &'a str) -> &'a str {
        if self.has_quoting {
            return cell;
        }
        cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(cell)
    }

    /// The text of the cell in column `index`.
    fn cell_text(&self, index: usize, mut cell: &str) -> String {
        if self.is_spaced && index > 0 {
            cell = cell.strip_prefix(' ').unwrap_or(cell);
        }
        self.unquoted(cell).replace("\r\n", "\n")
    }
}

/// Joining files with `cat`, or appending to one with pandas, repeats the header. With a single column, such a line
/// could as well be data.
fn repeats_header(record: &csv::StringRecord, header: &csv::StringRecord) -> bool {
    let names = record.iter().map(|cell| cell.trim_matches(['\u{feff}', '"', ' ']));
    header.len() > 1 && names.eq(header)
}

/// Passes each row and its location to `emit`, until that returns false. The first line must be in `text`'s buffer.
pub fn read(
    mut text: impl BufRead,
    name: &str,
    columns: &[&str],
    is_manifest: bool,
    mut emit: impl FnMut(String, Value) -> Result<bool>,
) -> Result<()> {
    let path = Path::new(name);
    let start = text.fill_buf().reading(path)?.trim_ascii_start();
    let first_line = start.split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
    let dialect = Dialect::detect(first_line, name, columns, is_manifest);
    let Dialect { delimiter, has_quoting, has_header, is_spaced } = dialect;
    let text: Box<dyn Read> =
        if has_quoting { Box::new(QuoteChecker::new(text, delimiter)) } else { Box::new(text) };
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .trim(csv::Trim::Headers)
        .flexible(true)
        .quoting(has_quoting)
        .has_headers(has_header)
        .from_reader(text);
    let unreadable = |error: Error| error.hint("save the file as CSV in UTF-8");
    let header: csv::StringRecord = if has_header {
        reader
            .headers()
            .reading(path)
            .map_err(unreadable)?
            .iter()
            .map(|cell| dialect.unquoted(cell))
            .collect()
    } else {
        columns.iter().take(1).collect()
    };
    let mut seen = HashSet::new();
    if let Some(twice) = header.iter().find(|column| !column.is_empty() && !seen.insert(*column)) {
        return Err(Error::input(format!("{name}:1: two columns are named `{twice}`")).hint("rename one"));
    }
    for record in reader.records() {
        let record = record.reading(path).map_err(unreadable)?;
        let place = format!("{name}:{}", record.position().map_or(0, csv::Position::line));
        if record.iter().all(|cell| cell.trim().is_empty()) || repeats_header(&record, &header) {
            continue;
        }
        if has_quoting && is_spaced && record.iter().any(|cell| cell.starts_with(" \"")) {
            let message = format!("{place}: a quote follows a space, so it may or may not enclose the cell");
            return Err(Error::input(message).hint("remove the spaces after the delimiters"));
        }
        if has_header && record.iter().skip(header.len()).any(|cell| !cell.is_empty()) {
            let message = format!("{place}: {} cells under {} column names", record.len(), header.len());
            return Err(Error::input(message).hint(
                "the first line must name the columns, and a cell that holds the delimiter needs quotes",
            ));
        }
        let cells = record.iter().enumerate().map(|(index, cell)| dialect.cell_text(index, cell));
        if !emit(place, header.iter().zip(cells).collect())? {
            break;
        }
    }
    Ok(())
}
