//! A minijinja environment that behaves like the Jinja2 environment of `transformers`.

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::guard;
use super::python::{self, DumpsOptions};

pub const NAME: &str = "chat_template";
const ITEMS: &str = "_items";

fn invalid(why: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, why.to_string())
}

/// With `source` as its one template.
pub fn environment(source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_debug(false);
    environment.add_function(guard::FUNCTION, guard::check_depth);
    environment.set_unknown_method_callback(call_method);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    // A fixed date, so that the same recipe gives the same samples on any day.
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, jiff::civil::date(2025, 1, 1).at(0, 0, 0, 0)).unwrap_or_default()
    });
    environment.add_filter("tojson", to_json);
    environment.add_filter("indent", indent);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });

    // Generation markers are an extension of `transformers` that renders as its contents.
    let markers = regex::Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("a valid pattern");
    let source = markers.replace_all(source, |found: &regex::Captures| {
        format!("{}{}{}", &found[1], if found.get(2).is_some() { "endif" } else { "if true" }, &found[3])
    });
    // Jinja reads any line ending as a newline.
    environment.add_template_owned(
        NAME,
        guard::guarded(&with_items_as_method(&source.replace("\r\n", "\n").replace('\r', "\n"))),
    )?;
    Ok(environment)
}

/// In Python, `schema.items` is the dict's method even where the dict has such a key, as JSON schemas do.
fn with_items_as_method(source: &str) -> String {
    let tokens = Vec::from_iter(tokenize(source, false, SyntaxConfig::default()).map_while(Result::ok));
    let mut changed = String::new();
    let mut done = 0;
    for three in tokens.windows(3) {
        if let [(Token::Dot, _), (Token::Ident("items"), span), (next, _)] = three
            && !matches!(next, Token::ParenOpen | Token::Assign)
        {
            changed += &format!("{}{ITEMS}()", &source[done..span.start_offset as usize]);
            done = span.end_offset as usize;
        }
    }
    changed + &source[done..]
}

/// Python's methods of strings, lists and dicts.
fn call_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let affix = arguments.first().and_then(Value::as_str);
    match (method, value.as_str(), affix) {
        (ITEMS, ..) if value.kind() == ValueKind::Map && !guard::is_namespace(value) => {
            Ok(minijinja::context! { ITEMS })
        }
        (ITEMS, ..) => value.get_attr("items"),
        ("removeprefix", Some(text), Some(affix)) => Ok(text.strip_prefix(affix).unwrap_or(text).into()),
        ("removesuffix", Some(text), Some(affix)) => Ok(text.strip_suffix(affix).unwrap_or(text).into()),
        ("rsplit", Some(text), Some(separator)) => {
            let most =
                arguments.get(1).and_then(Value::as_usize).map_or(usize::MAX, |cuts| cuts.saturating_add(1));
            Ok(Vec::from_iter(text.rsplitn(most, separator)).into_iter().rev().collect())
        }
        ("partition", Some(text), Some(separator)) => {
            let parts =
                text.split_once(separator).map_or([text, "", ""], |(start, end)| [start, separator, end]);
            Ok(parts.into_iter().collect())
        }
        ("copy", None, _) => Ok(value.clone()),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
    }
}

/// Jinja2's `indent`. minijinja's drops a trailing newline.
fn indent(
    state: &State,
    text: String,
    width: Option<usize>,
    first: Option<bool>,
    kwargs: Kwargs,
) -> Result<String, Error> {
    let width = width.or(kwargs.get("width")?).unwrap_or(4);
    let first = first.or(kwargs.get("first")?).unwrap_or(false);
    let blank = kwargs.get::<Option<bool>>("blank")?.unwrap_or(false);
    let lines = Vec::from_iter(text.split('\n'));
    state.consume_fuel((width.saturating_mul(lines.len()).saturating_add(text.len()) / 64) as u64)?;
    let is_indented = |index: usize, line: &str| if index == 0 { first } else { blank || !line.is_empty() };
    let each = lines
        .iter()
        .enumerate()
        .map(|(index, line)| " ".repeat(if is_indented(index, line) { width } else { 0 }) + line);
    Ok(Vec::from_iter(each).join("\n"))
}

/// Python's `json.dumps`, which does not escape HTML.
fn to_json(value: Value, ensure_ascii: Option<Value>, kwargs: Kwargs) -> Result<String, Error> {
    let option =
        |name: &str| kwargs.get::<Option<Value>>(name).ok().flatten().filter(|value| !value.is_none());
    let short = |value: Value| String::from_iter(value.to_string().chars().take(64));
    let options = DumpsOptions {
        ensure_ascii: ensure_ascii.or(option("ensure_ascii")).is_some_and(|flag| flag.is_true()),
        indent: option("indent")
            .map(|indent| indent.as_usize().map_or_else(|| short(indent), |n| " ".repeat(n.min(64)))),
        separators: option("separators").and_then(|pair| {
            Some((short(pair.get_item_by_index(0).ok()?), short(pair.get_item_by_index(1).ok()?)))
        }),
        sort_keys: option("sort_keys").is_some_and(|flag| flag.is_true()),
    };
    if value.is_undefined() {
        return Err(invalid("an undefined value cannot be converted to JSON"));
    }
    Ok(python::dumps(&serde_json::to_value(&value).map_err(invalid)?, &options))
}
