//! The operations that are not decisions: block, unblock, reset, settle and refresh.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::block_on;

use super::failure_policy::update_without_store;
use super::handle::Limiter;
use super::limit_resolver::LimitResolver;
use super::options::convert_block_duration;
use super::pipeline::count_error;
use super::receipt::Receipt;
use super::request::ResolvedClaim;
use crate::claim::{Claim, KeyText, check_cost};
use crate::error::Result;
use crate::store::Namespace;
use crate::store::operation::{ChargeParams, IoMode, Operation};

impl Limiter {
    /// Refuses the key for `duration` in every process. It never shortens a block.
    pub fn block<'a>(&self, key: impl Into<KeyText<'a>>, duration: Duration) -> Result<()> {
        block_on(self.block_with_io_mode(key.into(), duration, IoMode::Blocking))
    }

    /// Ends the key's block and keeps its usage. Returns whether it was blocked.
    pub fn unblock<'a>(&self, key: impl Into<KeyText<'a>>) -> Result<bool> {
        block_on(self.update_key(key.into(), Operation::Unblock, 0, IoMode::Blocking))
    }

    /// Removes the key's usage and any block. Returns whether it had either.
    pub fn reset<'a>(&self, key: impl Into<KeyText<'a>>) -> Result<bool> {
        block_on(self.update_key(key.into(), Operation::Reset, 0, IoMode::Blocking))
    }

    /// Corrects a charge that this limiter made to `actual`. See
    /// [`Decision::settle`](super::Decision::settle).
    pub fn settle(&self, receipt: Receipt, actual: u64) -> Result<()> {
        block_on(self.settle_with_io_mode(receipt, actual, Some(IoMode::Blocking)))
    }

    /// [`block`](Self::block) without blocking.
    pub async fn block_async<'a>(
        &self,
        key: impl Into<KeyText<'a>>,
        duration: Duration,
    ) -> Result<()> {
        self.block_with_io_mode(key.into(), duration, IoMode::Async).await
    }

    /// [`unblock`](Self::unblock) without blocking.
    pub async fn unblock_async<'a>(&self, key: impl Into<KeyText<'a>>) -> Result<bool> {
        self.update_key(key.into(), Operation::Unblock, 0, IoMode::Async).await
    }

    /// [`reset`](Self::reset) without blocking.
    pub async fn reset_async<'a>(&self, key: impl Into<KeyText<'a>>) -> Result<bool> {
        self.update_key(key.into(), Operation::Reset, 0, IoMode::Async).await
    }

    /// [`settle`](Self::settle) without blocking.
    pub async fn settle_async(&self, receipt: Receipt, actual: u64) -> Result<()> {
        self.settle_with_io_mode(receipt, actual, Some(IoMode::Async)).await
    }

    /// Refunds a charge without waiting for the store, as a destructor must. The store applies it
    /// before any later call of this process.
    #[doc(hidden)]
    pub fn refund_detached(&self, receipt: Receipt) {
        let _ = futures_util::FutureExt::now_or_never(self.settle_with_io_mode(receipt, 0, None));
    }

    /// Drops the key's cached `limit_for` answer. Its waiters look the limit up again at once.
    pub fn refresh<'a>(&self, key: impl Into<KeyText<'a>>) {
        if let LimitResolver::Lookup(cache) = &self.0.resolver {
            let key = key.into();
            cache.invalidate(key.as_str());
            if let Some(namespace) = self.0.selector.select() {
                namespace.wait_queues.wake_first_waiter(key.as_str());
            }
        }
    }

    async fn block_with_io_mode(
        &self,
        key: KeyText<'_>,
        duration: Duration,
        io_mode: IoMode,
    ) -> Result<()> {
        self.update_key(key, Operation::Block, convert_block_duration(duration)?, io_mode)
            .await
            .map(drop)
    }

    async fn update_key(
        &self,
        key: KeyText<'_>,
        operation: Operation,
        block_for: u64,
        io_mode: IoMode,
    ) -> Result<bool> {
        let claim = Claim::new(key);
        claim.validate()?;
        let Some(claim) = ResolvedClaim::new(self, &claim) else { return Ok(false) };
        if operation == Operation::Block {
            claim.record_limit();
        }
        let params = ChargeParams { block_for, ..ChargeParams::default() };
        let result = apply_update(&claim, &operation, params, io_mode).await;
        if operation == Operation::Reset && self.0.block_for > 0 {
            let confirmed = claim.namespace.get_confirmed_namespace();
            Namespace::execute_detached(
                &operation,
                claim.build_item(params).with_keyspace(&*confirmed),
            );
        }
        if let Some(leases) = &self.0.leases {
            leases.cancel(claim.key());
        }
        claim.namespace.wait_queues.wake_first_waiter(claim.key());
        result
    }

    /// Without an `io_mode`, the operation is detached and the future is ready at once.
    async fn settle_with_io_mode(
        &self,
        receipt: Receipt,
        actual: u64,
        io_mode: Option<IoMode>,
    ) -> Result<()> {
        check_cost(actual)?;
        let claim = Claim::new(receipt.key());
        let Some(mut claim) = ResolvedClaim::new(self, &claim) else { return Ok(()) };
        // Waiters queue on the selected namespace, also while the fallback answers for it.
        let selected = claim.namespace.clone();
        let Some(namespace) = self.find_charged_namespace(&selected, receipt.namespace_id) else {
            return Ok(());
        };
        let Receipt { cost, limit, refund_token, .. } = receipt;
        (claim.namespace, claim.resolved.limit) = (namespace, limit);
        let rule_count = claim.limit().rules().len();
        if actual == cost || rule_count == 0 || rule_count != refund_token.charge_expiries.len() {
            return Ok(());
        }
        let leases =
            self.0.leases.as_ref().filter(|_| claim.namespace.id == self.0.selector.primary.id);
        if !leases.is_some_and(|leases| {
            leases.try_settle(claim.key(), claim.limit(), &refund_token, cost, actual)
        }) {
            let operation = if actual < cost {
                Operation::Refund(refund_token)
            } else {
                Operation::ForceCharge
            };
            let params = ChargeParams::with_cost(actual.abs_diff(cost));
            match io_mode {
                Some(io_mode) => drop(apply_update(&claim, &operation, params, io_mode).await?),
                None => Namespace::execute_detached(&operation, claim.build_item(params)),
            }
        }
        if actual < cost {
            selected.wait_queues.wake_first_waiter(claim.key());
        }
        Ok(())
    }

    /// `None` if the namespace with this id is no longer in use, as after a test scope has ended.
    fn find_charged_namespace<'a>(
        &'a self,
        selected: &Cow<'a, Arc<Namespace>>,
        namespace_id: u64,
    ) -> Option<Cow<'a, Arc<Namespace>>> {
        if selected.id == namespace_id {
            return Some(selected.clone());
        }
        self.0.selector.find_fallback(namespace_id).map(Cow::Borrowed)
    }
}

/// Returns whether the operation removed any state.
async fn apply_update(
    claim: &ResolvedClaim<'_>,
    operation: &Operation,
    params: ChargeParams,
    io_mode: IoMode,
) -> Result<bool> {
    let item = claim.build_item(params);
    match Namespace::execute(operation, &[item], io_mode).await {
        Ok(responses) => Ok(!responses.is_empty()),
        Err(error) => update_without_store(claim, operation, item, error)
            .inspect_err(|error| count_error(claim, error)),
    }
}
