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
mod scope;
mod settings;
mod stored;
mod stored_sweep;
pub mod sweep;
mod template;
#[cfg(test)]
mod tests;
mod unused;
mod variables;
mod variants;

pub use config::Recipe;
pub use layer::Overrides;
pub use layered::Layered;
pub use meaning::Meaning;
pub use origins::Origins;
pub use paths::{absolute, locate_after_move, locate_source, relative};
pub use schema::published as json_schema;
pub use settings::Settings;
pub use stored::moved_recipe;
pub use stored_sweep::SweepRecipe;
pub use variables::Computed;
