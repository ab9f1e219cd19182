//! The checkpoint of another run that `train.from` names.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::io::folder::entries;
use crate::recipe::{self, Recipe};
use crate::results::{Location, Lock, RESULTS, TRIALS};
use crate::train::checkpoint::Checkpoint;

pub struct Parent {
    /// The checkpoint's path and checksum. They are kept even if it has been deleted.
    pub path: PathBuf,
    pub checksum: String,
    /// The checkpoint itself. If it is gone, a checkpoint of a run that continued from it, and so has the
    /// same model.
    pub checkpoint: Checkpoint,
    pub is_gone: bool,
}

impl Parent {
    /// `out` is the folder that the user chose for the run or its sweep.
    pub fn open(recipe: &Recipe, out: Option<&Path>) -> Result<Option<Self>> {
        let Some(from) = recipe.train.from.as_deref().map(Path::new) else { return Ok(None) };
        match Checkpoint::open(from) {
            Ok(checkpoint) => {
                let (path, checksum) = (checkpoint.folder.clone(), checkpoint.checksum.clone());
                Ok(Some(Self { path, checksum, checkpoint, is_gone: false }))
            }
            Err(error) => {
                let homes = out
                    .map_or_else(|| entries(&Path::new(RESULTS).join(recipe.name())), |out| vec![out.into()]);
                let runs =
                    homes.into_iter().flat_map(|home| entries(&home.join(TRIALS)).into_iter().chain([home]));
                let newest =
                    runs.filter_map(|run| Self::remembered_in(&run, from)).max_by(|a, b| a.path.cmp(&b.path));
                newest.map(Some).ok_or_else(|| error.key("train.from"))
            }
        }
    }

    fn remembered_in(run: &Path, from: &Path) -> Option<Self> {
        let recorded = Lock::read(run).ok()??.from?;
        let homes = [run.canonicalize().ok(), Location::read(run)].into_iter().flatten();
        let mut paths = homes.map(|home| PathBuf::from(recipe::absolute(&recorded.path, &home)));
        let (path, checkpoint) = (paths.find(|path| path.starts_with(from))?, Checkpoint::open(run).ok()?);
        Some(Self { path, checksum: recorded.hash, checkpoint, is_gone: true })
    }

    /// The run folder that the checkpoint belongs to, if it still exists and is still inside that folder.
    pub fn run(&self) -> Option<&Path> {
        let is_own = |run: &&Path| {
            Lock::read(run).ok().flatten().is_some_and(|lock| lock.id == self.checkpoint.state.origin.run)
        };
        self.path.ancestors().nth(2).filter(|_| !self.is_gone).filter(is_own)
    }
}
