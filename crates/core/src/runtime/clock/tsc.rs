//! Monotonic time from the CPU's time stamp counter (TSC).

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::source::Clock;
use crate::runtime::hint::{likely_some, require_likely};

/// A process that has read the clock fewer times than this does not calibrate the counter.
const READS_BEFORE_CALIBRATION: u64 = 10_000;
/// How long the counter is used after each read of the system clock.
const MAX_EXTRAPOLATION_MICROS: u64 = 1000;

struct Calibration {
    counter: quanta::Clock,
    /// The microseconds in 2^32 ticks.
    scale: u64,
    /// [`MAX_EXTRAPOLATION_MICROS`] in ticks.
    max_ticks: u64,
}

static CALIBRATION: OnceLock<Calibration> = OnceLock::new();

/// Calibration takes up to 200 ms on a busy machine, so it runs on a thread and no call waits.
fn count_uncalibrated_read() {
    static READ_COUNT: AtomicU64 = AtomicU64::new(0);
    if READ_COUNT.fetch_add(1, Ordering::Relaxed) == READS_BEFORE_CALIBRATION {
        let _ = std::thread::Builder::new().name("paceline-clock".into()).spawn(|| {
            let counter = quanta::Clock::new();
            let scale = (counter.delta_as_nanos(0, 1 << 32) / 1000).max(1);
            let max_ticks = (MAX_EXTRAPOLATION_MICROS << 32) / scale;
            CALIBRATION.set(Calibration { counter, scale, max_ticks })
        });
    }
}

/// A monotonic clock that is cheaper than the system's, for use under a lock.
///
/// The counter drifts, and can differ between cores. Using it for at most a millisecond after each
/// read of the system clock keeps that error below a microsecond.
#[derive(Default)]
pub(crate) struct TscClock {
    calibration: Option<&'static Calibration>,
    anchor_ticks: u64,
    anchor_micros: u64,
    /// The last time returned. No later result is lower.
    pub latest: u64,
}

impl TscClock {
    #[inline(always)]
    pub fn monotonic(&mut self, clock: &Clock) -> u64 {
        self.extrapolate_time().unwrap_or_else(|| self.reset_anchor(clock))
    }

    #[inline(always)]
    fn extrapolate_time(&mut self) -> Option<u64> {
        let Calibration { counter, scale, max_ticks } = likely_some(self.calibration)?;
        // A counter that went back wraps to a large number.
        let ticks = counter.raw().wrapping_sub(self.anchor_ticks);
        require_likely(ticks < *max_ticks)?;
        self.latest = self.latest.max(self.anchor_micros + ((ticks * scale) >> 32));
        Some(self.latest)
    }

    #[cold]
    #[inline(never)]
    fn reset_anchor(&mut self, clock: &Clock) -> u64 {
        // In this order, preemption between the two reads makes the time late, never early.
        self.anchor_micros = clock.monotonic();
        if *clock == Clock::System {
            self.calibration = CALIBRATION.get();
            match self.calibration {
                Some(calibration) => self.anchor_ticks = calibration.counter.raw(),
                None => count_uncalibrated_read(),
            }
        }
        self.latest = self.latest.max(self.anchor_micros);
        self.latest
    }
}
