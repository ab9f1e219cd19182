//! Chat templates: rendering them as `transformers` does, and finding the answers in what they write.

mod answers;
mod conversation;
mod files;
mod guard;
mod jinja;
mod python;
mod shapes;
mod template;

pub use answers::Rendered;
pub use conversation::Conversation;
pub use files::{CONFIG, SPECIALS, TEMPLATE, TOOL_TEMPLATE, TemplateTexts, Templates};
