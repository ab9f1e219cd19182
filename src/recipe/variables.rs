//! Evaluating the `${...}` expressions of a merged recipe.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use minijinja::value::ValueKind;
use toml::{Table, Value};

use super::origins::Origins;
use super::schema::Node;
use super::scope::{Address, Scope, find};
use super::template::{self, Piece};
use super::{check, paths};
use crate::error::{Cause, Error, Result, suggest};
use crate::results::Location;

/// The longest chain of expressions that depend on each other.
const MAX_DEPTH: usize = 64;
/// The limit on the total size of all results. A number counts as one byte.
const MAX_BYTES: usize = 1 << 20;

/// The result of evaluating one template.
#[derive(Clone)]
pub struct Computed {
    pub key: String,
    pub template: String,
    pub value: Value,
    pub(super) node: Option<Node>,
    /// The plain values that it has read, directly or through other templates, and the recipe that has them.
    pub(super) roots: BTreeSet<Address>,
    pub(super) scope: Arc<Scope>,
}

impl Computed {
    /// Its value without secrets, and with its paths as they would be typed here.
    pub fn shown(&self) -> Value {
        let mut value = self.value.clone();
        template::change_texts(&mut value, &crate::redact::private);
        value
    }

    /// Its template, unless that may spell out a URL's secret.
    pub fn shown_template(&self) -> String {
        let whole = self.value.to_string();
        let is_secret = crate::redact::without_secrets(&whole) != whole;
        if is_secret { "an expression".into() } else { crate::redact::shown(&self.template) }
    }
}

pub struct Evaluator<'a> {
    scope: Arc<Scope>,
    origins: &'a Origins,
    /// The stack of templates being evaluated, to detect cycles.
    open: Vec<Address>,
    bytes_left: usize,
    roots: HashMap<Address, BTreeSet<Address>>,
    pub computed: Vec<Computed>,
}

impl<'a> Evaluator<'a> {
    pub fn new(values: Table, origins: &'a Origins) -> Self {
        Self {
            scope: Scope::new(values),
            origins,
            open: Vec::new(),
            bytes_left: MAX_BYTES,
            roots: HashMap::new(),
            computed: Vec::new(),
        }
    }

    /// The value at an address, with all its templates evaluated.
    pub fn value(&mut self, address: &[String]) -> Result<Option<Value>> {
        let scope = self.scope.clone();
        find(&scope.values, address).map(|value| self.filled(value, address.into())).transpose()
    }

    /// The whole recipe, checked again, and without its variables.
    pub fn recipe(&mut self) -> Result<Table> {
        let Some(Value::Table(mut values)) = self.value(&[])? else { unreachable!("a recipe is a table") };
        values.remove("vars");
        if !self.computed.is_empty() {
            values.retain(|name, value| conform(Node::root().key(name, None), value));
            check::layer(Node::root(), &values, "").map_err(|error| self.explain(error))?;
        }
        self.computed.retain(|own| !template::overlap(&own.key, "vars"));
        Ok(values)
    }

    /// If the error's key came from a template, adds the value that it evaluated to.
    pub fn explain(&self, mut error: Error) -> Error {
        let key = error.0.key.clone().unwrap_or_default();
        let Some(own) = self.computed.iter().find(|own| template::overlap(&own.key, &key)) else {
            return error;
        };
        error.0.message += &format!(", and `{}` gives {}", own.template, own.shown());
        match (&own.value, error.0.cause) {
            (Value::Float(_), Some(Cause::ExpectedInteger)) => {
                error.hint("`//` divides whole numbers, and `| round | int` makes one")
            }
            (Value::String(_), Some(Cause::ExpectedInteger | Cause::ExpectedNumber)) => error.hint(
                "to get a number, the string must be a single expression that gives one, with \
                 no text around it",
            ),
            _ => error,
        }
    }

