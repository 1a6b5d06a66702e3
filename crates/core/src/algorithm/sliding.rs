//! The sliding window: a queue of hits, each released one period after its timestamp.
//!
//! Debt follows the queue and is charged as permits are released. While there is debt the queue is
//! full, so permit `n + debt_per_period` is charged at the time that permit `n` is released.

use std::collections::VecDeque;

use super::state::{MAX_DEBT, RuleAction, RuleResult, RuleState, add_periods, split_into_periods};
use crate::key::estimate_allocation;
use crate::limit::Rule;

/// Hits that are released together, one period after the last of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct HitGroup {
    pub timestamp: u64,
    pub hit_count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Debt {
    pub amount: u64,
    /// The count at the last charge.
    pub debt_per_period: u64,
}

/// Both ends of the queue are inline, because most calls read nothing else.
#[derive(Clone, Debug, Default)]
pub(crate) struct SlidingWindow {
    /// The hits of all groups. `newest` is valid only if this is not zero.
    total: u64,
    oldest_timestamp: u64,
    newest: HitGroup,
    debt: Option<Box<Debt>>,
    /// The groups before `newest`, by increasing timestamp.
    older: VecDeque<HitGroup>,
}

impl SlidingWindow {
    #[cfg(feature = "file")]
    pub fn from_groups(groups: Vec<HitGroup>, debt: Option<Debt>) -> Self {
        let mut window = Self { older: VecDeque::with_capacity(groups.len()), ..Self::default() };
        window.assign(groups.into_iter(), debt);
        window
    }

    /// Replaces the state, and reuses the queue's allocation. `groups` is oldest first.
    pub fn assign(&mut self, groups: impl Iterator<Item = HitGroup>, debt: Option<Debt>) {
        self.older.clear();
        (self.total, self.debt) = (0, debt.map(Box::new));
        groups.for_each(|group| self.push(group.timestamp, group.hit_count, 1));
    }

    pub fn debt(&self) -> Option<Debt> {
        self.debt.as_deref().copied()
    }

    /// Oldest first.
    pub fn groups(&self) -> impl Iterator<Item = HitGroup> {
        self.older.iter().copied().chain((self.total > 0).then_some(self.newest))
    }

    pub fn heap_bytes(&self) -> usize {
        let debt_bytes = if self.debt.is_some() { size_of::<Debt>() } else { 0 };
        estimate_allocation(self.older.capacity() * size_of::<HitGroup>())
            + estimate_allocation(debt_bytes)
    }

    /// A hit at `timestamp` joins the newest group if that group's timestamp is at least this.
    #[inline]
    pub fn get_group_start(timestamp: u64, granularity: u64) -> u64 {
        if granularity > 1 { timestamp - timestamp % granularity } else { timestamp }
    }

    /// Applies `action` if it cannot change [`heap_bytes`](Self::heap_bytes).
    #[inline(always)]
    pub fn try_apply_in_place(
        &mut self,
        rule: &Rule,
        now: u64,
        action: RuleAction,
    ) -> Option<RuleResult> {
        let (demand, amount, timestamp_offset) = action.to_conditional_charge()?;
        if self.debt.is_some() || rule.count == 0 {
            return None;
        }
        self.expire_state(rule, now);
        let wait = self.wait(rule, now, demand);
        if wait == 0 && amount > 0 {
            let timestamp = now + timestamp_offset;
            if self.total + amount > rule.count || self.would_grow(timestamp, rule.granularity) {
                return None;
            }
            self.push(timestamp, amount, rule.granularity);
        }
        Some(self.build_result(rule, now, wait))
    }

    /// Applies `action`. A charge that would enlarge the queue instead moves the newest group to
    /// its own timestamp and joins it, which only delays the release of that group's hits.
    pub fn apply_without_growth(
        &mut self,
        rule: &Rule,
        now: u64,
        action: RuleAction,
    ) -> RuleResult {
        if let RuleAction::TryCharge { demand, amount: 1.., timestamp_offset } = action
            && self.apply(rule, now, RuleAction::Read { demand }).wait == 0
            && self.would_grow(now + timestamp_offset, rule.granularity)
        {
            self.newest.timestamp = now + timestamp_offset;
            self.update_oldest_timestamp();
        }
        self.apply(rule, now, action)
    }

    #[inline]
    fn can_join_newest(&self, timestamp: u64, granularity: u64) -> bool {
        self.total > 0 && self.newest.timestamp >= Self::get_group_start(timestamp, granularity)
    }

    #[inline]
    fn would_grow(&self, timestamp: u64, granularity: u64) -> bool {
        self.older.len() == self.older.capacity()
            && self.total > 0
            && !self.can_join_newest(timestamp, granularity)
    }

    #[inline]
    fn get_debt_amount(&self) -> u64 {
        self.debt.as_ref().map_or(0, |debt| debt.amount)
    }

    fn set_debt(&mut self, amount: u64, debt_per_period: u64) {
        self.debt = (amount > 0).then(|| Box::new(Debt { amount, debt_per_period }));
    }

