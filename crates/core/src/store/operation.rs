//! The requests that a limiter sends to a store, and the responses.

use std::time::Instant;

use smallvec::SmallVec;

use crate::algorithm::RuleResult;
use crate::limit::{Kind, Limit, MAX_TIME_MICROS, Rule};
use crate::runtime::clock::Timestamps;
use crate::verdict::{NEVER, Origin, Verdict};

/// An operation that a store applies atomically. `Charge` and `Peek` take any number of items;
/// the others take one.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Operation {
    /// Charges every item or none.
    Charge,
    Peek,
    /// Charges `cost` even if that exceeds the limit.
    ForceCharge,
    /// Returns `cost` permits of the charge that the token identifies.
    Refund(RefundToken),
    /// Refuses the key for `block_for`.
    Block,
    /// Ends a block. Like `Reset`, it has one response if it removed anything, and otherwise none.
    Unblock,
    Reset,
}

/// The numeric parameters of one item.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ChargeParams {
    pub cost: u64,
    /// The cost of the other items of the same call that share this item's usage.
    pub sibling_cost: u64,
    /// The cost of the waiters that are served first.
    pub queued_cost: u64,
    /// How long a refusal blocks the key, in microseconds.
    pub block_for: u64,
    /// How much later than now the hits of a sliding rule are dated, in microseconds.
    pub timestamp_offset: u64,
}

impl ChargeParams {
    #[inline]
    pub fn with_cost(cost: u64) -> Self {
        Self { cost, ..Self::default() }
    }

    /// The permits that must be available for the item to be admitted.
    #[inline]
    pub fn demand(&self) -> u64 {
        self.cost + self.sibling_cost + self.queued_cost
    }
}

/// One key of a call. `K` is the keyspace type of the store.
pub(crate) struct StoreItem<'a, K> {
    pub keyspace: &'a K,
    pub key: &'a str,
    pub limit: &'a Limit,
    pub params: ChargeParams,
}

impl<K> Clone for StoreItem<'_, K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K> Copy for StoreItem<'_, K> {}

impl<'a, K> StoreItem<'a, K> {
    pub fn with_keyspace<Other>(&self, keyspace: &'a Other) -> StoreItem<'a, Other> {
        StoreItem { keyspace, key: self.key, limit: self.limit, params: self.params }
    }
}

/// Identifies a charge, so that a refund cannot return another charge's permits.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RefundToken {
    /// Distinguishes the charged usage from usage recorded after a reset.
    pub epoch: u64,
    /// For each rule, the time at which the charge expires.
    pub charge_expiries: SmallVec<[u64; 2]>,
}

/// The result of `Charge` or `Peek` for one item.
#[derive(Clone, Debug)]
pub(crate) struct StoreResponse {
    pub verdict: Verdict,
    pub refund_token: RefundToken,
    /// Microseconds until the first of the limit's fixed or calendar windows ends.
    pub window_ttl: u64,
    /// Microseconds until nothing is used. Unlike the verdict's `reset_after`, it ignores a block.
    pub usage_ttl: u64,
    pub blocked_for: u64,
}

pub(crate) type StoreResponses = SmallVec<[StoreResponse; 1]>;

impl StoreResponse {
    /// The response for a limit with no rules.
    #[inline]
    pub fn new(epoch: u64) -> Self {
        let refund_token = RefundToken { epoch, charge_expiries: SmallVec::new() };
        Self {
            verdict: Verdict::UNLIMITED,
            refund_token,
            window_ttl: MAX_TIME_MICROS,
            usage_ttl: 0,
            blocked_for: 0,
        }
    }

    #[inline]
    pub fn add_rule_result(
        &mut self,
        rule: &Rule,
        result: RuleResult,
        now: Timestamps,
        params: &ChargeParams,
    ) {
        let (wait, reset_after) = (
            now.convert_to_micros(rule, result.wait),
            now.convert_to_micros(rule, result.reset_after),
        );
        let cost = params.cost + params.sibling_cost;
        let verdict = build_verdict(rule, cost, result.used, wait, reset_after);
        self.verdict = self.verdict.select_most_restrictive(verdict);
        self.refund_token.charge_expiries.push(compute_charge_expiry(rule, result, now));
        self.usage_ttl = self.usage_ttl.max(reset_after);
        if matches!(rule.kind, Kind::Fixed | Kind::Calendar) {
            self.window_ttl = self.window_ttl.min(verdict.reset_after);
        }
    }

    /// Refuses the item if `blocked_for` is not zero.
    #[inline]
    pub fn with_block(mut self, blocked_for: u64) -> Self {
        if blocked_for > 0 {
            self.blocked_for = blocked_for;
            self.verdict = self.verdict.with_min_retry_after(blocked_for);
        }
        self
    }
}

/// One rule's verdict on `cost`. `wait` and `reset_after` are in microseconds.
#[inline(always)]
pub(crate) fn build_verdict(
    rule: &Rule,
    cost: u64,
    used: u64,
    wait: u64,
    reset_after: u64,
) -> Verdict {
    Verdict {
        limit: rule.capacity,
        used,
        remaining: rule.capacity.saturating_sub(used),
        retry_after: if wait > 0 && rule.capacity < cost.max(1) { NEVER } else { wait },
        reset_after,
        period: rule.period,
        origin: Origin::Store,
    }
}

#[inline]
pub(crate) fn compute_charge_expiry(rule: &Rule, result: RuleResult, now: Timestamps) -> u64 {
    now.get_rule_time(rule) + result.reset_after
}

/// A random number below 2^51, which Lua and JavaScript represent exactly. A forked child does
/// not repeat its parent's sequence.
#[cfg(any(feature = "file", feature = "redis"))]
pub(crate) fn generate_epoch() -> u64 {
    ahash::RandomState::new().hash_one(std::time::SystemTime::now()) >> 13
}

pub(crate) fn all_allowed(responses: &[StoreResponse]) -> bool {
    responses.iter().all(|response| response.verdict.allowed())
}

/// Which thread performs a call's I/O.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IoMode {
    /// The caller's thread may block, which saves two context switches.
    Blocking,
    Async,
    /// `Async`, for a step that shares the timeout of a call started at this instant.
    AsyncSince(Instant),
}
