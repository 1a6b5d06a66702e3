//! What a shared store offers to the `paceline` command, which has no application code.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::error::Result;

/// The reserved limiter name whose keys are limiter names and whose values are their limits.
#[cfg(any(feature = "redis", feature = "shm"))]
pub(crate) const LIMITS_KEYSPACE: &str = "\0limits";

/// The part of a key's record that can be read without knowing its limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StoredRule {
    pub id: u64,
    /// In Unix time.
    pub expires_at: u64,
    /// For a fixed or calendar window, its usage and debt at the last write.
    pub window_usage: u64,
}

/// One fact about a store's configuration.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked.
    pub subject: &'static str,
    /// What was found, with the remedy if it is a problem.
    pub description: String,
    /// Whether calls can fail, or exceed their limit.
    pub is_problem: bool,
}

impl Finding {
    /// A finding that is not a problem.
    pub fn new(subject: &'static str, description: impl Into<String>) -> Self {
        Self { subject, description: description.into(), is_problem: false }
    }

    /// Marks it as a problem if `is_problem`.
    pub fn problem_if(self, is_problem: bool) -> Self {
        Self { is_problem, ..self }
    }
}

/// Every method but `record_limit` blocks.
pub(crate) trait Inspector {
    /// Stores `text` as the limit of `name`, without waiting. Returns false if it certainly failed.
    fn record_limit(&self, prefix: &str, name: &str, text: &str, ttl: Duration) -> bool;

    fn load_limit(&self, prefix: &str, name: &str) -> Result<Option<String>>;

    /// The names that have a recorded limit or, where the store can tell, any usage.
    /// `on_progress` gets the number of keys read so far.
    fn list_names(&self, prefix: &str, on_progress: &dyn Fn(u64)) -> Result<BTreeSet<String>>;

    /// One list for each of `keys`. It may include expired rules.
    fn read_rules(&self, prefix: &str, name: &str, keys: &[String])
    -> Result<Vec<Vec<StoredRule>>>;

    /// False if the first call would create the store.
    fn exists(&self) -> bool {
        true
    }

    fn diagnose(&self, prefix: &str) -> Result<Vec<Finding>>;
}
