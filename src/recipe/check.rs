//! Checking values against the schema, with errors that name the key and the fix.

use itertools::Itertools;
use toml::{Table, Value};

use super::schema::Node;
use super::template::is_template;
use crate::error::{Cause, Error, Result, suggest};

pub fn join(table: &str, key: &str) -> String {
    if table.is_empty() { key.into() } else { format!("{table}.{key}") }
}

pub fn kind_of(table: &Table) -> Option<&str> {
    table.get("kind")?.as_str().filter(|kind| !is_template(kind))
}

/// Whether a value is valid for a key. A `${...}` template is valid for every key until it has been
/// evaluated.
pub fn fits(node: Node, value: &Value) -> bool {
    if value.as_str().is_some_and(is_template) {
        return true;
    } else if node.is_any() || node.0["anyOf"].is_array() {
        return node.is_any() || node.list("anyOf").any(|choice| fits(choice, value));
    }
    let holds = |keyword: &str, number: f64, test: fn(&f64, &f64) -> bool| {
        node.0[keyword].as_f64().is_none_or(|limit| test(&number, &limit))
    };
    let in_range = |number: f64| {
        number.is_finite()
            && holds("minimum", number, f64::ge)
            && holds("exclusiveMinimum", number, f64::gt)
            && holds("maximum", number, f64::le)
            && holds("exclusiveMaximum", number, f64::lt)
    };
    match (Node(&node.0["type"]).text(), value) {
        ("integer" | "number", Value::Integer(number)) => in_range(*number as f64),
        ("number", Value::Float(number)) => in_range(*number),
        ("boolean", Value::Boolean(flag)) => node.0["const"].as_bool().is_none_or(|only| only == *flag),
        ("string", Value::String(text)) => {
            node.0["enum"].is_null() || node.list("enum").any(|choice| choice.text() == text)
        }
        ("array", Value::Array(items)) => {
            holds("minItems", items.len() as f64, f64::ge)
                && holds("maxItems", items.len() as f64, f64::le)
                && items.iter().all(|item| fits(Node(&node.0["items"]), item))
        }
        (_, Value::Table(_)) => node.is_table(),
        _ => false,
    }
}

/// Whether a key takes a value of this JSON Schema type, or a list of such values.
fn takes(node: Node, type_name: &str) -> bool {
    node.0["type"] == type_name
        || node.list("anyOf").chain(node.0.get("items").map(Node)).any(|inner| takes(inner, type_name))
}

fn invalid_value(node: Node, key: &str, value: &Value) -> Error {
    let mut error = Error::input(format!("`{key}` must be {}", node.expects())).key(key);
    if takes(node, "integer") {
        error = error.caused_by(Cause::ExpectedInteger);
    } else if takes(node, "number") {
        error = error.caused_by(Cause::ExpectedNumber);
    }
    let unquoted = value.as_str().and_then(|text| text.parse::<Value>().ok());
    match value {
        Value::String(text) if node.0["enum"].is_array() => {
            error.hint(suggest(text, node.list("enum").map(Node::text)))
        }
        _ if unquoted.is_some_and(|value| fits(node, &value)) => error.hint("remove the quotes"),
        Value::Float(number) if number.fract() == 0.0 && fits(node, &Value::Integer(*number as i64)) => {
            error.hint(format!("write {number}"))
        }
        _ if node.is_table() => {
            error.hint(format!("write [{key}] and its keys below it, or `false` to remove it"))
        }
        _ if node.0["type"] == "array" && !value.is_array() => {
            error.hint("a list is written in brackets, such as [1, 2] or [\"a\"]")
        }
        _ => error,
    }
}

/// Every table under `node`, itself included, with its dotted path.
fn all_tables(node: Node, path: &str) -> Vec<(String, Node)> {
    let mut tables = vec![(path.to_owned(), node)];
    for (name, child) in node.keys(None).filter(|(_, child)| child.is_table()) {
        tables.extend(all_tables(child, &join(path, name)));
    }
    tables
}

/// The hint for an unknown key: another table that has it, a similar key of this table, or this table's keys.
fn unknown_key_hint(table: Node, path: &str, name: &str) -> String {
    let has_key = |node: Node, kind| node.keys(kind).any(|(other, _)| other == name);
    let mut owners = all_tables(Node::root(), "");
    owners.retain(|(_, owner)| has_key(*owner, None));
    let own_keys = Vec::from_iter(table.keys(None).map(|(name, _)| name).sorted().dedup());
    if owners.is_empty() {
        return suggest(name, own_keys);
    }
    // A key of only some kinds, such as GPT-2's `dropout`, may not apply to this recipe, so it is not offered as the
    // fix. At the top level, though, the table's heading has most likely been forgotten.
    let kinds_with_key = |owner: Node| {
        Vec::from_iter(owner.kinds().map(|(kind, _)| kind).filter(|&kind| has_key(owner, Some(kind))))
    };
    let is_in_some_kinds = |owner: Node| kinds_with_key(owner).len() < owner.kinds().count();
    if path.is_empty() || !owners.iter().all(|(_, owner)| is_in_some_kinds(*owner)) {
        let keys = owners.iter().map(|(owner, _)| join(owner, name)).dedup().join("` or `");
        return format!("did you mean `{keys}`? Each key belongs to the [table] above it");
    }
    let elsewhere = owners.iter().map(|(owner_path, owner)| {
        format!("`{owner_path}.{name}` exists only for the kind `{}`", kinds_with_key(*owner).join("` or `"))
    });
    [suggest(name, own_keys)].into_iter().chain(elsewhere).join("\n")
}

