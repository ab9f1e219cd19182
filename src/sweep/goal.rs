//! The metric that ranks a sweep's trials. It must mean the same in all of them.

use super::trial::Trial;
use crate::error::{Error, Result, suggest};
use crate::eval::{TEST, acceptance, loss, tasks};
use crate::metric::{Basis, Better};
use crate::monitor::Monitor;
use crate::recipe::Meaning;
use crate::recipe::sweep::SweepConfig;
use crate::results::{self, Goal};
use crate::train::step;
use crate::train::trainer::SMOOTHED_LOSS;

/// What makes the metric incomparable between the trials, if anything.
fn difference(metric: &str, trials: &[Trial]) -> Option<Basis> {
    Meaning::difference(metric, &Vec::from_iter(trials.iter().map(|trial| &trial.meaning)))
}

fn all_measure(metric: &str, trials: &[Trial]) -> bool {
    trials.iter().all(|trial| trial.metrics.iter().any(|own| own == metric))
}

/// The metrics to rank by when the sweep names none, in order of preference.
fn default_goals(trials: &[Trial]) -> Vec<String> {
    let of_tasks = Vec::from_iter(
        trials[0].recipe.eval.tasks.iter().map(|(name, task)| tasks::main_metric(name, &task.kind)),
    );
    let has_eval_loss = all_measure(loss::LOSS.name, trials);
    let mut names = if has_eval_loss && trials.iter().all(|trial| trial.recipe.target.is_some()) {
        vec![
            acceptance::ACCEPTANCE_LENGTH.name.into(),
            loss::ACCURACY.name.into(),
            loss::SLOT_ACCURACY.of_slot(0),
        ]
    } else if has_eval_loss {
        vec![loss::LOSS.name.into(), loss::BITS_PER_BYTE.name.into()]
    } else if of_tasks.iter().any(|name| all_measure(name, trials)) {
        of_tasks
    } else {
        vec![SMOOTHED_LOSS.name.into(), step::ACCURACY.name.into()]
    };
    names.retain(|name: &String| all_measure(name, trials));
    names
}

fn incomparable_error(metric: &str, basis: Basis, trials: &[Trial]) -> Error {
    let is_comparable = |name: &&String| {
        let declared = results::metric(name);
        let can_rank = declared.better.is_some() && !declared.is_detail && name.starts_with("eval.");
        can_rank && all_measure(name, trials) && difference(name, trials).is_none()
    };
    let fix = match (trials[0].metrics.iter().find(is_comparable), basis) {
        (Some(other), _) => format!("rank by `{other}`"),
        (_, Basis::HeldOutSamples | Basis::TrainingSamples) => {
            "give all trials one `eval.path`, and one `eval.batch_size` if `eval.batches` is set".into()
        }
        _ => "do not sweep the keys that cause this".into(),
    };
    Error::input(format!(
        "`{metric}` is not comparable between the trials, since they {}",
        basis.difference()
    ))
    .hint(format!("{fix}; or set `sweep.rank = false` to run them with no winner"))
}

pub fn choose(config: &SweepConfig, trials: &[Trial], monitor: &Monitor) -> Result<Goal> {
    let named = config.minimize.as_ref().or(config.maximize.as_ref());
    let key = match named {
        None => "sweep",
        Some(_) if config.maximize.is_some() => "sweep.maximize",
        Some(_) => "sweep.minimize",
    };
    let names = named.map_or_else(|| default_goals(trials), |name| vec![name.clone()]);
    let metric = names.iter().find(|name| difference(name, trials).is_none()).unwrap_or(&names[0]);
    let declared = results::metric(metric);
    if metric.starts_with(TEST) {
        return Err(Error::input(format!(
            "`{metric}` is measured on the test data, so it must not be used to select a trial"
        ))
        .hint("rank by an `eval.*` metric; the report then shows the winner's test result")
        .key(key));
    } else if let Some(trial) = trials.iter().find(|trial| !trial.metrics.contains(metric)) {
        let mut error =
            Error::input(format!("there is no `{metric}` to rank by")).hint(suggest(metric, &trial.metrics));
        if trials.iter().any(|other| other.metrics.contains(metric)) {
            error = error.within(format!("in the trial with {}", trial.describe()));
        }
        return Err(error.key(key));
    } else if config.halving.is_some() && declared.is_timing {
        return Err(Error::input(format!(
            "`{metric}` is measured only at a run's end, so halving cannot rank by it"
        ))
        .hint("rank by another metric, such as `eval.acceptance_length`")
        .key(key));
    } else if config.halving.is_some() && !config.rank {
        return Err(Error::input("halving needs a ranking, and `sweep.rank` is false")
            .hint("remove `sweep.rank` or [sweep.halving]")
            .key("sweep.rank"));
    } else if let Some(basis) = difference(metric, trials).filter(|_| config.rank) {
        return Err(incomparable_error(metric, basis, trials).key(key));
    }
    let maximize = named.map_or(declared.better == Some(Better::Higher), |_| config.maximize.is_some());
    if let Some(warning) =
        declared.warn_of_direction(metric, if maximize { Better::Higher } else { Better::Lower })
    {
        monitor.warn(warning);
    }
    let breaks_ties =
        |name: &&str| name != metric && all_measure(name, trials) && difference(name, trials).is_none();
    let tie_break = Some(loss::LOSS.name).filter(breaks_ties).map(String::from);
    Ok(Goal { metric: metric.clone(), maximize, tie_break, ranks: config.rank })
}
