//! `[sweep.variants]`: axes whose values are named layers.

use toml::{Table, Value};

use super::origins::Origins;
use super::schema::Node;
use super::{axes, check, paths};
use crate::error::{Error, Result};

fn merge_into(table: &mut Table, more: Table) -> Result<()> {
    for (name, value) in more {
        match (table.get_mut(&name), value) {
            (None, value) => drop(table.insert(name, value)),
            (Some(Value::Table(own)), Value::Table(inner)) => merge_into(own, inner)?,
            _ => return Err(Error::input(format!("this variant sets `{name}` twice"))),
        }
    }
    Ok(())
}

/// Nests its dotted keys, checks it, and makes its paths absolute.
fn normalize_variant(variant: &mut Table, locate: &dyn Fn(&str, bool) -> String) -> Result<()> {
    for (key, value) in std::mem::take(variant) {
        merge_into(variant, axes::nest(&key, value))?;
    }
    if let Some(key) = ["sweep", "name", "extends"].into_iter().find(|key| variant.contains_key(*key)) {
        return Err(Error::input(format!("a variant cannot set `{key}`")).key(key));
    }
    check::layer(Node::root(), variant, "")?;
    for key in variant.get("unset").and_then(Value::as_array).into_iter().flatten() {
        check::dotted(key.as_str().unwrap_or_default())?;
    }
    paths::rewrite(Node::root(), variant, locate);
    Ok(())
}

/// Checks the variants of one layer, and makes their paths absolute.
pub fn normalize(sweep: &mut Table, locate: &dyn Fn(&str, bool) -> String) -> Result<()> {
    for (axis, variants) in sweep.get_mut("variants").and_then(Value::as_table_mut).into_iter().flatten() {
        let key = format!("sweep.variants.{axis}");
        let misshapen = |key: String| {
            Error::input("a variant is a name with a table of keys")
                .hint("under [sweep.variants.size], write one such as `small = { \"model.hidden_size\" = 64 }`, or `plain = {}`")
                .key(key)
        };
        let variants = match variants {
            Value::Table(variants) => variants,
            Value::Boolean(false) => continue,
            _ => return Err(misshapen(key)),
        };
        for (name, variant) in variants {
            match variant {
                Value::Table(variant) if !name.trim().is_empty() => normalize_variant(variant, locate)
                    .map_err(|mut error| {
                        error.0.key = Some(format!("{key}.{name}.{}", error.0.key.unwrap_or_default()));
                        error
                    })?,
                Value::Boolean(false) => {}
                _ => return Err(misshapen(format!("{key}.{name}"))),
            }
        }
    }
    Ok(())
}

/// After merging: drops what is `false`, and puts each axis's variants back in the order in which they were written.
pub fn arrange(sweep: &mut Table, origins: &Origins) -> Result<()> {
    let Some(Value::Table(axes)) = sweep.get_mut("variants") else { return Ok(()) };
    axes.retain(|_, variants| variants.is_table());
    for (axis, variants) in axes.iter_mut().filter_map(|(axis, own)| Some((axis, own.as_table_mut()?))) {
        let key = format!("sweep.variants.{axis}");
        let mut kept =
            Vec::from_iter(std::mem::take(variants).into_iter().filter(|(_, variant)| variant.is_table()));
        if kept.is_empty() {
            return Err(Error::input(format!("the axis `{axis}` has no variant"))
                .hint("add one, or remove the axis")
                .key(key));
        } else if axis == "seed" {
            return Err(Error::input("variants cannot be called `seed`")
                .hint("`sweep.seeds` repeats the trials")
                .key(key));
        }
        kept.sort_by_key(|(name, _)| {
            origins.0.get(&format!("{key}.{name}")).map_or(usize::MAX, |place| place.span.start)
        });
        *variants = kept.into_iter().collect();
    }
    Ok(())
}
