//! Creates and validates the database file.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io;
use std::path::Path;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};

use super::error::{DatabaseError, DatabaseResult};
use crate::store::operation::generate_epoch;

pub(super) const DATABASE_NAME: &str = "paceline.sqlite";
pub(super) const WAL_NAME: &str = "paceline.sqlite-wal";
pub(super) const FORMAT_VERSION: i32 = 1;
/// Each commit writes whole pages, so small ones are faster.
pub(super) const PAGE_BYTES: usize = 1024;
/// "PACE".
const APPLICATION_ID: i32 = 0x5041_4345;

/// Connects to the database in `directory`, which is created if it does not exist.
pub(super) fn open_connection(directory: &Path) -> DatabaseResult<Connection> {
    let path = directory.join(DATABASE_NAME);
    if !path.try_exists()? {
        // The second check excludes a database that another process has just created.
        if directory.join(WAL_NAME).try_exists()? && !path.try_exists()? {
            let cause = format!("{DATABASE_NAME} is missing, but {WAL_NAME} exists");
            return Err(DatabaseError::Damaged(cause));
        }
        create_database(directory, &path)?;
    }
    // SQLite would treat an empty file as a new database, and delete its log.
    if fs::metadata(&path)?.len() == 0 {
        return Err(DatabaseError::Damaged(format!("{DATABASE_NAME} is empty")));
    }
    let connection = connect(&path)?;
    // Connections are closed before every fork, so closing must be fast.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    let read_pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
    match (read_pragma("application_id")?, read_pragma("user_version")?) {
        (APPLICATION_ID, FORMAT_VERSION) => Ok(connection),
        (APPLICATION_ID, version) => Err(DatabaseError::UnsupportedFormat(version)),
        _ => Err(DatabaseError::Damaged(format!("{DATABASE_NAME} is not a Paceline store"))),
    }
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    // The caller retries, so that an event loop does not block on a lock.
    connection.busy_timeout(std::time::Duration::ZERO)?;
    Ok(connection)
}

/// The file is linked into place complete, so one without its tables is damaged and never new.
fn create_database(directory: &Path, path: &Path) -> DatabaseResult<()> {
    let (mut directory_builder, mut options) = (DirBuilder::new(), OpenOptions::new());
    #[cfg(unix)]
    {
        std::os::unix::fs::DirBuilderExt::mode(&mut directory_builder, 0o700);
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    }
    directory_builder.recursive(true).create(directory)?;
    let temporary_path = directory.join(format!("draft-{:x}", generate_epoch()));
    options.write(true).create_new(true).open(&temporary_path)?;
    let initialize_and_link = || {
        connect(&temporary_path)?.execute_batch(&format!(
            "PRAGMA page_size = {PAGE_BYTES};
             BEGIN;
             PRAGMA application_id = {APPLICATION_ID};
             PRAGMA user_version = {FORMAT_VERSION};
             CREATE TABLE state (key BLOB PRIMARY KEY, keep_until INTEGER NOT NULL, value BLOB NOT NULL) WITHOUT ROWID;
             CREATE TABLE sweep (last_key BLOB NOT NULL);
             INSERT INTO sweep VALUES (x'');
             COMMIT;
             PRAGMA journal_mode = WAL;"
        ))?;
        match fs::hard_link(&temporary_path, path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error.into()),
            _ => Ok(()),
        }
    };
    let result = initialize_and_link();
    fs::remove_file(&temporary_path)?;
    result
}
