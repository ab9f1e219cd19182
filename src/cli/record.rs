//! What an earlier run left, and how a new one compares with it.

use std::path::{Path, PathBuf};

use itertools::Itertools;

use crate::error::Result;
use crate::recipe::{Meaning, Overrides, Recipe, Settings};
use crate::results::{Lock, Status, Summary, Verdict, not_a_run};

pub struct Record {
    pub folder: PathBuf,
    pub lock: Lock,
    pub summary: Summary,
    pub recipe: Recipe,
}

/// From the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Likeness {
    Identical,
    Near,
    Different,
}

impl Likeness {
    pub fn of(verdict: &Verdict, has_same_weights: bool) -> Self {
        match verdict.misses() {
            0 if verdict.is_exact() && has_same_weights => Self::Identical,
            0 => Self::Near,
            _ => Self::Different,
        }
    }

    /// What it is, before "the record".
    pub fn words(self) -> &'static str {
        match self {
            Self::Identical => "bit-identical to",
            Self::Near => "within tolerance of",
            Self::Different => "different from",
        }
    }
}

impl Record {
    pub fn read(folder: &Path) -> Result<Self> {
        let (Some(lock), Some(summary)) = (Lock::read(folder)?, Summary::read(folder)?) else {
            return Err(not_a_run(folder, "run folder"));
        };
        Ok(Self {
            folder: folder.into(),
            lock,
            summary,
            recipe: Recipe::of_run(folder, &Overrides::default())?.0,
        })
    }

    pub fn finished(folder: &Path) -> Result<Self> {
        match Summary::read(folder)? {
            Some(summary) if summary.status == Status::Finished => Self::read(folder),
            _ => Err(not_a_run(folder, "finished run")),
        }
    }

    pub fn settings(&self) -> Settings {
        Settings::of(&self.recipe, &self.lock)
    }

    pub fn meaning(&self) -> Meaning {
        Meaning::of(&self.recipe, &self.lock)
    }

    /// What another run of it has otherwise.
    pub fn changes(&self, recipe: &Recipe, lock: &Lock) -> Vec<String> {
        let [now, then] = [(recipe, lock), (&self.recipe, &self.lock)].map(|(recipe, lock)| {
            let mut settings = Settings::of_json(recipe.identity());
            settings.0.insert(
                "the samples of a step".into(),
                recipe.train.samples_per_step(lock.setup.ranks).into(),
            );
            settings
        });
        let keys = Settings::differing(&[&now, &then]);
        let settings = (!keys.is_empty())
            .then(|| format!("the recipe's settings are not the recorded ones: {}", keys.iter().join(", ")));
        settings.into_iter().chain(lock.differences(&self.lock)).collect()
    }

    /// The lines that follow a verdict on the run `again`. Short of bit-identical, there is always one.
    pub fn causes(&self, again: &Self, likeness: Likeness) -> Vec<String> {
        let changes = self.changes(&again.recipe, &again.lock);
        if changes.is_empty() && likeness != Likeness::Identical {
            return vec![format!("cause: {}\n", again.lock.unrecorded_cause(&self.lock))];
        }
        changes.iter().map(|change| format!("changed: {change}\n")).collect()
    }
}
