//! Every operation, kind of rule and shape of key, on each store. The cases are in `sweep.json`.

use std::fmt::Write;
use std::hint::black_box;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use governor::middleware::StateInformationMiddleware;
use governor::{Quota, RateLimiter};
use paceline::{EventLog, Limiter, Store, try_acquire_all};
use serde_json::Value;

use crate::keyed::{GOVERNOR, read_full_decision};
use crate::measure::{Case, decide_key, measure_alternately};
use crate::server::Server;

const BATCH_SIZE: usize = 500;
/// Each key has to be charged once before the timing, which takes a store with I/O a while.
const MAX_SHARED_KEY_COUNT: u64 = 200;

struct Keys {
    prefix: String,
    count: u64,
    batch_count: usize,
}

impl Keys {
    fn charge_each(&self, call: impl Fn(&String) -> bool) {
        (0..self.count).for_each(|number| assert!(call(&format!("{}{number}", self.prefix))));
    }

    fn time_calls(&self, admits: bool, call: impl Fn(&String) -> bool) -> f64 {
        let (mut batch, mut elapsed) = (vec![self.prefix.clone(); BATCH_SIZE], Duration::ZERO);
        for _ in 0..self.batch_count {
            for key in &mut batch {
                key.truncate(self.prefix.len());
                write!(key, "{}", fastrand::u64(..self.count)).unwrap();
            }
            let start = Instant::now();
            assert!(batch.iter().all(|key| call(key) == admits));
            elapsed += start.elapsed();
        }
        elapsed.as_nanos() as f64 / (BATCH_SIZE * self.batch_count) as f64
    }
}

fn build_operation(name: &str, limit: &str, store: &Store) -> Box<dyn Fn(&String) -> bool> {
    let build_named =
        |name| Limiter::builder(limit).name(name).store(store.clone()).build().unwrap();
    let (limiter, other) = (build_named("first"), build_named("second"));
    match name {
        "try_acquire" => Box::new(move |key| decide_key(&limiter, key)),
        "acquire" => Box::new(move |key| black_box(*limiter.acquire(key).unwrap()).allowed()),
        "peek" => Box::new(move |key| {
            black_box(*limiter.peek(key).unwrap()).used() > 0 || decide_key(&limiter, key)
        }),
        "refund" => Box::new(move |key| limiter.try_acquire(key).unwrap().refund().is_ok()),
        "settle" => Box::new(move |key| limiter.try_acquire(key).unwrap().settle(3).is_ok()),
        "reset" => Box::new(move |key| decide_key(&limiter, key) && limiter.reset(key).is_ok()),
        "block" => Box::new(move |key| limiter.block(key, Duration::from_secs(60)).is_ok()),
        "all" => Box::new(move |key| {
            try_acquire_all([(&limiter, key), (&other, key)]).unwrap().allowed()
        }),
        "event" => {
            let log = EventLog::builder(limit).name("log").store(store.clone()).build().unwrap();
            Box::new(move |key| {
                log.add(key, "id").unwrap().allowed() && log.remove(key, "id").unwrap()
            })
        }
        _ => panic!("unknown operation {name}"),
    }
}

fn compare_with_governor(name: &str, keys: &Keys, paceline: impl Fn(&String) -> bool) {
    let quota = Quota::per_second(NonZeroU32::MIN).allow_burst(NonZeroU32::MAX);
    let peer = RateLimiter::keyed(quota).with_middleware::<StateInformationMiddleware>();
    let peer = |key: &String| read_full_decision(peer.clock(), peer.check_key(key));
    let [paceline, peer] =
        measure_alternately([&mut || keys.time_calls(true, &paceline), &mut || {
            keys.time_calls(true, peer)
        }]);
    Case { row: "keys", name: &format!("Rust, {name}"), unit: "ns", target: None }
        .print(paceline, Some((GOVERNOR, peer)));
}

pub fn measure_all_cases() {
    let sweep: Value = serde_json::from_str(include_str!("../../sweep.json")).unwrap();
    let (redis, directory) = (Server::start(), tempfile::tempdir().unwrap());
    let file = format!("file://{}", directory.path().display());
    for (kind, url) in [("file", &*file), ("Redis", &redis.url), ("memory", "memory://")] {
        for (index, case) in sweep["cases"].as_array().unwrap().iter().enumerate() {
            let field = |name| case.get(name).unwrap_or(&sweep["defaults"][name]);
            let (text, number) =
                (|name| field(name).as_str().unwrap(), |name| field(name).as_u64().unwrap());
            let in_memory = kind == "memory";
            if field("only_memory") == true && !in_memory {
                continue;
            }
            let keys = Keys {
                prefix: text("key_prefix").repeat(number("repeat") as usize),
                count: if in_memory {
                    number("keys")
                } else {
                    number("keys").min(MAX_SHARED_KEY_COUNT)
                },
                batch_count: if in_memory { 100 } else { 1 },
            };
            let store = Store::builder(url).prefix(&format!("case{index}"));
            let store = if in_memory { store.max_bytes(4 << 30) } else { store };
            let call = build_operation(text("operation"), text("limit"), &store.build().unwrap());
            keys.charge_each(&call);
            let [paceline] =
                measure_alternately([&mut || keys.time_calls(field("admits") == true, &call)]);
            let name = &format!("Rust, {kind}: {}", text("name"));
            Case { row: "sweep", name, unit: "ns", target: None }.print(paceline, None);
            if in_memory && field("compare_with_peer") == true {
                compare_with_governor(text("name"), &keys, call);
            }
        }
    }
}
