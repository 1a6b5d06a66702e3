//! Timing and log assertions. Measured durations exclude the time that the machine stalled.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

use paceline::{Builder, Limiter};

use crate::support::{build_isolated_store, find_log_lines, ms, secs, wait_until};

pub const TIMEOUT: Duration = Duration::from_millis(500);
/// How long a call may exceed its timeout.
pub const MARGIN: Duration = Duration::from_millis(100);

static TEST_LOCK: RwLock<()> = RwLock::new(());

/// Held for the duration of each test.
pub struct TimedTestGuard {
    /// The intervals in which a sleeping thread was not scheduled on time.
    stalls: Arc<Mutex<Vec<Range<Instant>>>>,
    earlier_line_count: usize,
    _lock: Box<dyn std::any::Any>,
}

pub fn create_builder(url: &str, limit: &str, timeout: Duration) -> Builder {
    let store = build_isolated_store(url).timeout(timeout).build().unwrap();
    Limiter::builder(limit).name("api").store(store)
}

pub fn build_limiter(url: &str, limit: &str, timeout: Duration) -> Limiter {
    create_builder(url, limit, timeout).build().unwrap()
}

impl TimedTestGuard {
    /// For a test that mostly waits for its own servers, and so can overlap with others.
    pub fn acquire() -> Self {
        Self::new(Box::new(TEST_LOCK.read().unwrap_or_else(PoisonError::into_inner)))
    }

    /// For a test that forks, saturates the I/O thread or counts the process's resources.
    pub fn acquire_exclusive() -> Self {
        Self::new(Box::new(TEST_LOCK.write().unwrap_or_else(PoisonError::into_inner)))
    }

    fn new(_lock: Box<dyn std::any::Any>) -> Self {
        let stalls = Arc::new(Mutex::new(Vec::new()));
        let weak_stalls = Arc::downgrade(&stalls);
        std::thread::spawn(move || {
            let mut due_at = Instant::now();
            while let Some(stalls) = weak_stalls.upgrade() {
                let now = Instant::now();
                stalls.lock().unwrap().extend((now > due_at + ms(1)).then_some(due_at..now));
                due_at = now + ms(2);
                std::thread::sleep(ms(2));
            }
        });
        Self { stalls, earlier_line_count: find_log_lines("").len(), _lock }
    }

    /// The length of `interval`, less the stalls within it.
    pub fn measure_elapsed(&self, interval: &Range<Instant>) -> Duration {
        // Lets the monitor thread record a stall that has just ended.
        std::thread::sleep(ms(5));
        let overlap = |stall: &Range<Instant>| {
            stall.end.min(interval.end).saturating_duration_since(stall.start.max(interval.start))
        };
        let stalled = self.stalls.lock().unwrap().iter().map(overlap).sum();
        (interval.end - interval.start).saturating_sub(stalled)
    }

    #[track_caller]
    pub fn assert_completes_within<T>(&self, limit: Duration, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        let elapsed = self.measure_elapsed(&(start..Instant::now()));
        assert!(elapsed <= limit, "expected at most {limit:?}, took {elapsed:?}");
        result
    }

    /// Asserts that calls on keys of every cluster master succeed within two seconds.
    #[track_caller]
    pub fn assert_recovers(&self, limiter: &Limiter) {
        let succeeds =
            |key| limiter.try_acquire(format!("probe {key}")).is_ok_and(|d| !d.degraded());
        self.assert_completes_within(secs(2), || {
            wait_until("calls succeed", || (0..12).all(succeeds));
        });
    }

    /// The lines logged during this test that contain `substring`, such as a server's address.
    pub fn find_log_lines(&self, substring: &str) -> Vec<String> {
        let lines = find_log_lines("").into_iter().skip(self.earlier_line_count);
        lines.filter(|line| line.contains(substring)).collect()
    }

    /// Asserts that `address` has exactly one failure line, with `cause`, and one recovery line.
    #[track_caller]
    pub fn assert_one_outage_logged(&self, address: &str, cause: &str) {
        wait_until("the recovery is logged", || self.find_log_lines(address).len() >= 2);
        let lines = self.find_log_lines(address);
        let is_expected = matches!(&lines[..], [start, end]
            if start.contains("failed") && start.contains(cause) && end.contains("has recovered"));
        assert!(is_expected, "{lines:#?}");
    }
}
