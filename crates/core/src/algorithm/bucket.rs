//! The token bucket, stored as the level of usage instead of the remaining tokens.
//!
//! One permit is `period` units of level, and the level falls by `rate` units each microsecond, so
//! no value is rounded. `rate` is the count at the last charge, which fixes when the state expires
//! even if a later call has another count.

use super::state::{MAX_DEBT, RuleState};
use crate::limit::{MAX_TIME_MICROS, Rule};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TokenBucket {
    pub charged_at: u64,
    /// The level at `charged_at`.
    pub level: u128,
    pub rate: u64,
}

impl Default for TokenBucket {
    fn default() -> Self {
        Self { charged_at: 0, level: 0, rate: 1 }
    }
}

#[inline]
fn multiply(left: u64, right: u64) -> u128 {
    u128::from(left) * u128::from(right)
}

/// Saturates. A 64-bit division is used where possible, because a 128-bit one is a library call.
#[inline]
fn divide_rounding_up(level: u128, divisor: u64) -> u64 {
    match u64::try_from(level) {
        Ok(level) => level.div_ceil(divisor),
        Err(_) => u64::try_from(level.div_ceil(divisor.into())).unwrap_or(u64::MAX),
    }
}

impl TokenBucket {
    #[inline]
    fn compute_level(&self, now: u64) -> u128 {
        self.level.saturating_sub(multiply(now.saturating_sub(self.charged_at), self.rate))
    }
}

impl RuleState for TokenBucket {
    #[inline]
    fn used(&self, rule: &Rule, now: u64) -> u64 {
        divide_rounding_up(self.compute_level(now), rule.period)
    }

    #[inline]
    fn wait(&self, rule: &Rule, now: u64, demand: u64) -> u64 {
        let level = self.compute_level(now);
        let requested_level = level + multiply(demand, rule.period);
        match requested_level.saturating_sub(multiply(rule.capacity, rule.period)) {
            0 => 0,
            excess => divide_rounding_up(excess, if level > 0 { self.rate } else { rule.count }),
        }
    }

    #[inline]
    fn reset_after(&self, _rule: &Rule, now: u64) -> u64 {
        divide_rounding_up(self.compute_level(now), self.rate)
    }

    #[inline]
    fn charge(&mut self, rule: &Rule, now: u64, amount: u64, _timestamp_offset: u64) {
        let level = self.compute_level(now) + multiply(amount, rule.period);
        let level = level.min(multiply(MAX_DEBT, rule.period));
        *self = Self { charged_at: now, level, rate: rule.count };
    }

    /// The part of the charge that had refilled before a later charge is not returned, because
    /// that charge may have used it.
    fn refund(&mut self, rule: &Rule, _now: u64, amount: u64, charge_expiry: u64) {
        let mut refunded = multiply(amount, rule.period);
        if charge_expiry < MAX_TIME_MICROS {
            refunded =
                refunded.min(multiply(charge_expiry.saturating_sub(self.charged_at), self.rate));
        }
        self.level = self.level.saturating_sub(refunded);
    }
}
