//! What a draft gains on some prompts, with no recipe: in runner's own decoder, or in a running server.

mod figures;
mod local;
mod served;

pub use figures::Gain;
pub use local::measure;
pub use served::{ServedModel, measure_served};
