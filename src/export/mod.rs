//! Writing models for other programs to load.

mod card;
mod config;
mod format;
pub mod gguf;
pub mod huggingface;
mod merge;
pub mod peft;
mod servers;

pub use card::Card;
pub use config::ExportConfig;
pub use format::TrainedFormat;
pub use huggingface::ExportType;
pub use merge::{Named, merge};
pub use servers::check_served;
