//! Recipes that build on recipes. Parents are resolved before a recipe's graph is built, since that hashes their weights.

mod link;
mod parents;

pub use link::{Link, Work};
pub use parents::{Outcome, Parents};
