//! The memory store: capacity, expiry, key lengths and statistics.

use paceline::{Claim, ErrorKind, EventLog, Limit, Limiter, MAX_KEY_BYTES, ManualClock, Store};

use crate::support::{
    MEMORY, START, StoreFixture, assert_error, build_isolated_store, create_clock_at,
    find_log_lines, list_limits_of_each_kind, ms, secs, wait_until,
};

const MAX_BYTES: usize = 1 << 20;

fn build_small_store() -> (Store, ManualClock) {
    let clock = create_clock_at(START);
    (build_isolated_store(MEMORY).max_bytes(MAX_BYTES).clock(clock.clone()).build().unwrap(), clock)
}

fn build_limiter(limit: &str, store: &Store) -> Limiter {
    Limiter::builder(limit).store(store.clone()).build().unwrap()
}

fn format_key(index: usize, length: usize) -> String {
    format!("{index:0length$}")
}

/// Adds keys of `length` bytes until one fails, and returns how many were added.
fn fill_store(limiter: &Limiter, length: usize) -> usize {
    let charge = |index| limiter.try_acquire(format_key(index, length));
    let key_count = (0..MAX_BYTES).take_while(|&index| charge(index).is_ok()).count();
    assert_error(charge(key_count), ErrorKind::Store, "max_bytes");
    key_count
}

#[test]
fn live_key_is_not_evicted_by_two_million_others() {
    let limiter = StoreFixture::new(MEMORY).limiter("1/minute");
    assert!(limiter.try_acquire("A").unwrap().allowed());
    assert!(!limiter.try_acquire("A").unwrap().allowed());
    assert!((0..2_000_000_u64).all(|key| limiter.try_acquire(key).unwrap().allowed()));
    assert!(!limiter.try_acquire("A").unwrap().allowed());
    assert!((0..2_000_000_u64).step_by(997).all(|key| !limiter.peek(key).unwrap().allowed()));
}

#[test]
fn every_operation_works_on_keys_of_every_length() {
    for limit in list_limits_of_each_kind(2) {
        let limiter = StoreFixture::new(MEMORY).limiter(&limit);
        for length in (0..42).chain([160, 161, MAX_KEY_BYTES - 1, MAX_KEY_BYTES]) {
            let key = &"k".repeat(length);
            let get_used = || limiter.peek(key).unwrap().used();
            assert_eq!(limiter.try_acquire(key).unwrap().used(), 1, "{limit}, length {length}");
            let (verdict, receipt) = limiter.try_acquire(key).unwrap().into_parts();
            assert_eq!((verdict.used(), &receipt.as_ref().unwrap().key()), (2, key));
            assert!(!limiter.try_acquire(key).unwrap().allowed());
            limiter.settle(receipt.unwrap(), 0).unwrap();
            assert_eq!(get_used(), 1);
            limiter.block(key, secs(5)).unwrap();
            assert_eq!(limiter.try_acquire(key).unwrap().retry_after(), secs(5));
            limiter.reset(key).unwrap();
            limiter.try_acquire(key).unwrap().settle(5).unwrap();
            assert_eq!(get_used(), 5);
        }
    }
}

#[test]
fn limiters_of_one_name_share_usage_but_not_stats() {
    let fixture = StoreFixture::new(MEMORY);
    let build = || fixture.builder("5/hour").name("shared").build().unwrap();
    let run_calls = |limiter: &Limiter, key: &str, call_count| {
        (0..call_count).for_each(|_| drop((limiter.try_acquire(key), limiter.peek(key))));
        (limiter.stats().allowed, limiter.stats().refused)
    };
    let (first, second) = (build(), build());
    assert_eq!(run_calls(&first, "k", 3), (3, 0));
    assert_eq!(run_calls(&second, "k", 4), (2, 2));
    assert_eq!(run_calls(&first, "k", 1), (3, 1));
    drop(first);
    assert_eq!(run_calls(&build(), "", 7), (5, 2));
    assert_eq!(run_calls(&second, "", 1), (2, 3));
}

#[test]
fn refusal_that_starts_block_or_times_out_is_counted_once() {
    let limiter =
        StoreFixture::new(MEMORY).builder("1/hour").block_for(secs(7200)).build().unwrap();
    limiter.acquire("k").unwrap();
    assert!(limiter.acquire(Claim::new("k").timeout(ms(1))).is_err());
    assert_eq!(limiter.try_acquire("k").unwrap().retry_after(), secs(7200));
    assert_eq!(limiter.try_acquire("k").unwrap().retry_after(), secs(7200));
    assert_eq!((limiter.stats().allowed, limiter.stats().refused), (1, 3));
}

#[test]
fn thousands_of_rules_on_one_limiter_keep_separate_usage_and_are_swept() {
    let fixture = StoreFixture::new(MEMORY);
    let limiter = fixture.limiter("1/s");
    let limits: Vec<Limit> =
        (1..=3000).map(|period| format!("2/{period}s").parse().unwrap()).collect();
    for expected in [true, true, false] {
        for limit in &limits {
            assert_eq!(
                limiter.try_acquire(Claim::new("k").limit(limit)).unwrap().allowed(),
                expected
            );
        }
    }
    assert!(fixture.store.used_bytes().unwrap() > 500_000);
    fixture.advance(secs(3000));
    wait_until("the tables are removed", || fixture.store.used_bytes().unwrap() < 2000);
}

