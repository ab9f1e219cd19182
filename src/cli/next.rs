//! The closing lines of a draft's run: its speed-up, and commands to try next.

use std::path::Path;

use crate::eval::acceptance::{SPEEDUP, SPEEDUP_DRAFT_TOKENS, SPEEDUP_LOW};
use crate::graph::Plan;
use crate::results::{MODEL, Summary};

fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or(word.into(), Into::into)
}

/// The command that starts this program again. After `cargo run`, that is a path rather than `runner`.
fn program() -> String {
    let own = std::env::args_os().next().unwrap_or("runner".into());
    let here = std::env::current_dir().unwrap_or_default();
    quoted(&Path::new(&own).strip_prefix(here).unwrap_or(own.as_ref()).to_string_lossy())
}

/// `None` unless the run exported a draft and measured its speed-up.
pub fn next_steps(plan: &Plan, summary: &Summary, folder: &Path) -> Option<String> {
    let target = plan.models.target.as_ref().filter(|_| folder.join(MODEL).exists())?;
    let [speedup, low, count] =
        [SPEEDUP, SPEEDUP_LOW, SPEEDUP_DRAFT_TOKENS].map(|metric| summary.metrics.get(metric.name).copied());
    let speedup = speedup?;
    let is_speech = target.audio.is_some();
    let samples = if is_speech { "clips" } else { "prompts" };
    let gain = if low.unwrap_or(speedup) > 1.0 {
        format!("The draft makes decoding {speedup:.2}× as fast on held-out {samples}.")
    } else {
        format!("The draft gives no clear speed-up yet. More {samples} and more training steps help most.")
    };
    let input = if is_speech { "--audio CLIP" } else { "--prompt \"YOUR PROMPT\"" };
    let program = program();
    let [source, draft] =
        [target.files.source.name.as_str(), &*folder.join(MODEL).to_string_lossy()].map(quoted);
    let mut steps =
        vec![("Try it", format!("generate {source} --draft {draft} --draft-tokens {} {input}", count?))];
    // `eval` and the starter recipe take only text.
    if !is_speech {
        let command = format!("eval {source} --draft {draft} --draft ngram --prompts FILE");
        steps.push(("Measure it on your own prompts, and compare it with prompt lookup", command));
        steps.push(("Start a recipe for another model or other prompts", "new my_draft.toml".into()));
    }
    let steps = steps.into_iter().map(|(purpose, command)| format!("{purpose}:\n  {program} {command}\n"));
    Some(format!("\n{gain}\n{}", String::from_iter(steps)))
}
