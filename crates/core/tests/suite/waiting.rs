//! `acquire`. A wait moves the manual clock, so the tests assert exact admission times.

use std::cell::RefCell;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_lite::future::{block_on, poll_once};
use futures_util::future::join_all;
use paceline::{
    Claim, ErrorKind, Limiter, OnStoreError, acquire_all, acquire_all_async, try_acquire_all,
};

use crate::support::{
    MEMORY, RedisServer, StoreFixture, TEST_TIMEOUT, assert_error, build_isolated_store,
    find_free_port, for_each_store, list_backend_urls, ms, run_concurrently, secs, wait_until,
};

/// A bucket that gains a permit every 100 ms, with key `k` just emptied.
fn build_drained_limiter(fixture: &StoreFixture) -> Limiter {
    let limiter = fixture.limiter("10/s burst 10");
    assert!(limiter.try_acquire(("k", 10)).unwrap().allowed());
    limiter
}

/// Starts the calls together, and returns each one's index and time in order of admission.
fn record_admissions(
    fixture: &StoreFixture,
    limiter: &Limiter,
    calls: &[(&str, u64)],
) -> Vec<(usize, u128)> {
    let admissions = RefCell::new(Vec::new());
    let wait = async |(index, &call)| {
        limiter.acquire_async(call).await.unwrap();
        admissions.borrow_mut().push((index, fixture.elapsed().as_millis()));
    };
    block_on(join_all(calls.iter().enumerate().map(wait)));
    admissions.into_inner()
}

/// Polls a waiter until it is in the queue.
fn poll_until_queued(limiter: &Limiter, waiter: &mut (impl Future + Unpin)) {
    let earlier = limiter.stats().waiting;
    wait_until("the call waits", || {
        assert!(block_on(poll_once(&mut *waiter)).is_none());
        limiter.stats().waiting > earlier
    });
}

#[test]
fn blocking_acquire_waits_exactly_retry_after() {
    let cases = [
        ("2/s", [0, 0, 1000, 1000, 2000]),
        ("2/s fixed", [0, 0, 1000, 1000, 2000]),
        ("4/s burst 2", [0, 0, 250, 500, 750]),
        ("2/minute calendar", [0, 0, 60_000, 60_000, 120_000]),
        ("1/s; 3/minute", [0, 1000, 2000, 60_000, 61_000]),
    ];
    for (limit, expected) in cases {
        for_each_store(|fixture| {
            let limiter = fixture.limiter(limit);
            let times = expected
                .map(|_| limiter.acquire("k").map(|_| fixture.elapsed().as_millis()).unwrap());
            assert_eq!(times, expected, "{limit}");
        });
    }
}

#[test]
fn acquire_admits_in_fifo_order_regardless_of_cost() {
    for_each_store(|fixture| {
        let admissions = record_admissions(
            fixture,
            &build_drained_limiter(fixture),
            &[1, 1, 10, 1, 1].map(|cost| ("k", cost)),
        );
        assert_eq!(admissions, [(0, 100), (1, 200), (2, 1200), (3, 1300), (4, 1400)]);
    });
}

#[test]
fn waiter_does_not_delay_other_keys() {
    for_each_store(|fixture| {
        let admissions = record_admissions(
            fixture,
            &build_drained_limiter(fixture),
            &[("k", 10), ("other", 10), ("other", 1)],
        );
        assert_eq!(admissions, [(1, 0), (2, 100), (0, 1000)]);
    });
}

#[test]
fn try_acquire_returns_at_once_and_does_not_overtake_waiters() {
    for_each_store(|fixture| {
        let limiter = build_drained_limiter(fixture);
        let mut waiter = Box::pin(limiter.acquire_async(("k", 10)));
        poll_until_queued(&limiter, &mut waiter);
        fixture.advance(ms(500));
        assert_eq!(limiter.try_acquire("k").unwrap().retry_after(), ms(600));
        assert!(!try_acquire_all([(&limiter, "other"), (&limiter, "k")]).unwrap().allowed());
        assert!(limiter.try_acquire(("other", 10)).unwrap().allowed());
        drop(waiter);
        wait_until("the queue is gone", || limiter.try_acquire(("k", 5)).unwrap().allowed());
        assert_eq!(limiter.stats().waiting, 0);
    });
}

#[test]
fn cancelling_first_waiter_wakes_the_next() {
    for_each_store(|fixture| {
        let limiter = build_drained_limiter(fixture);
        let [mut first, mut second] = [(); 2].map(|()| Box::pin(limiter.acquire_async("k")));
        poll_until_queued(&limiter, &mut first);
        poll_until_queued(&limiter, &mut second);
        fixture.advance(ms(100));
        drop(first);
        assert!(block_on(second).unwrap().allowed());
        assert_eq!(fixture.elapsed(), ms(100));
    });
}

