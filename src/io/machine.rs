//! This machine's memory and free disk space.

use std::path::Path;
use std::sync::LazyLock;

fn memory() -> Option<sysinfo::System> {
    let mut system = sysinfo::System::new().ok()?;
    system.refresh_memory();
    Some(system)
}

/// The total memory in bytes, or the container's limit.
pub fn total_memory() -> Option<u64> {
    static BYTES: LazyLock<Option<u64>> = LazyLock::new(|| {
        let system = memory()?;
        Some(system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory))
    });
    BYTES.filter(|&bytes| bytes > 0)
}

/// How much of that is available now.
pub fn available_memory() -> Option<u64> {
    let system = memory()?;
    let in_container = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    Some(system.available_memory().min(in_container.unwrap_or(u64::MAX)))
}

/// The bytes that can be written in a folder, which need not exist yet.
pub fn free_disk(folder: &Path) -> Option<u64> {
    let disk = std::path::absolute(folder)
        .ok()?
        .ancestors()
        .find_map(|ancestor| rustix::fs::statvfs(ancestor).ok())?;
    Some(disk.f_bavail * disk.f_frsize)
}
