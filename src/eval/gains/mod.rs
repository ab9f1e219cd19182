//! A draft's acceptance length and speed-up for `runner eval`: in runner's own decoder, or in a running server.

mod local;
mod served;
mod statistics;

pub use local::measure;
pub use served::{ServedModel, measure_served};
pub use statistics::Gain;
