//! Texts with `${EXPRESSION}` in them: finding the expressions, and the names that those read.

use std::sync::LazyLock;

use minijinja::{Environment, Expression, UndefinedBehavior};
use toml::Value;

use crate::error::{Error, Result};

const OPENING: &str = "${";
const MAX_EXPRESSION_BYTES: usize = 8 << 10;
const MAX_INSTRUCTIONS: u64 = 100_000;

static ENVIRONMENT: LazyLock<Environment> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment
});

pub enum Piece<'a> {
    Text(&'a str),
    /// As it is written, and compiled.
    Expression(&'a str, Box<Expression<'static, 'static>>),
}

/// Whether the text contains `${`, and so needs evaluating.
pub fn is_template(text: &str) -> bool {
    text.contains(OPENING)
}

/// Whether there is a template anywhere in a value.
pub fn is_in(value: &Value) -> bool {
    match value {
        Value::String(text) => is_template(text),
        Value::Table(table) => table.values().any(is_in),
        Value::Array(items) => items.iter().any(is_in),
        _ => false,
    }
}

/// Escapes `${`, so that the text evaluates to itself.
pub fn escape(text: &str) -> String {
    text.replace(OPENING, "$${")
}

/// An expression may have braces of its own, so it ends at the first `}` after which it is whole.
fn expression_at(text: &str) -> Result<Piece<'_>> {
    let mut problem = "has no closing `}`".to_owned();
    for (end, _) in text.match_indices('}') {
        if end > MAX_EXPRESSION_BYTES {
            return Err(Error::input("an expression is longer than the limit of 8 KiB"));
        }
        match ENVIRONMENT.compile_expression_owned(text[..end].to_owned()) {
            Ok(compiled) => return Ok(Piece::Expression(&text[..end], compiled.into())),
            Err(error) => problem = format!("is not valid: {}", error.detail().unwrap_or("it is empty")),
        }
    }
    Err(Error::input(format!("the expression after `${{` {problem}"))
        .hint("write one such as `${2 * vars.width}`, or `$${` for a plain `${`"))
}

pub fn pieces(mut text: &str) -> Result<Vec<Piece<'_>>> {
    let mut pieces = Vec::new();
    while let Some((before, after)) = text.split_once(OPENING) {
        text = after;
        if let Some(before) = before.strip_suffix('$') {
            pieces.extend([Piece::Text(before), Piece::Text(OPENING)]);
            continue;
        }
        let expression = expression_at(after)?;
        if let Piece::Expression(source, _) = &expression {
            text = &after[source.len() + 1..];
        }
        pieces.extend([Piece::Text(before), expression]);
    }
    pieces.push(Piece::Text(text));
    pieces.retain(|piece| !matches!(piece, Piece::Text("")));
    Ok(pieces)
}

/// Every template in a value, with the keys and indices that lead to it.
pub fn all_in(value: &Value) -> Vec<(Vec<String>, &str)> {
    let inside: Vec<(String, &Value)> = match value {
        _ if !is_in(value) => Vec::new(),
        Value::String(text) => return vec![(Vec::new(), text)],
        Value::Table(table) => table.iter().map(|(name, inner)| (name.clone(), inner)).collect(),
        Value::Array(items) => (0..).map(|index: usize| index.to_string()).zip(items).collect(),
        _ => Vec::new(),
    };
    let mut found = Vec::new();
    for (name, inner) in inside {
        for (mut path, text) in all_in(inner) {
            path.insert(0, name.clone());
            found.push((path, text));
        }
    }
    found
}

pub fn change_texts(value: &mut Value, change: &dyn Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = change(text),
        Value::Table(table) => table.iter_mut().for_each(|(_, inner)| change_texts(inner, change)),
        Value::Array(items) => items.iter_mut().for_each(|inner| change_texts(inner, change)),
        _ => {}
    }
}

/// The dotted names that the expressions in a value read.
pub fn names(value: &Value) -> Vec<String> {
    let all = all_in(value).into_iter().flat_map(|(_, text)| pieces(text).unwrap_or_default());
    all.flat_map(|piece| match piece {
        Piece::Expression(_, compiled) => Vec::from_iter(compiled.undeclared_variables(true)),
        Piece::Text(_) => Vec::new(),
    })
    .collect()
}

/// Whether two dotted keys are the same, or one lies inside the other.
pub fn overlap(a: &str, b: &str) -> bool {
    a.split('.').zip(b.split('.')).all(|(a, b)| a == b)
}
