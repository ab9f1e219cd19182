//! Where the cache is, and its folders.

use std::any::Any;
use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use etcetera::BaseStrategy;
use tempfile::TempDir;

use crate::error::Result;
use crate::monitor::Monitor;

/// The cache of stages, downloads and remembered hashes.
#[derive(Clone)]
pub struct Store {
    pub cache: PathBuf,
    pub monitor: Monitor,
    memory: Arc<Mutex<Memory>>,
}

/// State that lasts only as long as the process.
#[derive(Default)]
struct Memory {
    stand_ins: HashMap<String, TempDir>,
    stage_keys: BTreeSet<String>,
    /// The memo of [`Store::shared`]. It exists only while many runs are planned together.
    shared: Option<HashMap<String, Box<dyn Any + Send>>>,
}

impl Store {
    /// `RUNNER_CACHE`, or else `runner` in the user's cache folder.
    pub fn from_env(monitor: Monitor) -> Self {
        let chosen = std::env::var_os("RUNNER_CACHE").filter(|value| !value.is_empty()).map(PathBuf::from);
        let user = || etcetera::choose_base_strategy().map_or(".cache".into(), |folders| folders.cache_dir());
        Self { cache: chosen.unwrap_or_else(|| user().join("runner")), monitor, memory: Arc::default() }
    }

    pub fn with_monitor(&self, monitor: Monitor) -> Self {
        Self { monitor, ..self.clone() }
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().expect("no holder of this lock panics")
    }

    /// Runs `work` with [`Self::shared`] memoizing its results, since a sweep's trials mostly read the same inputs.
    pub fn sharing<T>(&self, work: impl FnOnce() -> T) -> T {
        let outer = self.memory().shared.replace(HashMap::new());
        let result = work();
        // Dropped only after the lock is released.
        let memo = std::mem::replace(&mut self.memory().shared, outer);
        drop(memo);
        result
    }

    /// Calls `find`, memoized under `key` inside [`Self::sharing`]. `key` must hold everything that the result depends
    /// on.
    pub fn shared<T: Clone + Send + 'static>(
        &self,
        key: serde_json::Value,
        find: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let key = key.to_string();
        let known = self.memory().shared.as_ref().and_then(|all| all.get(&key)?.downcast_ref::<T>().cloned());
        if let Some(known) = known {
            return Ok(known);
        }
        let found = find()?;
        if let Some(all) = &mut self.memory().shared {
            all.insert(key, Box::new(found.clone()));
        }
        Ok(found)
    }

    /// Lets `name`, a recipe that has not run yet, be opened as a model. `folder` has all its files except the weights.
    pub fn add_stand_in(&self, name: &str, folder: TempDir) {
        self.memory().stand_ins.insert(name.into(), folder);
    }

    pub fn stand_in(&self, name: &str) -> Option<PathBuf> {
        self.memory().stand_ins.get(name).map(|folder| folder.path().into())
    }

    pub fn note_stage(&self, key: &str) {
        self.memory().stage_keys.insert(key.into());
    }

    /// The keys of the stages that this process has planned.
    pub fn planned_stages(&self) -> BTreeSet<String> {
        self.memory().stage_keys.clone()
    }

    pub fn stages(&self) -> PathBuf {
        self.cache.join("stages")
    }

    /// A shared lock on this file marks a stage as in use. The file outlives the stage.
    fn lease_file(&self, stage: &Path) -> Option<File> {
        let folder = self.cache.join("in-use");
        fs::create_dir_all(&folder).ok()?;
        File::options().create(true).read(true).append(true).open(folder.join(stage.file_name()?)).ok()
    }

    /// Stops `runner cache clear` from removing a stage until the file is dropped. `None` in a read-only cache, which
    /// cannot be cleared anyway.
    pub fn lease(&self, stage: &Path) -> Option<File> {
        self.lease_file(stage).filter(|file| file.lock_shared().is_ok())
    }

    /// Stops runs from using a stage until the file is dropped. `None` if a run is already using it.
    pub fn reclaim(&self, stage: &Path) -> Option<File> {
        self.lease_file(stage).filter(|file| file.try_lock().is_ok())
    }

    /// The folder of compiled kernels, and of the markers for checks that have passed.
    pub fn kernels(&self) -> PathBuf {
        self.cache.join("kernels-v1")
    }

    /// A cache that lasts as long as the returned folder.
    #[cfg(test)]
    pub fn temporary() -> (Self, TempDir) {
        let folder = tempfile::tempdir().unwrap();
        (Self { cache: folder.path().into(), monitor: Monitor::silent(), memory: Arc::default() }, folder)
    }
}
