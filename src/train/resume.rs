//! Finding where a run starts.

use std::path::Path;

use super::checkpoint::{self, BEST, CHECKPOINTS, Checkpoint, Progress};
use crate::data::Position;
use crate::error::Result;
use crate::monitor::Monitor;

pub struct Start<'a> {
    pub progress: Progress,
    own: Option<Checkpoint>,
    from: Option<&'a Checkpoint>,
}

impl<'a> Start<'a> {
    /// Starts from the run's own newest intact checkpoint; or else from another run's, `from`; or else at step 0 and
    /// `position`.
    pub fn find(
        folder: &Path,
        run: &str,
        from: Option<&'a Checkpoint>,
        position: Position,
        monitor: &Monitor,
    ) -> Result<Self> {
        for step in checkpoint::steps(folder) {
            match Checkpoint::inspect(&checkpoint::step_folder(folder, step))? {
                Ok(own) if own.state.origin.run == run => {
                    monitor.note(format!("resuming from step {step}"));
                    let mut progress = own.state.progress.clone();
                    if progress.best.is_some()
                        && let Err(damage) = Checkpoint::inspect(&folder.join(CHECKPOINTS).join(BEST))?
                    {
                        monitor.warn(format!("{damage}; only later evaluations can become the best"));
                        progress.best = None;
                    }
                    return Ok(Self { progress, own: Some(own), from });
                }
                Ok(other) => monitor
                    .warn(format!("{} belongs to another run, so it is ignored", other.folder.display())),
                Err(damage) => {
                    monitor.warn(format!("{damage}; falling back to an earlier checkpoint, or to the start"))
                }
            }
        }
        let inherited =
            from.map(|from| Progress { evaluated: None, best: None, log_lines: 0, ..from.state.progress });
        let progress = inherited.unwrap_or(Progress {
            position,
            idle_steps: Some(0),
            tokens: Some(0),
            ..Progress::default()
        });
        Ok(Self { progress, own: None, from })
    }

    pub fn resumes(&self) -> bool {
        self.own.is_some()
    }

    pub(super) fn checkpoint(&self) -> Option<&Checkpoint> {
        self.own.as_ref().or(self.from)
    }
}
