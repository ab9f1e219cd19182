//! A declarative experiment runner: a TOML recipe becomes a typed graph, the graph a training
//! pipeline, and its results a folder.
//!
//! The interface is the `runner` command, and the library exposes only its entry point.

#![warn(missing_docs)]

// Each module imports only from those below it. `tests/cli/imports.rs` holds them to that.
mod cli;

mod chain;

mod sweep;

mod launch;

mod run;

mod graph;

mod recipe;

mod export;

mod results;

mod train;

mod stages;

mod eval;

mod generate;

mod loss;

mod teacher;

mod models;

mod nn;

mod data;

mod optim;

mod distributed;

mod ops;

mod io;

mod flow;

mod random;

mod cost;

mod metric;

mod parts;

mod monitor;

mod redact;

mod error;

#[cfg(test)]
mod properties;
#[cfg(test)]
mod testing;

pub use cli::main;
