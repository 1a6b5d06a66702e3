//! Growth, `max_bytes`, a full file system, and the reuse of expired keys' space.

use std::os::unix::fs::MetadataExt;

use paceline::{Claim, ErrorKind, EventLog, Limiter, ManualClock, Store};

use super::child::{ChildProcess, get_child_argument};
use super::{TestSegment, build_limiter};
use crate::support::{START, assert_error, create_clock_at, ms, secs, wait_until};

fn get_allocated_bytes(segment: &TestSegment) -> u64 {
    std::fs::metadata(segment.get_path()).unwrap().blocks() * 512
}

/// Fills the store of a `2/hour fixed` limiter, and checks what a full store promises.
fn assert_fills_and_recovers(limiter: &Limiter, clock: &ManualClock, message: &str) -> usize {
    let keys = (0..).take_while(|key| limiter.try_acquire(*key).is_ok());
    let stored_count = keys.count() as i32;
    assert_error(limiter.try_acquire(stored_count), ErrorKind::Store, message);
    assert!((0..stored_count).all(|key| limiter.try_acquire(key).unwrap().used() == 2));
    assert!((0..stored_count).all(|key| !limiter.try_acquire(key).unwrap().allowed()));
    clock.advance(secs(3600)).unwrap();
    // Longer keys, which cannot simply take the old entries.
    assert!(
        (0..stored_count / 3)
            .all(|key| limiter.try_acquire(format!("{key:30}")).unwrap().allowed())
    );
    stored_count as usize
}

#[test]
fn full_store_keeps_its_keys_within_max_bytes_and_reuses_expired_space() {
    for max_bytes in [64 * 1024, 1 << 20] {
        let segment = TestSegment::new();
        let limiter = build_limiter("2/hour fixed", segment.build_store().max_bytes(max_bytes));
        let message = format!("max_bytes={max_bytes}");
        let stored_count = assert_fills_and_recovers(&limiter, &segment.clock, &message);
        assert!(stored_count > max_bytes / 300, "{stored_count} keys in {max_bytes} bytes");
        (0..max_bytes / 100).for_each(|key| drop(limiter.try_acquire(key)));
        assert!(get_allocated_bytes(&segment) <= max_bytes as u64);
    }
}

#[test]
fn full_tmpfs_gives_an_error_and_recovers_when_keys_expire() {
    if let Some(url) = get_child_argument() {
        let clock = create_clock_at(START);
        let limiter = build_limiter("2/hour fixed", Store::builder(&url).clock(clock.clone()));
        assert!(assert_fills_and_recovers(&limiter, &clock, "is full: enlarge it") > 2000);
        std::fs::write("/dev/shm/other", vec![1; 1 << 20]).unwrap_err();
        let unopened = build_limiter("1/s", Store::builder("shm://second"));
        return assert_error(unopened.try_acquire("k"), ErrorKind::Store, "is full: enlarge it");
    }
    let mounts = "mount -t tmpfs -o size=1m tmpfs /dev/shm";
    ChildProcess::spawn_test_with_mounts(mounts, "shm://app").finish();
}

#[test]
fn all_or_none_call_that_exceeds_max_bytes_charges_nothing() {
    let segment = TestSegment::new();
    let limiter = build_limiter("5/hour", segment.build_store().max_bytes(64 * 1024));
    let charge_keys = |first: usize| {
        let keys: Vec<_> = (first..first + 8).map(|key| key.to_string()).collect();
        paceline::try_acquire_all(keys.iter().map(|key| (&limiter, Claim::new(key.as_str()))))
            .map(drop)
    };
    let first_failed = (0..).step_by(8).find(|&first| charge_keys(first).is_err()).unwrap();
    assert!(first_failed > 100);
    assert!(
        (0..first_failed + 8)
            .all(|key| limiter.peek(key).unwrap().used() == u64::from(key < first_failed))
    );
}

#[test]
fn sliding_keys_of_a_full_store_can_still_grow() {
    let segment = TestSegment::new();
    let limiter = build_limiter("20/hour", segment.build_store().max_bytes(256 * 1024));
    assert!((0..).take_while(|key| limiter.try_acquire(*key).is_ok()).count() > 500);
    // Keys are placed at random, so their growth has to fit the margin of a single shard.
    for expected_used in 2..=20 {
        segment.clock.advance(secs(1)).unwrap();
        assert!((0..2).all(|key| limiter.try_acquire(key).unwrap().used() == expected_used));
    }
}

#[test]
fn size_is_stable_under_steady_churn() {
    let segment = TestSegment::new();
    let limiter = build_limiter("1/s", segment.build_store());
    let measure_after = |keys: std::ops::Range<u32>| {
        for key in keys {
            assert!(limiter.try_acquire(format!("{key:08}")).unwrap().allowed());
            segment.clock.advance(ms(1)).unwrap();
        }
        get_allocated_bytes(&segment)
    };
    let (early, late) = (measure_after(0..5_000), measure_after(5_000..30_000));
    assert!(late < early * 3 / 2, "{early} bytes, then {late}");
}

#[test]
fn idle_store_returns_the_memory_of_expired_keys() {
    let segment = TestSegment::new();
    let store = segment.build_store().build().unwrap();
    let limiter = Limiter::builder("1/minute").name("api").store(store.clone()).build().unwrap();
    let daily = Limiter::builder("5/day").name("daily").store(store.clone()).build().unwrap();
    (0..10_000).for_each(|key| assert!(limiter.try_acquire(key).unwrap().allowed()));
    segment.clock.advance(secs(1)).unwrap();
    assert!(daily.try_acquire("k").unwrap().allowed());
    assert_eq!(store.used_bytes(), Some(get_allocated_bytes(&segment) as usize));
    assert!(get_allocated_bytes(&segment) > 1 << 20);
    segment.clock.advance(secs(120)).unwrap();
    wait_until("the sweeper has run", || get_allocated_bytes(&segment) <= 16 * 1024);
    assert_eq!(daily.peek("k").unwrap().used(), 1);
}

#[test]
fn long_keys_stay_distinct_and_take_bounded_space() {
    let segment = TestSegment::new();
    let limiter = build_limiter("1/hour", segment.build_store());
    for expected in [true, false] {
        assert!(
            (0..1000).all(
                |key| limiter.try_acquire(format!("{key:8000}")).unwrap().allowed() == expected
            )
        );
    }
    assert!(get_allocated_bytes(&segment) < 1 << 20);
}

#[test]
fn event_log_grows_beyond_an_equal_share_of_max_bytes() {
    let segment = TestSegment::new();
    let store = segment.build_store().max_bytes(2 << 20).build().unwrap();
    let log = EventLog::builder("400/day").name("posts").store(store).build().unwrap();
    let ids: Vec<_> = (0..400).map(|index| format!("{index:100}")).collect();
    assert!(ids.iter().all(|id| log.add("k", id.as_str()).unwrap().counted()));
    assert_eq!(log.recent("k", None).unwrap().len(), 400);
}
