//! What a release has stored must open in every later one. The samples in `tests/formats` never
//! change; a new format version adds its own.
//!
//! Each sample holds the same history: costs 1 and 2 on each kind of rule, ten seconds apart, and
//! two posts; then, ten seconds later, a debt and a block.

use std::process::Command;
use std::time::SystemTime;

use paceline::{EventLog, Limiter, Store};

use crate::support::{MEMORY, RedisServer, START, TEST_TIMEOUT, create_clock_at, ms, secs};

fn assert_sample_usage(url: &str) {
    let store = Store::builder(url)
        .clock(create_clock_at(START + 60))
        .timeout(TEST_TIMEOUT)
        .build()
        .unwrap();
    for (key, limit, used, retry_after) in [
        ("sliding", "3/hour", 3, 3540),
        ("bucket", "3/hour burst 3", 3, 1140),
        ("fixed", "3/hour fixed", 3, 3540),
        ("calendar", "3/day calendar Asia/Shanghai", 3, 8 * 3600 - 60),
        ("debt", "3/hour; 5/day fixed", 12, 2 * 86_400 - 40),
        ("blocked", "3/hour", 0, 560),
    ] {
        let limiter = Limiter::builder(limit).name("api").store(store.clone()).build().unwrap();
        let refusal = limiter.try_acquire(key).unwrap();
        assert_eq!((refusal.used(), refusal.retry_after()), (used, secs(retry_after)), "{key}");
    }

    let posts = EventLog::builder("5/hour").kind("video", "2/day").name("posts").store(store);
    let events = posts.build().unwrap().recent("alice", None).unwrap();
    let listed: Vec<_> =
        events.iter().map(|event| (&*event.id, event.kind.as_deref(), event.at)).collect();
    let at = |seconds| create_clock_at(START + seconds).now();
    assert_eq!(listed, [("post-2", None, at(10)), ("post-1", Some("video"), at(0))]);
}

#[test]
fn version_1_of_the_redis_keys_opens() {
    let server = RedisServer::start();
    let mut connection = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
    for line in include_str!("../formats/v1.redis").lines() {
        let mut command = redis::Cmd::new();
        for word in line.split(' ') {
            let byte = |at| u8::from_str_radix(&word[at..at + 2], 16).unwrap();
            match word.starts_with("0x") {
                true => command.arg((2..word.len()).step_by(2).map(byte).collect::<Vec<_>>()),
                false => command.arg(word),
            };
        }
        command.exec(&mut connection).unwrap();
    }
    assert_sample_usage(&server.url());
}

#[test]
fn version_1_of_the_file_store_opens() {
    let directory = tempfile::tempdir().unwrap();
    let database = rusqlite::Connection::open(directory.path().join("paceline.sqlite")).unwrap();
    database.execute_batch(include_str!("../formats/v1.sql")).unwrap();
    assert_sample_usage(&format!("file://{}", directory.path().display()));
}

/// The limits script of release 0.1.0, assembled from the repository's history.
fn load_released_script() -> String {
    let read_part = |path: &str| {
        let revision = format!("933fd58:crates/core/src/{path}.lua");
        let output = Command::new("git").args(["show", &revision]).output().unwrap();
        assert!(output.status.success(), "git show {revision} failed");
        String::from_utf8(output.stdout).unwrap()
    };
    let [start, record, verbs, quick, batch] = ["start", "record", "verbs", "quick", "batch"]
        .map(|name| read_part(&format!("store/redis/lua/{name}")));
    let algorithms = ["prelude", "sliding", "bucket", "window"]
        .map(|name| read_part(&format!("algorithm/{name}")))
        .concat();
    format!("{start}local function load_general()\n{algorithms}{record}{verbs}end\n{quick}{batch}")
}

/// Charges one permit as release 0.1.0 does, and returns whether it was admitted. Each rule is its
/// kind, count and period in seconds.
fn charge_as_released(
    server: &RedisServer,
    script: &str,
    now: SystemTime,
    rules: &[[u64; 3]],
) -> bool {
    let encode = |numbers: &[u64]| {
        numbers.iter().flat_map(|n| (*n as f64).to_le_bytes()).collect::<Vec<_>>()
    };
    let mut limit = vec![rules.len() as u8];
    for &[kind, count, seconds] in rules {
        limit.extend(encode(&[seconds * 4_000_000 + kind, count, count, seconds * 1_000_000, 1]));
    }
    let run = [vec![1, 0, 0, 1, 0, 0], encode(&[0]), vec![1, 0], encode(&[1, 1, 0])].concat();
    let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_micros() as u64;
    let mut connection = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
    let mut command = redis::cmd("EVAL");
    command
        .arg(script)
        .arg(1)
        .arg("paceline:v1:api:{:k}")
        .arg(now)
        .arg(7)
        .arg(limit)
        .arg(run)
        .arg(&[1_u8, 0]);
    let reply: Vec<u8> = command.query(&mut connection).unwrap();
    let numbers: Vec<_> = reply.as_chunks().0.iter().copied().map(f64::from_le_bytes).collect();
    match numbers[1..] {
        [0.0, status, _, blocked_for, _, ref results @ ..] => {
            assert_eq!(status, 0.0, "release 0.1.0 cannot read the record");
            blocked_for == 0.0 && results.chunks(3).all(|result| result[1] == 0.0)
        }
        _ => numbers[1] > 0.0,
    }
}

#[test]
fn released_script_and_current_script_share_one_exact_limit() {
    let (server, script, mut random) =
        (RedisServer::start(), load_released_script(), fastrand::Rng::with_seed(3));
    for (limit, rules) in [
        ("5/10s", &[[0, 5, 10]][..]),
        ("5/10s burst 5", &[[1, 5, 10]]),
        ("5/10s fixed", &[[2, 5, 10]]),
        (
            "3/2s; 8/20s burst 8; 9/15s fixed; 20/60s",
            &[[0, 3, 2], [1, 8, 20], [2, 9, 15], [0, 20, 60]],
        ),
    ] {
        server.run_command("FLUSHALL");
        let clock = create_clock_at(START);
        let [shared, reference] = [&server.url(), MEMORY].map(|url| {
            let store = Store::builder(url).clock(clock.clone()).timeout(TEST_TIMEOUT);
            Limiter::builder(limit).name("api").store(store.build().unwrap()).build().unwrap()
        });
        for step in 0..300 {
            clock.advance(ms(random.u64(..1500))).unwrap();
            if random.u8(..40) == 0 {
                [&shared, &reference]
                    .map(|limiter| limiter.block("k", secs(2)))
                    .into_iter()
                    .for_each(Result::unwrap);
            }
            let is_admitted = match random.bool() {
                true => charge_as_released(&server, &script, clock.now(), rules),
                false => shared.try_acquire("k").unwrap().allowed(),
            };
            assert_eq!(
                is_admitted,
                reference.try_acquire("k").unwrap().allowed(),
                "{limit}, step {step}"
            );
        }
    }
}
