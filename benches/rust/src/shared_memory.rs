//! Row S1: `shm://` beside the file store, from one process and from four.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use paceline::{Limiter, Store};

use crate::measure::{Case, compute_median};

const WORKER_VARIABLE: &str = "PACELINE_BENCH_STORE_WORKER";
const KEY_COUNT: usize = 10_000;
const ROUND_COUNT: usize = 7;

struct Workload {
    name: &'static str,
    limit: &'static str,
    key_length: usize,
    /// Calls made on each key beforehand.
    prefill_count: usize,
    is_admitted: bool,
}

const WORKLOADS: [Workload; 4] = [
    Workload {
        name: "bucket, admitting, 14-byte keys",
        limit: "1000000/hour burst 1000000",
        key_length: 14,
        prefill_count: 1,
        is_admitted: true,
    },
    Workload {
        name: "sliding, admitting, 36-byte keys",
        limit: "1000000/hour",
        key_length: 36,
        prefill_count: 1,
        is_admitted: true,
    },
    Workload {
        name: "sliding 5/hour, refusing, 14-byte keys",
        limit: "5/hour",
        key_length: 14,
        prefill_count: 5,
        is_admitted: false,
    },
    Workload {
        name: "sliding 100/hour, refusing, 36-byte keys",
        limit: "100/hour",
        key_length: 36,
        prefill_count: 100,
        is_admitted: false,
    },
];

impl Workload {
    fn build_limiter(&self, url: &str) -> Limiter {
        let store = Store::builder(url).timeout(Duration::from_secs(30)).build().unwrap();
        Limiter::builder(self.limit).name(self.name).store(store).build().unwrap()
    }

    /// Fewer keys where each takes many calls to fill.
    fn generate_keys(&self) -> Vec<String> {
        let key_count = KEY_COUNT.min(2 * KEY_COUNT / self.prefill_count);
        (0..key_count).map(|index| format!("{index:0width$}", width = self.key_length)).collect()
    }
}

/// In a worker process, makes the number of calls on each line of its input and returns true.
pub fn run_worker() -> bool {
    let Ok(argument) = std::env::var(WORKER_VARIABLE) else { return false };
    let (workload_index, url) = argument.split_once(' ').unwrap();
    let workload = &WORKLOADS[workload_index.parse::<usize>().unwrap()];
    let (limiter, keys) = (workload.build_limiter(url), workload.generate_keys());
    for line in std::io::stdin().lines() {
        for _ in 0..line.unwrap().parse().unwrap() {
            let key = keys[fastrand::usize(..keys.len())].as_str();
            let verdict = std::hint::black_box(*limiter.try_acquire(key).unwrap());
            assert_eq!(verdict.allowed(), workload.is_admitted);
        }
        println!();
    }
    true
}

fn start_workers(workload_index: usize, url: &str) -> [Child; 4] {
    let workload = &WORKLOADS[workload_index];
    let (limiter, keys) = (workload.build_limiter(url), workload.generate_keys());
    for key in keys.iter().cycle().take(keys.len() * workload.prefill_count) {
        assert!(limiter.try_acquire(key.as_str()).unwrap().allowed());
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env(WORKER_VARIABLE, format!("{workload_index} {url}"));
    [(); 4].map(|()| command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
}

/// Elapsed nanoseconds for each call, when `workers` share `call_count` calls.
fn time_round(workers: &mut [Child], call_count: usize) -> f64 {
    let (started_at, line) = (Instant::now(), format!("{}\n", call_count / workers.len()));
    for worker in workers.iter_mut() {
        worker.stdin.as_mut().unwrap().write_all(line.as_bytes()).unwrap();
    }
    for worker in workers {
        let mut output = BufReader::new(worker.stdout.as_mut().unwrap());
        assert_eq!(output.read_line(&mut String::new()).unwrap(), 1, "a worker failed");
    }
    started_at.elapsed().as_nanos() as f64 / call_count as f64
}

pub fn compare_with_file_store() {
    for (index, workload) in WORKLOADS.iter().enumerate() {
        let shm_root = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let file_root = tempfile::tempdir().unwrap();
        let shm_url = format!("shm://bench?directory={}", shm_root.path().display());
        let mut shm_workers = start_workers(index, &shm_url);
        let mut file_workers =
            start_workers(index, &format!("file://{}", file_root.path().display()));
        for process_count in [1, 4] {
            // The first round warms up.
            let rounds = (0..=ROUND_COUNT).map(|_| {
                let shm_time = time_round(&mut shm_workers[..process_count], 400_000);
                (shm_time, time_round(&mut file_workers[..process_count], 8_000))
            });
            let (shm_times, file_times): (Vec<_>, Vec<_>) = rounds.unzip();
            let processes = if process_count == 1 { "1 process" } else { "4 processes" };
            let name = format!("{}, {processes}", workload.name);
            Case { row: "S1", name: &name, unit: "ns", target: Some(50.0) }.print(
                compute_median(shm_times[1..].to_vec()),
                Some(("Paceline's file store", compute_median(file_times[1..].to_vec()))),
            );
        }
        for mut worker in shm_workers.into_iter().chain(file_workers) {
            assert!(worker.wait().unwrap().success());
        }
    }
}
