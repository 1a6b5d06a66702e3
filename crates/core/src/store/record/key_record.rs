//! The stored state of one key of a limiter.

use serde::{Deserialize, Serialize};

use super::state;
use crate::algorithm::{RuleAction, RuleResult};
use crate::limit::{Kind, MAX_TIME_MICROS, Rule};
use crate::runtime::clock::Timestamps;
use crate::store::inspector::StoredRule;
use crate::store::operation::generate_epoch;
use crate::store::transaction::{CapacityError, KeyState};

/// The file store encodes this with postcard, so the field order is part of its format.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::store) struct Record {
    /// The key's monotonic time at the last write: Unix time plus `skew`.
    pub(super) written_at: u64,
    /// The total by which the system clock has stepped back during the record's lifetime.
    pub(super) skew: u64,
    pub(super) epoch: u64,
    pub(super) blocked_until: u64,
    pub(super) slots: Vec<RuleSlot>,
}

/// The state of one rule.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct RuleSlot {
    pub rule_id: u64,
    /// In Unix time.
    pub expires_at: u64,
    /// Encoded by [`state`]. Empty if nothing is used.
    pub fields: Vec<u64>,
}

impl Record {
    pub fn list_rules(&self) -> Vec<StoredRule> {
        let convert_slot = |slot: &RuleSlot| StoredRule {
            id: slot.rule_id,
            expires_at: slot.expires_at,
            window_usage: state::get_window_usage(&slot.fields),
        };
        self.slots.iter().map(convert_slot).collect()
    }
}

/// A record during one operation. Reusing it for another operation reuses its allocations.
#[derive(Default)]
pub(in crate::store) struct OpenRecord {
    pub(super) record: Record,
    unix_time: u64,
    /// The first item of the call that has the same row. Only that item's record is used.
    pub(super) first_index: usize,
    pub(super) is_stored: bool,
    pub(super) is_changed: bool,
    pub(super) is_damaged: bool,
}

impl OpenRecord {
    /// Starts an operation on `self.record`, or on an empty record unless `is_stored`.
    #[inline]
    pub(super) fn begin(&mut self, unix_time: u64) {
        let record = &mut self.record;
        self.is_damaged |= self.is_stored
            && record.written_at.max(record.skew).max(record.blocked_until) >= 4 * MAX_TIME_MICROS;
        if !self.is_stored || self.is_damaged {
            *record = Record { epoch: generate_epoch(), ..Record::default() };
        }
        // After a backward step, the key's time continues from `written_at`. The new `skew` must
        // be saved, or that time would not advance until the clock had caught up.
        self.is_changed = unix_time + record.skew < record.written_at;
        record.written_at = record.written_at.max(unix_time + record.skew);
        record.skew = record.written_at - unix_time;
        self.unix_time = unix_time;
    }

    /// Removes expired slots, and returns the Unix time at which the record expires.
    #[inline]
    pub(super) fn finish(&mut self) -> u64 {
        let record = &mut self.record;
        record.slots.retain(|slot| slot.expires_at > self.unix_time);
        let unblocked_at = record.blocked_until.saturating_sub(record.skew);
        record.slots.iter().map(|slot| slot.expires_at).fold(unblocked_at, u64::max)
    }

    #[inline]
    fn get_or_insert_slot(&mut self, rule_id: u64) -> &mut RuleSlot {
        let slots = &mut self.record.slots;
        let index = slots.iter().position(|slot| slot.rule_id == rule_id).unwrap_or_else(|| {
            slots.push(RuleSlot { rule_id, ..RuleSlot::default() });
            slots.len() - 1
        });
        &mut slots[index]
    }
}

impl KeyState for &mut OpenRecord {
    fn now(&self) -> Timestamps {
        Timestamps { monotonic: self.record.written_at, unix_time: self.unix_time }
    }

    #[inline]
    fn apply(&mut self, rule: &Rule, action: RuleAction) -> RuleResult {
        let now = self.now();
        let slot = self.get_or_insert_slot(rule.id);
        let Some(result) =
            state::apply_action(&mut slot.fields, rule, now.get_rule_time(rule), action)
        else {
            self.is_damaged = true;
            return RuleResult { used: 0, wait: MAX_TIME_MICROS, reset_after: 0 };
        };
        let expires_at = now.unix_time + now.convert_to_micros(rule, result.reset_after);
        // A calendar window's expiry decreases only when the clock has stepped back.
        let is_shortened = rule.kind == Kind::Calendar && expires_at < slot.expires_at;
        slot.expires_at = expires_at;
        let is_applied = match action {
            RuleAction::Read { .. } => false,
            RuleAction::TryCharge { amount, .. } => amount > 0 && result.wait == 0,
            RuleAction::ForceCharge { .. } | RuleAction::Refund { .. } => true,
        };
        self.is_changed |= is_shortened || is_applied;
        result
    }

    fn reserve(&mut self, _rule: &Rule) -> Result<(), CapacityError> {
        Ok(())
    }

    fn blocked_until(&self) -> u64 {
        self.record.blocked_until
    }

    fn block_until(&mut self, until: u64) -> Result<(), CapacityError> {
        (self.record.blocked_until, self.is_changed) = (until, true);
        Ok(())
    }

    fn epoch(&self) -> u64 {
        self.record.epoch
    }

    fn was_reset_since(&self, epoch: u64) -> bool {
        self.record.epoch != epoch
    }

    fn reset(&mut self) -> bool {
        let had_state = self.is_damaged || self.finish() > self.unix_time;
        (self.record, self.is_changed, self.is_damaged) = (Record::default(), true, false);
        had_state
    }
}
