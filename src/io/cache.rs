//! Where the cache is, and its folders.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;

use crate::monitor::Monitor;

/// The cache of stages, downloads and remembered hashes.
#[derive(Clone)]
pub struct Store {
    pub cache: PathBuf,
    pub monitor: Monitor,
}

impl Store {
    /// `RUNNER_CACHE`, or else `runner` in the user's cache folder.
    pub fn from_env(monitor: Monitor) -> Self {
        let own = std::env::var_os("RUNNER_CACHE").filter(|value| !value.is_empty()).map(PathBuf::from);
        let user = || etcetera::choose_base_strategy().map_or(".cache".into(), |folders| folders.cache_dir());
        Self { cache: own.unwrap_or_else(|| user().join("runner")), monitor }
    }

    pub fn stages(&self) -> PathBuf {
        self.cache.join("stages")
    }

    /// The file whose shared locks say that a stage is in use. It outlives the stage.
    fn lease_file(&self, stage: &Path) -> Option<File> {
        let folder = self.cache.join("in-use");
        fs::create_dir_all(&folder).ok()?;
        File::options().create(true).read(true).append(true).open(folder.join(stage.file_name()?)).ok()
    }

    /// Keeps `runner cache clear` from a stage until the file is dropped. Nobody clears a read-only cache.
    pub fn lease(&self, stage: &Path) -> Option<File> {
        self.lease_file(stage).filter(|file| file.lock_shared().is_ok())
    }

    /// Keeps runs from a stage until the file is dropped, unless one of them has it already.
    pub fn reclaim(&self, stage: &Path) -> Option<File> {
        self.lease_file(stage).filter(|file| file.try_lock().is_ok())
    }

    /// Compiled kernels, and the marks of passed checks.
    pub fn kernels(&self) -> PathBuf {
        self.cache.join("kernels-v1")
    }

    /// A cache that lasts as long as the returned folder.
    #[cfg(test)]
    pub fn temporary() -> (Self, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        (Self { cache: folder.path().into(), monitor: Monitor::silent() }, folder)
    }
}
