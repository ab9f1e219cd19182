//! A checkpoint's tensors: downloading them, and checking their headers against its config.

use std::collections::{BTreeMap, BTreeSet};

use super::adapter;
use super::files::{ModelFiles, is_safetensors};
use super::quantization::Fp8;
use crate::error::{Error, Result};
use crate::io::torch;
use crate::io::weights::{self, Stored};
use crate::models::decoder::{DecoderSpec, EMBEDDING, HEAD};
use crate::models::experts;
use crate::models::families::Family;
use crate::ops::ParamSpec;

/// The checkpoint's tensors by the model's names, after checking them against `expected`.
pub fn list(
    files: &ModelFiles,
    fp8: Option<&Fp8>,
    family: &dyn Family,
    decoder: &DecoderSpec,
    expected: &[ParamSpec],
) -> Result<BTreeMap<String, Stored>> {
    let mut all = Vec::new();
    for file in &files.weight_files {
        let path = files.source.fetch(file)?;
        let listed = if is_safetensors(file) {
            weights::list(&path)?.into_values().collect()
        } else {
            torch::state(&path, None)?
        };
        all.extend::<Vec<_>>(listed);
    }
    let mut found = by_name(all, fp8, &|stored| family.unpack(stored, decoder))
        .map_err(|error| error.within(&files.source.name))?;
    // Old checkpoints store these, which follow from the config.
    found.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
    let is_tied = expected.iter().all(|spec| spec.name != HEAD);
    if is_tied && let Some(head) = found.remove(HEAD) {
        let embedding = found.entry(EMBEDDING.into()).or_insert_with(|| head.clone());
        check_tie(embedding, &head, &files.source.name)?;
    }
    check(&found, expected).map_err(|error| error.within(&files.source.name))?;
    adapter::apply(&files.source, family, decoder, &mut found).map(|()| found)
}

/// Converts a checkpoint's tensors to the model's layout: pairs FP8 weights with their scales, renames them, and
/// stacks the experts.
pub fn by_name(
    mut tensors: Vec<Stored>,
    fp8: Option<&Fp8>,
    unpack: &dyn Fn(Stored) -> Vec<(String, Stored)>,
) -> Result<BTreeMap<String, Stored>> {
    if let Some(fp8) = fp8 {
        tensors = fp8.pair(tensors)?;
    }
    let mut found = tensors.into_iter().flat_map(unpack).collect();
    experts::stack(&mut found).map(|()| found)
}

fn check_tie(embedding: &Stored, head: &Stored, source: &str) -> Result<()> {
    let flat =
        |stored: &Stored| -> Result<_> { Ok(stored.read()?.to_dtype(embedding.dtype()?)?.flatten_all()?) };
    if embedding.shape == head.shape && flat(embedding)?.eq(&flat(head)?)?.min(0)?.to_scalar::<u8>()? == 1 {
        return Ok(());
    }
    Err(Error::input(format!(
        "{source}: config.json ties the LM head to the embedding, but their weights differ"
    ))
    .hint("set `tie_word_embeddings` to false in config.json"))
}

fn check(found: &BTreeMap<String, Stored>, specs: &[ParamSpec]) -> Result<()> {
    let hint = "the weights and config.json must belong to the same model";
    for ParamSpec { name, shape, .. } in specs {
        let stored = found
            .get(name)
            .ok_or_else(|| Error::input(format!("the weights have no tensor {name}")).hint(hint))?;
        if stored.shape != *shape {
            let message =
                format!("{} has shape {:?}, but config.json implies {shape:?}", stored.name, stored.shape);
            return Err(Error::input(message).hint(hint));
        }
        stored.dtype()?;
    }
    let used: BTreeSet<&String> = specs.iter().map(|spec| &spec.name).collect();
    match found.iter().find(|(name, _)| !used.contains(name)) {
        Some((_, extra)) => {
            Err(Error::input(format!("the weights have an unexpected tensor, {}", extra.name)).hint(hint))
        }
        None => Ok(()),
    }
}
