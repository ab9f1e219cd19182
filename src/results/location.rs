//! `.location`: where a run's folder was when its paths were written, so that they still lead somewhere after a move.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::io::{atomic, text};
use crate::redact;

const FILE: &str = ".location";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Location {
    format: u32,
    /// From `~`, if it lies there.
    folder: PathBuf,
}

impl Location {
    /// `folder` is absolute.
    pub fn write(folder: &Path) -> Result<()> {
        let inside = redact::home().and_then(|home| folder.strip_prefix(home).ok());
        let own = Self {
            format: FORMAT,
            folder: inside.map_or(folder.into(), |inside| Path::new("~").join(inside)),
        };
        atomic::write_json(&folder.join(FILE), &own)
    }

    pub fn read(folder: &Path) -> Option<PathBuf> {
        let own = text::read_json::<Self>(&folder.join(FILE)).ok().filter(|own| own.format == FORMAT)?;
        Some(shellexpand::tilde(own.folder.to_str()?).into_owned().into())
    }
}
