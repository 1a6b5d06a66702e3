//! `block_for` for charges that may still be refunded.
//!
//! A refusal caused by such charges must start no block. So the charges that are kept are counted
//! a second time, in a sibling namespace, and a block starts only if those alone refuse the call.

use super::handle::Limiter;
use super::options::Mode;
use super::request::ResolvedClaim;
use crate::claim::Claim;
use crate::error::Result;
use crate::store::Namespace;
use crate::store::operation::{ChargeParams, IoMode, Operation, all_allowed};

impl Limiter {
    /// Whether a refusal starts a block.
    pub(crate) fn has_block_for(&self) -> bool {
        self.0.block_for > 0
    }

    /// Records that the charge of `claim` will not be refunded. Without an `io_mode` the operation
    /// is detached, and the future is ready at once unless the limit takes a lookup.
    pub(crate) async fn confirm_charge(
        &self,
        claim: &Claim<'_>,
        io_mode: Option<IoMode>,
    ) -> Result<()> {
        let Some(claim) = self.resolve_if_blocking(claim).await else { return Ok(()) };
        let confirmed = claim.namespace.get_confirmed_namespace();
        let item = claim.build_item(ChargeParams::with_cost(claim.claim.cost));
        let item = item.with_keyspace(&*confirmed);
        match io_mode {
            Some(io_mode) => {
                drop(Namespace::execute(&Operation::ForceCharge, &[item], io_mode).await?)
            }
            None => Namespace::execute_detached(&Operation::ForceCharge, item),
        }
        Ok(())
    }

    /// Call this after `claim` was refused with `defers_block`. If it starts a block or finds one,
    /// it returns the claim's `retry_after` in microseconds.
    pub(crate) async fn start_deferred_block(&self, claim: &Claim<'_>) -> Result<Option<u64>> {
        let Some(claim) = self.resolve_if_blocking(claim).await else { return Ok(None) };
        let confirmed = claim.namespace.get_confirmed_namespace();
        let params = claim.build_params(Mode::Peek);
        let item = claim.build_item(params).with_keyspace(&*confirmed);
        if all_allowed(&Namespace::execute(&Operation::Peek, &[item], IoMode::Async).await?) {
            return Ok(None);
        }
        // The store starts the block, so that it applies the same rules as to any other refusal.
        let item = claim.build_item(ChargeParams { block_for: self.0.block_for, ..params });
        let response =
            Namespace::execute(&Operation::Charge, &[item], IoMode::Async).await?.remove(0);
        if response.verdict.allowed() {
            Namespace::execute_detached(&Operation::Refund(response.refund_token), item);
            return Ok(None);
        }
        Ok(Some(response.verdict.retry_after_micros()))
    }

    async fn resolve_if_blocking<'a>(&'a self, claim: &'a Claim<'a>) -> Option<ResolvedClaim<'a>> {
        let mut claim = ResolvedClaim::new(self, claim).filter(|_| self.has_block_for())?;
        claim.resolved = self.0.resolver.resolve(claim.claim, &claim.namespace).await;
        (!claim.limit().rules().is_empty()).then_some(claim)
    }
}
