//! One chat template.

use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};

use super::conversation::Conversation;
use super::{jinja, python};
use crate::data::row::memory;
use crate::error::{Error, Result};

/// A template's fuel for one conversation grows with the conversation's size. One unit pays for an instruction, or for
/// 64 bytes.
const MIN_FUEL: usize = 1_000_000;
const MAX_FUEL: usize = 8_000_000;
pub const OUT_OF_FUEL: &str = "the chat template fails: it exceeds the limit on instructions and memory";

pub struct Template {
    environment: Environment<'static>,
    pub source: String,
    /// `bos_token` and the like.
    variables: Map<String, Value>,
}

impl Template {
    pub fn new(source: &str, variables: Map<String, Value>) -> Result<Self> {
        Ok(Self {
            environment: jinja::environment(source).map_err(failure)?,
            source: source.into(),
            variables,
        })
    }

    pub fn render(&self, conversation: &Conversation, add_generation_prompt: bool) -> Result<String> {
        let mut context = self.variables.clone();
        context.insert("documents".into(), Value::Null);
        context.insert("tools".into(), json!(conversation.tools));
        context.extend(conversation.kwargs.clone());
        context.insert("messages".into(), json!(conversation.messages));
        context.insert("add_generation_prompt".into(), add_generation_prompt.into());
        let mut floats = Default::default();
        context.values_mut().for_each(|value| python::hide_floats(value, &mut floats));
        let size: usize = context.values().map(memory).sum();
        let mut environment = self.environment.clone();
        environment.set_fuel(Some((MIN_FUEL + 4 * size).min(MAX_FUEL) as u64));
        let text =
            environment.get_template(jinja::NAME).and_then(|template| template.render(Serde(&context)));
        Ok(python::restore_floats(text.map_err(failure)?, &floats))
    }
}

fn failure(error: minijinja::Error) -> Error {
    if error.kind() == ErrorKind::OutOfFuel {
        return Error::input(OUT_OF_FUEL)
            .hint("look for a loop that never ends, or a text that keeps growing");
    }
    Error::input(format!("the chat template fails: {error}"))
}
