//! Paths in recipes: absolute while in memory, and relative to the file that holds them on disk.

use std::path::{Component, Path};

use toml::{Table, Value};

use super::schema::Node;
use crate::io::Source;
use crate::redact;

/// Replaces every path and source by `change(text, is_source)`.
pub fn rewrite(node: Node, table: &mut Table, change: &dyn Fn(&str, bool) -> String) {
    for (name, value) in table.iter_mut() {
        let Some(child) = node.key(name, None) else { continue };
        let is_source = child.0["format"] == "source";
        let items = match value {
            Value::Table(inner) => {
                rewrite(child, inner, change);
                continue;
            }
            Value::Array(items) if let Some(node) = child.tables() => {
                items
                    .iter_mut()
                    .filter_map(Value::as_table_mut)
                    .for_each(|inner| rewrite(node, inner, change));
                continue;
            }
            _ if !is_source && child.0["format"] != "path" => continue,
            Value::Array(items) => items.as_mut_slice(),
            one => std::slice::from_mut(one),
        };
        for item in items {
            if let Value::String(text) = item {
                *text = change(text, is_source);
            }
        }
    }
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

/// A folder's absolute path, or else the hub id that `text` is.
pub fn locate_source(text: &str, base: &Path) -> String {
    if Source::could_be_hub_id(text) && !base.join(text).exists() {
        text.into()
    } else {
        absolute(text, base)
    }
}

/// Whether an absolute path or a glob stands for anything.
pub fn exists(path: &str) -> bool {
    let is_literal = |part: &&Path| !part.to_string_lossy().contains(['*', '?', '[']);
    Path::new(path).exists() || Path::new(path).ancestors().find(is_literal).is_some_and(Path::exists)
}

/// An absolute path as seen from `folder`, starting with a dot so that it cannot pass for a hub id. The way
/// into the home folder from outside would spell out its name, so that is `~`.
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
