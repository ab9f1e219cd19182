//! The pool of threads that the CPU's ops share.

/// The fewest elements that are worth handing to another thread.
pub const GRAIN: usize = 1 << 14;

/// Sets the number of threads, once for a process, and returns the number in use.
pub fn set_threads(threads: Option<usize>) -> usize {
    // With the caller in the pool, handing out work needs no sleep and wake-up.
    // A second call fails, and leaves the first one's pool.
    let builder = rayon::ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0));
    let _ = builder.use_current_thread().build_global();
    rayon::current_num_threads()
}
