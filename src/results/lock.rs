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
    /// By their table in the recipe.
    pub models: BTreeMap<String, LockedModel>,
    pub data: BTreeMap<String, Vec<LockedFile>>,
    /// The checkpoint that `--from` named.
    pub from: Option<LockedFile>,
    /// The runs whose exports are among `models`, by the same tables.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parents: BTreeMap<String, LockedParent>,
    /// What changed between its stops and its resumes, of all that can move the last bits.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resumed_with: Vec<String>,
    /// The parts whose revision has been raised, by their name in the graph.
    #[serde(default)]
    pub revisions: BTreeMap<String, u32>,
    /// The keys of `recipe.toml` that the run worked out itself, with their values.
    #[serde(default)]
    pub resolved: BTreeMap<String, serde_json::Value>,
}

/// What is no part of a run's id, and may change between a stop and its resume.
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
        let lock = path.exists().then(|| text::read_stored(&path, Self::FORMAT)).transpose()?.transpose();
        lock.map_err(|error| error.hint("without it the run is not known; restore it, or continue from its checkpoints with --from in another folder"))
    }

    /// What differs from a record: the inputs, and what it ran on.
    pub fn differences(&self, record: &Self) -> Vec<String> {
        let mended = self.revised_since(record).map(|part| format!("{part} has been mended since"));
        self.changed_inputs(record)
            .into_iter()
            .chain(mended)
            .chain(self.setup.changes(&record.setup))
            .chain(
                record
                    .resumed_with
                    .iter()
                    .map(|change| format!("when the recorded run was resumed, {change}")),
            )
            .chain(self.resumed_with.iter().map(|change| format!("when this run was resumed, {change}")))
            .collect()
    }

    /// What may have moved the last bits, where the locks show no difference.
    pub fn unrecorded_cause(&self, record: &Self) -> &'static str {
        if record.setup.instructions.is_none() {
            "the record does not say which vector instructions it used, and other ones add in another way"
        } else if self.setup.device != "cpu" {
            "the model of the GPU, its driver and its libraries are not recorded, and decide the order of sums"
        } else {
            "the settings, the inputs, the version and the vector instructions are the recorded ones, so one of the \
             two builds had changes that were not committed or another system's maths library, or the record was edited"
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
                    "the data of [{table}] is {} files, not {}",
                    files.len(),
                    recorded.len()
                )),
                None => {}
            }
        }
        found
    }

    /// The parts that compute something else than they did for an earlier run.
    pub fn revised_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a String> {
        self.revisions.keys().filter(|part| earlier.revisions.get(*part) != self.revisions.get(*part))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        atomic::write_json(&folder.join(FILE), self)
    }
}

impl Setup {
    /// The changes since `earlier` that can move a result's last bits. The number of threads cannot.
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
        let changed = facts(earlier).into_iter().zip(facts(self)).filter(|(old, new)| old != new);
        let instructions =
            earlier.instructions.as_ref().zip(self.instructions.as_ref()).filter(|(old, new)| old != new);
        // On a CPU the two give the same bits.
        let moves_states =
            self.device != "cpu" && earlier.states.zip(self.states).is_some_and(|(old, new)| old != new);
        changed
            .map(|((what, old), (_, new))| format!("{what} was {old} and is {new}"))
            .chain(instructions.map(|(old, new)| format!("the vector instructions were {old} and are {new}")))
            .chain(
                moves_states.then(|| "the target's states were stored in one and live in the other".into()),
            )
            .collect()
    }
}
