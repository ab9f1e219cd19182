//! Progress reporting and cancellation: events go out to a listener, and a request to stop comes in.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::error::{Error, Result};

#[derive(Debug, Clone)]
pub enum Event {
    Note(String),
    Warning(String),
    /// A task begins, perhaps partly done. Tasks nest.
    Begin {
        name: String,
        unit: Unit,
        done: u64,
        total: u64,
    },
    /// The innermost task advances. `milestone` asks a plain log to show this one.
    Advance {
        done: u64,
        detail: String,
        milestone: bool,
    },
    /// The innermost task ends.
    End,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Items,
    Bytes,
}

#[derive(Clone)]
pub struct Monitor {
    listener: Arc<dyn Fn(Event) + Send + Sync>,
    /// The number of the signal that asked for a stop, or 0.
    signal: Arc<AtomicUsize>,
}

impl Monitor {
    pub fn new(listener: impl Fn(Event) + Send + Sync + 'static, signal: Arc<AtomicUsize>) -> Self {
        Self { listener: Arc::new(listener), signal }
    }

    pub fn silent() -> Self {
        Self::new(|_| {}, Arc::default())
    }

    /// A monitor with the same listener that ignores signals.
    pub fn unstoppable(&self) -> Self {
        Self { signal: Arc::default(), ..self.clone() }
    }

    /// A monitor that passes on each distinct note and warning only once.
    pub fn without_repeats(&self) -> Self {
        let (inner, said) = (self.listener.clone(), Mutex::new(HashSet::new()));
        let listener = move |event: Event| match &event {
            Event::Note(text) | Event::Warning(text)
                if said.lock().is_ok_and(|mut said| !said.insert(text.clone())) => {}
            _ => inner(event),
        };
        Self::new(listener, self.signal.clone())
    }

    /// Asks for a stop, as this signal would.
    pub fn stop(&self, signal: i32) {
        self.signal.store(signal as usize, Ordering::Relaxed);
    }

    pub fn note(&self, text: impl Into<String>) {
        (self.listener)(Event::Note(text.into()));
    }

    pub fn warn(&self, text: impl Into<String>) {
        (self.listener)(Event::Warning(text.into()));
    }

    pub fn task(&self, name: impl Into<String>, unit: Unit, done: u64, total: u64) -> Task {
        (self.listener)(Event::Begin { name: name.into(), unit, done, total });
        Task(self.clone())
    }

    pub fn signal(&self) -> Option<u8> {
        Some(self.signal.load(Ordering::Relaxed) as u8).filter(|&signal| signal > 0)
    }

    /// Fails once a signal has asked for a stop. Long work calls it wherever stopping is safe.
    pub fn check_stop(&self) -> Result<()> {
        self.signal().map_or(Ok(()), |signal| Err(Error::stopped(signal)))
    }
}

/// Work with a progress bar, which ends when this is dropped.
pub struct Task(Monitor);

impl Task {
    pub fn advance(&self, done: u64) {
        self.report(done, String::new(), false);
    }

    pub fn report(&self, done: u64, detail: String, milestone: bool) {
        (self.0.listener)(Event::Advance { done, detail, milestone });
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        (self.0.listener)(Event::End);
    }
}
