//! A run's `recipe.toml`: writing it with every value resolved, and reading it as the run meant it.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value as Json;
use toml::{Table, Value};

use super::check::{kind_of, segments};
use super::config::{Recipe, Record};
use super::defaults::ChangedDefault;
use super::schema::Node;
use super::{paths, template};
use crate::error::{FileContext, Result};
use crate::io::text::read_text;
use crate::redact;
use crate::results::{Location, Lock, RECIPE};

/// In the recipes of earlier formats, `${` is plain text.
const FIRST_WITH_EXPRESSIONS: u32 = 2;

/// The table that holds a dotted key, with its schema and the key's last part.
fn table_of<'a>(values: &'a mut Table, key: &str) -> Option<(&'a mut Table, Node, String)> {
    let mut names = segments(key);
    let last = names.pop()?;
    let mut found = (values, Node::root());
    for name in names {
        found = (found.0.get_mut(&name)?.as_table_mut()?, found.1.key(&name, None)?);
    }
    Some((found.0, found.1, last))
}

/// Sets a key that the recipe leaves out, if its table is there and has such a key.
fn fill(values: &mut Table, key: &str, value: &Json) -> bool {
    let Some((table, node, name)) = table_of(values, key) else { return false };
    let is_free = !table.contains_key(&name) && node.key(&name, kind_of(table)).is_some();
    match Value::try_from(value) {
        Ok(value) if is_free => table.insert(name, value).is_none(),
        _ => false,
    }
}

/// If `file` is a run's recipe, gives its `values` the defaults of the release that stored it.
pub fn restore(file: &Path, values: &mut Table, changes: &[ChangedDefault]) -> Result<Option<Record>> {
    let folder = file.parent().filter(|_| file.ends_with(RECIPE));
    let Some(lock) = folder.map(Lock::read).transpose()?.flatten() else { return Ok(None) };
    let mut record = Record { id: lock.id, format: lock.format, implied: BTreeMap::new() };
    if lock.format < FIRST_WITH_EXPRESSIONS {
        values.iter_mut().for_each(|(_, value)| template::change_texts(value, &template::escape));
    }
    let changed_since = |values: &mut Table, key: &str| {
        let (table, ..) = table_of(values, key)?;
        changes.iter().find(|change| change.format > lock.format && change.concerns(key, kind_of(table)))
    };
    for (key, resolved) in lock.resolved {
        let has_changed = changed_since(values, &key).is_some();
        let Some((table, _, name)) = table_of(values, &key) else { continue };
        if serde_json::json!(table.get(&name)) != resolved {
            continue;
        } else if has_changed {
            record.implied.insert(key, resolved);
        } else {
            // It resolves to the same value again, and follows the keys that an override changes.
            table.remove(&name);
        }
    }
    for key in changes.iter().map(|change| &change.key) {
        if let Some(released) = changed_since(values, key).and_then(|change| change.released.as_ref())
            && fill(values, key, released)
        {
            record.implied.insert(key.clone(), released.clone());
        }
    }
    Ok(Some(record))
}

/// A default that `[data]` spelt out would be inherited by a source whose kind has another.
fn drop_mixture_defaults(recipe: &mut Table) {
    let Some(Value::Table(data)) = recipe.get_mut("data").filter(|data| data.get("mix").is_some()) else {
        return;
    };
    let kind = kind_of(data).map(String::from);
    let node = |name: &str| Node::root().key("data", None)?.key(name, kind.as_deref());
    data.retain(|name, value| node(name).is_none_or(|own| own.0["default"] != serde_json::json!(value)));
}

impl Recipe {
    /// Without the passwords and queries of its URLs. Their files' hashes identify them.
    pub fn without_secrets(&self) -> Self {
        let mut recipe = self.clone();
        let mixed = recipe.data.mix.iter_mut().map(|entry| &mut entry.data.path);
        for path in mixed.chain([&mut recipe.data.path]).flatten().chain(recipe.eval.paths_mut()) {
            path.entries_mut().iter_mut().for_each(|entry| *entry = redact::url(entry));
        }
        if let Some(server) = recipe.target.as_mut().and_then(|target| target.server.as_mut()) {
            server.url = redact::url(&server.url);
        }
        recipe.description = self.description.as_deref().map(redact::without_secrets);
        recipe
    }

    /// Keeps the entries of `values` whose dotted keys this recipe leaves unset.
    pub fn left_open(&self, mut values: BTreeMap<String, Json>) -> BTreeMap<String, Json> {
        let mut own = Table::try_from(self).unwrap_or_default();
        values.retain(|key, value| fill(&mut own, key, value));
        values
    }

