//! The stored records of a run (its lock, summary and recipe), and how a rerun compares with them.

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

/// How closely a rerun matches its record, from best to worst.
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

    /// The words that come before "the record" in a verdict.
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

    /// Describes how a rerun with this `recipe` and `lock` differs from the record.
    pub fn changes(&self, recipe: &Recipe, lock: &Lock) -> Vec<String> {
        let [now, then] = [(recipe, lock), (&self.recipe, &self.lock)].map(|(recipe, lock)| {
            let mut settings = Settings::of_json(recipe.identity());
            settings
                .0
                .insert("samples per step".into(), recipe.train.samples_per_step(lock.setup.ranks).into());
            settings
        });
        let keys = Settings::differing(&[&now, &then]);
        let settings = (!keys.is_empty())
            .then(|| format!("these settings differ from the record: {}", keys.iter().join(", ")));
        settings.into_iter().chain(lock.differences(&self.lock)).collect()
    }

    /// Lines that explain the verdict on the rerun `again`. There is at least one unless it is bit-identical.
    pub fn causes(&self, again: &Self, likeness: Likeness) -> Vec<String> {
        let changes = self.changes(&again.recipe, &again.lock);
        if changes.is_empty() && likeness != Likeness::Identical {
            return vec![format!("cause: {}\n", again.lock.unrecorded_cause(&self.lock))];
        }
        changes.iter().map(|change| format!("changed: {change}\n")).collect()
    }
}
