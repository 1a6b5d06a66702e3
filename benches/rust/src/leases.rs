//! Row D5: four processes share one hot key. And what a leased decision costs.

use std::collections::BinaryHeap;
use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use paceline::{Limiter, Store};

use crate::keys::Keys;
use crate::measure::{Case, build_limiter, decide_key, measure_alternately, time_calls};
use crate::server::Server;

const PROCESS_COUNT: u64 = 4;
const COUNT: u64 = 1_000_000;
const MINUTE: u64 = 60_000_000;
/// Calls a minute from the whole fleet: enough to keep it at the limit, but evenly spread, since a
/// flood would use up the minute in a moment and then be all refusals.
const OFFERED_CALLS: u64 = COUNT * 5 / 4;
/// Holds a worker's URL, limit, whether it leases, and its seconds of work.
const WORKER_VARIABLE: &str = "PACELINE_BENCH_LEASE_WORKER";

/// The times before and after an admitted call, in Unix microseconds.
type Interval = [u64; 2];

fn build_redis_limiter(url: &str, limit: &str, lease: bool) -> Limiter {
    let store = Store::builder(url).timeout(Duration::from_secs(10)).build().unwrap();
    Limiter::builder(limit).name("hot").store(store).lease(lease).build().unwrap()
}

/// Returns false unless this process was started as one of a fleet.
pub fn run_worker() -> bool {
    let Ok(settings) = std::env::var(WORKER_VARIABLE) else { return false };
    let (url, limit, lease, seconds): (String, String, bool, u64) =
        serde_json::from_str(&settings).unwrap();
    let (limiter, start) = (build_redis_limiter(&url, &limit, lease), Instant::now());
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64;
    let mut output = Vec::new();
    for call in 0..OFFERED_CALLS * seconds / 60 / PROCESS_COUNT {
        let due = Duration::from_micros(call * MINUTE * PROCESS_COUNT / OFFERED_CALLS);
        if due > start.elapsed() {
            std::thread::sleep(Duration::from_millis(1));
        }
        let before = now();
        if decide_key(&limiter, "key") {
            output.extend([before, now()].map(u64::to_le_bytes).as_flattened());
        }
    }
    std::io::stdout().write_all(&output).unwrap();
    true
}

/// The fleet's admissions in order, and its Redis calls for each thousand decisions.
fn run_workers(limit: &str, lease: bool, seconds: u64) -> (Vec<Interval>, f64) {
    let server = Server::start();
    let settings = serde_json::to_string(&(&server.url, limit, lease, seconds)).unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env(WORKER_VARIABLE, settings).stdout(Stdio::piped());
    let workers: Vec<_> = (0..PROCESS_COUNT).map(|_| command.spawn().unwrap()).collect();
    let mut numbers = Vec::new();
    for worker in workers {
        let output = worker.wait_with_output().unwrap();
        assert!(output.status.success());
        numbers.extend(output.stdout.as_chunks().0.iter().copied().map(u64::from_le_bytes));
    }
    let mut intervals = numbers.as_chunks().0.to_vec();
    intervals.sort_unstable();
    (intervals, server.count_script_calls() * 1000.0 / (OFFERED_CALLS * seconds / 60) as f64)
}

/// The shortest time that is certain to hold one admission more than the limit.
fn find_shortest_overfull_window(intervals: &[Interval]) -> u64 {
    let mut earliest_ends = BinaryHeap::new();
    let window = |&[before, after]: &Interval| {
        earliest_ends.push(after);
        (earliest_ends.len() as u64 > COUNT).then(|| earliest_ends.pop().unwrap() - before)
    };
    intervals.iter().rev().filter_map(window).min().expect("more admissions than one window holds")
}

/// These are counts, which hardly vary, so each comes from one run. That run outlasts a window.
pub fn measure_shared_key() {
    let (_, without) = run_workers("1000000/minute", false, 2);
    let report = |kind: &str, calls: f64, used: f64, target: Option<f64>| {
        let name = &format!("{kind}, 4 processes, Redis calls for 1,000 decisions");
        Case { row: "D5", name, unit: "calls", target }
            .print(calls, Some(("Paceline without leases", without)));
        let name = &format!("{kind}, 4 processes, share of the limit used");
        Case { row: "D5", name, unit: "%", target: Some(0.95) }
            .print(used * 100.0, Some(("the limit", 100.0)));
    };

    let (intervals, calls) = run_workers("1000000/minute", true, 66);
    assert!(
        find_shortest_overfull_window(&intervals) >= MINUTE,
        "a window held more than the limit"
    );
    let last_minute = intervals.last().unwrap()[0] - MINUTE;
    let used = intervals.len() - intervals.partition_point(|interval| interval[0] <= last_minute);
    report("1000000/minute", calls, used as f64 / COUNT as f64, Some(100.0));

    // The hardest case: a bucket at its limit has only a few permits at a time to lease.
    let (intervals, calls) = run_workers("1000000/minute burst 10000", true, 6);
    let allowed = 10_000 + (intervals.last().unwrap()[1] - intervals[0][0]) * COUNT / MINUTE;
    assert!(intervals.len() as u64 <= allowed, "the bucket's rate was exceeded");
    report("1000000/minute burst 10000", calls, intervals.len() as f64 / allowed as f64, None);
}

pub fn measure_decision_time() {
    let (server, keys) = (Server::start(), Keys::new(1));
    for (label, limit, admits) in
        [("admits", "1000000000000/hour", true), ("refuses", "1/day", false)]
    {
        let limiters = [build_redis_limiter(&server.url, limit, true), build_limiter(limit)];
        keys.for_each(|key| assert!(limiters.iter().all(|limiter| decide_key(limiter, key))));
        let time =
            |limiter| time_calls(&keys, 1, 1_000_000, admits, |key| decide_key(limiter, key));
        let [leased, memory] =
            measure_alternately([&mut || time(&limiters[0]), &mut || time(&limiters[1])]);
        let name = &format!("Rust, one hot key on Redis, {label}");
        Case { row: "lease", name, unit: "ns", target: None }
            .print(leased, Some(("Paceline in memory", memory)));
    }
}
