//! Recorded limits and raw records, for the `paceline` command.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_lite::future::block_on;

use super::connection::SqliteBackend;
use super::database::{Access, Transaction};
use super::error::DatabaseResult;
use super::tables::{SEPARATOR, build_key_prefix};
use crate::error::Result;
use crate::store::inspector::{Finding, Inspector, StoredRule};
use crate::store::operation::IoMode;
use crate::store::record::Record;

const ROWS_PER_PAGE: usize = 64;

/// The last byte is not UTF-8, so no limiter's key has this row.
fn build_limit_row_key(prefix: &str, name: &str) -> Vec<u8> {
    [&build_key_prefix(prefix, name)[..], &[0xfe]].concat()
}

impl SqliteBackend {
    fn read_blocking<T>(
        &self,
        work: impl Fn(&mut Transaction<'_>) -> DatabaseResult<T>,
    ) -> Result<T> {
        block_on(self.transact(Access::Read, IoMode::Blocking, work))
    }
}

impl Inspector for SqliteBackend {
    fn record_limit(&self, prefix: &str, name: &str, text: &str, ttl: Duration) -> bool {
        let (row_key, now) = (build_limit_row_key(prefix, name), self.clock.unix_time());
        let expires_at = now + ttl.as_micros() as u64;
        let work = |transaction: &mut Transaction<'_>| {
            transaction.tables.save_value(&row_key, &(expires_at, text), expires_at, now)
        };
        self.try_transact(Access::Write, IoMode::Async, work).is_ok()
    }

    fn load_limit(&self, prefix: &str, name: &str) -> Result<Option<String>> {
        let row_key = build_limit_row_key(prefix, name);
        let stored: Option<(u64, String)> =
            self.read_blocking(|transaction| transaction.tables.load_value(&row_key))?;
        Ok(stored.filter(|stored| stored.0 > self.clock.unix_time()).map(|(_, text)| text))
    }

    /// Rows are sorted by name, so this skips the rest of a name after its first limiter row.
    fn list_names(&self, prefix: &str, _on_progress: &dyn Fn(u64)) -> Result<BTreeSet<String>> {
        let mut start = [prefix.as_bytes(), SEPARATOR].concat();
        let (end, mut names) = ([&start, SEPARATOR].concat(), BTreeSet::new());
        loop {
            let row_keys = self.read_blocking(|transaction| {
                transaction.tables.list_keys(&start, &end, ROWS_PER_PAGE)
            })?;
            let Some(last_key) = row_keys.last() else { return Ok(names) };
            // An event log's row key has a third separator.
            let name = row_keys.iter().find_map(|row_key| {
                match row_key.split(|byte| SEPARATOR == [*byte]).collect::<Vec<_>>()[..] {
                    [_, name, _] => str::from_utf8(name).ok(),
                    _ => None,
                }
            });
            start = match name {
                Some(name) => [&build_key_prefix(prefix, name), SEPARATOR, SEPARATOR].concat(),
                None => [&last_key[..], &[0]].concat(),
            };
            names.extend(name.map(String::from));
        }
    }

    fn read_rules(
        &self,
        prefix: &str,
        name: &str,
        keys: &[String],
    ) -> Result<Vec<Vec<StoredRule>>> {
        let key_prefix = build_key_prefix(prefix, name);
        self.read_blocking(|transaction| {
            let read_key = |key: &String| {
                let row_key = [&key_prefix, key.as_bytes()].concat();
                Ok(transaction
                    .tables
                    .load_value::<Record>(&row_key)?
                    .unwrap_or_default()
                    .list_rules())
            };
            keys.iter().map(read_key).collect()
        })
    }

    fn exists(&self) -> bool {
        // A missing permission gives its own error at the first call.
        self.directory.join(super::schema::DATABASE_NAME).try_exists().unwrap_or(true)
    }

    fn diagnose(&self, _prefix: &str) -> Result<Vec<Finding>> {
        let sql = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        let used_bytes: Option<i64> = self
            .read_blocking(|transaction| transaction.tables.query_row(sql, [], |row| row.get(0)))?;
        Ok(vec![
            Finding::new(
                "topology",
                format!("SQLite in {:?}, one writer at a time", self.directory),
            ),
            Finding::new("eviction", "none: a full store refuses new keys"),
            Finding::new("persistence", "on disk; a power loss can undo the latest calls"),
            Finding::new("capacity", format!("{} bytes in use", used_bytes.unwrap_or(0))),
        ])
    }
}
