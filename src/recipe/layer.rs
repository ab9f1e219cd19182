//! Reading a recipe's layers (files, environment variables and flags), and recording where each key was
//! written.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use figment::providers::Env;
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use super::check::{self, join};
use super::config::Record;
use super::defaults::CHANGED_DEFAULTS;
use super::origins::Origins;
use super::schema::Node;
use super::{axes, paths, stored, stored_sweep, template, variants};
use crate::error::{Error, FileContext, Place, Result};
use crate::io::text::read_text;
use crate::results::Location;

const MAX_BYTES: u64 = 1 << 20;
const MAX_FILES: usize = 64;
const VARIABLE_PREFIX: &str = "RUNNER__";

/// The layers that override the recipe file. Later fields win over earlier ones.
#[derive(Debug, Default)]
pub struct Overrides {
    /// Whether the `RUNNER__` variables of the environment are read.
    pub environment: bool,
    pub unset: Vec<String>,
    pub set: Vec<String>,
}

/// A checked layer, whose paths are absolute.
#[derive(Clone, Default)]
pub struct Layer {
    pub values: Table,
    pub unset: Vec<String>,
    pub origins: Origins,
    /// Set if it is a run's `recipe.toml`.
    pub record: Option<Record>,
    pub is_stored_sweep: bool,
}

impl Layer {
    /// The layers of a file and of all that it extends, lowest priority first. Each appears once, after its
    /// own parents.
    pub fn files(path: &Path) -> Result<Vec<Self>> {
        let mut layers = Vec::new();
        Self::collect(path, &mut Vec::new(), &mut layers)?;
        Ok(layers.into_iter().map(|(_, layer)| layer).collect())
    }

    fn collect(path: &Path, descendants: &mut Vec<PathBuf>, layers: &mut Vec<(PathBuf, Self)>) -> Result<()> {
        let text = read_text(path, MAX_BYTES)?;
        let full = path.canonicalize().reading(path)?;
        if layers.iter().any(|(known, _)| *known == full) {
            return Ok(());
        } else if descendants.contains(&full) {
            return Err(Error::input(format!("{} extends itself", path.display()))
                .hint("remove one `extends` from the cycle"));
        } else if descendants.len() + layers.len() >= MAX_FILES {
            return Err(Error::input(format!("the recipe extends more than the limit of {MAX_FILES} files")));
        }
        let mut layer = Self::parse(&path.to_string_lossy(), &text)?;
        layer.record = stored::restore(&full, &mut layer.values, &CHANGED_DEFAULTS)?;
        let folder = full.parent().unwrap_or(&full);
        layer.is_stored_sweep = text.starts_with(stored_sweep::HEADING);
        let former =
            (layer.record.is_some() || layer.is_stored_sweep).then(|| Location::read(folder)).flatten();
        layer.normalize(folder, former.as_deref())?;
        if !descendants.is_empty() {
            layer.values.remove("name");
        }
        descendants.push(full);
        for parent in strings(layer.values.remove("extends")) {
            Self::collect(Path::new(&parent.replace("$${", "${")), descendants, layers)
                .map_err(|error| layer.origins.locate(error.key("extends")))?;
        }
        layers.extend(descendants.pop().map(|full| (full, layer)));
        Ok(())
    }

    pub fn overrides(overrides: &Overrides) -> Result<Vec<Self>> {
        // A value is typed by its key's schema, which figment does not know, so it gives only the text.
        let environment = Env::prefixed(VARIABLE_PREFIX).split("__");
        let mut variables = Vec::from_iter(environment.iter().filter(|_| overrides.environment));
        variables.sort();
        let variables = variables.into_iter().map(|(key, value)| {
            let name = key.as_str().to_uppercase().replace('.', "__");
            let place = whole("the environment", format!("{VARIABLE_PREFIX}{name}={value}"));
            Self::assignment(key.as_str(), &value)
                .map_err(|error| error.at(place.clone()))
                .map(|layer| layer.blaming(&place))
        });
        let unset = overrides.unset.iter().map(|key| {
            check::dotted(key).map_err(|error| error.at(whole("--unset", key.clone())))?;
            Ok(Self { unset: vec![key.clone()], ..Self::default() })
        });
        let set = overrides.set.iter().map(|text| {
            let place = whole("--set", text.clone());
            let no_value = || {
                Error::input("there is no value").hint("write --set KEY=VALUE, such as --set train.steps=100")
            };
            let layer = text
                .split_once('=')
                .ok_or_else(no_value)
                .and_then(|(key, value)| Self::assignment(key.trim(), value));
            layer.map_err(|error| error.at(place.clone())).map(|layer| layer.blaming(&place))
        });
        variables.chain(unset).chain(set).collect()
    }

    /// `value` is read as its key's type asks.
    fn assignment(key: &str, value: &str) -> Result<Self> {
        if key == "extends" {
            return Err(
                Error::input("`extends` works only in a file").hint("write a recipe that extends both")
            );
        }
        let value = typed(check::dotted(key)?, value.trim())?;
        let mut layer = Self::parse(key, &format!("{key} = {value}"))?;
        // Errors are to point at the flag or variable, not at this text.
        let origins = std::mem::take(&mut layer.origins);
        layer.normalize(&std::env::current_dir().reading(Path::new("the working folder"))?, None)?;
        Ok(Self { origins, ..layer })
    }

