//! One open connection and its transactions.
//!
//! With write-ahead logging and `synchronous=NORMAL`, a commit survives the death of its process,
//! and power loss can undo recent commits but cannot damage the file.

use std::path::Path;

use super::error::{DatabaseError, DatabaseResult};
use super::event_journal::EventJournal;
use super::locks::ConnectionLocks;
use super::schema::{self, PAGE_BYTES};
use super::tables::Tables;
use super::wal::{self, WriteAheadLog};
use crate::store::operation::generate_epoch;

/// One new key in this many sweeps four times as many rows, which keeps expired rows under a third.
const SWEEP_ODDS: u64 = 32;
/// How many rows are swept before a write that found the store full is retried.
const FULL_STORE_SWEEP_ROWS: u32 = 4096;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    /// SQLite upgrades the transaction if it does write.
    Read,
    Write,
}

/// The view of the database within a transaction.
pub(super) struct Transaction<'d> {
    pub tables: &'d Tables,
    pub event_journal: &'d mut EventJournal,
}

impl Transaction<'_> {
    /// Call this after a write. It is random, so that short-lived processes also sweep.
    pub fn sweep_occasionally(&mut self, is_new_row: bool, unix_time: u64) -> DatabaseResult<()> {
        if generate_epoch().is_multiple_of(if is_new_row { SWEEP_ODDS } else { SWEEP_ODDS * 32 }) {
            self.sweep(SWEEP_ODDS as u32 * 4, unix_time)?;
        }
        Ok(())
    }

    fn sweep(&mut self, row_count: u32, unix_time: u64) -> DatabaseResult<()> {
        self.tables.sweep(row_count, unix_time)?;
        self.event_journal.sweep(self.tables, unix_time)
    }
}

pub(super) struct Database {
    tables: Tables,
    /// Dropped after the connection.
    locks: ConnectionLocks,
    wal: WriteAheadLog,
    event_journal: EventJournal,
}

impl Database {
    pub fn open(directory: &Path, max_bytes: usize) -> DatabaseResult<Self> {
        let connection = schema::open_connection(directory)?;
        let locks = ConnectionLocks::acquire(directory)?;
        let wal = WriteAheadLog::configure(&connection, directory, max_bytes)?;
        let max_page_count = (max_bytes / PAGE_BYTES).min(u32::MAX as usize - 1);
        connection.set_prepared_statement_cache_capacity(32);
        connection.execute_batch(&format!(
            "PRAGMA synchronous = NORMAL; PRAGMA max_page_count = {max_page_count};"
        ))?;
        let event_journal = EventJournal::new(max_bytes);
        Ok(Self { tables: Tables(connection), locks, wal, event_journal })
    }

    /// Runs `work` in one transaction. `None`, with nothing done, if the files have been deleted
    /// or replaced.
    pub fn transact<T>(
        &mut self,
        access: Access,
        get_unix_time: impl Fn() -> u64,
        work: impl Fn(&mut Transaction<'_>) -> DatabaseResult<T>,
    ) -> DatabaseResult<Option<T>> {
        let Some(wal_length) = self.wal.get_length()? else { return Ok(None) };
        if access == Access::Write {
            ignore_full(self.wal.checkpoint_if_long(wal_length, &self.tables.0, &self.locks))?;
        }
        let result = match self.run_transaction(access, &work) {
            Err(DatabaseError::Full) => {
                self.reclaim_space(get_unix_time())?;
                self.run_transaction(access, &work)
            }
            result => result,
        };
        result.map(Some)
    }

    fn reclaim_space(&mut self, unix_time: u64) -> DatabaseResult<()> {
        // A checkpoint flushes to disk, so it is skipped when the cause is `max_bytes`.
        if self.wal.is_disk_full() {
            wal::checkpoint(&self.tables.0, &self.locks, "TRUNCATE")?;
        }
        self.run_transaction(Access::Write, |transaction| {
            transaction.sweep(FULL_STORE_SWEEP_ROWS, unix_time)
        })
    }

    fn run_transaction<T>(
        &mut self,
        access: Access,
        work: impl FnOnce(&mut Transaction<'_>) -> DatabaseResult<T>,
    ) -> DatabaseResult<T> {
        let (tables, is_write) = (&self.tables, access == Access::Write);
        let _write_lock = is_write.then(|| self.locks.try_lock_for_write()).transpose()?;
        tables.execute(if is_write { "BEGIN IMMEDIATE" } else { "BEGIN" }, [])?;
        let result = work(&mut Transaction { tables, event_journal: &mut self.event_journal })
            .and_then(|value| tables.execute("COMMIT", []).map(|()| value));
        if result.is_err() {
            self.event_journal.clear_cache();
        }
        if !tables.0.is_autocommit() {
            tables.execute("ROLLBACK", [])?;
        }
        result
    }
}

/// A checkpoint that finds no space must not stop a write that needs none.
fn ignore_full(result: DatabaseResult<()>) -> DatabaseResult<()> {
    match result {
        Err(DatabaseError::Full) => Ok(()),
        result => result,
    }
}
