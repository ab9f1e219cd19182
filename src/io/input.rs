//! Input files that cannot change unnoticed: once a file is pinned to its hash, reading it gives those bytes or an
//! error.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::error::{Error, FileContext, Result};

/// File metadata that changes whenever the contents do. A copy can preserve the size and mtime, but not the rest.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Stamp {
    pub size: u64,
    inode: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self {
            size: file.len(),
            inode: file.ino(),
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }

    /// Whether the stamp is old enough to trust. A fresh file could change again within one tick of the file system's
    /// clock, and keep its stamp.
    pub fn is_settled(&self) -> bool {
        let (seconds, nanoseconds) = self.changed;
        let tick = Duration::from_millis(if nanoseconds == 0 { 2000 } else { 20 });
        let changed = SystemTime::UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        changed.elapsed().is_ok_and(|age| age > tick)
    }
}

#[derive(Clone)]
struct Pin {
    stamp: Stamp,
    was_settled: bool,
    sha256: String,
}

/// Pins are global to the process, so that every reader of a path honours them.
fn pins() -> MutexGuard<'static, HashMap<PathBuf, Pin>> {
    static PINS: LazyLock<Mutex<HashMap<PathBuf, Pin>>> = LazyLock::new(Mutex::default);
    PINS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Pins `path` to its current contents and returns their hash. `hash` is called only if that is not already known.
pub fn pin(path: &Path, hash: impl FnOnce(&InputFile) -> Result<String>) -> Result<String> {
    let file = InputFile::unchecked(path)?;
    let known = pins().get(path).filter(|pin| pin.was_settled && pin.stamp == file.stamp).cloned();
    if let Some(pin) = known {
        return Ok(pin.sha256);
    }
    let was_settled = file.stamp.is_settled();
    let sha256 = hash(&file)?;
    pins().insert(path.into(), Pin { stamp: file.stamp, was_settled, sha256: sha256.clone() });
    Ok(sha256)
}

/// Removes the pin of a file that this process has itself replaced.
pub fn unpin(path: &Path) {
    pins().remove(path);
}

/// An open file whose reads fail once it has changed.
pub struct InputFile {
    file: File,
    path: PathBuf,
    pub stamp: Stamp,
}

impl InputFile {
    pub(super) fn unchecked(path: &Path) -> Result<Self> {
        let file = File::open(path).reading(path)?;
        Ok(Self { stamp: Stamp::of(&file.metadata().reading(path)?), file, path: path.into() })
    }

    /// Fails if the file is pinned and its contents differ. One that was only touched, or was restored, still opens.
    pub fn open(path: &Path) -> Result<Self> {
        let file = Self::unchecked(path)?;
        file.refuse_pointer()?;
        let suspect = pins().get(path).filter(|pin| pin.stamp != file.stamp).cloned();
        if let Some(pin) = suspect {
            if pin.stamp.size != file.stamp.size || file.sha256()? != pin.sha256 {
                return Err(file.changed());
            }
            pins().insert(path.into(), Pin { stamp: file.stamp, was_settled: false, ..pin });
        }
        Ok(file)
    }

    /// A clone that was made without Git LFS has a few lines of text in place of each large file.
    fn refuse_pointer(&self) -> Result<()> {
        const POINTER: &[u8] = b"version https://git-lfs";
        let mut start = [0; POINTER.len()];
        if self.stamp.size < 1024 && self.file.read_exact_at(&mut start, 0).is_ok() && start == POINTER {
            return Err(Error::input(format!(
                "{} is a Git LFS pointer, and not the file itself",
                self.path.display()
            ))
            .hint("run `git lfs pull` in its repository"));
        }
        Ok(())
    }

    fn changed(&self) -> Error {
        Error::failed(format!("{} has changed since it was hashed", self.path.display())).hint(
            "restore the original and run the same command to resume; the new contents would start a different run",
        )
    }

    /// Fails if the file has changed since it was opened.
    pub fn check(&self) -> Result<()> {
        let now = Stamp::of(&self.file.metadata().reading(&self.path)?);
        if now == self.stamp { Ok(()) } else { Err(self.changed()) }
    }

    /// For a library that needs a `File`. Call `check` before trusting what was read from it.
    pub fn raw(&self) -> Result<File> {
        self.file.try_clone().reading(&self.path)
    }

    pub fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> Result<()> {
        let read = self.file.read_exact_at(bytes, offset);
        self.check().and(read.reading(&self.path))
    }

    pub fn sha256(&self) -> Result<String> {
        let mut hasher = Sha256::new();
        let mut buffer = vec![0; self.stamp.size.clamp(1, 1 << 18) as usize];
        let mut done = 0;
        while let count @ 1.. = self.file.read_at(&mut buffer, done).reading(&self.path)? {
            hasher.update(&buffer[..count]);
            done += count as u64;
        }
        self.check().map(|()| hex::encode(hasher.finalize()))
    }
}

impl Read for InputFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        // A pipe changes as it is read.
        if self.check().is_err() && self.file.metadata()?.is_file() {
            return Err(io::Error::other("it has changed since it was hashed"));
        }
        Ok(count)
    }
}

#[cfg(test)]
#[test]
fn a_pinned_file_gives_its_bytes_or_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("input");
    let write = |text: &str| {
        std::fs::write(path, text).unwrap();
        std::thread::sleep(Duration::from_millis(30));
    };
    let read = || io::read_to_string(InputFile::open(path)?).reading(path);
    write("one");
    pin(path, InputFile::sha256).unwrap();
    pin(path, |_| panic!("it is hashed once")).unwrap();
    let open = InputFile::open(path).unwrap();
    write("two");
    assert!(read().unwrap_err().to_string().ends_with("input has changed since it was hashed"));
    assert!(io::read_to_string(open).is_err());
    write("one");
    assert_eq!(read().unwrap(), "one");
}
