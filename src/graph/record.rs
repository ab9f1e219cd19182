//! Writing down what a run reads: `lock.json` and `recipe.toml`.

use super::{Graph, Input};
use crate::error::{FileContext, Result};
use crate::model::Repository;
use crate::recipe::relative;
use crate::results::{Lock, LockedFile, LockedModel, RECIPE, RunFolder, Setup};
use crate::store::atomic;

impl Graph {
    pub(super) fn record(&self, folder: &RunFolder) -> Result<()> {
        let here = folder.path.canonicalize().writing(&folder.path)?;
        let file = |name: &str, hash: &str| LockedFile { path: relative(name, &here), hash: hash.into() };
        let model = |repository: &Repository| LockedModel {
            source: relative(&repository.source.name, &here),
            revision: repository.source.commit().map(String::from),
            files: repository.hashes.clone(),
        };
        let files = |input: &Input| input.files.iter().map(|data| file(&data.name, &data.hash)).collect();
        let models =
            [("target", self.models.target.as_ref()), ("model", Some(self.models.blueprint.repository()))];
        let data = [("data", Some(&self.training)), ("eval", self.held_out.as_ref())];
        let lock = Lock {
            format: Lock::FORMAT,
            id: self.id.clone(),
            setup: Setup {
                version: env!("CARGO_PKG_VERSION").into(),
                commit: option_env!("RUNNER_COMMIT").map(String::from),
                device: self.backend.device_kind().into(),
                architecture: std::env::consts::ARCH.into(),
                threads: rayon::current_num_threads(),
                batch_size: self.recipe.train.batch_size,
            },
            models: models
                .into_iter()
                .filter_map(|(table, source)| Some((table.into(), model(source?))))
                .collect(),
            data: data
                .into_iter()
                .filter_map(|(table, supply)| Some((table.into(), files(supply?))))
                .collect(),
            from: self.from.as_ref().map(|from| file(&from.folder.to_string_lossy(), &from.checksum)),
        };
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
        atomic::write(&here.join(RECIPE), self.recipe.resolved(&here)?)
    }
}
