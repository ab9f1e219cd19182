//! Stops a template from building a value that is cyclic, or so deep that printing or dropping it would overflow the
//! stack. Only `set` can do that, so a check is inserted after each one.

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, State, Value};

pub const FUNCTION: &str = "_check_depth";
const MAX_DEPTH: usize = 128;

/// Inserts the checks. Each goes before the `set` tag's closing delimiter, so that whitespace control is unchanged.
pub fn guarded(source: &str) -> String {
    let mut guarded = String::new();
    let mut done = 0;
    // Where the target of the open `set` starts, and where it ends.
    let mut target = (None, None);
    let mut opens_block = false;
    for (token, span) in tokenize(source, false, SyntaxConfig::default()).map_while(Result::ok) {
        let start = span.start_offset as usize;
        match (&token, target) {
            (Token::Ident("set"), _) if opens_block => target = (Some(span.end_offset as usize), None),
            (Token::Assign, (Some(from), None)) => target = (Some(from), Some(start)),
            // A block `set` with a filter, which only produces text.
            (Token::Pipe, (_, None)) => target = (None, None),
            (Token::BlockEnd, _) => {
                if let (Some(from), Some(to)) = std::mem::take(&mut target) {
                    guarded +=
                        &format!("{} %}}{{% do {FUNCTION}([{}]) ", &source[done..start], &source[from..to]);
                    done = start;
                }
            }
            _ => {}
        }
        opens_block = matches!(token, Token::BlockStart);
    }
    guarded + &source[done..]
}

pub fn is_namespace(value: &Value) -> bool {
    value.as_object().is_some_and(|object| object.type_name().ends_with("Namespace"))
}

pub fn check_depth(state: &State, value: Value) -> Result<(), Error> {
    let mut stack = vec![(value, 0)];
    while let Some((value, depth)) = stack.pop() {
        let is_inner_namespace = depth > 1 && is_namespace(&value);
        if depth > MAX_DEPTH || is_inner_namespace {
            let why = format!(
                "a value contains itself or a namespace, or is nested deeper than the limit of {MAX_DEPTH}"
            );
            return Err(Error::new(ErrorKind::InvalidOperation, why));
        }
        let is_map = value.kind() == ValueKind::Map;
        // An iterator without a length can be read only once.
        if value.as_object().is_none() || value.len().is_none() {
            continue;
        }
        for item in value.try_iter().into_iter().flatten() {
            state.consume_fuel(1)?;
            if is_map {
                stack.push((value.get_item(&item)?, depth + 1));
            }
            stack.push((item, depth + 1));
        }
    }
    Ok(())
}
