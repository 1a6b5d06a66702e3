//! What only a Redis store does. Each test has a server of its own.

use std::time::Duration;

use futures_lite::future::block_on;
use futures_util::future::join_all;
use paceline::{ErrorKind, EventLog, KeyQuery, Limiter, Store};

use crate::support::{
    RedisServer, StoreFixture, TEST_TIMEOUT, assert_error, find_free_port,
    list_limits_of_each_kind, ms, secs, wait_until,
};

fn build_limiter(url: &str, limit: &str) -> Limiter {
    let store = Store::builder(url).timeout(TEST_TIMEOUT).build().unwrap();
    Limiter::builder(limit).name("api").store(store).build().unwrap()
}

fn list_keys(server: &RedisServer) -> Vec<String> {
    server.list_usage_keys("*")
}

fn list_ttls(server: &RedisServer) -> Vec<Duration> {
    let get_ttl = |key: &String| server.query::<i64>(&["PTTL", key]).try_into().expect("a TTL");
    list_keys(server).iter().map(get_ttl).map(ms).collect()
}

#[test]
fn every_write_sets_ttl_that_covers_usage() {
    let server = RedisServer::start();
    for limit in ["10/day", "10/day fixed", "10/day burst 10", "10/year calendar", "10/s; 10/day"] {
        let limiter = build_limiter(&server.url(), limit);
        let assert_ttl = |operation| {
            let longest = list_ttls(&server).into_iter().max().expect("a key");
            let reset_after = limiter.peek(("k", 10)).unwrap().reset_after();
            assert!(
                longest + ms(2) >= reset_after,
                "{limit}, {operation}: {longest:?} < {reset_after:?}"
            );
        };
        let [mut first, mut second] = [(); 2].map(|()| limiter.try_acquire(("k", 3)).unwrap());
        assert_ttl("try_acquire");
        first.refund().unwrap();
        assert_ttl("refund");
        second.settle(35).unwrap();
        assert_ttl("settle");
        limiter.block("k", secs(2000 * 86_400)).unwrap();
        assert_ttl("block");
        limiter.reset("k").unwrap();
        list_ttls(&server);
        server.query::<()>(&["FLUSHALL"]);
    }
}

#[test]
fn keys_expire() {
    let server = RedisServer::start();
    let limiter = build_limiter(&server.url(), "5/20ms; 5/30ms fixed; 100/s burst 5");
    limiter.try_acquire("k").unwrap().settle(9).unwrap();
    limiter.block("other", ms(10)).unwrap();
    wait_until("Redis is empty", || list_keys(&server).is_empty());
}

#[test]
fn limit_is_recorded_once_with_a_ttl_and_not_by_a_peek() {
    let (server, key) = (RedisServer::start(), "paceline:v1:%00limits:{:api}");
    let limiter = build_limiter(&server.url(), "5000/30d");
    limiter.peek("k").unwrap();
    assert_eq!(server.query::<u64>(&["DBSIZE"]), 0);
    let count_before = server.count_script_calls();
    (0..100).for_each(|_| assert!(limiter.try_acquire("k").unwrap().allowed()));
    assert!((101..=102).contains(&(server.count_script_calls() - count_before)));
    assert_eq!(server.query::<String>(&["GET", key]), "5000/30d");
    assert!(server.query::<u64>(&["TTL", key]) > 59 * 86_400);
}

#[test]
fn manual_clock_sets_ttl_of_one_day() {
    let server = RedisServer::start();
    StoreFixture::new(&server.url()).limiter("1/ms").try_acquire("k").unwrap();
    assert!(list_ttls(&server)[0] > secs(86_400) - TEST_TIMEOUT);
}

#[test]
fn peeks_refusals_and_unlimited_write_no_usage() {
    let server = RedisServer::start();
    for limit in list_limits_of_each_kind(1) {
        let limiter = build_limiter(&server.url(), &limit);
        assert!(limiter.peek("k").unwrap().allowed());
        assert!(limiter.try_acquire(("k", 0)).unwrap().allowed());
        assert!(!limiter.try_acquire(("k", 2)).unwrap().allowed());
    }
    assert!(build_limiter(&server.url(), "unlimited").try_acquire("k").unwrap().allowed());
    assert_eq!(list_keys(&server), [""; 0]);
}

