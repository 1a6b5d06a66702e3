//! A process's use of a segment: opening it, noticing its deletion, waiting for its locks, and
//! reporting its failures.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;

use super::error::{SegmentError, SegmentResult, Structure};
use super::rebuild::sweep_segment;
use super::segment::{Segment, SegmentLocation};
use crate::error::{Error, Result};
use crate::runtime::clock::{Clock, Timer};
use crate::runtime::log::{Level, LogThrottle, log};
use crate::runtime::scheduler;
use crate::store::backend::StoreSettings;
use crate::store::memory::compute_default_max_bytes;
use crate::store::operation::IoMode;

const MIN_BACKOFF: Duration = Duration::from_micros(20);
pub(super) const MAX_BACKOFF: Duration = Duration::from_millis(2);
/// The lock timeout of a call that follows a lock timeout, until the stalled lock is released.
const STALLED_LOCK_TIMEOUT: Duration = Duration::from_millis(10);
/// How often a call verifies that the file still exists, and how often the sweeper runs.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A smaller segment is swept only as its regions fill, and so starts no thread.
const SWEEPER_THRESHOLD_BYTES: usize = 1 << 20;

type LocateSegment = Box<dyn Fn() -> io::Result<SegmentLocation> + Send + Sync>;

pub(super) struct Attachment {
    /// Names the store in messages.
    description: String,
    locate_segment: LocateSegment,
    pub clock: Clock,
    pub timeout: Duration,
    max_bytes: usize,
    segment: ArcSwapOption<Segment>,
    /// The coarse time of the last [`check_segment`](Self::check_segment).
    checked_at: AtomicU64,
    /// The shards that the last lock timeout waited for, as a mask. Zero once they are free.
    stalled_shards: AtomicU64,
    has_sweeper: AtomicBool,
    warnings: LogThrottle,
    weak_self: Weak<Self>,
}

impl Attachment {
    pub fn new(
        settings: &StoreSettings,
        description: String,
        locate_segment: LocateSegment,
    ) -> Arc<Self> {
        Arc::new_cyclic(|weak_self| Self {
            description,
            locate_segment,
            clock: settings.clock.clone(),
            timeout: settings.timeout,
            max_bytes: settings.max_bytes.unwrap_or_else(compute_default_max_bytes),
            segment: ArcSwapOption::empty(),
            checked_at: 0.into(),
            stalled_shards: 0.into(),
            has_sweeper: false.into(),
            warnings: LogThrottle::new(1, Duration::from_secs(60)),
            weak_self: weak_self.clone(),
        })
    }

    pub fn get_used_bytes(&self) -> usize {
        self.segment.load().as_ref().map_or(0, |segment| segment.get_used_bytes())
    }

    pub fn locate_file(&self) -> io::Result<PathBuf> {
        match &*self.segment.load() {
            Some(segment) => Ok(segment.path.clone()),
            None => (self.locate_segment)().map(|location| location.path),
        }
    }

    /// Runs `work` once. `None` means that a lock was busy, and nothing was changed.
    #[inline]
    pub fn try_run<T>(&self, work: impl FnOnce(&Segment) -> SegmentResult<T>) -> Option<Result<T>> {
        match self.attempt(work) {
            Ok(value) => Some(Ok(value)),
            Err(SegmentError::Busy(_)) => None,
            Err(error) => Some(Err(self.report_error(error))),
        }
    }

    /// Runs `work` once, and reports a busy lock as a timeout.
    pub fn run_last_attempt<T>(
        &self,
        work: impl FnOnce(&Segment) -> SegmentResult<T>,
    ) -> Result<T> {
        self.attempt(work).map_err(|error| self.report_error(error))
    }

    /// Repeats `work` until no lock is busy. Each attempt is atomic and runs on the caller's
    /// thread, so a dropped future has done all of its work or none.
    pub async fn run<T>(
        &self,
        io_mode: IoMode,
        work: impl Fn(&Segment) -> SegmentResult<T>,
    ) -> Result<T> {
        let (mut backoff, mut started_at) = (MIN_BACKOFF, None);
        loop {
            let shard_index = match self.attempt(&work) {
                Err(SegmentError::Busy(shard_index)) => shard_index,
                result => return result.map_err(|error| self.report_error(error)),
            };
            let timeout = match self.stalled_shards.load(Ordering::Relaxed) >> shard_index & 1 {
                0 => self.timeout,
                _ => self.timeout.min(STALLED_LOCK_TIMEOUT),
            };
            // The deadline is tested before a last attempt, in case this process was the one paused.
            let started_at = *started_at.get_or_insert_with(Instant::now);
            if started_at.elapsed() >= timeout {
                return self.run_last_attempt(work);
            }
            match io_mode {
                IoMode::Blocking => std::thread::sleep(backoff),
                _ => Timer::at(Instant::now() + backoff).await,
            }
            backoff = MAX_BACKOFF.min(backoff * 2);
        }
    }

