//! Why a transaction failed.

use std::io;
use std::path::Path;

use rusqlite::ErrorCode;

use crate::store::record::DamagedRecord;
use crate::store::transaction::CapacityError;

pub(super) type DatabaseResult<T> = Result<T, DatabaseError>;

#[derive(Debug)]
pub(super) enum DatabaseError {
    /// Another connection holds the write lock.
    Busy,
    Full,
    Damaged(String),
    UnsupportedFormat(i32),
    NotADirectory,
    Io(io::Error),
    Sqlite(rusqlite::Error),
}

impl DatabaseError {
    /// SQLite reports every failure to open a file as `CannotOpen`. This finds a shortage of
    /// descriptors by opening as many as a connection needs.
    pub fn diagnose_cannot_open(self, directory: &Path) -> Self {
        let Self::Sqlite(error) = &self else { return self };
        if cfg!(unix) && error.sqlite_error_code() == Some(ErrorCode::CannotOpen) {
            let probes: io::Result<Vec<_>> =
                (0..6).map(|_| std::fs::File::open(directory)).collect();
            return probes.err().map_or(self, Self::Io);
        }
        self
    }
}

pub(super) fn is_permission_error(error: &rusqlite::Error) -> bool {
    use ErrorCode::{CannotOpen, PermissionDenied, ReadOnly};
    matches!(error.sqlite_error_code(), Some(ReadOnly | CannotOpen | PermissionDenied))
}

impl From<rusqlite::Error> for DatabaseError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy | ErrorCode::FileLockingProtocolFailed) => Self::Busy,
            Some(ErrorCode::DiskFull) => Self::Full,
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                Self::Damaged(error.to_string())
            }
            _ => Self::Sqlite(error),
        }
    }
}

impl From<io::Error> for DatabaseError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::WouldBlock => Self::Busy,
            io::ErrorKind::StorageFull => Self::Full,
            io::ErrorKind::AlreadyExists | io::ErrorKind::NotADirectory => Self::NotADirectory,
            _ => Self::Io(error),
        }
    }
}

impl From<DamagedRecord> for DatabaseError {
    fn from(_: DamagedRecord) -> Self {
        Self::Damaged("a key's record cannot be read".into())
    }
}

impl From<CapacityError> for DatabaseError {
    fn from(_: CapacityError) -> Self {
        Self::Full
    }
}
