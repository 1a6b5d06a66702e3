//! Network failures, cancelled calls and overload, against a healthy server.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use futures_lite::future::{block_on, poll_once};
use futures_util::future::join_all;
use paceline::{ErrorKind, Limiter};

use crate::harness::{MARGIN, TIMEOUT, TimedTestGuard, build_limiter};
use crate::load::{DataLoss, Load};
use crate::proxy::Proxy;
use crate::support::{
    RedisServer, TEST_TIMEOUT, assert_error, ms, run_concurrently, secs, wait_until,
};

fn peek_used(limiter: &Limiter) -> Option<u64> {
    limiter.peek("k").ok().map(|decision| decision.used())
}

fn has_keys(server: &RedisServer) -> bool {
    server.count_usage_keys() > 0
}

#[test]
fn call_is_not_resent_after_lost_reply() {
    let (_guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    let proxy = Proxy::start(&server);
    let limiter = build_limiter(&proxy.url(), "100/day", TEST_TIMEOUT);
    let [mut first, mut second] = [(); 2].map(|()| limiter.try_acquire(("k", 10)).unwrap());
    let check = |call: &mut dyn FnMut() -> paceline::Result<()>, expected| {
        proxy.network.replies_to_drop.store(1, Relaxed);
        assert_error(call(), ErrorKind::Store, "the connection was lost");
        assert_eq!(peek_used(&limiter), Some(expected));
    };
    check(&mut || limiter.try_acquire("k").map(drop), 21);
    check(&mut || first.settle(7), 18);
    check(&mut || second.settle(15), 23);
    check(&mut || block_on(limiter.try_acquire_async("k")).map(drop), 24);
}

#[test]
fn repeated_disconnects_are_logged_as_one_outage() {
    let (guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    let proxy = Proxy::start(&server);
    let load = Load::start(&guard, &proxy.url(), TIMEOUT);
    let began = Instant::now();
    for _ in 0..20 {
        proxy.network.replies_to_drop.store(1, Relaxed);
        load.wait_for_progress();
    }
    let (lines, seconds) = (guard.find_log_lines(&proxy.address()), began.elapsed().as_secs());
    assert!(lines.len() as u64 <= 3 + 2 * seconds, "{lines:#?}");
    load.wait_for_error("the connection was lost");
    load.assert_recovers();
    load.assert_invariants(DataLoss::None, [&server]);
}

#[test]
fn half_open_connection_is_replaced() {
    let (guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    let proxy = Proxy::start(&server);
    let load = Load::start(&guard, &proxy.url(), TIMEOUT);
    proxy.network.first_live_connection.store(proxy.network.connections.load(Relaxed), Relaxed);
    load.assert_recovers();
    load.wait_for_error("no answer");
    load.assert_invariants(DataLoss::None, [&server]);
    guard.assert_one_outage_logged(&proxy.address(), "no answer");
}

#[test]
fn idle_connection_closed_by_server_fails_no_call() {
    let (guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    let limiter = build_limiter(&server.url(), "100/day", TEST_TIMEOUT);
    for count in 1..=6 {
        let decision = match count {
            ..=3 => limiter.try_acquire("k"),
            _ => block_on(limiter.try_acquire_async("k")),
        };
        assert_eq!(decision.unwrap().used(), count);
        assert_eq!(server.query::<u64>(&["CLIENT", "KILL", "TYPE", "normal"]).min(1), 1);
        std::thread::sleep(ms(50));
    }
    assert_eq!(guard.find_log_lines(&server.address()), [""; 0]);
}

#[test]
fn cancelled_call_is_refunded() {
    let (_guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    let proxy = Proxy::start(&server);
    let limiter = build_limiter(&proxy.url(), "100/day", TEST_TIMEOUT);
    for has_its_reply in [false, true] {
        assert_eq!(peek_used(&limiter), Some(0));
        proxy.network.holds_replies.store(true, Relaxed);
        {
            let mut call = pin!(limiter.try_acquire_async(("k", 7)));
            assert!(block_on(poll_once(&mut call)).is_none());
            wait_until("the script has run", || has_keys(&server));
            if has_its_reply {
                proxy.network.holds_replies.store(false, Relaxed);
                assert_eq!(peek_used(&limiter), Some(7));
            }
        }
        proxy.network.holds_replies.store(false, Relaxed);
        wait_until("it is refunded", || !has_keys(&server));
    }
}

#[test]
fn reply_after_timeout_is_refunded() {
    let (_guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    let proxy = Proxy::start(&server);
    let limiter = build_limiter(&proxy.url(), "100/day", TIMEOUT);
    assert_eq!(peek_used(&limiter), Some(0));
    proxy.network.holds_replies.store(true, Relaxed);
    assert_error(limiter.try_acquire("k"), ErrorKind::Store, "no answer");
    wait_until("the server is probed", || proxy.network.connections.load(Relaxed) > 1);
    assert!(has_keys(&server));
    proxy.network.holds_replies.store(false, Relaxed);
    wait_until("it is refunded", || !has_keys(&server));
}

#[test]
fn connection_setup_may_exceed_call_timeout() {
    let (guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    let proxy = Proxy::start(&server);
    proxy.network.delay.store(150, Relaxed);
    // The handshake takes two round trips, and the script a third.
    let limiter = build_limiter(&format!("{}/1", proxy.url()), "100/day", ms(280));
    assert!(guard.assert_completes_within(ms(280) + MARGIN, || peek_used(&limiter)).is_none());
    wait_until("a call gets through", || peek_used(&limiter).is_some());
}

#[test]
fn failed_authentication_limits_reconnection_rate() {
    let (_guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    let proxy = Proxy::start(&server);
    let limiter =
        build_limiter(&format!("redis://nobody:wrong@{}", proxy.address()), "1/s", TEST_TIMEOUT);
    let began = Instant::now();
    (0..5000).for_each(|_| assert_error(limiter.try_acquire("k"), ErrorKind::Store, "password"));
    let max_count = 12 + began.elapsed().as_millis() as u64 / 50;
    assert!(proxy.network.connections.load(Relaxed) <= max_count);
}

#[test]
fn full_queue_rejects_calls() {
    let (guard, server) = (TimedTestGuard::acquire_exclusive(), RedisServer::start());
    let limiter = build_limiter(&server.url(), "100/day", secs(600));
    server.send_signal("STOP");
    let mut waiting: Vec<_> = (0..250_000).map(|_| Box::pin(limiter.peek_async("k"))).collect();
    assert!(waiting.iter_mut().all(|call| block_on(poll_once(call)).is_none()));
    assert_error(limiter.try_acquire("k"), ErrorKind::Store, "250000 calls are already waiting");
    drop(waiting);
    server.send_signal("CONT");
    guard.assert_recovers(&limiter);
    guard.assert_one_outage_logged(&server.address(), "already waiting");
    assert!(server.count_script_calls() < 100, "calls that nobody waits for were sent");
}

#[test]
fn overload_sheds_calls_and_serves_the_rest() {
    let (_guard, server) = (TimedTestGuard::acquire_exclusive(), RedisServer::start());
    let proxy = Proxy::start(&server);
    let limiter = build_limiter(&proxy.url(), "1000000/day fixed", secs(1));
    assert_eq!(peek_used(&limiter), Some(0));
    proxy.network.delay.store(300, Relaxed);
    let outcomes = block_on(join_all((0..60_000).map(|_| limiter.try_acquire_async("k"))));
    proxy.network.delay.store(0, Relaxed);
    let admitted = outcomes.iter().filter(|outcome| outcome.is_ok()).count() as u64;
    assert!((1..60_000).contains(&admitted), "{admitted}");
    // Calls that were in flight at their deadline stay charged if their refunds time out too.
    let is_expected = |used| (admitted..=admitted + 64 * 128).contains(&used);
    wait_until("the others are not charged", || peek_used(&limiter).is_some_and(is_expected));
}

#[test]
fn concurrent_first_calls_succeed_on_tokio_threads() {
    let (_guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    for round in 0..20 {
        // Another timeout makes it another connection.
        let limiter = build_limiter(&server.url(), "100/day", TEST_TIMEOUT + ms(round));
        let barrier = std::sync::Barrier::new(4);
        run_concurrently(4, |_| {
            tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
                barrier.wait();
                limiter.try_acquire_async("k").await.unwrap();
            });
        });
        assert_eq!(peek_used(&limiter), Some(4));
    }
}
