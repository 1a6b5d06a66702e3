//! Figures with no target: the slowest calls, and cost against the limit and the number of keys.

use std::num::NonZeroU32;
use std::time::{Duration, Instant, SystemTime};

use governor::{Quota, RateLimiter};
use paceline::ManualClock;

use crate::keyed::GOVERNOR;
use crate::keys::Keys;
use crate::measure::{
    Case, build_limiter, compute_median, create_builder, decide_key, measure_alternately,
    time_calls,
};

const BUCKET: &str = "1/minute burst 1000000";

fn build_quota() -> Quota {
    Quota::per_minute(NonZeroU32::MIN).allow_burst(NonZeroU32::new(1_000_000).unwrap())
}

/// The time of each call, in nanoseconds. It includes one reading of the clock.
#[derive(Default)]
struct Latencies(Vec<u32>);

impl Latencies {
    fn record(&mut self, admit: impl FnOnce() -> bool) {
        let start = Instant::now();
        assert!(admit());
        self.0.push(start.elapsed().as_nanos() as u32);
    }

    /// The 99.9th percentile and the worst, in microseconds.
    fn compute_tail(mut self) -> [f64; 2] {
        self.0.sort_unstable();
        [self.0.len() * 999 / 1000, self.0.len() - 1].map(|rank| f64::from(self.0[rank]) / 1e3)
    }
}

pub fn measure_tail_latency() {
    let keys = Keys::new(1_000_000);
    let measure_growth = |admit: &dyn Fn(&String) -> bool| {
        let mut latencies = Latencies::default();
        keys.for_each(|key| latencies.record(|| admit(key)));
        latencies.compute_tail()
    };
    let run_round = |_| {
        let (paceline, peer) = (build_limiter(BUCKET), RateLimiter::keyed(build_quota()));
        [
            measure_growth(&|key| decide_key(&paceline, key)),
            measure_growth(&|key| peer.check_key(key).is_ok()),
            measure_during_sweep(&keys),
        ]
    };
    let rounds: Vec<_> = (0..5).map(run_round).collect();
    for (index, figure) in ["p99.9", "worst call"].into_iter().enumerate() {
        let [paceline, peer, swept] = [0, 1, 2]
            .map(|run| compute_median(rounds.iter().map(|round| round[run][index]).collect()));
        let print = |when, paceline, peer| {
            let name = &format!("Rust, {figure} while {when}");
            Case { row: "latency", name, unit: "µs", target: None }.print(paceline, peer);
        };
        print("the table grows to 1M keys", paceline, Some((GOVERNOR, peer)));
        print("1M keys are swept", swept, None);
    }
}

/// Lets every key expire at once, and calls a few others for as long as the sweep takes.
fn measure_during_sweep(keys: &Keys) -> [f64; 2] {
    let clock = ManualClock::new(SystemTime::now()).unwrap();
    let limiter = create_builder(BUCKET, Some(&clock)).build().unwrap();
    keys.for_each(|key| assert!(decide_key(&limiter, key)));

    let (live, mut latencies) = (Keys::new(10_000), Latencies::default());
    let get_used_bytes = || limiter.store().used_bytes().unwrap();
    let (initial_bytes, start) = (get_used_bytes(), Instant::now());
    clock.advance(Duration::from_secs(120)).unwrap();
    while get_used_bytes() > initial_bytes / 10 {
        assert!(start.elapsed() < Duration::from_secs(30), "the keys were not swept");
        // Calls made before the sweep frees anything would dilute the figures.
        if get_used_bytes() >= initial_bytes {
            latencies.0.clear();
        }
        live.for_each(|key| latencies.record(|| decide_key(&limiter, key)));
    }
    latencies.compute_tail()
}

pub fn measure_scaling() {
    let print = |name: &str, paceline, peer| {
        Case { row: "flat", name, unit: "ns", target: None }.print(paceline, peer)
    };
    let keys = Keys::new(10_000);
    for limit in ["10/s", "100/minute", "10000/hour", "1000000/day"] {
        let limiter = build_limiter(limit);
        let call = |key: &String| decide_key(&limiter, key) | true;
        let [paceline] = measure_alternately([&mut || time_calls(&keys, 1, 1_000_000, true, call)]);
        print(&format!("Rust, a flood of 10k keys at {limit}"), paceline, None);
    }
    for keys in [1_000_000, 10_000_000].into_iter().map(Keys::new) {
        let (paceline, peer) =
            (build_limiter("1/hour burst 1000"), RateLimiter::keyed(build_quota()));
        keys.for_each(|key| assert!(decide_key(&paceline, key) && peer.check_key(key).is_ok()));
        let [paceline, peer] = measure_alternately([
            &mut || time_calls(&keys, 1, 400_000, true, |key| decide_key(&paceline, key)),
            &mut || time_calls(&keys, 1, 400_000, true, |key| peer.check_key(key).is_ok()),
        ]);
        print(&format!("Rust, bucket, {}", keys.format_label()), paceline, Some((GOVERNOR, peer)));
    }
}
