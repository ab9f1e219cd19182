//! `.location`: where a run's folder was when its relative paths were written, so that they resolve after a move.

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
    /// Written with `~` if it is inside the home folder.
    folder: PathBuf,
}

impl Location {
    /// `folder` is absolute.
    pub fn write(folder: &Path) -> Result<()> {
        let inside = redact::home().and_then(|home| folder.strip_prefix(home).ok());
        let location = Self {
            format: FORMAT,
            folder: inside.map_or(folder.into(), |inside| Path::new("~").join(inside)),
        };
        atomic::write_json(&folder.join(FILE), &location)
    }

    pub fn read(folder: &Path) -> Option<PathBuf> {
        let location =
            text::read_json::<Self>(&folder.join(FILE)).ok().filter(|stored| stored.format == FORMAT)?;
        Some(shellexpand::tilde(location.folder.to_str()?).into_owned().into())
    }
}
