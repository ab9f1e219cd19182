//! The nodes of each table of a recipe.

pub mod agreement;
pub mod data;
pub mod evaluation;
pub mod files;
pub mod model;
pub mod sources;
pub mod split;
pub mod states;
pub mod tasks;
pub mod training;

pub use data::Input;
pub use sources::Models;
