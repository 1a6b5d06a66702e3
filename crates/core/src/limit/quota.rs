use std::time::Duration;

use governor::Quota;

use super::Limit;
use super::rule::{MAX_PERIOD, Rule};

impl From<Quota> for Limit {
    /// The token bucket that admits what the quota admits. An interval between permits of more
    /// than 3 days is rounded up to the microsecond, and one of more than 10 years is 10 years.
    fn from(quota: Quota) -> Self {
        let interval = quota.replenish_interval().max(Duration::from_nanos(1));
        let burst = u64::from(quota.burst_size().get());
        // The fewest permits whose period is whole microseconds and at least a millisecond.
        let exact = (0..=6)
            .map(|power| 10u32.pow(power))
            .find_map(|count| Rule::bucket(count.into(), interval.checked_mul(count)?, burst).ok());
        let rule = exact.unwrap_or_else(|| {
            let micros = interval.min(MAX_PERIOD).as_nanos().div_ceil(1000);
            Rule::bucket(1, Duration::from_micros(micros as u64), burst)
                .expect("a long interval, clamped and rounded, is a valid period")
        });
        rule.into()
    }
}
