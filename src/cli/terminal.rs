//! Standard error: progress bars or plain lines, warnings and errors. And the signals that stop a run.

use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use indicatif::{DecimalBytes, HumanDuration, MultiProgress, ProgressBar, ProgressStyle};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::flag;

use crate::error::{Error, Place, Result};
use crate::monitor::{Event, Monitor, Unit};
use crate::redact;

/// When stderr is not a terminal, a task prints a progress line about this often.
const PLAIN_INTERVAL: Duration = Duration::from_secs(15);

/// Whether SIGHUP is ignored, as under `nohup`. Without `/proc`, assume so if stdout is not a terminal.
fn ignores_hangups() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.map_or(!std::io::stdout().is_terminal(), |mask| mask & (1 << (SIGHUP - 1)) != 0)
}

/// A monitor that draws on standard error. The first signal asks for a stop, and a second ends the process.
pub fn monitor() -> Result<Monitor> {
    let (signal, asked) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
    for number in [SIGINT, SIGTERM, SIGUSR1].into_iter().chain((!ignores_hangups()).then_some(SIGHUP)) {
        // Only a second Ctrl-C exits at once. Schedulers and wrappers may send SIGTERM more than once.
        let force_exit = (number == SIGINT)
            .then(|| flag::register_conditional_shutdown(number, 128 + number, asked.clone()));
        let record = [
            flag::register(number, asked.clone()),
            flag::register_usize(number, signal.clone(), number as usize),
        ];
        if let Some(Err(error)) = force_exit.into_iter().chain(record).find(std::io::Result::is_err) {
            return Err(Error::failed(format!("cannot handle signal {number}: {error}")));
        }
    }
    let screen = Mutex::new(Screen { bars: MultiProgress::new(), tasks: Vec::new() });
    Ok(Monitor::new(
        move |event| {
            if let Ok(mut screen) = screen.lock() {
                screen.show(&event);
            }
        },
        signal,
    ))
}

struct Screen {
    /// Draws nothing unless standard error is a terminal.
    bars: MultiProgress,
    tasks: Vec<Running>,
}

struct Running {
    bar: ProgressBar,
    unit: Unit,
    first: u64,
    last_line: Instant,
}

impl Screen {
    fn print(&self, line: &str) {
        self.bars.suspend(|| print(&redact::shown(line)));
    }

    fn show(&mut self, event: &Event) {
        match event {
            Event::Note(text) => self.print(text),
            Event::Warning(text) => self.print(&format!("warning: {text}")),
            Event::Begin { name, unit, done, total } => {
                let template = match (unit, total) {
                    (Unit::Items, 0) => "{prefix}: {pos} done",
                    (Unit::Items, _) => "{prefix} {wide_bar} {pos}/{len}, {eta} left  {msg}",
                    (Unit::Bytes, _) => {
                        "{prefix} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, {eta} left"
                    }
                };
                let style = ProgressStyle::with_template(template).expect("the templates are valid");
                let bar = self.bars.add(
                    ProgressBar::hidden()
                        .with_style(style)
                        .with_prefix(redact::shown(name))
                        .with_position(*done),
                );
                bar.set_length(*total);
                bar.reset_eta();
                self.tasks.push(Running { bar, unit: *unit, first: *done, last_line: Instant::now() });
            }
            Event::Advance { done, detail, milestone } => {
                let Some(task) = self.tasks.last_mut() else { return };
                task.bar.set_position(*done);
                task.bar.set_message(redact::shown(detail));
                if self.bars.is_hidden() && (*milestone || task.last_line.elapsed() > PLAIN_INTERVAL) {
                    task.last_line = Instant::now();
                    print(&task.line());
                }
            }
            Event::End => {
                let Some(task) = self.tasks.pop() else { return };
                task.bar.finish_and_clear();
                self.bars.remove(&task.bar);
                if task.bar.elapsed() > Duration::from_secs(1) {
                    self.print(&format!(
                        "{}: took {:.1} s",
                        task.bar.prefix(),
                        task.bar.elapsed().as_secs_f64()
                    ));
                }
            }
        }
    }
}

impl Running {
    fn line(&self) -> String {
        let (done, total) = (self.bar.position(), self.bar.length().unwrap_or(0));
        let amount = |count: u64| {
            if self.unit == Unit::Bytes { DecimalBytes(count).to_string() } else { count.to_string() }
        };
        let name = self.bar.prefix();
        let mut line = if total > 0 {
            format!("{name} {}/{}", amount(done), amount(total))
        } else {
            format!("{name}: {} done", amount(done))
        };
        let detail = self.bar.message();
        if !detail.is_empty() {
            line += &format!(", {detail}");
        }
        if (self.first + 1..total).contains(&done) {
            let left = self.bar.elapsed().as_secs_f64() * (total - done) as f64 / (done - self.first) as f64;
            line += &format!(", {:#} left", HumanDuration(Duration::from_secs(left.min(1e12) as u64)));
        }
        line
    }
}

fn print(text: &str) {
    // A closed standard error must not end a run.
    let _ = writeln!(std::io::stderr(), "{text}");
}

pub fn report(error: &Error) {
    let details = &error.0;
    let message = redact::shown(&details.message);
    let hint = details.hint.as_deref().map(redact::shown);
    let mut group =
        Group::with_title(if error.is_stop() { Level::NOTE } else { Level::ERROR }.primary_title(&message));
    let place = details.place.as_ref().map(|place| {
        let clean = |part: &str| redact::without_secrets(part);
        let [before, marked] = [&place.text[..place.span.start], &place.text[place.span.clone()]].map(clean);
        let text = clean(&place.text);
        let span =
            text.floor_char_boundary(before.len())..text.floor_char_boundary(before.len() + marked.len());
        Place { origin: redact::shown(&place.origin).into(), text: text.into(), span }
    });
    if let Some(place) = &place {
        let underline = AnnotationKind::Primary.span(place.span.clone());
        group = group.element(Snippet::source(&*place.text).path(&*place.origin).annotation(underline));
    }
    let group = group.elements(hint.iter().map(|hint| Level::HELP.message(hint)));
    let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
    let coloured = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none() && !is_dumb;
    print(&if coloured { Renderer::styled() } else { Renderer::plain() }.render(&[group]));
}
