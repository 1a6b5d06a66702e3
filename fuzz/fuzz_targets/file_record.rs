//! Damaged records of the file store that have a valid checksum.

#![no_main]

use std::sync::LazyLock;

use paceline::{Limiter, Store};
use paceline_fuzz::RecordDamage;
use rusqlite::Connection;
use tempfile::TempDir;

static DIRECTORY: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

fn get_url() -> String {
    format!("file://{}", DIRECTORY.path().display())
}

fn open_connection() -> Connection {
    // The first call creates the file.
    let limiter = Limiter::builder("1/s").name("api").store(Store::open(&get_url()).unwrap());
    limiter.build().unwrap().peek("").unwrap();
    let database = Connection::open(DIRECTORY.path().join("paceline.sqlite")).unwrap();
    database.execute_batch("PRAGMA synchronous = OFF").unwrap();
    database
}

thread_local!(static DATABASE: Connection = open_connection());

fn rewrite_records(database: &Connection, damage: &RecordDamage) {
    let mut rows =
        database.prepare("SELECT key, substr(value, 1, length(value) - 4) FROM state").unwrap();
    let rows = rows.query_map([], |row| Ok((row.get(0)?, row.get(1)?))).unwrap();
    let (keys, mut values): (Vec<Vec<u8>>, Vec<Vec<u8>>) = rows.map(Result::unwrap).unzip();
    damage.edit_values(&mut values);
    for (key, mut value) in keys.into_iter().zip(values) {
        value.extend(crc32fast::hash(&value).to_le_bytes());
        database.execute("UPDATE state SET value = ? WHERE key = ?", (value, key)).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(|damage: RecordDamage| DATABASE.with(|database| {
    database.execute("DELETE FROM state", []).unwrap();
    damage.check_store(&get_url(), || rewrite_records(database, &damage));
}));
