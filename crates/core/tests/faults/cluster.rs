//! A cluster that fails over and reshards under load.

use std::time::Instant;

use paceline::{ErrorKind, try_acquire_all};

use crate::harness::{MARGIN, TIMEOUT, TimedTestGuard, build_limiter};
use crate::load::{DataLoss, Load};
use crate::support::topology::{
    Cluster, Failover, get_node_id, is_cluster_up, is_master, wait_for_replication,
};
use crate::support::{
    RedisServer, TEST_TIMEOUT, assert_error, ms, run_concurrently, secs, wait_until,
};

fn wait_for_promotion(cluster: &Cluster) {
    let has_converged = |node: &RedisServer| {
        let nodes: String = node.query(&["CLUSTER", "NODES"]);
        let replica_line = nodes.lines().find(|line| line.contains(&cluster.replicas[0].address()));
        replica_line.is_some_and(|line| line.contains(" 0-")) && is_cluster_up(node)
    };
    wait_until("the replica is promoted", || cluster.nodes().skip(1).all(has_converged));
}

fn list_masters_after_failover(cluster: &Cluster) -> [&RedisServer; 3] {
    [&cluster.replicas[0], &cluster.masters[1], &cluster.masters[2]]
}

#[test]
fn calls_recover_after_seed_master_is_killed_or_stopped() {
    for (signal, cause) in [("KILL", "connect"), ("STOP", "no answer")] {
        let (guard, cluster) = (TimedTestGuard::acquire(), Cluster::start(Failover::Soon));
        let load = Load::start(&guard, &cluster.url(), TIMEOUT);
        wait_for_replication(&cluster.masters[0], &cluster.replicas[0]);
        cluster.masters[0].send_signal(signal);
        wait_for_promotion(&cluster);
        load.assert_recovers();
        load.assert_invariants(DataLoss::RecentWrites, list_masters_after_failover(&cluster));
        guard.assert_one_outage_logged(&format!("({})", cluster.masters[0].address()), cause);
    }
}

#[test]
fn failover_while_idle_fails_no_call() {
    let (_guard, cluster) = (TimedTestGuard::acquire(), Cluster::start(Failover::Soon));
    let limiter = build_limiter(&cluster.url(), "5/day", TEST_TIMEOUT);
    let use_all = || (0..30).map(|key| limiter.try_acquire(key).unwrap().used()).sum::<u64>();
    assert_eq!(use_all(), 30);
    wait_for_replication(&cluster.masters[0], &cluster.replicas[0]);
    cluster.masters[0].send_signal("KILL");
    wait_for_promotion(&cluster);
    assert_eq!(use_all(), 60);
}

#[test]
fn manual_failover_fails_no_call_and_keeps_usage() {
    let (guard, cluster) = (TimedTestGuard::acquire(), Cluster::start(Failover::Never));
    let load = Load::start(&guard, &cluster.url(), TEST_TIMEOUT);
    wait_for_replication(&cluster.masters[0], &cluster.replicas[0]);
    // Redis aborts a manual failover after five seconds, which a loaded machine can exceed.
    let mut next_try = Instant::now();
    wait_until("the master is demoted", || {
        if next_try <= Instant::now() && !is_master(&cluster.replicas[0]) {
            cluster.replicas[0].run_command("CLUSTER FAILOVER");
            next_try = Instant::now() + secs(6);
        }
        !is_master(&cluster.masters[0])
    });
    load.assert_recovers();
    load.assert_invariants(DataLoss::NoneAndNoErrors, list_masters_after_failover(&cluster));
}

fn move_slot(slot: u16, [from, to, other]: [&RedisServer; 3], between_keys: impl Fn()) {
    let (from_id, to_id) = (get_node_id(from), get_node_id(to));
    to.run_command(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}"));
    from.run_command(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}"));
    let keys: Vec<String> = from.query(&["CLUSTER", "GETKEYSINSLOT", &slot.to_string(), "1000"]);
    for key in keys {
        between_keys();
        from.query::<()>(&["MIGRATE", "127.0.0.1", &to.port.to_string(), &key, "0", "30000"]);
    }
    between_keys();
    for node in [to, from, other] {
        node.run_command(&format!("CLUSTER SETSLOT {slot} NODE {to_id}"));
    }
}

