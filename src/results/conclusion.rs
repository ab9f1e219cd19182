//! What a sweep found, in sentences: the winner, whether its lead is real, and which axis mattered.

use std::path::Path;

use itertools::Itertools;

use super::effects::Effects;
use super::score::{Score, show_difference};
use super::standings::{Entry, REPLAY, Standings, State, TRIALS};
use super::summary::{PAUSES, Summary};
use crate::eval::TEST;
use crate::io::folder::entries;

/// The trials that differ only in their seeds, also where `seed` is an axis.
pub struct Combination<'a> {
    pub trials: Vec<&'a Entry>,
    /// Only if all of them have finished.
    pub score: Option<Score>,
}

pub struct Conclusion<'a> {
    pub standings: &'a Standings,
    /// The best first.
    pub combinations: Vec<Combination<'a>>,
    pub effects: Option<Effects>,
    /// With halving, the effects are those at its first pause, which all trials reach.
    pub pause: Option<u64>,
}

/// The step and the value of a metric at a trial's first pause.
fn at_first_pause(run: &Path, metric: &str) -> Option<(u64, f64)> {
    let pauses = [run.join(PAUSES), run.join(REPLAY).join(PAUSES)].map(|folder| entries(&folder)).concat();
    let first = pauses.iter().filter_map(|folder| Summary::read(folder).ok()?).min_by_key(|own| own.steps)?;
    Some((first.steps, *first.metrics.get(metric)?))
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

impl Standings {
    /// An entry's axes and their values, but for its seed.
    pub(super) fn settings<'a>(&'a self, entry: &'a Entry) -> Vec<(&'a String, &'a String)> {
        self.axes
            .iter()
            .zip(&entry.labels)
            .filter(|(axis, label)| *axis != "seed" && !label.is_empty())
            .collect()
    }
}

impl<'a> Conclusion<'a> {
    pub fn of(standings: &'a Standings, folder: &Path) -> Self {
        let metric = &standings.goal.metric;
        let ranked = standings.ranked_trials();
        let mut members = ranked.iter().map(|&entry| (standings.settings(entry), entry)).into_group_map();
        let each =
            ranked.iter().filter_map(|entry| members.remove(&standings.settings(entry))).map(|trials| {
                let finished = trials.iter().filter(|entry| entry.status == State::Finished);
                let score = Score::of(finished.filter_map(|entry| entry.metrics.get(metric).copied()));
                Combination { score: score.filter(|score| score.count == trials.len()), trials }
            });
        let mut combinations = Vec::from_iter(each);
        combinations
            .sort_by(|a, b| standings.goal.order(a.score.map(|own| own.mean), b.score.map(|own| own.mean)));

        let halves = standings.count(State::Stopped) > 0;
        let measure = |entry: &Entry| match halves {
            true => at_first_pause(&folder.join(TRIALS).join(&entry.id), metric),
            false => Some((0, *entry.metrics.get(metric).filter(|_| entry.status == State::Finished)?)),
        };
        let mut measured = Vec::new();
        for (number, combination) in combinations.iter().enumerate() {
            let own = combination.trials.iter().map(|&entry| Some((entry, number, measure(entry)?)));
            measured.extend(own.collect::<Option<Vec<_>>>().unwrap_or_default());
        }
        let pause = measured.iter().map(|(_, _, (step, _))| *step).min().filter(|_| halves);
        measured.retain(|(_, _, (step, _))| *step == pause.unwrap_or(0));
        measured.sort_by_key(|(entry, ..)| entry.group);
        let (trials, numbers, scores): (Vec<_>, Vec<_>, Vec<_>) =
            measured.into_iter().map(|(entry, number, (_, score))| (entry, number, score)).collect();
        let effects =
            Effects::of(&standings.axes, &trials, scores, &numbers).filter(|_| standings.goal.ranks);
        Self { standings, combinations, effects, pause }
    }

    /// `text` presents what users wrote.
    fn describe(&self, combination: &Combination, text: fn(&str) -> String) -> String {
        let settings = self.standings.settings(combination.trials[0]);
        settings.iter().map(|(axis, label)| text(&format!("{axis} = {label}"))).join(", ")
    }

    /// The winner first. There are none while no combination has finished.
    pub fn sentences(&self, text: fn(&str) -> String) -> Vec<String> {
        let Standings { goal, .. } = self.standings;
        let first = self
            .combinations
            .first()
            .filter(|_| goal.ranks && self.standings.axes.iter().any(|axis| axis != "seed"));
        let Some((best, score)) = first.and_then(|best| Some((best, best.score?))) else { return Vec::new() };
        let seeds = if score.count > 1 { format!(" over {} seeds", score.count) } else { String::new() };
        let title = if self.standings.is_over() { "The winner is" } else { "The best so far is" };
        let winner = format!(
            "{title} {}, with {} {}{seeds}.",
            self.describe(best, text),
            goal.metric,
            score.show(&goal.metric)
        );
        [
            vec![winner],
            Vec::from_iter(self.lead(score, text)),
            Vec::from_iter(self.test(best)),
            self.what_mattered(text),
            self.edges(best, text),
        ]
        .concat()
    }

