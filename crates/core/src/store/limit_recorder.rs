//! Records a limiter's limit in its shared store, for the `paceline` command.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use crate::error::Result;
use crate::limit::Limit;

/// How often the limit is compared with the recorded one. A policy file can change it.
const CHECK_INTERVAL_MICROS: u64 = 1_000_000;
/// How often an unchanged limit is written again, since the store may have lost it.
const REWRITE_INTERVAL_MICROS: u64 = 60_000_000;
/// An operator can still address a limiter that has been idle for this long.
const MIN_TTL: Duration = Duration::from_secs(86_400);
const MAX_TTL: Duration = Duration::from_secs(20 * 365 * 86_400);
const KEY_LIMITS_SUFFIX: &str = "\nkeys have their own limits";

/// The limit that a limiter last recorded in its store.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RecordedLimit {
    /// The limit of keys that have none of their own.
    pub limit: Limit,
    /// Whether `limit_for`, a policy file or a call can give a key another limit.
    pub has_key_limits: bool,
}

impl RecordedLimit {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let limit = text.lines().next().unwrap_or_default().parse()?;
        Ok(Self { limit, has_key_limits: text.contains(KEY_LIMITS_SUFFIX) })
    }

    /// Longer than the usage of the last call, unless that is in debt.
    fn get_ttl(&self) -> Duration {
        let rules = self.limit.rules().iter();
        let fill_times =
            rules.map(|rule| rule.period.saturating_mul(rule.capacity.div_ceil(rule.count.max(1))));
        Duration::from_micros(fill_times.max().unwrap_or(0).saturating_mul(2))
            .clamp(MIN_TTL, MAX_TTL)
    }
}

impl fmt::Display for RecordedLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.limit, if self.has_key_limits { KEY_LIMITS_SUFFIX } else { "" })
    }
}

/// Decides when a namespace's limit is written. Times are coarse monotonic microseconds. A race
/// between threads only repeats a write.
#[derive(Default)]
pub(crate) struct LimitRecorder {
    next_check_at: AtomicU64,
    next_write_at: AtomicU64,
    text_hash: AtomicU64,
    has_call_limits: AtomicBool,
    is_disabled: AtomicBool,
}

impl LimitRecorder {
    /// `has_call_limit` tells whether the current call overrides the limiter's limit.
    #[inline]
    pub fn is_check_due(&self, now: u64, has_call_limit: impl FnOnce() -> bool) -> bool {
        let is_first_call_limit = !self.has_call_limits.load(Ordering::Relaxed) && has_call_limit();
        if is_first_call_limit {
            self.has_call_limits.store(true, Ordering::Relaxed);
        }
        is_first_call_limit || now >= self.next_check_at.load(Ordering::Relaxed)
    }

    /// Calls `write` with the text and its TTL, unless the store is up to date.
    #[cold]
    pub fn record_limit(
        &self,
        now: u64,
        mut recorded: RecordedLimit,
        write: impl FnOnce(&str, Duration) -> bool,
    ) {
        self.next_check_at.store(now + CHECK_INTERVAL_MICROS, Ordering::Relaxed);
        recorded.has_key_limits |= self.has_call_limits.load(Ordering::Relaxed);
        let (text, mut hasher) = (recorded.to_string(), DefaultHasher::new());
        text.hash(&mut hasher);
        let is_stale = self.text_hash.load(Ordering::Relaxed) != hasher.finish()
            || now >= self.next_write_at.load(Ordering::Relaxed);
        if is_stale && !self.is_disabled.load(Ordering::Relaxed) && write(&text, recorded.get_ttl())
        {
            self.text_hash.store(hasher.finish(), Ordering::Relaxed);
            self.next_write_at.store(now + REWRITE_INTERVAL_MICROS, Ordering::Relaxed);
        }
    }

    pub fn disable(&self) {
        self.is_disabled.store(true, Ordering::Relaxed);
    }
}
