//! A decoder: an embedding, a list of layers, a norm and a head.

mod network;
mod session;
mod spec;
#[cfg(test)]
mod tests;

pub use network::{Decoder, HiddenStates, StatesRequest};
pub use spec::{DecoderSpec, EMBEDDING, HEAD, in_layer};