    /// The winner's goal flatters it, and its test does not.
    fn test(&self, best: &Combination) -> Option<String> {
        let goal = &self.standings.goal.metric;
        let score = |name: &String| {
            Score::of(best.trials.iter().filter_map(|entry| entry.metrics.get(name).copied()))
        };
        let names = [goal.replacen("eval.", TEST, 1), format!("{TEST}loss")];
        let (name, score) =
            names.iter().filter(|name| name.starts_with(TEST)).find_map(|name| Some((name, score(name)?)))?;
        Some(format!(
            "{goal} chose it. On the test data, which chose nothing, its {name} is {}.",
            score.show(name)
        ))
    }

    fn lead(&self, best: Score, text: fn(&str) -> String) -> Option<String> {
        let runner_up = self.combinations.get(1)?;
        let is_rivalled = self.standings.ranking().get(1).is_some_and(|next| next.status != State::Stopped);
        let Some(second) = runner_up.score.filter(|_| is_rivalled) else {
            return self
                .pause
                .map(|_| "Halving stopped the others early, so its lead at the end is not known.".into());
        };
        let (metric, rival) = (&self.standings.goal.metric, self.describe(runner_up, text));
        let lead = (best.mean - second.mean).abs();
        let start = format!("Its lead of {} over the runner-up ({rival})", show_difference(metric, lead));
        let spread = best.deviation.zip(second.deviation).map(|(a, b)| ((a * a + b * b) / 2.0).sqrt());
        Some(match spread {
            _ if lead == 0.0 => format!("It ties with {rival}."),
            None => format!(
                "{start} may be chance: one seed shows no spread over seeds, and `sweep.seeds = 3` would."
            ),
            Some(spread) if lead > spread => {
                format!("{start} is larger than the spread over seeds, {}.", show_difference(metric, spread))
            }
            Some(spread) => {
                format!(
                    "{start} is within the spread over seeds, {}, so either may be the better.",
                    show_difference(metric, spread)
                )
            }
        })
    }

    /// The strongest axis; and the strongest pair, if that explains more.
    fn what_mattered(&self, text: fn(&str) -> String) -> Vec<String> {
        let Some(effects) = &self.effects else { return Vec::new() };
        let (strongest, others) = effects.factors.split_first().expect("effects have a factor");
        let when = self.pause.map(|step| format!(" at step {step}")).unwrap_or_default();
        let others = others.iter().map(|factor| format!("{} {}", text(&factor.name), percent(factor.share)));
        let shares =
            others.chain(effects.seeds.map(|share| format!("the seeds {}", percent(share)))).join(", ");
        let alone = if effects.confounded > strongest.share {
            let each =
                effects.factors.iter().map(|own| format!("{} {}", text(&own.name), percent(own.share_alone)));
            Some(format!(
                "Some values were only tried together, so {} of the variance{when} cannot be given to one axis. Each alone would explain: {}.",
                percent(effects.confounded),
                each.format(", ")
            ))
        } else if strongest.is_joint {
            let (name, share) = (text(&strongest.name), percent(strongest.share));
            Some(format!(
                "The axes {name} explain {share} of the variance{when}. They move together in these trials, so they cannot be told apart."
            ))
        } else if effects.factors.iter().all(|factor| factor.stands_out == Some(false)) {
            Some(format!("No axis alone moves the metric{when} by more than the seeds could."))
        } else {
            let (name, share) = (text(&strongest.name), percent(strongest.share));
            (!shares.is_empty()).then(|| {
                format!(
                    "The axis that mattered most is {name}, with {share} of the variance{when} ({shares})."
                )
            })
        };
        let pair = effects
            .pairs
            .first()
            .filter(|pair| pair.share > strongest.share && pair.stands_out != Some(false));
        let together = pair.map(|pair| {
            let (name, share) = (text(&pair.name), percent(pair.share));
            format!("The interaction {name} explains more, {share}: what one of the two does depends on the other.")
        });
        alone.into_iter().chain(together).collect()
    }

    /// Of the axes with three numbers or more. The range is that of the winner's variant, with the trials that failed and
    /// those that the grid no longer reaches.
    fn edges(&self, best: &Combination, text: fn(&str) -> String) -> Vec<String> {
        let Standings { axes, trials, others, .. } = self.standings;
        let is_alike = |entry: &&Entry| {
            entry
                .values
                .iter()
                .all(|(axis, value)| value.is_number() || best.trials[0].values.get(axis) == Some(value))
        };
        let trials = Vec::from_iter(trials.iter().chain(others).filter(is_alike));
        let each = axes.iter().zip(&best.trials[0].labels).filter(|(axis, _)| *axis != "seed").filter_map(|(axis, label)| {
            let number = |entry: &Entry| entry.values.get(axis)?.as_f64();
            let own = number(best.trials[0])?;
            let tried = Vec::from_iter(trials.iter().copied().filter_map(number).sorted_by(f64::total_cmp).dedup());
            let (end, beyond) = match tried[..] {
                [lowest, _, .., _] if own == lowest && own != 0.0 => ("lowest", "lower"),
                [_, _, .., highest] if own == highest => ("highest", "higher"),
                _ => return None,
            };
            Some(format!(
                "The best {} lies at the edge of its range: {label} is the {end} that was tried, and a {beyond} one may be better.",
                text(axis)
            ))
        });
        each.collect()
    }
}
