//! The `runner` command.

/// Reuses the pages of freed activations, where the system's allocator would fault them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The start of the commit's hash. It is read while compiling, so the rest of the reflog stays out of the
/// binary. `build.rs` chooses the file.
static COMMIT: Option<[u8; 12]> = newest_commit(include_bytes!(env!("RUNNER_REFLOG")));

fn main() -> std::process::ExitCode {
    let from_git = COMMIT.as_ref().and_then(|hash| str::from_utf8(hash).ok());
    runner::main(option_env!("RUNNER_COMMIT").or(from_git))
}

/// Each line of a reflog starts with the old commit, a space and the new commit. Zeros stand for none.
const fn newest_commit(reflog: &[u8]) -> Option<[u8; 12]> {
    let reflog = reflog.trim_ascii_end();
    let mut index = reflog.len();
    while index > 0 && reflog[index - 1] != b'\n' {
        index -= 1;
    }
    while index < reflog.len() && reflog[index] != b' ' {
        index += 1;
    }
    match reflog.split_at(index).1.trim_ascii_start().first_chunk() {
        None | Some(b"000000000000") => None,
        Some(hash) => Some(*hash),
    }
}
