//! Formatting values as Python does. Templates print them into prompts, so every space and digit affects the tokens.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

/// The arguments of `json.dumps`.
#[derive(Default)]
pub struct DumpsOptions {
    pub ensure_ascii: bool,
    pub indent: Option<String>,
    pub separators: Option<(String, String)>,
    pub sort_keys: bool,
}

/// `repr` of a float: an exponent has a sign and two digits, and is used outside 1e-4 to 1e16.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}

/// minijinja prints very small and very large floats differently from Python, in operators that cannot be overridden.
/// So each is replaced by a placeholder float that both print alike, and `replaced` maps the placeholder's text to
/// Python's.
pub fn hide_floats(value: &mut Value, replaced: &mut HashMap<String, String>) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| hide_floats(item, replaced)),
        Value::Object(fields) => fields.values_mut().for_each(|field| hide_floats(field, replaced)),
        Value::Number(number) if number.is_f64() => {
            let Some(text) = number.as_f64().map(float).filter(|text| text.contains('e')) else { return };
            let stand_in = 7_391_000_000.25 + replaced.len() as f64;
            *value = stand_in.into();
            replaced.insert(float(stand_in), text);
        }
        _ => {}
    }
}

pub fn restore_floats(text: String, replaced: &HashMap<String, String>) -> String {
    static STAND_IN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"739[0-9]{7}\.25").expect("a valid pattern"));
    if replaced.is_empty() {
        return text;
    }
    STAND_IN
        .replace_all(&text, |found: &Captures| {
            replaced.get(&found[0]).map_or(&found[0], String::as_str).to_owned()
        })
        .into()
}

pub fn dumps(value: &Value, options: &DumpsOptions) -> String {
    let mut text = String::new();
    dump(value, options, 0, &mut text);
    text
}

fn dump(value: &Value, options: &DumpsOptions, depth: usize, text: &mut String) {
    let (brackets, mut items): (_, Vec<(Option<&String>, &Value)>) = match value {
        Value::Array(items) if !items.is_empty() => {
            (['[', ']'], items.iter().map(|item| (None, item)).collect())
        }
        Value::Object(fields) if !fields.is_empty() => {
            (['{', '}'], fields.iter().map(|(name, field)| (Some(name), field)).collect())
        }
        Value::Number(number) if number.is_f64() => return text.extend(number.as_f64().map(float)),
        Value::String(_) if options.ensure_ascii => {
            for unit in value.to_string().encode_utf16() {
                if unit < 0x7F { text.push(unit as u8 as char) } else { *text += &format!("\\u{unit:04x}") }
            }
            return;
        }
        _ => {
            *text += &value.to_string();
            return;
        }
    };
    if options.sort_keys {
        items.sort_by_key(|(name, _)| *name);
    }
    let default_separators = (if options.indent.is_some() { "," } else { ", " }, ": ");
    let (comma, colon) =
        options.separators.as_ref().map_or(default_separators, |(comma, colon)| (comma, colon));
    let line = |depth| options.indent.as_ref().map(|indent| format!("\n{}", indent.repeat(depth)));
    text.push(brackets[0]);
    for (index, (name, item)) in items.into_iter().enumerate() {
        if index > 0 {
            *text += comma;
        }
        text.extend(line(depth + 1));
        if let Some(name) = name {
            dump(&name.as_str().into(), options, 0, text);
            *text += colon;
        }
        dump(item, options, depth + 1, text);
    }
    text.extend(line(depth));
    text.push(brackets[1]);
}
