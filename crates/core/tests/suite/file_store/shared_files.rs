//! Other programs that delete, copy or open a store's files while it is in use.

use std::fs;

use rusqlite::Connection;

use super::{CHILD_ARGUMENT, StoreDirectory, run_child};
use crate::support::find_log_lines;

#[test]
fn connection_joins_the_new_file_after_the_directory_is_deleted() {
    let directory = StoreDirectory::new();
    let find_warnings = || find_log_lines(&format!("{:?} was deleted", directory.path()));
    assert!(find_warnings().is_empty());
    let old_worker = directory.open_limiter();
    old_worker.try_acquire("k").unwrap();
    fs::remove_dir_all(directory.path()).unwrap();

    let new_worker = directory.open_limiter();
    let workers = [&new_worker, &old_worker, &new_worker, &old_worker];
    assert_eq!(workers.map(|w| w.try_acquire("k").unwrap().allowed()), [true, true, false, false]);
    assert_eq!(find_warnings().len(), 1);
}

#[test]
#[cfg(target_os = "linux")]
fn wal_survives_another_connection_after_the_process_loses_its_posix_locks() {
    const NAME: &str = "file_store::shared_files::\
        wal_survives_another_connection_after_the_process_loses_its_posix_locks";
    if let Ok(path) = std::env::var(CHILD_ARGUMENT) {
        // On closing, the only connection to a database deletes its log.
        return Connection::open(path).unwrap().execute_batch("VACUUM INTO ':memory:'").unwrap();
    }
    let directory = StoreDirectory::new();
    let limiter = directory.open_limiter();
    limiter.try_acquire("k").unwrap();
    // Closing any descriptor of a file releases the process's POSIX locks on it.
    for entry in fs::read_dir(directory.path()).unwrap() {
        fs::read(entry.unwrap().path()).unwrap();
    }
    run_child(NAME, directory.database_path());
    assert!(directory.wal_path().exists());
    assert_eq!(limiter.try_acquire("k").unwrap().used(), 2);
    assert!(!directory.open_limiter().try_acquire("k").unwrap().allowed());
}
