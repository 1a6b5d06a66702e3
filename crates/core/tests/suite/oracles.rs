//! Compares seeded random traffic with reference implementations.

use std::num::NonZeroU32;
use std::time::Duration;

use fastrand::Rng;
use governor::clock::{Clock, FakeRelativeClock};
use governor::{Quota, RateLimiter};
use paceline::{Decision, Limiter};

use crate::support::{for_each_backend, ms};

/// Every admitted hit, as its time and cost.
struct ReferenceLog {
    count: u64,
    period: Duration,
    hits: Vec<(Duration, u64)>,
}

impl ReferenceLog {
    fn count_used(&self, now: Duration) -> u64 {
        self.hits
            .iter()
            .filter(|(timestamp, _)| *timestamp + self.period > now)
            .map(|(_, cost)| cost)
            .sum()
    }

    fn compute_wait(&self, now: Duration, cost: u64) -> Duration {
        let expiries = self
            .hits
            .iter()
            .map(|(timestamp, _)| *timestamp + self.period)
            .filter(|expiry| *expiry > now);
        let admitted_at = [now]
            .into_iter()
            .chain(expiries)
            .find(|&timestamp| self.count_used(timestamp) + cost <= self.count);
        admitted_at.map_or(Duration::MAX, |timestamp| timestamp - now)
    }
}

#[test]
fn sliding_rule_up_to_100_matches_reference_log() {
    for_each_backend(|fixture| {
        for seed in 0..30 {
            let mut random = Rng::with_seed(seed);
            let (count, period) = (random.u64(1..=100), random.u64(1..200));
            let limiter = fixture.limiter(&format!("{count}/{period}ms"));
            let mut log = ReferenceLog { count, period: ms(period), hits: Vec::new() };
            let mut admitted: Vec<Decision<'_>> = Vec::new();
            for _ in 0..200 {
                // Whole milliseconds often coincide with a hit's expiry.
                fixture.advance(ms(random.u64(..=period / 10 + 1)));
                let (now, cost) = (fixture.elapsed(), random.u64(1..=count / 4 + 2));
                let decision = limiter.try_acquire(("k", cost)).unwrap();
                assert_eq!(decision.retry_after(), log.compute_wait(now, cost), "seed {seed}");
                let (used, reset_after) = (decision.used(), decision.reset_after());
                if decision.allowed() {
                    log.hits.push((now, cost));
                    admitted.push(decision);
                }
                assert_eq!(
                    (used, reset_after),
                    (log.count_used(now), log.compute_wait(now, count)),
                    "seed {seed}"
                );
                if random.u8(..8) == 0 && !admitted.is_empty() {
                    let index = random.usize(admitted.len().saturating_sub(8)..admitted.len());
                    admitted.remove(index).refund().unwrap();
                    log.hits.remove(index);
                }
            }
        }
    });
}

#[test]
fn sliding_rule_above_100_releases_never_early_and_at_most_one_percent_late() {
    for_each_backend(|fixture| {
        for seed in 0..10 {
            let mut random = Rng::with_seed(seed);
            let count = random.u64(101..100_000);
            let limiter = fixture.limiter(&format!("{count}/s"));
            let mut log = ReferenceLog { count, period: ms(1000), hits: Vec::new() };
            for _ in 0..600 {
                fixture.advance(Duration::from_micros(random.u64(..12_000)));
                let (now, cost) = (fixture.elapsed(), random.u64(1..=count / 40));
                let wait = limiter.try_acquire(("k", cost)).unwrap().retry_after();
                let late_log = ReferenceLog { period: ms(1010), hits: log.hits.clone(), ..log };
                assert!(
                    (log.compute_wait(now, cost)..=late_log.compute_wait(now, cost))
                        .contains(&wait),
                    "seed {seed}"
                );
                if wait.is_zero() {
                    log.hits.push((now, cost));
                }
            }
        }
    });
}

#[test]
fn bucket_from_quota_matches_governor() {
    let to_nonzero = |number| NonZeroU32::new(number).unwrap();
    for_each_backend(|fixture| {
        for seed in 0..30 {
            let mut random = Rng::with_seed(seed);
            let (nanos, burst) =
                (random.u64(1..=10_u64.pow(3 + seed as u32 % 8)), random.u32(1..50));
            let quota = Quota::with_period(Duration::from_nanos(nanos))
                .unwrap()
                .allow_burst(to_nonzero(burst));
            let clock = FakeRelativeClock::default();
            let governor = RateLimiter::direct_with_clock(quota, clock.clone());
            let builder = Limiter::builder(quota).name(&seed.to_string());
            let limiter = builder.store(fixture.store.clone()).build().unwrap();
            for _ in 0..200 {
                let interval =
                    Duration::from_micros(random.u64(..=nanos * u64::from(burst) / 4000 + 1));
                fixture.advance(interval);
                clock.advance(interval);
                let cost = random.u32(1..=burst + 1);
                let expected = match governor.check_n(to_nonzero(cost)) {
                    Ok(Ok(())) => 0,
                    Ok(Err(until)) => {
                        until.wait_time_from(clock.now()).as_nanos().div_ceil(1000) as u64
                    }
                    Err(_insufficient_capacity) => u64::MAX,
                };
                let decision = limiter.try_acquire(("k", u64::from(cost))).unwrap();
                assert_eq!(decision.retry_after_micros(), expected, "seed {seed}: {quota:?}");
            }
        }
    });
}
