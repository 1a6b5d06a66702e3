//! Locks that may be held across `fork` are `std` locks: unlocking a `parking_lot` lock can hand
//! it to a parked thread, which does not exist in the child. For the same reason, a value that a
//! call initializes lazily is in a `OnceBox`, which never waits for another thread.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex`, ignoring poisoning.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
