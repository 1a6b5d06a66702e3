//! The statements on the `state` and `sweep` tables.

use rusqlite::types::ValueRef;
use rusqlite::{Connection, OptionalExtension, Params, Row};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::DatabaseResult;
use crate::store::record::DamagedRecord;

/// Joins the parts of a row's key. UTF-8 never has this byte.
pub(super) const SEPARATOR: &[u8] = &[0xff];

/// The start of every row key of one prefix and limiter name.
pub(super) fn build_key_prefix(prefix: &str, name: &str) -> Vec<u8> {
    [prefix.as_bytes(), SEPARATOR, name.as_bytes(), SEPARATOR].concat()
}

pub(super) struct Tables(pub Connection);

impl Tables {
    pub fn execute(&self, sql: &str, params: impl Params) -> DatabaseResult<()> {
        self.0.prepare_cached(sql)?.execute(params)?;
        Ok(())
    }

    pub fn query_row<T>(
        &self,
        sql: &str,
        params: impl Params,
        convert: impl FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    ) -> DatabaseResult<Option<T>> {
        Ok(self.0.prepare_cached(sql)?.query_row(params, convert).optional()?)
    }

    pub fn load_value<T: DeserializeOwned>(&self, key: &[u8]) -> DatabaseResult<Option<T>> {
        let sql = "SELECT value FROM state WHERE key = ?";
        let value = self.query_row(sql, [key], |row| Ok(verify_and_decode(row.get_ref(0)?)))?;
        Ok(value.transpose()?)
    }

    /// Stores `value` until `expires_at`, or deletes the row if that Unix time has passed. Returns
    /// the stored length.
    pub fn save_value(
        &self,
        key: &[u8],
        value: &impl Serialize,
        expires_at: u64,
        unix_time: u64,
    ) -> DatabaseResult<usize> {
        if expires_at <= unix_time {
            return self.execute("DELETE FROM state WHERE key = ?", [key]).map(|()| 0);
        }
        let bytes = encode_with_checksum(value);
        let sql = "INSERT INTO state VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET keep_until = ?2, value = ?3";
        self.execute(sql, (key, expires_at as i64, &bytes)).map(|()| bytes.len())
    }

    /// The first `max_count` keys from `start` up to and excluding `end`.
    pub fn list_keys(
        &self,
        start: &[u8],
        end: &[u8],
        max_count: usize,
    ) -> DatabaseResult<Vec<Vec<u8>>> {
        let sql = "SELECT key FROM state WHERE key >= ? AND key < ? ORDER BY key LIMIT ?";
        let mut statement = self.0.prepare_cached(sql)?;
        let keys = statement.query_map((start, end, max_count as i64), |row| row.get(0))?;
        Ok(keys.collect::<Result<_, _>>()?)
    }

    /// Deletes the expired among the next `row_count` rows. All processes share one cursor.
    pub fn sweep(&self, row_count: u32, unix_time: u64) -> DatabaseResult<()> {
        let sql = "SELECT key FROM state WHERE key > (SELECT last_key FROM sweep) ORDER BY key LIMIT 1 OFFSET ?";
        let last_key: Option<Vec<u8>> = self.query_row(sql, [row_count], |row| row.get(0))?;
        // Every key starts with UTF-8, which has no 0xff.
        let sql = "DELETE FROM state WHERE key > (SELECT last_key FROM sweep) AND key <= coalesce(?, x'ff') AND keep_until <= ?";
        self.execute(sql, (&last_key, unix_time as i64))?;
        self.execute("UPDATE sweep SET last_key = coalesce(?, x'')", [last_key])
    }
}

/// postcard followed by its CRC-32, since SQLite does not verify the contents of its pages.
pub(super) fn encode_with_checksum(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(value, Vec::with_capacity(128))
        .expect("stored types have no sequence of unknown length");
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

pub(super) fn verify_and_decode<T: DeserializeOwned>(
    value: ValueRef<'_>,
) -> Result<T, DamagedRecord> {
    let parts = value.as_blob().ok().and_then(<[u8]>::split_last_chunk);
    let verified =
        parts.filter(|(bytes, checksum)| crc32fast::hash(bytes).to_le_bytes() == **checksum);
    verified.and_then(|(bytes, _)| postcard::from_bytes(bytes).ok()).ok_or(DamagedRecord)
}