#[test]
fn dropped_limiter_releases_all_of_its_bytes() {
    let (store, _clock) = build_small_store();
    let limiter = build_limiter("5/minute; 9/day", &store);
    fill_store(&limiter, 50);
    drop(limiter);
    // The sweeper can hold a reference for the duration of a sweep.
    wait_until("the bytes are released", || store.used_bytes() == Some(0));
}

#[test]
fn full_store_is_logged_once() {
    let count_warnings = || find_log_lines("max_bytes=77777").len();
    assert_eq!(count_warnings(), 0);
    let store = build_isolated_store(MEMORY).max_bytes(77_777).build().unwrap();
    fill_store(&build_limiter("1/day", &store), 8);
    assert_eq!(count_warnings(), 1);
}

#[test]
fn full_store_fails_new_keys_and_serves_existing_keys() {
    for limit in list_limits_of_each_kind(2) {
        for (length, expected_bytes) in [(8, 33..120), (36, 57..200), (8000, 200..400)] {
            let limiter = build_limiter(&limit, &build_small_store().0);
            assert!(limiter.try_acquire("early").unwrap().allowed());
            let key_count = fill_store(&limiter, length);
            assert!(expected_bytes.contains(&(MAX_BYTES / key_count)), "{limit}: {key_count} keys");
            assert!(limiter.try_acquire("early").unwrap().allowed());
            assert!(!limiter.try_acquire("early").unwrap().allowed());
            let refused = limiter.try_acquire((format_key(key_count, length), 3));
            assert!(!refused.unwrap().allowed());
        }
    }
}

#[test]
fn flood_on_one_limiter_leaves_capacity_for_others() {
    let (store, clock) = build_small_store();
    let flooded = build_limiter("100/hour", &store);
    let key_count = fill_store(&flooded, 100);
    for _ in 0..5 {
        clock.advance(ms(1)).unwrap();
        (0..2 * key_count).for_each(|index| drop(flooded.try_acquire(format_key(index, 100))));
    }
    let (other, log) = (build_limiter("1/hour", &store), EventLog::builder("1/hour").store(store));
    assert!((0..200_u32).all(|key| other.try_acquire(key).unwrap().allowed()));
    assert!(log.build().unwrap().add("k", "id").unwrap().allowed());
}

#[test]
fn sliding_rule_in_full_store_never_releases_early() {
    let (store, clock) = build_small_store();
    let limiter = build_limiter("20/10s", &store);
    let key_count = fill_store(&limiter, 8);
    // Second hits use up the bytes that remain for existing keys.
    clock.advance(ms(1)).unwrap();
    (0..key_count).for_each(|index| drop(limiter.try_acquire(format_key(index, 8)).unwrap()));
    let (key, mut admitted_times) = (&format_key(key_count - 1, 8), vec![0, 1]);
    for millis in (101..10_000).step_by(100) {
        clock.advance(ms(100)).unwrap();
        if limiter.try_acquire(key).unwrap().allowed() {
            admitted_times.push(millis);
        }
    }
    assert_eq!(admitted_times.len(), 20);
    let retry_after = limiter.peek(key).unwrap().retry_after();
    assert_eq!(retry_after, ms(admitted_times[19] + 10_000 - 9901));
    clock.advance(retry_after).unwrap();
    assert!(limiter.try_acquire(key).unwrap().allowed());
}

#[test]
fn charge_from_before_reset_is_not_refunded_in_full_store() {
    let limiter = build_limiter("2/day", &build_small_store().0);
    // Its length gives it a table of its own, so that it can be added again after the reset.
    let key = &format_key(0, 30);
    let mut before_reset = limiter.try_acquire(key).unwrap();
    fill_store(&limiter, 8);
    (0..20_000_u32).for_each(|other| drop(limiter.block(other, secs(1))));
    limiter.reset(key).unwrap();
    assert_eq!(limiter.try_acquire(key).unwrap().used(), 1);
    before_reset.refund().unwrap();
    assert_eq!(limiter.peek(key).unwrap().used(), 1);
}

#[test]
fn expired_keys_of_idle_limiter_free_capacity_for_another() {
    for limit in list_limits_of_each_kind(2) {
        let (store, clock) = build_small_store();
        let [idle, busy] = [(); 2].map(|()| build_limiter(&limit, &store));
        let key_count = fill_store(&idle, 150);
        clock.advance(secs(86_400)).unwrap();
        wait_until("the idle limiter's keys are swept", || fill_store(&busy, 150) > key_count / 2);
    }
}

#[test]
fn peeks_and_refusals_store_nothing() {
    let (store, _clock) = build_small_store();
    let limiter = build_limiter("1/day", &store);
    for key in 0..100_000_u64 {
        assert!(limiter.peek(key).unwrap().allowed());
        assert!(!limiter.try_acquire((key, 2)).unwrap().allowed());
    }
    assert!(store.used_bytes().unwrap() < MAX_BYTES / 32);
    assert!(limiter.try_acquire("new").unwrap().allowed());
}

#[test]
fn unnamed_limiters_do_not_share_usage() {
    let [first, second] = [(); 2].map(|()| Limiter::new("1/day").unwrap());
    assert!(first.try_acquire("k").unwrap().allowed());
    assert!(second.try_acquire("k").unwrap().allowed());
    assert!(!first.clone().try_acquire("k").unwrap().allowed());
}
