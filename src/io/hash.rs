//! Hashes of files and of settings.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{InputFile, Store, atomic, input};
use crate::error::{FileContext, Result};

/// The SHA-256 of a value, whatever the order of its keys.
pub fn of_json(value: &Value) -> String {
    let mut sorted = value.clone();
    sorted.sort_all_objects();
    hex::encode(Sha256::digest(sorted.to_string()))
}

/// Feeds a whole file to a hasher.
pub fn update_from_file<D: Digest>(mut hasher: D, path: &Path) -> Result<D> {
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
    Ok(hex::encode(update_from_file(Sha256::new(), path)?.finalize()))
}

impl Store {
    /// A file's SHA-256.
    pub fn hash(&self, path: &Path) -> Result<String> {
        self.cached_hash(&InputFile::unchecked(path)?, path)
    }

    /// Hashes an input file and pins it: from now on, reading it fails if its contents have changed.
    pub fn pin(&self, path: &Path) -> Result<String> {
        input::pin(path, |file| self.cached_hash(file, path))
    }

    fn cached_hash(&self, file: &InputFile, path: &Path) -> Result<String> {
        // Hashing a small file is faster than looking it up.
        if file.stamp.size < 1 << 20 || !file.stamp.is_settled() {
            return file.sha256();
        }
        let name = of_json(&json!([path.canonicalize().reading(path)?.to_string_lossy(), file.stamp]));
        let memo = self.cache.join("hashes-v1").join(name);
        if let Some(hash) = fs::read_to_string(&memo).ok().filter(|hash| is_sha256(hash)) {
            return Ok(hash);
        }
        let hash = file.sha256()?;
        // A cache that cannot be written costs only time.
        let _ = atomic::write(&memo, &hash);
        Ok(hash)
    }
}

pub fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
