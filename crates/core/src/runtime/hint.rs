//! Branch hints for the fast path. Without them the compiler gives each early return a probability
//! of one half, and after a few it treats the rest of the function as cold and stops inlining.

use std::hint::cold_path;

/// Returns `option`, which is rarely `None`.
#[inline(always)]
pub(crate) fn likely_some<T>(option: Option<T>) -> Option<T> {
    if option.is_none() {
        cold_path();
    }
    option
}

/// Returns `None` if `condition` is false, which is rare.
#[inline(always)]
pub(crate) fn require_likely(condition: bool) -> Option<()> {
    likely_some(condition.then_some(()))
}
