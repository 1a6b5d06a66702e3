//! The store for the processes of one host. It runs the shared algorithms on rows of SQLite.

mod connection;
mod database;
mod error;
mod event_journal;
#[cfg(feature = "bindings")]
mod import;
mod inspector;
mod locks;
mod schema;
mod tables;
mod wal;

use std::sync::Arc;
use std::time::Instant;

use connection::MAX_RETRY_DELAY;
pub(crate) use connection::SqliteBackend;
use database::{Access, Transaction};
use error::{DatabaseError, DatabaseResult};
use tables::{SEPARATOR, build_key_prefix};

use super::backend::{Backend, EventRequest, KeyPage, SharingScope};
use super::inspector::Inspector;
use super::operation::{IoMode, Operation, StoreItem, StoreResponses};
use super::record::{self, Record, RowTransaction};
use crate::Result;
use crate::algorithm::event_log::{EventOperation, EventResult};
use crate::runtime::clock::Clock;
use crate::runtime::scheduler;

/// The keys of one prefix and limiter name.
#[derive(Clone)]
pub(crate) struct FileKeyspace {
    backend: Arc<SqliteBackend>,
    key_prefix: Vec<u8>,
}

#[cfg(feature = "bindings")]
impl FileKeyspace {
    pub(super) async fn import_row(&self, key: &str, row: &record::ImportedRow<'_>) -> Result<()> {
        self.backend.import_row(&self.key_prefix, key, row).await
    }
}

impl Backend for SqliteBackend {
    type Keyspace = FileKeyspace;

    fn get_sharing_scope(&self) -> SharingScope {
        SharingScope::Host
    }

    fn open_keyspace(self: &Arc<Self>, prefix: &str, name: &str) -> Arc<FileKeyspace> {
        let key_prefix = build_key_prefix(prefix, name);
        Arc::new(FileKeyspace { backend: Arc::clone(self), key_prefix })
    }

    async fn execute(
        &self,
        operation: &Operation,
        items: &[StoreItem<'_, FileKeyspace>],
        io_mode: IoMode,
    ) -> Result<StoreResponses> {
        let access =
            if matches!(operation, Operation::Peek) { Access::Read } else { Access::Write };
        self.transact(access, io_mode, |transaction| apply_operation(transaction, operation, items))
            .await
    }

    fn execute_detached(&self, operation: &Operation, item: StoreItem<'_, FileKeyspace>) {
        execute_or_defer(operation, item, Instant::now());
    }

    async fn execute_event_operation(
        &self,
        keyspace: &FileKeyspace,
        request: EventRequest<'_>,
        io_mode: IoMode,
    ) -> Result<EventResult> {
        let row_key = [&keyspace.key_prefix, request.key.as_bytes(), SEPARATOR].concat();
        let is_list = matches!(request.operation, EventOperation::List);
        let get_unix_time = || self.clock.unix_time();
        let work = |transaction: &mut Transaction<'_>| {
            let Transaction { tables, event_journal } = transaction;
            let result = event_journal.execute(tables, &row_key, &request, get_unix_time)?;
            if result.changed {
                let is_new_row = result.rule_results.iter().all(|usage| usage.used <= 1);
                transaction.sweep_occasionally(is_new_row, get_unix_time())?;
            }
            Ok(result)
        };
        self.transact(if is_list { Access::Read } else { Access::Write }, io_mode, work).await
    }

    async fn scan_keys(
        &self,
        keyspace: &FileKeyspace,
        cursor: &[u8],
        max_count: usize,
    ) -> Result<KeyPage> {
        let prefix = &keyspace.key_prefix;
        let (start, end) = ([prefix, cursor].concat(), [prefix, SEPARATOR].concat());
        let list_keys = |transaction: &mut Transaction<'_>| {
            transaction.tables.list_keys(&start, &end, max_count)
        };
        let row_keys = self.transact(Access::Read, IoMode::Async, list_keys).await?;
        let last_key = row_keys.last().filter(|_| row_keys.len() == max_count);
        // The row key of an event log ends with `SEPARATOR`, so it is not UTF-8.
        let keys = row_keys.iter().filter_map(|key| str::from_utf8(&key[prefix.len()..]).ok());
        Ok(KeyPage {
            keys: keys.map(String::from).collect(),
            // The least key above the last one.
            next_cursor: last_key.map(|key| [&key[prefix.len()..], &[0]].concat()),
        })
    }

    fn get_inspector(&self) -> Option<&dyn Inspector> {
        Some(self)
    }

    /// A deferred operation holds its keyspace, and reopens the connection if it needs to.
    fn close(&self) {
        self.close_connection();
    }
}

/// While the lock is held elsewhere, retries from the scheduler thread, which must not wait. A
/// forked child does not inherit the retry.
fn execute_or_defer(operation: &Operation, item: StoreItem<'_, FileKeyspace>, started_at: Instant) {
    let backend = &item.keyspace.backend;
    let result = backend.try_transact(Access::Write, IoMode::Async, |transaction| {
        apply_operation(transaction, operation, &[item])
    });
    if !matches!(result, Err(DatabaseError::Busy)) || started_at.elapsed() >= backend.timeout {
        // There is no caller to return an error to, and this logs it.
        let _ = backend.report_result(result, Access::Write);
        return;
    }
    let (operation, keyspace) = (operation.clone(), item.keyspace.clone());
    let (key, limit, params) = (item.key.to_owned(), item.limit.clone(), item.params);
    scheduler::schedule_once(MAX_RETRY_DELAY, move || {
        let item = StoreItem { keyspace: &keyspace, key: &key, limit: &limit, params };
        execute_or_defer(&operation, item, started_at);
    });
}

fn apply_operation(
    transaction: &mut Transaction<'_>,
    operation: &Operation,
    items: &[StoreItem<'_, FileKeyspace>],
) -> DatabaseResult<StoreResponses> {
    let build_row_key = |item: &StoreItem<'_, FileKeyspace>| {
        [&item.keyspace.key_prefix, item.key.as_bytes()].concat()
    };
    let mut rows = FileRows {
        transaction,
        clock: &items[0].keyspace.backend.clock,
        row_keys: items.iter().map(build_row_key).collect(),
        unix_time: 0,
        has_new_row: false,
    };
    record::execute_operation(&mut rows, &mut Vec::new(), operation, items)
}

/// The rows of one call, within a SQLite transaction.
struct FileRows<'a, 'd> {
    transaction: &'a mut Transaction<'d>,
    clock: &'a Clock,
    row_keys: Vec<Vec<u8>>,
    unix_time: u64,
    has_new_row: bool,
}

impl RowTransaction for FileRows<'_, '_> {
    type Error = DatabaseError;

    fn is_same_row(&self, first_index: usize, second_index: usize) -> bool {
        self.row_keys[first_index] == self.row_keys[second_index]
    }

    fn load_record(&mut self, item_index: usize, record: &mut Record) -> DatabaseResult<bool> {
        let stored = self.transaction.tables.load_value(&self.row_keys[item_index])?;
        let is_stored = stored.map(|stored| *record = stored).is_some();
        self.has_new_row |= !is_stored;
        Ok(is_stored)
    }

    fn get_unix_time(&mut self) -> u64 {
        self.unix_time = self.clock.unix_time();
        self.unix_time
    }

    fn save_record(
        &mut self,
        item_index: usize,
        record: &Record,
        expires_at: u64,
    ) -> DatabaseResult<()> {
        let row_key = &self.row_keys[item_index];
        self.transaction.tables.save_value(row_key, record, expires_at, self.unix_time)?;
        self.transaction.sweep_occasionally(self.has_new_row, self.unix_time)
    }
}
