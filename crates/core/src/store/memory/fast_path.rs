//! The common cases of a transaction: one key that is not blocked, in a store that is not full.

use std::hint::cold_path;
use std::sync::atomic::Ordering;

use super::budget::BudgetReservation;
use super::key_map::KeyMap;
use super::keyspace::MemoryKeyspace;
use super::packed_state::PackedState;
use super::shard::{MAX_NEW_KEY_BYTES, ShardKeyState};
use super::sweeper::ensure_sweeper;
use crate::algorithm::{RuleAction, RuleResult};
use crate::key::HashedKey;
use crate::limit::{Kind, Rule};
use crate::runtime::clock::Timestamps;
use crate::runtime::hint::{likely_some, require_likely};
use crate::runtime::sync::lock;
use crate::store::operation::{StoreItem, StoreResponse};
use crate::store::transaction::decide_item;

/// One rule's result. `wait` and `reset_after` are in microseconds.
#[derive(Clone, Copy)]
pub(crate) struct FastPathResult {
    pub used: u64,
    pub wait: u64,
    pub reset_after: u64,
    pub charge_expiry: u64,
    pub epoch: u64,
}

impl MemoryKeyspace {
    /// Checks `cost`, and charges it if `is_charged`. `key` must be in its stored form.
    /// The shard counts the call if `is_counted(is_allowed)`.
    ///
    /// Latency is proportional to instruction count, so this returns `None`, with usage unchanged,
    /// for a blocked key or a charge that would allocate.
    #[inline(always)]
    pub fn try_charge_rule(
        &self,
        key: HashedKey<'_>,
        rule: &Rule,
        cost: u64,
        is_charged: bool,
        is_counted: impl Fn(bool) -> bool,
    ) -> Option<FastPathResult> {
        let shard = &mut *lock(likely_some(self.find_shard(key.hash))?);
        if shard.may_have_blocks() {
            cold_path();
            // A copy, so that the key stays in registers on the other branch.
            require_likely(shard.get_metadata(&{ key }).blocked_until <= shard.clock.latest)?;
        }
        let states = &mut likely_some(shard.tables.find(rule))?.states;
        states.prefetch(&key);
        let is_calendar = rule.kind == Kind::Calendar;
        let unix_time = if is_calendar { self.clock.unix_time() } else { 0 };
        let now = Timestamps { monotonic: shard.clock.monotonic(&self.clock), unix_time };
        let rule_time = if is_calendar { now.get_rule_time(rule) } else { now.monotonic };
        let amount = if is_charged { cost } else { 0 };
        let action = RuleAction::TryCharge { demand: cost, amount, timestamp_offset: 0 };
        let RuleResult { used, mut wait, mut reset_after } = match likely_some(states.get_mut(&key))
        {
            Some(state) => likely_some(state.try_apply_in_place(rule, rule_time, action))?,
            None => {
                try_charge_new_key(states, &{ key }, rule, rule_time, (cost, amount), &self.budget)?
            }
        };
        if wait == 0 {
            shard.decision_counts[0] += u64::from(is_counted(true));
        } else {
            shard.decision_counts[1] += u64::from(is_counted(false));
        }
        let charge_expiry = rule_time + reset_after;
        if is_calendar {
            (wait, reset_after) =
                (now.convert_to_micros(rule, wait), now.convert_to_micros(rule, reset_after));
        }
        Some(FastPathResult { used, wait, reset_after, charge_expiry, epoch: shard.epoch })
    }

    /// The transaction for one item with any number of rules, unless the store is close to full.
    /// `key` is the item's key, which must be in its stored form.
    #[inline]
    pub fn try_decide_item(
        &self,
        key: &HashedKey<'_>,
        item: &StoreItem<'_, Self>,
        is_charged: bool,
    ) -> Option<StoreResponse> {
        self.budget.can_double(MAX_NEW_KEY_BYTES).then_some(())?;
        ensure_sweeper(&self.budget.store);
        let shard = &mut *lock(self.find_shard(key.hash)?);
        shard.tables.prefetch(key, item.limit);
        let now = self.read_clocks(shard, item.limit.needs_unix_time());
        let mut state = ShardKeyState { shard, key, now, budget: &self.budget, clock: &self.clock };
        Some(decide_item(&mut state, item, is_charged))
    }

    /// Takes the shards' counters, starting from zero. Limiters of one name share a keyspace but
    /// not their statistics, so this fails while another limiter has the counters.
    pub fn try_acquire_counters(&self) -> bool {
        let is_acquired = !self.has_counter_owner.swap(true, Ordering::Acquire);
        if is_acquired {
            self.iter_shards().for_each(|shard| lock(shard).decision_counts = [0; 2]);
        }
        is_acquired
    }

    pub fn release_counters(&self) {
        self.has_counter_owner.store(false, Ordering::Release);
    }

    /// The allowed and refused calls that the shards have counted.
    pub fn sum_decision_counts(&self) -> [u64; 2] {
        let counts = self.iter_shards().map(|shard| lock(shard).decision_counts);
        counts.fold([0; 2], |sum, counts| [sum[0] + counts[0], sum[1] + counts[1]])
    }
}

/// `None` if storing the key would allocate.
#[inline(never)]
fn try_charge_new_key(
    states: &mut KeyMap<PackedState>,
    key: &HashedKey<'_>,
    rule: &Rule,
    rule_time: u64,
    (demand, amount): (u64, u64),
    budget: &BudgetReservation,
) -> Option<RuleResult> {
    let mut state = PackedState::EMPTY;
    let action = RuleAction::TryCharge { demand, amount, timestamp_offset: 0 };
    let result = state.try_apply_in_place(rule, rule_time, action)?;
    if result.used > 0 {
        (states.get_insertion_bytes(key) == 0).then(|| states.insert(key, state, budget))?;
    }
    Some(result)
}
