//! The clock of a store: the system's, or a manual one.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use super::manual::ManualClock;
use super::timer::Timer;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Clock {
    #[default]
    System,
    Manual(ManualClock),
}

impl Clock {
    pub fn monotonic(&self) -> u64 {
        match self {
            Self::System => START.elapsed().as_micros() as u64,
            Self::Manual(clock) => clock.monotonic(),
        }
    }

    /// A cheaper clock with a resolution of a few milliseconds and an origin of its own.
    #[inline]
    pub fn coarse_monotonic(&self) -> u64 {
        match self {
            Self::System => {
                let ticks = coarsetime::Instant::now().as_ticks();
                coarsetime::Duration::from_ticks(ticks).as_micros()
            }
            Self::Manual(clock) => clock.monotonic(),
        }
    }

    pub fn unix_time(&self) -> u64 {
        match self {
            Self::System => {
                SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_micros() as u64)
            }
            Self::Manual(clock) => clock.unix_time(),
        }
    }

    #[cfg(feature = "redis")]
    pub fn manual(&self) -> Option<&ManualClock> {
        match self {
            Self::System => None,
            Self::Manual(clock) => Some(clock),
        }
    }

    /// Sleeps until a monotonic `deadline`. A manual clock is advanced only if `advances_clock`.
    pub async fn sleep_until(&self, deadline: u64, advances_clock: bool) {
        match self {
            Self::System => Timer::at(*START + Duration::from_micros(deadline)).await,
            Self::Manual(clock) => clock.sleep_until(deadline, advances_clock).await,
        }
    }
}
