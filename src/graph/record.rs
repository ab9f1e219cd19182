//! Writing down what a run reads (`lock.json`, `recipe.toml`, and a tokenizer that only the run has), and how it went.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Graph, Input};

use crate::error::{FileContext, Result};
use crate::model;
use crate::recipe::{Recipe, relative};
use crate::results::report::{self, Part};
use crate::results::{Lock, LockedFile, LockedModel, RECIPE, RunFolder, Setup, Summary, TOKENIZER};
use crate::store::{Source, atomic};

/// Holds the recipe's hub sources to the revisions that a run recorded.
pub fn pin(recipe: &mut Recipe, lock: &Lock) {
    let revision = |table: &str, source: &str| {
        lock.models.get(table).filter(|model| model.source == source).and_then(|model| model.revision.clone())
    };
    recipe.target.iter_mut().for_each(|target| target.revision = revision("target", &target.source.0));
    recipe.model.pin(|source| revision("init", source).or(revision("model", source)));
    recipe.data.kind.pin(|source| revision("tokenizer", source));
}

impl Graph {
    /// Its paths start at the folder `here`.
    pub fn lock(&self, here: &Path) -> Lock {
        let file = |name: &str, hash: &str| LockedFile { path: relative(name, here), hash: hash.into() };
        let locked = |source: &Source, files: &BTreeMap<String, String>| LockedModel {
            source: if std::path::absolute(&self.store.cache)
                .is_ok_and(|cache| Path::new(&source.name).starts_with(cache))
            {
                "the cache".into()
            } else {
                relative(&source.name, here)
            },
            revision: source.commit().map(String::from),
            files: files.clone(),
        };
        let own =
            Some(self.models.plan.blueprint.repository()).filter(|repository| repository.init.is_none());
        let repositories = [("target", self.models.target.as_ref()), ("model", own)].into_iter();
        let models = repositories.filter_map(|(table, found)| {
            found.map(|found| (table.into(), locked(&found.source, &found.hashes)))
        });
        let tokenizer =
            self.models.tokenizer.iter().map(|(source, hashes)| ("tokenizer".into(), locked(source, hashes)));
        let warm =
            self.models.plan.warm.iter().map(|warm| ("init".into(), locked(&warm.source, &warm.hashes)));
        let files = |input: &Input| {
            (input.table.into(), input.files.iter().map(|data| file(&data.name, &data.hash)).collect())
        };
        Lock {
            format: Lock::FORMAT,
            id: self.id.clone(),

            setup: Setup {
                version: env!("CARGO_PKG_VERSION").into(),
                commit: option_env!("RUNNER_COMMIT").map(String::from),
                device: self.backend.device_kind().into(),
                architecture: std::env::consts::ARCH.into(),
                instructions: Some(crate::ops::instructions()),
                threads: rayon::current_num_threads(),
                batch_size: self.recipe.train.batch_size,
                ranks: self.ranks,
            },
            models: models.chain(warm).chain(tokenizer).collect(),
            data: [&self.training].into_iter().chain(&self.held_out).map(files).collect(),
            revisions: BTreeMap::new(),
            resolved: self.resolved(),
            from: self.from.as_ref().map(|from| file(&from.folder.to_string_lossy(), &from.checksum)),
        }
    }

    fn resolved(&self) -> BTreeMap<String, serde_json::Value> {
        let values = [
            ("data.seq_len", self.models.seq_len(&self.recipe)),
            ("eval.batch_size", self.recipe.eval_batch_size()),
            ("eval.speculative.draft_tokens", self.draft_tokens),
        ];
        self.recipe.left_open(values.map(|(key, value)| (key.into(), value.into())).into())
    }

    /// The summary comes last, since it marks the run as finished.
    pub(super) fn publish(&self, summary: &Summary, folder: &Path) -> Result<()> {
        let parts = self.nodes().iter().map(|node| Part {
            phase: format!("{:?}", node.phase).to_lowercase(),
            name: node.name.clone(),
            detail: node.detail.clone(),
            reads: node.needs.iter().map(|edge| edge.from.clone()).collect(),
            gives: node.gives.iter().map(ToString::to_string).collect(),
        });
        report::write_run(
            folder,
            summary,
            &Vec::from_iter(parts),
            &self.recipe.stored_in(folder, &self.resolved())?,
        )?;
        summary.write(folder)
    }

    pub(super) fn record(&self, folder: &RunFolder) -> Result<()> {
        let here = folder.path.canonicalize().writing(&folder.path)?;
        let lock = self.lock(&here);
        let changes =
            Lock::read(&here)?.map(|earlier| lock.setup.changes(&earlier.setup)).unwrap_or_default();
        if !changes.is_empty() {
            self.store.monitor.warn(format!(
                "the last bits may differ from an unbroken run's, since {}",
                changes.join(", and ")
            ));
        }
        // The lock comes first, since it marks the folder as this run's.
        lock.write(&here)?;
        atomic::write(&here.join(RECIPE), self.recipe.stored_in(&here, &lock.resolved)?)?;
        // `runner export` reads no data, which is where a model from scratch gets its tokenizer.
        let repository = self.models.plan.blueprint.repository();
        if repository.init.is_some() && self.models.tokenizer.is_some() {
            model::carry_files(&repository.source, &here.join(TOKENIZER))?;
        }
        Ok(())
    }
}
