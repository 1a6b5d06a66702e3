use std::time::Duration;

/// The result of one call, as plain numbers.
///
/// With several rules it shows the refusing rule with the longest wait, or else the rule with the
/// least remaining. `u64::MAX` and `Duration::MAX` stand for infinity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub(crate) limit: u64,
    pub(crate) used: u64,
    pub(crate) remaining: u64,
    pub(crate) retry_after: u64,
    pub(crate) reset_after: u64,
    pub(crate) period: u64,
    pub(crate) origin: Origin,
}

/// What produced a verdict. It fills a word, because copying a struct with padding is slow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub(crate) enum Origin {
    Store,
    FailurePolicy,
}

/// The `retry_after` of a cost that can never be admitted.
pub(crate) const NEVER: u64 = u64::MAX;

impl Verdict {
    pub(crate) const UNLIMITED: Self = Self {
        limit: u64::MAX,
        used: 0,
        remaining: u64::MAX,
        retry_after: 0,
        reset_after: 0,
        period: 0,
        origin: Origin::Store,
    };

    /// Whether the call was admitted (from `peek`: whether it would be).
    #[inline]
    pub fn allowed(&self) -> bool {
        self.retry_after == 0
    }

    /// The rule's count, or a bucket's burst.
    #[inline]
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Permits in use. Debt, or a lowered limit, can put this above [`limit`](Self::limit).
    #[inline]
    pub fn used(&self) -> u64 {
        self.used
    }

    /// Permits that could be taken now.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// How long until the same call passes: zero if allowed, `Duration::MAX` if it never can.
    #[inline]
    pub fn retry_after(&self) -> Duration {
        match self.retry_after {
            NEVER => Duration::MAX,
            micros => Duration::from_micros(micros),
        }
    }

    /// [`retry_after`](Self::retry_after) in microseconds.
    #[inline]
    pub fn retry_after_micros(&self) -> u64 {
        self.retry_after
    }

    /// How long until nothing is used.
    #[inline]
    pub fn reset_after(&self) -> Duration {
        Duration::from_micros(self.reset_after)
    }

    /// [`reset_after`](Self::reset_after) in microseconds.
    #[inline]
    pub fn reset_after_micros(&self) -> u64 {
        self.reset_after
    }

    /// The rule's period. A calendar month counts as 30 days and a year as 365.
    #[inline]
    pub fn period(&self) -> Duration {
        Duration::from_micros(self.period)
    }

    /// [`period`](Self::period) in microseconds.
    #[inline]
    pub fn period_micros(&self) -> u64 {
        self.period
    }

    /// Whether `on_store_error` decided, or the limit is a default after a failed lookup.
    #[inline]
    pub fn degraded(&self) -> bool {
        self.origin == Origin::FailurePolicy
    }

    /// The verdict as numbers, for a binding that has to copy it between processes.
    #[cfg(feature = "bindings")]
    #[doc(hidden)]
    pub fn to_numbers(self) -> [u64; 7] {
        let Self { limit, used, remaining, retry_after, reset_after, period, origin } = self;
        [limit, used, remaining, retry_after, reset_after, period, origin as u64]
    }

    /// The inverse of [`to_numbers`](Self::to_numbers).
    #[cfg(feature = "bindings")]
    #[doc(hidden)]
    pub fn from_numbers(numbers: [u64; 7]) -> Self {
        let [limit, used, remaining, retry_after, reset_after, period, degraded] = numbers;
        Self { limit, used, remaining, retry_after, reset_after, period, origin: Origin::Store }
            .degraded_if(degraded != 0)
    }

    pub(crate) fn degraded_if(self, degraded: bool) -> Self {
        Self { origin: if degraded { Origin::FailurePolicy } else { self.origin }, ..self }
    }

    /// The same verdict, refused for at least `wait` by a block, a queue or an outage.
    #[inline]
    pub(crate) fn with_min_retry_after(self, wait: u64) -> Self {
        let (retry_after, reset_after) = (self.retry_after.max(wait), self.reset_after.max(wait));
        Self { remaining: 0, retry_after, reset_after, ..self }
    }

    /// The verdict with the longer `retry_after`, or else the lower `remaining`.
    #[inline]
    pub(crate) fn select_most_restrictive(self, other: Self) -> Self {
        let rank = |v: &Self| (v.retry_after, u64::MAX - v.remaining, v.reset_after);
        if rank(&other) > rank(&self) { other } else { self }
    }
}
