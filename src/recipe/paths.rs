//! Paths in recipes: absolute while in memory, and relative to the file that holds them on disk.

use std::path::{Component, Path};

use toml::{Table, Value};

use super::schema::Node;
use super::template::is_template;
use crate::io::Source;
use crate::redact;

/// Replaces every path and source by `change(text, is_source)`, and so every template that may give some.
pub fn rewrite(node: Node, table: &mut Table, change: &dyn Fn(&str, bool) -> String) {
    for (name, value) in table.iter_mut() {
        if let Some(child) = node.key(name, None) {
            rewrite_value(child, value, change);
        }
    }
}

pub fn rewrite_value(node: Node, value: &mut Value, change: &dyn Fn(&str, bool) -> String) {
    match value {
        Value::Table(inner) => rewrite(node, inner, change),
        Value::Array(items) => {
            items.iter_mut().for_each(|item| rewrite_value(node.tables().unwrap_or(node), item, change));
        }
        Value::String(text) if may_be_in(node) && (!node.has_keys() || is_template(text)) => {
            *text = change(text, node.0["format"] == "source");
        }
        _ => {}
    }
}

/// Whether a key is a path or a source, or has keys that may be.
pub fn may_be_in(node: Node) -> bool {
    node.has_keys() || node.0["format"] == "path" || node.0["format"] == "source"
}

pub fn locate(text: &str, is_source: bool, base: &Path) -> String {
    if is_source { locate_source(text, base) } else { absolute(text, base) }
}

/// Like `locate`. If the run has moved away from its inputs, resolves the path from its `former` folder
/// instead.
pub fn locate_after_move(text: &str, is_source: bool, base: &Path, former: Option<&Path>) -> String {
    let here = locate(text, is_source, base);
    let there = former.map(|former| locate(text, is_source, former));
    there.filter(|there| !exists(&here) && exists(there)).unwrap_or(here)
}

/// `base` has no symbolic links, so leading `..` can be taken off it. A URL stays as it is.
pub fn absolute(text: &str, base: &Path) -> String {
    if text.contains("://") {
        return text.into();
    }
    let (expanded, mut path) = (shellexpand::tilde(text), base.to_path_buf());
    let mut parts = Path::new(&*expanded).components().filter(|part| *part != Component::CurDir).peekable();
    while parts.next_if_eq(&Component::ParentDir).is_some() {
        path.pop();
    }
    path.extend(parts);
    path.to_string_lossy().into()
}

/// The absolute path of a folder or a recipe, or else the hub id that `text` is.
pub fn locate_source(text: &str, base: &Path) -> String {
    if Source::could_be_hub_id(text) && !text.ends_with(".toml") && !base.join(text).exists() {
        text.into()
    } else {
        absolute(text, base)
    }
}

/// Whether an absolute path exists, or for a glob the folder before its first wildcard.
pub fn exists(path: &str) -> bool {
    let is_literal = |part: &&Path| !part.to_string_lossy().contains(['*', '?', '[']);
    Path::new(path).exists() || Path::new(path).ancestors().find(is_literal).is_some_and(Path::exists)
}

/// An absolute path relative to `folder`, starting with a dot so that it cannot be mistaken for a hub id. A
/// path into the home folder from outside it starts with `~`, to hide the user's name.
pub fn relative(text: &str, folder: &Path) -> String {
    let home = redact::home().filter(|home| !folder.starts_with(home));
    if let Some(inside) = home.and_then(|home| Path::new(text).strip_prefix(home).ok()) {
        return Path::new("~").join(inside).to_string_lossy().into();
    }
    match pathdiff::diff_paths(text, folder).filter(|_| Path::new(text).is_absolute()) {
        Some(path) if path.starts_with("..") => path.to_string_lossy().into(),
        Some(path) => Path::new(".").join(path).to_string_lossy().into(),
        None => text.into(),
    }
}
