//! A repository's weights: finding them, checking them against its config, and reading them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use candle_core::{DType, Tensor};
use serde::Deserialize;

use super::Repository;
use super::decoder::{EMBEDDING, HEAD};
use super::repository::once;
use super::voxtral::AudioConfig;
use crate::error::{Error, Result};
use crate::ops::ParamSpec;
use crate::store::weights::{self, INDEX, SINGLE, Stored};
use crate::store::{Source, hash};

impl Repository {
    /// A tensor, by its decoder-relative name here.
    pub(super) fn read(&self, spec: &ParamSpec) -> Result<Tensor> {
        self.init.map_or_else(|| self.tensors()?[&spec.name].read(), |init| init.draw(spec))
    }

    pub(super) fn dtype_of(&self, name: &str) -> Result<DType> {
        self.tensors()?.get(name).map_or(Ok(DType::F32), Stored::dtype)
    }

    /// The type that the weights are stored in, as far as the config knows before they are here.
    pub fn dtype(&self) -> Result<DType> {
        if !self.needs_download() {
            return self.dtype_of(EMBEDDING);
        }
        let declared = ["dtype", "torch_dtype"].into_iter().find_map(|key| self.config[key].as_str());
        Ok(if declared == Some("float32") { DType::F32 } else { DType::BF16 })
    }

    /// Downloads the weights if need be, and checks their headers against the config.
    pub fn tensors(&self) -> Result<&BTreeMap<String, Stored>> {
        once(&self.tensors, || {
            let mut found = BTreeMap::new();
            if self.init.is_some() {
                return Ok(found);
            }
            for file in &self.weight_files {
                let listed = weights::list(&self.source.fetch(file)?)?;
                found.extend(listed.into_values().flat_map(|stored| self.layout.unpack(stored)));
            }
            // Old checkpoints store these, which follow from the config.
            found.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
            if let Some(head) = self.decoder.tied.then(|| found.remove(HEAD)).flatten() {
                let embedding = found.entry(EMBEDDING.into()).or_insert_with(|| head.clone());
                self.check_tie(embedding, &head)?;
            }
            self.check(&found).map_err(|error| error.within(&self.source.name))?;
            Ok(found)
        })
    }

    fn check_tie(&self, embedding: &Stored, head: &Stored) -> Result<()> {
        let flat = |stored: &Stored| -> Result<_> {
            Ok(stored.read()?.to_dtype(embedding.dtype()?)?.flatten_all()?)
        };
        if embedding.shape == head.shape && flat(embedding)?.eq(&flat(head)?)?.min(0)?.to_scalar::<u8>()? == 1
        {
            return Ok(());
        }
        Err(Error::input(format!(
            "{}: config.json ties the head to the embedding, but they differ",
            self.source.name
        ))
        .hint("set `tie_word_embeddings` to false there"))
    }

    fn check(&self, found: &BTreeMap<String, Stored>) -> Result<()> {
        let mend = "the weights and config.json must belong to the same model";
        let specs = [self.decoder.specs(), self.other_specs()].concat();
        for ParamSpec { name, shape, .. } in &specs {
            let stored =
                found.get(name).ok_or_else(|| Error::input(format!("the weights lack {name}")).hint(mend))?;
            if stored.shape != *shape {
                let message =
                    format!("{} is {:?}, and config.json calls for {shape:?}", stored.name, stored.shape);
                return Err(Error::input(message).hint(mend));
            }
            stored.dtype()?;
        }
        let used: BTreeSet<&String> = specs.iter().map(|spec| &spec.name).collect();
        match found.iter().find(|(name, _)| !used.contains(name)) {
            Some((_, extra)) => {
                Err(Error::input(format!("the tensor {} has no place in the model", extra.name)).hint(mend))
            }
            None => Ok(()),
        }
    }

    /// The tensors that are not the decoder's.
    pub(super) fn other_specs(&self) -> Vec<ParamSpec> {
        self.audio.iter().flat_map(AudioConfig::specs).collect()
    }
}

/// Identifies the contents of a model's weight files.
pub fn weights_hash(source: &Source) -> Result<String> {
    let each = weight_files(source)?.into_iter().map(|file| source.hash(&file));
    Ok(hash::of_json(&each.collect::<Result<_>>()?))
}

pub fn weight_files(source: &Source) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    if source.has(SINGLE) {
        return Ok([SINGLE.into()].into());
    }
    let Some(index) = source.json::<Index>(INDEX)? else {
        return Err(Error::input(format!("{} has neither {SINGLE} nor {INDEX}", source.name)).hint(
            "weights are read as safetensors, which `save_pretrained` writes; offline, they must be cached",
        ));
    };
    let files: BTreeSet<String> = index.weight_map.into_values().collect();
    match files
        .iter()
        .find(|file| !Path::new(file).components().all(|part| matches!(part, Component::Normal(_))))
    {
        Some(file) => {
            Err(Error::input(format!("{}/{INDEX} names {file}, which lies outside the folder", source.name)))
        }
        None => Ok(files),
    }
}