    #[inline(always)]
    fn push(&mut self, timestamp: u64, hit_count: u64, granularity: u64) {
        if self.can_join_newest(timestamp, granularity) {
            self.newest.timestamp = timestamp.max(self.newest.timestamp);
            self.newest.hit_count += hit_count;
        } else {
            if self.total > 0 {
                self.older.push_back(self.newest);
            }
            self.newest = HitGroup { timestamp, hit_count };
        }
        if self.older.is_empty() {
            self.oldest_timestamp = self.newest.timestamp;
        }
        self.total += hit_count;
    }

    fn update_oldest_timestamp(&mut self) {
        self.oldest_timestamp = self.older.front().unwrap_or(&self.newest).timestamp;
    }

    fn pop(&mut self) -> HitGroup {
        let group = self.older.pop_front().unwrap_or(self.newest);
        self.total -= group.hit_count;
        self.update_oldest_timestamp();
        group
    }

    fn release_expired_groups(&mut self, period: u64, now: u64) {
        while self.total > 0 && self.oldest_timestamp + period <= now {
            let Some(Debt { amount, debt_per_period }) = self.debt() else {
                self.pop();
                continue;
            };
            let elapsed = now.saturating_sub(self.newest.timestamp);
            let period_count = (amount / debt_per_period).min(elapsed / period);
            if period_count > 0 && self.total == debt_per_period {
                // Each whole period of debt repeats the queue, so they are skipped in one step.
                let groups = self.older.iter_mut().chain([&mut self.newest]);
                groups.for_each(|group| group.timestamp += period_count * period);
                self.update_oldest_timestamp();
                self.set_debt(amount - period_count * debt_per_period, debt_per_period);
                continue;
            }
            let released_at = self.pop().timestamp + period;
            let charged = amount.min(debt_per_period.saturating_sub(self.total));
            if charged > 0 {
                self.push(released_at, charged, 1);
                self.set_debt(amount - charged, debt_per_period);
            }
        }
    }

    /// The time until the permit at `position` is released. Positions start at 1 and include debt.
    #[inline(always)]
    fn time_until_release(&self, period: u64, now: u64, position: u64) -> u64 {
        let (period_count, position) = match self.debt.as_deref() {
            Some(debt) if position > self.total => {
                let period_count = (position - self.total).div_ceil(debt.debt_per_period);
                (period_count, position - period_count * debt.debt_per_period)
            }
            _ => (0, position),
        };
        let timestamp = if position > self.total - self.newest.hit_count {
            self.newest.timestamp
        } else if position == 1 {
            self.oldest_timestamp
        } else {
            self.find_older_timestamp(position)
        };
        add_periods(timestamp + period - now, period_count, period)
    }

    fn find_older_timestamp(&self, position: u64) -> u64 {
        let mut cumulative_count = 0;
        let group = self.older.iter().find(|group| {
            cumulative_count += group.hit_count;
            cumulative_count >= position
        });
        group.unwrap_or(&self.newest).timestamp
    }
}

impl RuleState for SlidingWindow {
    #[inline]
    fn expire_state(&mut self, rule: &Rule, now: u64) {
        if self.oldest_timestamp + rule.period <= now {
            self.release_expired_groups(rule.period, now);
        }
    }

    #[inline]
    fn used(&self, _rule: &Rule, _now: u64) -> u64 {
        self.total + self.get_debt_amount()
    }

    #[inline(always)]
    fn wait(&self, rule: &Rule, now: u64, demand: u64) -> u64 {
        let (period_count, remainder) = split_into_periods(demand, rule.count);
        let remainder_wait = match (self.used(rule, now) + remainder).saturating_sub(rule.count) {
            0 => 0,
            excess => self.time_until_release(rule.period, now, excess),
        };
        add_periods(remainder_wait, period_count, rule.period)
    }

    #[inline(always)]
    fn reset_after(&self, rule: &Rule, now: u64) -> u64 {
        match self.used(rule, now) {
            0 => 0,
            used => self.time_until_release(rule.period, now, used),
        }
    }

    fn charge(&mut self, rule: &Rule, now: u64, amount: u64, timestamp_offset: u64) {
        let debt = (self.get_debt_amount() + amount).min(MAX_DEBT);
        let charged = debt.min(rule.count.saturating_sub(self.total));
        if charged > 0 {
            self.push(now + timestamp_offset, charged, rule.granularity);
        }
        self.set_debt(debt - charged, rule.count);
    }

    /// Cancels debt first, and then hits of the first group that expires with or after the charge.
    fn refund(&mut self, rule: &Rule, now: u64, mut amount: u64, charge_expiry: u64) {
        if now >= charge_expiry {
            return;
        }
        if let Some(debt) = self.debt() {
            self.set_debt(debt.amount.saturating_sub(amount), debt.debt_per_period);
            amount = amount.saturating_sub(debt.amount);
        }
        let expires_earlier = |group: &HitGroup| group.timestamp + rule.period < charge_expiry;
        if self.total == 0 || expires_earlier(&self.newest) {
            return;
        }
        let index = self.older.partition_point(expires_earlier);
        let group = self.older.get_mut(index).unwrap_or(&mut self.newest);
        let refunded = amount.min(group.hit_count);
        group.hit_count -= refunded;
        self.total -= refunded;
        if group.hit_count == 0 && self.older.remove(index).is_none() {
            self.newest = self.older.pop_back().unwrap_or_default();
        }
        self.update_oldest_timestamp();
    }
}