#[test]
fn flushed_script_is_reloaded_and_charges_once() {
    let server = RedisServer::start();
    let limiter = build_limiter(&server.url(), "100/day");
    for round in 1..=3 {
        assert_eq!(limiter.try_acquire("k").unwrap().used(), round * 2 - 1);
        server.query::<()>(&["SCRIPT", "FLUSH"]);
        assert_eq!(block_on(limiter.try_acquire_async("k")).unwrap().used(), round * 2);
        server.query::<()>(&["SCRIPT", "FLUSH"]);
    }
}

#[test]
fn multi_key_and_queued_calls_share_one_script_call() {
    let server = RedisServer::start();
    let limiter = build_limiter(&server.url(), "100/day");
    limiter.try_acquire("load the script and record the limit").unwrap();
    let before = server.count_script_calls();
    paceline::try_acquire_all([(&limiter, "a"), (&limiter, "b")]).unwrap();
    assert_eq!(server.count_script_calls(), before + 1);

    // The pause holds the first call in the server while the others queue.
    server.query::<()>(&["CLIENT", "PAUSE", "500"]);
    let decisions = block_on(join_all((0..1000_u64).map(|key| limiter.try_acquire_async(key))));
    assert!(decisions.into_iter().all(|decision| decision.unwrap().used() == 1));
    assert!(server.count_script_calls() < before + 100);
}

#[test]
fn store_opens_while_redis_is_down_and_recovers() {
    let port = find_free_port();
    let limiter = build_limiter(&format!("redis://127.0.0.1:{port}"), "5/day");
    assert_error(limiter.try_acquire("k"), ErrorKind::Store, &port.to_string());
    let _server = RedisServer::start_on(port, &[]);
    wait_until("a call succeeds", || limiter.try_acquire("k").is_ok());
    assert_eq!(limiter.peek("k").unwrap().used(), 1);
}

#[test]
fn peek_after_clock_steps_back_reports_true_retry_after() {
    let server = RedisServer::start();
    for limit in ["1/10s", "1/10s fixed", "1/10s burst 1", "1/10s; 5/hour"] {
        let fixture = StoreFixture::new(&server.url());
        let limiter = fixture.limiter(limit);
        assert!(limiter.try_acquire("k").unwrap().allowed());
        fixture.clock.step_back(secs(3600)).unwrap();
        assert_eq!(limiter.peek("k").unwrap().retry_after(), secs(10), "{limit}");
        fixture.advance(secs(10) - ms(1));
        assert_eq!(limiter.peek("k").unwrap().retry_after(), ms(1), "{limit}");
        fixture.advance(ms(1));
        assert!(limiter.peek("k").unwrap().allowed(), "{limit}");
    }
}

#[test]
fn listings_of_large_event_logs_do_not_share_a_script() {
    let server = RedisServer::start();
    let store = StoreFixture::new(&server.url()).store;
    for (limit, expected_script_count) in [("10000/hour", 300..=300), ("5/hour", 1..=100)] {
        let log = EventLog::builder(limit).name(limit).store(store.clone()).build().unwrap();
        assert!(log.add("k", "id").unwrap().counted());
        let before = server.count_script_calls();
        // The pause holds the first call in the server while the others queue.
        server.run_command("CLIENT PAUSE 200");
        let listings = block_on(join_all((0..300).map(|_| log.recent_async("k", None))));
        assert!(listings.into_iter().all(|events| events.unwrap().len() == 1));
        assert!(expected_script_count.contains(&(server.count_script_calls() - before)), "{limit}");
    }
}

#[test]
fn list_keys_matches_name_literally_and_reports_missing_permission() {
    let server = RedisServer::start();
    let fixture = StoreFixture::new(&server.url());
    let [glob, other] =
        ["a*[b]", "aXb"].map(|name| fixture.builder("5/day").name(name).build().unwrap());
    other.try_acquire("other").unwrap();
    let mut expected: Vec<_> = (0..3000).map(|index| format!("{{{index}}}*")).collect();
    assert!(
        block_on(join_all(expected.iter().map(|key| glob.try_acquire_async(key))))
            .iter()
            .all(Result::is_ok)
    );
    let listed = glob.list_keys(KeyQuery::default().max_count(5000)).unwrap();
    let mut listed: Vec<_> = listed.into_iter().map(|(key, _)| key).collect();
    listed.sort();
    expected.sort();
    assert_eq!(listed, expected);
    server.run_command("ACL SETUSER default -scan");
    assert_error(glob.list_keys(KeyQuery::default()), ErrorKind::Store, "ACL lacks a permission");
}
