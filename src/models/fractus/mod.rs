//! `kind = "fractus"`: a recurrent language model with linear attention, and low-rank experts that
//! oscillators' phases choose (AFKmoney/fractus-cte).

mod block;
mod config;
mod decoding;
mod model;
mod network;
mod router;
#[cfg(test)]
mod tests;

pub use config::{FractusConfig, MODEL_TYPE};
