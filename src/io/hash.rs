//! Hashes of files and of settings.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Store, atomic};
use crate::error::{FileContext, Result};

/// The SHA-256 of a value, whatever the order of its keys.
pub fn of_json(value: &Value) -> String {
    let mut sorted = value.clone();
    sorted.sort_all_objects();
    hex::encode(Sha256::digest(sorted.to_string()))
}

/// Feeds a whole file to a hasher.
pub fn absorb<D: Digest>(mut hasher: D, path: &Path) -> Result<D> {
    let mut file = File::open(path).reading(path)?;
    let mut buffer = vec![0; 1 << 18];
    loop {
        match file.read(&mut buffer).reading(path)? {
            0 => return Ok(hasher),
            count => hasher.update(&buffer[..count]),
        }
    }
}

pub fn of_file(path: &Path) -> Result<String> {
    Ok(hex::encode(absorb(Sha256::new(), path)?.finalize()))
}

impl Store {
    /// A file's SHA-256, remembered by its path, size and time.
    pub fn hash(&self, path: &Path) -> Result<String> {
        let full = path.canonicalize().reading(path)?;
        let metadata = fs::metadata(path).reading(path)?;
        let modified = metadata.modified().reading(path)?;
        // A small file is hashed faster than remembered, and a fresh one could change again
        // within the same tick of the file system's clock.
        let settled =
            SystemTime::now().duration_since(modified).is_ok_and(|age| age > Duration::from_secs(2));
        if metadata.len() < 1 << 20 || !settled {
            return of_file(path);
        }
        let since = modified.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let name = of_json(&json!([full.to_string_lossy(), metadata.len(), since]));
        let memo = self.cache.join("hashes-v1").join(name);
        if let Some(hash) = fs::read_to_string(&memo).ok().filter(|hash| is_sha256(hash)) {
            return Ok(hash);
        }
        let hash = of_file(path)?;
        // A cache that cannot be written costs only time.
        let _ = atomic::write(&memo, &hash);
        Ok(hash)
    }
}

pub fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
