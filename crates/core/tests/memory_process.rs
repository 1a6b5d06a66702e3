//! The memory store's effect on its process: heap growth, memory limits and `fork`. This is a
//! binary of its own because it replaces the allocator.

#![cfg(unix)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use paceline::{
    Claim, ErrorKind, EventLog, Limit, Limiter, ManualClock, OnStoreError, Rule, Store,
    try_acquire_all,
};

const MAX_BYTES: usize = 256 * 1024;
/// At 50 bytes each, ten times `MAX_BYTES`.
const INPUT_COUNT: u64 = MAX_BYTES as u64 * 10 / 50;

thread_local! {
    static ALLOCATED_BYTES: Cell<isize> = const { Cell::new(0) };
    static ALLOCATION_COUNT: Cell<usize> = const { Cell::new(0) };
}

/// Counts each thread's allocations, rounded as glibc's allocator rounds them.
struct CountingAllocator;

fn round_allocation(layout: Layout) -> isize {
    (layout.size() + 8).next_multiple_of(16).max(32) as isize
}

// SAFETY: every call is forwarded to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED_BYTES.set(ALLOCATED_BYTES.get() + round_allocation(layout));
        ALLOCATION_COUNT.set(ALLOCATION_COUNT.get() + 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        ALLOCATED_BYTES.set(ALLOCATED_BYTES.get() - round_allocation(layout));
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn open_store(url: &str, max_bytes: Option<usize>) -> (Store, ManualClock) {
    let clock = ManualClock::new(SystemTime::now()).unwrap();
    let builder = Store::builder(url).clock(clock.clone());
    (
        max_bytes
            .into_iter()
            .fold(builder, |builder, bytes| builder.max_bytes(bytes))
            .build()
            .unwrap(),
        clock,
    )
}

fn build_limiter(limit: &str) -> (Limiter, ManualClock) {
    let (store, clock) = open_store("memory://", Some(MAX_BYTES));
    (Limiter::builder(limit).store(store).build().unwrap(), clock)
}

/// The heap growth from calling `call` with each index below [`INPUT_COUNT`].
fn measure_growth(call: impl FnMut(u64)) -> usize {
    let initial_bytes = ALLOCATED_BYTES.get();
    (0..INPUT_COUNT).for_each(call);
    (ALLOCATED_BYTES.get() - initial_bytes).max(0) as usize
}

/// The lower bound shows that the input did fill the store.
#[track_caller]
fn assert_fills_within_bound(label: &str, call: impl FnMut(u64)) {
    let growth = measure_growth(call);
    assert!((MAX_BYTES / 2..=MAX_BYTES).contains(&growth), "{label}: {growth} bytes");
}

#[test]
fn max_bytes_bounds_growth_from_new_keys() {
    for (limit, length) in [("5/hour", 8), ("5/hour burst 5", 36), ("5/day calendar; 2/s", 200)] {
        let (limiter, _clock) = build_limiter(limit);
        assert_fills_within_bound(limit, |index| {
            drop(limiter.try_acquire(format!("{index:0length$}")))
        });
    }
    for item_count in [2, 8] {
        let (limiter, _clock) = build_limiter("5/hour");
        assert_fills_within_bound("try_acquire_all", |index| {
            drop(try_acquire_all(
                (0..item_count).map(|item| (&limiter, index * item_count + item)),
            ));
        });
    }
}

#[test]
fn max_bytes_bounds_growth_of_existing_keys() {
    // The second bucket's level outgrows its inline form on a key's second call.
    for (limit, cost) in [("100/hour", 1), ("100000/30d burst 100000", 300)] {
        let (limiter, clock) = build_limiter(limit);
        assert_fills_within_bound(limit, |index| {
            if index % 3000 == 0 {
                clock.advance(Duration::from_millis(1)).unwrap();
            }
            drop(limiter.try_acquire((index % 3000, cost)));
        });
    }
}

#[test]
fn max_bytes_bounds_growth_from_settle_block_and_reset() {
    for limit in ["1/hour", "1/hour fixed"] {
        let (limiter, _clock) = build_limiter(limit);
        let charge = |key: u64| limiter.try_acquire(key).ok()?.into_parts().1;
        let mut receipts = Vec::with_capacity(INPUT_COUNT as usize);
        assert_fills_within_bound(limit, |index| match index.checked_sub(INPUT_COUNT / 2) {
            None => receipts.extend(charge(index)),
            Some(_) => drop(receipts.pop().map(|receipt| limiter.settle(receipt, 9))),
        });
    }
    let (limiter, _clock) = build_limiter("1/hour");
    assert_fills_within_bound("block", |key| drop(limiter.block(key, Duration::from_secs(60))));
    let (limiter, _clock) = build_limiter("1/hour");
    assert_fills_within_bound("reset", |key| drop((limiter.try_acquire(key), limiter.reset(key))));
}

#[test]
fn max_bytes_bounds_growth_from_many_periods() {
    let build_limit =
        |index| Limit::from(Rule::sliding(1, Duration::from_secs(index + 1)).unwrap());
    let (limiter, _clock) = build_limiter("1/hour");
    let growth = measure_growth(|index| {
        assert!(limiter.peek(Claim::new(index).limit(&build_limit(index))).unwrap().allowed());
    });
    assert!(growth < MAX_BYTES / 16, "peek: {growth} bytes");
    let (limiter, _clock) = build_limiter("1/hour");
    assert_fills_within_bound("try_acquire", |index| {
        drop(limiter.try_acquire(Claim::new(index).limit(&build_limit(index))));
    });
}

#[test]
fn max_bytes_bounds_growth_of_event_log() {
    for (key_count, id_length) in [(1, 8), (1, 1000), (100, 20), (INPUT_COUNT, 20)] {
        let store = open_store("memory://", Some(MAX_BYTES)).0;
        let log = EventLog::builder("10000/hour").store(store).build().unwrap();
        assert_fills_within_bound(&format!("{key_count} keys, ids of {id_length}"), |index| {
            drop(log.add(index % key_count, format!("{index:0id_length$}")));
        });
        assert!(log.remove(0_u64, "0".repeat(id_length)).unwrap());
    }
}

#[test]
fn max_bytes_bounds_growth_of_outage_fallback() {
    // The store cannot create its directory, so every call fails.
    let file = tempfile::NamedTempFile::new().unwrap();
    let store = open_store(&format!("file://{}", file.path().display()), Some(MAX_BYTES)).0;
    let builder = Limiter::builder("1/hour").name("fallback").on_store_error(OnStoreError::Local);
    let limiter = builder.store(store).build().unwrap();
    assert!(limiter.try_acquire("first").unwrap().degraded());
    assert_fills_within_bound("fallback", |key| drop(limiter.try_acquire(key)));
    assert!(!limiter.try_acquire("first").unwrap().allowed());
}

#[test]
fn decision_on_existing_key_up_to_39_bytes_does_not_allocate() {
    for limit in ["1000/hour", "1/hour burst 9", "9/hour fixed", "9/day calendar; 1000/s"] {
        let (limiter, _clock) = build_limiter(limit);
        for key in [0, 1, 15, 16, 39].map(|length| "k".repeat(length)) {
            (0..2).for_each(|_| drop(limiter.try_acquire(&key)));
            let initial_count = ALLOCATION_COUNT.get();
            assert!(limiter.try_acquire(&key).unwrap().allowed());
            assert_eq!(ALLOCATION_COUNT.get(), initial_count, "{limit}, key {key:?}");
        }
    }
}

/// Runs `work` in a forked child, and returns its wait status. A child that hangs gets `SIGALRM`.
fn run_in_child(work: impl FnOnce()) -> i32 {
    // SAFETY: the child ends with `_exit`, so it never returns to the test harness.
    unsafe {
        let (process_id, mut status) = (libc::fork(), 0);
        assert!(process_id >= 0);
        if process_id == 0 {
            libc::alarm(30);
            libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
        }
        libc::waitpid(process_id, &mut status, 0);
        status
    }
}

#[test]
fn child_forked_during_calls_has_no_held_lock_and_no_partial_charge() {
    let [first, second] = [(); 2].map(|()| Limiter::new("1000000000/day").unwrap());
    let (log, is_done) = (EventLog::new("5/day").unwrap(), AtomicBool::new(false));
    let run_calls = |round: u64| {
        let key = round % 3;
        assert!(try_acquire_all([(&first, key), (&second, key)]).unwrap().allowed());
        assert!(first.try_acquire("").unwrap().allowed() && log.add(key, "id").unwrap().allowed());
    };
    run_calls(0);
    let failure = std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                (0..).take_while(|_| !is_done.load(Ordering::Relaxed)).for_each(run_calls)
            });
        }
        let check_child = || {
            for key in 0..3_u64 {
                assert_eq!(first.peek(key).unwrap().used(), second.peek(key).unwrap().used());
                run_calls(key);
            }
        };
        let failure = (0..60).map(|_| run_in_child(check_child)).find(|status| *status != 0);
        is_done.store(true, Ordering::Relaxed);
        failure
    });
    assert_eq!(failure, None);
}

#[test]
#[cfg(target_os = "linux")]
fn default_max_bytes_follows_resource_limit() {
    const PROCESS_LIMIT: u64 = 120_000_000;
    let status = run_in_child(|| {
        let limit = libc::rlimit { rlim_cur: PROCESS_LIMIT, rlim_max: PROCESS_LIMIT };
        // SAFETY: `limit` is valid for reads.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_DATA, &limit) }, 0);
        let limiter =
            Limiter::builder("1/day").store(open_store("memory://", None).0).build().unwrap();
        let error =
            (0_u64..).find_map(|index| limiter.try_acquire(format!("{index:0160}")).err()).unwrap();
        assert_eq!(error.kind(), ErrorKind::Store);
        assert!(error.to_string().contains(&format!("max_bytes={}", PROCESS_LIMIT / 4)), "{error}");
    });
    assert_eq!(status, 0);
}
