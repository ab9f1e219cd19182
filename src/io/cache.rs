//! Where the cache is, and its folders.

use std::path::PathBuf;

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
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let user = || {
            variable("XDG_CACHE_HOME")
                .unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"))
        };
        Self { cache: variable("RUNNER_CACHE").unwrap_or_else(|| user().join("runner")), monitor }
    }

    pub fn stages(&self) -> PathBuf {
        self.cache.join("stages")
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
