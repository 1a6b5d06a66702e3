//! Rows D1, D3 and D6. The peers of D1 and D3 are Node libraries, so the report takes their figures
//! from Node's run.

use std::sync::Arc;
use std::time::Instant;

use paceline::{Limiter, Store};
use tokio::runtime::{Builder, Runtime};

use crate::keys::Keys;
use crate::measure::{Case, ROUND_COUNT, compute_median, measure_alternately};
use crate::server::Server;

const KEY_COUNT: usize = 10_000;

/// Concurrent tasks that call one limiter on random keys.
pub struct Workload {
    limiter: Limiter,
    keys: Arc<Keys>,
    runtime: Runtime,
    admits: bool,
}

impl Workload {
    /// Charges each key once, so that every measured call finds a record.
    pub fn new(url: &str, limit: &str, admits: bool) -> Self {
        let limiter =
            Limiter::builder(limit).name(limit).store(Store::open(url).unwrap()).build().unwrap();
        let keys = Arc::new(Keys::new(KEY_COUNT));
        keys.for_each(|key| assert!(limiter.try_acquire(key).unwrap().allowed()));
        Self { limiter, keys, runtime: Builder::new_current_thread().build().unwrap(), admits }
    }

    /// Returns the calls a second, and the server's CPU microseconds a call.
    pub fn measure(&self, server: &Server, concurrency: usize) -> (f64, f64) {
        let calls_per_task = (2000 / concurrency).max(300);
        let spawn_task = |_| {
            let (limiter, keys, admits) = (self.limiter.clone(), self.keys.clone(), self.admits);
            self.runtime.spawn(async move {
                let mut cursor = keys.create_cursor();
                for _ in 0..calls_per_task {
                    assert_eq!(
                        limiter.try_acquire_async(cursor.next_key()).await.unwrap().allowed(),
                        admits
                    );
                }
            })
        };
        let (cpu_seconds, start) = (server.get_cpu_seconds().unwrap(), Instant::now());
        let tasks: Vec<_> = (0..concurrency).map(spawn_task).collect();
        tasks.into_iter().for_each(|task| self.runtime.block_on(task).unwrap());
        let call_count = (concurrency * calls_per_task) as f64;
        let rate = call_count / start.elapsed().as_secs_f64();
        (rate, (server.get_cpu_seconds().unwrap() - cpu_seconds) * 1e6 / call_count)
    }

    fn measure_blocking_rate(&self) -> f64 {
        let (mut cursor, start) = (self.keys.create_cursor(), Instant::now());
        (0..2000).for_each(|_| {
            assert_eq!(self.limiter.try_acquire(cursor.next_key()).unwrap().allowed(), self.admits)
        });
        2000.0 / start.elapsed().as_secs_f64()
    }
}

pub fn measure_concurrency() {
    let server = Server::start();
    for (label, limit, admits) in [("admits", "1000000/hour", true), ("refuses", "1/hour", false)] {
        let workload = Workload::new(&server.url, limit, admits);
        for (concurrency, rate_target, cpu_target) in
            [(1, 1.0, Some(1.0 / 1.2)), (16, 2.0, None), (256, 4.0, Some(3.0))]
        {
            let (rates, cpu_times) =
                (0..ROUND_COUNT).map(|_| workload.measure(&server, concurrency)).unzip();
            let name = &format!("Rust, {concurrency} in flight, {label}");
            Case { row: "D1", name, unit: "/s", target: Some(rate_target) }
                .print(compute_median(rates), None);
            if cpu_target.is_some() {
                Case { row: "D3", name, unit: "µs", target: cpu_target }
                    .print(compute_median(cpu_times), None);
            }
        }
        let rates = (0..ROUND_COUNT).map(|_| workload.measure_blocking_rate()).collect();
        let name = &format!("Rust, blocking, {label}");
        Case { row: "D1", name, unit: "/s", target: None }.print(compute_median(rates), None);
    }
}

pub fn measure_two_rules() {
    let server = Server::start();
    let [one_rule, two_rules] = ["1000000/hour", "1000000/hour; 10000000/day"]
        .map(|limit| Workload::new(&server.url, limit, true));
    let [one_rule_rate, two_rule_rate] =
        measure_alternately([&mut || one_rule.measure(&server, 256).0, &mut || {
            two_rules.measure(&server, 256).0
        }]);
    Case { row: "D6", name: "Rust, two rules, 256 in flight", unit: "/s", target: Some(0.7) }
        .print(two_rule_rate, Some(("one rule", one_rule_rate)));
}
