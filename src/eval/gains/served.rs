//! Measuring a running vLLM or llama.cpp, from its counters and the wall clock.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::statistics::{Gain, Measurements, Timing, groups};
use crate::error::{Error, Result};
use crate::io::server::{Server, ServerConfig, concurrently};
use crate::monitor::{Monitor, Unit};

/// A server may count a request a moment after it has answered it.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_POLLS: usize = 30;

#[derive(Clone)]
pub struct ServedModel {
    pub server: Server,
    model: String,
}

/// A server's speculative decoding counters, since it started.
#[derive(Clone, Copy, PartialEq)]
struct Counters {
    rounds: f64,
    proposed: f64,
    accepted: f64,
}

/// The sum of a counter over its labels.
fn counter(metrics: &str, name: &str) -> Option<f64> {
    let values = metrics.lines().filter_map(|line| {
        let rest = line
            .split_once(":spec_decode_num_")
            .filter(|(server, _)| !server.starts_with('#'))?
            .1
            .strip_prefix(name)?;
        let rest = rest.strip_prefix("_total").unwrap_or(rest);
        let value = if rest.starts_with('{') { rest.rsplit_once('}')?.1 } else { rest.strip_prefix(' ')? };
        value.split_whitespace().next()?.parse::<f64>().ok()
    });
    values.reduce(|a, b| a + b)
}

impl ServedModel {
    pub fn connect(config: &ServerConfig, monitor: &Monitor) -> Result<Self> {
        let mut server = Server::new(config, monitor)?;
        let no_model = |server: &Server| Error::input(format!("{} lists no model", server.name));
        let model = server.models()?.into_iter().next().ok_or_else(|| no_model(&server))?;
        // A retry would count as decoding time.
        server.max_retries = 0;
        Ok(Self { server, model })
    }

    /// Sends a `request` with `messages` or a `prompt`, and returns the number of generated tokens.
    fn answer(&self, mut request: Value) -> Result<f64> {
        request["model"] = json!(self.model);
        let path = if request["messages"].is_null() { "completions" } else { "chat/completions" };
        Ok(self.server.post(path, &request, |reply| reply["usage"]["completion_tokens"].as_f64())?)
    }

    fn time(&self, requests: &[Value], concurrency: usize, monitor: &Monitor) -> Result<Timing> {
        let own = self.clone();
        let start = Instant::now();
        let mut tokens = 0.0;
        concurrently(
            concurrency,
            monitor,
            requests.iter().cloned().map(Ok),
            move |request| own.answer(request),
            |counts| {
                tokens += counts.iter().sum::<f64>();
                Ok(())
            },
        )?;
        Ok(Timing { tokens, seconds: start.elapsed().as_secs_f64() })
    }

    fn no_counters(&self) -> Error {
        Error::input(format!("{} reports no speculative decoding metrics", self.server.name))
            .hint("start it with a draft model (llama-server also needs --metrics); pass a server without a draft as --baseline")
    }

    /// Polls until two readings agree.
    fn counters(&self) -> Result<Counters> {
        let read = || {
            let metrics =
                self.server.metrics().map_err(|failure| match failure.status.map(|own| own.as_u16()) {
                    Some(404 | 501) => self.no_counters(),
                    _ => failure.error,
                })?;
            let [rounds, proposed, accepted] =
                ["drafts", "draft_tokens", "accepted_tokens"].map(|name| counter(&metrics, name));
            let (rounds, accepted) = rounds.zip(accepted).ok_or_else(|| self.no_counters())?;
            Ok::<_, Error>(Counters { rounds, proposed: proposed.unwrap_or(0.0), accepted })
        };
        let mut last = read()?;
        for _ in 0..MAX_POLLS {
            std::thread::sleep(POLL_INTERVAL);
            if std::mem::replace(&mut last, read()?) == last {
                return Ok(last);
            }
        }
        Err(Error::input(format!(
            "{} is serving other requests, which would distort the measurement",
            self.server.name
        ))
        .hint("measure it while it is idle"))
    }
}

/// Returns the gain, and the number of tokens that the server proposes per round. The `baseline` is a server without
/// the draft.
pub fn measure_served(
    drafted: &ServedModel,
    baseline: Option<&ServedModel>,
    requests: &[Value],
    concurrency: usize,
    monitor: &Monitor,
) -> Result<(Gain, Option<usize>)> {
    let sides = Vec::from_iter([drafted].into_iter().chain(baseline));
    drafted.counters()?;
    for side in &sides {
        side.time(&requests[..1], 1, monitor)?;
    }
    let groups = groups(requests.len(), concurrency);
    let task = monitor.task(
        format!("sending requests ({concurrency} at a time)"),
        Unit::Items,
        0,
        groups.len() as u64,
    );
    let mut all = vec![Measurements::default(); 2];
    let first = drafted.counters()?;
    let mut before = first;
    for (number, (pass, group)) in groups.into_iter().enumerate() {
        for side in (0..sides.len()).map(|turn| (number + turn) % sides.len()) {
            all[side].timings.push(sides[side].time(&requests[group.clone()], concurrency, monitor)?);
        }
        if pass == 0 {
            let now = drafted.counters()?;
            let rounds = now.rounds - before.rounds;
            all[0].rounds.push((rounds + now.accepted - before.accepted, rounds));
            before = now;
        }
        task.advance(number as u64 + 1);
    }
    let rounds = before.rounds - first.rounds;
    let proposed = before.proposed - first.proposed;
    if rounds <= 0.0 {
        return Err(drafted.no_counters());
    }
    // An answer's last rounds may be shorter.
    let draft_tokens = (proposed > 0.0).then(|| (proposed / rounds).ceil() as usize);
    Ok((all[0].gain(&all[1].timings), draft_tokens))
}

#[cfg(test)]
#[test]
fn counters_are_read_as_both_servers_write_them() {
    let metrics = "# HELP vllm:spec_decode_num_drafts_total 9\n\
        vllm:spec_decode_num_drafts_total{engine=\"0\",model_name=\"a b\"} 3.0\n\
        vllm:spec_decode_num_drafts_total{engine=\"1\",model_name=\"a b\"} 1e1\n\
        vllm:spec_decode_num_drafts_created{engine=\"0\"} 1.7e9\n\
        llamacpp:spec_decode_num_accepted_tokens_total 7\n\
        llamacpp:spec_decode_num_accepted_tokens_per_pos_total{position=\"0\"} 5\n";
    assert_eq!(
        ["drafts", "accepted_tokens", "draft_tokens"].map(|name| counter(metrics, name)),
        [Some(13.0), Some(7.0), None]
    );
}
