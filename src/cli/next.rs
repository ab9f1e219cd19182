//! What a finished draft gains, and the commands that follow from it.

use std::path::Path;

use crate::eval::acceptance::{SPEEDUP, SPEEDUP_DRAFT_TOKENS, SPEEDUP_LOW};
use crate::graph::Plan;
use crate::results::{MODEL, Summary};

fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or(word.into(), Into::into)
}

/// The program as the user can start it again, which after `cargo run` is not by its name alone.
fn program() -> String {
    let own = std::env::args_os().next().unwrap_or("runner".into());
    let here = std::env::current_dir().unwrap_or_default();
    quoted(&Path::new(&own).strip_prefix(here).unwrap_or(own.as_ref()).to_string_lossy())
}

/// For a draft whose speed was measured.
pub fn next_steps(plan: &Plan, summary: &Summary, folder: &Path) -> Option<String> {
    let target = plan.models.target.as_ref().filter(|_| folder.join(MODEL).exists())?;
    let [speedup, low, count] =
        [SPEEDUP, SPEEDUP_LOW, SPEEDUP_DRAFT_TOKENS].map(|metric| summary.metrics.get(metric.name).copied());
    let speedup = speedup?;
    let gain = match low.unwrap_or(speedup) > 1.0 {
        true => format!("The draft makes decoding {speedup:.2}× as fast on held-out prompts."),
        false => "The draft brings no certain gain here yet. More prompts and more steps help most.".into(),
    };
    let input = if target.audio.is_some() { "--audio CLIP" } else { "--prompt \"YOUR PROMPT\"" };
    let program = program();
    Some(format!(
        "\n{gain}\nTry it:\n  {program} generate {} --draft {} --draft-tokens {} {input}\n\
         Start a recipe for another model or other prompts:\n  {program} new my_draft.toml\n",
        quoted(&target.files.source.name),
        quoted(&folder.join(MODEL).to_string_lossy()),
        count?
    ))
}
