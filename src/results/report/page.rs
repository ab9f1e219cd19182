//! Filling a page's template.

use std::path::Path;

use minijinja::{Environment, Value};

use crate::error::{FileContext, Result};
use crate::io::atomic;
use crate::results::standings::REPORT;

pub fn write(folder: &Path, page: &str, context: serde_json::Value) -> Result<()> {
    let path = folder.join(REPORT);
    let mut templates = Environment::new();
    templates.add_template("base.html", include_str!("base.html")).writing(&path)?;
    // minijinja escapes HTML because the template's name ends in `.html`.
    let text = templates.render_named_str(REPORT, page, Value::from(minijinja::value::Serde(context)));
    atomic::write(&path, text.writing(&path)?)
}

pub fn cells(table: &comfy_table::Table) -> Vec<Vec<String>> {
    table
        .header()
        .into_iter()
        .chain(table.row_iter())
        .map(|row| row.cell_iter().map(|cell| cell.content()).collect())
        .collect()
}
