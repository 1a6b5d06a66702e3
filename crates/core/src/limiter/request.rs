//! A claim on its way through the pipeline, and its result.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::handle::Limiter;
use super::limit_cache::ResolvedLimit;
use super::options::Mode;
use crate::claim::Claim;
use crate::limit::Limit;
use crate::store::Namespace;
use crate::store::backend::SharingScope;
use crate::store::operation::{ChargeParams, RefundToken, StoreItem};
use crate::verdict::Verdict;

/// Process memory ends with its holders, so their slots need no expiry. This is ten years.
const PROCESS_PERMIT_TTL: u64 = 3650 * 86_400_000_000;

/// One key of a call, with its namespace and its limit.
pub(super) struct ResolvedClaim<'a> {
    pub limiter: &'a Limiter,
    pub claim: &'a Claim<'a>,
    pub namespace: Cow<'a, Arc<Namespace>>,
    pub resolved: ResolvedLimit,
    /// The cost of the other claims of the call that share this one's usage.
    pub sibling_cost: u64,
    /// How many other claims of the call take a slot of the same key.
    pub sibling_slot_count: u64,
}

pub(super) struct ClaimResult {
    pub verdict: Verdict,
    /// The part of `retry_after` that is certain: all of it, unless a `concurrent` rule refused.
    pub min_wait: u64,
    /// The id of the namespace that answered, and its token. `None` under `Allow` and `Deny`.
    pub charge: Option<(u64, RefundToken)>,
    pub slot: Option<Box<SlotCharge>>,
}

/// The store's response for a `concurrent` rule.
pub(super) struct SlotCharge {
    /// The namespace that holds the slots.
    pub namespace: Arc<Namespace>,
    pub refund_token: RefundToken,
    /// The slot lasts at least `permit_ttl` from this time on the namespace's clock.
    pub requested_at: u64,
}

pub(super) type ClaimResults = SmallVec<[ClaimResult; 1]>;

impl ClaimResult {
    #[inline]
    pub fn new(verdict: Verdict, charge: Option<(u64, RefundToken)>) -> Self {
        Self { verdict, min_wait: verdict.retry_after, charge, slot: None }
    }
}

/// The verdict of a whole call.
#[inline]
pub(super) fn combine_verdicts(results: &[ClaimResult]) -> Verdict {
    if let [result] = results {
        return result.verdict;
    }
    let verdicts = results.iter().map(|result| result.verdict);
    let combined = verdicts.clone().fold(Verdict::UNLIMITED, Verdict::select_most_restrictive);
    combined.degraded_if(verdicts.into_iter().any(|verdict| verdict.degraded()))
}

impl<'a> ResolvedClaim<'a> {
    /// A claim with the limiter's own limit. `None` if a test has disabled the limiter.
    #[inline]
    pub fn new(limiter: &'a Limiter, claim: &'a Claim<'a>) -> Option<Self> {
        let (namespace, resolved) = (limiter.0.selector.select()?, ResolvedLimit::default());
        Some(Self { limiter, claim, namespace, resolved, sibling_cost: 0, sibling_slot_count: 0 })
    }

    #[inline]
    pub fn key(&self) -> &'a str {
        self.claim.key()
    }

    #[inline]
    pub fn limit(&self) -> &Limit {
        self.resolved.limit.as_ref().unwrap_or(&self.limiter.0.limit)
    }

    /// Call this before the claim may write to its store.
    #[inline]
    pub fn record_limit(&self) {
        let has_call_limit =
            || self.claim.limit.is_some_and(|limit| *limit != self.limiter.0.limit);
        self.namespace.record_limit(has_call_limit, || self.limiter.describe_limit());
    }

    pub fn has_same_key_as(&self, other: &Self) -> bool {
        self.namespace.id == other.namespace.id && self.key() == other.key()
    }

    #[inline]
    pub fn build_params(&self, mode: Mode) -> ChargeParams {
        let starts_block =
            mode == Mode::Try && !self.claim.defers_block && self.resolved.retry_lookup_after == 0;
        ChargeParams {
            sibling_cost: self.sibling_cost,
            block_for: if starts_block { self.limiter.0.block_for } else { 0 },
            ..ChargeParams::with_cost(self.claim.cost)
        }
    }

    /// The item for the limit's rate rules in this claim's namespace.
    #[inline]
    pub fn build_item(&self, params: ChargeParams) -> StoreItem<'_, Namespace> {
        StoreItem { keyspace: &self.namespace, key: self.key(), limit: self.limit(), params }
    }

    /// How long a slot in `namespace` lasts unless it is renewed, in microseconds.
    pub fn get_permit_ttl(&self, namespace: &Namespace) -> u64 {
        match namespace.sharing_scope {
            SharingScope::Process => PROCESS_PERMIT_TTL,
            _ => self.limiter.0.permit_ttl,
        }
    }
}
