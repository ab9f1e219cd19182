//! Data: where samples come from, how rows become samples, and the order in which they are read.

pub mod audio;
mod chat;
mod config;
mod dataset;
mod file;
mod kind;
mod order;
mod path;
mod prompts;
mod pseudo_labels;
mod quotes;
mod reader;
mod row;
mod search;
mod selection;
mod table;
pub mod text;
pub mod tokenized;
pub mod tokenizer;
pub mod tokens;

pub use config::DataConfig;
pub use dataset::{Dataset, Holdout, Pick, Samples, Stream};
pub use file::DataFile;
pub use kind::DataKind;
pub use order::{Order, Position, Sampler};
pub use path::{DataPath, Sha256s};
pub use prompts::Prompts;
pub use pseudo_labels::LabelFile;
pub use reader::Reader;
pub use row::Row;
use search::Wanted;
pub use selection::{Selection, read_selected_rows};
pub use table::read_rows;
use tokenizer::Tokenizer;
