//! Drafts that read the target's hidden states, and borrow its embedding. Each method is a `Network`;
//! planning, weights and the export are the same for all.

mod block_masks;
pub mod blocks;
pub mod dflash;
mod draft;
pub mod dspark;
pub mod eagle3;
pub mod eagle_lite;
mod layers;
mod network;
mod settings;
#[cfg(test)]
mod tests;

pub use settings::{is_draft_config, method_of};
