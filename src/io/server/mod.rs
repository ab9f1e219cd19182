//! A running server with an OpenAI-compatible API.

mod client;
mod concurrent;
mod config;

pub use client::{Failure, Server};
pub use concurrent::concurrently;
pub use config::ServerConfig;
