//! A store's connection: opening it, waiting for the write lock, and closing it before `fork`.

use std::any::Any;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, TryLockError};
use std::time::{Duration, Instant};

use super::database::{Access, Database, Transaction};
use super::error::{DatabaseError, DatabaseResult, is_permission_error};
use super::schema::FORMAT_VERSION;
use crate::runtime::clock::{Clock, Timer};
use crate::runtime::fork::{ForkStage, register_fork_hook};
use crate::runtime::log::{Level, LogThrottle, log};
use crate::runtime::sync::lock;
use crate::store::backend::{DEFAULT_MAX_BYTES, StoreSettings};
use crate::store::operation::IoMode;
use crate::{Error, Result};

const MIN_RETRY_DELAY: Duration = Duration::from_micros(50);
pub(super) const MAX_RETRY_DELAY: Duration = Duration::from_millis(2);
/// How long a call waits for the lock after an earlier call has timed out.
const STALLED_LOCK_TIMEOUT: Duration = Duration::from_millis(10);

type DatabaseSlot = Arc<Mutex<Option<Database>>>;

/// Read-locked during every use of SQLite, and write-locked across `fork`.
static FORK_LOCK: RwLock<()> = RwLock::new(());
static SLOTS: Mutex<Vec<DatabaseSlot>> = Mutex::new(Vec::new());

fn exclude_fork() -> RwLockReadGuard<'static, ()> {
    FORK_LOCK.read().unwrap_or_else(PoisonError::into_inner)
}

/// A child can neither use an inherited SQLite connection nor open another beside it. So all are
/// closed first, and each process reopens its own on demand.
fn close_all_connections() -> Box<dyn Any> {
    let guard = FORK_LOCK.write().unwrap_or_else(PoisonError::into_inner);
    lock(&SLOTS).iter().for_each(|slot| *lock(slot) = None);
    Box::new(guard)
}

pub(crate) struct SqliteBackend {
    pub(super) directory: PathBuf,
    pub(super) timeout: Duration,
    max_bytes: usize,
    pub(super) clock: Clock,
    database: DatabaseSlot,
    is_failing: AtomicBool,
    full_warnings: LogThrottle,
}

impl SqliteBackend {
    pub fn open(settings: &StoreSettings) -> Result<Arc<Self>> {
        let url = &settings.url;
        let has_suffix = !url[url::Position::AfterPath..].is_empty();
        let directory =
            url.to_file_path().ok().filter(|path| path.parent().is_some() && !has_suffix);
        let directory = directory.ok_or_else(|| {
            Error::config(format!(
                "bad store URL {url}: the path must be a directory for this store alone, with any \"?\" or \"#\" percent-encoded"
            ))
        })?;
        register_fork_hook(ForkStage::FileStore, close_all_connections);
        let database = DatabaseSlot::default();
        let _guard = exclude_fork();
        lock(&SLOTS).push(Arc::clone(&database));
        Ok(Arc::new(Self {
            directory,
            timeout: settings.timeout,
            max_bytes: settings.max_bytes.unwrap_or(DEFAULT_MAX_BYTES),
            clock: settings.clock.clone(),
            database,
            is_failing: false.into(),
            full_warnings: LogThrottle::new(1, Duration::from_secs(60)),
        }))
    }

    /// A later transaction opens a new connection.
    pub(super) fn close_connection(&self) {
        let _guard = exclude_fork();
        *lock(&self.database) = None;
    }

