//! A draft vocabulary: the only tokens that a draft proposes.

use std::path::Path;
use std::sync::Arc;

use candle_core::{Device, Tensor};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::io::weights::{Pending, Stored};
use crate::io::{Source, atomic, text};

/// Holds the vocabulary of a model whose weight files cannot have `d2t` and `t2d` tensors.
pub const FILE: &str = "draft_vocab.json";
/// Offsets: logit i stands for the token i + `d2t[i]`.
pub const OFFSETS: &str = "d2t";
/// Whether each of the target's tokens is in the vocabulary.
pub const MEMBERS: &str = "t2d";
const FORMAT: u32 = 1;

/// Token ids, in increasing order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<u32>", into = "Vec<u32>")]
pub struct Vocabulary(Arc<[u32]>);

impl From<Vec<u32>> for Vocabulary {
    fn from(ids: Vec<u32>) -> Self {
        Self(ids.into())
    }
}

impl From<Vocabulary> for Vec<u32> {
    fn from(vocabulary: Vocabulary) -> Self {
        vocabulary.ids().into()
    }
}

#[derive(Serialize, Deserialize)]
struct Written {
    format: u32,
    ids: Vec<i64>,
}

impl Vocabulary {
    /// The `size` tokens with the highest counts. Ties go to the lower id.
    pub fn commonest(counts: &[u64], size: usize) -> Self {
        let mut ids: Vec<u32> = (0..counts.len() as u32).collect();
        ids.sort_by_key(|&id| std::cmp::Reverse(counts[id as usize]));
        ids.truncate(size);
        ids.sort_unstable();
        ids.into()
    }

    pub fn ids(&self) -> &[u32] {
        &self.0
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Selects its tokens' rows from a full embedding or LM head.
    pub fn rows_of(&self, table: &Tensor) -> Result<Tensor> {
        Ok(table.contiguous()?.index_select(&Tensor::new(self.ids(), table.device())?, 0)?)
    }

    fn checked(ids: Vec<i64>, vocab: usize, place: &Path) -> Result<Self> {
        if ids.is_empty()
            || !ids.is_sorted_by(|a, b| a < b)
            || ids.iter().any(|id| !(0..vocab as i64).contains(id))
        {
            return Err(Error::input(format!(
                "{}: the draft vocabulary's token ids must be in increasing order and below {vocab}",
                place.display()
            ))
            .hint("the draft must have been trained for this target"));
        }
        Ok(Self(ids.into_iter().map(|id| id as u32).collect()))
    }

    pub fn from_offsets(offsets: &Stored, vocab: usize) -> Result<Self> {
        let ids = (0i64..).zip(offsets.read_integers()?).map(|(logit, offset)| logit.saturating_add(offset));
        Self::checked(ids.collect(), vocab, &offsets.file)
    }

    /// [`OFFSETS`] and [`MEMBERS`], for a target of `vocab` tokens.
    pub fn tensors(&self, vocab: usize) -> Result<[Pending<'static>; 2]> {
        let offsets = (0..).zip(self.ids()).map(|(logit, &id)| i64::from(id) - logit);
        let members =
            Vec::from_iter((0..vocab as u32).map(|token| u8::from(self.0.binary_search(&token).is_ok())));
        Ok([
            Pending::ready(OFFSETS, Tensor::from_iter(offsets, &Device::Cpu)?),
            Pending::ready(MEMBERS, Tensor::new(members, &Device::Cpu)?),
        ])
    }

    /// Reads the source's [`FILE`], if it has one.
    pub fn read(source: &Source, vocab: usize) -> Result<Option<Self>> {
        let Some(path) = source.has(FILE).then(|| source.fetch(FILE)).transpose()? else { return Ok(None) };
        text::check_format(&path, FORMAT)?;
        Self::checked(text::read_json::<Written>(&path)?.ids, vocab, &path).map(Some)
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let ids = self.0.iter().copied().map(i64::from).collect();
        atomic::write_json(&folder.join(FILE), &Written { format: FORMAT, ids })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commonest_tokens_export_as_offsets() {
        let vocabulary = Vocabulary::commonest(&[0, 1, 7, 0, 0, 2, 0, 0, 0, 9, 2], 3);
        assert_eq!(vocabulary.ids(), [2, 5, 9]);
        let [offsets, members] = vocabulary.tensors(11).unwrap().map(|tensor| (tensor.produce)().unwrap());
        assert_eq!(offsets.to_vec1::<i64>().unwrap(), [2, 4, 7]);
        assert_eq!(members.to_vec1::<u8>().unwrap(), [0, 0, 1, 0, 0, 1, 0, 0, 0, 1, 0]);
    }
}
