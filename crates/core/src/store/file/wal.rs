//! Bounds the write-ahead log, and detects its replacement.
//!
//! SQLite checkpoints after a commit and restarts the log at the next write, which a process that
//! makes one call never reaches. So the checkpoint is made before a write instead.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use rusqlite::Connection;

use super::error::DatabaseResult;
use super::locks::{ConnectionLocks, FileId};
use super::schema::WAL_NAME;

/// Each checkpoint flushes to disk, so a long log is faster.
const MAX_WAL_BYTES: u64 = 16 << 20;
/// A connection that is the only one reads the whole log when it opens. So its first write resets
/// a log that is longer than this.
const MIN_WAL_BYTES: u64 = 128 << 10;

pub(super) struct WriteAheadLog {
    path: PathBuf,
    id: FileId,
    max_bytes: u64,
    has_written: bool,
}

impl WriteAheadLog {
    pub fn configure(
        connection: &Connection,
        directory: &Path,
        max_store_bytes: usize,
    ) -> DatabaseResult<Self> {
        let path = directory.join(WAL_NAME);
        let metadata = fs::metadata(&path)?;
        let disk_bytes = get_available_bytes(directory).saturating_add(metadata.len());
        let max_bytes =
            (max_store_bytes as u64 / 2).min(disk_bytes / 8).clamp(MIN_WAL_BYTES, MAX_WAL_BYTES);
        // A restart truncates the file to the limit, so it is longer only while the log is.
        connection.execute_batch(&format!(
            "PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {max_bytes};"
        ))?;
        Ok(Self { path, id: FileId::from(&metadata), max_bytes, has_written: false })
    }

    /// The file's length, or `None` if its path no longer names the file that is open.
    pub fn get_length(&self) -> io::Result<Option<u64>> {
        match fs::metadata(&self.path) {
            Ok(metadata) => Ok((FileId::from(&metadata) == self.id).then_some(metadata.len())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn is_disk_full(&self) -> bool {
        self.path.parent().is_some_and(|directory| get_available_bytes(directory) < MIN_WAL_BYTES)
    }

    /// Call this before each write, with the result of [`get_length`](Self::get_length).
    pub fn checkpoint_if_long(
        &mut self,
        length: u64,
        connection: &Connection,
        locks: &ConnectionLocks,
    ) -> DatabaseResult<()> {
        if length > self.max_bytes {
            checkpoint(connection, locks, "PASSIVE")?;
        } else if !self.has_written && length > MIN_WAL_BYTES {
            checkpoint(connection, locks, "TRUNCATE")?;
        }
        self.has_written = true;
        Ok(())
    }
}

/// Copies the log into the database, as far as readers allow. `mode` is that of `wal_checkpoint`.
pub(super) fn checkpoint(
    connection: &Connection,
    locks: &ConnectionLocks,
    mode: &str,
) -> DatabaseResult<()> {
    let run = |mode: &str| {
        connection.query_row(&format!("PRAGMA wal_checkpoint({mode})"), [], |row| row.get(0))
    };
    // The first pass does the slow flush while others write. The second copies what they wrote,
    // since the log restarts only when all of it has been copied.
    let is_running_elsewhere: bool = run("PASSIVE")?;
    if !is_running_elsewhere {
        let _write_lock = locks.try_lock_for_write()?;
        run(mode)?;
    }
    Ok(())
}

/// The free space of the file system that has `directory`, or `u64::MAX` if it is unknown.
fn get_available_bytes(_directory: &Path) -> u64 {
    #[cfg(unix)]
    if let Ok(directory) = fs::File::open(_directory) {
        use std::os::fd::AsRawFd;
        // SAFETY: all zeros is a valid `statvfs`.
        let mut stats: libc::statvfs = unsafe { std::mem::zeroed() };
        // SAFETY: the descriptor is open, and `stats` outlives the call.
        if unsafe { libc::fstatvfs(directory.as_raw_fd(), &mut stats) } == 0 {
            #[allow(clippy::unnecessary_cast, reason = "the types vary by platform")]
            return (stats.f_bavail as u64).saturating_mul(stats.f_frsize as u64);
        }
    }
    u64::MAX
}
