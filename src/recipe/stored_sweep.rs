//! A sweep's `recipe.toml`: its layers merged, with its variables and axes, and paths that start at its folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::json;
use toml::{Table, Value};

use super::schema::Node;
use super::template::{self, Piece};
use super::variables::Computed;
use super::{axes, paths};
use crate::error::{FileContext, Result};
use crate::io::atomic;
use crate::io::text::read_text;
use crate::redact;
use crate::results::RECIPE;

/// It tells the file from a user's own of the same name.
const HEADING: &str = "# The recipe of this sweep, as runner stored it.\n";

#[derive(Clone)]
pub struct SweepRecipe {
    values: Table,
    /// What each template gave in the trials, by that result as text.
    results: BTreeMap<String, BTreeMap<String, Computed>>,
}

impl SweepRecipe {
    pub(super) fn new(values: Table) -> Self {
        Self { values, results: BTreeMap::new() }
    }

    /// Takes note of a trial.
    pub fn add(&mut self, computed: &[Computed]) {
        for own in computed.iter().filter(|own| own.node.is_some_and(paths::may_be_in)) {
            self.results
                .entry(own.template.clone())
                .or_default()
                .insert(redact::url(&own.plain), own.clone());
        }
    }

    /// Where the sweep in `folder` keeps it, or is to.
    pub fn file(folder: &Path) -> PathBuf {
        let usual = folder.join(RECIPE);
        let is_foreign =
            usual.exists() && !read_text(&usual, 1 << 26).is_ok_and(|text| text.starts_with(HEADING));
        if is_foreign { folder.join("stored-recipe.toml") } else { usual }
    }

    /// `place` says how the file is to name an absolute path.
    pub fn write(&self, folder: &Path, place: &dyn Fn(&str) -> String) -> Result<()> {
        let place = |path: &str| place(&redact::url(path));
        let change = |text: &str, _| match template::is_template(text) {
            true => self.moved(text, &place),
            false => template::escape(&place(text)),
        };
        let mut values = self.values.clone();
        paths::rewrite(Node::root(), &mut values, &change);
        if let Some(Value::Table(sweep)) = values.get_mut("sweep") {
            axes::rewrite(sweep, &change);
        }
        // A variable that only a URL's query read may be a secret.
        loop {
            let read = Vec::from_iter(values.values().flat_map(template::names));
            let Some(Value::Table(variables)) = values.get_mut("vars") else { break };
            if !drop_unread(variables, "vars", &read) {
                break;
            }
        }
        let mut values = Value::from(values);
        template::change_texts(&mut values, &redact::private);
        atomic::write(&Self::file(folder), HEADING.to_owned() + &toml::to_string(&values).writing(folder)?)
    }

    /// A template that gives the same files from another folder: with a path before it if that will do, and else
    /// through a table of its results.
    fn moved(&self, original: &str, place: &dyn Fn(&str) -> String) -> String {
        let text = redact::url(original);
        let Some(results) = self.results.get(original) else { return text };
        let moved = BTreeMap::from_iter(results.iter().map(|(plain, own)| {
            let mut value = own.value.clone();
            if let Some(node) = own.node {
                paths::rewrite_value(node, &mut value, &|path, _| place(path));
            }
            (plain, value)
        }));
        let starts =
            BTreeSet::from_iter(moved.iter().map(|(plain, value)| value.as_str()?.strip_suffix(*plain)));
        if let [Some(start)] = Vec::from_iter(starts)[..]
            && results.keys().all(|plain| !plain.starts_with(['/', '~']))
        {
            return template::escape(start) + &text;
        }
        let parts = template::pieces(&text).unwrap_or_default().into_iter().map(|piece| match piece {
            Piece::Text(text) => json!(text).to_string(),
            Piece::Expression(source, _) => format!("({source})"),
        });
        format!("${{ {}['' ~ {}] }}", json!(moved), Vec::from_iter(parts).join(" ~ "))
    }
}

/// Says whether it dropped any.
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
