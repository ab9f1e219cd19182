//! Matches the tensors of `model.init` to a model's. It goes by name, renumbers pruned layers, and checks that the
//! settings agree.

use std::collections::BTreeMap;

use candle_core::{DType, Tensor};

use super::adapter;
use super::base::BaseModel;
use super::quantization::Fp8;
use super::warm::{Mismatch, WarmStart};
use super::weights;
use crate::error::{Error, Result};
use crate::io::weights::Stored;
use crate::models::decoder::{DecoderSpec, EMBEDDING, HEAD, in_layer};
use crate::models::families::family_of;
use crate::models::vocabulary;
use crate::ops::ParamSpec;

/// What a warm start needs to know of a model.
pub struct ModelLayout<'a> {
    pub identity: String,
    pub tensors: Vec<ParamSpec>,
    /// For a standard decoder: the source's spec, and the indices of the layers that are kept.
    pub decoder: Option<(&'a DecoderSpec, &'a [usize])>,
    /// Whether its weights are random unless they are loaded, and whether its head covers a draft vocabulary.
    pub is_random_init: bool,
    pub has_draft_head: bool,
    /// Whether unexpected tensors and differing settings are errors.
    pub is_strict: bool,
    pub unpack: &'a dyn Fn(Stored) -> Vec<(String, Stored)>,
    pub ignores: &'a dyn Fn(&str) -> bool,
}

pub struct LoadedWeights {
    /// The tensors to load, by the model's names.
    pub matched: BTreeMap<String, Stored>,
    pub report: String,
    /// Whether some layer comes from a stored one with another number.
    pub renumbers: bool,
}

