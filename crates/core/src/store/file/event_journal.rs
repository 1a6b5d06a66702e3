//! Event logs. A key's events are one row of `state`, called its snapshot here.
//!
//! Rewriting a snapshot takes time in proportion to its length. So additions to a long one are
//! appended to a journal, which is merged into it periodically, and the decoded state is cached.
//!
//! Version 0.1.0 reads only the snapshot. Triggers record its writes, after which the journal is
//! bypassed for an hour, and abort one that could exceed the limit together with the journal.

use ahash::AHashMap;
use serde::{Deserialize, Serialize};

use super::error::DatabaseResult;
use super::tables::{Tables, encode_with_checksum, verify_and_decode};
use crate::Limit;
use crate::algorithm::MAX_TIME_MICROS;
use crate::algorithm::event_log::{
    EventListConfig, EventLogState, EventOperation, EventResult, get_counting_lists,
};
use crate::store::backend::EventRequest;
use crate::store::operation::generate_epoch;
use crate::store::record::DamagedRecord;

/// A shorter snapshot has no journal.
const MIN_SNAPSHOT_BYTES: usize = 8 << 10;
const MAX_JOURNAL_ENTRIES: i64 = 128;
const MAX_CACHE_BYTES: usize = 16 << 20;
const BYPASS_MICROS: i64 = 3_600_000_000;

const TABLES: &str = "
    CREATE TABLE event_log (
        key BLOB PRIMARY KEY,
        snapshot_id INTEGER NOT NULL,
        keep_until INTEGER NOT NULL,
        bypass_until INTEGER NOT NULL,
        has_foreign_write INTEGER NOT NULL DEFAULT 0,
        foreign_writes_left INTEGER,
        guard_until INTEGER NOT NULL DEFAULT 0
    ) WITHOUT ROWID;
    CREATE TABLE event_journal (
        key BLOB, sequence INTEGER, value BLOB NOT NULL, PRIMARY KEY (key, sequence)
    ) WITHOUT ROWID;
    CREATE TRIGGER event_log_delete AFTER DELETE ON event_log BEGIN
        DELETE FROM event_journal WHERE key = old.key;
    END;
    CREATE TRIGGER state_delete AFTER DELETE ON state BEGIN
        UPDATE event_log SET snapshot_id = random() WHERE key = old.key;
    END;";

/// This version deletes the `event_log` row before it writes a snapshot, so only other writers
/// match. `guard_until` is the `keep_until` of an event added when the journal's have all expired.
const WRITE_TRIGGER: &str = "ON state WHEN substr(new.key, -1) = x'ff' BEGIN
        SELECT raise(ABORT, 'the event log has events that only Paceline 0.2 can read: upgrade')
            FROM event_log
            WHERE key = new.key AND foreign_writes_left <= 0 AND new.keep_until < guard_until;
        UPDATE event_log
            SET snapshot_id = random(), has_foreign_write = 1,
                foreign_writes_left = foreign_writes_left - 1
            WHERE key = new.key;
    END;";

/// A row of `event_log`.
struct JournalHeader {
    /// Changes whenever the snapshot does.
    snapshot_id: i64,
    bypass_until: i64,
    has_foreign_write: bool,
}

/// An added event. It is stored with postcard, so the order of these fields is part of the format.
#[derive(Serialize, Deserialize)]
struct JournalEntry {
    id: String,
    timestamp: u64,
    /// The kind and TTL of the overall list, and then of the event's own.
    lists: Vec<(String, u64)>,
}

/// A snapshot with the first `entry_count` entries of its journal applied.
struct LoadedLog {
    state: EventLogState,
    snapshot_id: i64,
    entry_count: i64,
}

pub(super) struct EventJournal {
    /// The tables are created with the first long snapshot, since triggers slow every write.
    has_tables: bool,
    cache: AHashMap<Vec<u8>, (LoadedLog, usize)>,
    cached_bytes: usize,
    max_cache_bytes: usize,
}

impl EventJournal {
    pub fn new(max_store_bytes: usize) -> Self {
        let max_cache_bytes = max_store_bytes.min(MAX_CACHE_BYTES);
        Self { has_tables: false, cache: AHashMap::new(), cached_bytes: 0, max_cache_bytes }
    }

