//! Row R4: heap bytes per key.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::num::NonZeroU32;

use governor::{Quota, RateLimiter};

use crate::keyed::GOVERNOR;
use crate::keys::Keys;
use crate::measure::{Case, build_limiter, decide_key};

const KEY_COUNT: usize = 1_000_000;

thread_local!(static ALLOCATED_BYTES: Cell<isize> = const { Cell::new(0) });

/// Counts the bytes that each thread has allocated, rounded as glibc's allocator rounds them.
struct CountingAllocator;

fn record_allocation(size: usize, sign: isize) {
    ALLOCATED_BYTES
        .set(ALLOCATED_BYTES.get() + sign * (size + 8).next_multiple_of(16).max(32) as isize);
}

// SAFETY: every call goes straight to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record_allocation(layout.size(), 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        record_allocation(layout.size(), -1);
        unsafe { System.dealloc(pointer, layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        record_allocation(layout.size(), -1);
        record_allocation(size, 1);
        unsafe { System.realloc(pointer, layout, size) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn measure_growth(keys: &Keys, admit: impl Fn(&String) -> bool) -> f64 {
    let before = ALLOCATED_BYTES.get();
    keys.for_each(|key| assert!(admit(key)));
    (ALLOCATED_BYTES.get() - before) as f64 / KEY_COUNT as f64
}

pub fn measure_bytes_per_key() {
    let keys = Keys::new(KEY_COUNT);
    let governor = RateLimiter::keyed(Quota::per_hour(NonZeroU32::new(10).unwrap()));
    let peer = measure_growth(&keys, |key| governor.check_key(key).is_ok());
    // The targets are 55 and 80 bytes, whatever the peer takes.
    let cases = [
        ("bucket", "10/hour burst 10", Some(peer / 55.0)),
        ("fixed", "10/hour fixed", None),
        ("sliding, one hit", "10/hour", Some(peer / 80.0)),
    ];
    for (kind, limit, target) in cases {
        let limiter = build_limiter(limit);
        let paceline = measure_growth(&keys, |key| decide_key(&limiter, key));
        let name = &format!("{kind}, 1M IPv4 keys");
        Case { row: "R4", name, unit: "B", target }.print(paceline, Some((GOVERNOR, peer)));
    }
}