    fn filled(&mut self, value: &Value, address: Address) -> Result<Value> {
        let inside = |name: &str| [&address[..], &[name.into()]].concat();
        match value {
            Value::String(text) if template::is_template(text) => self.result(address.clone(), text),
            _ if !template::is_in(value) => Ok(value.clone()),
            Value::Table(table) => {
                let each =
                    table.iter().map(|(name, inner)| Ok((name.clone(), self.filled(inner, inside(name))?)));
                each.collect::<Result<_>>().map(Value::Table)
            }
            Value::Array(items) => {
                let each = items
                    .iter()
                    .enumerate()
                    .map(|(index, inner)| self.filled(inner, inside(&index.to_string())));
                each.collect::<Result<_>>().map(Value::Array)
            }
            value => Ok(value.clone()),
        }
    }

    fn result(&mut self, address: Address, text: &str) -> Result<Value> {
        let key = address.join(".");
        if let Some(known) = self.scope.progress().results.get(&address) {
            return Ok(known.clone());
        } else if let Some(start) = self.open.iter().position(|other| *other == address) {
            let way =
                Vec::from_iter(self.open[start..].iter().map(|other| other.join("."))).join("` needs `");
            return Err(Error::input(format!("the expressions form a cycle: `{way}` needs `{key}`"))
                .hint("give one of them a plain value")
                .key(key));
        } else if self.open.len() >= MAX_DEPTH {
            return Err(Error::input(format!(
                "more than the limit of {MAX_DEPTH} expressions depend on each other in a chain"
            ))
            .key(key));
        }
        self.open.push(address.clone());
        let outer = std::mem::take(&mut self.scope.progress().read);
        let outcome = template::pieces(text).and_then(|pieces| Ok((self.joined(&pieces)?, pieces)));
        let read = std::mem::replace(&mut self.scope.progress().read, outer);
        let roots = read.into_iter().flat_map(|own| self.roots.get(&own).cloned().unwrap_or([own].into()));
        let roots = BTreeSet::from_iter(roots);
        self.roots.insert(address.clone(), roots.clone());
        self.open.pop();
        let (mut value, pieces) = outcome.map_err(|error| error.key(&key))?;

        // An item of a list of paths has no schema of its own.
        let node = self.scope.node(&address).or_else(|| self.scope.node(&address[..address.len() - 1]));
        if let Some(node) = node {
            paths::rewrite_value(node, &mut value, &|path, is_source| {
                let start = self.start_of_paths(&key, &pieces);
                paths::locate_after_move(path, is_source, &start, Location::read(&start).as_deref())
            });
        }
        self.scope.progress().results.insert(address, value.clone());
        self.computed.push(Computed {
            key,
            template: text.into(),
            value: value.clone(),
            node,
            roots,
            scope: self.scope.clone(),
        });
        Ok(value)
    }

    /// The folder that a relative path is resolved from: that of the file which defines the variable that the
    /// path begins with, or else that of the key's own file.
    fn start_of_paths(&self, key: &str, pieces: &[Piece]) -> PathBuf {
        let variable = match pieces {
            [Piece::Expression(source, _)] => Some(source.trim()),
            [Piece::Expression(source, _), Piece::Text(rest), ..] if rest.starts_with('/') => {
                Some(source.trim())
            }
            _ => None,
        };
        let is_name = |source: &&str| {
            source.starts_with("vars.") && find(&self.scope.values, &check::segments(source)).is_some()
        };
        self.origins.folder_of(variable.filter(is_name).unwrap_or(key))
    }

    fn joined(&mut self, pieces: &[Piece]) -> Result<Value> {
        let mut whole = String::new();
        for piece in pieces {
            match piece {
                Piece::Text(text) => whole += text,
                Piece::Expression(source, compiled) => {
                    let (value, text) = self.evaluate(source, compiled)?;
                    if pieces.len() == 1 {
                        return Ok(value);
                    }
                    whole += &text;
                }
            }
        }
        Ok(whole.into())
    }

