use std::fmt;
use std::sync::Arc;

use crate::verdict::Verdict;

/// The result of a Paceline call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// Bad limit text, a bad URL or a bad option.
    Config,
    /// A key or an event id that cannot be used.
    Key,
    /// A cost that cannot be used.
    Cost,
    /// The store failed, timed out or is full.
    Store,
    /// `acquire` could not be admitted in time. See [`Error::verdict`].
    RateLimited,
}

/// Any error that Paceline reports. The message names the cause.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    verdict: Option<Verdict>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of the given kind, for adapters that check input of their own.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), verdict: None, source: None }))
    }

    /// The error that reports a refusal.
    #[cold]
    pub fn rate_limited(verdict: Verdict) -> Self {
        let message = match verdict.retry_after_micros() {
            u64::MAX => {
                format!("rate limited: the cost can never fit a limit of {}", verdict.limit())
            }
            micros => format!("rate limited: retry after {} s", micros.div_ceil(1000) as f64 / 1e3),
        };
        Self(Box::new(Details {
            kind: ErrorKind::RateLimited,
            message,
            verdict: Some(verdict),
            source: None,
        }))
    }

    /// Records the lower-level error that caused this one.
    pub(crate) fn with_source(
        mut self,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    pub(crate) fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn store(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Store, message)
    }

    /// The error's category.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The refusal behind a [`ErrorKind::RateLimited`] error.
    pub fn verdict(&self) -> Option<Verdict> {
        self.0.verdict
    }
}

/// The first 64 bytes of user input, escaped for an error message.
pub(crate) fn quote_truncated(text: &str) -> String {
    let start = &text[..text.floor_char_boundary(64)];
    format!("{start:?}{}", if start.len() < text.len() { "..." } else { "" })
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
