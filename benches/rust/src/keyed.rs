//! Rows R1 to R3: one decision in memory, compared with governor.

use std::hint::black_box;
use std::num::NonZeroU32;
use std::time::Instant;

use governor::clock::Clock;
use governor::middleware::{StateInformationMiddleware, StateSnapshot};
use governor::{NotUntil, Quota, RateLimiter};

use crate::keys::{KeyFormat, Keys};
use crate::measure::{Case, build_limiter, decide_key, measure_alternately, time_calls};

pub const GOVERNOR: &str = "governor 0.10";
const CALL_COUNT: usize = 200_000;

/// The format and number of keys of each case, with its target for a bucket.
const KEY_SETS: [(KeyFormat, usize, f64); 5] = [
    (KeyFormat::UserId, 1, 2.0),
    (KeyFormat::UserId, 10_000, 2.0),
    (KeyFormat::UserId, 1_000_000, 2.0),
    (KeyFormat::Uuid, 10_000, 2.0),
    (KeyFormat::Uuid, 1_000_000, 1.8),
];

/// Limits that admit every call, or that refuse every call after a key's first. No key expires
/// during the run.
struct Workload {
    admits: bool,
    bucket: &'static str,
    sliding: &'static str,
    burst: u32,
}

const WORKLOADS: [Workload; 2] = [
    Workload {
        admits: true,
        bucket: "1/minute burst 10000000",
        sliding: "10000000/hour",
        burst: 10_000_000,
    },
    Workload { admits: false, bucket: "1/hour burst 1", sliding: "1/hour", burst: 1 },
];

impl Workload {
    fn build_quota(&self) -> Quota {
        let rate = if self.admits { Quota::per_minute } else { Quota::per_hour };
        rate(NonZeroU32::MIN).allow_burst(NonZeroU32::new(self.burst).unwrap())
    }

    fn label(&self) -> &'static str {
        if self.admits { "admits" } else { "refuses" }
    }
}

/// Reads what a Paceline decision also holds: the remaining permits, or the time to wait.
#[inline(always)]
pub fn read_full_decision<C: Clock>(
    clock: &C,
    result: Result<StateSnapshot, NotUntil<C::Instant>>,
) -> bool {
    match result {
        Ok(state) => black_box((state.remaining_burst_capacity(), true)).1,
        Err(refusal) => black_box((refusal.wait_time_from(clock.now()), false)).1,
    }
}

pub fn measure_bucket() {
    for (format, count, target) in KEY_SETS {
        let keys = Keys::with_format(count, format);
        for workload in &WORKLOADS {
            compare_keyed(("R1", "bucket", target), workload.bucket, workload, &keys);
        }
    }
}

pub fn measure_sliding() {
    for (format, count, _) in KEY_SETS {
        let keys = Keys::with_format(count, format);
        for workload in &WORKLOADS {
            compare_keyed(("R2", "sliding", 1.5), workload.sliding, workload, &keys);
        }
    }
}

fn compare_keyed(
    (row, kind, target): (&str, &str, f64),
    limit: &str,
    workload: &Workload,
    keys: &Keys,
) {
    let limiter = build_limiter(limit);
    let governor =
        RateLimiter::keyed(workload.build_quota()).with_middleware::<StateInformationMiddleware>();
    let call_paceline = |key: &String| decide_key(&limiter, key);
    let call_peer = |key: &String| read_full_decision(governor.clock(), governor.check_key(key));
    keys.for_each(|key| assert!(call_paceline(key)));
    keys.for_each(|key| assert!(call_peer(key)));
    for (thread_count, suffix, target) in [(1, "", Some(target)), (2, ", 2 threads", None)] {
        let [paceline, peer] = measure_alternately([
            &mut || time_calls(keys, thread_count, CALL_COUNT, workload.admits, call_paceline),
            &mut || time_calls(keys, thread_count, CALL_COUNT, workload.admits, call_peer),
        ]);
        let name = &format!("{kind}, {}, {}{suffix}", keys.format_label(), workload.label());
        Case { row, name, unit: "ns", target }.print(paceline, Some((GOVERNOR, peer)));
    }
}

fn time_keyless_calls(admits: bool, call: impl Fn() -> bool) -> f64 {
    let start = Instant::now();
    assert!((0..CALL_COUNT).all(|_| call() == admits));
    start.elapsed().as_nanos() as f64 / CALL_COUNT as f64
}

pub fn measure_keyless() {
    for workload in &WORKLOADS {
        let limiter = build_limiter(workload.bucket);
        let governor = RateLimiter::direct(workload.build_quota())
            .with_middleware::<StateInformationMiddleware>();
        let call_paceline = || decide_key(&limiter, "");
        let call_peer = || read_full_decision(governor.clock(), governor.check());
        assert!(call_paceline() && call_peer());
        let [paceline, peer] = measure_alternately([
            &mut || time_keyless_calls(workload.admits, call_paceline),
            &mut || time_keyless_calls(workload.admits, call_peer),
        ]);
        let name = &format!("bucket, no key, {}", workload.label());
        Case { row: "R3", name, unit: "ns", target: Some(1.0) }
            .print(paceline, Some((GOVERNOR, peer)));
    }
}
