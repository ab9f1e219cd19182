//! What a sweep found, in sentences: the winner, whether its lead is real, and which axis mattered.

use std::path::Path;

use itertools::Itertools;

use super::effects::Effects;
use super::escape::Escape;
use super::score::{Score, show_difference};
use super::standings::{Entry, REPLAY, Standings, State, TRIALS};
use super::summary::{PAUSES, Summary};
use crate::eval::TEST;
use crate::io::folder::entries;

/// One combination of settings: the trials that differ only in their seeds, even where `seed` is an axis.
pub struct Combination<'a> {
    pub trials: Vec<&'a Entry>,
    /// The goal metric over the seeds, once all of them have finished.
    pub score: Option<Score>,
}

pub struct Conclusion<'a> {
    pub standings: &'a Standings,
    /// The best first.
    pub combinations: Vec<Combination<'a>>,
    pub effects: Option<Effects>,
    /// With halving, the step of the first pause. The effects are measured there, since all trials reach it.
    pub pause: Option<u64>,
}

/// The step and the value of a metric at a trial's first pause.
fn at_first_pause(run: &Path, metric: &str) -> Option<(u64, f64)> {
    let pauses = [run.join(PAUSES), run.join(REPLAY).join(PAUSES)].map(|folder| entries(&folder)).concat();
    let first =
        pauses.iter().filter_map(|folder| Summary::read(folder).ok()?).min_by_key(|summary| summary.steps)?;
    Some((first.steps, *first.metrics.get(metric)?))
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

impl Standings {
    /// A trial's axes and their values, without the seed.
    pub(super) fn settings<'a>(&'a self, entry: &'a Entry) -> Vec<(&'a String, &'a String)> {
        self.axes
            .iter()
            .zip(&entry.labels)
            .filter(|(axis, label)| *axis != "seed" && !label.is_empty())
            .collect()
    }
}

/// The sweep's combinations, the best first.
fn combinations(standings: &Standings) -> Vec<Combination<'_>> {
    let goal = &standings.goal;
    let ranked = standings.ranked_trials();
    let mut by_settings = ranked.iter().map(|&entry| (standings.settings(entry), entry)).into_group_map();
    let mut combinations = Vec::new();
    for entry in &ranked {
        let Some(trials) = by_settings.remove(&standings.settings(entry)) else { continue };
        let finished = trials.iter().filter(|entry| entry.status == State::Finished);
        let score = Score::of(finished.filter_map(|entry| entry.metrics.get(&goal.metric).copied()));
        combinations.push(Combination { score: score.filter(|score| score.count == trials.len()), trials });
    }
    let mean = |combination: &Combination| combination.score.map(|score| score.mean);
    combinations.sort_by(|a, b| goal.order(mean(a), mean(b)));
    combinations
}

impl<'a> Conclusion<'a> {
    pub fn of(standings: &'a Standings, folder: &Path) -> Self {
        let metric = &standings.goal.metric;
        let combinations = combinations(standings);
        let uses_halving = standings.count(State::Stopped) > 0;
        // A trial's step and score. Without halving all trials are compared at their end, which counts as step 0.
        let measure = |entry: &Entry| {
            if uses_halving {
                at_first_pause(&folder.join(TRIALS).join(&entry.id), metric)
            } else if entry.status == State::Finished {
                Some((0, *entry.metrics.get(metric)?))
            } else {
                None
            }
        };
        let mut measured = Vec::new();
        for (number, combination) in combinations.iter().enumerate() {
            let seeds = combination.trials.iter().map(|&entry| Some((entry, number, measure(entry)?)));
            // A combination counts only if all its seeds have a score.
            measured.extend(seeds.collect::<Option<Vec<_>>>().unwrap_or_default());
        }
        let pause = measured.iter().map(|(_, _, (step, _))| *step).min().filter(|_| uses_halving);
        measured.retain(|(_, _, (step, _))| *step == pause.unwrap_or(0));
        measured.sort_by_key(|(entry, ..)| entry.group);
        let (trials, numbers, scores): (Vec<_>, Vec<_>, Vec<_>) =
            measured.into_iter().map(|(entry, number, (_, score))| (entry, number, score)).collect();
        let effects =
            Effects::of(&standings.axes, &trials, scores, &numbers).filter(|_| standings.goal.ranks);
        Self { standings, combinations, effects, pause }
    }

    /// Such as "optimizer = muon, vars.lr = 0.01".
    fn describe(&self, combination: &Combination, escape: Escape) -> String {
        let settings = self.standings.settings(combination.trials[0]);
        settings.iter().map(|(axis, label)| escape(&format!("{axis} = {label}"))).join(", ")
    }

    /// The findings, starting with the winner. There are none until some combination has finished.
    pub fn sentences(&self, escape: Escape) -> Vec<String> {
        let Standings { goal, axes, .. } = self.standings;
        if !goal.ranks || axes.iter().all(|axis| axis == "seed") {
            return Vec::new();
        }
        let Some(best @ &Combination { score: Some(score), .. }) = self.combinations.first() else {
            return Vec::new();
        };
        let seeds = if score.count > 1 { format!(" over {} seeds", score.count) } else { String::new() };
        let title = if self.standings.is_over() { "The winner is" } else { "The best so far is" };
        let mut sentences = vec![format!(
            "{title} {}, with {} {}{seeds}.",
            self.describe(best, escape),
            goal.metric,
            score.show(&goal.metric)
        )];
        sentences.extend(self.lead(score, escape));
        sentences.extend(self.test_result(best));
        if let Some(effects) = &self.effects {
            sentences.extend(self.strongest_axis(effects, escape));
            sentences.extend(strongest_interaction(effects, escape));
        }
        sentences.extend(self.range_edges(best, escape));
        sentences
    }

