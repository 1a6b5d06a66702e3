//! The stages before a decision: validation, test scope and limit.

use std::borrow::Cow;

use super::options::Mode;
use super::request::ResolvedClaim;
use crate::error::{Error, Result};

impl ResolvedClaim<'_> {
    /// Replaces the resolved limit with the one that a web adapter last used for the key.
    pub fn apply_recent_limit(&mut self) {
        if let (None, Some(recent_limits)) = (self.claim.limit, self.limiter.0.recent_limits.get())
            && let Some(limit) = recent_limits.get(self.key())
        {
            self.resolved.limit = Some(limit);
        }
    }

    /// Finds the claim's limit. Returns false if that takes a lookup.
    #[inline]
    pub fn try_resolve_limit(&mut self) -> bool {
        let resolved = self.limiter.0.resolver.try_resolve(self.claim, &self.namespace);
        resolved.map(|resolved| self.resolved = resolved).is_some()
    }
}

/// Finds each claim's current namespace and limit. A waiter repeats this before every attempt.
pub(super) async fn resolve_claims(claims: &mut [ResolvedClaim<'_>], mode: Mode) -> Result<()> {
    for claim in claims.iter_mut() {
        // The process may have joined a pool since the call began.
        if let Cow::Borrowed(namespace) = &mut claim.namespace {
            *namespace = claim.limiter.0.selector.select_without_scope();
        }
        claim.resolved = claim.limiter.0.resolver.resolve(claim.claim, &claim.namespace).await;
        if mode == Mode::Peek {
            claim.apply_recent_limit();
        }
        validate_concurrency(claim, mode)?;
    }
    if claims.len() > 1 {
        sum_sibling_costs(claims);
    }
    Ok(())
}

/// A call that returns no permit could never release its slot.
#[inline]
pub(super) fn validate_concurrency(claim: &ResolvedClaim<'_>, mode: Mode) -> Result<()> {
    if claim.limit().slot_limit().is_none() || mode == Mode::Peek || claim.claim.takes_permit {
        return Ok(());
    }
    Err(Error::config(format!(
        "limit \"{}\" has a concurrent rule, whose slot must be released: use acquire_permit",
        claim.limit()
    )))
}

fn sum_sibling_costs(claims: &mut [ResolvedClaim<'_>]) {
    for index in 0..claims.len() {
        let (claim, mut cost, mut slot_count) = (&claims[index], 0, 0);
        let others = claims.iter().enumerate().filter(|(other_index, _)| *other_index != index);
        for (_, other) in others.filter(|(_, other)| other.has_same_key_as(claim)) {
            let shares_usage =
                |rule| other.limit().rules().iter().any(|other| other.shares_usage_with(rule));
            cost +=
                if claim.limit().rules().iter().any(shares_usage) { other.claim.cost } else { 0 };
            slot_count += u64::from(other.limit().slot_limit().is_some());
        }
        (claims[index].sibling_cost, claims[index].sibling_slot_count) = (cost, slot_count);
    }
}
