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

/// The first so many of a `.txt` file with one on each line, or of rows that hold text or messages in `column`.
/// Each comes with its place in the file.
pub fn read(store: &Store, file: &Path, column: &str, limit: usize) -> Result<Vec<(String, Conversation)>> {
    let mut prompts = Vec::new();
    if file.extension().is_some_and(|end| end.eq_ignore_ascii_case("txt")) {
        let text = read_text(file, 256 << 20)?;
        let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()).take(limit);
        prompts.extend(lines.map(|(number, line)| {
            (format!("{}, line {number}", file.display()), Conversation::asking(line))
        }));
    } else {
        let path = absolute(&file.to_string_lossy(), &std::env::current_dir().unwrap_or_default());
        let reader = Prompts::in_column(column);
        read_rows(store, &row_files(store, &DataPath::One(path), None)?, &reader.columns(), &mut |row| {
            let blame = |error: Error| error.within(&row.place).also("--prompt-column names another column");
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

/// The text of its last message, for a model to continue.
pub fn raw_text(conversation: &Conversation) -> String {
    conversation.messages.last().map(Conversation::text_of).unwrap_or_default()
}

/// In the model's chat template if it has one, unless it is `raw`.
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

/// Refuses tokens that the model cannot continue.
pub fn checked(model: &ModelPlan, tokens: Vec<u32>) -> Result<Vec<u32>> {
    let vocab = model.spec.dimensions().vocab_size;
    let context = model.spec.base().map_or(usize::MAX, |base| base.decoder.max_positions);
    if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocab) {
        return Err(Error::input(format!("the id {id} lies outside the model's vocabulary of {vocab}")));
    } else if !(1..context).contains(&tokens.len()) {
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
