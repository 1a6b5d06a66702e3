//! Converts a memory store's state to rows.

use super::key_record::{Record, RuleSlot};
use super::state::EncodedState;
use crate::algorithm::event_log::EventLogState;
use crate::algorithm::{FixedWindow, HitGroup, RuleAction, SlidingWindow, TokenBucket};
use crate::limit::{Kind, Rule};
use crate::runtime::clock::Timestamps;
use crate::store::memory::ExportedState;
use crate::store::operation::generate_epoch;

pub(in crate::store) enum ImportedRow<'a> {
    /// With its expiry in Unix time.
    Record(&'a Record, u64),
    EventLog(&'a EventLogState),
}

/// Collects the states of one key.
pub(in crate::store) struct RecordBuilder {
    record: Record,
    expires_at: u64,
}

impl RecordBuilder {
    pub fn new(unix_time: u64) -> Self {
        let record = Record { written_at: unix_time, epoch: generate_epoch(), ..Record::default() };
        Self { record, expires_at: 0 }
    }

    /// `state` is on the memory store's monotonic clock, and a new record's time is Unix time.
    pub fn add_state(&mut self, now: Timestamps, state: &ExportedState<'_>) {
        let convert_time = |time: u64| (time + now.unix_time).saturating_sub(now.monotonic);
        match *state {
            ExportedState::Bucket(rule, bucket) => {
                let charged_at = convert_time(bucket.charged_at);
                self.add_slot(rule, now.unix_time, TokenBucket { charged_at, ..bucket });
            }
            ExportedState::Window(rule, window) => {
                let is_calendar = rule.kind == Kind::Calendar;
                let end = if is_calendar { window.end } else { convert_time(window.end) };
                self.add_slot(rule, now.unix_time, FixedWindow { end, ..window });
            }
            ExportedState::Sliding(rule, window) => {
                let convert_group = |group: HitGroup| HitGroup {
                    timestamp: convert_time(group.timestamp),
                    ..group
                };
                let mut converted = SlidingWindow::default();
                converted.assign(window.groups().map(convert_group), window.debt());
                self.add_slot(rule, now.unix_time, converted);
            }
            ExportedState::BlockedUntil(time) => {
                self.record.blocked_until = convert_time(time);
                self.expires_at = self.expires_at.max(self.record.blocked_until);
            }
            ExportedState::Events(_) => {}
        }
    }

    fn add_slot(&mut self, rule: &Rule, unix_time: u64, mut state: impl EncodedState) {
        let now = Timestamps { monotonic: unix_time, unix_time };
        let result = state.apply(rule, now.get_rule_time(rule), RuleAction::Read { demand: 0 });
        if result.used > 0 {
            let expires_at = unix_time + now.convert_to_micros(rule, result.reset_after);
            let mut slot = RuleSlot { rule_id: rule.id, expires_at, fields: Vec::new() };
            state.encode(&mut slot.fields);
            self.record.slots.push(slot);
            self.expires_at = self.expires_at.max(expires_at);
        }
    }

    pub fn get_row(&self) -> ImportedRow<'_> {
        ImportedRow::Record(&self.record, self.expires_at)
    }
}
