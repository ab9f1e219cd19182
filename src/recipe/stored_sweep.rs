//! A sweep's `recipe.toml`: its layers merged, with its variables and axes, and paths that start at its folder.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde_json::json;
use toml::{Table, Value};

use super::schema::Node;
use super::scope::Address;
use super::variables::Computed;
use super::{axes, paths, template};
use crate::error::{FileContext, Result};
use crate::io::atomic;
use crate::io::text::read_text;
use crate::redact;
use crate::results::RECIPE;

/// The first line of the stored file, which distinguishes it from a user's own file of the same name.
pub(super) const HEADING: &str = "# The recipe of this sweep, as runner stored it.\n";
/// The variable that holds the results of the templates of paths.
const TABLES: &str = "stored_paths";

#[derive(Clone)]
pub struct SweepRecipe {
    values: Table,
    /// What each template that may give paths gave in the trials.
    results: BTreeMap<String, Vec<Computed>>,
}

/// A text without secrets and without the home folder, also where it is that folder itself.
fn private(text: &str) -> String {
    match redact::private(&format!("{text}/")).strip_suffix('/') {
        Some(shorter) if text.starts_with('/') => shorter.into(),
        _ => redact::private(text),
    }
}

/// The expression that reads a value.
fn reference(address: &Address) -> String {
    let each = address[1..].iter().map(|name| match name {
        _ if name.parse::<usize>().is_ok() => format!("[{name}]"),
        _ if name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') => format!(".{name}"),
        _ => format!("[{}]", json!(name)),
    });
    address[0].clone() + &String::from_iter(each)
}

impl SweepRecipe {
    pub(super) fn new(values: Table) -> Self {
        Self { values, results: BTreeMap::new() }
    }

    /// Records the paths that one trial's expressions gave.
    pub fn add(&mut self, computed: &[Computed]) {
        for own in computed.iter().filter(|own| own.node.is_some_and(paths::may_be_in)) {
            self.results.entry(own.template.clone()).or_default().push(own.clone());
        }
    }

    /// The path of the stored recipe of the sweep in `folder`, whether or not it exists yet.
    pub fn file(folder: &Path) -> PathBuf {
        let usual = folder.join(RECIPE);
        let is_foreign =
            usual.exists() && !read_text(&usual, 1 << 26).is_ok_and(|text| text.starts_with(HEADING));
        if is_foreign { folder.join("stored-recipe.toml") } else { usual }
    }

    /// `place` says how the file is to name an absolute path.
    pub fn write(&self, folder: &Path, place: &dyn Fn(&str) -> String) -> Result<()> {
        let place = |path: &str| place(&redact::url(path));
        let tables = RefCell::new(Table::new());
        let change = |text: &str, _| match template::is_template(text) {
            true => self.as_table_of_results(text, &place, &mut tables.borrow_mut()),
            false => template::escape(&place(text)),
        };
        let mut values = self.values.clone();
        paths::rewrite(Node::root(), &mut values, &change);
        if let Some(Value::Table(sweep)) = values.get_mut("sweep") {
            axes::rewrite(sweep, &change);
        }
        if !tables.borrow().is_empty()
            && let Value::Table(variables) = values.entry("vars").or_insert(Table::new().into())
        {
            variables.insert(TABLES.into(), tables.take().into());
        }
        // A variable that only a path read may be a secret.
        loop {
            let read = Vec::from_iter(values.values().flat_map(template::names));
            let Some(Value::Table(variables)) = values.get_mut("vars") else { break };
            if !drop_unread(variables, "vars", &read) {
                break;
            }
        }
        let mut values = Value::from(values);
        template::change_texts(&mut values, &private);
        atomic::write(&Self::file(folder), HEADING.to_owned() + &toml::to_string(&values).writing(folder)?)
    }

    /// A path expression may contain secrets, and would give other files from another folder. So it is stored
    /// as a lookup table of its results, indexed by those of its inputs that differ between the trials.
    fn as_table_of_results(&self, text: &str, place: &dyn Fn(&str) -> String, tables: &mut Table) -> String {
        // No trial reads it.
        let Some(trials) = self.results.get(text) else { return ".".into() };
        let value_at = |trial: &Computed, root: &Address| {
            trial.scope.view(root.clone()).map(|value| private(&value.to_string())).unwrap_or_default()
        };
        let mut roots = BTreeSet::from_iter(trials.iter().flat_map(|trial| &trial.roots));
        roots.retain(|root| !trials.iter().map(|trial| value_at(trial, root)).all_equal());
        // What is made of another path moves with that.
        if roots.iter().any(|root| trials[0].scope.node(root).is_some_and(paths::may_be_in)) {
            return text.into();
        }
        let results = BTreeMap::from_iter(trials.iter().map(|trial| {
            let mut value = trial.value.clone();
            if let Some(node) = trial.node {
                paths::rewrite_value(node, &mut value, &|path, _| place(path));
            }
            (roots.iter().map(|root| value_at(trial, root)).join(" "), value)
        }));
        let mut results = Value::Table(results.into_iter().collect());
        template::change_texts(&mut results, &template::escape);
        if let Some(Value::String(only)) = results.get("").filter(|_| roots.is_empty()) {
            return only.clone();
        }
        let name = format!("table_{}", self.results.keys().take_while(|other| *other != text).count());
        let keys = roots.iter().map(|root| format!("{} | default('')", reference(root))).join(", ");
        tables.insert(name.clone(), results);
        format!("${{vars.{TABLES}.{name}[[{keys}] | join(' ')]}}")
    }
}

/// Removes the variables that are not in `read`, and returns whether it removed any.
fn drop_unread(variables: &mut Table, path: &str, read: &[String]) -> bool {
    let mut has_dropped = false;
    variables.retain(|name, value| {
        let key = format!("{path}.{name}");
        let is_read = read.iter().any(|other| template::overlap(other, &key));
        has_dropped |= !is_read || value.as_table_mut().is_some_and(|inner| drop_unread(inner, &key, read));
        is_read
    });
    has_dropped
}
