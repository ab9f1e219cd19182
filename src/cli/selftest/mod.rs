//! `runner selftest`

mod command;
mod decoding;
mod runs;

pub use command::SelftestArguments;
