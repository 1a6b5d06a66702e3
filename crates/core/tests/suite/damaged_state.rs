//! Stored values that Paceline did not write. They must not hang a store or fail calls on other keys.

use futures_lite::future::block_on;
use futures_util::future::join_all;
use paceline::{ErrorKind, EventLog, Limiter, NewEvent, Result};
use redis::{Commands, Connection};

use crate::support::{RedisServer, StoreFixture, assert_error, list_limits_of_each_kind, secs};

const INVALID_NUMBERS: [f64; 8] = [f64::NAN, f64::INFINITY, -1.0, 0.0, 0.5, 1e12, 2e15, 1e300];

fn connect(server: &RedisServer) -> Connection {
    redis::Client::open(server.url()).unwrap().get_connection().unwrap()
}

fn get_only_key(redis: &mut Connection, pattern: &str) -> String {
    let [key]: [String; 1] = redis.keys(pattern).unwrap();
    key
}

#[track_caller]
fn assert_ok_or_unreadable<T>(result: Result<T>) {
    if let Err(error) = result {
        assert!(error.to_string().contains("did not write"), "{error}");
    }
}

/// Charges the key "bad" in one batch with another key, whose usage must be exact.
fn charge_in_batch_with_valid_key(limiter: &Limiter) {
    limiter.reset("good").unwrap();
    let calls = ["good", "good", "bad", "good"].map(|key| limiter.try_acquire_async(key));
    let mut results = block_on(join_all(calls));
    assert_ok_or_unreadable(results.remove(2));
    let used: Vec<_> = results.into_iter().map(|result| result.unwrap().used()).collect();
    assert_eq!(used, [1, 2, 3]);
}

#[test]
fn invalid_redis_value_fails_only_its_key_until_reset() {
    let server = RedisServer::start();
    let (limiter, mut redis) =
        (StoreFixture::new(&server.url()).limiter("100/day"), connect(&server));
    limiter.try_acquire("bad").unwrap();
    server.query::<()>(&["SET", &get_only_key(&mut redis, "*"), "junk"]);
    charge_in_batch_with_valid_key(&limiter);
    assert_error(limiter.try_acquire("bad"), ErrorKind::Store, "did not write");
    limiter.reset("bad").unwrap();
    assert_eq!(limiter.try_acquire("bad").unwrap().used(), 1);
}

#[test]
fn invalid_number_in_any_redis_field_affects_no_other_key() {
    let server = RedisServer::start();
    let (fixture, mut redis) = (StoreFixture::new(&server.url()), connect(&server));
    for limit in list_limits_of_each_kind(5) {
        for last_cost in [1, 1_000_000_000] {
            server.run_command("FLUSHALL");
            let limiter = fixture.limiter(&limit);
            limiter.try_acquire("bad").unwrap();
            fixture.advance(secs(1));
            limiter.try_acquire("bad").unwrap().settle(last_cost).unwrap();
            let key = get_only_key(&mut redis, "*");
            let valid: Vec<u8> = redis.get(&key).unwrap();
            for later in [1, 86_400 * 3] {
                fixture.advance(secs(later));
                for (offset, number) in (1..valid.len() - 7)
                    .step_by(8)
                    .flat_map(|offset| INVALID_NUMBERS.map(|number| (offset, number)))
                {
                    let mut value = valid.clone();
                    value[offset..offset + 8].copy_from_slice(&number.to_le_bytes());
                    redis.set::<_, _, ()>(&key, value).unwrap();
                    charge_in_batch_with_valid_key(&limiter);
                }
            }
        }
    }
}

#[test]
fn corrupt_byte_in_redis_event_list_is_reported_or_ignored() {
    let server = RedisServer::start();
    let (fixture, mut redis) = (StoreFixture::new(&server.url()), connect(&server));
    let log = EventLog::builder("unlimited").kind("video", "5/hour").name("posts");
    let log = log.store(fixture.store.clone()).build().unwrap();
    let video = |id| NewEvent::new(id).kind("video");
    for id in ["a", "b", "c"] {
        assert!(log.add("bad", video(id)).unwrap().counted());
        fixture.advance(secs(1500));
    }
    let key = get_only_key(&mut redis, "*");
    let valid: Vec<u8> = redis.hget(&key, "video").unwrap();
    for (at, byte) in (0..valid.len()).flat_map(|at| [0, 1, 0x80, 0xff].map(|byte| (at, byte))) {
        let mut value = valid.clone();
        value[at] = byte;
        redis.hset::<_, _, _, ()>(&key, "video", value).unwrap();
        assert_ok_or_unreadable(log.recent("bad", None));
        assert_ok_or_unreadable(log.add("bad", video("d")));
        assert_ok_or_unreadable(log.remove("bad", "c"));
    }
}

#[test]
fn file_event_list_with_wrong_size_is_rejected_despite_valid_checksum() {
    let directory = tempfile::tempdir().unwrap();
    let fixture = StoreFixture::new(&format!("file://{}", directory.path().display()));
    let log =
        EventLog::builder("5/hour").name("posts").store(fixture.store.clone()).build().unwrap();
    assert!(log.add("bad", "id").unwrap().counted());

    let database = rusqlite::Connection::open(directory.path().join("paceline.sqlite")).unwrap();
    let select = "SELECT substr(value, 1, length(value) - 5) FROM state";
    let mut value: Vec<u8> = database.query_row(select, [], |row| row.get(0)).unwrap();
    value.push(0); // The last field is the total length of the ids.
    value.extend(crc32fast::hash(&value).to_le_bytes());
    database.execute("UPDATE state SET value = ?", [value]).unwrap();
    assert_error(log.remove("bad", "id"), ErrorKind::Store, "record cannot be read");
}
