//! Tells `src/main.rs` which file to read the commit from, through `RUNNER_REFLOG`.
//!
//! Whenever this script runs again, cargo recompiles the whole library. So it does not watch for commits.
//! `main.rs` includes git's reflog instead, and a commit recompiles only that.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    // They are part of the binary.
    watch(Path::new("recipes"));
    println!("cargo::rustc-env=RUNNER_REFLOG={}", reflog().display());
}

/// A reflog that ends at the commit being built, or an empty file. A relative path starts from `src/`.
fn reflog() -> PathBuf {
    let dot_git = Path::new(".git");
    // Without this check, git would answer for any repository that the crate was unpacked into.
    if !dot_git.exists() {
        return write_reflog("");
    }
    // In a linked worktree, it is a file that says where the repository is.
    if dot_git.is_file() {
        watch(dot_git);
    }
    let head = git(&["rev-parse", "--verify", "HEAD"]);
    if let Some(reflog) = git_path("logs/HEAD")
        && head.is_some()
        && newest_commit(&reflog) == head
    {
        // `git gc` writes here. It may also drop the reflog's last entry, so look again after it.
        watch_in_git(&["objects/info"]);
        return Path::new("..").join(reflog);
    }
    // The reflog is off, expired or in another format. Then each commit must run this script again.
    watch_in_git(&["HEAD", "logs/HEAD", "refs/heads", "packed-refs", "reftable"]);
    write_reflog(&head.map(|head| format!("{head} {head}\n")).unwrap_or_default())
}

/// Each line of a reflog starts with the old commit and the new one.
fn newest_commit(reflog: &Path) -> Option<String> {
    let bytes = fs::read(reflog).ok()?;
    String::from_utf8_lossy(&bytes).lines().last()?.split(' ').nth(1).map(String::from)
}

fn write_reflog(text: &str) -> PathBuf {
    let path = Path::new(&env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("reflog");
    fs::write(&path, text).expect("OUT_DIR is writable");
    path
}

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

/// The path of one of the repository's own files, if it exists.
fn git_path(name: &str) -> Option<PathBuf> {
    git(&["rev-parse", "--git-path", name]).map(PathBuf::from).filter(|path| path.exists())
}

/// It leaves out what does not exist, for which cargo would run this script in every build.
fn watch_in_git(names: &[&str]) {
    for path in names.iter().filter_map(|name| git_path(name)) {
        watch(&path);
    }
}

fn watch(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}
