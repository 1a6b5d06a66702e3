//! All-or-none calls on several limiters.

use pyo3::prelude::*;

use crate::errors::build_type_error;
use crate::operation::{Operation, OwnedClaim};
use crate::pending_call::PendingCall;
use crate::types::Limiter;
use crate::values::{self, CallLimit, Count, Key, Priority};

/// More than the core accepts, so that it reports an endless iterable without reading it all.
const MAX_ITEMS_READ: usize = 4096;

#[pyfunction]
pub fn try_acquire_all(items: &Bound<'_, PyAny>) -> PyResult<PendingCall> {
    Ok(PendingCall::new(Operation::TryAcquireAll(extract_claims(items, Priority::DEFAULT)?)))
}

#[pyfunction]
pub fn acquire_all(
    items: &Bound<'_, PyAny>,
    timeout: Option<&Bound<'_, PyAny>>,
    priority: Priority,
) -> PyResult<PendingCall> {
    let claims = extract_claims(items, priority)?;
    Ok(PendingCall::new(Operation::AcquireAll(claims, values::extract_timeout(timeout)?)))
}

/// Without `wait`, a refusal is the handle's `decision` instead of an exception. `limit` applies
/// to every item.
#[pyfunction]
#[pyo3(signature = (items, wait, timeout = None, priority = Priority::DEFAULT, limit = None))]
pub fn acquire_permit_all(
    items: &Bound<'_, PyAny>,
    wait: bool,
    timeout: Option<&Bound<'_, PyAny>>,
    priority: Priority,
    limit: Option<CallLimit>,
) -> PyResult<PendingCall> {
    let mut claims = extract_claims(items, priority)?;
    if let Some(CallLimit(limit)) = limit {
        claims.iter_mut().for_each(|claim| claim.limit = Some(limit.clone()));
    }
    Ok(PendingCall::new(if wait {
        Operation::AcquirePermit(claims, values::extract_timeout(timeout)?)
    } else {
        Operation::TryAcquirePermit(claims)
    }))
}

pub fn extract_claims(items: &Bound<'_, PyAny>, priority: Priority) -> PyResult<Vec<OwnedClaim>> {
    items.try_iter()?.take(MAX_ITEMS_READ).map(|item| extract_claim(&item?, priority)).collect()
}

fn extract_claim(item: &Bound<'_, PyAny>, Priority(priority): Priority) -> PyResult<OwnedClaim> {
    let Ok(length @ (2 | 3)) = item.len() else {
        let expected = "an item must be (limiter, key) or (limiter, key, cost)";
        return Err(build_type_error(expected, item));
    };
    let first = item.get_item(0)?;
    let Ok(limiter) = first.cast::<Limiter>() else {
        return Err(build_type_error("an item must start with a Limiter", &first));
    };
    let key = item.get_item(1)?.extract::<Key<'_>>()?.into_string();
    let Count(cost) = if length == 3 { item.get_item(2)?.extract()? } else { Count::ONE };
    Ok(OwnedClaim { priority, ..OwnedClaim::new(limiter.clone().unbind(), key, cost) })
}