fn unknown(table: Node, path: &str, name: &str) -> Error {
    if let Some((map, start)) = path.split_once('.').filter(|(map, start)| {
        !start.contains('.') && Node::root().key(map, None).and_then(Node::entries).is_some()
    }) {
        return Error::input(format!("a name with dots needs quotes in [{map}]"))
            .hint(format!("write \"{start}.{name}\""))
            .key(join(path, name));
    }
    if table.tables().is_some() {
        return Error::input(format!("`{path}` is a list of tables"))
            .hint(format!(
                "write [[{path}]] above each; in a key, name one by its number, as in `{path}.0.weight`"
            ))
            .key(join(path, name));
    }
    let hint = unknown_key_hint(table, path, name);
    Error::input(format!("unknown key `{}`", join(path, name))).hint(hint).key(join(path, name))
}

/// The parts of a dotted key, any of which may be quoted.
pub fn segments(key: &str) -> Vec<String> {
    let quoted = key.contains(['"', '\'', ' ', '\t']).then(|| format!("{key} = 0").parse::<Table>());
    let Some(Ok(table)) = quoted else {
        return key.split('.').map(String::from).collect();
    };
    let levels = std::iter::successors(table.iter().next(), |(_, inner)| inner.as_table()?.iter().next());
    levels.map(|(name, _)| name.clone()).collect()
}

/// Checks that a dotted key exists, and gives its schema.
pub fn dotted(key: &str) -> Result<Node> {
    let (mut node, mut path) = (Node::root(), String::new());
    for name in &segments(key) {
        node = node.key(name, None).ok_or_else(|| unknown(node, &path, name))?;
        path = join(&path, name);
    }
    Ok(node)
}

/// Checks one layer, whose tables may be incomplete and may inherit their kinds.
pub fn layer(node: Node, table: &Table, path: &str) -> Result<()> {
    for (name, value) in table {
        let (child, key) = (node.key(name, None).ok_or_else(|| unknown(node, path, name))?, join(path, name));
        match value {
            Value::Table(inner) if child.has_keys() => layer(child, inner, &key)?,
            Value::Boolean(false) if child.has_keys() && node.tables().is_none() => {}
            Value::Array(tables) if child.tables().is_some() && fits(child, value) => {
                layer(
                    child,
                    &(0..).map(|index: usize| index.to_string()).zip(tables.iter().cloned()).collect(),
                    &key,
                )?;
            }
            _ if node.entries().is_some() && fits(child, value) => {}
            Value::String(text) if is_template(text) => {}
            _ if name == "kind" => {
                let kind = value.as_str().map_or_else(|| value.to_string(), String::from);
                if node.kind(&kind).is_none() {
                    let hint = suggest(&kind, node.kinds().map(|(name, _)| name));
                    return Err(Error::input(format!("[{path}] has no kind `{kind}`")).hint(hint).key(key));
                }
            }
            _ if node.keys(None).filter(|(other, _)| other == name).any(|(_, other)| fits(other, value)) => {}
            _ => return Err(invalid_value(child, &key, value)),
        }
        if let Some(rival) =
            child.list("x-displaces").map(Node::text).find(|rival| table.contains_key(*rival))
        {
            return Err(Error::input(format!("`{key}` and `{}` exclude each other", join(path, rival)))
                .hint("keep one of them")
                .key(key));
        }
    }
    Ok(())
}

/// Checks the merged recipe for missing keys, keys of other kinds and values outside their own kind's limits, and
/// fills in default kinds.
pub fn whole(node: Node, table: &mut Table, path: &str) -> Result<()> {
    if let Some(kind) = node.default_kind() {
        table.entry("kind").or_insert(kind.into());
    }
    let kind = kind_of(table).map(String::from);
    let kinds = |has: &dyn Fn(&str) -> bool| {
        Vec::from_iter(node.kinds().filter(|(kind, _)| has(kind)).map(|(name, _)| name)).join("`, `")
    };
    if kind.is_none() && node.kinds().next().is_some() {
        return Err(Error::input(format!("[{path}] needs a `kind`"))
            .hint(format!("choose from `{}`", kinds(&|_| true)))
            .key(path));
    }
    let variant = kind.as_deref().and_then(|kind| node.kind(kind));
    let mut required =
        variant.into_iter().chain([node]).flat_map(|node| node.list("required")).map(Node::text);
    if let Some(name) = required.find(|name| !table.contains_key(*name)) {
        let hint = match node.key(name, kind.as_deref()).filter(|key| !key.is_table()) {
            Some(key) => format!("add it as {}", key.expects()),
            None => "`runner new` prints a recipe to start from".into(),
        };
        return Err(Error::input(format!("`{}` is missing", join(path, name))).hint(hint).key(path));
    }
    for (name, value) in table.iter_mut() {
        let key = join(path, name);
        let child = node.key(name, kind.as_deref()).ok_or_else(|| {
            Error::input(format!(
                "`{key}` does nothing with `kind = \"{}\"`",
                kind.as_deref().unwrap_or_default()
            ))
            .hint(format!(
                "remove it, or choose a kind that has it: `{}`",
                kinds(&|kind| node.key(name, Some(kind)).is_some())
            ))
            .key(&key)
        })?;
        // `layer` does not know the kind, so it passes a value that is valid for any kind with this key.
        let is_in_several_kinds = node.keys(None).filter(|(other, _)| other == name).count() > 1;
        if is_in_several_kinds && !child.has_keys() && !fits(child, value) {
            return Err(invalid_value(child, &key, value));
        }
        if let Some(inner) = value.as_table_mut().filter(|_| !child.is_any()) {
            whole(child, inner, &key)?;
        }
    }
    Ok(())
}
