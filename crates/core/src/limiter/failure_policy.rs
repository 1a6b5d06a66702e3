//! Applies `on_store_error`.

use super::dispatch::Dispatch;
use super::options::OnStoreError;
use super::request::{ClaimResult, ClaimResults, ResolvedClaim};
use crate::algorithm::RuleResult;
use crate::error::{Error, Result};
use crate::runtime::clock::Timestamps;
use crate::store::Namespace;
use crate::store::operation::{Operation, StoreItem, StoreResponse};
use crate::verdict::Verdict;

/// The `retry_after` of a refusal by [`OnStoreError::Deny`].
const DENIED_RETRY_AFTER: u64 = 1_000_000;

fn get_configured_policy(claim: &ResolvedClaim<'_>) -> OnStoreError {
    match claim.limiter.0.on_store_error {
        // Pool storage replaced process memory without being asked for, so it must not add outages.
        OnStoreError::Raise if claim.limiter.0.selector.is_pool_namespace(&claim.namespace) => {
            OnStoreError::Local
        }
        policy => policy,
    }
}

fn get_decision_policy(claim: &ResolvedClaim<'_>) -> OnStoreError {
    let is_unlimited = claim.limit().rules().is_empty() && claim.limit().slot_limit().is_none();
    match get_configured_policy(claim) {
        // An unlimited key needs the store only for blocks.
        OnStoreError::Raise | OnStoreError::Deny if is_unlimited => OnStoreError::Allow,
        policy => policy,
    }
}

/// The verdict for a key with no usage. It still refuses a cost that can never be admitted.
fn build_empty_verdict(item: &StoreItem<'_, Namespace>) -> Verdict {
    let mut response = StoreResponse::new(0);
    let now = Timestamps { monotonic: 0, unix_time: item.keyspace.clock.unix_time() };
    for rule in item.limit.rules() {
        let wait = u64::from(rule.capacity < (item.params.cost + item.params.sibling_cost).max(1));
        response.add_rule_result(
            rule,
            RuleResult { used: 0, wait, reset_after: 0 },
            now,
            &item.params,
        );
    }
    response.verdict
}

/// Decides each claim of a failed dispatch by its own limiter's policy, still all or none.
#[cold]
pub(super) fn decide_without_store(
    failed: &Dispatch<'_>,
    operation: &Operation,
    error: Error,
) -> Result<ClaimResults> {
    let (mut results, mut local_dispatch, mut local_indexes) =
        (ClaimResults::new(), Dispatch::default(), Vec::new());
    for (claim, item) in failed.iter() {
        let verdict = match get_decision_policy(claim) {
            OnStoreError::Raise => return Err(error),
            OnStoreError::Allow => build_empty_verdict(&item),
            OnStoreError::Deny => {
                build_empty_verdict(&item).with_min_retry_after(DENIED_RETRY_AFTER)
            }
            OnStoreError::Local => {
                local_dispatch.push(claim, claim.limiter.0.selector.get_fallback(), item.params);
                local_indexes.push(results.len());
                Verdict::UNLIMITED
            }
        };
        results.push(ClaimResult::new(verdict, None));
    }
    if !local_dispatch.is_empty() {
        let others_allow = results.iter().all(|result| result.verdict.allowed());
        let operation = if others_allow { operation } else { &Operation::Peek };
        let local_results = local_dispatch.try_execute(operation).ok_or(error)??;
        local_indexes
            .into_iter()
            .zip(local_results)
            .for_each(|(index, result)| results[index] = result);
    }
    results.iter_mut().for_each(|result| result.verdict = result.verdict.degraded_if(true));
    Ok(results)
}

/// The same for a block, a reset or a correction. Returns whether the fallback had state to remove.
#[cold]
pub(super) fn update_without_store(
    claim: &ResolvedClaim<'_>,
    operation: &Operation,
    item: StoreItem<'_, Namespace>,
    error: Error,
) -> Result<bool> {
    match get_configured_policy(claim) {
        OnStoreError::Raise => Err(error),
        // A refund token is meaningless in another store.
        OnStoreError::Local if !matches!(operation, Operation::Refund(_)) => {
            let item = item.with_keyspace(&**claim.limiter.0.selector.get_fallback());
            Ok(!Namespace::try_execute(operation, &[item]).ok_or(error)??.is_empty())
        }
        _ => Ok(false),
    }
}
