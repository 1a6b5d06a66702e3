//! `concurrent` rules.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fastrand::Rng;
use futures_lite::future::{block_on, poll_once};
use paceline::{Claim, ErrorKind, Limiter, OnStoreError, Permit, try_acquire_permit_all};

use crate::support::{
    MEMORY, RedisServer, StoreFixture, TEST_TIMEOUT, assert_error, build_isolated_store,
    find_free_port, find_log_lines, for_each_backend, for_each_store, list_backend_urls, ms,
    run_concurrently, secs, wait_until,
};

/// A limiter whose permits are not renewed during a test, so that the slot count is exact.
fn build_limiter(fixture: &StoreFixture, limit: &str) -> Limiter {
    fixture.builder(limit).permit_ttl(secs(3600)).build().unwrap()
}

fn count_holders(limiter: &Limiter, key: &str) -> u64 {
    limiter.get_usage(key).unwrap().rules.last().unwrap().used
}

#[test]
fn slot_is_held_until_release_or_drop_and_release_is_idempotent() {
    for_each_store(|fixture| {
        let limiter = build_limiter(fixture, "2 concurrent");
        let [first, second] = [1, 500].map(|cost| limiter.acquire_permit(("k", cost)).unwrap());
        let refused = limiter.try_acquire_permit("k").unwrap();
        assert_eq!(
            (refused.allowed(), refused.limit(), refused.retry_after()),
            (false, 2, secs(1))
        );
        assert!(limiter.try_acquire_permit("other").unwrap().allowed());
        drop(refused);
        first.release();
        first.release();
        drop(first);
        assert_eq!(count_holders(&limiter, "k"), 1);
        drop(second);
        assert_eq!(count_holders(&limiter, "k"), 0);
    });
}

#[test]
fn rate_and_slot_are_charged_together_or_not_at_all() {
    for_each_store(|fixture| {
        let limiter = build_limiter(fixture, "3/minute; 1 concurrent");
        let list_used = || {
            limiter.get_usage("k").unwrap().rules.iter().map(|rule| rule.used).collect::<Vec<_>>()
        };
        let mut permit = limiter.acquire_permit(("k", 3)).unwrap();
        permit.parts()[0].settle(2).unwrap();
        assert!(!limiter.try_acquire_permit("k").unwrap().allowed());
        assert_eq!(list_used(), [2, 1]);
        permit.release();
        assert_eq!(limiter.try_acquire_permit(("k", 2)).unwrap().retry_after(), secs(60));
        assert_eq!(list_used(), [2, 0]);
    });
}

#[test]
fn permit_on_several_items_counts_each_slot() {
    for_each_store(|fixture| {
        let (pair, single) =
            (build_limiter(fixture, "2 concurrent"), build_limiter(fixture, "1 concurrent"));
        assert!(!try_acquire_permit_all([(&single, "k"), (&single, "k")]).unwrap().allowed());
        let permit =
            try_acquire_permit_all([(&pair, "k"), (&pair, "k"), (&single, "other")]).unwrap();
        assert_eq!((count_holders(&pair, "k"), count_holders(&single, "other")), (2, 1));
        permit.release();
        assert_eq!((count_holders(&pair, "k"), count_holders(&single, "other")), (0, 0));
    });
}

#[test]
fn call_without_permit_on_concurrent_limit_is_config_error() {
    let limiter = Limiter::new("5/s; 1 concurrent").unwrap();
    assert_error(limiter.try_acquire("k"), ErrorKind::Config, "acquire_permit");
    assert_error(limiter.acquire("k"), ErrorKind::Config, "acquire_permit");
    assert_error(paceline::try_acquire_all([(&limiter, "k")]), ErrorKind::Config, "acquire_permit");
    assert_eq!(limiter.peek("k").unwrap().used(), 0);
    assert_error(
        Limiter::builder("1 concurrent").permit_ttl(ms(1)).build(),
        ErrorKind::Config,
        "permit_ttl",
    );
    assert_error(
        Limiter::new("0 concurrent").unwrap().acquire_permit("k"),
        ErrorKind::RateLimited,
        "never",
    );
}

#[test]
fn reset_keeps_live_permits() {
    for_each_store(|fixture| {
        let limiter = build_limiter(fixture, "5/minute; 1 concurrent");
        let permit = limiter.acquire_permit("k").unwrap();
        limiter.reset("k").unwrap();
        assert!(!limiter.try_acquire_permit("k").unwrap().allowed());
        permit.release();
        assert!(limiter.try_acquire_permit("k").unwrap().allowed());
    });
}

#[test]
fn wait_for_slot_ends_on_release_or_timeout_and_leaves_manual_clock_alone() {
    for_each_store(|fixture| {
        let limiter = build_limiter(fixture, "1 concurrent");
        let holder = limiter.acquire_permit("k").unwrap();
        for timeout in [Duration::ZERO, ms(30)] {
            assert_error(
                limiter.acquire_permit(Claim::new("k").timeout(timeout)),
                ErrorKind::RateLimited,
                "retry",
            );
        }
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| limiter.acquire_permit("k").unwrap().used());
            wait_until("the call waits", || limiter.stats().waiting == 1);
            drop(holder);
            assert_eq!(waiter.join().unwrap(), 1);
        });
        assert_eq!(fixture.elapsed(), ms(0));
    });
}

