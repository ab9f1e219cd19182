//! The device memory that a test would take: every tensor that a launch has touched, until it is freed. candle does not
//! say when that is, so the tests' allocator does.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::RefCell;
use std::collections::BTreeMap;

#[derive(Default)]
struct Ledger {
    /// The bytes at each address.
    held: BTreeMap<usize, usize>,
    live: usize,
    peak: usize,
}

thread_local! {
    /// Each test has a thread, which makes all its launches.
    static LEDGER: RefCell<Option<Ledger>> = const { RefCell::new(None) };
}

/// Nothing happens while the ledger itself allocates, or once the thread is ending.
fn with_ledger<R>(change: impl FnOnce(&mut Ledger) -> R) -> Option<R> {
    LEDGER.try_with(|ledger| ledger.try_borrow_mut().ok()?.as_mut().map(change)).ok()?
}

/// Starts counting from nothing, on this thread.
pub fn watch() {
    LEDGER.replace(Some(Ledger::default()));
}

pub fn hold(address: usize, bytes: usize) {
    with_ledger(|ledger| {
        ledger.live += bytes;
        ledger.live -= ledger.held.insert(address, bytes).unwrap_or(0);
        ledger.peak = ledger.peak.max(ledger.live);
    });
}

pub fn live_and_peak() -> [usize; 2] {
    with_ledger(|ledger| [ledger.live, ledger.peak]).unwrap_or_default()
}

struct Watching;

#[global_allocator]
static ALLOCATOR: Watching = Watching;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, address: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        unsafe { System.realloc(address, layout, size) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        with_ledger(|ledger| ledger.live -= ledger.held.remove(&(address as usize)).unwrap_or(0));
        unsafe { System.dealloc(address, layout) }
    }
}
