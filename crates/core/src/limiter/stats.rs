//! A limiter's statistics.

use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;
use thread_local::ThreadLocal;

/// One limiter's counts in this process. `peek` is not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Calls admitted.
    pub allowed: u64,
    /// Calls refused, including waits that timed out.
    pub refused: u64,
    /// The admitted and refused calls whose decision was degraded.
    pub degraded: u64,
    /// Calls that failed with a store error.
    pub errors: u64,
    /// Calls that are waiting now.
    pub waiting: u64,
}

/// The counts that are not kept in the shards of a memory store.
#[derive(Default)]
pub(super) struct Counters {
    /// Allowed, refused and degraded. Per thread, so that counting needs no atomic addition and no
    /// shared cache line.
    decisions: ThreadLocal<CachePadded<[AtomicU64; 3]>>,
    errors: AtomicU64,
    pub waiting: AtomicU64,
}

impl Counters {
    #[inline(never)]
    pub fn count(&self, is_allowed: bool, is_degraded: bool) {
        let counts = self.decisions.get_or_default();
        let increment =
            |count: &AtomicU64| count.store(count.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        increment(&counts[usize::from(!is_allowed)]);
        if is_degraded {
            increment(&counts[2]);
        }
    }

    pub fn count_error(&self) {
        self.errors.fetch_add(1, Ordering::Relaxed);
    }

    /// Adds the allowed and refused calls that the fast path counted.
    pub fn read_stats(&self, [allowed, refused]: [u64; 2]) -> Stats {
        let sum = |index: usize| -> u64 {
            self.decisions.iter().map(|counts| counts[index].load(Ordering::Relaxed)).sum()
        };
        Stats {
            allowed: allowed + sum(0),
            refused: refused + sum(1),
            degraded: sum(2),
            errors: self.errors.load(Ordering::Relaxed),
            waiting: self.waiting.load(Ordering::Relaxed),
        }
    }
}