fn list_slots(server: &RedisServer, pattern: &str) -> Vec<u16> {
    let keys = server.list_usage_keys(pattern);
    let mut slots: Vec<u16> =
        keys.iter().map(|key| server.query(&["CLUSTER", "KEYSLOT", key])).collect();
    slots.sort_unstable();
    slots.dedup();
    slots
}

#[test]
fn resharding_fails_no_call_and_keeps_usage() {
    let (guard, cluster) = (TimedTestGuard::acquire(), Cluster::start(Failover::Never));
    let load = Load::start(&guard, &cluster.url(), TEST_TIMEOUT);
    let [a, b, c] = &cluster.masters[..] else { unreachable!() };
    for nodes in [[a, b, c], [b, c, a]] {
        for slot in list_slots(nodes[0], "*spent*") {
            move_slot(slot, nodes, || load.wait_for_progress());
        }
    }
    let errors: String = a.query(&["INFO", "errorstats"]);
    assert!(errors.contains("errorstat_ASK") && errors.contains("errorstat_MOVED"), "{errors}");
    load.assert_invariants(DataLoss::NoneAndNoErrors, &cluster.masters);
}

#[test]
fn multi_key_call_retries_during_slot_migration() {
    let (_guard, cluster) = (TimedTestGuard::acquire(), Cluster::start(Failover::Never));
    let first = build_limiter(&cluster.url(), "1000000/day", TEST_TIMEOUT);
    let second = build_limiter(&cluster.url(), "1000000/day", TEST_TIMEOUT);
    let charge = || try_acquire_all([(&first, "k"), (&second, "k")]).unwrap();
    charge();
    let mut nodes: [_; 3] = std::array::from_fn(|index| &cluster.masters[index]);
    nodes.sort_by_key(|node| list_slots(node, "*").is_empty());
    let calls = std::thread::scope(|scope| {
        let slot = list_slots(nodes[0], "*")[0];
        let mover = scope.spawn(move || move_slot(slot, nodes, || std::thread::sleep(ms(100))));
        std::iter::repeat_with(charge).take_while(|_| !mover.is_finished()).count() as u64
    });
    assert_eq!([&first, &second].map(|each| each.peek("k").unwrap().used()), [calls + 2; 2]);
    assert_eq!(nodes[1].count_usage_keys(), 2);
}

#[test]
fn cross_slot_call_refunds_partial_charge_and_meets_timeout() {
    let (guard, cluster) = (TimedTestGuard::acquire(), Cluster::start(Failover::Never));
    let limiter = build_limiter(&cluster.url(), "5/day", secs(1));
    let charge_all = || try_acquire_all((0..30).map(|key| (&limiter, key)));
    assert!(charge_all().unwrap().allowed());
    // The first two masters are charged before the last, which cannot write.
    cluster.masters[2].run_command("CONFIG SET maxmemory 1");
    assert_error(charge_all(), ErrorKind::Store, "out of memory");
    cluster.masters[2].run_command("CONFIG SET maxmemory 0");
    cluster.masters[2].send_signal("STOP");
    cluster.masters[1].run_command("CLIENT PAUSE 500");
    guard.assert_completes_within(secs(1) + MARGIN, || {
        assert_error(charge_all(), ErrorKind::Store, "no answer")
    });
    cluster.masters[2].send_signal("CONT");
    let is_refunded = |key| limiter.peek(key).is_ok_and(|decision| decision.used() == 1);
    wait_until("every partial charge is refunded", || (0..30).all(is_refunded));
}

#[test]
fn concurrent_cross_slot_calls_admit_exactly_the_limit() {
    let (_guard, cluster) = (TimedTestGuard::acquire(), Cluster::start(Failover::Never));
    let limiter = build_limiter(&cluster.url(), "50/day", TEST_TIMEOUT);
    let charge = |own| try_acquire_all([(&limiter, own + 1), (&limiter, 0)]).unwrap().allowed();
    let admitted = run_concurrently(16, |own| (0..10).filter(|_| charge(own)).count() as u64);
    assert_eq!(admitted.iter().sum::<u64>(), 50);
    for (own, admitted) in admitted.into_iter().enumerate() {
        assert_eq!(limiter.peek(own + 1).unwrap().used(), admitted);
    }
}
