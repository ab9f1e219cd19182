//! Training a byte-level BPE tokenizer, in the form of GPT-2's.

use serde_json::{Value, json};
use tokenizers::AddedToken;
use tokenizers::models::TrainerWrapper;
use tokenizers::models::bpe::{BPE, BpeTrainer};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::chat::CONFIG;
use super::json::JSON;
use crate::error::{Error, Result};

const END: &str = "<|endoftext|>";

/// The files of a tokenizer with at most `size` ids: the end token, each byte, and the most frequent merges in `texts`.
pub fn train(texts: impl Iterator<Item = String> + Send, size: usize) -> Result<[(&'static str, Value); 2]> {
    let bytes = ByteLevel::new(false, true, true);
    let mut tokenizer = tokenizers::Tokenizer::new(BPE::default());
    tokenizer.with_pre_tokenizer(Some(bytes)).with_decoder(Some(bytes));
    let trainer = BpeTrainer::builder()
        .show_progress(false)
        .vocab_size(size)
        .initial_alphabet(ByteLevel::alphabet().into_iter().collect())
        .special_tokens(vec![AddedToken::from(END, true)]);
    tokenizer
        .train(&mut TrainerWrapper::from(trainer.build()), texts)
        .map_err(|error| Error::failed(format!("cannot train the tokenizer: {error}")))?;
    let config = json!({ "tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": false, "eos_token": END });
    Ok([(CONFIG, config), (JSON, json!(tokenizer))])
}
