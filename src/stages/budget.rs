//! The GPU memory that a stage sizes its generation batches for.
//!
//! On a GPU an answer's last bits may depend on its batch, and the batch size follows the free memory. So the
//! budget is stored with the stage, and a resume uses it again.

use serde::{Deserialize, Serialize};

use super::entry::Entry;
use crate::error::Result;
use crate::io::{atomic, text};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Budget {
    format: u32,
    bytes: usize,
}

impl Entry {
    /// The budget that the stage started with, if it `is_resumed` and has stored one. Otherwise it stores and returns
    /// the one that is `available` now.
    pub(super) fn fixed_budget(&self, rank: usize, available: usize, is_resumed: bool) -> Result<usize> {
        let path = self.folder.join(format!("budget-{rank}.json"));
        if is_resumed && let Ok(Budget { format: FORMAT, bytes }) = text::read_json(&path) {
            if available < bytes {
                self.store.monitor.warn(format!(
                    "the GPU has less free memory than when the stage {key} started, and the batch size is kept so \
                     that the answers stay the same; if memory runs out, free the GPU, or delete {path} to go on with \
                     smaller batches",
                    key = self.key,
                    path = path.display()
                ));
            }
            return Ok(bytes);
        }
        atomic::write_json(&path, &Budget { format: FORMAT, bytes: available })?;
        Ok(available)
    }
}

#[cfg(test)]
#[test]
fn a_resumed_stage_keeps_its_budget_and_a_new_one_does_not() {
    let (store, _folder) = crate::io::Store::temporary();
    let entry = Entry::new(&store, "stage", 1, serde_json::Value::Null);
    let budget = |available, is_resumed| entry.fixed_budget(0, available, is_resumed).unwrap();
    // A stage that the first release left unfinished has stored none.
    assert_eq!(budget(30, true), 30);
    assert_eq!([budget(10, true), budget(50, true)], [30, 30]);
    assert_eq!([budget(10, false), budget(50, true)], [10, 10]);
}
