//! The periodic removal of a store's expired state.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::budget::StoreBudget;
use super::keyspace::KEYSPACES;
use crate::runtime::scheduler;
use crate::runtime::sync::lock;

/// A smaller store is swept only as its tables grow, and so starts no thread.
const SWEEPER_THRESHOLD_BYTES: usize = 256 * 1024;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Starts the store's periodic sweep if it is due, also in a forked child. Every call that may
/// allocate calls this, with no shard locked.
#[inline]
pub(super) fn ensure_sweeper(budget: &Arc<StoreBudget>) {
    if budget.has_sweeper.load(Ordering::Relaxed) {
        scheduler::ensure_started();
    } else if budget.used_bytes() > SWEEPER_THRESHOLD_BYTES {
        start_sweeper(budget);
    }
}

#[cold]
fn start_sweeper(budget: &Arc<StoreBudget>) {
    if !budget.has_sweeper.swap(true, Ordering::Relaxed) {
        let budget = Arc::downgrade(budget);
        scheduler::schedule_periodic(SWEEP_INTERVAL, move || {
            budget.upgrade().map(|budget| sweep_store(&budget, false)).is_some()
        });
    }
}

/// Sweeps the keyspaces that count against `budget`.
pub(super) fn sweep_store(budget: &Arc<StoreBudget>, is_forced: bool) {
    let keyspaces = lock(&KEYSPACES).clone();
    for keyspace in keyspaces.iter().filter_map(Weak::upgrade) {
        if Arc::ptr_eq(&keyspace.budget.store, budget) {
            keyspace.sweep(is_forced);
        }
    }
}
