use std::ops::Deref;
use std::time::SystemTime;

use crate::claim::KeyText;
use crate::verdict::Verdict;

/// An event to add. An id alone, as a string or an integer, converts into one.
#[derive(Clone, Debug)]
#[must_use]
pub struct NewEvent<'a> {
    pub(super) id: KeyText<'a>,
    pub(super) kind: Option<&'a str>,
    pub(super) at: Option<SystemTime>,
}

impl<'a> NewEvent<'a> {
    /// An event of no kind that happens now.
    pub fn new(id: impl Into<KeyText<'a>>) -> Self {
        Self { id: id.into(), kind: None, at: None }
    }

    /// One of the log's kinds.
    pub fn kind(self, kind: &'a str) -> Self {
        Self { kind: Some(kind), ..self }
    }

    /// The thing's own creation time, which must not be in the future.
    pub fn at(self, at: SystemTime) -> Self {
        Self { at: Some(at), ..self }
    }
}

impl<'a, T: Into<KeyText<'a>>> From<T> for NewEvent<'a> {
    fn from(id: T) -> Self {
        Self::new(id)
    }
}

/// An event that still counts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The id that it was added with.
    pub id: String,
    /// Its kind, if it has one.
    pub kind: Option<String>,
    /// When it happened.
    pub at: SystemTime,
}

/// The answer to [`EventLog::add`](crate::EventLog::add). It has all of [`Verdict`]'s methods.
#[derive(Clone, Copy, Debug)]
#[must_use = "a refusal is not an error: check `allowed()`"]
pub struct Added {
    pub(super) verdict: Verdict,
    pub(super) counted: bool,
}

impl Added {
    /// Whether this call listed the event: false for a refusal, a repeat, or one too old to count.
    pub fn counted(&self) -> bool {
        self.counted
    }
}

impl Deref for Added {
    type Target = Verdict;

    fn deref(&self) -> &Verdict {
        &self.verdict
    }
}
