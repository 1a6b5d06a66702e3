//! The state of the keys that share one lock.

use std::ops::Range;

use super::budget::BudgetReservation;
use super::key_map::{HeapSize, KeyMap};
use super::packed_state::{MAX_BOXING_BYTES, PackedState};
use super::rule_table::{RuleTable, RuleTables};
use crate::algorithm::event_log::{EventListConfig, EventLogState, EventOperation, EventResult};
use crate::algorithm::{RuleAction, RuleResult};
use crate::key::HashedKey;
use crate::limit::Rule;
use crate::runtime::clock::{Clock, Timestamps, TscClock};
use crate::store::transaction::{CapacityError, KeyState};

const ALL_BUCKETS: Range<usize> = 0..usize::MAX;
/// An upper bound on what a new key allocates, apart from the doubling of a table.
pub(super) const MAX_NEW_KEY_BYTES: usize = 2048;

/// The fields that the fast path reads come first, so that it touches few cache lines.
#[repr(C)]
pub(super) struct Shard {
    pub clock: TscClock,
    /// The calls that the fast path allowed and refused.
    pub decision_counts: [u64; 2],
    /// The number of resets.
    pub epoch: u64,
    /// No key is blocked after this time.
    last_block_end: u64,
    pub tables: RuleTables,
    pub metadata: KeyMap<KeyMetadata>,
    pub event_logs: KeyMap<EventLogState>,
    /// `reset_epoch` for every key, raised by a reset that finds no memory for its metadata.
    min_refundable_epoch: u64,
}

/// What only blocked and reset keys have.
#[derive(Clone, Copy, Default)]
pub(super) struct KeyMetadata {
    pub blocked_until: u64,
    /// Charges of an earlier epoch were reset, and cannot be refunded.
    reset_epoch: u64,
    /// When the usage at the last reset or block would have expired. An ended block stays readable
    /// until then, so that the same usage does not start another.
    usage_expiry: u64,
}

impl HeapSize for KeyMetadata {
    fn heap_bytes(&self) -> usize {
        0
    }
}

impl HeapSize for EventLogState {
    fn heap_bytes(&self) -> usize {
        self.heap_bytes()
    }
}