#[test]
fn call_cancelled_in_flight_is_refunded() {
    let server = RedisServer::start();
    let limiter = StoreFixture::new(&server.url()).limiter("10/day");
    limiter.try_acquire("k").unwrap();
    let before = server.count_script_calls();
    server.query::<()>(&["CLIENT", "PAUSE", "30000", "WRITE"]);
    {
        let mut call = pin!(limiter.acquire_async(("k", 5)));
        wait_until("the call reaches Redis", || {
            assert!(block_on(poll_once(&mut call)).is_none());
            server.query::<String>(&["INFO", "clients"]).contains("blocked_clients:1")
        });
    }
    server.query::<()>(&["CLIENT", "UNPAUSE"]);
    wait_until("the charge and the refund have run", || server.count_script_calls() == before + 2);
    assert_eq!(limiter.peek("k").unwrap().used(), 1);
}

#[test]
fn unreachable_timeout_fails_at_once_and_charges_nothing() {
    for_each_store(|fixture| {
        let limiter = build_drained_limiter(fixture);
        let refusal = |claim| {
            let error = limiter.acquire(claim).unwrap_err();
            assert_eq!((error.kind(), fixture.elapsed()), (ErrorKind::RateLimited, ms(0)));
            error.verdict().unwrap().retry_after()
        };
        assert_eq!(refusal(Claim::new("k").cost(11)), Duration::MAX);
        assert_eq!(refusal(Claim::new("k").timeout(ms(99))), ms(100));
        let mut earlier = Box::pin(limiter.acquire_async(("k", 5)));
        poll_until_queued(&limiter, &mut earlier);
        assert_eq!(refusal(Claim::new("k").timeout(ms(599))), ms(600));
        drop(earlier);
        limiter.acquire(Claim::new("k").timeout(ms(100))).unwrap();
        assert_eq!(fixture.elapsed(), ms(100));
    });
}

#[test]
fn acquire_on_blocked_key_waits_for_expiry_or_times_out() {
    for_each_store(|fixture| {
        let limiter = build_drained_limiter(fixture);
        let mut with_timeout = Box::pin(limiter.acquire_async(Claim::new("k").timeout(secs(1))));
        poll_until_queued(&limiter, &mut with_timeout);
        limiter.block("k", secs(60)).unwrap();
        assert_eq!(block_on(with_timeout).unwrap_err().kind(), ErrorKind::RateLimited);
        assert!(fixture.elapsed() <= secs(1));
        assert_eq!(limiter.acquire("k").unwrap().used(), 1);
        assert_eq!(fixture.elapsed(), secs(60));
    });
}

#[test]
fn refund_or_reset_wakes_waiter() {
    let limiter = Limiter::new("1/30d").unwrap();
    let mut decision = limiter.try_acquire("k").unwrap();
    let releases: [&mut dyn FnMut() -> paceline::Result<()>; 2] =
        [&mut || decision.refund(), &mut || limiter.reset("k").map(drop)];
    for release in releases {
        let waiter = std::thread::spawn({
            let limiter = limiter.clone();
            move || limiter.acquire("k").is_ok()
        });
        wait_until("the call waits", || limiter.stats().waiting == 1);
        release().unwrap();
        wait_until("the waiter wakes", || waiter.is_finished());
        assert!(waiter.join().unwrap());
    }
}

#[test]
fn one_limiter_serves_several_runtimes_and_outlives_them() {
    for_each_store(|fixture| {
        let limiter = build_drained_limiter(fixture);
        for _ in 0..2 {
            run_concurrently(2, |_| {
                let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
                let limiter = limiter.clone();
                let task = runtime.spawn(async move { limiter.acquire_async("k").await.is_ok() });
                assert!(runtime.block_on(task).unwrap());
            });
        }
        assert_eq!(fixture.elapsed(), ms(400));
    });
}

#[test]
fn acquire_all_waits_for_slowest_key_and_leaves_idle_key_free() {
    for_each_store(|fixture| {
        let (fast, slow) = (build_drained_limiter(fixture), fixture.limiter("1/minute"));
        slow.try_acquire("k").unwrap();
        let items = [(&fast, "k"), (&slow, "k")];
        assert_eq!(acquire_all(items, Some(secs(59))).unwrap_err().kind(), ErrorKind::RateLimited);
        let mut waiter = Box::pin(acquire_all_async(items, None));
        poll_until_queued(&fast, &mut waiter);
        fixture.advance(secs(1));
        assert!(fast.try_acquire("k").unwrap().allowed());
        assert_eq!(block_on(waiter).unwrap().parts().len(), 2);
        assert_eq!(fixture.elapsed(), secs(60));
    });
}

