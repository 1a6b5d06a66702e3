//! Calls that charge several limiters and keys, all or none.

use std::time::Duration;

use futures_lite::future::block_on;

use super::decision::{Decision, Decisions};
use super::handle::Limiter;
use super::options::Mode;
use super::pipeline::{build_receipt, run_pipeline};
use super::request::{ClaimResults, ResolvedClaim, combine_verdicts};
use crate::claim::Claim;
use crate::error::{Error, Result};
use crate::store::operation::IoMode;
use crate::verdict::Verdict;

const MAX_ITEMS: usize = 256;

pub(super) type BatchItems<'l, 'a> = Vec<(&'l Limiter, Claim<'a>)>;

/// Charges every item or none, now. The limiters must be on one store; there can be 256 items.
pub fn try_acquire_all<'l, 'a, C: Into<Claim<'a>>>(
    items: impl IntoIterator<Item = (&'l Limiter, C)>,
) -> Result<Decisions<'l>> {
    block_on(decide_all(collect_items(items), Mode::Try, None, IoMode::Blocking))
}

/// Waits until all items can be charged at once.
pub fn acquire_all<'l, 'a, C: Into<Claim<'a>>>(
    items: impl IntoIterator<Item = (&'l Limiter, C)>,
    timeout: Option<Duration>,
) -> Result<Decisions<'l>> {
    block_on(decide_all(collect_items(items), Mode::Wait, timeout, IoMode::Blocking))
}

/// [`try_acquire_all`] without blocking.
pub async fn try_acquire_all_async<'l, 'a, C: Into<Claim<'a>>>(
    items: impl IntoIterator<Item = (&'l Limiter, C)>,
) -> Result<Decisions<'l>> {
    decide_all(collect_items(items), Mode::Try, None, IoMode::Async).await
}

/// [`acquire_all`] without blocking.
pub async fn acquire_all_async<'l, 'a, C: Into<Claim<'a>>>(
    items: impl IntoIterator<Item = (&'l Limiter, C)>,
    timeout: Option<Duration>,
) -> Result<Decisions<'l>> {
    decide_all(collect_items(items), Mode::Wait, timeout, IoMode::Async).await
}

pub(super) fn collect_items<'l, 'a, C: Into<Claim<'a>>>(
    items: impl IntoIterator<Item = (&'l Limiter, C)>,
) -> BatchItems<'l, 'a> {
    items.into_iter().take(MAX_ITEMS + 1).map(|(limiter, claim)| (limiter, claim.into())).collect()
}

fn validate_items(items: &[(&Limiter, Claim<'_>)]) -> Result<()> {
    if items.len() > MAX_ITEMS {
        return Err(Error::config(format!("an all-or-none call takes at most {MAX_ITEMS} items")));
    }
    for (limiter, claim) in items {
        claim.validate()?;
        let (first, other) = (&items[0].0.0.selector, &limiter.0.selector);
        if !other.store.shares_backend_with(&first.store) || other.scope != first.scope {
            return Err(Error::config(format!(
                "an all-or-none call needs its limiters on one store with one set of options, got {} and {}",
                first.store, other.store
            )));
        }
    }
    Ok(())
}

/// Runs the pipeline. Returns `None` if there are no items, or a test has disabled the limiters.
pub(super) async fn run_batch<'r>(
    items: &'r [(&'r Limiter, Claim<'r>)],
    mode: Mode,
    timeout: Option<Duration>,
    io_mode: IoMode,
) -> Result<Option<(Vec<ResolvedClaim<'r>>, ClaimResults)>> {
    validate_items(items)?;
    let timeout = items.iter().filter_map(|(_, claim)| claim.timeout).chain(timeout).min();
    let claims: Option<Vec<_>> =
        items.iter().map(|(limiter, claim)| ResolvedClaim::new(limiter, claim)).collect();
    let Some(mut claims) = claims.filter(|claims| !claims.is_empty()) else { return Ok(None) };
    let results = run_pipeline(&mut claims, mode, timeout, io_mode).await?;
    Ok(Some((claims, results)))
}

async fn decide_all<'l>(
    items: BatchItems<'l, '_>,
    mode: Mode,
    timeout: Option<Duration>,
    io_mode: IoMode,
) -> Result<Decisions<'l>> {
    let limiters = items.iter().map(|(limiter, _)| *limiter);
    let Some((mut claims, mut results)) = run_batch(&items, mode, timeout, io_mode).await? else {
        return Ok(Decisions {
            verdict: Verdict::UNLIMITED,
            parts: limiters.map(Decision::unlimited).collect(),
        });
    };
    let verdict = combine_verdicts(&results);
    let parts =
        limiters.zip(claims.iter_mut().zip(&mut results)).map(|(limiter, (claim, result))| {
            let receipt = if verdict.allowed() { build_receipt(claim, result) } else { None };
            Decision::new(limiter, result.verdict, receipt)
        });
    Ok(Decisions { verdict, parts: parts.collect() })
}