    /// Tries again for as long as the expression reads another that has yet to be evaluated.
    fn evaluate(&mut self, source: &str, compiled: &minijinja::Expression) -> Result<(Value, String)> {
        loop {
            let bytes_left = self.bytes_left;
            let outcome = compiled.eval(self.scope.view(Vec::new())).map_err(|error| match error.kind() {
                minijinja::ErrorKind::UndefinedError => None,
                kind => Some(error.detail().map_or(kind.to_string(), |detail| format!("{kind}: {detail}"))),
            });
            let outcome =
                outcome.and_then(|found| Ok((to_toml(&found, &mut self.bytes_left, 0)?, found.to_string())));
            let (awaited, missing) = {
                let mut progress = self.scope.progress();
                (progress.awaited.take(), progress.missing.take())
            };
            if let Some(address) = awaited {
                self.bytes_left = bytes_left;
                self.value(&address)?;
                continue;
            }
            return outcome.map_err(|problem| match (problem, missing) {
                (None, Some(address)) => self.unknown(source, &address),
                (problem, _) => Error::input(format!(
                    "`${{{source}}}` fails: {}",
                    problem.unwrap_or("it has no value".into())
                )),
            });
        }
    }

    fn unknown(&self, source: &str, address: &[String]) -> Error {
        let (name, table) = address.split_last().expect("the recipe itself is never missing");
        let key = address.join(".");
        let written =
            find(&self.scope.values, table).and_then(Value::as_table).into_iter().flat_map(Table::keys);
        let hint = if table.is_empty() && find(&self.scope.values, &["vars".into(), name.clone()]).is_some() {
            format!("did you mean `vars.{name}`?")
        } else if key == "vars" {
            "add a [vars] table with it".into()
        } else if address[0] != "vars" && self.scope.node(address).is_some() {
            format!("set `{key}` in the recipe, since it has no fixed default")
        } else {
            suggest(name, written)
        };
        Error::input(format!("`${{{source}}}` reads the unknown name `{key}`"))
            .hint(hint)
            .caused_by(Cause::UnknownName)
    }
}

/// Fails with `None` for an undefined value, and otherwise with a message.
fn to_toml(value: &minijinja::Value, bytes_left: &mut usize, depth: usize) -> Result<Value, Option<String>> {
    let size = value.as_str().map_or(0, str::len) + 1;
    *bytes_left = bytes_left
        .checked_sub(size)
        .filter(|_| depth < MAX_DEPTH)
        .ok_or(Some("the results are larger than the limit of 1 MiB".into()))?;
    let mut inner = |item: &minijinja::Value| to_toml(item, bytes_left, depth + 1);
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Undefined => Err(None),
        ValueKind::Seq | ValueKind::Iterable => {
            items().map(|item| inner(&item)).collect::<Result<_, _>>().map(Value::Array)
        }
        ValueKind::Map => {
            let each =
                items().map(|key| Ok((key.to_string(), inner(&value.get_item(&key).unwrap_or_default())?)));
            each.collect::<Result<_, _>>().map(Value::Table)
        }
        ValueKind::Number if value.is_integer() => {
            value.as_i64().map(Value::from).ok_or(Some(format!("{value} is too large")))
        }
        _ => Value::try_from(value).map_err(|_| Some(format!("a recipe cannot hold {value}"))),
    }
}

/// Converts a result to its key's type where that loses nothing: 32.0 becomes 32, and a number a string.
/// Returns whether to keep it, which is false for a table set to `false`.
pub fn conform(node: Option<Node>, value: &mut Value) -> bool {
    let Some(node) = node.filter(|node| !node.is_any()) else { return true };
    match value {
        Value::Boolean(false) if node.is_table() => return false,
        Value::Table(table) => table.retain(|name, inner| conform(node.key(name, None), inner)),
        Value::Array(items) => {
            items.iter_mut().for_each(|item| _ = conform(Some(Node(&node.0["items"])), item))
        }
        _ if check::fits(node, value) => {}
        Value::Float(number) if number.fract() == 0.0 && check::fits(node, &(*number as i64).into()) => {
            *value = (*number as i64).into();
        }
        Value::Integer(_) | Value::Float(_) if node.0["type"] == "string" => {
            *value = value.to_string().into()
        }
        _ => {}
    }
    true
}
