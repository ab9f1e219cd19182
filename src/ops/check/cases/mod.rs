//! What the check computes for each op.

mod inputs;
mod layers;
mod list;
mod logits;
mod mixers;
mod optimizers;
mod routing;

#[cfg(test)]
pub use inputs::differentiate;
pub use inputs::random;
pub use list::{ALL, Case};
#[cfg(test)]
pub use logits::OBJECTIVES;