#[test]
fn acquire_all_in_opposite_orders_does_not_deadlock() {
    for_each_store(|fixture| {
        let (first, second) = (fixture.limiter("2/s"), fixture.limiter("3/s"));
        run_concurrently(4, |thread_index| {
            let mut items = [(&first, "k"), (&second, "k")];
            items.rotate_left(thread_index % 2);
            (0..10).for_each(|_| assert!(acquire_all(items, None).unwrap().allowed()));
        });
        assert!(fixture.elapsed() >= secs(19), "{:?}", fixture.elapsed());
    });
}

#[test]
fn ten_thousand_waiters_are_served_in_order_without_polling() {
    let server = RedisServer::start();
    for url in [MEMORY, &server.url()] {
        let fixture = StoreFixture::new(url);
        let admissions =
            record_admissions(&fixture, &fixture.limiter("100/s"), &[("k", 1); 10_000]);
        // Those that fit one window go to the store together, so their replies have no order.
        for (index, time) in admissions {
            assert_eq!(time, index as u128 / 100 * 1000, "waiter {index} on {url}");
        }
    }
    assert!(server.count_script_calls() < 11_000, "{}", server.count_script_calls());
}

#[test]
fn wait_on_system_clock_is_never_too_short() {
    let limiter = Limiter::new("100/s burst 1").unwrap();
    let start = Instant::now();
    (0..11).for_each(|_| assert!(limiter.acquire("k").unwrap().allowed()));
    assert!(start.elapsed() >= ms(100) - Duration::from_micros(50));
}

/// A limiter whose `limit_for` gives every key `count` permits each `period`.
fn build_adjustable_limiter(
    builder: paceline::Builder,
    count: u64,
    period: &'static str,
) -> (Limiter, Arc<AtomicU64>) {
    let count = Arc::new(AtomicU64::new(count));
    let current = count.clone();
    let builder = builder.limit_for_with(move |_, answer| {
        answer.send(Ok(Some(format!("{}/{period}", current.load(Ordering::SeqCst)))))
    });
    (builder.build().unwrap(), count)
}

#[test]
fn queued_calls_obey_a_lowered_limit() {
    for_each_store(|fixture| {
        let (limiter, count) = build_adjustable_limiter(fixture.builder("1/s"), 50, "s");
        limiter.acquire(("k", 50)).unwrap();
        let wait =
            async || limiter.acquire_async("k").await.map(|_| fixture.elapsed().as_secs()).unwrap();
        let mut waiters: Vec<_> = (0..6).map(|_| Box::pin(wait())).collect();
        waiters.iter_mut().for_each(|waiter| poll_until_queued(&limiter, waiter));
        count.store(2, Ordering::SeqCst);
        limiter.refresh("k");
        assert_eq!(block_on(join_all(waiters)), [1, 1, 2, 2, 3, 3]);
    });
}

#[test]
fn queued_calls_run_first_after_a_raised_limit() {
    for_each_store(|fixture| {
        let (limiter, count) = build_adjustable_limiter(fixture.builder("1/s"), 1, "hour");
        limiter.acquire("k").unwrap();
        let mut waiters = [(); 3].map(|()| Box::pin(limiter.acquire_async("k")));
        waiters.iter_mut().for_each(|waiter| poll_until_queued(&limiter, waiter));
        count.store(4, Ordering::SeqCst);
        limiter.refresh("k");
        assert!(!limiter.try_acquire("k").unwrap().allowed());
        assert!(block_on(join_all(waiters)).iter().all(Result::is_ok));
        assert_eq!(fixture.elapsed(), ms(0));
    });
}

#[test]
fn waiter_notices_reset_that_did_not_notify_it() {
    run_concurrently(3, |index| {
        // Stores with different timeouts share usage but no wait queue, like two processes.
        let url = &list_backend_urls()[index + 1];
        let [waiting, resetting] = [TEST_TIMEOUT, TEST_TIMEOUT * 2].map(|timeout| {
            let store = paceline::Store::builder(url)
                .prefix("unnotified")
                .timeout(timeout)
                .build()
                .unwrap();
            Limiter::builder("1/day").name("api").store(store).build().unwrap()
        });
        waiting.acquire("k").unwrap();
        let waiter = std::thread::spawn({
            let waiting = waiting.clone();
            move || waiting.acquire("k").is_ok()
        });
        wait_until("the call waits", || waiting.stats().waiting == 1);
        resetting.reset("k").unwrap();
        wait_until("the waiter is admitted", || waiter.is_finished());
        assert!(waiter.join().unwrap());
    });
}

