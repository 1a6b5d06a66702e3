//! Turns claims into store items, and the responses into results.
//!
//! A claim is one item for its rate rules. Under a `concurrent` rule it has a second: one hit of a
//! sliding rule in the permit namespace, dated so that it expires after `permit_ttl`.

use std::sync::Arc;

use smallvec::SmallVec;

use super::request::{ClaimResult, ClaimResults, ResolvedClaim, SlotCharge};
use crate::error::Result;
use crate::store::Namespace;
use crate::store::cross_backend;
use crate::store::operation::{ChargeParams, IoMode, Operation, StoreItem, StoreResponses};
use crate::verdict::{NEVER, Verdict};

/// A slot's release cannot be foreseen, so this stands for its `retry_after` and its period.
const SLOT_WAIT_ESTIMATE: u64 = 1_000_000;

/// Claims that are sent to the store in one operation.
#[derive(Default)]
pub(super) struct Dispatch<'d> {
    parts: SmallVec<[DispatchPart<'d>; 1]>,
}

struct DispatchPart<'d> {
    claim: &'d ResolvedClaim<'d>,
    item: StoreItem<'d, Namespace>,
    /// The permit namespace and the time of the request, under a `concurrent` rule.
    slot: Option<(Arc<Namespace>, u64)>,
}

impl<'d> Dispatch<'d> {
    #[inline]
    pub fn push(
        &mut self,
        claim: &'d ResolvedClaim<'d>,
        namespace: &'d Namespace,
        params: ChargeParams,
    ) {
        let slot = claim
            .limit()
            .slot_limit()
            .map(|_| (namespace.get_permit_namespace(), namespace.clock.monotonic()));
        self.parts.push(DispatchPart {
            claim,
            item: claim.build_item(params).with_keyspace(namespace),
            slot,
        });
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// Each claim, with its item for the rate rules.
    pub fn iter(&self) -> impl Iterator<Item = (&'d ResolvedClaim<'d>, StoreItem<'d, Namespace>)> {
        self.parts.iter().map(|part| (part.claim, part.item))
    }

    /// `None` if the store cannot answer without waiting. Nothing has changed then.
    #[inline]
    pub fn try_execute(&self, operation: &Operation) -> Option<Result<ClaimResults>> {
        let responses = match &self.parts[..] {
            [DispatchPart { item, slot: None, .. }] => Namespace::try_execute(operation, &[*item])?,
            _ => {
                let items = self.build_items();
                (!cross_backend::spans_backends(&items))
                    .then(|| Namespace::try_execute(operation, &items))??
            }
        };
        Some(responses.map(|responses| self.build_results(responses)))
    }

    pub async fn execute(&self, operation: &Operation, io_mode: IoMode) -> Result<ClaimResults> {
        let items = self.build_items();
        let responses = match cross_backend::spans_backends(&items) {
            true => Box::pin(cross_backend::execute(operation, &items, io_mode)).await?,
            false => Namespace::execute(operation, &items, io_mode).await?,
        };
        Ok(self.build_results(responses))
    }

    fn build_items(&self) -> SmallVec<[StoreItem<'_, Namespace>; 2]> {
        let mut items = SmallVec::new();
        for DispatchPart { claim, item, slot } in &self.parts {
            items.push(*item);
            if let (Some((keyspace, _)), Some(limit)) = (slot, item.limit.slot_limit()) {
                let params = ChargeParams {
                    sibling_cost: claim.sibling_slot_count,
                    timestamp_offset: claim.get_permit_ttl(keyspace) - limit.rules()[0].period,
                    ..ChargeParams::with_cost(1)
                };
                items.push(StoreItem { keyspace: &**keyspace, key: item.key, limit, params });
            }
        }
        items
    }

    #[inline]
    fn build_results(&self, responses: StoreResponses) -> ClaimResults {
        let (mut responses, mut results) = (responses.into_iter(), ClaimResults::new());
        for part in &self.parts {
            let Some(response) = responses.next() else { break };
            let mut result = ClaimResult::new(
                response.verdict,
                Some((part.item.keyspace.id, response.refund_token)),
            );
            if let Some((namespace, requested_at)) = part.slot.clone()
                && let Some(response) = responses.next()
            {
                let verdict = estimate_slot_verdict(response.verdict);
                result.min_wait =
                    if verdict.retry_after == NEVER { NEVER } else { result.min_wait };
                result.verdict = result.verdict.select_most_restrictive(verdict);
                let refund_token = response.refund_token;
                result.slot = Some(Box::new(SlotCharge { namespace, refund_token, requested_at }));
            }
            results.push(result);
        }
        results
    }
}

/// The store's times are the holders' expiries, which say nothing about when they will finish.
pub(super) fn estimate_slot_verdict(verdict: Verdict) -> Verdict {
    let retry_after = match verdict.retry_after {
        exact @ (0 | NEVER) => exact,
        _ => SLOT_WAIT_ESTIMATE,
    };
    let reset_after = if verdict.used > 0 { SLOT_WAIT_ESTIMATE } else { 0 };
    Verdict { retry_after, reset_after, period: SLOT_WAIT_ESTIMATE, ..verdict }
}
