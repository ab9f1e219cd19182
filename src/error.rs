//! The one error type: what failed, where, and how to fix it.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use signal_hook::low_level::signal_name;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of failure, which decides the exit code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The run failed.
    Failed,
    /// A bad recipe, argument or input.
    Input,
    /// The signal with this number asked the run to stop.
    Stopped(u8),
}

impl Kind {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Failed => 1,
            Self::Input => 2,
            Self::Stopped(signal) => 128 + signal,
        }
    }
}

/// What went wrong, for the few errors that a caller treats specially.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// A key that takes whole numbers has an invalid value.
    ExpectedInteger,
    /// A key that takes any number has an invalid value.
    ExpectedNumber,
    /// An expression reads a name that the recipe does not have.
    UnknownName,
}

/// A stretch of text that a user wrote, to be underlined.
#[derive(Debug, Clone)]
pub struct Place {
    /// A file's path, or the flag or variable that carried the text.
    pub origin: Arc<str>,
    pub text: Arc<str>,
    pub span: Range<usize>,
}

#[derive(Debug, Clone)]
pub struct Details {
    pub kind: Kind,
    pub cause: Option<Cause>,
    pub message: String,
    pub hint: Option<String>,
    /// The dotted recipe key to blame. Parts name keys; only the recipe knows where they were written.
    pub key: Option<String>,
    pub place: Option<Place>,
    /// Whether every rank hit this error at the same point.
    pub is_collective: bool,
}

#[derive(Debug, Clone)]
pub struct Error(pub Box<Details>);

impl Error {
    fn new(kind: Kind, message: String) -> Self {
        Self(Box::new(Details {
            kind,
            cause: None,
            message,
            hint: None,
            key: None,
            place: None,
            is_collective: false,
        }))
    }

    pub fn input(message: impl Into<String>) -> Self {
        Self::new(Kind::Input, message.into())
    }

    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(Kind::Failed, message.into())
    }

    pub fn stopped(signal: u8) -> Self {
        let name = match signal_name(signal.into()) {
            Some("SIGINT") => "Ctrl-C (SIGINT)".into(),
            Some(name) => name.into(),
            None => format!("signal {signal}"),
        };
        Self::new(Kind::Stopped(signal), format!("stopped by {name}"))
            .hint("run the same command to continue")
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hint = Some(hint.into());
        self
    }

    pub fn caused_by(mut self, cause: Cause) -> Self {
        self.0.cause = Some(cause);
        self
    }

    /// Adds a line to its hint.
    pub fn also(self, hint: impl fmt::Display) -> Self {
        let own = self.0.hint.as_ref().map(|own| format!("{own}\n")).unwrap_or_default();
        self.hint(format!("{own}{hint}"))
    }

    /// Attributes an input error to a recipe key, unless a more specific key is already set.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        if self.0.kind == Kind::Input && self.0.key.is_none() {
            self.0.key = Some(key.into());
        }
        self
    }

    /// Attributes the error to this key, in place of any that is already set.
    pub fn replace_key(mut self, key: impl Into<String>) -> Self {
        self.0.key = Some(key.into());
        self
    }

    pub fn at(mut self, place: Place) -> Self {
        self.0.place.get_or_insert(place);
        self
    }

    /// Puts the file, line or step in front of the message.
    pub fn within(mut self, whole: impl fmt::Display) -> Self {
        self.0.message = format!("{whole}: {}", self.0.message);
        self
    }

    pub fn is_stop(&self) -> bool {
        matches!(self.0.kind, Kind::Stopped(_))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        let message = error.to_string();
        if ["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"]
            .iter()
            .any(|code| message.contains(code))
        {
            return Self::failed("the GPU ran out of memory").hint(
                "lower `train.batch_size` and raise `train.accumulate`, or set `train.recompute = true`; the same \
                 command then resumes. Otherwise lower `eval.batch_size` or `data.seq_len`, or narrow `model.trainable`",
            );
        }
        Self::failed(message)
    }
}

/// Converts another library's error, adding the path of the file that it is about.
pub trait FileContext<T> {
    fn reading(self, path: &Path) -> Result<T>;
    fn writing(self, path: &Path) -> Result<T>;
}

impl<T, E: fmt::Display> FileContext<T> for Result<T, E> {
    fn reading(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::input(format!("cannot read {}: {error}", path.display())))
    }

    fn writing(self, path: &Path) -> Result<T> {
        self.map_err(|error| {
            Error::failed(format!("cannot write {}: {error}", path.display()))
                .hint("check the folder's permissions and free space, then run the same command again")
        })
    }
}

/// A hint for a name that is not among `known`: the nearest one, or else the list.
pub fn suggest<S: AsRef<str>>(name: &str, known: impl IntoIterator<Item = S>) -> String {
    const LISTED: usize = 24;
    let known: Vec<String> = known.into_iter().map(|name| name.as_ref().to_owned()).collect();
    let likeness = |other: &String| strsim::jaro_winkler(&name.to_lowercase(), &other.to_lowercase());
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) if likeness(nearest) >= 0.8 => format!("did you mean `{nearest}`?"),
        Some(_) => {
            let more = if known.len() > LISTED { ", ..." } else { "" };
            format!("choose from `{}`{more}", known[..known.len().min(LISTED)].join("`, `"))
        }
        None => "there is nothing to choose from here".into(),
    }
}

/// A fallible `get_or_init`: calls `make` until it has succeeded once.
pub fn once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}
