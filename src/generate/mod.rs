//! The one generation loop: plain or speculative, for a batch of prompts.

mod batching;
mod engine;
mod lookup;
mod processors;
mod remote;
mod sampling;
mod sequence;
#[cfg(test)]
mod tests;
mod verify;

pub use batching::{batch_state_bytes, sampling_limit, state_budget};
pub use engine::{Engine, Generator};
pub use remote::{RemoteRequest, RemoteTarget, check_remote_settings};
pub use sampling::{Sampler, argmax_tokens};
pub use sequence::Completion;
