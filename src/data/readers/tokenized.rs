//! `kind = "tokenized"`: rows that are already token ids.

use serde_json::Value;

use crate::data::{Reader, Row, Sample, Tokenizer};
use crate::error::{Error, Result};

/// What `transformers` writes in `labels` for a token that is not predicted.
const IGNORED: i64 = -100;

pub struct Tokenized;

fn column<T>(row: &Row, name: &str, expected: &str, read: impl Fn(&Value) -> Option<T>) -> Result<Vec<T>> {
    let items = row.list(name)?;
    let each = items.iter().enumerate().map(|(index, item)| {
        read(item).ok_or_else(|| Error::input(format!("`{name}[{index}]` is {item}, but must be {expected}")))
    });
    each.collect()
}

/// An integer, which may be written as a bool or as a float such as `1.0`.
fn as_integer(value: &Value) -> Option<i64> {
    value
        .as_bool()
        .map(i64::from)
        .or(value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64))
}

impl Reader for Tokenized {
    fn name(&self) -> &'static str {
        "tokenized"
    }

    fn identity(&self) -> Value {
        Value::Null
    }

    fn columns(&self) -> Vec<&str> {
        vec!["input_ids", "loss_mask", "labels", "attention_mask"]
    }

    fn needs_tokenizer(&self) -> bool {
        false
    }

    fn samples(&self, row: &Row, _: Option<&dyn Tokenizer>, _: usize) -> Result<Vec<Sample>> {
        let tokens = column(row, "input_ids", "a token id", |item| u32::try_from(as_integer(item)?).ok())?;
        let mask = |name: &str, expected: &str, read: &dyn Fn(i64) -> Option<bool>| -> Result<Vec<bool>> {
            let mask = column(row, name, expected, |item| read(as_integer(item)?))?;
            if mask.len() != tokens.len() {
                return Err(Error::input(format!(
                    "`{name}` has {} entries for {} `input_ids`",
                    mask.len(),
                    tokens.len()
                )));
            }
            Ok(mask)
        };
        let flags = |name: &str| mask(name, "0 or 1", &|flag| (0..=1).contains(&flag).then_some(flag == 1));
        let labelled = if row.find("loss_mask").is_none() && row.find("labels").is_some() {
            let labels = column(row, "labels", "a token id or -100", as_integer)?;
            if let Some(at) = labels
                .iter()
                .zip(&tokens)
                .position(|(&label, &token)| ![IGNORED, token.into()].contains(&label))
            {
                return Err(Error::input(format!(
                    "`labels[{at}]` is {}, but must be -100 or the token there, {}",
                    labels[at], tokens[at]
                ))
                .hint("`labels` must not be shifted; or use a `loss_mask` instead"));
            }
            mask("labels", "a token id or -100", &|label| Some(label != IGNORED))?
        } else {
            flags("loss_mask")?
        };
        let real = if row.find("attention_mask").is_some() {
            flags("attention_mask")?
        } else {
            vec![true; tokens.len()]
        };
        let (tokens, labelled) = tokens
            .iter()
            .copied()
            .zip(labelled)
            .zip(real)
            .filter_map(|(pair, real)| real.then_some(pair))
            .unzip();
        Ok(vec![Sample::new(tokens, labelled)])
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn sample(row: Value) -> Result<Sample> {
        let row = Row { place: String::new(), fields: row.as_object().unwrap().clone() };
        Ok(Tokenized.samples(&row, None, usize::MAX)?.remove(0))
    }

    #[test]
    fn an_end_token_that_doubles_as_padding_is_a_label() {
        let expected = (vec![5, 7, 8, 2], vec![false, true, true, true]);
        for row in [
            json!({"input_ids": [5, 7, 8, 2], "loss_mask": [1, 1, 1, 1]}),
            json!({"input_ids": "[5, 7, 8, 2]", "loss_mask": [false, true, true, 1.0]}),
            json!({"input_ids": [5, 7, 8, 2, 2], "labels": [-100, 7, 8, 2, 2], "attention_mask": [1, 1, 1, 1, 0]}),
        ] {
            let Sample { tokens, labelled, .. } = sample(row).unwrap();
            assert_eq!((tokens, labelled), expected);
        }
    }

    #[test]
    fn a_bad_entry_is_named() {
        for (row, message) in [
            (json!({"input_ids": [5, -1], "loss_mask": [1, 1]}), "`input_ids[1]` is -1"),
            (json!({"input_ids": [5, 6], "loss_mask": [1, 2]}), "`loss_mask[1]` is 2"),
            (json!({"input_ids": [5, 6], "loss_mask": [1]}), "1 entries for 2"),
            (json!({"input_ids": [5, 6], "labels": [6, -100]}), "`labels[0]` is 6"),
            (json!({"input_ids": [5, 6], "lossmask": [1, 1]}), "no `loss_mask`"),
        ] {
            assert!(sample(row).unwrap_err().to_string().contains(message), "{message}");
        }
    }
}
