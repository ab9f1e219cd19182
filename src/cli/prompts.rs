//! Prompts on the command line: their files, and their tokens.

use std::ops::ControlFlow;
use std::path::Path;

use crate::data::tokenizer::Conversation;
use crate::data::{DataPath, Prompts, Reader, read_rows, row_files};
use crate::error::{Error, Result};
use crate::io::Store;
use crate::io::text::read_text;
use crate::models::ModelPlan;
use crate::recipe::absolute;

pub fn temperature(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value| (0.0..f32::INFINITY).contains(value)).ok_or("it must be a number ≥ 0")
}

/// Reads up to `limit` prompts from a `.txt` file with one per line, or from rows with text or messages in
/// `column`. Each comes with its location in the file, for error messages.
pub fn read(store: &Store, file: &Path, column: &str, limit: usize) -> Result<Vec<(String, Conversation)>> {
    let mut prompts = Vec::new();
    if file.extension().is_some_and(|end| end.eq_ignore_ascii_case("txt")) {
        let text = read_text(file, 256 << 20)?.replace("\r\n", "\n").replace('\r', "\n");
        let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()).take(limit);
        prompts.extend(lines.map(|(number, line)| {
            (format!("{}, line {number}", file.display()), Conversation::asking(line))
        }));
    } else {
        let path = absolute(&file.to_string_lossy(), &std::env::current_dir().unwrap_or_default());
        let reader = Prompts::in_column(column);
        read_rows(store, &row_files(store, &DataPath::One(path), None)?, &reader.columns(), &mut |row| {
            let blame =
                |error: Error| error.within(&row.place).also("use --prompt-column to choose another column");
            let conversation = reader.conversation(&row).map_err(blame)?;
            prompts.push((row.place, conversation));
            Ok(if prompts.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
    }
    if prompts.is_empty() {
        return Err(Error::input(format!("{} holds no prompt", file.display())));
    }
    Ok(prompts)
}

/// The text of the conversation's last message, for `--raw`.
pub fn raw_text(conversation: &Conversation) -> String {
    conversation.messages.last().map(Conversation::text_of).unwrap_or_default()
}

/// Tokenizes a prompt. Unless `raw` is set, the model's chat template is applied, if it has one.
pub fn tokens(model: &ModelPlan, conversation: &Conversation, raw: bool) -> Result<Vec<u32>> {
    let files = model.spec.files();
    let no_tokenizer = || {
        Error::input(format!("{} has no tokenizer.json", files.source.name))
            .hint("`generate` takes token ids with --ids")
    };
    let tokenizer = files.tokenizer()?.ok_or_else(no_tokenizer)?;
    checked(
        model,
        if raw { tokenizer.raw(&raw_text(conversation))? } else { tokenizer.prompt(conversation)? },
    )
}

/// Fails if the prompt is empty, is too long, or has an id outside the vocabulary.
pub fn checked(model: &ModelPlan, tokens: Vec<u32>) -> Result<Vec<u32>> {
    let vocab = model.spec.dimensions().vocab_size;
    let context = model.spec.base().map_or(usize::MAX, |base| base.decoder.max_positions);
    if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocab) {
        return Err(Error::input(format!("the token id {id} is outside the model's vocabulary of {vocab}")));
    } else if tokens.is_empty() {
        return Err(Error::input("the prompt has 0 tokens, and the model needs at least 1"));
    } else if tokens.len() >= context {
        return Err(Error::input(format!(
            "the prompt has {} tokens, and the model takes 1 to {}",
            tokens.len(),
            context - 1
        )));
    }
    Ok(tokens)
}

pub fn fraction(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value| (0.0..=1.0).contains(value)).ok_or("it must be a number from 0 to 1")
}
