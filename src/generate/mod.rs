//! The one generation loop: plain or speculative, for a batch of prompts.

mod engine;
mod processors;
mod sampling;
#[cfg(test)]
mod tests;
mod verify;

pub use engine::{Completion, Engine, Generator, batch_state_bytes, sampling_limit};
pub use sampling::Distribution;
