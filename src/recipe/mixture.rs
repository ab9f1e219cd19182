//! `[[data.mix]]`: giving each source what it inherits from `[data]`, and a name.

use std::collections::HashSet;
use std::path::Path;

use toml::{Table, Value};

use super::check::{self, kind_of};
use super::merge::overlay;
use super::schema::Node;
use crate::error::{Error, Result};
use crate::metric::is_valid_scope;
use crate::redact;

/// The name of the source's single file or folder, without extensions.
fn name_from_path(source: &Table) -> Option<String> {
    let path = redact::url(source.get("path")?.as_str()?);
    Some(Path::new(&path).file_name()?.to_str()?.split('.').next()?.to_owned())
        .filter(|name| is_valid_scope(name))
}

/// Completes and checks each source. `[data]` keeps what it needs to read `eval.path`, in the first source's kind
/// unless it has its own.
pub fn expand(recipe: &mut Table) -> Result<()> {
    let Some(Value::Table(data)) = recipe.get_mut("data") else { return Ok(()) };
    let Some(Value::Array(entries)) = data.remove("mix") else { return Ok(()) };
    let table = Node::root().key("data", None).expect("a recipe has data");
    let node = table.key("mix", None).and_then(Node::tables).expect("data has a mixture");
    let mut sources = Vec::new();
    for (index, entry) in entries.iter().filter_map(Value::as_table).enumerate() {
        let kind = kind_of(entry).or(kind_of(data));
        let mut inherited = data.clone();
        // A hash is that of the path beside it.
        inherited.retain(|name, _| {
            node.key(name, kind).is_some() && (name != "sha256" || !entry.contains_key("path"))
        });
        let mut source = overlay(node, inherited, entry.clone())?;
        source.entry("weight").or_insert(1.into());
        check::whole(node, &mut source, &format!("data.mix.{index}"))?;
        sources.push(source);
    }
    name(&mut sources)?;
    if let Some(first) = sources.first() {
        data.entry("kind").or_insert(first["kind"].clone());
    }
    let kind = kind_of(data).map(String::from);
    // A key that no source has either stays, and is refused.
    data.retain(|name, _| {
        table.key(name, kind.as_deref()).is_some() || sources.iter().all(|source| !source.contains_key(name))
    });
    data.insert("mix".into(), sources.into());
    Ok(())
}

fn name(sources: &mut [Table]) -> Result<()> {
    let usual = Vec::from_iter(sources.iter().map(name_from_path));
    let mut taken = HashSet::new();
    for (index, source) in sources.iter_mut().enumerate() {
        let own = usual[index]
            .clone()
            .filter(|_| usual.iter().filter(|other| **other == usual[index]).count() == 1);
        let name = source.entry("name").or_insert(own.unwrap_or(format!("source_{index}")).into());
        let name = name.as_str().unwrap_or_default();
        if !is_valid_scope(name) || !taken.insert(name.to_owned()) {
            return Err(Error::input(format!("{name:?} cannot name this source"))
                .hint(
                    "give each its own `name`, of letters, digits, `_` and `-`, and not `ema` or `slot_...`",
                )
                .key(format!("data.mix.{index}.name")));
        }
    }
    Ok(())
}
