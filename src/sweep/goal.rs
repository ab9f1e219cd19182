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

fn difference(metric: &str, trials: &[Trial]) -> Option<Basis> {
    Meaning::difference(metric, &Vec::from_iter(trials.iter().map(|trial| &trial.meaning)))
}

fn all_measure(metric: &str, trials: &[Trial]) -> bool {
    trials.iter().all(|trial| trial.metrics.iter().any(|own| own == metric))
}

/// What a sweep that names no goal may rank by, the most telling first.
fn candidates(trials: &[Trial]) -> Vec<String> {
    let of_tasks = Vec::from_iter(
        trials[0].recipe.eval.tasks.iter().map(|(name, task)| tasks::main_metric(name, &task.kind)),
    );
    let mut names =
        if !all_measure(loss::LOSS.name, trials) && of_tasks.iter().any(|name| all_measure(name, trials)) {
            of_tasks
        } else if !all_measure(loss::LOSS.name, trials) {
            vec![SMOOTHED_LOSS.name.into(), step::ACCURACY.name.into()]
        } else if trials.iter().all(|trial| trial.recipe.target.is_some()) {
            vec![
                acceptance::ACCEPTANCE_LENGTH.name.into(),
                loss::ACCURACY.name.into(),
                loss::SLOT_ACCURACY.of_slot(0),
            ]
        } else {
            vec![loss::LOSS.name.into(), loss::BITS_PER_BYTE.name.into()]
        };
    names.retain(|name: &String| all_measure(name, trials));
    names
}

fn refusal(metric: &str, basis: Basis, trials: &[Trial]) -> Error {
    let is_sound = |name: &&String| {
        let declared = results::metric(name);
        let says_something = declared.better.is_some() && !declared.is_detail && name.starts_with("eval.");
        says_something && all_measure(name, trials) && difference(name, trials).is_none()
    };
    let mend = match (trials[0].metrics.iter().find(is_sound), basis) {
        (Some(other), _) => format!("rank by `{other}`"),
        (_, Basis::HeldOutSamples | Basis::TrainingSamples) => {
            "give all trials one `eval.path`, and one `eval.batch_size` if `eval.batches` is set".into()
        }
        _ => "keep those keys off the axes".into(),
    };
    Error::input(format!("`{metric}` does not compare between the trials, since they {}", basis.difference()))
        .hint(format!("{mend}; or set `sweep.rank = false` to run them with no winner"))
}

pub fn choose(config: &SweepConfig, trials: &[Trial], monitor: &Monitor) -> Result<Goal> {
    let named = config.minimize.as_ref().or(config.maximize.as_ref());
    let key = match named {
        None => "sweep",
        Some(_) if config.maximize.is_some() => "sweep.maximize",
        Some(_) => "sweep.minimize",
    };
    let names = named.map_or_else(|| candidates(trials), |name| vec![name.clone()]);
    let metric = names.iter().find(|name| difference(name, trials).is_none()).unwrap_or(&names[0]);
    let declared = results::metric(metric);
    if metric.starts_with(TEST) {
        return Err(Error::input(format!("`{metric}` is of the test data, which must choose nothing"))
            .hint("rank by a metric of `eval.`; the report gives the winner's test")
            .key(key));
    } else if let Some(trial) = trials.iter().find(|trial| !trial.metrics.contains(metric)) {
        let error =
            Error::input(format!("there is no `{metric}` to rank by")).hint(suggest(metric, &trial.metrics));
        let is_general = trials.iter().all(|other| !other.metrics.contains(metric));
        return Err(if is_general {
            error
        } else {
            error.within(format!("in the trial with {}", trial.describe()))
        }
        .key(key));
    } else if config.halving.is_some() && declared.is_timing {
        return Err(Error::input(format!(
            "`{metric}` is measured only at a run's end, so halving cannot rank by it"
        ))
        .hint("rank by another, such as `eval.acceptance_length`")
        .key(key));
    } else if config.halving.is_some() && !config.rank {
        return Err(Error::input("halving needs a ranking").hint("remove one of the two").key("sweep.rank"));
    } else if let Some(basis) = difference(metric, trials).filter(|_| config.rank) {
        return Err(refusal(metric, basis, trials).key(key));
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
