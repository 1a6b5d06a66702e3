//! The decision pipeline: validate, test scope, limit, wait queue, lease, backend, failure policy,
//! finalize. It calls the stages, and none calls back.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::attempt::{estimate_queued_wait, run_attempt, try_attempt};
use super::options::Mode;
use super::receipt::{Receipt, ReceiptKey};
use super::request::{ClaimResult, ClaimResults, ResolvedClaim, combine_verdicts};
use super::resolve::{resolve_claims, validate_concurrency};
use super::wait::wait_for_admission;
use super::waiter::{find_backlogs, may_have_backlog};
use crate::error::{Error, ErrorKind, Result, quote_truncated};
use crate::runtime::log::LogThrottle;
use crate::store::operation::IoMode;
use crate::verdict::Verdict;

/// Runs the pipeline for one resolved claim if no stage has to wait. `None` means that nothing was
/// changed.
#[inline]
pub(super) fn try_run_pipeline(
    claim: &ResolvedClaim<'_>,
    mode: Mode,
) -> Option<Result<ClaimResult>> {
    if mode != Mode::Peek {
        claim.record_limit();
    }
    if let Err(error) = validate_concurrency(claim, mode) {
        return Some(Err(error));
    }
    let claims = std::slice::from_ref(claim);
    if may_have_backlog(claims) {
        return None;
    }
    let result = try_attempt(claim, mode)?;
    match &result {
        Ok(result) if mode == Mode::Wait && !result.verdict.allowed() => return None,
        _ => finalize(claims, result.as_ref().map(std::slice::from_ref), mode),
    }
    Some(result)
}

/// Decides validated claims, all or none. In `Mode::Wait`, a refusal is an error.
pub(super) async fn run_pipeline(
    claims: &mut [ResolvedClaim<'_>],
    mode: Mode,
    timeout: Option<Duration>,
    io_mode: IoMode,
) -> Result<ClaimResults> {
    if mode != Mode::Peek {
        claims.iter().for_each(ResolvedClaim::record_limit);
    }
    resolve_claims(claims, mode).await?;
    let results = if mode == Mode::Wait {
        Box::pin(wait_for_admission(claims, timeout, io_mode)).await
    } else if let Some(backlogs) = find_backlogs(claims) {
        Box::pin(estimate_queued_wait(claims, &backlogs, io_mode)).await
    } else {
        run_attempt(claims, mode, io_mode).await
    };
    finalize(claims, results.as_deref(), mode);
    match results.as_deref().map(combine_verdicts) {
        Ok(verdict) if mode == Mode::Wait && !verdict.allowed() => {
            Err(Error::rate_limited(verdict))
        }
        _ => results,
    }
}

/// Counts a finished call and reports its refusal.
#[inline(always)]
fn finalize(claims: &[ResolvedClaim<'_>], results: Result<&[ClaimResult], &Error>, mode: Mode) {
    match results {
        Err(error) => claims.iter().for_each(|claim| count_error(claim, error)),
        Ok(_) if mode == Mode::Peek => {}
        Ok(results) => {
            let verdict = combine_verdicts(results);
            for (claim, result) in claims.iter().zip(results) {
                claim.limiter.0.counters.count(verdict.allowed(), verdict.degraded());
                if !result.verdict.allowed() {
                    report_refusal(claim, &result.verdict);
                }
            }
        }
    }
}

pub(super) fn count_error(claim: &ResolvedClaim<'_>, error: &Error) {
    if error.kind() == ErrorKind::Store {
        claim.limiter.0.counters.count_error();
    }
}

fn report_refusal(claim: &ResolvedClaim<'_>, verdict: &Verdict) {
    static WARNINGS: LogThrottle = LogThrottle::new(10, Duration::from_secs(60));
    if let Some(on_refusal) = &claim.limiter.0.on_refusal
        && catch_unwind(AssertUnwindSafe(|| on_refusal(claim.key(), verdict))).is_err()
    {
        WARNINGS.warn(&format!("on_refusal panicked for key {}", quote_truncated(claim.key())));
    }
}

/// The receipt of a claim whose call was charged.
#[inline]
pub(super) fn build_receipt(
    claim: &mut ResolvedClaim<'_>,
    result: &mut ClaimResult,
) -> Option<Receipt> {
    let (namespace_id, refund_token) = result.charge.take()?;
    let (key, limit) = (ReceiptKey::new(claim.key()), claim.resolved.limit.take());
    Some(Receipt { key, cost: claim.claim.cost, limit, namespace_id, refund_token })
}
