//! Writing a LoRA adapter as PEFT stores one.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::huggingface::{copy_side_files, write_state};
use crate::error::{Error, FileContext, Result};
use crate::io::weights::{self, Pending};
use crate::io::{ADAPTER_CONFIG, OWN_BASE, Source, atomic, text};
use crate::models::{ADAPTER_PREFIX, ADAPTER_WEIGHTS, AdapterDict, Model};

/// PEFT resolves a local base model's path from the working directory.
fn relative_to_working_directory(folder: &Path) -> Result<String> {
    let whole = std::path::absolute(folder).reading(folder)?;
    let near = std::env::current_dir().ok().and_then(|here| pathdiff::diff_paths(&whole, here));
    Ok(near.map_or(whole, |path| Path::new(".").join(path)).to_string_lossy().into())
}

/// The name and the revision of the base of the adapter in `folder`.
fn base_of<'a>(source: &'a Source, folder: &Path, destination: &Path) -> Result<(String, Option<&'a str>)> {
    Ok(match source.commit() {
        _ if folder.join(OWN_BASE).exists() => {
            (relative_to_working_directory(&destination.join(OWN_BASE))?, None)
        }
        Some(commit) => (source.name.clone(), Some(commit)),
        None => (relative_to_working_directory(source.name.as_ref())?, None),
    })
}

/// Points an adapter that was copied from another run at this run's base model, which has the same contents.
pub fn rename_base(source: &Source, folder: &Path, destination: &Path) -> Result<()> {
    let path = folder.join(ADAPTER_CONFIG);
    let mut config: Map<String, Value> = text::read_json(&path)?;
    let (base, revision) = base_of(source, folder, destination)?;
    config.extend([("base_model_name_or_path".into(), base.into()), ("revision".into(), revision.into())]);
    atomic::write_json(&path, &config)
}

/// The adapter's model card. It names its base only if that is a hub model, since a local path means nothing to a
/// reader.
fn card(hub_base: Option<&str>, rank: usize) -> String {
    let base_model = hub_base.map(|name| format!("base_model: {name}\n")).unwrap_or_default();
    format!(
        "---\nlibrary_name: peft\n{base_model}tags:\n- runner\n- lora\n---\n\n\
         # A LoRA adapter\n\n\
         This adapter of rank {rank} was trained with runner, a command-line tool that trains models from TOML \
         recipes.\n\n\
         ## Usage\n\n\
         Load the model that `base_model_name_or_path` in `{ADAPTER_CONFIG}` names as `base_model`, and replace \
         `THIS_FOLDER` with the path of the adapter's folder.\n\n\
         ```python\nfrom peft import PeftModel\n\nmodel = PeftModel.from_pretrained(base_model, \"THIS_FOLDER\")\n```\n"
    )
}

/// Fills `folder`, which is then renamed to `destination`.
pub fn write(model: &dyn Model, folder: &Path, destination: &Path) -> Result<()> {
    let no_adapter = || {
        Error::input("the run has no [lora] table, so there is no adapter to export")
            .hint("remove `--format peft`")
    };
    let AdapterDict { rank, alpha, modules, is_transposed, has_audio, source, own_base } =
        model.adapter()?.ok_or_else(no_adapter)?;
    if let Some(state) = own_base {
        let inside = folder.join(OWN_BASE);
        std::fs::create_dir(&inside).writing(&inside)?;
        write_state(state, &inside)?;
    }
    let (base, revision) = base_of(source, folder, destination)?;
    atomic::write(&folder.join("README.md"), card(revision.map(|_| base.as_str()), rank))?;
    let config = json!({
        "peft_type": "LORA",
        "task_type": (!has_audio).then_some("CAUSAL_LM"),
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": if alpha.fract() == 0.0 { json!(alpha as u64) } else { json!(alpha) },
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": is_transposed,
        "inference_mode": true,
        // Full names, since a vision tower or an audio encoder has modules with the same endings.
        "target_modules": Vec::from_iter(modules.iter().map(|(name, _)| name)),
    });
    atomic::write_json(&folder.join(ADAPTER_CONFIG), &config)?;
    let tensors = modules.iter().flat_map(|(module, [a, b])| {
        [("A", a), ("B", b)].map(|(name, matrix)| {
            Pending::ready(format!("{ADAPTER_PREFIX}{module}.lora_{name}.weight"), matrix.clone())
        })
    });
    weights::write(&folder.join(ADAPTER_WEIGHTS), &Vec::from_iter(tensors))?;
    copy_side_files(source, folder)
}