    #[inline]
    pub fn attempt<T>(&self, work: impl FnOnce(&Segment) -> SegmentResult<T>) -> SegmentResult<T> {
        let now = self.clock.coarse_monotonic();
        let elapsed = now.wrapping_sub(self.checked_at.load(Ordering::Relaxed));
        let (loaded, checked) = (self.segment.load(), std::cell::OnceCell::new());
        let segment = match &*loaded {
            Some(segment) if elapsed < CHECK_INTERVAL.as_micros() as u64 => segment,
            _ => {
                let segment = self.check_segment(now)?;
                checked.get_or_init(|| segment)
            }
        };
        if self.stalled_shards.load(Ordering::Relaxed) != 0 {
            self.clear_stalled_shards(segment);
        }
        match work(segment) {
            Err(SegmentError::DescriptorClosed) => {
                self.open_segment(Some(segment))?;
                Err(SegmentError::Busy(0))
            }
            result => result,
        }
    }

    /// Returns the segment, after opening it if it is not open or has been deleted.
    #[cold]
    fn check_segment(&self, now: u64) -> SegmentResult<Arc<Segment>> {
        self.checked_at.store(now, Ordering::Relaxed);
        let segment = match self.segment.load_full() {
            None => self.open_segment(None)?,
            Some(segment) if segment.is_attached() => segment,
            // The old mapping still limits the processes that have it, which is better than none.
            Some(segment) => self.open_segment(Some(&segment)).unwrap_or_else(|error| {
                self.report_error(error);
                segment
            }),
        };
        if self.has_sweeper.load(Ordering::Relaxed) {
            scheduler::ensure_started();
        } else if segment.get_used_bytes() > SWEEPER_THRESHOLD_BYTES {
            self.start_sweeper();
        }
        Ok(segment)
    }

    fn open_segment(&self, previous: Option<&Arc<Segment>>) -> SegmentResult<Arc<Segment>> {
        let segment = Arc::new(Segment::open((self.locate_segment)()?, self.max_bytes)?);
        self.segment.store(Some(segment.clone()));
        if previous.is_some_and(|previous| !previous.is_same_file(&segment)) {
            let Self { description, .. } = self;
            let path = &segment.path;
            log(
                Level::Warning,
                &format!(
                    "{description} was deleted while in use, with its usage: now using {path:?}"
                ),
            );
        }
        Ok(segment)
    }

    #[cold]
    fn clear_stalled_shards(&self, segment: &Segment) {
        let stalled_shards = self.stalled_shards.load(Ordering::Relaxed);
        for index in (0..segment.shard_count).filter(|index| stalled_shards >> index & 1 == 1) {
            if segment.get_shard_control(index).get_mutex().try_lock(segment.mutex_type).is_ok()
                && self.stalled_shards.fetch_and(!(1 << index), Ordering::Relaxed) == 1 << index
            {
                log(Level::Info, &format!("{} has recovered", self.description));
            }
        }
    }

    fn start_sweeper(&self) {
        if self.has_sweeper.swap(true, Ordering::Relaxed) {
            return;
        }
        let weak_self = self.weak_self.clone();
        scheduler::schedule_periodic(CHECK_INTERVAL, move || {
            let Some(attachment) = weak_self.upgrade() else { return false };
            if let Some(segment) = attachment.segment.load_full() {
                sweep_segment(&segment, || attachment.clock.unix_time(), false);
            }
            true
        });
    }

    /// Builds the caller's error, and logs it at a bounded rate.
    #[cold]
    fn report_error(&self, error: SegmentError) -> Error {
        let location = self.locate_file().map_or("its file".into(), |path| format!("{path:?}"));
        let cause = match &error {
            SegmentError::Busy(shard_index) => {
                self.stalled_shards.fetch_or(1 << shard_index, Ordering::Relaxed);
                format!("another process has held its lock for over timeout={:?}", self.timeout)
            }
            SegmentError::MaxBytesReached | SegmentError::RegionFull => format!(
                "it is full of live keys at max_bytes={}: raise max_bytes, or use Redis",
                self.max_bytes
            ),
            SegmentError::FileSystemFull => {
                format!("the file system of {location} is full: enlarge it, or free space on it")
            }
            SegmentError::Damaged(Structure::Record) => {
                format!("{location} is damaged (a key's record cannot be read): reset the key")
            }
            SegmentError::Damaged(structure) => format!(
                "{location} is damaged (invalid {}): remove it to start with no usage",
                format!("{structure:?}").to_lowercase()
            ),
            SegmentError::DescriptorClosed => format!("the descriptor of {location} was closed"),
            SegmentError::Io(source) => source.to_string(),
        };
        let message = format!("{} failed: {cause}", self.description);
        self.warnings.warn(&message);
        match error {
            SegmentError::Io(source) => Error::store(message).with_source(source),
            _ => Error::store(message),
        }
    }
}
