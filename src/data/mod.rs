//! Data: where samples come from, how rows become samples, and the order in which they are read.

pub mod audio;
mod batch;
mod chains;
mod config;
mod dataset;
mod file;
mod kind;
mod path;
mod quotes;
mod readers;
mod row;
mod sampler;
mod search;
mod selection;
mod table;
pub mod tokenizer;

pub use batch::{Batch, Overrides, Sample};
pub use chains::{Draws, Rows};
pub use config::DataConfig;
pub use dataset::{Dataset, Holdout, Pick, Samples, Stream};
pub use file::DataFile;
pub use kind::DataKind;
pub use path::{DataPath, Sha256s};
pub use readers::prompts::Prompts;
pub use readers::pseudo_labels::LabelFile;
pub use readers::reader::Reader;
use readers::{chat, pseudo_labels};
pub use readers::{text, tokenized, tokens};
pub use row::Row;
pub use sampler::{Order, Position, Sampler};
use search::Wanted;
pub use selection::{Selection, read_selected_rows};
pub use table::read_rows;
use tokenizer::Tokenizer;