    /// Runs `work` in a transaction once the lock is free. Each attempt runs to completion on the
    /// caller's thread, so a dropped future has done all of its work or none.
    pub(super) async fn transact<T>(
        &self,
        access: Access,
        io_mode: IoMode,
        work: impl Fn(&mut Transaction<'_>) -> DatabaseResult<T>,
    ) -> Result<T> {
        let (mut delay, mut started_at) = (MIN_RETRY_DELAY, None);
        loop {
            match self.try_transact(access, io_mode, &work) {
                Err(DatabaseError::Busy) => {}
                result => return self.report_result(result, access),
            }
            let timeout = match self.is_failing.load(Ordering::Relaxed) {
                true => self.timeout.min(STALLED_LOCK_TIMEOUT),
                false => self.timeout,
            };
            if started_at.get_or_insert_with(Instant::now).elapsed() >= timeout {
                return self.report_result(Err(DatabaseError::Busy), access);
            }
            match io_mode {
                IoMode::Blocking => std::thread::sleep(delay),
                _ => Timer::at(Instant::now() + delay).await,
            }
            delay = MAX_RETRY_DELAY.min(delay * 2);
        }
    }

    /// One attempt of [`transact`](Self::transact).
    pub(super) fn try_transact<T>(
        &self,
        access: Access,
        io_mode: IoMode,
        work: impl Fn(&mut Transaction<'_>) -> DatabaseResult<T>,
    ) -> DatabaseResult<T> {
        let (result, was_replaced) = {
            let _guard = exclude_fork();
            let mut slot = match self.database.try_lock() {
                Ok(slot) => slot,
                Err(TryLockError::WouldBlock) if io_mode == IoMode::Blocking => {
                    lock(&self.database)
                }
                Err(TryLockError::WouldBlock) => return Err(DatabaseError::Busy),
                Err(TryLockError::Poisoned(slot)) => slot.into_inner(),
            };
            match self.transact_in_slot(&mut slot, access, &work).transpose() {
                Some(result) => (result, false),
                None => {
                    let result = self.transact_in_slot(&mut slot, access, &work);
                    (result.and_then(|value| value.ok_or(DatabaseError::Busy)), true)
                }
            }
        };
        if was_replaced {
            let directory = &self.directory;
            let message = format!(
                "the file store at {directory:?} was deleted or replaced while in use: reopening it"
            );
            log(Level::Warning, &message);
        }
        result.map_err(|error| error.diagnose_cannot_open(&self.directory))
    }

    fn transact_in_slot<T>(
        &self,
        slot: &mut Option<Database>,
        access: Access,
        work: impl Fn(&mut Transaction<'_>) -> DatabaseResult<T>,
    ) -> DatabaseResult<Option<T>> {
        // Taken out of the slot, so that a panic in `work` closes the connection.
        let mut database =
            slot.take().map_or_else(|| Database::open(&self.directory, self.max_bytes), Ok)?;
        let result = database.transact(access, || self.clock.unix_time(), work);
        // After any other error the file is reopened, in case it has been repaired.
        if matches!(result, Ok(Some(_)) | Err(DatabaseError::Busy | DatabaseError::Full)) {
            *slot = Some(database);
        }
        result
    }

    /// Converts an error, and logs the start and the end of a series of failures.
    pub(super) fn report_result<T>(&self, result: DatabaseResult<T>, access: Access) -> Result<T> {
        let is_full = matches!(result, Err(DatabaseError::Full));
        let result = result.map_err(|error| self.convert_error(error));
        match &result {
            // A full store still serves its existing keys, so no success marks a recovery.
            Err(error) if is_full => self.full_warnings.warn(&error.to_string()),
            Err(error) if !self.is_failing.swap(true, Ordering::Relaxed) => {
                log(Level::Warning, &error.to_string());
            }
            Ok(_)
                if access == Access::Write
                    && self.is_failing.load(Ordering::Relaxed)
                    && self.is_failing.swap(false, Ordering::Relaxed) =>
            {
                log(Level::Info, &format!("the file store at {:?} has recovered", self.directory));
            }
            _ => {}
        }
        result
    }

    fn convert_error(&self, error: DatabaseError) -> Error {
        let create_error = |cause: &dyn std::fmt::Display| {
            Error::store(format!("the file store at {:?} failed: {cause}", self.directory))
        };
        let cause = match error {
            DatabaseError::Busy => {
                format!(
                    "another process has held its lock for longer than timeout={:?}",
                    self.timeout
                )
            }
            DatabaseError::Full => {
                format!("the disk is full, or the store has reached max_bytes={}", self.max_bytes)
            }
            DatabaseError::Damaged(cause) => format!(
                "it is damaged ({cause}): restore the directory, or remove it to start with no usage"
            ),
            DatabaseError::UnsupportedFormat(version) => format!(
                "its format is version {version}, and this release reads {FORMAT_VERSION}: upgrade Paceline"
            ),
            DatabaseError::NotADirectory => "the path is not a directory".into(),
            DatabaseError::Io(error) => return create_error(&error).with_source(error),
            DatabaseError::Sqlite(error) if is_permission_error(&error) => {
                let hint = "this user needs write permission on the directory and its files";
                return create_error(&format!("{error}: {hint}")).with_source(error);
            }
            DatabaseError::Sqlite(error) => return create_error(&error).with_source(error),
        };
        create_error(&cause)
    }
}

impl Drop for SqliteBackend {
    fn drop(&mut self) {
        let _guard = exclude_fork();
        *lock(&self.database) = None;
        lock(&SLOTS).retain(|slot| !Arc::ptr_eq(slot, &self.database));
    }
}