fn values(stored: &Stored) -> Result<Vec<f32>> {
    Ok(stored.read()?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
}

fn listed(names: &[String]) -> String {
    const SHOWN: usize = 16;
    names[..names.len().min(SHOWN)].join("; ") + if names.len() > SHOWN { "; ..." } else { "" }
}

impl WarmStart {
    fn decoder(&self) -> Option<DecoderSpec> {
        family_of(&self.config).and_then(|family| family.decoder(&self.config)).ok()
    }

    fn refuse(&self, problem: String) -> Error {
        Error::input(format!("{} {problem}", self.name())).hint(
            "make the model's settings match it, rename tensors with `init_rename`, or set `init_mismatch = \"skip\"`",
        )
    }

    /// Whether its config has more than `kept` layers. `None` if it has no usable config.
    pub fn is_deeper_than(&self, kept: usize) -> Option<bool> {
        self.decoder().map(|own| own.layers.len() > kept)
    }

    /// A draft's embedding, if it stores one that is not a copy of its target's.
    pub fn own_embedding(&self, target: &BaseModel) -> Result<Option<Stored>> {
        let Some(own) =
            self.stored()?.iter().find(|stored| stored.name.trim_start_matches("model.") == EMBEDDING)
        else {
            return Ok(None);
        };
        let spec = target.decoder.table(EMBEDDING);
        if own.shape != spec.shape {
            return Err(Error::input(format!(
                "{} has {EMBEDDING} with shape {:?}, but the target's has shape {:?}",
                self.name(),
                own.shape,
                spec.shape
            ))
            .hint("use the target that the draft was trained for"));
        }
        let theirs: Tensor = target.read(&spec)?.to_dtype(own.dtype()?)?;
        let is_copy = own.read()?.eq(&theirs)?.min_all()?.to_scalar::<u8>()? == 1;
        Ok((!is_copy).then(|| own.clone()))
    }

    /// For each stored layer, its index in the source model. That has `depth` layers, of which the model keeps
    /// `kept`.
    fn source_layers(
        &self,
        found: &BTreeMap<String, Stored>,
        kept: &[usize],
        depth: usize,
    ) -> Result<Vec<usize>> {
        let seen = found.keys().filter_map(|name| Some(in_layer(name)?.0 + 1)).max().unwrap_or(0);
        let count = self.decoder().map_or(seen, |own| own.layers.len());
        match &self.layers {
            _ if kept.len() == depth || count == depth => Ok((0..depth).collect()),
            Some(layers) if !layers.is_empty() => Ok(layers.clone()),
            _ if count <= kept.len() => Ok(kept.into()),
            _ if self.config.is_null() => Ok((0..depth).collect()),
            _ => Err(self.refuse(format!(
                "has {count} layers, and does not record which of the source's {depth} layers they are"
            ))),
        }
    }

    /// Refuses weights that were trained with other settings than the model's. `pairs` holds (stored layer, source
    /// layer).
    fn check_settings(&self, model: &ModelLayout, pairs: &[(usize, usize)]) -> Result<()> {
        if let Some((theirs, (ours, _))) = self.decoder().zip(model.decoder) {
            let pairs = pairs.iter().filter(|(stored, _)| *stored < theirs.layers.len());
            let mut settings =
                pairs.flat_map(|&(stored, own)| theirs.settings(stored).into_iter().zip(ours.settings(own)));
            if let Some(((name, then), (_, now))) = settings.find(|(then, now)| then != now) {
                return Err(self.refuse(format!("was trained with {name} {then}, but the model has {now}")));
            }
        } else if let Some(origin) = &self.checkpoint
            && self.config.is_null()
            && model.is_random_init
            && !origin.source.starts_with(&model.identity)
        {
            return Err(Error::input(format!(
                "{} is a checkpoint of a model with other settings, which its run did not record",
                self.name()
            ))
            .hint("export it with `runner export` and start from that, or copy that run's [model] into the recipe"));
        }
        Ok(())
    }

    /// The stored tensors by the model's names, without those of pruned layers; and whether any layer was renumbered.
    fn renumbered(&self, model: &ModelLayout) -> Result<(BTreeMap<String, Stored>, bool)> {
        let mut found = Fp8::of(&self.config)
            .and_then(|fp8| weights::by_name(self.stored()?.clone(), fp8.as_ref(), model.unpack))?;
        if let Some(folder) = self.folder().filter(|folder| folder.is_adapter()) {
            let family = family_of(&self.config)?;
            adapter::apply(folder, family, &family.decoder(&self.config)?, &mut found)?;
        }
        let Some((source, kept)) = model.decoder else {
            if model.is_strict {
                self.check_settings(model, &[])?;
            }
            return Ok((found, false));
        };
        let stored = self.source_layers(&found, kept, source.layers.len())?;
        let pairs = Vec::from_iter(
            kept.iter().filter_map(|own| Some((stored.iter().position(|layer| layer == own)?, *own))),
        );
        if model.is_strict {
            if pairs.len() < kept.len() {
                return Err(
                    self.refuse(format!("has the source's layers {stored:?}, but the model keeps {kept:?}"))
                );
            }
            self.check_settings(model, &pairs)?;
        }
        let rename = |(name, tensor): (String, Stored)| match in_layer(&name)
            .filter(|(index, _)| *index < stored.len())
        {
            Some((index, rest)) => {
                let own = kept.iter().position(|layer| *layer == stored[index])?;
                Some((format!("layers.{own}.{rest}"), tensor))
            }
            None => Some((name, tensor)),
        };
        Ok((found.into_iter().filter_map(rename).collect(), !stored.starts_with(kept)))
    }

    pub fn match_weights(&self, model: &ModelLayout) -> Result<LoadedWeights> {
        let (mut found, renumbers) = self.renumbered(model)?;
        let mode = self.settings.init_mismatch;
        let mut matched = BTreeMap::new();
        let mut cropped = Vec::new();
        let mut skipped = Vec::new();
        let mut absent = Vec::new();
        for ParamSpec { name, alias, shape, .. } in model.tensors.iter().cloned() {
            let tied = alias.and_then(|alias| found.remove(&alias));
            let own = found.remove(&name);
            if let (Some(own), Some(tied), true) = (&own, &tied, model.is_strict)
                && values(own)? != values(tied)?
            {
                return Err(self
                    .refuse(format!("has a separate {}, but the model ties it to {name}", tied.name))
                    .hint("set `tie_word_embeddings = false`, or `init_mismatch = \"skip\"`"));
            }
            let Some(stored) = own.or(tied) else {
                if mode == Mismatch::Error && model.is_random_init {
                    return Err(self.refuse(format!("lacks {name}")));
                }
                absent.push(name);
                continue;
            };
            stored.dtype()?;
            // A draft's head cannot be cropped, since its rows belong to another draft vocabulary.
            let crops = mode == Mismatch::Crop && (name != HEAD || !model.has_draft_head);
            if stored.shape == shape {
                matched.insert(name, stored);
            } else if mode == Mismatch::Error {
                return Err(self.refuse(format!(
                    "has {name} with shape {:?}, but the model needs {shape:?}",
                    stored.shape
                )));
            } else if crops && stored.shape.get(1..) == Some(&shape[1..]) && stored.shape[0] > shape[0] {
                cropped.push(format!("{name} {:?} to {shape:?}", stored.shape));
                matched.insert(name, stored.cropped(shape[0]));
            } else {
                skipped.push(format!("{name} {:?}, not {shape:?}", stored.shape));
            }
        }
        found.retain(|name, _| ![vocabulary::OFFSETS, vocabulary::MEMBERS].contains(&name.as_str()));
        // These change nothing that the model computes.
        let is_unused = |name: &str, stored: &Stored| {
            (model.ignores)(name)
                || name.ends_with("rotary_emb.inv_freq")
                || name.ends_with(".bias")
                    && values(stored).is_ok_and(|bias| bias.iter().all(|&value| value == 0.0))
        };
        let unknown = Vec::from_iter(
            found.iter().filter(|(name, own)| !is_unused(name, own)).map(|(name, _)| name.clone()),
        );
        if matched.is_empty() {
            let all = listed(&[skipped, unknown].concat());
            return Err(self.refuse(format!("has no tensor that fits the model; it has {all}")));
        } else if model.is_strict && !unknown.is_empty() {
            return Err(
                self.refuse(format!("has tensors that the model does not have: {}", listed(&unknown)))
            );
        }
        let mut report =
            format!("init from {}: loaded {} tensors", self.name(), matched.len() - cropped.len());
        let ignored = Vec::from_iter(found.into_keys());
        for (what, names) in
            [("cropped", cropped), ("skipped", skipped), ("found nothing for", absent), ("ignored", ignored)]
        {
            if !names.is_empty() {
                report += &format!("\n  {what} {}: {}", names.len(), listed(&names));
            }
        }
        if let Some(read) = self.tokens_processed()? {
            report += &format!(
                "\n  it was trained on {read} tokens; set `data.start_token = {read}` to continue from there"
            );
        }
        Ok(LoadedWeights { matched, report, renumbers })
    }
}
