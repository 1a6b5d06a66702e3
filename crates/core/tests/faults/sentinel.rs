//! A master that Sentinels replace under load.

use paceline::ErrorKind;

use crate::harness::{MARGIN, TIMEOUT, TimedTestGuard, build_limiter};
use crate::load::{DataLoss, Load};
use crate::support::topology::{Failover, Sentinels, wait_for_replication};
use crate::support::{RedisServer, TEST_TIMEOUT, assert_error, ms, secs, wait_until};

#[test]
fn calls_recover_after_master_is_killed_or_stopped() {
    for (signal, cause) in [("KILL", "connect"), ("STOP", "no answer")] {
        let (guard, servers) = (TimedTestGuard::acquire(), Sentinels::start(Failover::Soon));
        servers.wait_for_discovery();
        let load = Load::start(&guard, &servers.url(), TIMEOUT);
        wait_for_replication(&servers.master, &servers.replica);
        servers.master.send_signal(signal);
        wait_until("the replica is promoted", || servers.have_failed_over());
        load.assert_recovers();
        load.assert_invariants(DataLoss::RecentWrites, [&servers.replica]);
        guard.assert_one_outage_logged(&format!("({})", servers.master.address()), cause);
    }
}

#[test]
fn calls_leave_replaced_master_that_accepts_writes() {
    let (guard, servers) = (TimedTestGuard::acquire(), Sentinels::start(Failover::Never));
    servers.wait_for_discovery();
    let load = Load::start(&guard, &servers.url(), TEST_TIMEOUT);
    wait_for_replication(&servers.master, &servers.replica);
    servers.sentinels[2].run_command("SENTINEL FAILOVER main");
    wait_until("the replica is promoted", || servers.have_failed_over());
    let calls = servers.replica.count_script_calls();
    guard.assert_completes_within(secs(2), || {
        wait_until("calls move", || servers.replica.count_script_calls() > calls + 50)
    });
    load.assert_invariants(DataLoss::RecentWrites, [&servers.replica]);
}

#[test]
fn highest_config_epoch_selects_master() {
    let _guard = TimedTestGuard::acquire();
    let (old, new) = (RedisServer::start(), RedisServer::start());
    let sentinels = [(&old, "1"), (&new, "2"), (&old, "1")].map(|(master, epoch)| {
        let port = master.port.to_string();
        let monitor = ["--sentinel", "monitor", "main", "127.0.0.1", &port, "3"];
        let epoch = ["--sentinel", "config-epoch", "main", epoch];
        RedisServer::start_with(&[&monitor[..], &epoch, &["--sentinel"]].concat())
    });
    let hosts = sentinels.each_ref().map(RedisServer::address).join(",");
    let limiter =
        build_limiter(&format!("redis+sentinel://{hosts}/main"), "1000000/day", TEST_TIMEOUT);
    let connections =
        || sentinels[1].get_info("total_connections_received").parse::<u64>().unwrap();
    wait_until("calls go there", || {
        limiter.try_acquire("k").is_ok() && new.count_script_calls() > 0
    });
    let before = (old.count_script_calls(), connections());
    // On a loaded machine the newest Sentinel can miss a refresh, which then selects the old master.
    for _ in 0..100 {
        limiter.try_acquire("k").unwrap();
        std::thread::sleep(ms(20));
    }
    assert!(old.count_script_calls() - before.0 < 50);
    assert_eq!(connections(), before.1 + 1, "the connections to Sentinels are not kept");
}

#[test]
fn sentinel_outage_fails_only_new_stores() {
    let (guard, servers) = (TimedTestGuard::acquire(), Sentinels::start(Failover::Never));
    servers.sentinels[0].send_signal("STOP");
    servers.sentinels[1].send_signal("KILL");
    let load = Load::start(&guard, &servers.url(), secs(2));
    servers.sentinels[2].send_signal("STOP");
    wait_until("it is logged", || !guard.find_log_lines("(topology) failed").is_empty());

    let new_limiter = build_limiter(&servers.url(), "5/day", TIMEOUT);
    let call = || assert_error(new_limiter.try_acquire("k"), ErrorKind::Store, "no answer");
    guard.assert_completes_within(TIMEOUT + MARGIN, call);
    guard.assert_completes_within(TIMEOUT, || (0..100).for_each(|_| call()));
    servers.sentinels[0].send_signal("CONT");
    guard.assert_recovers(&new_limiter);
    load.assert_invariants(DataLoss::NoneAndNoErrors, [&servers.master]);
}

#[test]
fn replica_named_by_sentinel_is_not_used_until_it_is_promoted() {
    let (guard, master) = (TimedTestGuard::acquire(), RedisServer::start());
    let master_port = master.port.to_string();
    // A writable replica accepts the script, so only its role reveals it.
    let replica = RedisServer::start_with(&[
        "--replicaof",
        "127.0.0.1",
        &master_port,
        "--replica-read-only",
        "no",
    ]);
    let sentinel = RedisServer::start_with(&["--sentinel"]);
    sentinel.run_command(&format!("SENTINEL MONITOR main 127.0.0.1 {} 2", replica.port));
    let limiter = build_limiter(
        &format!("redis+sentinel://{}/main", sentinel.address()),
        "5/day",
        TEST_TIMEOUT,
    );
    assert_error(limiter.try_acquire("k"), ErrorKind::Store, "is not a master");
    replica.run_command("REPLICAOF NO ONE");
    guard.assert_recovers(&limiter);
}
