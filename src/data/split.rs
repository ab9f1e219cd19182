//! The split: which samples are held out, and which may train.

use std::collections::{HashMap, HashSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ContentKey, Contents, Dataset};
use crate::error::{Error, Result};
use crate::monitor::Monitor;

/// A prompt that is shared by more than this many distinct samples, and by more than a tenth of all, is treated as a
/// common prefix. It does not group samples.
const MAX_SAMPLES_PER_PROMPT: usize = 16;

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Holdout {
    Count(#[schemars(range(min = 1))] usize),
    Share(#[schemars(extend("exclusiveMinimum" = 0, "exclusiveMaximum" = 1))] f64),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum HoldoutFrom {
    Hash,
    End,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Overlap {
    Exclude,
    Allow,
}

impl Overlap {
    pub const HINT: &str =
        "hold out other data; or, to train on held-out data, set `eval.overlap = \"allow\"`";
}

impl Holdout {
    /// How many of `total` samples are left for training.
    pub fn remainder(self, total: usize) -> Result<usize> {
        let rest = match self {
            Self::Count(count) => total.saturating_sub(count),
            // The margin keeps 0.9 × 10 from rounding down to 8.
            Self::Share(share) => {
                (((1.0 - share) * total as f64 + 1e-9) as usize).min(total.saturating_sub(1))
            }
        };
        if rest == 0 {
            return Err(Error::input(format!("the holdout leaves none of the {total} samples to train on"))
                .hint("hold out fewer, or name separate data in `eval.path`")
                .key("data.holdout"));
        }
        Ok(rest)
    }

    /// The samples, or the tokens of a stream, that come before a holdout at the end.
    pub fn start_in(self, all: &Dataset) -> Result<usize> {
        match self {
            Self::Count(count) => Ok(all.extent() - all.span(count)),
            Self::Share(_) => all.holdout_start.map_or_else(|| self.remainder(all.extent()), Ok),
        }
    }
}

pub struct Split {
    pub training: Dataset,
    pub held_out: Option<Dataset>,
    /// The content hashes of each side's samples, in order. Empty for a stream.
    pub trained_contents: Vec<Contents>,
    pub held_out_contents: Vec<Contents>,
    /// How many training samples were dropped because they duplicate held-out ones.
    pub left_out: usize,
    /// The prompts that are too common to tell samples apart.
    prefixes: HashSet<ContentKey>,
}

fn prefixes(contents: &[Contents]) -> HashSet<ContentKey> {
    let mut distinct = contents.to_vec();
    distinct.sort_unstable();
    distinct.dedup();
    let most = MAX_SAMPLES_PER_PROMPT.max(distinct.len() / 10);
    let groups = distinct.chunk_by(|a, b| a.prompt == b.prompt);
    groups
        .filter(|group| group.len() > most || group.len() == distinct.len())
        .map(|group| group[0].prompt)
        .collect()
}

impl Split {
    /// With nothing held out yet.
    pub fn new(all: Dataset, monitor: &Monitor) -> Result<Self> {
        let contents = all.contents(monitor)?.unwrap_or_default();
        Ok(Self {
            training: all,
            held_out: None,
            prefixes: prefixes(&contents),
            trained_contents: contents,
            held_out_contents: Vec::new(),
            left_out: 0,
        })
    }

    /// Samples with the same key must be on the same side of the split.
    pub fn key(&self, contents: &Contents) -> ContentKey {
        if self.prefixes.contains(&contents.prompt) { contents.whole } else { contents.prompt }
    }

    pub fn with_held_out(self, held_out: Dataset, monitor: &Monitor) -> Result<Self> {
        let held_out_contents = held_out.contents(monitor)?.unwrap_or_default();
        Ok(Self { held_out: Some(held_out), held_out_contents, ..self })
    }

    pub fn hold_out(self, holdout: Holdout, from: HoldoutFrom) -> Result<Self> {
        if from == HoldoutFrom::End || self.trained_contents.is_empty() {
            self.hold_out_end(holdout)
        } else {
            self.hold_out_by_hash(holdout)
        }
    }

    fn hold_out_end(mut self, holdout: Holdout) -> Result<Self> {
        let kept = holdout.start_in(&self.training)?;
        let [training, held_out] = self.training.split_at(kept);
        if training.len() == 0 || held_out.len() == 0 {
            let message = format!(
                "the holdout splits {} tokens into {kept} and {}, and each part needs {}",
                self.training.extent(),
                held_out.extent(),
                self.training.span(1)
            );
            return Err(Error::input(message)
                .hint("change `holdout`, or lower `seq_len`")
                .key("data.holdout"));
        }
        let held_out_contents = self.trained_contents.split_off(kept.min(self.trained_contents.len()));
        Ok(Self { training, held_out: Some(held_out), held_out_contents, ..self })
    }

    /// Holds out whole groups of samples with the same key, smallest keys first, until there are enough.
    fn hold_out_by_hash(mut self, holdout: Holdout) -> Result<Self> {
        let total = self.trained_contents.len();
        let wanted = total - holdout.remainder(total)?;
        let mut keyed =
            Vec::from_iter(self.trained_contents.iter().map(|sample| self.key(sample)).zip(0usize..));
        keyed.sort_unstable();
        // A group that is larger than the whole holdout would swamp it, so those come last.
        let groups = |large: bool| {
            keyed.chunk_by(|a, b| a.0 == b.0).filter(move |group| (group.len() > wanted) == large)
        };
        let mut chosen = Vec::new();
        for group in groups(false).chain(groups(true)) {
            if chosen.len() >= wanted || chosen.len() + group.len() == total {
                break;
            }
            chosen.extend(group.iter().map(|(_, index)| *index));
        }
        if chosen.is_empty() {
            return Err(Error::input(format!("all {total} samples are the same, so none can be held out"))
                .hint("add other samples, or remove `holdout`")
                .key("data.holdout"));
        }
        self.held_out_contents = chosen.iter().map(|&index| self.trained_contents[index]).collect();
        self.held_out = Some(self.training.select(chosen));
        Ok(Self { left_out: 0, ..self.without(&self.held_out_contents).expect("a group is left") })
    }

    /// Drops the training samples that duplicate one of `held_out` or its prompt. `None` if no sample would be left.
    pub fn without(&self, held_out: &[Contents]) -> Option<Self> {
        let held_out: HashSet<ContentKey> = held_out.iter().map(|sample| self.key(sample)).collect();
        let contents = &self.trained_contents;
        let kept =
            Vec::from_iter((0..contents.len()).filter(|&at| !held_out.contains(&self.key(&contents[at]))));
        let left_out = contents.len() - kept.len();
        (left_out == 0 || !kept.is_empty()).then(|| Self {
            trained_contents: kept.iter().map(|&index| contents[index]).collect(),
            training: if left_out == 0 { self.training.clone() } else { self.training.select(kept) },
            held_out: self.held_out.clone(),
            held_out_contents: self.held_out_contents.clone(),
            left_out,
            prefixes: self.prefixes.clone(),
        })
    }

    /// How many held-out samples repeat one of those that another run trained on, or its prompt.
    pub fn count_among(&self, trained: &[Contents]) -> usize {
        let common = prefixes(trained);
        let mut held_out: HashMap<ContentKey, usize> = HashMap::new();
        let key =
            |sample: &Contents| if common.contains(&sample.prompt) { sample.whole } else { self.key(sample) };
        for sample in &self.held_out_contents {
            *held_out.entry(key(sample)).or_default() += 1;
        }
        trained.iter().filter_map(|sample| held_out.remove(&key(sample))).sum()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::ops::Range;

    use proptest::prelude::*;

    use super::*;
    use crate::data::{Pick, Sample, Stream};
    use crate::ops::tests::seeded;
    use crate::random::Key;

    /// Each token is its own place.
    impl Stream for Range<u32> {
        fn len(&self) -> usize {
            self.end as usize
        }

        fn read(&self, range: Range<usize>) -> Result<Vec<u32>> {
            Ok(range.map(|place| place as u32).collect())
        }
    }

    fn split(all: Dataset, holdout: Holdout) -> Result<(Dataset, Dataset)> {
        let split = Split::new(all, &Monitor::silent())?.hold_out(holdout, HoldoutFrom::Hash)?;
        Ok((split.training, split.held_out.unwrap()))
    }

    #[test]
    fn windows_stay_inside_their_part_of_the_stream() {
        let all = Dataset::windows(0..20, 3, 3);
        assert_eq!(
            (all.len(), all.get(5).unwrap().tokens, all.clone().first(Some(2)).len()),
            (6, vec![15, 16, 17, 18], 2)
        );
        let (training, held_out) = split(all.clone(), Holdout::Share(0.25)).unwrap();
        assert_eq!((training.len(), held_out.len(), held_out.get(0).unwrap().tokens[0]), (4, 1, 15));
        let starts = (0..200).map(|seed| training.get(Pick::Any(Key::new(seed))).unwrap().tokens[0]);
        assert!(starts.collect::<BTreeSet<_>>().into_iter().eq(0..12));
        assert_eq!(split(all.clone(), Holdout::Count(2)).unwrap().1.len(), 2);
        assert!(split(all, Holdout::Share(0.1)).is_err());
    }

    fn exchanges(pairs: &[(u32, u32)]) -> Dataset {
        let sample =
            |&(prompt, answer): &(u32, u32)| Sample::new(vec![0, prompt, answer], vec![false, false, true]);
        Dataset::new(Vec::from_iter(pairs.iter().map(sample)))
    }

    fn prompts(part: &Dataset) -> BTreeSet<u32> {
        (0..part.len()).map(|index| part.get(index).unwrap().tokens[1]).collect()
    }

    #[test]
    fn a_prompt_that_every_sample_has_is_only_a_prefix() {
        let all = exchanges(&Vec::from_iter((0..40).map(|answer| (7, answer))));
        assert_eq!(split(all, Holdout::Count(4)).unwrap().1.len(), 4);
    }

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn equal_prompts_fall_on_one_side_whatever_the_order(
            mut pairs in prop::collection::vec((0..30u32, 0..3u32), 20..60),
            count in 1..8usize,
        ) {
            let (training, held_out) = split(exchanges(&pairs), Holdout::Count(count)).unwrap();
            prop_assert!(prompts(&training).is_disjoint(&prompts(&held_out)));
            prop_assert!(held_out.len() >= count && training.len() + held_out.len() == pairs.len());
            pairs.reverse();
            prop_assert_eq!(prompts(&split(exchanges(&pairs), Holdout::Count(count)).unwrap().1), prompts(&held_out));
        }
    }
}
