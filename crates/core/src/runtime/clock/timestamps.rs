//! Conversions between durations, microseconds and a rule's own time.

use std::time::Duration;

use crate::limit::{MAX_TIME_MICROS, Rule};

/// `duration` in microseconds, rounded up and at most [`MAX_TIME_MICROS`].
pub(crate) fn to_micros(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1000).min(MAX_TIME_MICROS.into()) as u64
}

/// One instant on both clocks. `unix_time` is read only where a rule needs it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timestamps {
    pub monotonic: u64,
    pub unix_time: u64,
}

impl Timestamps {
    /// The time in the unit of the rule's algorithm: microseconds, or calendar windows.
    #[inline]
    pub fn get_rule_time(self, rule: &Rule) -> u64 {
        match &rule.calendar {
            None => self.monotonic,
            Some(calendar) => calendar.get_window(self.unix_time).index,
        }
    }

    /// Converts a `duration` that starts now from the rule's time to microseconds.
    #[inline]
    pub fn convert_to_micros(self, rule: &Rule, duration: u64) -> u64 {
        match &rule.calendar {
            Some(calendar) if duration > 0 => {
                calendar.compute_time_until_window(self.unix_time, duration).min(MAX_TIME_MICROS)
            }
            _ => duration,
        }
    }
}
