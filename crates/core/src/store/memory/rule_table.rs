//! The usage of each rule by the keys of one shard.

use std::ops::Range;

use hashbrown::HashTable;

use super::budget::BudgetReservation;
use super::key_map::KeyMap;
use super::packed_state::PackedState;
use crate::algorithm::RuleAction;
use crate::key::{HashedKey, estimate_allocation};
use crate::limit::{Limit, Rule};
use crate::runtime::clock::Timestamps;

/// A boxed table, and the calendar that its rule may keep alive.
const BOXED_TABLE_BYTES: usize = estimate_allocation(size_of::<RuleTable>()) + 128;
/// An upper bound on what a new table allocates for its first key.
const FIRST_KEY_BYTES: usize = 512;

#[repr(C)]
pub(super) struct RuleTable {
    /// A copy of `rule.id`, in the cache line that a lookup reads anyway.
    rule_id: u64,
    pub states: KeyMap<PackedState>,
    /// The first rule that was charged with this id. Later ones may have other counts.
    pub rule: Rule,
    pub swept_at: u64,
}

impl RuleTable {
    fn new(rule: &Rule, now: Timestamps) -> Self {
        let states = KeyMap::new();
        Self { rule_id: rule.id, states, rule: rule.clone(), swept_at: now.monotonic }
    }

    /// Removes the expired states in `buckets`, and returns whether there are more buckets.
    pub fn sweep(
        &mut self,
        buckets: Range<usize>,
        now: Timestamps,
        budget: &BudgetReservation,
    ) -> bool {
        let (rule, rule_time) = (&self.rule, now.get_rule_time(&self.rule));
        let read = RuleAction::Read { demand: 0 };
        let has_more = self.states.sweep(buckets, budget, |state| {
            let result = match state {
                PackedState::Inline(_) => state.apply(rule, rule_time, read, budget),
                PackedState::Boxed(_) => state.apply_unpacked(rule, rule_time, read, budget),
            };
            result.used > 0
        });
        if !has_more {
            self.swept_at = now.monotonic;
        }
        has_more
    }
}

/// A shard's tables, by rule id. Most limiters have one rule, whose table is inline. A limiter
/// whose keys have their own billing anchors has thousands.
#[repr(C)]
pub(super) struct RuleTables {
    first: Option<RuleTable>,
    others: HashTable<Box<RuleTable>>,
}

/// Rule ids come from the application, so the hash needs no secret.
#[inline]
fn hash_rule_id(rule_id: u64) -> u64 {
    let product = rule_id.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

impl RuleTables {
    pub fn new() -> Self {
        Self { first: None, others: HashTable::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.first.is_none() && self.others.is_empty()
    }

    #[inline(always)]
    pub fn find(&mut self, rule: &Rule) -> Option<&mut RuleTable> {
        match &mut self.first {
            Some(table) if table.rule_id == rule.id => Some(table),
            _ => Self::find_other(&mut self.others, rule.id),
        }
    }

    #[inline]
    fn find_other(others: &mut HashTable<Box<RuleTable>>, rule_id: u64) -> Option<&mut RuleTable> {
        Some(others.find_mut(hash_rule_id(rule_id), |table| table.rule_id == rule_id)?)
    }

    /// Lets the cache misses of the lookups of `key` for each of the limit's rules overlap.
    #[inline(always)]
    pub fn prefetch(&mut self, key: &HashedKey<'_>, limit: &Limit) {
        for rule in limit.rules() {
            self.find(rule).inspect(|table| table.states.prefetch(key));
        }
    }

    /// There must be no table for `rule`.
    #[cold]
    pub fn insert(
        &mut self,
        rule: &Rule,
        now: Timestamps,
        budget: &BudgetReservation,
    ) -> &mut RuleTable {
        let table = RuleTable::new(rule, now);
        if self.first.is_none() {
            return self.first.insert(table);
        }
        let old_bytes = self.measure_others();
        self.others.reserve(1, |table| hash_rule_id(table.rule_id));
        budget.record_resize(old_bytes, self.measure_others() + BOXED_TABLE_BYTES);
        let hash = hash_rule_id(rule.id);
        self.others
            .insert_unique(hash, table.into(), |table| hash_rule_id(table.rule_id))
            .into_mut()
    }

    /// An upper bound on what the first key of another rule allocates.
    pub fn get_insertion_bytes(&self) -> usize {
        let is_full = self.others.len() == self.others.capacity();
        FIRST_KEY_BYTES + BOXED_TABLE_BYTES + usize::from(is_full) * self.others.allocation_size()
    }

    /// The number of slots for [`get_slot`](Self::get_slot).
    pub fn slot_count(&self) -> usize {
        1 + self.others.num_buckets()
    }

    /// For a traversal that releases the lock, during which tables can move to other slots.
    pub fn get_slot(&mut self, index: usize) -> Option<&mut RuleTable> {
        match index {
            0 => self.first.as_mut(),
            _ => Some(self.others.get_bucket_mut(index - 1)?),
        }
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut RuleTable> {
        self.first.iter_mut().chain(self.others.iter_mut().map(Box::as_mut))
    }

    pub fn remove_empty(&mut self, budget: &BudgetReservation) {
        let old_bytes = self.measure_others();
        let first = self.first.take_if(|table| table.states.is_empty());
        let others = self.others.extract_if(|table| table.states.is_empty()).map(|table| *table);
        let table_bytes: usize =
            others.chain(first).map(|table| table.states.measure_tables()).sum();
        self.others.shrink_to(self.others.len() * 2, |table| hash_rule_id(table.rule_id));
        budget.record_resize(old_bytes + table_bytes, self.measure_others());
    }

    fn measure_others(&self) -> usize {
        estimate_allocation(self.others.allocation_size()) + self.others.len() * BOXED_TABLE_BYTES
    }
}