#[test]
fn refund_of_degraded_decision_wakes_waiter() {
    let fixture = StoreFixture::new(&format!("redis://127.0.0.1:{}", find_free_port()));
    let limiter = fixture.builder("1/day").on_store_error(OnStoreError::Local).build().unwrap();
    let mut decision = limiter.try_acquire("k").unwrap();
    let mut waiter = Box::pin(limiter.acquire_async("k"));
    poll_until_queued(&limiter, &mut waiter);
    decision.refund().unwrap();
    assert!(block_on(waiter).unwrap().degraded());
    assert_eq!(fixture.elapsed(), ms(0));
}

#[test]
fn stalled_waiters_lose_their_turn_and_resume_later() {
    let store = build_isolated_store(MEMORY).build().unwrap();
    let limiter = Limiter::builder("20/s burst 1").store(store).build().unwrap();
    // The block outlasts the queueing, and the waiters' executor then never polls them.
    limiter.block("k", secs(3600)).unwrap();
    let mut stalled: Vec<_> = (0..3).map(|_| Box::pin(limiter.acquire_async("k"))).collect();
    stalled.iter_mut().for_each(|waiter| poll_until_queued(&limiter, waiter));
    limiter.reset("k").unwrap();
    assert!(limiter.acquire(Claim::new("k").timeout(TEST_TIMEOUT)).unwrap().allowed());
    assert!(block_on(join_all(stalled)).iter().all(Result::is_ok));
    assert_eq!(limiter.stats().waiting, 0);
}

#[test]
fn acquire_all_is_not_starved_by_steady_traffic_on_each_key() {
    for_each_store(|fixture| {
        let (first, second) = (fixture.limiter("1/10s"), fixture.limiter("1/7s"));
        let run_traffic = async |limiter: &Limiter| {
            while fixture.elapsed() < secs(100) {
                limiter.acquire_async("k").await.unwrap();
            }
        };
        first.acquire("k").unwrap();
        let joint_call = async {
            acquire_all_async([(&first, "k"), (&second, "k")], None).await.unwrap();
            fixture.elapsed()
        };
        let (_, _, admitted_at) = block_on(futures_util::future::join3(
            run_traffic(&first),
            run_traffic(&second),
            joint_call,
        ));
        assert!(admitted_at <= secs(40), "{admitted_at:?}");
    });
}

#[test]
fn higher_priority_is_admitted_first_and_equal_ones_in_order() {
    for_each_store(|fixture| {
        let limiter = build_drained_limiter(fixture);
        let wait = async |priority| {
            limiter
                .acquire_async(Claim::new("k").priority(priority))
                .await
                .map(|_| fixture.elapsed().as_millis())
                .unwrap()
        };
        let mut waiters = [0, -5, 9, 0, 9].map(|priority| Box::pin(wait(priority)));
        waiters.iter_mut().for_each(|waiter| poll_until_queued(&limiter, waiter));
        assert_eq!(block_on(join_all(waiters)), [300, 500, 100, 400, 200]);
    });
}

#[test]
fn max_waiting_refuses_the_next_waiter_of_that_key_at_once() {
    for_each_store(|fixture| {
        let limiter = fixture.builder("1/minute").max_waiting(2).build().unwrap();
        ["k", "other"].into_iter().for_each(|key| drop(limiter.acquire(key).unwrap()));
        let mut waiters = ["k", "k", "other"].map(|key| Box::pin(limiter.acquire_async(key)));
        waiters.iter_mut().for_each(|waiter| poll_until_queued(&limiter, waiter));
        assert_error(limiter.acquire("k"), ErrorKind::RateLimited, "retry after 180 s");
        assert_eq!((limiter.stats().waiting, fixture.elapsed()), (3, ms(0)));
    });
}

#[test]
fn pace_yields_each_item_when_its_cost_is_admitted() {
    use futures_lite::StreamExt;

    let fixture = StoreFixture::new(MEMORY);
    let limiter = build_drained_limiter(&fixture);
    let record =
        |item: paceline::Result<&'static str>| (item.unwrap(), fixture.elapsed().as_millis());
    let get_cost = |item: &&str| item.len() as u64;
    let paced: Vec<_> = limiter.pace(["a", "bbb"], "k", get_cost).map(record).collect();
    assert_eq!(paced, [("a", 100), ("bbb", 400)]);
    let stream = limiter.pace_stream(futures_lite::stream::iter(["cc", "d"]), "k", get_cost);
    assert_eq!(block_on(stream.map(record).collect::<Vec<_>>()), [("cc", 600), ("d", 700)]);
}
