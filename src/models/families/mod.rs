//! Families of checkpoints. Each is one file that turns a `config.json` into layer specs, and maps the
//! names of tensors both ways.

mod family;
mod layer_types;
#[cfg(test)]
mod tests;
mod text;

pub use family::Family;
pub use layer_types::LayerType;

use crate::error::{Error, Result};

crate::parts::register_list! {
    pub static FAMILIES: dyn Family {
        llama::Llama,
        qwen3_moe::Qwen3Moe,
        qwen3_5::Qwen3_5,
        gemma3::Gemma3,
        gemma4::Gemma4,
        gpt2::Gpt2,
        voxtral::Voxtral,
        whisper::Whisper,
    }
}

pub fn family_of(config: &serde_json::Value) -> Result<&'static dyn Family> {
    let model_type = &config["model_type"];
    let found = FAMILIES.iter().find(|family| family.model_types().iter().any(|name| model_type == name));
    found.copied().ok_or_else(|| {
        let known = Vec::from_iter(FAMILIES.iter().flat_map(|family| family.model_types()).copied());
        Error::input(format!("`model_type` = {model_type} is not implemented"))
            .hint(format!("the implemented types are {}", known.join(", ")))
    })
}
