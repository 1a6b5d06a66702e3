//! The stages of one attempt: lease, backend, failure policy.

use super::dispatch::Dispatch;
use super::failure_policy::decide_without_store;
use super::lease::Leases;
use super::options::Mode;
use super::request::{ClaimResult, ClaimResults, ResolvedClaim};
use super::waiter::Backlogs;
use crate::error::Result;
use crate::store::Namespace;
use crate::store::operation::{ChargeParams, IoMode, Operation};

/// The least `retry_after` of a call that has waiters ahead of it, in microseconds.
const MIN_QUEUED_WAIT: u64 = 1000;

#[inline]
fn build_dispatch<'d>(claims: &'d [ResolvedClaim<'d>], mode: Mode) -> Dispatch<'d> {
    let mut dispatch = Dispatch::default();
    claims
        .iter()
        .for_each(|claim| dispatch.push(claim, &claim.namespace, claim.build_params(mode)));
    dispatch
}

/// Leases serve calls on one key of the limiter's own store, and never slots.
#[inline]
fn find_leases<'a>(claims: &[ResolvedClaim<'a>]) -> Option<&'a Leases> {
    let [claim] = claims else { return None };
    let leases = claim.limiter.0.leases.as_ref()?;
    let is_leased = claim.namespace.id == claim.limiter.0.selector.primary.id
        && claim.limit().slot_limit().is_none();
    is_leased.then_some(leases)
}

/// [`run_attempt`] for one claim, without waiting. `None` means that nothing was changed.
#[inline]
pub(super) fn try_attempt(claim: &ResolvedClaim<'_>, mode: Mode) -> Option<Result<ClaimResult>> {
    let claims = std::slice::from_ref(claim);
    let build_result =
        |verdict, token| ClaimResult::new(verdict, Some((claim.namespace.id, token)));
    let mut result = if let Some(leases) = find_leases(claims) {
        let (verdict, token) =
            leases.try_spend(claim.key(), claim.limit(), claim.claim.cost, mode)?;
        build_result(verdict, token)
    } else if claim.limit().slot_limit().is_some() {
        return None;
    } else {
        let (operation, item) = (mode.to_operation(), claim.build_item(claim.build_params(mode)));
        match &mut Namespace::try_execute(&operation, &[item]) {
            Some(Ok(responses)) => {
                let response = &mut responses[0];
                build_result(response.verdict, std::mem::take(&mut response.refund_token))
            }
            failure => {
                let error = failure.take()?.err()?;
                match decide_without_store(&build_dispatch(claims, mode), &operation, error) {
                    Ok(mut results) => results.swap_remove(0),
                    Err(error) => return Some(Err(error)),
                }
            }
        }
    };
    mark_failed_lookup(claim, &mut result);
    Some(Ok(result))
}

/// Asks the store, regardless of waiters.
pub(super) async fn run_attempt(
    claims: &[ResolvedClaim<'_>],
    mode: Mode,
    io_mode: IoMode,
) -> Result<ClaimResults> {
    let (dispatch, operation) = (build_dispatch(claims, mode), mode.to_operation());
    let results = if let (Some(leases), [claim]) = (find_leases(claims), claims) {
        let item = claim.build_item(claim.build_params(mode));
        let spent = Box::pin(leases.spend(&claim.namespace, item, mode, io_mode)).await;
        spent.map(|(verdict, token)| {
            [ClaimResult::new(verdict, Some((claim.namespace.id, token)))].into()
        })
    } else {
        dispatch.execute(&operation, io_mode).await
    };
    let results = results.or_else(|error| decide_without_store(&dispatch, &operation, error))?;
    Ok(mark_failed_lookups(claims, results))
}

/// The refusal of a call with waiters ahead of it. Its wait is a lower bound on serving them and it.
pub(super) async fn estimate_queued_wait(
    claims: &[ResolvedClaim<'_>],
    backlogs: &Backlogs,
    io_mode: IoMode,
) -> Result<ClaimResults> {
    let mut dispatch = Dispatch::default();
    for (claim, backlog) in claims.iter().zip(backlogs) {
        let queued_cost = backlog.map_or(0, |backlog| backlog.cost);
        dispatch.push(
            claim,
            &claim.namespace,
            ChargeParams { queued_cost, ..claim.build_params(Mode::Peek) },
        );
    }
    let results = dispatch.execute(&Operation::Peek, io_mode).await;
    let mut results =
        results.or_else(|error| decide_without_store(&dispatch, &Operation::Peek, error))?;
    let now = claims[0].namespace.clock.monotonic();
    for (result, backlog) in results.iter_mut().zip(backlogs) {
        let Some(backlog) = backlog else { continue };
        let wait = backlog.ready_at.saturating_sub(now).max(MIN_QUEUED_WAIT);
        result.verdict = result.verdict.with_min_retry_after(wait);
    }
    Ok(mark_failed_lookups(claims, results))
}

fn mark_failed_lookups(claims: &[ResolvedClaim<'_>], mut results: ClaimResults) -> ClaimResults {
    claims.iter().zip(&mut results).for_each(|(claim, result)| mark_failed_lookup(claim, result));
    results
}

/// After a failed lookup the limit is a guess, so a refusal stands only until the next lookup.
#[inline]
fn mark_failed_lookup(claim: &ResolvedClaim<'_>, result: &mut ClaimResult) {
    if let max_wait @ 1.. = claim.resolved.retry_lookup_after {
        result.verdict = result.verdict.degraded_if(true);
        result.verdict.retry_after = result.verdict.retry_after.min(max_wait);
        result.min_wait = result.min_wait.min(max_wait);
    }
}
