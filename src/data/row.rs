//! One row of a table, whatever its file's format.

use std::borrow::Cow;

use serde_json::{Map, Value};

use crate::error::{Error, Result, suggest};

#[derive(Debug, Clone, PartialEq)]
pub struct Row {
    /// Its file and line, for messages.
    pub place: String,
    pub fields: Map<String, Value>,
}

/// A value's approximate size in bytes.
pub(super) fn memory(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(memory).sum(),
            Value::Object(fields) => fields.iter().map(|(name, field)| name.len() + memory(field)).sum(),
            _ => 0,
        }
}

/// Whether a file's column is one of `columns`, or the start of a dotted one.
pub(super) fn is_read(name: &str, columns: &[&str]) -> bool {
    columns.iter().any(|column| {
        let root = column.split_once('.').map_or(*column, |(root, _)| root);
        column.eq_ignore_ascii_case(name) || root.eq_ignore_ascii_case(name)
    })
}

/// The value at a dotted path. Strings along the path are parsed as JSON, and a number indexes a list.
fn at_path(value: &Value, path: &str) -> Option<Value> {
    let (name, rest) = path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
    let inner = match value {
        Value::String(text) => return at_path(&serde_json::from_str(text).ok()?, path),
        Value::Array(items) => items.get(name.parse::<usize>().ok()?)?,
        _ => value.get(name)?,
    };
    rest.map_or_else(|| Some(inner.clone()), |rest| at_path(inner, rest))
}

impl Row {
    /// For each of `columns` that is a dotted path into another column, adds that nested value as a column.
    pub(super) fn add_nested_columns(&mut self, columns: &[&str]) {
        for column in columns {
            let dotted = column.split_once('.').filter(|_| self.cell(column).is_none());
            if let Some(value) = dotted.and_then(|(name, path)| at_path(self.cell(name)?, path)) {
                self.fields.insert((*column).into(), value);
            }
        }
    }

    /// Its approximate size in bytes.
    pub fn memory(&self) -> usize {
        self.place.len() + self.fields.values().map(memory).sum::<usize>()
    }

    /// The column of this name, or else the one that differs from it only in letter case.
    pub fn cell(&self, column: &str) -> Option<&Value> {
        let mut alike = self.fields.iter().filter(|(name, _)| name.eq_ignore_ascii_case(column));
        self.fields
            .get(column)
            .or_else(|| alike.next().filter(|_| alike.next().is_none()).map(|(_, value)| value))
    }

    /// A column that is there and not null.
    pub fn find(&self, column: &str) -> Option<&Value> {
        self.cell(column).filter(|value| !value.is_null())
    }

    pub fn get(&self, column: &str) -> Result<&Value> {
        self.find(column).ok_or_else(|| match self.cell(column).is_some() {
            true => Error::input(format!("`{column}` is null")).hint("fill it in, or remove the row"),
            false => {
                Error::input(format!("the row has no `{column}`")).hint(suggest(column, self.fields.keys()))
            }
        })
    }

    pub fn text(&self, column: &str) -> Result<String> {
        match self.get(column)? {
            Value::String(text) if text.trim().is_empty() => {
                Err(Error::input(format!("`{column}` is empty")).hint("fill it in, or remove the row"))
            }
            Value::String(text) => Ok(text.clone()),
            value @ (Value::Number(_) | Value::Bool(_)) => Ok(value.to_string()),
            _ => Err(Error::input(format!("`{column}` is not text"))),
        }
    }

    /// A list, which a CSV cell holds as JSON.
    pub fn list(&self, column: &str) -> Result<Cow<'_, [Value]>> {
        let not_a_list = |why: String| Error::input(format!("`{column}` is not a list{why}"));
        match self.get(column)? {
            Value::Array(items) => Ok(items.into()),
            Value::String(text) => serde_json::from_str::<Vec<Value>>(text)
                .map(Cow::from)
                .map_err(|error| {
 not_a_list(format!(" in JSON: {error}")).hint("write the cell with `json.dumps`, or save the table as JSONL or Parquet, which keep lists")
 }),
            _ => Err(not_a_list(String::new())),
        }
    }
}
