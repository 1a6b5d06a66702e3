//! Reads out a keyspace, so that its usage can be moved to another store.

use super::keyspace::MemoryKeyspace;
use super::packed_state::UnpackedState;
use super::rule_table::RuleTable;
use crate::algorithm::event_log::EventLogState;
use crate::algorithm::{FixedWindow, SlidingWindow, TokenBucket};
use crate::limit::Rule;
use crate::runtime::clock::Timestamps;
use crate::runtime::sync::lock;

/// One part of a key's state. Times are monotonic, except in calendar windows and events.
pub(crate) enum ExportedState<'a> {
    Bucket(&'a Rule, TokenBucket),
    Window(&'a Rule, FixedWindow),
    Sliding(&'a Rule, &'a SlidingWindow),
    BlockedUntil(u64),
    Events(&'a EventLogState),
}

impl MemoryKeyspace {
    /// Calls `visit` with each stored key, the current time and each part of the key's state that
    /// has not expired. `visit` runs under a shard's lock, so it must not use a memory store.
    pub fn export_state(&self, visit: &mut dyn FnMut(&str, Timestamps, ExportedState<'_>)) {
        for shard in self.iter_shards() {
            let shard = &mut *lock(shard);
            let now = self.read_clocks(shard, true);
            shard.sweep_event_logs(0..usize::MAX, now.unix_time, &self.budget);
            for table in shard.tables.iter_mut() {
                table.sweep(0..usize::MAX, now, &self.budget);
                let RuleTable { rule, states, .. } = table;
                for (key, state) in states.iter() {
                    state.with_unpacked(rule, |state| {
                        let state = match state {
                            UnpackedState::Sliding(window) => ExportedState::Sliding(rule, window),
                            UnpackedState::Bucket(bucket) => ExportedState::Bucket(rule, *bucket),
                            UnpackedState::Window(window) => ExportedState::Window(rule, *window),
                        };
                        visit(&key.to_text(), now, state);
                    });
                }
            }
            for (key, metadata) in shard.metadata.iter() {
                if metadata.blocked_until > now.monotonic {
                    visit(&key.to_text(), now, ExportedState::BlockedUntil(metadata.blocked_until));
                }
            }
            for (key, log) in shard.event_logs.iter() {
                visit(&key.to_text(), now, ExportedState::Events(log));
            }
        }
    }
}
