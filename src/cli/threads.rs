//! How many threads a process computes with.

use crate::distributed::Ranks;
use crate::ops;

/// By default a process uses all the cores available to it, and ranks on one machine divide the cores among
/// them.
pub fn set_threads(asked: Option<usize>, ranks: &Ranks) {
    let neighbours = Some(ranks.local_world_size).filter(|&count| count > 1);
    let share = neighbours.map(|count| {
        let own = std::thread::available_parallelism().map_or(1, usize::from);
        (sysinfo::System::physical_core_count().unwrap_or(own) / count).clamp(1, own)
    });
    ops::set_threads(asked.or(share));
}
