//! Receives a supervisor's usage, where pool storage runs on the file store.

use super::connection::SqliteBackend;
use super::database::{Access, Transaction};
use super::tables::SEPARATOR;
use crate::error::Result;
use crate::store::operation::IoMode;
use crate::store::record::ImportedRow;

impl SqliteBackend {
    /// Stores `row` unless the key has a row of that kind that has not expired.
    pub(super) async fn import_row(
        &self,
        key_prefix: &[u8],
        key: &str,
        row: &ImportedRow<'_>,
    ) -> Result<()> {
        let suffix = if matches!(row, ImportedRow::EventLog(_)) { SEPARATOR } else { &[] };
        let row_key = [key_prefix, key.as_bytes(), suffix].concat();
        let work = |Transaction { tables, .. }: &mut Transaction<'_>| {
            let (now, sql) = (self.clock.unix_time(), "SELECT keep_until FROM state WHERE key = ?");
            let stored_expiry: Option<i64> = tables.query_row(sql, [&row_key], |row| row.get(0))?;
            match *row {
                _ if stored_expiry > Some(now as i64) => Ok(0),
                ImportedRow::Record(record, expires_at) => {
                    tables.save_value(&row_key, record, expires_at, now)
                }
                ImportedRow::EventLog(state) => {
                    tables.save_value(&row_key, state, state.get_expiry(), now)
                }
            }
        };
        self.transact(Access::Write, IoMode::Blocking, work).await.map(drop)
    }
}
