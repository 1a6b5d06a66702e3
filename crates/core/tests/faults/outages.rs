//! A single server that is killed, stopped, flushed or full, under load.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use paceline::{ErrorKind, EventLog, NewEvent};

use crate::harness::{MARGIN, TIMEOUT, TimedTestGuard, build_limiter};
use crate::load::{DataLoss, Load, count_keys_with_ttls};
use crate::proxy::Proxy;
use crate::support::{
    RedisServer, TEST_TIMEOUT, assert_error, build_isolated_store, find_free_port, ms, secs,
    wait_until,
};

type Start = for<'a> fn(&'a TimedTestGuard, &str, Duration) -> Load<'a>;

fn for_each_kind_of_load(test: fn(&TimedTestGuard, Start)) {
    test(&TimedTestGuard::acquire(), |guard, url, timeout| Load::start(guard, url, timeout));
    test(&TimedTestGuard::acquire(), |guard, url, timeout| {
        Load::start_blocking(guard, url, timeout)
    });
}

#[test]
fn script_flush_fails_no_call() {
    for_each_kind_of_load(|guard, start| {
        let server = RedisServer::start();
        let load = start(guard, &server.url(), TEST_TIMEOUT);
        for _ in 0..5 {
            server.run_command("SCRIPT FLUSH");
            load.wait_for_progress();
        }
        load.assert_invariants(DataLoss::NoneAndNoErrors, [&server]);
        assert_eq!(guard.find_log_lines(&server.address()), [""; 0]);
    });
}

#[test]
fn calls_recover_after_restart_with_data() {
    for_each_kind_of_load(|guard, start| {
        let directory = tempfile::tempdir().unwrap();
        // The log reaches the kernel before each reply, which is enough for a killed process.
        let options = [
            "--dir",
            directory.path().to_str().unwrap(),
            "--appendonly",
            "yes",
            "--appendfsync",
            "no",
        ];
        let server = RedisServer::start_with(&options);
        let (load, port) = (start(guard, &server.url(), TIMEOUT), server.port);
        drop(server);
        load.wait_for_error("cannot connect");
        load.wait_for_progress();
        let server = RedisServer::start_on(port, &options);
        load.assert_recovers();
        load.assert_invariants(DataLoss::None, [&server]);
        guard.assert_one_outage_logged(&server.address(), "connect");
    });
}