    /// Call this when a transaction is rolled back.
    pub fn clear_cache(&mut self) {
        *self = Self::new(self.max_cache_bytes);
    }

    /// Applies `request` to the event log in row `key`.
    pub fn execute(
        &mut self,
        tables: &Tables,
        key: &[u8],
        request: &EventRequest<'_>,
        get_unix_time: impl FnOnce() -> u64,
    ) -> DatabaseResult<EventResult> {
        let header = self.load_header(tables, key)?;
        let mut log = self.load_snapshot(tables, key, header.as_ref())?;
        let now = get_unix_time();
        if header.is_some() {
            log.state.enable_id_index();
            log.replay_journal(tables, key, now)?;
        }
        let is_add = matches!(request.operation, EventOperation::Add { .. });
        // `Add` clamps the timestamps of events that were added before the clock stepped back.
        let is_clamped = is_add && log.state.has_events_after(now);
        let result = log.state.apply(request.list_configs, now, &request.operation);
        let has_foreign_write = header.as_ref().is_some_and(|header| header.has_foreign_write);
        let bypass_until = match &header {
            Some(_) if has_foreign_write => now as i64 + BYPASS_MICROS,
            header => header.as_ref().map_or(0, |header| header.bypass_until),
        };
        let mut has_journal = header.is_some();
        let must_merge = is_clamped || is_add && has_foreign_write;
        if result.changed || must_merge {
            let can_append = has_journal && !must_merge && bypass_until <= now as i64;
            if !(can_append && log.try_append(tables, key, request, &result, now)?) {
                has_journal = self.save_snapshot(tables, key, &mut log, bypass_until, now)?;
            }
        }
        if has_journal {
            self.cache_log(key, log);
        }
        Ok(result)
    }

    pub fn sweep(&mut self, tables: &Tables, unix_time: u64) -> DatabaseResult<()> {
        if self.detect_tables(tables)? {
            tables.execute("DELETE FROM event_log WHERE keep_until <= ?", [unix_time as i64])?;
        }
        Ok(())
    }

    fn detect_tables(&mut self, tables: &Tables) -> DatabaseResult<bool> {
        let sql = "SELECT 1 FROM sqlite_schema WHERE name = 'event_log'";
        self.has_tables = self.has_tables || tables.query_row(sql, [], |_| Ok(()))?.is_some();
        Ok(self.has_tables)
    }

    fn load_header(
        &mut self,
        tables: &Tables,
        key: &[u8],
    ) -> DatabaseResult<Option<JournalHeader>> {
        if !self.detect_tables(tables)? {
            return Ok(None);
        }
        let sql =
            "SELECT snapshot_id, bypass_until, has_foreign_write FROM event_log WHERE key = ?";
        tables.query_row(sql, [key], |row| {
            let (snapshot_id, bypass_until, has_foreign_write) = row.try_into()?;
            Ok(JournalHeader { snapshot_id, bypass_until, has_foreign_write })
        })
    }

    /// Removes the log from the cache, or else decodes it.
    fn load_snapshot(
        &mut self,
        tables: &Tables,
        key: &[u8],
        header: Option<&JournalHeader>,
    ) -> DatabaseResult<LoadedLog> {
        let snapshot_id = header.map(|header| header.snapshot_id);
        if let Some((log, bytes)) = self.cache.remove(key) {
            self.cached_bytes -= bytes;
            if Some(log.snapshot_id) == snapshot_id {
                return Ok(log);
            }
        }
        let state: EventLogState = tables.load_value(key)?.unwrap_or_default();
        if !state.is_valid() {
            return Err(DamagedRecord.into());
        }
        Ok(LoadedLog { state, snapshot_id: snapshot_id.unwrap_or(0), entry_count: 0 })
    }

