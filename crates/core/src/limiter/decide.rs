//! The methods that decide one claim. Each tries the fast path, and then the pipeline.

use std::hint::cold_path;

use futures_lite::future::block_on;

use super::decision::Decision;
use super::handle::Limiter;
use super::options::Mode;
use super::pipeline::{build_receipt, run_pipeline, try_run_pipeline};
use super::receipt::Receipt;
use super::request::{ClaimResult, ResolvedClaim};
use crate::claim::Claim;
use crate::error::Result;
use crate::runtime::hint::{likely_some, require_likely};
use crate::store::operation::IoMode;
use crate::verdict::Verdict;

/// What the pipeline returns. If that were a `Decision`, the fast path's would be built in memory
/// too, rather than in registers.
type DecisionParts = (Verdict, Option<Receipt>);

impl Limiter {
    /// Charges or refuses now. It never waits for permits, and never overtakes a call that does.
    #[inline(always)]
    pub fn try_acquire<'a>(&self, claim: impl Into<Claim<'a>>) -> Result<Decision<'_>> {
        self.decide(claim.into(), Mode::Try)
    }

    /// Waits until it is admitted, in order of priority and arrival. Fails with
    /// [`RateLimited`](crate::ErrorKind) as soon as the claim's timeout cannot be met.
    #[inline]
    pub fn acquire<'a>(&self, claim: impl Into<Claim<'a>>) -> Result<Decision<'_>> {
        self.decide(claim.into(), Mode::Wait)
    }

    /// Returns whether the claim would be admitted, and charges nothing.
    #[inline]
    pub fn peek<'a>(&self, claim: impl Into<Claim<'a>>) -> Result<Decision<'_>> {
        self.decide(claim.into(), Mode::Peek)
    }

    /// [`try_acquire`](Self::try_acquire) without blocking.
    pub async fn try_acquire_async<'a>(&self, claim: impl Into<Claim<'a>>) -> Result<Decision<'_>> {
        self.decide_async(claim.into(), Mode::Try).await
    }

    /// [`acquire`](Self::acquire) without blocking.
    pub async fn acquire_async<'a>(&self, claim: impl Into<Claim<'a>>) -> Result<Decision<'_>> {
        self.decide_async(claim.into(), Mode::Wait).await
    }

    /// [`peek`](Self::peek) without blocking.
    pub async fn peek_async<'a>(&self, claim: impl Into<Claim<'a>>) -> Result<Decision<'_>> {
        self.decide_async(claim.into(), Mode::Peek).await
    }

    /// The fast path for the limiter's own rule. `None` means that nothing was changed.
    #[inline(always)]
    fn try_fast_path(&self, claim: &Claim<'_>, mode: Mode) -> Option<Decision<'_>> {
        let fast_path = likely_some(self.0.fast_path.as_ref())?;
        let rule = likely_some(fast_path.own_rule.as_ref())?;
        require_likely(claim.limit.is_none() && !self.uses_recent_limit(mode))?;
        let (verdict, receipt) = fast_path.try_decide_rule(claim, rule, mode, &self.0.counters)?;
        Some(Decision::new(self, verdict, receipt))
    }

    /// Whether the key's limit may be one that a web adapter recorded.
    #[inline(always)]
    fn uses_recent_limit(&self, mode: Mode) -> bool {
        mode == Mode::Peek && self.0.recent_limits.get().is_some()
    }

    /// The fast path for several rules, or a limit from the claim, a policy or `limit_for`.
    #[inline(always)]
    fn try_fast_path_with_any_limit(&self, claim: &Claim<'_>, mode: Mode) -> Option<DecisionParts> {
        let fast_path = self
            .0
            .fast_path
            .as_ref()
            .filter(|fast_path| fast_path.own_rule.is_none() || claim.limit.is_some())?;
        let resolved = self.0.resolver.try_resolve(claim, &self.0.selector.primary)?;
        let limit = resolved.limit.as_ref().unwrap_or(&self.0.limit);
        require_likely(resolved.retry_lookup_after == 0 && limit.slot_limit().is_none())?;
        let (verdict, receipt) =
            fast_path.try_decide_limit(claim, limit, mode, &self.0.counters)?;
        Some((verdict, receipt.map(|receipt| Receipt { limit: resolved.limit, ..receipt })))
    }

    #[inline(always)]
    fn decide(&self, claim: Claim<'_>, mode: Mode) -> Result<Decision<'_>> {
        if let Some(decision) = self.try_fast_path(&claim, mode) {
            return Ok(decision);
        }
        cold_path();
        let (verdict, receipt) = self.decide_blocking(claim, mode)?;
        Ok(Decision::new(self, verdict, receipt))
    }

    #[inline(never)]
    fn decide_blocking(&self, claim: Claim<'_>, mode: Mode) -> Result<DecisionParts> {
        self.try_pipeline(&claim, mode)
            .unwrap_or_else(|| block_on(self.decide_in_pipeline(&claim, mode, IoMode::Blocking)))
    }

    async fn decide_async(&self, claim: Claim<'_>, mode: Mode) -> Result<Decision<'_>> {
        if let Some(decision) = self.decide_nonblocking(&claim, mode) {
            return decision;
        }
        let (verdict, receipt) = self.decide_in_pipeline(&claim, mode, IoMode::Async).await?;
        Ok(Decision::new(self, verdict, receipt))
    }

    #[inline(always)]
    pub(crate) fn decide_nonblocking(
        &self,
        claim: &Claim<'_>,
        mode: Mode,
    ) -> Option<Result<Decision<'_>>> {
        if let Some(decision) = self.try_fast_path(claim, mode) {
            return Some(Ok(decision));
        }
        cold_path();
        match self.try_pipeline(claim, mode)? {
            Ok((verdict, receipt)) => Some(Ok(Decision::new(self, verdict, receipt))),
            Err(error) => Some(Err(error)),
        }
    }

    #[inline(never)]
    fn try_pipeline(&self, claim: &Claim<'_>, mode: Mode) -> Option<Result<DecisionParts>> {
        if !self.uses_recent_limit(mode)
            && let Some(parts) = self.try_fast_path_with_any_limit(claim, mode)
        {
            return Some(Ok(parts));
        }
        if let Err(error) = claim.validate() {
            return Some(Err(error));
        }
        let mut claim = ResolvedClaim::new(self, claim)?;
        if !claim.try_resolve_limit() {
            return None;
        }
        if mode == Mode::Peek {
            claim.apply_recent_limit();
        }
        Some(
            try_run_pipeline(&claim, mode)?
                .map(|mut result| split_result(&mut claim, &mut result, mode)),
        )
    }

    /// `claim` has been validated.
    async fn decide_in_pipeline(
        &self,
        claim: &Claim<'_>,
        mode: Mode,
        io_mode: IoMode,
    ) -> Result<DecisionParts> {
        let Some(resolved) = ResolvedClaim::new(self, claim) else {
            return Ok((Verdict::UNLIMITED, None));
        };
        let mut claims = [resolved];
        let mut results = run_pipeline(&mut claims, mode, claim.timeout, io_mode).await?;
        Ok(split_result(&mut claims[0], &mut results[0], mode))
    }
}

#[inline(always)]
fn split_result(
    claim: &mut ResolvedClaim<'_>,
    result: &mut ClaimResult,
    mode: Mode,
) -> DecisionParts {
    let is_charged = mode != Mode::Peek && result.verdict.allowed();
    (result.verdict, if is_charged { build_receipt(claim, result) } else { None })
}

/// Each is its namesake if that takes no I/O and no waiting. `None` means that nothing was changed.
#[cfg(any(feature = "bindings", feature = "tower"))]
#[doc(hidden)]
impl Limiter {
    #[inline(always)]
    pub fn try_acquire_nonblocking<'a>(
        &self,
        claim: impl Into<Claim<'a>>,
    ) -> Option<Result<Decision<'_>>> {
        self.decide_nonblocking(&claim.into(), Mode::Try)
    }

    #[inline(always)]
    pub fn acquire_nonblocking<'a>(
        &self,
        claim: impl Into<Claim<'a>>,
    ) -> Option<Result<Decision<'_>>> {
        self.decide_nonblocking(&claim.into(), Mode::Wait)
    }

    #[inline(always)]
    pub fn peek_nonblocking<'a>(
        &self,
        claim: impl Into<Claim<'a>>,
    ) -> Option<Result<Decision<'_>>> {
        self.decide_nonblocking(&claim.into(), Mode::Peek)
    }
}
