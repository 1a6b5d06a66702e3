//! Accounting against a store's `max_bytes`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// A keyspace may add keys while it holds at most this multiple of the store's free bytes. One
/// keyspace therefore takes at most 7/8 of what the others leave, and a flood of keys on one
/// limiter does not make the others fail.
const NEW_KEY_RATIO: usize = 7;
/// The same for the state of existing keys, which may go on growing after new keys are refused.
const GROWTH_RATIO: usize = 15;

pub(super) struct StoreBudget {
    pub max_bytes: usize,
    pub has_sweeper: AtomicBool,
    used_bytes: AtomicUsize,
}

impl StoreBudget {
    pub fn new(max_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            max_bytes,
            has_sweeper: AtomicBool::new(false),
            used_bytes: AtomicUsize::new(0),
        })
    }

    #[inline]
    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(Ordering::Relaxed)
    }
}

/// One keyspace's part of a [`StoreBudget`], released on drop.
pub(super) struct BudgetReservation {
    pub store: Arc<StoreBudget>,
    used_bytes: AtomicUsize,
}

impl BudgetReservation {
    pub fn new(store: Arc<StoreBudget>) -> Self {
        Self { store, used_bytes: AtomicUsize::new(0) }
    }

    /// Whether any table of the keyspace could double, with `extra_bytes` to spare.
    #[inline]
    pub fn can_double(&self, extra_bytes: usize) -> bool {
        self.used_bytes.load(Ordering::Relaxed) + extra_bytes <= self.get_new_key_allowance()
    }

    /// The most bytes that a new key may add.
    #[inline]
    pub fn get_new_key_allowance(&self) -> usize {
        self.compute_allowance(NEW_KEY_RATIO)
    }

    /// The most bytes that an existing key's state may add.
    #[inline]
    pub fn get_growth_allowance(&self) -> usize {
        self.compute_allowance(GROWTH_RATIO)
    }

    /// The largest `added` for which `used + added <= ratio * (free - added)`.
    #[inline]
    fn compute_allowance(&self, ratio: usize) -> usize {
        let free_bytes = self.store.max_bytes.saturating_sub(self.store.used_bytes());
        let used_bytes = self.used_bytes.load(Ordering::Relaxed);
        free_bytes.saturating_mul(ratio).saturating_sub(used_bytes) / (ratio + 1)
    }

    /// Records that allocations of `old_bytes` in total now occupy `new_bytes`.
    #[inline]
    pub fn record_resize(&self, old_bytes: usize, new_bytes: usize) {
        if old_bytes != new_bytes {
            let difference = new_bytes.wrapping_sub(old_bytes);
            self.used_bytes.fetch_add(difference, Ordering::Relaxed);
            self.store.used_bytes.fetch_add(difference, Ordering::Relaxed);
        }
    }
}

impl Drop for BudgetReservation {
    fn drop(&mut self) {
        self.record_resize(self.used_bytes.load(Ordering::Relaxed), 0);
    }
}