    /// Empties the journal. Returns whether the snapshot is long enough to have one.
    fn save_snapshot(
        &mut self,
        tables: &Tables,
        key: &[u8],
        log: &mut LoadedLog,
        bypass_until: i64,
        now: u64,
    ) -> DatabaseResult<bool> {
        if self.has_tables {
            tables.execute("DELETE FROM event_log WHERE key = ?", [key])?;
        }
        let expires_at = log.state.get_expiry();
        if tables.save_value(key, &log.state, expires_at, now)? < MIN_SNAPSHOT_BYTES {
            return Ok(false);
        }
        if !std::mem::replace(&mut self.has_tables, true) {
            tables.0.execute_batch(&format!(
                "{TABLES}
                 CREATE TRIGGER state_insert AFTER INSERT {WRITE_TRIGGER}
                 CREATE TRIGGER state_update AFTER UPDATE {WRITE_TRIGGER}"
            ))?;
        }
        (log.snapshot_id, log.entry_count) = (generate_epoch() as i64, 0);
        let sql = "INSERT INTO event_log (key, snapshot_id, keep_until, bypass_until) VALUES (?, ?, ?, ?)";
        tables.execute(sql, (key, log.snapshot_id, expires_at as i64, bypass_until))?;
        Ok(true)
    }

    fn cache_log(&mut self, key: &[u8], log: LoadedLog) {
        let bytes = key.len() + log.state.heap_bytes();
        if self.cached_bytes + bytes > self.max_cache_bytes {
            self.cache.clear();
            self.cached_bytes = 0;
        }
        self.cached_bytes += bytes;
        self.cache.insert(key.to_vec(), (log, bytes));
    }
}

impl LoadedLog {
    fn replay_journal(&mut self, tables: &Tables, key: &[u8], now: u64) -> DatabaseResult<()> {
        let sql =
            "SELECT value FROM event_journal WHERE key = ? AND sequence >= ? ORDER BY sequence";
        let mut statement = tables.0.prepare_cached(sql)?;
        let mut rows = statement.query((key, self.entry_count))?;
        while let Some(row) = rows.next()? {
            let JournalEntry { id, timestamp, lists } = verify_and_decode(row.get_ref(0)?)?;
            if !(1..=2).contains(&lists.len())
                || lists.iter().any(|list| list.1.max(timestamp) > MAX_TIME_MICROS)
            {
                return Err(DamagedRecord.into());
            }
            // The event was admitted when it was appended, so no rule applies now.
            let to_config = |(kind, ttl)| EventListConfig { kind, limit: Limit::unlimited(), ttl };
            let configs: Vec<_> = lists.into_iter().map(to_config).collect();
            let list_index = configs.len() - 1;
            // `now` is earlier than the event if the clock has stepped back.
            let operation = EventOperation::Add { id, list_index, timestamp: Some(timestamp) };
            self.state.apply(&configs, now.max(timestamp), &operation);
            self.entry_count += 1;
        }
        Ok(())
    }

    /// Returns false if the change needs a snapshot.
    fn try_append(
        &mut self,
        tables: &Tables,
        key: &[u8],
        request: &EventRequest<'_>,
        result: &EventResult,
        now: u64,
    ) -> DatabaseResult<bool> {
        let EventOperation::Add { id, list_index, timestamp } = &request.operation else {
            return Ok(false);
        };
        let configs = get_counting_lists(request.list_configs, *list_index);
        let rules = configs.clone().flat_map(|config| config.limit.rules());
        let usages = rules.zip(&result.rule_results);
        let remaining = usages.map(|(rule, usage)| rule.count.saturating_sub(usage.used)).min();
        // With a complete snapshot, version 0.1.0 refuses at the limit rather than fails.
        if self.entry_count >= MAX_JOURNAL_ENTRIES || remaining == Some(0) {
            return Ok(false);
        }
        let entry = JournalEntry {
            id: id.clone(),
            timestamp: timestamp.unwrap_or(now).min(now),
            lists: configs.map(|config| (config.kind.clone(), config.ttl)).collect(),
        };
        let sql = "INSERT INTO event_journal VALUES (?, ?, ?)";
        tables.execute(sql, (key, self.entry_count, encode_with_checksum(&entry)))?;
        self.entry_count += 1;
        let expires_at = self.state.get_expiry();
        let max_ttl = request.list_configs.iter().map(|config| config.ttl).max().unwrap_or(0);
        let sql = "UPDATE event_log SET keep_until = ?2, guard_until = ?3,
                       foreign_writes_left = coalesce(min(foreign_writes_left - 1, ?4), ?4)
                   WHERE key = ?1";
        let remaining = remaining.map_or(i64::MAX, |remaining| remaining as i64);
        tables.execute(sql, (key, expires_at as i64, (expires_at + max_ttl) as i64, remaining))?;
        Ok(true)
    }
}
