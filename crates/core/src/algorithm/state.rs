//! The interface that the state of every rule kind implements.

use crate::limit::{MAX_TIME_MICROS, Rule};

/// The largest debt or queued cost, so that sums are exact in Lua.
pub(crate) const MAX_DEBT: u64 = 1 << 51;

/// An operation on one rule's state.
#[derive(Clone, Copy, Debug)]
pub(crate) enum RuleAction {
    /// Computes the wait until `demand` permits are available.
    Read { demand: u64 },
    /// `Read`, and if the wait is zero, charges `amount` at `now + timestamp_offset`.
    TryCharge { demand: u64, amount: u64, timestamp_offset: u64 },
    /// Charges `amount` even if it exceeds the limit.
    ForceCharge { amount: u64 },
    /// Returns `amount` permits of the charge that expires at `charge_expiry`.
    Refund { amount: u64, charge_expiry: u64 },
}

impl RuleAction {
    /// `(demand, amount, timestamp_offset)` of `TryCharge`, or of `Read` with an amount of zero.
    #[inline]
    pub fn to_conditional_charge(self) -> Option<(u64, u64, u64)> {
        match self {
            Self::Read { demand } => Some((demand, 0, 0)),
            Self::TryCharge { demand, amount, timestamp_offset } => {
                Some((demand, amount, timestamp_offset))
            }
            Self::ForceCharge { .. } | Self::Refund { .. } => None,
        }
    }
}

/// One rule's usage after an action. Durations are in the rule's own time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RuleResult {
    pub used: u64,
    pub wait: u64,
    pub reset_after: u64,
}

/// One key's usage of one rule. The default is zero usage.
pub(crate) trait RuleState: Default {
    /// Advances the state to `now`. This changes no result, so a store need not save it.
    #[inline]
    fn expire_state(&mut self, _rule: &Rule, _now: u64) {}

    /// The permits in use, including debt.
    fn used(&self, rule: &Rule, now: u64) -> u64;

    /// The time until `demand` permits are available. A `demand` above the capacity is the total
    /// cost of a queue of calls.
    fn wait(&self, rule: &Rule, now: u64, demand: u64) -> u64;

    /// The time until usage is zero.
    fn reset_after(&self, rule: &Rule, now: u64) -> u64;

    /// Charges `amount`. The part that exceeds the limit becomes debt.
    fn charge(&mut self, rule: &Rule, now: u64, amount: u64, timestamp_offset: u64);

    fn refund(&mut self, rule: &Rule, now: u64, amount: u64, charge_expiry: u64);

    #[inline(always)]
    fn apply(&mut self, rule: &Rule, now: u64, action: RuleAction) -> RuleResult {
        self.expire_state(rule, now);
        let mut wait = 0;
        match action {
            _ if rule.count == 0 => wait = MAX_TIME_MICROS,
            RuleAction::Read { demand } => wait = self.wait(rule, now, demand),
            RuleAction::TryCharge { demand, amount, timestamp_offset } => {
                wait = self.wait(rule, now, demand);
                if wait == 0 && amount > 0 {
                    self.charge(rule, now, amount, timestamp_offset);
                    // A separate return lets the compiler reuse what `charge` computed.
                    return self.build_result(rule, now, 0);
                }
            }
            RuleAction::ForceCharge { amount } => self.charge(rule, now, amount, 0),
            RuleAction::Refund { amount, charge_expiry } => {
                self.refund(rule, now, amount, charge_expiry)
            }
        }
        self.build_result(rule, now, wait)
    }

    #[inline(always)]
    fn build_result(&self, rule: &Rule, now: u64, wait: u64) -> RuleResult {
        RuleResult {
            used: self.used(rule, now),
            wait: wait.min(MAX_TIME_MICROS),
            reset_after: self.reset_after(rule, now).min(MAX_TIME_MICROS),
        }
    }
}

/// Splits `demand` into a number of whole periods and a remainder of at most `count`.
#[inline]
pub(super) fn split_into_periods(demand: u64, count: u64) -> (u64, u64) {
    let period_count = if demand > count { (demand - 1) / count } else { 0 };
    (period_count, demand - period_count * count)
}

/// `duration + period_count * period`, saturating.
#[inline]
pub(super) fn add_periods(duration: u64, period_count: u64, period: u64) -> u64 {
    duration.saturating_add(period_count.saturating_mul(period))
}