impl Shard {
    pub fn new() -> Self {
        Self {
            clock: TscClock::default(),
            decision_counts: [0; 2],
            epoch: 0,
            last_block_end: 0,
            tables: RuleTables::new(),
            metadata: KeyMap::new(),
            event_logs: KeyMap::new(),
            min_refundable_epoch: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tables.is_empty() && self.metadata.is_empty() && self.event_logs.is_empty()
    }

    /// Does not read the clock, so it can be true for a short time after the last block ends.
    #[inline]
    pub fn may_have_blocks(&self) -> bool {
        self.last_block_end > self.clock.latest
    }

    #[inline(never)]
    pub fn get_metadata(&self, key: &HashedKey<'_>) -> KeyMetadata {
        self.metadata.get(key).copied().unwrap_or_default()
    }

    fn set_metadata(
        &mut self,
        key: &HashedKey<'_>,
        metadata: KeyMetadata,
        now: Timestamps,
        budget: &BudgetReservation,
    ) -> Result<(), CapacityError> {
        if let Some(stored) = self.metadata.get_mut(key) {
            *stored = metadata;
            return Ok(());
        }
        let has_capacity =
            |map: &KeyMap<_>| map.get_insertion_bytes(key) <= budget.get_growth_allowance();
        if self.metadata.get_growth_bytes(key) > 0 && has_capacity(&self.metadata) {
            self.sweep_metadata(ALL_BUCKETS, now, budget);
        }
        require_capacity(has_capacity(&self.metadata))?;
        self.metadata.insert(key, metadata, budget);
        Ok(())
    }

    pub fn execute_event_operation(
        &mut self,
        key: &HashedKey<'_>,
        (list_configs, operation): (&[EventListConfig], &EventOperation),
        unix_time: u64,
        budget: &BudgetReservation,
    ) -> Result<EventResult, CapacityError> {
        let allowance = budget.get_growth_allowance();
        if let Some(log) = self.event_logs.get_mut(key) {
            let old_bytes = log.heap_bytes();
            let result = log.try_apply(list_configs, unix_time, operation, allowance);
            budget.record_resize(old_bytes, log.heap_bytes());
            return result.ok_or(CapacityError);
        }
        let mut log = EventLogState::with_id_index();
        let result = log.apply(list_configs, unix_time, operation);
        if result.changed {
            let needed_bytes = self.event_logs.get_insertion_bytes(key) + log.heap_bytes();
            require_capacity(needed_bytes <= budget.get_new_key_allowance())?;
            if self.event_logs.get_growth_bytes(key) > 0 {
                self.sweep_event_logs(ALL_BUCKETS, unix_time, budget);
            }
            self.event_logs.insert(key, log, budget);
        }
        Ok(result)
    }

    /// Returns whether there are more buckets.
    pub fn sweep_event_logs(
        &mut self,
        buckets: Range<usize>,
        unix_time: u64,
        budget: &BudgetReservation,
    ) -> bool {
        self.event_logs.sweep(buckets, budget, |log| {
            let old_bytes = log.heap_bytes();
            log.remove_expired(unix_time);
            budget.record_resize(old_bytes, log.heap_bytes());
            log.get_expiry() > unix_time
        })
    }

    /// Returns whether there are more buckets.
    pub fn sweep_metadata(
        &mut self,
        buckets: Range<usize>,
        now: Timestamps,
        budget: &BudgetReservation,
    ) -> bool {
        self.metadata.sweep(buckets, budget, |metadata| {
            metadata.blocked_until.max(metadata.usage_expiry) > now.monotonic
        })
    }
}

#[inline]
fn require_capacity(has_capacity: bool) -> Result<(), CapacityError> {
    if has_capacity { Ok(()) } else { Err(CapacityError) }
}

/// One key in a locked shard.
pub(super) struct ShardKeyState<'a> {
    pub shard: &'a mut Shard,
    pub key: &'a HashedKey<'a>,
    pub now: Timestamps,
    pub budget: &'a BudgetReservation,
    pub clock: &'a Clock,
}

impl ShardKeyState<'_> {
    /// Applies `action` to a key that has no state, and stores the result if it has usage.
    #[inline(never)]
    fn apply_to_new_key(&mut self, rule: &Rule, rule_time: u64, action: RuleAction) -> RuleResult {
        let Self { key, now, budget, .. } = *self;
        let mut state = PackedState::EMPTY;
        let result = state.apply(rule, rule_time, action, budget);
        // `insert` records these bytes, if the state is stored.
        budget.record_resize(state.heap_bytes(), 0);
        if result.used > 0 {
            let table = match self.shard.tables.find(rule) {
                Some(table) => table,
                None => self.shard.tables.insert(rule, now, budget),
            };
            // Removing expired keys can make it unnecessary to enlarge the table.
            if table.states.get_growth_bytes(key) > 0
                && now.monotonic >= table.swept_at + rule.period
            {
                table.sweep(ALL_BUCKETS, now, budget);
            }
            table.states.insert(key, state, budget);
        }
        result
    }

    /// A time by which every charge of the key has expired. Zero if it has no usage.
    fn compute_usage_expiry(&mut self) -> u64 {
        let Self { key, budget, .. } = *self;
        // The key can have usage of calendar rules that the call's limit does not have.
        let now = Timestamps { unix_time: self.clock.unix_time(), ..self.now };
        let compute_expiry = |RuleTable { rule, states, .. }: &mut RuleTable| {
            let read = RuleAction::Read { demand: 0 };
            let result =
                states.get_mut(key)?.apply_unpacked(rule, now.get_rule_time(rule), read, budget);
            let duration = now.convert_to_micros(rule, result.reset_after).max(rule.period);
            (result.used > 0).then_some(now.monotonic + duration)
        };
        self.shard.tables.iter_mut().filter_map(compute_expiry).max().unwrap_or(0)
    }

    /// Whether a charge fits in a keyspace that holds a large part of `max_bytes`.
    #[inline(never)]
    fn has_capacity_for_charge(&mut self, rule: &Rule) -> bool {
        let Self { key, budget, .. } = *self;
        let Some(RuleTable { states, .. }) = self.shard.tables.find(rule) else {
            return self.shard.tables.get_insertion_bytes() <= budget.get_new_key_allowance();
        };
        let insertion_bytes = states.get_insertion_bytes(key);
        if insertion_bytes + MAX_BOXING_BYTES <= budget.get_new_key_allowance() {
            return true;
        }
        match states.get(key) {
            Some(state) => {
                !state.may_need_boxing(rule) || MAX_BOXING_BYTES <= budget.get_growth_allowance()
            }
            None => insertion_bytes == 0 && !PackedState::EMPTY.may_need_boxing(rule),
        }
    }
}

