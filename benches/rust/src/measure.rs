//! Timing, medians and the output format.

use std::sync::Barrier;
use std::time::Instant;

use paceline::{Builder, IntoLimit, Limiter, ManualClock, Store};
use serde_json::json;

use crate::keys::Keys;

pub const ROUND_COUNT: usize = 15;

/// One line of output. Lower is better unless the unit is a rate or a share.
pub struct Case<'a> {
    pub row: &'a str,
    pub name: &'a str,
    pub unit: &'a str,
    /// How many times better than the peer Paceline should be.
    pub target: Option<f64>,
}

impl Case<'_> {
    pub fn print(&self, paceline: f64, peer: Option<(&str, f64)>) {
        let line = json!({
            "row": self.row,
            "case": self.name,
            "unit": self.unit,
            "paceline": paceline,
            "peer": peer.map(|peer| peer.0),
            "peer_value": peer.map(|peer| peer.1),
            "higher_is_better": matches!(self.unit, "/s" | "%"),
            "target": self.target,
        });
        println!("{line}");
    }
}

pub fn compute_median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// Runs the functions in turn for one warm-up round and [`ROUND_COUNT`] more, and returns their medians.
pub fn measure_alternately<const N: usize>(
    mut functions: [&mut dyn FnMut() -> f64; N],
) -> [f64; N] {
    let rounds: Vec<_> = (0..=ROUND_COUNT).map(|_| functions.each_mut().map(|run| run())).collect();
    std::array::from_fn(|index| {
        compute_median(rounds[1..].iter().map(|round| round[index]).collect())
    })
}

/// Elapsed nanoseconds per call when each thread makes `call_count` calls. Each must return `admits`.
pub fn time_calls(
    keys: &Keys,
    thread_count: usize,
    call_count: usize,
    admits: bool,
    call: impl Fn(&String) -> bool + Sync,
) -> f64 {
    let barrier = Barrier::new(thread_count);
    let run = || {
        let mut cursor = keys.create_cursor();
        barrier.wait();
        let start = Instant::now();
        let expected_count = (0..call_count).filter(|_| call(cursor.next_key()) == admits).count();
        assert_eq!(expected_count, call_count, "some calls did not return admits={admits}");
        (start, Instant::now())
    };
    let intervals: Vec<_> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..thread_count).map(|_| scope.spawn(run)).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).collect()
    });
    let (start, end) = intervals.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap();
    (end - start).as_nanos() as f64 / (call_count * thread_count) as f64
}

/// An unnamed limiter, which shares no usage with another.
pub fn create_builder(limit: impl IntoLimit, clock: Option<&ManualClock>) -> Builder {
    let store = Store::builder("memory://").max_bytes(4 << 30);
    let store = match clock {
        Some(clock) => store.clock(clock.clone()),
        None => store,
    };
    Limiter::builder(limit).store(store.build().unwrap())
}

pub fn build_limiter(limit: impl IntoLimit) -> Limiter {
    create_builder(limit, None).build().unwrap()
}

/// Makes a call whose whole verdict is computed, and returns whether it was admitted.
#[inline(always)]
pub fn decide_key(limiter: &Limiter, key: &str) -> bool {
    std::hint::black_box(*limiter.try_acquire(key).unwrap()).allowed()
}