    /// The winner's score on the test data, which unlike its goal metric is not biased by the selection.
    fn test_result(&self, best: &Combination) -> Option<String> {
        let goal = &self.standings.goal.metric;
        let score = |name: &String| {
            Score::of(best.trials.iter().filter_map(|entry| entry.metrics.get(name).copied()))
        };
        let names = [goal.replacen("eval.", TEST, 1), format!("{TEST}loss")];
        let (name, score) =
            names.iter().filter(|name| name.starts_with(TEST)).find_map(|name| Some((name, score(name)?)))?;
        Some(format!(
            "It was selected by {goal}. On the test data, which played no part in the selection, its {name} is {}.",
            score.show(name)
        ))
    }

    /// Compares the lead over the runner-up with the pooled standard deviation of the two over their seeds.
    fn lead(&self, best: Score, escape: Escape) -> Option<String> {
        let runner_up = self.combinations.get(1)?;
        let has_rival = self.standings.ranking().get(1).is_some_and(|next| next.status != State::Stopped);
        let Some(second) = runner_up.score.filter(|_| has_rival) else {
            let unknown = "Halving stopped the other trials early, so its lead at the end is not known.";
            return self.pause.map(|_| unknown.into());
        };
        let metric = &self.standings.goal.metric;
        let rival = self.describe(runner_up, escape);
        let lead = (best.mean - second.mean).abs();
        if lead == 0.0 {
            return Some(format!("It ties with {rival}."));
        }
        let start = format!("Its lead of {} over the runner-up ({rival})", show_difference(metric, lead));
        let Some((a, b)) = best.deviation.zip(second.deviation) else {
            return Some(format!(
                "{start} may be chance, since each ran with one seed. Set `sweep.seeds = 3` to measure the noise."
            ));
        };
        let pooled = ((a * a + b * b) / 2.0).sqrt();
        let noise = format!("the standard deviation across seeds ({})", show_difference(metric, pooled));
        Some(if lead > pooled {
            format!("{start} is larger than {noise}.")
        } else {
            format!("{start} is within {noise}, so it may be noise.")
        })
    }

    /// Names the axis that explains the most variance, or says why there is none.
    fn strongest_axis(&self, effects: &Effects, escape: Escape) -> Option<String> {
        let (strongest, others) = effects.factors.split_first().expect("effects have a factor");
        let metric = &self.standings.goal.metric;
        let when = self.pause.map(|step| format!(" at step {step}")).unwrap_or_default();
        let variance = format!("the variance in {metric}{when}");
        let name = escape(&strongest.name);
        let share = percent(strongest.share);
        let with_share = |name: &str, share: f64| format!("{} {}", escape(name), percent(share));
        if effects.confounded > strongest.share {
            let alone = effects.factors.iter().map(|factor| with_share(&factor.name, factor.share_alone));
            return Some(format!(
                "The axes are confounded: some values were only tried together, so {} of {variance} cannot be \
                 attributed to one axis. Taken alone, each explains: {}.",
                percent(effects.confounded),
                alone.format(", ")
            ));
        }
        if strongest.is_joint {
            return Some(format!(
                "The axes {name} explain {share} of {variance}. They always change together in these trials, so \
                 their effects cannot be separated."
            ));
        }
        if effects.factors.iter().all(|factor| factor.is_significant == Some(false)) {
            return Some(format!(
                "No single axis has a significant effect on {metric}{when}: the differences could be noise between seeds."
            ));
        }
        let mut shares = Vec::from_iter(others.iter().map(|factor| with_share(&factor.name, factor.share)));
        shares.extend(effects.seeds.map(|share| format!("noise between seeds {}", percent(share))));
        (!shares.is_empty()).then(|| {
            format!(
                "The axis that mattered most is {name}: it explains {share} of {variance} ({}).",
                shares.join(", ")
            )
        })
    }

    /// Warns of each numeric axis whose best value is the lowest or highest of three or more. It looks at the trials
    /// that share the winner's other settings, including failed ones and those outside the current grid.
    fn range_edges(&self, best: &Combination, escape: Escape) -> Vec<String> {
        let Standings { axes, trials, others, .. } = self.standings;
        let winner = best.trials[0];
        let differs_only_in_numbers = |entry: &&Entry| {
            entry
                .values
                .iter()
                .all(|(axis, value)| value.is_number() || winner.values.get(axis) == Some(value))
        };
        let similar = Vec::from_iter(trials.iter().chain(others).filter(differs_only_in_numbers));
        let mut sentences = Vec::new();
        for (axis, label) in axes.iter().zip(&winner.labels).filter(|(axis, _)| *axis != "seed") {
            let number = |entry: &Entry| entry.values.get(axis)?.as_f64();
            let Some(value) = number(winner) else { continue };
            let tried = similar.iter().copied().filter_map(number).sorted_by(f64::total_cmp).dedup();
            let (end, beyond) = match Vec::from_iter(tried)[..] {
                [lowest, _, .., _] if value == lowest && value != 0.0 => ("lowest", "lower"),
                [_, _, .., highest] if value == highest => ("highest", "higher"),
                _ => continue,
            };
            sentences.push(format!(
                "The best {} is at the edge of its range: {label} is the {end} value tried, so a {beyond} one may be better.",
                escape(axis)
            ));
        }
        sentences
    }
}

/// Names the strongest pair of axes, if their interaction explains more than any single axis.
fn strongest_interaction(effects: &Effects, escape: Escape) -> Option<String> {
    let pair = effects.pairs.first()?;
    (pair.share > effects.factors[0].share && pair.is_significant != Some(false)).then(|| {
        format!(
            "The interaction {} explains {} of the variance, more than any single axis: the effect of each of \
             the two depends on the value of the other.",
            escape(&pair.name),
            percent(pair.share)
        )
    })
}
