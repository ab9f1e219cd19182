//! `lock.json`: exactly which inputs a run read, and what it ran on.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::io::{atomic, text};
use crate::models::StatesMode;

pub(super) const FILE: &str = "lock.json";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lock {
    pub format: u32,
    pub id: String,
    #[serde(flatten)]
    pub setup: Setup,
    /// Keyed by their table in the recipe, such as `target`.
    pub models: BTreeMap<String, LockedModel>,
    pub data: BTreeMap<String, Vec<LockedFile>>,
    /// The checkpoint that `--from` named.
    pub from: Option<LockedFile>,
    /// The runs that exported some of the `models`, under the same keys.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parents: BTreeMap<String, LockedParent>,
    /// The changes of setup at each resume that can affect floating-point rounding.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resumed_with: Vec<String>,
    /// The parts whose revision has been raised, by their name in the graph.
    #[serde(default)]
    pub revisions: BTreeMap<String, u32>,
    /// The keys of `recipe.toml` whose values the run derived itself.
    #[serde(default)]
    pub resolved: BTreeMap<String, serde_json::Value>,
}

/// What a run ran on. It is not part of the run's id, and may change when the run resumes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Setup {
    pub version: String,
    pub commit: Option<String>,
    pub device: String,
    pub architecture: String,
    /// The CPU's vector instructions that were used.
    pub instructions: Option<String>,
    pub threads: usize,
    pub batch_size: usize,
    #[serde(default = "one")]
    pub ranks: usize,
    /// Whether the target's hidden states were stored or live, if training reads any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub states: Option<StatesMode>,
}

fn one() -> usize {
    1
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LockedModel {
    pub source: String,
    pub revision: Option<String>,
    /// SHA-256 hashes of a folder's files, or the hub's git hashes.
    pub files: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LockedParent {
    pub name: String,
    pub id: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LockedFile {
    pub path: String,
    pub hash: String,
}

impl Lock {
    pub const FORMAT: u32 = 2;

    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        if !path.exists() {
            return Ok(None);
        }
        let hint = "lock.json identifies the run; restore it, or continue from the run's checkpoints in another folder with --from";
        text::read_stored(&path, Self::FORMAT)?.map(Some).map_err(|error| error.hint(hint))
    }

    /// Describes how this run differs from a recorded one, in its inputs and its setup.
    pub fn differences(&self, record: &Self) -> Vec<String> {
        let mut found = self.changed_inputs(record);
        for part in self.revised_since(record) {
            found.push(format!("runner has changed how {part} is computed since the recorded run"));
        }
        found.extend(self.setup.changes(&record.setup));
        for change in &record.resumed_with {
            found.push(format!("when the recorded run was resumed, {change}"));
        }
        for change in &self.resumed_with {
            found.push(format!("when this run was resumed, {change}"));
        }
        found
    }

    /// The likely cause of results that are not bit-identical, where the locks show no difference.
    pub fn unrecorded_cause(&self, record: &Self) -> &'static str {
        if record.setup.instructions.is_none() {
            "the record does not say which vector instructions it used, and different ones round differently"
        } else if self.setup.device != "cpu" {
            "the GPU model, driver and libraries are not recorded, and they affect floating-point rounding"
        } else {
            "the settings, the inputs, the version and the vector instructions all match the record, so \
             one of the two builds had uncommitted changes or a different maths library, or the record was edited"
        }
    }

    pub fn changed_inputs(&self, record: &Self) -> Vec<String> {
        let mut found = Vec::new();
        for (table, model) in &self.models {
            if record.models.get(table).is_none_or(|recorded| recorded.files != model.files) {
                found.push(format!("the files of the {table} are not the recorded ones"));
            }
        }
        for (table, files) in &self.data {
            let recorded = record.data.get(table).map(Vec::as_slice).unwrap_or_default();
            match files.iter().zip(recorded).find(|(ours, theirs)| ours.hash != theirs.hash) {
                Some((ours, theirs)) => {
                    let name = ours.path.rsplit('/').next().unwrap_or_default();
                    found.push(format!(
                        "the data of [{table}]: {name} has the hash {}, and the record has {}",
                        ours.hash, theirs.hash
                    ));
                }
                None if files.len() != recorded.len() => found.push(format!(
                    "the data of [{table}] has {} files, and the record has {}",
                    files.len(),
                    recorded.len()
                )),
                None => {}
            }
        }
        found
    }

    /// The parts whose results have changed, through a fix in runner, since an earlier run.
    pub fn revised_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a String> {
        self.revisions.keys().filter(|part| earlier.revisions.get(*part) != self.revisions.get(*part))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        atomic::write_json(&folder.join(FILE), self)
    }
}

impl Setup {
    /// The changes since `earlier` that can affect floating-point rounding. The number of threads cannot.
    pub fn changes(&self, earlier: &Self) -> Vec<String> {
        let facts = |setup: &Self| {
            let Self { version, commit, device, architecture, batch_size, ranks, .. } = setup.clone();
            let version = commit.map_or(version.clone(), |commit| format!("{version} ({commit})"));
            [
                ("runner's version", version),
                ("the device", device),
                ("the processor", architecture),
                ("`batch_size`", batch_size.to_string()),
                ("the number of ranks", ranks.to_string()),
            ]
        };
        let mut changes = Vec::new();
        for ((what, old), (_, new)) in facts(earlier).into_iter().zip(facts(self)) {
            if old != new {
                changes.push(format!("{what} was {old} and is {new}"));
            }
        }
        if let (Some(old), Some(new)) = (&earlier.instructions, &self.instructions)
            && old != new
        {
            changes.push(format!("the vector instructions were {old} and are {new}"));
        }
        // On a CPU, stored and live hidden states are bit-identical.
        if self.device != "cpu" && earlier.states.zip(self.states).is_some_and(|(old, new)| old != new) {
            changes.push("the target's hidden states switched between stored and computed live".into());
        }
        changes
    }
}