#[test]
fn calls_recover_after_restart_without_data() {
    let (guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    let (load, port) = (Load::start(&guard, &server.url(), TIMEOUT), server.port);
    drop(server);
    load.wait_for_error("cannot connect");
    let server = RedisServer::start_on(port, &[]);
    load.assert_recovers();
    load.assert_invariants(DataLoss::All, [&server]);
}

#[test]
fn calls_recover_when_server_starts_late() {
    let (guard, port) = (TimedTestGuard::acquire(), find_free_port());
    let limiter = build_limiter(&format!("redis://127.0.0.1:{port}"), "5/day", TEST_TIMEOUT);
    guard.assert_completes_within(secs(1), || {
        (0..1000).for_each(|_| assert_error(limiter.try_acquire("k"), ErrorKind::Store, "connect"));
    });
    let server = RedisServer::start_on(port, &[]);
    guard.assert_recovers(&limiter);
    assert_eq!(limiter.peek("k").unwrap().used(), 0);
    guard.assert_one_outage_logged(&server.address(), "cannot connect");
}

#[test]
fn stopped_server_opens_circuit() {
    for_each_kind_of_load(|guard, start| {
        let server = RedisServer::start();
        let load = start(guard, &server.url(), TIMEOUT);
        server.send_signal("STOP");
        load.wait_for_error("no answer within the timeout of 500ms");
        load.wait_for_progress();
        // Long enough for probes to time out too.
        for _ in 0..25 {
            guard.assert_completes_within(MARGIN, || {
                assert!(load.limiter().try_acquire("k").is_err())
            });
            std::thread::sleep(ms(50));
        }
        server.send_signal("CONT");
        load.assert_recovers();
        load.assert_invariants(DataLoss::None, [&server]);
        guard.assert_one_outage_logged(&server.address(), "no answer");
    });
}

#[test]
fn server_stopped_before_connect_opens_circuit() {
    let (guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    server.send_signal("STOP");
    let limiter = build_limiter(&server.url(), "5/day", TIMEOUT);
    let call = || assert_error(limiter.try_acquire("k"), ErrorKind::Store, "no answer");
    guard.assert_completes_within(TIMEOUT + MARGIN, call);
    guard.assert_completes_within(TIMEOUT, || (0..100).for_each(|_| call()));
    server.send_signal("CONT");
    guard.assert_recovers(&limiter);
    assert_eq!(limiter.peek("k").unwrap().used(), 0);
}

#[test]
fn paused_writes_are_logged_as_one_outage() {
    let (guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    let load = Load::start(&guard, &server.url(), TIMEOUT);
    server.run_command("CLIENT PAUSE 60000 WRITE");
    load.wait_for_error("no answer");
    std::thread::sleep(TIMEOUT * 3);
    server.run_command("CLIENT UNPAUSE");
    load.assert_recovers();
    load.assert_invariants(DataLoss::None, [&server]);
    guard.assert_one_outage_logged(&server.address(), "no answer");
}

#[test]
fn out_of_memory_is_reported_and_keeps_usage() {
    let (guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    let load = Load::start(&guard, &server.url(), TIMEOUT);
    server.run_command("CONFIG SET maxmemory 1");
    load.wait_for_error("out of memory");
    load.wait_for_progress();
    server.run_command("CONFIG SET maxmemory 0");
    load.assert_recovers();
    load.assert_invariants(DataLoss::None, [&server]);
    guard.assert_one_outage_logged(&server.address(), "out of memory");
}

#[test]
fn readonly_error_causes_reconnection() {
    let (guard, old, new) = (TimedTestGuard::acquire(), RedisServer::start(), RedisServer::start());
    let proxy = Proxy::start(&old);
    let load = Load::start(&guard, &proxy.url(), TIMEOUT);
    old.run_command(&format!("REPLICAOF 127.0.0.1 {}", new.port));
    load.wait_for_error("read-only replica");
    proxy.network.server_port.store(new.port, Relaxed);
    load.assert_recovers();
    wait_until("the new server is written to", || new.count_usage_keys() > 0);
    load.assert_invariants(DataLoss::All, [&new]);
}

#[test]
fn event_log_reports_write_errors_and_keeps_events() {
    let (_guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    let store = build_isolated_store(&server.url()).build().unwrap();
    let log = EventLog::builder("5/hour").kind("video", "2/hour").name("posts").store(store);
    let log = log.build().unwrap();
    let add = |key: &str, id: u64| log.add(key, NewEvent::new(id).kind("video"));
    assert!(add("k", 1).unwrap().counted());
    server.run_command("CONFIG SET maxmemory 1");
    assert_error(add("new", 2), ErrorKind::Store, "out of memory");
    server.run_command("CONFIG SET maxmemory 0");
    let frozen_master = RedisServer::start();
    frozen_master.send_signal("STOP");
    server.run_command(&format!("REPLICAOF 127.0.0.1 {}", frozen_master.port));
    assert_error(add("k", 3), ErrorKind::Store, "read-only replica");
    server.run_command("REPLICAOF NO ONE");
    server.run_command("SCRIPT FLUSH");
    assert_eq!([4, 5].map(|id| add("k", id).unwrap().counted()), [true, false]);
    assert_eq!((log.recent("k", None).unwrap().len(), count_keys_with_ttls(&server)), (2, 2));
}

#[test]
fn masterdown_error_causes_reconnection() {
    let (guard, old, new) = (TimedTestGuard::acquire(), RedisServer::start(), RedisServer::start());
    let proxy = Proxy::start(&old);
    let limiter = build_limiter(&proxy.url(), "5/day", TEST_TIMEOUT);
    limiter.try_acquire("k").unwrap();
    let stopped_master = RedisServer::start();
    stopped_master.send_signal("STOP");
    old.run_command("CONFIG SET replica-serve-stale-data no");
    old.run_command(&format!("REPLICAOF 127.0.0.1 {}", stopped_master.port));
    proxy.network.server_port.store(new.port, Relaxed);
    assert_error(limiter.try_acquire("k"), ErrorKind::Store, "MASTERDOWN");
    guard.assert_recovers(&limiter);
}
