//! A recipe with a `[sweep]`: running it and planning it.

use std::path::Path;

use comfy_table::presets;
use serde_json::json;

use super::output::{Ending, Output, bytes, duration, memory, table};
use crate::error::Result;
use crate::io::Store;
use crate::results::{BEST_RECIPE, REPORT, Standings, State};
use crate::sweep::Sweep;

pub fn run(sweep: &Sweep, folder: &Path, wait: bool, store: &Store) -> Result<Output> {
    store.monitor.note(format!(
        "{} sweeps {} trials in {}",
        sweep.name,
        sweep.trials.len(),
        folder.display()
    ));
    let standings = sweep.run(folder, wait)?;
    let mut ranked = standings.table(str::to_owned);
    let mut text = format!("{}\n{}\n", standings.headline(), ranked.load_style(presets::UTF8_FULL_CONDENSED));
    if let Some(mut others) = standings.others_table(str::to_owned) {
        text += &format!("{}:\n{}\n", Standings::OTHERS, others.load_style(presets::UTF8_FULL_CONDENSED));
    }
    if standings.count(State::Pending) + standings.count(State::Running) > 0 {
        text += "The same command shows the progress, and submits what has failed again; --wait waits for the end.\n";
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

pub fn plan(sweep: &Sweep, folder: &Path, as_json: bool) -> String {
    let (trials, total) = (&sweep.trials, sweep.estimate());
    if as_json {
        let each = trials.iter().map(|trial| {
            let values = trial.values(&sweep.axes);
            json!({ "id": trial.id, "values": values, "seed": trial.recipe.seed, "estimate": trial.estimate })
        });
        let plan = json!({
            "format": 1, "name": sweep.name, "id": sweep.id(), "folder": folder.to_string_lossy(), "goal": sweep.goal,
            "axes": sweep.axes, "trials": Vec::from_iter(each), "estimate": total,
        });
        return format!("{plan:#}\n");
    }
    let header = ["trial".into()]
        .into_iter()
        .chain(sweep.axes.clone())
        .chain(["seed", "steps", "memory", "time"].map(String::from));
    let rows = trials.iter().map(|trial| {
        let (estimate, values) = (&trial.estimate, trial.labels(&sweep.axes));
        let steps = estimate.steps.map_or("pending".into(), |steps| steps.to_string());
        let costs =
            [trial.recipe.seed.to_string(), steps, bytes(Some(estimate.memory_bytes)), duration(estimate)];
        [trial.id.clone()].into_iter().chain(values).chain(costs).collect()
    });
    format!(
        "{} sweeps {} trials in {}, {}\n{}memory: {}, with {} at once\ndisk:   {}\ntime:   {} in total{}\n",
        sweep.name,
        trials.len(),
        folder.display(),
        if sweep.goal.ranks { format!("ranked by {}", sweep.goal.metric) } else { "not ranked".into() },
        table(header, rows),
        memory(&total),
        sweep.at_once(),
        bytes(total.disk_bytes),
        duration(&total),
        if sweep.config.halving.is_some() { ", less what halving saves" } else { "" },
    )
}