impl KeyState for ShardKeyState<'_> {
    #[inline]
    fn now(&self) -> Timestamps {
        self.now
    }

    #[inline(always)]
    fn apply(&mut self, rule: &Rule, action: RuleAction) -> RuleResult {
        let rule_time = self.now.get_rule_time(rule);
        match self.shard.tables.find(rule).and_then(|table| table.states.get_mut(self.key)) {
            Some(state) => state.apply(rule, rule_time, action, self.budget),
            None => self.apply_to_new_key(rule, rule_time, action),
        }
    }

    #[inline]
    fn reserve(&mut self, rule: &Rule) -> Result<(), CapacityError> {
        require_capacity(
            self.budget.can_double(MAX_NEW_KEY_BYTES) || self.has_capacity_for_charge(rule),
        )
    }

    fn reserve_debt(&mut self, rule: &Rule) -> Result<(), CapacityError> {
        self.reserve(rule)?;
        require_capacity(MAX_BOXING_BYTES <= self.budget.get_growth_allowance())
    }

    #[inline]
    fn blocked_until(&self) -> u64 {
        let was_ever_blocked = self.shard.last_block_end > 0;
        if was_ever_blocked { self.shard.get_metadata(self.key).blocked_until } else { 0 }
    }

    fn block_until(&mut self, blocked_until: u64) -> Result<(), CapacityError> {
        let mut metadata = self.shard.get_metadata(self.key);
        if metadata.blocked_until == blocked_until {
            return Ok(());
        }
        metadata.blocked_until = blocked_until;
        metadata.usage_expiry = metadata.usage_expiry.max(self.compute_usage_expiry());
        self.shard.set_metadata(self.key, metadata, self.now, self.budget)?;
        self.shard.last_block_end = self.shard.last_block_end.max(blocked_until);
        Ok(())
    }

    #[inline]
    fn epoch(&self) -> u64 {
        self.shard.epoch
    }

    fn was_reset_since(&self, epoch: u64) -> bool {
        epoch != self.shard.epoch
            && self.shard.get_metadata(self.key).reset_epoch.max(self.shard.min_refundable_epoch)
                > epoch
    }

    fn reset(&mut self) -> bool {
        let Self { key, now, budget, .. } = *self;
        let (usage_expiry, metadata) = (self.compute_usage_expiry(), self.shard.get_metadata(key));
        let had_state = usage_expiry.max(metadata.blocked_until) > now.monotonic;
        self.shard.tables.iter_mut().for_each(|table| table.states.remove(key, budget));
        let usage_expiry = usage_expiry.max(metadata.usage_expiry);
        if usage_expiry <= now.monotonic {
            self.shard.metadata.remove(key, budget);
            return had_state;
        }
        self.shard.epoch += 1;
        let metadata =
            KeyMetadata { blocked_until: 0, reset_epoch: self.shard.epoch, usage_expiry };
        if self.shard.set_metadata(key, metadata, now, budget).is_err() {
            self.shard.min_refundable_epoch = self.shard.epoch;
        }
        had_state
    }
}
