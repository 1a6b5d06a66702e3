//! Interrupts a call before each of its writes in turn. Real kills rarely hit the short steps of a
//! commit, and recovery depends only on the mapping's contents, so unwinding is equivalent.

use std::cell::Cell;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, UNIX_EPOCH};

use crate::{Claim, Limiter, ManualClock, Store};

thread_local!(static STORES_UNTIL_CRASH: Cell<u64> = const { Cell::new(u64::MAX) });

pub(super) fn count_store() {
    if STORES_UNTIL_CRASH.replace(STORES_UNTIL_CRASH.get().wrapping_sub(1)) == 0 {
        resume_unwind(Box::new(()));
    }
}

/// Returns whether `call` ended within `store_count` writes.
fn run_until_crash(store_count: u64, call: impl FnOnce()) -> bool {
    STORES_UNTIL_CRASH.set(store_count);
    let result = catch_unwind(AssertUnwindSafe(call));
    STORES_UNTIL_CRASH.set(u64::MAX);
    assert!(result.as_ref().err().is_none_or(|payload| payload.is::<()>()), "the call panicked");
    result.is_ok()
}

/// `stored_count` keys exist beforehand. The call charges `keys`, at a later time if `is_later`,
/// which enlarges a sliding record. Returns the number of writes.
fn check_every_crash_point(stored_count: u32, keys: &[u32], is_later: bool) -> u64 {
    let root = tempfile::tempdir_in("/dev/shm").unwrap();
    let clock = ManualClock::new(UNIX_EPOCH + Duration::from_secs(1_800_000_000)).unwrap();
    let store = Store::builder(&format!("shm://test?directory={}", root.path().display()));
    let store = store.clock(clock.clone()).max_bytes(64 * 1024).build().unwrap();
    let limiter = Limiter::builder("9/hour").name("api").store(store.clone()).build().unwrap();
    (0..stored_count).for_each(|key| drop(limiter.try_acquire(key).unwrap()));
    clock.advance(Duration::from_secs(is_later.into())).unwrap();

    let user_directory = root.path().read_dir().unwrap().next().unwrap().unwrap().path();
    let path = user_directory.join("store-test");
    let file = std::fs::OpenOptions::new().write(true).open(&path).unwrap();
    let snapshot = std::fs::read(&path).unwrap();
    let used_pages: Vec<_> = (0..)
        .step_by(4096)
        .zip(snapshot.chunks(4096))
        .filter(|page| *page.1 != [0; 4096])
        .collect();
    let key_strings: Vec<_> = keys.iter().map(u32::to_string).collect();
    let charge_keys = || {
        let claims = key_strings.iter().map(|key| (&limiter, Claim::new(key.as_str())));
        assert!(crate::try_acquire_all(claims).unwrap().allowed());
    };
    let all_keys = || (0..stored_count).chain(keys.iter().copied());
    let read_usage = || all_keys().map(|key| limiter.peek(key).unwrap().used()).collect::<Vec<_>>();
    let expect_usage = |call_count: u64| {
        let get_used =
            |key| u64::from(key < stored_count) + call_count * u64::from(keys.contains(&key));
        all_keys().map(get_used).collect::<Vec<_>>()
    };

    let mut committed_count = 0;
    for store_count in 0.. {
        let has_ended = run_until_crash(store_count, charge_keys);
        // The process that recovers may crash too.
        run_until_crash(store_count % 23, || drop(read_usage()));
        let usage = read_usage();
        // Once a crash has left the call committed, every later crash must.
        committed_count |= u64::from(has_ended || usage != expect_usage(0));
        assert_eq!(usage, expect_usage(committed_count), "crash at write {store_count}");
        // A stale commit bit would commit half of this interrupted call.
        run_until_crash(store_count, charge_keys);
        assert!([0, 1].map(|extra| expect_usage(committed_count + extra)).contains(&read_usage()));
        if has_ended {
            return store_count;
        }
        // Every shard has been recovered, and no extent has leaked.
        (0..32).for_each(|key| drop(limiter.peek(key).unwrap()));
        assert!(file.metadata().unwrap().blocks() * 512 <= store.used_bytes().unwrap() as u64);
        super::super::system::release_range(&file, 0, 1 << 30).unwrap();
        used_pages.iter().for_each(|(offset, page)| file.write_all_at(page, *offset).unwrap());
    }
    unreachable!()
}

#[test]
fn crash_at_any_write_leaves_a_call_on_one_key_whole_or_absent() {
    for (key, is_later) in [(0, false), (0, true), (100, false)] {
        assert!(check_every_crash_point(8, &[key], is_later) > 15);
    }
}

#[test]
fn crash_at_any_write_leaves_a_call_across_shards_whole_or_absent() {
    for is_later in [false, true] {
        assert!(check_every_crash_point(8, &[0, 1, 2, 3, 4, 5, 100, 101], is_later) > 150);
    }
}

#[test]
fn crash_at_any_write_of_a_rebuild_loses_no_key() {
    let new_keys: Vec<_> = (100..130).collect();
    assert!(check_every_crash_point(14, &new_keys, false) > 700);
}
