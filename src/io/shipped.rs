//! The recipes that come with runner, and their data. They are part of the binary.

use std::path::Path;

use include_dir::{Dir, include_dir};
use sha2::{Digest, Sha256};

use super::atomic;
use crate::error::{Error, FileContext, Result, suggest};

static RECIPES: Dir = include_dir!("$CARGO_MANIFEST_DIR/recipes");

/// Whether a path such as `recipes/quickstart.toml` names one of them.
pub fn has(path: &Path) -> bool {
    path.strip_prefix("recipes").is_ok_and(|inside| RECIPES.contains(inside))
}

/// Extracts all of them into a new `folder`.
pub fn unpack(folder: &Path) -> Result<()> {
    atomic::write_folder(folder, |new| RECIPES.extract(new).writing(folder))
}

/// A file of `recipes/data`, and its SHA-256.
pub fn data(name: &str) -> Result<(&'static [u8], String)> {
    let folder = RECIPES.get_dir("data").expect("the recipes have data");
    let file = folder.get_file(Path::new("data").join(name)).ok_or_else(|| {
        let names = folder.files().filter_map(|file| file.path().file_name()?.to_str());
        Error::input(format!("runner ships no data named `{name}`")).hint(suggest(name, names))
    })?;
    Ok((file.contents(), hex::encode(Sha256::digest(file.contents()))))
}

/// Recipes name these by `shipped://`, and their contents are part of runs' ids.
#[cfg(test)]
#[test]
fn shipped_data_never_changes() {
    assert_eq!(
        data("quickstart_prompts.jsonl").unwrap().1,
        "885cb1b71a544a90e09cb9e2468003dab534e1ce62822e743c701bc7c2c673b4"
    );
    assert_eq!(
        data("email_prompts.jsonl").unwrap().1,
        "bae85b3a0c77e35be3ee990860ac546f8018e66383a6c688e002a571152d19e6"
    );
    assert_eq!(
        data("llmc_batch.bin").unwrap().1,
        "f3cb1f678d40cf5a120662b12a20fdacc5bd2e08c13ebb230a93e9f6f82f1df4"
    );
}
