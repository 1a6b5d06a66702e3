//! Charges an incoming request that needs a permit or defers its block.

use super::policy::HttpPolicy;
use crate::store::operation::IoMode;
use crate::{
    Claim, Decision, Decisions, Limit, Limiter, Permit, Result, try_acquire_permit_all_async,
};

/// The result of [`charge_request`].
#[derive(Debug)]
#[non_exhaustive]
pub struct RequestCharge<'l> {
    /// As from `try_acquire_all`.
    pub decisions: Decisions<'l>,
    /// The request's slots, if it took any. Keep it until the handler and the body have ended.
    pub permit: Option<Permit>,
}

impl HttpPolicy {
    /// Whether a block must wait until the charges that cause it are known to be kept.
    #[inline]
    pub fn defers_block(&self, limiter: &Limiter) -> bool {
        self.options().count != super::Count::All && limiter.has_block_for()
    }

    /// Whether a request must use [`charge_request`] rather than `try_acquire`. `limit` is the
    /// request's own, if it has one.
    #[inline]
    pub fn needs_charge_request(&self, limiter: &Limiter, limit: Option<&Limit>) -> bool {
        self.defers_block(limiter)
            || limit.map_or_else(|| limiter.may_take_slot(), |limit| limit.slot_limit().is_some())
    }
}

/// Charges all of `items` or none.
pub async fn charge_request<'l>(
    policy: &HttpPolicy,
    mut items: Vec<(&'l Limiter, Claim<'_>)>,
) -> Result<RequestCharge<'l>> {
    for (limiter, claim) in &mut items {
        claim.defers_block = policy.defers_block(limiter);
    }
    let mut permit = try_acquire_permit_all_async(items.clone()).await?;
    let (mut verdict, mut parts) = (*permit, Vec::with_capacity(items.len()));
    for ((limiter, claim), part) in items.iter().zip(permit.parts()) {
        let mut part_verdict = **part;
        // The store logs a failure, and the refusal stands without a block.
        if claim.defers_block
            && !part.allowed()
            && !part.degraded()
            && let Ok(Some(retry_after)) = limiter.start_deferred_block(claim).await
        {
            part_verdict = part_verdict.with_min_retry_after(retry_after);
            verdict = verdict.select_most_restrictive(part_verdict);
        }
        parts.push(Decision::new(limiter, part_verdict, part.take_receipt()));
    }
    let permit = permit.holds_slot().then_some(permit);
    Ok(RequestCharge { decisions: Decisions { verdict, parts }, permit })
}

/// Call this with the items of an admitted request that has ended and is not refunded.
pub async fn confirm_charges(items: Vec<(&Limiter, Claim<'_>)>) -> Result<()> {
    for (limiter, claim) in &items {
        limiter.confirm_charge(claim, Some(IoMode::Async)).await?;
    }
    Ok(())
}
