//! A recipe with a `[sweep]`: running it and planning it.

use std::path::Path;

use comfy_table::presets;
use itertools::Itertools;
use serde_json::{Value, json};

use super::output::{Ending, Output, bytes, duration, label, memory, table};
use crate::error::Result;
use crate::graph::Estimate;
use crate::io::Store;
use crate::recipe::Computed;
use crate::results::{BEST_RECIPE, Conclusion, REPORT, Standings, State};
use crate::run::FinishedRuns;
use crate::sweep::{Sweep, Trial};

pub fn run(
    sweep: &Sweep,
    folder: &Path,
    wait: bool,
    finished: &FinishedRuns,
    store: &Store,
) -> Result<Output> {
    store.monitor.note(format!(
        "{} sweeps {} trials in {}",
        sweep.name,
        sweep.trials.len(),
        folder.display()
    ));
    let standings = sweep.run(folder, wait, finished)?;
    let mut ranked = standings.table(str::to_owned);
    let mut text = format!("{}\n{}\n", standings.headline(), ranked.load_style(presets::UTF8_FULL_CONDENSED));
    if let Some(mut others) = standings.others_table(str::to_owned) {
        text += &format!("{}:\n{}\n", Standings::OTHERS, others.load_style(presets::UTF8_FULL_CONDENSED));
    }
    text.extend(
        Conclusion::of(&standings, folder)
            .sentences(str::to_owned)
            .into_iter()
            .map(|sentence| sentence + "\n"),
    );
    if standings.count(State::Pending) + standings.count(State::Running) > 0 {
        text += "Run the same command again to see the progress and resubmit failed trials, or add \
                 --wait to wait for them.\n";
    }
    text += &format!("results: {}\nreport:  {}\n", folder.display(), folder.join(REPORT).display());
    text.extend(standings.best().map(|_| format!("best:    {}\n", folder.join(BEST_RECIPE).display())));
    let ending = match (standings.count(State::Failed), standings.trials.iter().any(|entry| entry.missed)) {
        (0, false) => Ending::Done,
        (0, true) => Ending::Missed,
        _ => Ending::Failed,
    };
    Ok(Output { text, ending })
}

pub fn computed_json(computed: &[Computed]) -> Value {
    computed.iter().map(|own| (&own.key, json!(own.shown()))).collect()
}

/// A table of the recipe's `${...}` expressions, and the distinct values that each takes across the trials.
fn computed_table(trials: &[Trial]) -> String {
    const SHOWN: usize = 8;
    let all = trials.iter().flat_map(|trial| &trial.computed);
    let by_key =
        all.map(|own| ((&own.key, own.shown_template()), label(&json!(own.shown())))).into_group_map();
    let rows = by_key.into_iter().sorted().map(|((key, template), results)| {
        let results = Vec::from_iter(results.into_iter().unique());
        let more = if results.len() > SHOWN {
            format!(", and {} more", results.len() - SHOWN)
        } else {
            String::new()
        };
        vec![key.clone(), template, results.iter().take(SHOWN).join(", ") + &more]
    });
    let rows = Vec::from_iter(rows);
    if rows.is_empty() {
        String::new()
    } else {
        table(["key", "expression", "values"].map(String::from), rows)
    }
}

/// Returns the sweep's plan as JSON and as text, and its total estimate. `left` has, for each trial, whether
/// it has finished and the estimate of its remaining work.
pub fn plan(sweep: &Sweep, folder: &Path, left: &[(bool, Estimate)]) -> (Value, String, Estimate) {
    let trials = &sweep.trials;
    let total = Estimate::total(&Vec::from_iter(left.iter().map(|(_, own)| own.clone())), sweep.at_once());
    let id = |trial: &Trial| (!sweep.awaits_parent()).then(|| trial.id.clone());
    let each = trials.iter().zip(left).map(|(trial, (finished, estimate))| {
        json!({
            "id": id(trial), "values": trial.values(&sweep.axes), "computed": computed_json(&trial.computed),
            "seed": trial.recipe.seed, "finished": finished, "estimate": estimate,
        })
    });
    let done = left.iter().filter(|(finished, _)| *finished).count();
    let json = json!({ "finished": done == trials.len(), "goal": sweep.goal, "axes": sweep.axes, "trials": Vec::from_iter(each) });

    let header = ["trial".into()]
        .into_iter()
        .chain(sweep.axes.clone())
        .chain(["seed", "steps", "memory", "time"].map(String::from));
    let rows = trials.iter().zip(left).map(|(trial, (finished, estimate))| {
        let steps = estimate.steps.map_or("pending".into(), |steps| steps.to_string());
        let costs = match finished {
            true => ["finished".into(), String::new(), String::new()],
            false => [steps, bytes(Some(estimate.memory_bytes)), duration(estimate)],
        };
        let seed = trial.recipe.seed.to_string();
        [id(trial).unwrap_or_default()]
            .into_iter()
            .chain(trial.labels(&sweep.axes))
            .chain([seed])
            .chain(costs)
            .collect()
    });
    let text = format!(
        "{} sweeps {} trials in {}, {}\n{}{}left:   {} of {} trials\nmemory: {}, with {} at once\ndisk:   {}\ntime:   {} in total{}\n",
        sweep.name,
        trials.len(),
        folder.display(),
        if sweep.goal.ranks { format!("ranked by {}", sweep.goal.metric) } else { "not ranked".into() },
        table(header, rows),
        computed_table(trials),
        trials.len() - done,
        trials.len(),
        memory(&total),
        sweep.at_once(),
        bytes(total.disk_bytes),
        duration(&total),
        if sweep.config.halving.is_some() { ", or less with successive halving" } else { "" },
    );
    (json, text, total)
}
