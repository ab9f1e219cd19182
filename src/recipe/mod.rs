//! Recipes: their keys, how layers of them combine, and where each key was written.

pub mod axes;
mod check;
mod config;
mod defaults;
mod identity;
pub mod launch;
mod layer;
mod layered;
mod meaning;
mod merge;
mod mixture;
mod origins;
mod paths;
mod pins;
#[cfg(test)]
mod reference;
mod schema;
mod stored;
pub mod sweep;
#[cfg(test)]
mod tests;

pub use config::Recipe;
pub use layer::Overrides;
pub use layered::Layered;
pub use meaning::Meaning;
pub use origins::Origins;
pub use paths::{absolute, locate_source, relative};
pub use schema::published as json_schema;
