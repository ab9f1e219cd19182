//! Stages: preparation that is a pure function of its settings and inputs, cached under their hash,
//! and shared by every run.

mod agreement;
mod answer;
mod budget;
mod counts;
mod entry;
mod importance;
mod labels;
mod numbers;
mod random_tokens;
mod request;
mod samples;
mod served;
mod stage;
mod states;
mod task_scores;
mod text;
mod token_files;
mod tokenize;
mod tokenizers;
mod transcribe;
mod users;
mod vocabulary;
mod windows;

pub use agreement::{AGREEMENT, Agreement};
pub use answer::Answer;
pub use counts::SampleCounts;
pub use entry::Entry;
pub use importance::LayerImportance;
pub use labels::Labels;
pub use random_tokens::Random;
pub use request::Request;
pub use stage::Stage;
pub use states::{States, StatesSpec};
pub use task_scores::TargetScores;
pub use text::TokenizeText;
pub use token_files::TokenFiles;
pub use tokenize::Tokenize;
pub use tokenizers::{Corpus, open_tokenizer};
pub use transcribe::Transcribe;
pub use users::User;
pub use vocabulary::TokenCounts;
