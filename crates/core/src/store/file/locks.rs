//! Locks that other code in the process cannot release by accident.
//!
//! SQLite uses POSIX record locks, which a process loses when it closes any descriptor of the file.
//! A backup through a second copy of SQLite, such as Python's `sqlite3`, does that. The locks here
//! belong to an open file description instead.

#[cfg(unix)]
use std::fs::File;
use std::fs::Metadata;
use std::io;
use std::path::Path;

/// A file's device and inode. Zero on Windows, where an open file cannot be replaced.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct FileId(u64, u64);

impl From<&Metadata> for FileId {
    fn from(_metadata: &Metadata) -> Self {
        #[cfg(unix)]
        {
            use std::os::unix::fs::MetadataExt;
            Self(_metadata.dev(), _metadata.ino())
        }
        #[cfg(not(unix))]
        Self::default()
    }
}

/// The locks of one connection.
pub(super) struct ConnectionLocks {
    /// Locked with `flock` during each write transaction.
    #[cfg(unix)]
    directory: File,
    #[cfg(target_os = "linux")]
    _presence: std::sync::Arc<presence::PresenceLocks>,
}

pub(super) struct WriteLock<'a>(#[cfg_attr(not(unix), expect(dead_code))] &'a ConnectionLocks);

impl ConnectionLocks {
    /// The connection must already have read from the database.
    pub fn acquire(_directory: &Path) -> io::Result<Self> {
        Ok(Self {
            #[cfg(unix)]
            directory: File::open(_directory)?,
            #[cfg(target_os = "linux")]
            _presence: presence::acquire(_directory)?,
        })
    }

    /// Fails with `WouldBlock` if another connection is writing.
    pub fn try_lock_for_write(&self) -> io::Result<WriteLock<'_>> {
        #[cfg(unix)]
        self.directory.try_lock()?;
        Ok(WriteLock(self))
    }
}

#[cfg(unix)]
impl Drop for WriteLock<'_> {
    fn drop(&mut self) {
        // Unlocking a valid descriptor cannot fail.
        let _ = self.0.directory.unlock();
    }
}

/// Duplicates the two read locks that an idle connection holds. Without them, another connection
/// concludes that it is the only one, and deletes the log or truncates the shared index.
#[cfg(target_os = "linux")]
mod presence {
    use std::fs::{self, File};
    use std::io;
    use std::os::fd::AsRawFd;
    use std::path::Path;
    use std::sync::{Arc, Mutex, Weak};

    use super::FileId;
    use crate::runtime::sync::lock;
    use crate::store::file::schema::DATABASE_NAME;

    /// SQLite's `SHARED_FIRST` and `SHARED_SIZE`, in the database file.
    const SHARED_RANGE: (libc::off_t, libc::off_t) = (0x4000_0002, 510);
    /// SQLite's `UNIX_SHM_DMS`, in the `-shm` file.
    const INDEX_IN_USE_RANGE: (libc::off_t, libc::off_t) = (128, 1);

    pub(super) struct PresenceLocks(#[expect(dead_code, reason = "closing unlocks")] [File; 2]);

    /// Connections to one database share the descriptors, because closing one connection's would
    /// release the POSIX locks of the others.
    pub(super) fn acquire(directory: &Path) -> io::Result<Arc<PresenceLocks>> {
        static HELD: Mutex<Vec<(FileId, Weak<PresenceLocks>)>> = Mutex::new(Vec::new());
        let index_path = directory.join(format!("{DATABASE_NAME}-shm"));
        let index_id = FileId::from(&fs::metadata(&index_path)?);
        let mut held = lock(&HELD);
        held.retain(|(_, locks)| locks.strong_count() > 0);
        let mut candidates = held.iter().filter(|(id, _)| *id == index_id);
        if let Some(locks) = candidates.find_map(|(_, locks)| locks.upgrade()) {
            return Ok(locks);
        }
        let locks = Arc::new(PresenceLocks([
            open_with_read_lock(&directory.join(DATABASE_NAME), SHARED_RANGE)?,
            open_with_read_lock(&index_path, INDEX_IN_USE_RANGE)?,
        ]));
        held.push((index_id, Arc::downgrade(&locks)));
        Ok(locks)
    }

    fn open_with_read_lock(path: &Path, range: (libc::off_t, libc::off_t)) -> io::Result<File> {
        let file = File::open(path)?;
        // SAFETY: all zeros is a valid `flock`.
        let mut request: libc::flock = unsafe { std::mem::zeroed() };
        request.l_type = libc::F_RDLCK as _;
        (request.l_start, request.l_len) = range;
        // SAFETY: the descriptor is open, and `request` outlives the call.
        if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &request) } == 0 {
            return Ok(file);
        }
        match io::Error::last_os_error() {
            // The kernel has no such locks, as in some sandboxes.
            error if error.raw_os_error() == Some(libc::EINVAL) => Ok(file),
            error => Err(error),
        }
    }
}
