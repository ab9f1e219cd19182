//! A task's templates over its rows.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, ErrorKind, UndefinedBehavior};
use serde_json::Value;

use crate::data::Row;
use crate::error::{Error, Result};

const NAME: &str = "template";
const MAX_INSTRUCTIONS: u64 = 1_000_000;
const MAX_BYTES: usize = 16 << 20;

pub struct RowTemplate {
    key: &'static str,
    source: String,
    environment: Environment<'static>,
    /// Whether a bare word is a column's name.
    takes_names: bool,
    /// The columns that it reads.
    pub columns: Vec<String>,
}

impl RowTemplate {
    pub fn new(key: &'static str, source: &str) -> Result<Self> {
        let invalid = |error: minijinja::Error| {
            Error::input(format!("`{key}` is not a valid template: {error}")).key(key)
        };
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build().map_err(invalid)?);
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_unknown_method_callback(|state, value, method, arguments| {
            match (method, arguments) {
                ("index", [wanted]) if value.kind() == ValueKind::Seq => {
                    let missing = || {
                        minijinja::Error::new(
                            ErrorKind::InvalidOperation,
                            format!("{wanted} is not in the list"),
                        )
                    };
                    value
                        .try_iter()?
                        .position(|item| item == *wanted)
                        .map(minijinja::Value::from)
                        .ok_or_else(missing)
                }
                _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
            }
        });
        environment.set_fuel(Some(MAX_INSTRUCTIONS));
        environment.set_formatter(|output, state, value| match value.is_none() {
            true => Err(minijinja::Error::new(ErrorKind::UndefinedError, "a value is null")),
            false => minijinja::escape_formatter(output, state, value),
        });
        environment.add_template_owned(NAME, source.to_owned()).map_err(invalid)?;
        let mut columns =
            Vec::from_iter(environment.get_template(NAME).map_err(invalid)?.undeclared_variables(false));
        columns.retain(|column| environment.globals().all(|(name, _)| name != column));
        columns.sort();
        let mut own = Self { key, source: source.into(), environment, takes_names: true, columns };
        own.columns.extend(own.is_plain().then(|| source.into()));
        Ok(own)
    }

    /// A template of `choices`. In a list of choices, a bare word such as `yes` is the choice itself and not a
    /// column.
    pub fn choice(source: &str, gives_all: bool) -> Result<Self> {
        Ok(Self { takes_names: gives_all, ..Self::new("choices", source)? })
    }

    fn is_plain(&self) -> bool {
        !["{{", "{%", "{#"].iter().any(|opening| self.source.contains(opening))
    }

    /// A missing column says more than the template's own error.
    fn failure(&self, row: &Row, error: minijinja::Error) -> Error {
        let missing = self.columns.iter().find_map(|column| row.get(column).err());
        let missing = missing.filter(|_| error.kind() == ErrorKind::UndefinedError);
        missing.unwrap_or_else(|| Error::input(format!("`{}` fails: {error}", self.key))).key(self.key)
    }

    /// The template's value for a row. A column's name or a lone expression keeps its type, and anything else is
    /// text.
    pub fn value(&self, row: &Row) -> Result<Value> {
        // A single word is taken as a column's name, so that a misspelt one is an error. A number is not.
        let is_name = self.source.starts_with(char::is_alphabetic)
            && self.source.chars().all(|c| c.is_alphanumeric() || "_.".contains(c));
        if self.takes_names && self.is_plain() && (is_name || row.cell(&self.source).is_some()) {
            return row.get(&self.source).cloned().map_err(|error| error.key(self.key));
        }
        let is_meant = |name: &&String| self.source == **name || self.source.contains(&format!("{{{name}}}"));
        if let Some(name) = self.is_plain().then(|| row.fields.keys().find(is_meant)).flatten() {
            return Err(Error::input(format!(
                "`{}` would take {name:?} as text, but it is also a column",
                self.key
            ))
            .hint(format!("write `{{{{ {name} }}}}` for the column, or `{{{{ '{name}' }}}}` for the text"))
            .key(self.key));
        }
        let inner = self.source.strip_prefix("{{").and_then(|rest| rest.strip_suffix("}}"));
        // `cell` also finds a column whose name differs in letter case.
        let mut fields = row.fields.clone();
        fields.extend(self.columns.iter().filter_map(|name| Some((name.clone(), row.cell(name)?.clone()))));
        let value =
            match inner.and_then(|inner| self.environment.compile_expression_owned(inner.to_owned()).ok()) {
                Some(expression) => expression.eval(Serde(&fields)).and_then(|value| match value.len() {
                    _ if value.is_undefined() || value.is_none() => Err(ErrorKind::UndefinedError.into()),
                    Some(length) if length > MAX_BYTES => {
                        Err(minijinja::Error::new(ErrorKind::InvalidOperation, "its result is too long"))
                    }
                    _ => Ok(serde_json::to_value(value).unwrap_or_default()),
                }),
                None => self
                    .environment
                    .get_template(NAME)
                    .and_then(|own| own.render(Serde(&fields)))
                    .map(Value::from),
            };
        value.map_err(|error| self.failure(row, error))
    }

    pub fn text(&self, row: &Row) -> Result<String> {
        self.as_text(self.value(row)?)
    }

    pub fn as_text(&self, value: Value) -> Result<String> {
        match value {
            Value::String(text) => Ok(text),
            Value::Number(number) => Ok(number.to_string()),
            Value::Bool(truth) => Ok(if truth { "True" } else { "False" }.into()),
            _ => Err(Error::input(format!(
                "`{}` gives a value that is not text, a number or a boolean",
                self.key
            ))
            .key(self.key)),
        }
    }

    /// A CSV cell holds a list as JSON.
    pub fn list(&self, row: &Row) -> Result<Vec<String>> {
        let value = self.value(row)?;
        let items = value.as_str().map_or(value.as_array().cloned(), |text| serde_json::from_str(text).ok());
        let items = items.ok_or_else(|| {
            Error::input(format!("`{}` gives no list", self.key))
                .hint("name a column that holds one, or write a list of templates")
                .key(self.key)
        })?;
        items.into_iter().map(|item| self.as_text(item)).collect()
    }
}
