//! A tokenizer's chat templates, from the files that `transformers` reads them from.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::answers::Rendered;
use super::conversation::Conversation;
use super::template::Template;
use crate::error::{Error, Result};
use crate::io::{Source, text};

pub const CONFIG: &str = "tokenizer_config.json";
pub const SPECIALS: &str = "special_tokens_map.json";
pub const TEMPLATE: &str = "chat_template.jinja";
pub const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
const MAX_BYTES: u64 = 1 << 20;
const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"];

/// A template that does not compile fails only when it is used, since token ids and raw text need none.
pub struct Templates {
    default: Option<Result<Template>>,
    /// For conversations with tools, if those have one of their own.
    tool_use: Option<Result<Template>>,
    /// `bos_token` and the like.
    pub special_tokens: Map<String, Value>,
    source: String,
}

/// The templates' source text.
pub struct TemplateTexts {
    pub default: Option<String>,
    pub tool_use: Option<String>,
    pub special_tokens: Map<String, Value>,
}

impl TemplateTexts {
    /// The file `chosen`, if any, overrides all of the source's templates.
    pub fn read(source: &Source, chosen: Option<&Path>) -> Result<Self> {
        let config: Value = source.json(CONFIG)?.unwrap_or_default();
        let specials: Value = source.json(SPECIALS)?.unwrap_or_default();
        let special = |name: &str| {
            let text = [&config[name], &specials[name]]
                .into_iter()
                .find_map(|token| token.as_str().or(token["content"].as_str()));
            Some((name.to_owned(), text?.into()))
        };
        let special_tokens: Map<String, Value> = SPECIAL_TOKENS.into_iter().filter_map(special).collect();
        let file = |name: &str| {
            source.has(name).then(|| text::read_text(&source.fetch(name)?, MAX_BYTES)).transpose()
        };
        let named = |name: &str| {
            let entry =
                config["chat_template"].as_array().into_iter().flatten().find(|entry| entry["name"] == name);
            entry
                .map_or(&config["chat_template"][name], |entry| &entry["template"])
                .as_str()
                .map(String::from)
        };
        let (default, tool_use) = match chosen {
            Some(path) => (Some(text::read_text(path, MAX_BYTES)?), None),
            None if source.has(TEMPLATE) => (file(TEMPLATE)?, file(TOOL_TEMPLATE)?),
            None => (
                config["chat_template"].as_str().map(String::from).or(named("default")),
                file(TOOL_TEMPLATE)?.or(named("tool_use")),
            ),
        };
        Ok(Self { default, tool_use, special_tokens })
    }
}

impl Templates {
    /// As [`TemplateTexts::read`].
    pub fn read(source: &Source, chosen: Option<&Path>) -> Result<Self> {
        let TemplateTexts { default, tool_use, special_tokens } = TemplateTexts::read(source, chosen)?;
        let place = chosen.map_or(source.name.clone(), |path| path.display().to_string());
        let compile =
            |text: String| Template::new(&text, special_tokens.clone()).map_err(|error| error.within(&place));
        Ok(Self {
            default: default.map(compile),
            tool_use: tool_use.map(compile),
            special_tokens,
            source: source.name.clone(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.default.is_none()
    }

    fn choose(&self, conversation: &Conversation) -> Result<&Template> {
        let missing = || {
            Error::input(format!("{} has no chat template", self.source))
                .hint("use an instruction-tuned model, or name a .jinja file in `data.chat_template`")
        };
        let tool_use = self.tool_use.as_ref().filter(|_| conversation.tools.is_some());
        tool_use.or(self.default.as_ref()).ok_or_else(missing)?.as_ref().map_err(Error::clone)
    }

    /// Renders the conversation with the generation prompt.
    pub fn prompt(&self, conversation: &Conversation) -> Result<String> {
        let template = self.choose(conversation)?;
        template.render(&template.fit(conversation)?, true)
    }

    /// As [`Template::answers`].
    pub fn answers(
        &self,
        conversation: &Conversation,
        horizon: impl FnOnce(&str) -> Result<usize>,
    ) -> Result<Vec<Rendered>> {
        let template = self.choose(conversation)?;
        template.answers(&template.fit(conversation)?, horizon)
    }

    /// Whether the template only wraps each message's text: no tools, no reasoning, and each answer right after its
    /// prompt.
    pub fn is_plain(&self) -> bool {
        let Some(Ok(template)) = &self.default else { return self.tool_use.is_none() };
        let exchange =
            [json!({ "role": "user", "content": "q" }), json!({ "role": "assistant", "content": "a" })];
        let conversation = Conversation::new([exchange.clone(), exchange].concat());
        let render =
            |count: usize| template.render(&conversation.first(count), count % 2 == 1).unwrap_or_default();
        let [prompt, answered, whole] = [1, 2, 4].map(render);
        let closing = answered.strip_prefix(&(prompt + "a")).unwrap_or_default().trim();
        let end = self.special_tokens.get("eos_token").and_then(Value::as_str).unwrap_or("\0");
        self.tool_use.is_none()
            && !["tool", "think", "reason", "type", "developer"]
                .iter()
                .any(|word| template.source.contains(word))
            && whole.starts_with(&answered)
            && !closing.is_empty()
            && closing.find(end).is_none_or(|at| at == 0)
    }
}