    /// Makes errors about the keys that this layer sets underline the whole flag or variable. The enclosing
    /// tables still point to the file.
    fn blaming(mut self, place: &Place) -> Self {
        let keys: Vec<String> = self.origins.0.keys().cloned().collect();
        self.origins.0.retain(|key, _| !keys.iter().any(|other| other.starts_with(&format!("{key}."))));
        self.origins.0.values_mut().for_each(|origin| origin.clone_from(place));
        self
    }

    fn parse(origin: &str, text: &str) -> Result<Self> {
        let (origin, text): (Arc<str>, Arc<str>) = (origin.into(), text.into());
        let place = |span: Range<usize>| Place { origin: origin.clone(), text: text.clone(), span };
        let invalid = |error: toml::de::Error| {
            Error::input(format!("this is not valid TOML: {}", error.message()))
                .at(place(error.span().unwrap_or(0..0)))
        };
        let mut layer = Self { values: text.parse().map_err(invalid)?, ..Self::default() };
        record(DeTable::parse(&text).map_err(invalid)?.get_ref(), "", &mut |key, span| {
            layer.origins.0.insert(key, place(span));
        });
        Ok(layer)
    }

    /// Checks the keys, and makes paths absolute. Paths with expressions are handled once those are
    /// evaluated.
    fn normalize(&mut self, base: &Path, former: Option<&Path>) -> Result<()> {
        check::layer(Node::root(), &self.values, "").map_err(|error| self.origins.locate(error))?;
        let templates = self.values.iter().filter(|(_, value)| template::is_in(value));
        let templates: Table = templates.map(|(name, value)| (name.clone(), value.clone())).collect();
        for (address, text) in template::all_in(&templates.into()) {
            let is_too_early = ["extends", "unset"].contains(&address[0].as_str());
            let checked = match is_too_early {
                true => Err(Error::input(format!(
                    "`{}` is read before expressions are evaluated, so it cannot contain one",
                    address[0]
                ))
                .hint("write a plain value; to choose among settings, use [sweep.variants]")),
                false => template::pieces(text).map(drop),
            };
            checked.map_err(|error| self.origins.locate(error.key(address.join("."))))?;
        }
        self.unset = strings(self.values.remove("unset"));
        for key in &self.unset {
            check::dotted(key).map_err(|error| self.origins.locate(error.replace_key("unset")))?;
        }
        let locate = |text: &str, is_source| {
            if template::is_template(text) {
                return text.into();
            }
            template::escape(&paths::locate_after_move(text, is_source, base, former))
        };
        paths::rewrite(Node::root(), &mut self.values, &locate);
        let Some(Value::Table(sweep)) = self.values.get_mut("sweep") else { return Ok(()) };
        let normalized = axes::normalize(sweep, &locate).and_then(|()| variants::normalize(sweep, &locate));
        normalized.map_err(|error| self.origins.locate(error))
    }

    /// One variant of a sweep, once that has been checked.
    pub fn of_variant(mut values: Table) -> Self {
        Self { unset: strings(values.remove("unset")), values, ..Self::default() }
    }
}

/// Parses a flag's value as the first of these that the key accepts: TOML, a number or a boolean as people
/// type them (`.5`, `True`), or plain text.
fn typed(node: Node, text: &str) -> Result<Value> {
    let parsed = text.parse::<Value>();
    let wants_text = node.0["type"] == "string";
    if let Err(error) = &parsed
        && !wants_text
        && text.starts_with(['[', '{', '"', '\''])
    {
        return Err(Error::input(format!("the value is not TOML: {}", error.message())).hint(
            r#"text in a list needs quotes, and so does the flag: --set 'model.trainable=["layers.*"]'"#,
        ));
    }
    let readings = [
        parsed.ok(),
        text.parse::<i64>().ok().map(Value::from),
        text.parse::<f64>().ok().map(Value::from),
        text.to_lowercase().parse::<bool>().ok().map(Value::from),
        Some(text.into()),
    ];
    let mut readings = Vec::from_iter(readings.into_iter().flatten());
    // Only a key that takes nothing but text reads a list or a table as that.
    let is_meant = |value: &Value| {
        check::fits(node, value) || !wants_text && (value.is_array() || value.is_table() || value.is_str())
    };
    let fitting =
        readings.iter().position(is_meant).filter(|&at| at == 0 || check::fits(node, &readings[at]));
    Ok(readings
        .swap_remove(fitting.or(readings.iter().position(Value::is_str).filter(|_| wants_text)).unwrap_or(0)))
}

fn whole(origin: &str, text: String) -> Place {
    Place { origin: origin.into(), span: 0..text.len(), text: text.into() }
}

fn strings(value: Option<Value>) -> Vec<String> {
    let items = match value {
        Some(Value::Array(items)) => items,
        other => Vec::from_iter(other),
    };
    items.iter().filter_map(|item| item.as_str().map(String::from)).collect()
}

/// Reports the span of each table's name, and of each other key with its value.
fn record(table: &DeTable, path: &str, found: &mut impl FnMut(String, Range<usize>)) {
    for (name, value) in table {
        let key = join(path, name.get_ref());
        match value.get_ref() {
            DeValue::Table(inner) => {
                record(inner, &key, found);
                found(key, name.span());
            }
            DeValue::Array(items) if items.iter().any(|item| item.get_ref().is_table()) => {
                for (index, item) in items.iter().enumerate() {
                    let own = join(&key, &index.to_string());
                    if let DeValue::Table(inner) = item.get_ref() {
                        record(inner, &own, found);
                    }
                    found(own, item.span());
                }
                found(key, name.span());
            }
            _ => found(key, name.span().start..value.span().end.max(name.span().end)),
        }
    }
}
