//! The mean of several exported models of one architecture.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::DType;
use serde_json::Value;

use super::huggingface::carry_files;
use crate::data::tokenizer;
use crate::error::{Error, Result};
use crate::io::Source;
use crate::io::weights::{self, Pending, Stored};
use crate::models::{Vocabulary, vocabulary, weight_files};

/// Keys of `config.json` that say only how a model was stored.
const INCIDENTAL: [&str; 3] = ["dtype", "torch_dtype", "transformers_version"];

struct Member {
    config: Value,
    tensors: BTreeMap<String, Stored>,
    vocabulary: Option<Vocabulary>,
    tokenizer: BTreeMap<String, String>,
}

impl Member {
    fn read(source: &Source) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for file in weight_files(source)? {
            tensors.extend(weights::list(&source.fetch(&file)?)?);
        }
        let offsets = tensors
            .get(vocabulary::OFFSETS)
            .map(|offsets| Vocabulary::from_offsets(offsets, u32::MAX as usize));
        let vocabulary = offsets.transpose()?.or(Vocabulary::read(source, u32::MAX as usize)?);
        Ok(Self {
            config: source.json("config.json")?.unwrap_or_default(),
            tensors,
            vocabulary,
            tokenizer: tokenizer::hashes(source)?,
        })
    }

    /// The first thing that keeps the two from being averaged.
    fn difference(&self, other: &Self) -> Option<String> {
        let keys = [&self.config, &other.config]
            .into_iter()
            .filter_map(Value::as_object)
            .flat_map(|config| config.keys());
        let mut keys = keys.filter(|key| !INCIDENTAL.contains(&key.as_str()));
        let shape =
            |member: &Self, name: &String| member.tensors.get(name).map(|stored| stored.shape.clone());
        let mut names = self.tensors.keys().chain(other.tensors.keys());
        (keys.find(|key| self.config[key] != other.config[key]))
            .map(|key| format!("`{key}`, which is {} and {}", self.config[key], other.config[key]))
            .or(names
                .find(|name| shape(self, name) != shape(other, name))
                .map(|name| format!("the tensor {name}")))
            .or((self.tokenizer != other.tokenizer).then(|| "their tokenizers".into()))
            .or((self.vocabulary != other.vocabulary).then(|| "their draft vocabularies".into()))
    }
}

/// Writes the mean into `folder`, a tensor at a time, in the first model's types. Each model comes with its name for people.
pub fn merge(models: &[(String, Source)], folder: &Path) -> Result<()> {
    let members: Vec<Member> =
        models.iter().map(|(_, source)| Member::read(source)).collect::<Result<_>>()?;
    let (first, members) = (&members[0], &members);
    if let Some((name, difference)) =
        models.iter().zip(members).find_map(|((name, _), other)| Some((name, first.difference(other)?)))
    {
        return Err(Error::input(format!("{} and {name} differ in {difference}", models[0].0))
            .hint("only runs of one architecture can be averaged"));
    }
    let averaged = first
        .tensors
        .iter()
        .filter(|(name, _)| ![vocabulary::OFFSETS, vocabulary::MEMBERS].contains(&name.as_str()));
    let averaged = averaged.map(|(name, stored)| {
        let produce = Box::new(move || {
            let each = members
                .iter()
                .map(|member| Result::<_>::Ok(member.tensors[name].read()?.to_dtype(DType::F64)?));
            let total = each.reduce(|total, more| Ok((total? + more?)?)).expect("there is a first model")?;
            Ok((total / members.len() as f64)?.to_dtype(DType::F32)?)
        });
        Ok(Pending { name: name.clone(), shape: stored.shape.clone(), dtype: stored.dtype()?, produce })
    });
    let mut tensors: Vec<Pending> = averaged.collect::<Result<_>>()?;
    match (&first.vocabulary, first.tensors.get(vocabulary::MEMBERS)) {
        (Some(vocabulary), Some(whole)) => tensors.extend(vocabulary.tensors(whole.shape.iter().product())?),
        (Some(vocabulary), None) => vocabulary.write(folder)?,
        (None, _) => {}
    }
    crate::io::atomic::write_json(&folder.join("config.json"), &first.config)?;
    weights::write_model(folder, &tensors)?;
    carry_files(&models[0].1, folder)
}
