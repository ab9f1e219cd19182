//! `kind = "pseudo_labels"`: one file for each clip, with its prompt, embeddings and transcript.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Device, Tensor};

use crate::data::{FileTypes, Sample};
use crate::error::{Error, Result, suggest};
use crate::io::torch::{self, Entry};
use crate::io::weights::{self, Pending, Stored};

pub const FILE_TYPES: FileTypes = FileTypes {
    extensions: &["pt", "pth", "safetensors"],
    advice: "put one .pt or .safetensors label file for each clip there, or name your own folder with --set data.path=...",
};
const PROMPT: &str = "input_ids";
const EMBEDDINGS: &str = "audio_embeds";
const TRANSCRIPT: &str = "teacher_token_ids";

/// A file whose ids have been read, and whose embeddings have not.
pub struct LabelFile {
    pub sample: Sample,
    pub embeddings: Stored,
}

impl LabelFile {
    pub fn open(path: &Path, extension: &str) -> Result<Self> {
        let entries: BTreeMap<String, Entry> = match extension {
            "safetensors" => {
                weights::list(path)?.into_iter().map(|(name, stored)| (name, Entry::Tensor(stored))).collect()
            }
            _ => torch::list(path, &[PROMPT, EMBEDDINGS, TRANSCRIPT])?,
        };
        Self::from_entries(&entries).map_err(|error| error.within(path.display()))
    }

    fn from_entries(entries: &BTreeMap<String, Entry>) -> Result<Self> {
        let entry = |name: &str| {
            entries.get(name).ok_or_else(|| {
                Error::input(format!("there is no `{name}`")).hint(suggest(name, entries.keys()))
            })
        };
        let ids = |name: &str| -> Result<Vec<u32>> {
            let ids = match entry(name)? {
                Entry::Tensor(stored) if matches!(stored.shape[..], [_] | [1, _]) => {
                    stored.read_integers()?
                }
                Entry::Integers(ids) => ids.clone(),
                _ => return Err(Error::input(format!("`{name}` is not one row of token ids"))),
            };
            ids.into_iter()
                .map(|id| {
                    u32::try_from(id)
                        .map_err(|_| Error::input(format!("`{name}` holds {id}, which is not a token id")))
                })
                .collect()
        };
        let mut sample = Sample::unlabelled(ids(PROMPT)?);
        sample.push_answer(&ids(TRANSCRIPT)?);
        match entry(EMBEDDINGS)? {
            Entry::Tensor(stored) if matches!(stored.shape[..], [_, _] | [1, _, _]) => {
                stored.dtype().map(|_| Self { sample, embeddings: stored.clone() })
            }
            _ => Err(Error::input(format!(
                "`{EMBEDDINGS}` is not a complete tensor of the shape [tokens, width]"
            ))),
        }
    }

    /// Checks the embeddings against the prompt and the model.
    pub fn check(&self, audio_token: Option<u32>, [frames, width]: [usize; 2]) -> Result<()> {
        let shape = &self.embeddings.shape;
        let Some(audio_token) = audio_token else {
            if shape.ends_with(&[frames, width]) {
                return Ok(());
            }
            return Err(Error::input(format!(
                "`{EMBEDDINGS}` is {shape:?}, but the model's encoder gives [{frames}, {width}]"
            ))
            .hint("the labels must come from this target"));
        };
        let audio_tokens = self.sample.tokens[..self.sample.prompt_len()]
            .iter()
            .filter(|&&token| token == audio_token)
            .count();
        if self.embeddings.shape.ends_with(&[audio_tokens, width]) {
            return Ok(());
        }
        Err(Error::input(format!(
            "`{EMBEDDINGS}` is {shape:?}, but the prompt has {audio_tokens} audio tokens for a model of width {width}"
        ))
        .hint("the labels must come from this target"))
    }

    pub fn read_embeddings(&self) -> Result<Tensor> {
        Ok(self.embeddings.read()?.flatten_to(self.embeddings.shape.len() - 2)?)
    }

    /// Writes a label file, with the prompt's audio embeddings in `dtype`.
    pub fn write(path: &Path, prompt: &Sample, transcript: &[u32], dtype: DType) -> Result<()> {
        let ids = |ids: &[u32]| Tensor::new(ids, &Device::Cpu)?.to_dtype(DType::I64);
        let mut tensors = vec![
            Pending::ready(PROMPT, ids(&prompt.tokens)?.unsqueeze(0)?),
            Pending::ready(TRANSCRIPT, ids(transcript)?),
        ];
        tensors.extend(
            prompt.audio().map(|audio| Pending { dtype, ..Pending::ready(EMBEDDINGS, audio.clone()) }),
        );
        weights::write(path, &tensors)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ops::tests::{assert_close, seeded};
    use crate::testing::fixture;

    #[test]
    fn every_way_of_saving_reads_the_same() {
        let original = fixture("voxtral/labels/0000.pt");
        let independent: BTreeMap<_, _> =
            candle_core::pickle::read_all(&original).unwrap().into_iter().collect();
        let ids = |name: &str| {
            independent[name].flatten_all().unwrap().to_dtype(DType::U32).unwrap().to_vec1::<u32>().unwrap()
        };
        for name in [
            "../voxtral/labels/0000",
            "extra_objects",
            "int32_views",
            "protocol4",
            "list_ids",
            "reduce",
            "bf16",
        ] {
            let file = LabelFile::open(&fixture(&format!("pickles/{name}.pt")), "pt").unwrap();
            assert_eq!(file.sample.tokens, [ids(PROMPT), ids(TRANSCRIPT)].concat(), "{name}");
            assert_eq!(file.sample.prompt_len(), ids(PROMPT).len());
            let found = file.read_embeddings().unwrap();
            assert_close(&found, &independent[EMBEDDINGS].to_dtype(found.dtype()).unwrap(), 0.0, name);
        }
        let legacy = LabelFile::open(&fixture("pickles/legacy.pt"), "pt").err().unwrap();
        assert!(legacy.0.hint.unwrap().contains("saved again"));
    }

    proptest! {
        #![proptest_config(seeded(400))]

        /// The archive is written anew, so that its checksum does not hide the damage from the parser.
        #[test]
        fn a_damaged_pickle_is_read_or_refused_by_name(changes in prop::collection::vec((0..430usize, any::<u8>()), 1..4)) {
            use std::io::{Read, Write};
            let file = tempfile::NamedTempFile::new().unwrap();
            let mut from = zip::ZipArchive::new(std::fs::File::open(fixture("voxtral/labels/0000.pt")).unwrap()).unwrap();
            let mut to = zip::ZipWriter::new(file.as_file());
            for index in 0..from.len() {
                let (mut entry, mut bytes) = (from.by_index(index).unwrap(), Vec::new());
                let size = entry.read_to_end(&mut bytes).unwrap();
                changes.iter().filter(|_| index == 0).for_each(|&(at, byte)| bytes[at % size] = byte);
                to.start_file(entry.name().unwrap(), zip::write::SimpleFileOptions::default()).unwrap();
                to.write_all(&bytes).unwrap();
            }
            to.finish().unwrap();
            match LabelFile::open(file.path(), "pt").and_then(|labels| labels.read_embeddings()) {
                Ok(embeddings) => assert!(embeddings.elem_count() <= 240),
                Err(error) => assert!(error.to_string().contains(file.path().to_str().unwrap()), "{error}"),
            }
        }
    }
}
