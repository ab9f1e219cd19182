//! Atomic writes, which a crash leaves either complete or absent, and folder locks.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

use super::input;
use crate::error::{Error, FileContext, Result};
use crate::monitor::Monitor;

/// The suffix of files and folders that are still being written.
const PARTIAL: &str = ".partial";

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).writing(path)
}

/// Creates or replaces a file with what `fill` writes.
pub fn write_with(path: &Path, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    fs::create_dir_all(parent(path)).writing(path)?;
    let builder =
        tempfile::Builder::new().suffix(PARTIAL).make_in(parent(path), |path| File::create_new(path));
    let mut file = builder.writing(path)?;
    fill(file.as_file_mut())?;
    file.as_file().sync_all().writing(path)?;
    file.persist(path).writing(path)?;
    input::unpin(path);
    sync(parent(path))
}

pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    write_with(path, |file| file.write_all(bytes.as_ref()).writing(path))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write(path, serde_json::to_string_pretty(value).writing(path)? + "\n")
}

/// Unlike `fs::copy`, it does not copy a read-only mode.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let mut input = input::InputFile::open(from)?;
    write_with(to, |output| std::io::copy(&mut input, output).map(drop).writing(to))
}

/// Creates or replaces a folder. `fill` writes its files into a temporary folder, which is then renamed.
pub fn write_folder(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    fs::create_dir_all(parent(path)).writing(path)?;
    let staged = tempfile::Builder::new().suffix(PARTIAL).tempdir_in(parent(path)).writing(path)?;
    let new = staged.path().join("new");
    fs::create_dir(&new).writing(path)?;
    fill(&new)?;
    for entry in fs::read_dir(&new).writing(path)? {
        let entry = entry.writing(path)?;
        sync(&entry.path())?;
        input::unpin(&path.join(entry.file_name()));
    }
    sync(&new)?;
    if path.exists() {
        fs::rename(path, staged.path().join("old")).writing(path)?;
    }
    fs::rename(&new, path).writing(path)?;
    sync(parent(path))
}

/// Removes a folder, so that a crash never leaves part of it under its name.
pub fn remove_folder(path: &Path) -> Result<()> {
    let trash = tempfile::Builder::new().suffix(PARTIAL).tempdir_in(parent(path)).writing(path)?;
    fs::rename(path, trash.path().join("old")).writing(path)
}

/// Makes files that another machine has just written visible. NFS caches a failed lookup for up to a minute, unless the
/// parent folder is opened.
pub fn refresh(folder: &Path) {
    let ancestors = Vec::from_iter(folder.ancestors().take(4));
    for ancestor in ancestors.into_iter().rev() {
        _ = fs::read_dir(ancestor);
    }
}

/// Removes the temporary files that killed writers left in a folder. The caller must hold the folder's lock.
pub fn sweep(folder: &Path) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    for entry in entries {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(".tmp") && name.ends_with(PARTIAL) {
            // A leftover that cannot be removed does no harm.
            let _ = fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path()));
        }
    }
}

/// An exclusive lock on a folder. The OS releases it however the process ends.
pub struct FolderLock {
    _file: File,
}

impl FolderLock {
    /// Creates the folder if need be. `None` means that another process holds it.
    pub fn try_take(folder: &Path) -> Result<Option<Self>> {
        let path: PathBuf = folder.join(".lock");
        fs::create_dir_all(folder).writing(folder)?;
        let file = File::options().create(true).append(true).open(&path).writing(&path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { _file: file })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => {
                Err(Error::failed(format!("cannot lock {}: {error}", path.display())).hint(
                    "use a file system with locks: NFS has them unless mounted `nolock`, and Lustre if mounted `flock`",
                ))
            }
        }
    }

    /// Fails at once if another process holds it.
    pub fn take(folder: &Path) -> Result<Self> {
        Self::try_take(folder)?.ok_or_else(|| {
            Error::failed(format!(
                "another process is already running in {}, and holds its lock",
                folder.display()
            ))
            .hint("wait for it or stop it; or choose another folder with --out")
        })
    }

    /// Waits up to five seconds for an exiting process to release the lock.
    pub fn take_soon(folder: &Path) -> Result<Self> {
        for _ in 0..100 {
            if let Some(lock) = Self::try_take(folder)? {
                return Ok(lock);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Self::take(folder)
    }

    pub fn is_held(folder: &Path) -> bool {
        refresh(folder);
        File::open(folder.join(".lock"))
            .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    pub fn wait(folder: &Path, monitor: &Monitor) -> Result<Self> {
        let mut announced = false;
        loop {
            if let Some(lock) = Self::try_take(folder)? {
                return Ok(lock);
            }
            if !announced {
                announced = true;
                monitor.note(format!("waiting for another process that is writing {}", folder.display()));
            }
            monitor.check_stop()?;
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}
