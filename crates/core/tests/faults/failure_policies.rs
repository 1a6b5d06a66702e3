//! The four `on_store_error` policies, on a stopped server and on a killed one.

use paceline::{ErrorKind, Limiter, OnStoreError, try_acquire_all};

use crate::harness::{MARGIN, TIMEOUT, TimedTestGuard};
use crate::support::{RedisServer, assert_error, build_isolated_store, secs};

fn build_limiters(server: &RedisServer) -> [Limiter; 4] {
    let store = build_isolated_store(&server.url()).timeout(TIMEOUT).build().unwrap();
    ["raise", "local", "allow", "deny"].map(|policy| {
        let builder = Limiter::builder("3/day").name(policy).store(store.clone());
        builder.on_store_error(policy.parse::<OnStoreError>().unwrap()).build().unwrap()
    })
}

fn count_admitted_of_five(limiter: &Limiter, key: &str) -> usize {
    let decisions = [(); 5].map(|()| limiter.try_acquire(key).unwrap());
    assert!(decisions.iter().all(|decision| decision.degraded()));
    decisions.iter().filter(|decision| decision.allowed()).count()
}

#[test]
fn each_policy_applies_within_timeout_until_recovery() {
    for first in 0..4 {
        let (guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
        let limiters @ [raise, local, allow, deny] = &build_limiters(&server);
        assert!(limiters.iter().all(|limiter| !limiter.try_acquire("k").unwrap().degraded()));
        server.send_signal("STOP");
        guard.assert_completes_within(TIMEOUT + MARGIN, || drop(limiters[first].peek("k")));
        guard.assert_completes_within(TIMEOUT, || {
            assert_error(raise.try_acquire("k"), ErrorKind::Store, "no answer");
            assert_eq!(
                [local, allow, deny].map(|each| count_admitted_of_five(each, "k")),
                [3, 5, 0]
            );
        });
        assert_eq!(limiters.each_ref().map(|limiter| limiter.stats().degraded), [0, 5, 5, 5]);
        server.send_signal("CONT");
        guard.assert_recovers(raise);
        assert!(limiters.iter().all(|limiter| limiter.peek("k").unwrap().used() == 1));
        guard.assert_one_outage_logged(&server.address(), "no answer");
    }
}

#[test]
fn acquire_returns_under_each_policy() {
    let guard = TimedTestGuard::acquire();
    let [raise, local, allow, deny] = build_limiters(&RedisServer::start());
    guard.assert_completes_within(TIMEOUT, || {
        assert_error(raise.acquire("k"), ErrorKind::Store, "cannot connect");
        assert!(local.acquire("k").unwrap().degraded() && allow.acquire("k").unwrap().degraded());
        assert!(deny.acquire("k").unwrap_err().verdict().unwrap().degraded());
    });
}

#[test]
fn local_policy_applies_settle_block_and_reset() {
    let _guard = TimedTestGuard::acquire();
    let [raise, local, ..] = build_limiters(&RedisServer::start());
    local.try_acquire(("k", 3)).unwrap().settle(1).unwrap();
    assert_eq!(count_admitted_of_five(&local, "k"), 2);
    local.reset("k").unwrap();
    assert_eq!(count_admitted_of_five(&local, "k"), 3);
    local.block("other", secs(600)).unwrap();
    assert_eq!(count_admitted_of_five(&local, "other"), 0);
    assert_error(raise.block("k", secs(1)), ErrorKind::Store, "cannot connect");
}

#[test]
fn mixed_policies_charge_all_or_none() {
    let _guard = TimedTestGuard::acquire();
    let [raise, local, allow, deny] = build_limiters(&RedisServer::start());
    assert_error(try_acquire_all([(&local, "k"), (&raise, "k")]), ErrorKind::Store, "connect");
    assert!(!try_acquire_all([(&local, "k"), (&deny, "k")]).unwrap().allowed());
    assert!(!try_acquire_all([(&local, ("k", 1)), (&allow, ("k", 4))]).unwrap().allowed());
    assert!(try_acquire_all([(&local, "k"), (&allow, "k")]).unwrap().allowed());
    assert_eq!(local.peek("k").unwrap().used(), 1);
}