#[test]
fn cancellation_at_any_poll_leaks_no_slot() {
    for_each_store(|fixture| {
        let limiter = build_limiter(fixture, "1 concurrent");
        for poll_count in 0..20 {
            let mut call = Box::pin(limiter.acquire_permit_async("k"));
            (0..poll_count % 4).find_map(|_| {
                std::thread::sleep(Duration::from_micros(50 * poll_count));
                block_on(poll_once(&mut call))
            });
        }
        wait_until("every slot is free", || count_holders(&limiter, "k") == 0);
    });
}

#[test]
fn threads_never_exceed_the_count_while_permits_are_renewed() {
    for url in list_backend_urls() {
        let store = build_isolated_store(&url).build().unwrap();
        let build = || {
            Limiter::builder("3 concurrent")
                .name("jobs")
                .store(store.clone())
                .permit_ttl(secs(2))
                .build()
                .unwrap()
        };
        let (in_progress, peak) = (AtomicU64::new(0), AtomicU64::new(0));
        run_concurrently(8, |thread_index| {
            let limiter = build();
            for job_index in 0..10 {
                let _permit = limiter.acquire_permit("k").unwrap();
                peak.fetch_max(in_progress.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
                std::thread::sleep(ms(if (thread_index, job_index) == (0, 0) { 600 } else { 5 }));
                in_progress.fetch_sub(1, Ordering::SeqCst);
            }
        });
        assert_eq!(peak.into_inner(), 3, "{url}");
        let limiter = build();
        wait_until("every slot is free", || count_holders(&limiter, "k") == 0);
    }
}

#[test]
fn renewal_keeps_slot_past_its_ttl() {
    for_each_backend(|fixture| {
        let limiter = fixture.builder("1 concurrent").permit_ttl(ms(200)).build().unwrap();
        let permit = limiter.acquire_permit("k").unwrap();
        for _ in 0..3 {
            fixture.advance(ms(90));
            // Several renewal intervals of real time, in which the store's clock stands still.
            std::thread::sleep(ms(400));
        }
        assert!(!permit.is_lost());
        assert!(!limiter.try_acquire_permit("k").unwrap().allowed());
    });
}

#[test]
fn expired_permit_is_lost_and_cannot_free_its_successor() {
    assert!(find_log_lines("\"stopped\" is lost").is_empty());
    for_each_store(|fixture| {
        if !fixture.store.is_shared() {
            return;
        }
        let limiter = build_limiter(fixture, "1 concurrent");
        let stale = limiter.acquire_permit("stopped").unwrap();
        fixture.advance(secs(3600) - ms(1));
        assert!(!stale.is_lost() && !limiter.try_acquire_permit("stopped").unwrap().allowed());
        fixture.advance(ms(1));
        let successor = limiter.acquire_permit("stopped").unwrap();
        assert!(block_on(stale.wait_until_lost()));
        stale.release();
        assert_eq!(count_holders(&limiter, "stopped"), 1);
        successor.release();
        assert!(!block_on(successor.wait_until_lost()));
    });
    assert!(!find_log_lines("\"stopped\" is lost").is_empty());
}

#[test]
fn limiters_with_different_ttls_share_slots() {
    let server = RedisServer::start();
    let fixture = StoreFixture::new(&server.url());
    let [long, short] = [3600, 600].map(|ttl| {
        fixture.builder("1 concurrent").name("jobs").permit_ttl(secs(ttl)).build().unwrap()
    });
    let _permit = long.acquire_permit("k").unwrap();
    fixture.advance(secs(1800));
    assert!(!short.try_acquire_permit("k").unwrap().allowed());
}

#[test]
fn local_policy_counts_slots_in_process_during_outage() {
    let store = build_isolated_store(&format!("redis://127.0.0.1:{}", find_free_port()))
        .timeout(TEST_TIMEOUT)
        .build()
        .unwrap();
    let builder = Limiter::builder("1 concurrent").name("jobs").store(store);
    let limiter = builder.on_store_error(OnStoreError::Local).build().unwrap();
    let permit = limiter.acquire_permit("k").unwrap();
    assert!(permit.degraded() && !limiter.try_acquire_permit("k").unwrap().allowed());
    drop(permit);
    assert!(limiter.try_acquire_permit("k").unwrap().allowed());
}

#[test]
fn lookup_cannot_add_concurrent_rule() {
    assert!(find_log_lines("7 concurrent").is_empty());
    let builder = StoreFixture::new(MEMORY).builder("2/day");
    let limiter = builder
        .limit_for_with(|_, answer| answer.send(Ok(Some("7 concurrent".into()))))
        .build()
        .unwrap();
    assert_eq!(limiter.try_acquire("k").unwrap().limit(), 2);
    assert_eq!(find_log_lines("7 concurrent").len(), 1);
}

#[test]
fn random_acquisitions_and_releases_equal_a_plain_count_on_every_backend() {
    for_each_backend(|fixture| {
        for seed in 0..8 {
            let mut random = Rng::with_seed(seed);
            let slot_count = random.choice([1, 3, 120]).unwrap();
            let limiter = build_limiter(fixture, &format!("{slot_count} concurrent"));
            let mut held: Vec<Permit> = Vec::new();
            for _ in 0..(20 * slot_count).clamp(100, 400) {
                fixture.advance(Duration::from_micros(random.choice([0, 1, 70_000]).unwrap()));
                if random.u8(..10) < 3 && !held.is_empty() {
                    held.swap_remove(random.usize(..held.len())).release();
                    continue;
                }
                let permit = limiter.try_acquire_permit("k").unwrap();
                assert_eq!(permit.allowed(), held.len() < slot_count, "seed {seed}");
                assert_eq!(permit.used() as usize, (held.len() + 1).min(slot_count), "seed {seed}");
                held.extend(permit.allowed().then_some(permit));
            }
        }
    });
}
