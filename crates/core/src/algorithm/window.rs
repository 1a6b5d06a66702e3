//! Fixed and calendar windows. If a window ends with debt, the next starts immediately and is
//! charged up to `debt_per_period` of it.

use super::state::{MAX_DEBT, RuleState, add_periods, split_into_periods};
use crate::limit::{Kind, Rule};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FixedWindow {
    pub end: u64,
    /// Zero when no window is open.
    pub used: u64,
    pub debt: u64,
    /// The count at the last charge.
    pub debt_per_period: u64,
}

/// The duration of a window in the rule's own time.
#[inline]
fn get_window_length(rule: &Rule) -> u64 {
    if rule.kind == Kind::Calendar { 1 } else { rule.period }
}

impl FixedWindow {
    /// The number of windows that `debt` occupies.
    #[inline]
    fn count_debt_windows(&self, debt: u64) -> u64 {
        if debt == 0 { 0 } else { debt.div_ceil(self.debt_per_period) }
    }

    /// The window that contains `now`, which is at or after `self.end`.
    #[inline(always)]
    fn advance_window(self, length: u64, now: u64) -> Self {
        let skipped_count = if self.debt == 0 { 0 } else { (now - self.end) / length };
        if skipped_count >= self.count_debt_windows(self.debt) {
            return Self::default();
        }
        let debt = self.debt - skipped_count * self.debt_per_period;
        let used = debt.min(self.debt_per_period);
        Self { end: self.end + (skipped_count + 1) * length, used, debt: debt - used, ..self }
    }
}

impl RuleState for FixedWindow {
    #[inline(always)]
    fn expire_state(&mut self, rule: &Rule, now: u64) {
        if now >= self.end {
            *self = self.advance_window(get_window_length(rule), now);
        } else if rule.kind == Kind::Calendar {
            // After the system clock steps back, usage lasts at most one more whole window.
            self.end = self.end.min(now + 2);
        }
    }

    #[inline]
    fn used(&self, _rule: &Rule, _now: u64) -> u64 {
        self.used + self.debt
    }

    #[inline(always)]
    fn wait(&self, rule: &Rule, now: u64, demand: u64) -> u64 {
        let used = self.used + self.debt;
        if used + demand <= rule.count {
            return 0;
        }
        let (period_count, remainder) = split_into_periods(demand, rule.count);
        if used == 0 {
            return add_periods(0, period_count, get_window_length(rule));
        }
        let later_window_count = if used + remainder <= rule.count {
            period_count - 1
        } else {
            period_count
                + self.count_debt_windows((self.debt + remainder).saturating_sub(rule.count))
        };
        add_periods(self.end - now, later_window_count, get_window_length(rule))
    }

    #[inline(always)]
    fn reset_after(&self, rule: &Rule, now: u64) -> u64 {
        let window_count = self.count_debt_windows(self.debt);
        add_periods(self.end.saturating_sub(now), window_count, get_window_length(rule))
    }

    #[inline(always)]
    fn charge(&mut self, rule: &Rule, now: u64, amount: u64, _timestamp_offset: u64) {
        if self.used == 0 {
            self.end = now + get_window_length(rule);
        }
        let debt = (self.debt + amount).min(MAX_DEBT);
        let charged = debt.min(rule.count.saturating_sub(self.used));
        self.used += charged;
        self.debt = debt - charged;
        self.debt_per_period = rule.count;
    }

    #[inline]
    fn refund(&mut self, _rule: &Rule, _now: u64, amount: u64, charge_expiry: u64) {
        if self.end != charge_expiry {
            return;
        }
        let refunded_debt = amount.min(self.debt);
        self.debt -= refunded_debt;
        self.used = self.used.saturating_sub(amount - refunded_debt);
        if self.used == 0 {
            *self = Self::default();
        }
    }
}