    /// The text of a copy in `folder` that runs as it is. A run's own has its lock's `resolved` values written out.
    pub fn stored_in(&self, folder: &Path, resolved: Option<&BTreeMap<String, Json>>) -> Result<String> {
        let mut values = Table::try_from(self.without_secrets()).writing(folder)?;
        for (key, value) in resolved.into_iter().flatten() {
            fill(&mut values, key, value);
        }
        drop_mixture_defaults(&mut values);
        // Reading it beside its lock implies these again.
        for (key, value) in
            self.record.iter().flat_map(|record| &record.implied).filter(|_| resolved.is_some())
        {
            if let Some((table, _, name)) = table_of(&mut values, key)
                && serde_json::json!(table.get(&name)) == *value
            {
                table.remove(&name);
            }
        }
        let folder = folder.canonicalize().writing(folder)?;
        paths::rewrite(Node::root(), &mut values, &|path, _| paths::relative(path, &folder));
        if resolved.is_none() || self.stored_format().is_none_or(|format| format >= FIRST_WITH_EXPRESSIONS) {
            values.iter_mut().for_each(|(_, value)| template::change_texts(value, &template::escape));
        }
        toml::to_string(&values).writing(&folder)
    }
}

/// The text of the recipe of the run in the absolute folder `run`, with each path as `place` names it.
pub fn moved_recipe(run: &Path, place: &dyn Fn(&str) -> String) -> Result<String> {
    let (file, former) = (run.join(RECIPE), Location::read(run));
    let mut values: Table = read_text(&file, 1 << 26)?.parse().reading(&file)?;
    paths::rewrite(Node::root(), &mut values, &|text, is_source| {
        let path = paths::locate_after_move(&text.replace("$${", "${"), is_source, run, former.as_deref());
        template::escape(&place(&path))
    });
    toml::to_string(&values).writing(&file)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::recipe::defaults;
    use crate::testing::fixture;

    /// As if a later release had changed two defaults that the frozen Fractus run depends on.
    const CHANGES: &str = "
        [[change]]
        format = 2
        key = 'model.top_k'
        kind = 'fractus'
        released = 2
        optional = true
        [[change]]
        format = 2
        key = 'model.routing'
        released = 'token'
        optional = true
        [[change]]
        format = 2
        key = 'model.anchors'
        kind = 'dflash'
        released = 7";

    fn load(folder: &Path, changes: &[ChangedDefault], edit: impl FnOnce(&mut Table)) -> Recipe {
        let file = folder.join(RECIPE);
        let mut values: Table = std::fs::read_to_string(&file).unwrap().parse().unwrap();
        let record = restore(&file, &mut values, changes).unwrap();
        edit(&mut values);
        let mut recipe: Recipe = values.try_into().unwrap();
        recipe.record = record;
        recipe
    }

    #[test]
    fn a_stored_recipe_keeps_its_defaults_and_its_id_when_defaults_change() {
        let (folder, changes) = (fixture("stored/v1/runs/fractus"), defaults::parse(CHANGES));
        let released = load(&folder, &[], |_| {}).identity();
        assert_eq!(
            (&released["model"]["top_k"], &released["model"]["routing"]),
            (&Json::Null, &json!("token"))
        );

        let restored = load(&folder, &changes, |_| {});
        assert_eq!(json!(restored)["model"]["top_k"], 2);
        let (id, identity) = restored.recorded_identity_under(&changes).unwrap();
        assert_eq!((id, &identity), (Lock::read(&folder).unwrap().unwrap().id.as_str(), &released));

        let edited = load(&folder, &changes, |values| values["model"]["top_k"] = 1.into());
        assert_eq!(edited.recorded_identity_under(&changes).unwrap().1["model"]["top_k"], 1);
    }

    #[test]
    fn a_resolved_value_is_kept_only_if_it_was_edited_or_its_default_has_changed() {
        let (old, folder) = (fixture("stored/v1/runs/fractus"), tempfile::tempdir().unwrap());
        let recipe = load(&old, &[], |_| {});
        let values = [("model.top_k", 2), ("model.n_levels", 2), ("model.d_model", 99), ("prune.keep", 1)];
        let resolved = recipe.left_open(values.map(|(key, value)| (key.into(), json!(value))).into());
        assert!(resolved.keys().eq(["model.n_levels", "model.top_k"]));
        let text = recipe.stored_in(folder.path(), Some(&resolved)).unwrap();
        Lock { format: 2, resolved, ..Lock::read(&old).unwrap().unwrap() }.write(folder.path()).unwrap();
        let model = |text: &str, changes: &str| {
            std::fs::write(folder.path().join(RECIPE), text).unwrap();
            let model = json!(load(folder.path(), &defaults::parse(changes), |_| {}).model);
            json!([model["top_k"], model["n_levels"]])
        };
        assert_eq!(model(&text, ""), json!([null, null]));
        assert_eq!(model(&text.replace("n_levels = 2", "n_levels = 3"), ""), json!([null, 3]));
        assert_eq!(model(&text, "[[change]]\nformat = 3\nkey = 'model.top_k'"), json!([2, null]));
    }
}
