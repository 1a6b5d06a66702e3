//! A clock that tests advance.

use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Mutex, MutexGuard};

use super::timer::Timer;
use super::timestamps::to_micros;
use crate::error::{Error, Result};
use crate::limit::MAX_TIME_MICROS;

/// How often a sleep yields before it advances the clock, so that concurrent sleeps can register.
const MAX_YIELDS: u32 = 8;
/// How long a sleep waits for an earlier one to advance the clock. Its event loop may be stopped.
const LEADER_TIMEOUT: Duration = Duration::from_millis(100);

/// A clock for tests. It moves on [`advance`](Self::advance), and a wait advances it to the
/// earliest deadline.
///
/// It counts microseconds and runs from 1970 to 2112. Clones share one time.
#[derive(Clone)]
pub struct ManualClock(Arc<ClockState>);

struct ClockState {
    monotonic: AtomicU64,
    unix_time: AtomicU64,
    sleepers: Mutex<Sleepers>,
}

#[derive(Default)]
struct Sleepers {
    /// By deadline and sequence number: the waker, and whether the sleep advances the clock.
    by_deadline: BTreeMap<(u64, u64), (Waker, bool)>,
    /// The store calls in flight. Sleeps do not advance the clock while there are any.
    pause_count: usize,
    /// Incremented on every change. It also provides the sequence numbers.
    version: u64,
}

fn build_range_error(parameter: &str, value: impl fmt::Debug) -> Error {
    Error::config(format!(
        "{parameter} is {value:?}, but a manual clock runs from 1970 to 2112: check the unit"
    ))
}

impl ManualClock {
    /// A clock that reads `start`.
    pub fn new(start: SystemTime) -> Result<Self> {
        let unix_time =
            start.duration_since(SystemTime::UNIX_EPOCH).map_or(MAX_TIME_MICROS, to_micros);
        if unix_time == MAX_TIME_MICROS {
            return Err(build_range_error("start", start));
        }
        let sleepers = Mutex::default();
        Ok(Self(Arc::new(ClockState {
            monotonic: AtomicU64::new(0),
            unix_time: unix_time.into(),
            sleepers,
        })))
    }

    /// The current time.
    pub fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.unix_time())
    }

    /// Advances the clock by `duration`.
    pub fn advance(&self, duration: Duration) -> Result<()> {
        let sleepers = self.0.sleepers.lock();
        if self.unix_time().max(self.monotonic()) + to_micros(duration) >= MAX_TIME_MICROS {
            return Err(build_range_error("duration", duration));
        }
        self.advance_locked(sleepers, to_micros(duration));
        Ok(())
    }

    /// Sets the clock back, as an operator or a time server might.
    pub fn step_back(&self, duration: Duration) -> Result<()> {
        let subtract = |unix_time: u64| unix_time.checked_sub(to_micros(duration));
        let stepped = self.0.unix_time.fetch_update(Ordering::SeqCst, Ordering::SeqCst, subtract);
        stepped.map(drop).map_err(|_| build_range_error("duration", duration))
    }

    #[inline]
    pub(crate) fn monotonic(&self) -> u64 {
        self.0.monotonic.load(Ordering::SeqCst)
    }

    pub(crate) fn unix_time(&self) -> u64 {
        self.0.unix_time.load(Ordering::SeqCst)
    }

    fn advance_locked(&self, mut sleepers: MutexGuard<'_, Sleepers>, duration: u64) {
        self.0.unix_time.fetch_add(duration, Ordering::SeqCst);
        let now = self.0.monotonic.fetch_add(duration, Ordering::SeqCst) + duration;
        sleepers.version += 1;
        let due = sleepers.by_deadline.range(..=(now, u64::MAX));
        let wakers: Vec<_> = due.map(|(_, (waker, _))| waker.clone()).collect();
        drop(sleepers);
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Applies a change that may let the earliest sleep advance the clock.
    fn update_sleepers(&self, update: impl FnOnce(&mut Sleepers)) {
        let mut sleepers = self.0.sleepers.lock();
        update(&mut sleepers);
        sleepers.version += 1;
        let leader = sleepers.find_leader().map(|(_, waker)| waker.clone());
        drop(sleepers);
        leader.into_iter().for_each(Waker::wake);
    }

    /// Stops sleeps from advancing the clock until the guard is dropped.
    #[cfg(feature = "redis")]
    pub(crate) fn pause(&self) -> PauseGuard<'_> {
        self.0.sleepers.lock().pause_count += 1;
        PauseGuard(self)
    }

    pub(super) fn sleep_until(&self, deadline: u64, advances_clock: bool) -> Sleep<'_> {
        let mut sleepers = self.0.sleepers.lock();
        sleepers.version += 1;
        let position = (deadline, sleepers.version);
        Sleep {
            clock: self,
            position,
            advances_clock,
            observed_version: 0,
            yield_count: 0,
            leader_timer: None,
        }
    }
}

impl Sleepers {
    fn find_leader(&self) -> Option<(&(u64, u64), &Waker)> {
        self.by_deadline
            .iter()
            .find(|(_, sleeper)| sleeper.1)
            .map(|(position, sleeper)| (position, &sleeper.0))
    }
}

#[cfg(feature = "redis")]
pub(crate) struct PauseGuard<'a>(&'a ManualClock);

#[cfg(feature = "redis")]
impl Drop for PauseGuard<'_> {
    fn drop(&mut self) {
        self.0.update_sleepers(|sleepers| sleepers.pause_count -= 1);
    }
}

pub(super) struct Sleep<'a> {
    clock: &'a ManualClock,
    position: (u64, u64),
    advances_clock: bool,
    observed_version: u64,
    yield_count: u32,
    leader_timer: Option<Timer>,
}

impl Future for Sleep<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let clock = self.clock;
        let mut sleepers = clock.0.sleepers.lock();
        let now = clock.monotonic();
        if now >= self.position.0 {
            return Poll::Ready(());
        }
        sleepers.by_deadline.insert(self.position, (context.waker().clone(), self.advances_clock));
        if !self.advances_clock {
            return Poll::Pending;
        }
        if self.observed_version != sleepers.version {
            (self.observed_version, self.yield_count, self.leader_timer) =
                (sleepers.version, 0, None);
        }
        let is_leader = sleepers.pause_count == 0
            && sleepers.find_leader().is_some_and(|leader| *leader.0 == self.position);
        if is_leader {
            self.yield_count += 1;
        } else {
            let timer =
                self.leader_timer.get_or_insert_with(|| Timer::at(Instant::now() + LEADER_TIMEOUT));
            if Pin::new(timer).poll(context).is_pending() {
                return Poll::Pending;
            }
        }
        if !is_leader || self.yield_count > MAX_YIELDS {
            let earliest = sleepers
                .by_deadline
                .range((now + 1, 0)..)
                .next()
                .map_or(now, |sleeper| sleeper.0.0);
            clock.advance_locked(sleepers, earliest - now);
        } else {
            drop(sleepers);
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }
}

impl Drop for Sleep<'_> {
    fn drop(&mut self) {
        self.clock.update_sleepers(|sleepers| drop(sleepers.by_deadline.remove(&self.position)));
    }
}

impl PartialEq for ManualClock {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ManualClock {}

impl fmt::Debug for ManualClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ManualClock({})", self.unix_time() as f64 / 1e6)
    }
}
