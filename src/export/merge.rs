//! Averages the weights of several exported models with the same architecture.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::DType;
use serde_json::Value;

use super::huggingface::copy_side_files;
use crate::data::tokenizer;
use crate::error::{Error, Result};
use crate::io::Source;
use crate::io::weights::{self, Pending, Stored};
use crate::models::{Lineage, Vocabulary, vocabulary, weight_files};

/// Keys of `config.json` that say only how a model was stored or trained.
const IGNORED_KEYS: [&str; 4] = ["dtype", "torch_dtype", "transformers_version", "ttt_length"];

/// A model, with its name for messages.
pub struct Named {
    pub name: String,
    pub source: Source,
    pub lineage: Option<Lineage>,
}

struct Member {
    config: Value,
    tensors: BTreeMap<String, Stored>,
    vocabulary: Option<Vocabulary>,
    tokenizer: BTreeMap<String, String>,
}

impl Member {
    fn read(source: &Source) -> Result<Self> {
        if source.is_adapter() {
            return Err(Error::input(format!(
                "{} is an adapter, and only full models can be averaged",
                source.name
            ))
            .hint("pass its run folder instead, or that run's model/"));
        }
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

    /// The first difference that prevents averaging the two.
    fn difference(&self, other: &Self) -> Option<String> {
        let keys = [&self.config, &other.config]
            .into_iter()
            .filter_map(Value::as_object)
            .flat_map(|config| config.keys());
        let mut keys = keys.filter(|key| !IGNORED_KEYS.contains(&key.as_str()));
        let shape =
            |member: &Self, name: &String| member.tensors.get(name).map(|stored| stored.shape.clone());
        let mut names = self.tensors.keys().chain(other.tensors.keys());
        if let Some(key) = keys.find(|key| self.config[key] != other.config[key]) {
            Some(format!("`{key}`, which is {} and {}", self.config[key], other.config[key]))
        } else if let Some(name) = names.find(|name| shape(self, name) != shape(other, name)) {
            Some(format!("the tensor {name}"))
        } else if self.tokenizer != other.tokenizer {
            Some("their tokenizers".into())
        } else if self.vocabulary != other.vocabulary {
            Some("their draft vocabularies".into())
        } else {
            None
        }
    }
}

/// Writes the average into `folder`, one tensor at a time, in the first model's dtypes.
pub fn merge(models: &[Named], folder: &Path) -> Result<()> {
    let members: Vec<Member> =
        models.iter().map(|model| Member::read(&model.source)).collect::<Result<_>>()?;
    let first = &members[0];
    let members = &members;
    if let Some((name, difference)) =
        models.iter().zip(members).find_map(|(model, other)| Some((&model.name, first.difference(other)?)))
    {
        return Err(Error::input(format!("{} and {name} differ in {difference}", models[0].name))
            .hint("only runs of one architecture can be averaged"));
    }
    let mut known = models.iter().filter_map(|model| Some((&model.name, model.lineage.as_ref()?)));
    if let Some((name, lineage)) = known.next() {
        if let Some((other, theirs)) = known.find(|(_, theirs)| theirs.start != lineage.start) {
            let layers = format!(": they keep the layers {:?} and {:?}", lineage.layers, theirs.layers);
            let why = if lineage.layers == theirs.layers { "" } else { &layers };
            return Err(Error::input(format!("{name} and {other} did not start from the same weights{why}"))
                .hint("their average would be worse than either; train the runs from the same `model.init`, or with the same seed and layers"));
        }
        lineage.write(folder)?;
    }
    let averaged = first
        .tensors
        .iter()
        .filter(|(name, _)| ![vocabulary::OFFSETS, vocabulary::MEMBERS].contains(&name.as_str()));
    let averaged = averaged.map(|(name, stored)| {
        let produce = Box::new(move || {
            let each = members
                .iter()
                .map(|member| Result::<_>::Ok(member.tensors[name].read_finite()?.to_dtype(DType::F64)?));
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
    copy_side_files(&models[0].source, folder)
}
