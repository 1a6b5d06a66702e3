//! What a key and a decision cost the Redis server.

use std::time::{Duration, SystemTime};

use paceline::{Limiter, ManualClock, Store, StoreBuilder};
use tokio::runtime::Runtime;

use crate::keys::Keys;
use crate::measure::{Case, compute_median};
use crate::redis_rows::Workload;
use crate::server::Server;

const KEY_COUNT: usize = 10_000;

fn build_limiter(store: StoreBuilder, limit: &str) -> Limiter {
    let store = store.timeout(Duration::from_secs(30)).build().unwrap();
    Limiter::builder(limit).name("api").store(store).build().unwrap()
}

fn print_case(name: String, unit: &str, value: f64) {
    Case { row: "sizing", name: &name, unit, target: None }.print(value, None);
}

fn measure_bytes_per_key(runtime: &Runtime, limit: &str, hit_count: u32) -> f64 {
    let (server, clock) = (Server::start(), ManualClock::new(SystemTime::now()).unwrap());
    let limiter = build_limiter(Store::builder(&server.url).clock(clock.clone()), limit);
    limiter.peek("loads the script").unwrap();
    let (keys, before) = (Keys::new(KEY_COUNT), server.get_used_bytes());
    for _ in 0..hit_count {
        let mut calls = Vec::new();
        keys.for_each(|key| {
            let (limiter, key) = (limiter.clone(), key.clone());
            calls.push(
                runtime
                    .spawn(async move { limiter.try_acquire_async(key).await.unwrap().allowed() }),
            );
        });
        assert!(calls.into_iter().all(|call| runtime.block_on(call).unwrap()));
        clock.advance(Duration::from_millis(600)).unwrap();
    }
    (server.get_used_bytes() - before) / KEY_COUNT as f64
}

fn measure_cpu_per_decision(server: &Server, scheme: &str, limit: &str, concurrency: usize) -> f64 {
    let workload = Workload::new(&server.url.replace("redis", scheme), limit, true);
    compute_median((0..5).map(|_| workload.measure(server, concurrency).1).collect())
}

pub fn measure_server_costs() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    for (limit, hit_count) in [
        ("100/minute fixed", 1),
        ("100/hour burst 100", 1),
        ("100/minute", 1),
        ("100/minute", 10),
        ("100/minute", 100),
        ("100/minute; 1000/day", 1),
    ] {
        print_case(
            format!("Redis bytes a key, {limit}, {hit_count} used"),
            "B",
            measure_bytes_per_key(&runtime, limit, hit_count),
        );
    }
    for (limit, in_flight) in [
        ("1000/minute", 1),
        ("1000/minute", 16),
        ("1000/minute", 256),
        ("1000/minute fixed", 256),
        ("1000/hour burst 1000", 256),
        ("1000/minute; 10000/day", 256),
    ] {
        let name = format!("Redis CPU a decision, {limit}, {in_flight} in flight");
        print_case(
            name,
            "µs",
            measure_cpu_per_decision(&Server::start(), "redis", limit, in_flight),
        );
    }
    let directory = tempfile::tempdir().unwrap();
    let cpu = measure_cpu_per_decision(
        &Server::start_cluster(directory.path()),
        "redis+cluster",
        "1000/minute",
        256,
    );
    print_case("Redis CPU a decision, 1000/minute, 256 in flight, cluster".into(), "µs", cpu);
}
