//! One key's lease or cached refusal, and its recent demand.

use crate::limit::{Kind, Limit, MAX_COUNT, Rule};
use crate::store::operation::{RefundToken, StoreResponse};
use crate::verdict::{NEVER, Verdict};

const MAX_LEASE_DURATION: u64 = 1_000_000;
/// How long a refusal is repeated without asking Redis.
const MAX_REFUSAL_TTL: u64 = 100_000;
/// A lease takes at most `remaining` divided by this, so that other processes get permits too.
const SHARE_DIVISOR: u64 = 4;
/// Returning a lease costs a second call, so it pays only if it serves about this many.
const MIN_CALLS_PER_LEASE: u64 = 4;

pub(super) fn compute_lease_duration(limit: &Limit) -> u64 {
    limit.rules().iter().map(|rule| rule.period / 100).fold(MAX_LEASE_DURATION, u64::min)
}

/// The permits that `rule` grants in `duration` microseconds.
fn count_permits_in(rule: &Rule, duration: u64) -> u64 {
    (u128::from(rule.count) * u128::from(duration) / u128::from(rule.period)) as u64
}

/// Redis's response to a request for `size` permits. The times are on this process's clock.
pub(super) struct RenewalResponse {
    pub response: StoreResponse,
    pub size: u64,
    pub requested_at: u64,
    pub received_at: u64,
}

pub(super) struct LeaseState {
    pub limit: Limit,
    lease_duration: u64,
    /// Identifies the one call that is asking Redis for a lease.
    pub renewal_id: Option<u64>,
    /// Redis's last verdict, from which calls are decided until `expires_at`.
    verdict: Verdict,
    refund_token: RefundToken,
    received_at: u64,
    expires_at: u64,
    unused: u64,
    refused_cost: u64,
    /// The permits requested in the `lease_duration` from `demand_started_at`, and in the one before.
    demand: [u64; 2],
    demand_started_at: u64,
}

impl LeaseState {
    pub fn new(limit: &Limit, now: u64) -> Self {
        Self {
            limit: limit.clone(),
            lease_duration: compute_lease_duration(limit),
            renewal_id: None,
            verdict: Verdict { remaining: 0, ..Verdict::UNLIMITED },
            refund_token: RefundToken::default(),
            received_at: now,
            expires_at: 0,
            unused: 0,
            refused_cost: 0,
            demand: [0; 2],
            demand_started_at: now,
        }
    }

    #[inline]
    pub fn has_limit(&self, limit: &Limit) -> bool {
        self.limit == *limit
    }

    #[inline]
    pub fn is_live(&self, now: u64) -> bool {
        now < self.expires_at
    }

    pub fn is_idle(&self, now: u64) -> bool {
        !self.is_live(now)
            && self.renewal_id.is_none()
            && now >= self.demand_started_at + 2 * self.lease_duration
    }

    #[inline]
    pub fn count_demand(&mut self, cost: u64, now: u64) {
        let age = now.saturating_sub(self.demand_started_at);
        if age >= self.lease_duration {
            self.demand = [0, if age < 2 * self.lease_duration { self.demand[0] } else { 0 }];
            self.demand_started_at = now;
        }
        self.demand[0] = self.demand[0].saturating_add(cost);
    }

    /// Decides a call, if the lease covers `cost` or the cached refusal was for the same `cost`.
    #[inline]
    pub fn try_decide(
        &mut self,
        cost: u64,
        is_charge: bool,
        now: u64,
    ) -> Option<(Verdict, RefundToken)> {
        let is_lease = self.verdict.allowed();
        if !self.is_live(now)
            || if is_lease { cost > self.unused } else { cost != self.refused_cost }
        {
            return None;
        }
        if is_lease && is_charge {
            self.unused -= cost;
        }
        Some(self.get_verdict(now))
    }

    /// Redis's verdict, aged to `now`. Unused permits of the lease do not count as used.
    #[inline]
    pub fn get_verdict(&self, now: u64) -> (Verdict, RefundToken) {
        let (age, mut verdict) = (now.saturating_sub(self.received_at), self.verdict);
        verdict.reset_after = verdict.reset_after.saturating_sub(age);
        verdict.used = verdict.used.saturating_sub(self.unused);
        verdict.remaining = verdict.remaining.saturating_add(self.unused);
        if !verdict.allowed() && verdict.retry_after != NEVER {
            verdict.retry_after = verdict.retry_after.saturating_sub(age).max(1);
        }
        (verdict, self.refund_token.clone())
    }

    /// The permits to request: the demand of one `lease_duration`, bounded by a share of `remaining`.
    pub fn compute_lease_size(&self, cost: u64, remaining: Option<u64>) -> u64 {
        let remaining = remaining.unwrap_or(self.verdict.remaining);
        // Shares of `remaining` alone would end each window with many tiny leases.
        let per_lease =
            self.limit.rules().iter().map(|rule| count_permits_in(rule, self.lease_duration));
        let share = remaining.max(per_lease.fold(MAX_COUNT, u64::min)) / SHARE_DIVISOR;
        let size = self.demand[0].max(self.demand[1]).min(share).min(remaining).min(MAX_COUNT);
        if size >= cost * MIN_CALLS_PER_LEASE { size } else { cost }
    }

    /// Starts a lease, of which the renewing call spends `cost`.
    pub fn start_lease(&mut self, renewal: RenewalResponse, cost: u64) {
        let duration = if renewal.size > cost { self.lease_duration } else { 0 };
        self.expires_at = renewal.requested_at + duration.min(renewal.response.window_ttl);
        self.unused = renewal.size - cost;
        self.record_response(renewal);
    }

    /// Records a refusal, which is repeated to later calls if `is_cacheable`.
    pub fn record_refusal(&mut self, mut renewal: RenewalResponse, is_cacheable: bool) {
        self.refused_cost = renewal.size;
        let verdict = &mut renewal.response.verdict;
        let refill_delay = self.compute_refill_delay(renewal.size);
        self.expires_at = if !is_cacheable {
            0
        } else if verdict.retry_after < refill_delay {
            *verdict = verdict.with_min_retry_after(refill_delay);
            renewal.received_at + refill_delay
        } else {
            renewal.requested_at + verdict.retry_after.min(MAX_REFUSAL_TTL)
        };
        self.record_response(renewal);
    }

    /// An empty bucket would cost one Redis call per permit. So a busy one is left to refill, but
    /// never until it is full.
    fn compute_refill_delay(&self, cost: u64) -> u64 {
        let compute_for_rule = |rule: &Rule| {
            let level = u128::from(rule.capacity / SHARE_DIVISOR) * u128::from(rule.period);
            let max_delay = self.lease_duration.min(MAX_REFUSAL_TTL);
            let delay = (level / u128::from(rule.count.max(1))).min(max_delay.into()) as u64;
            if count_permits_in(rule, delay) >= cost * MIN_CALLS_PER_LEASE * SHARE_DIVISOR {
                delay
            } else {
                0
            }
        };
        let buckets = self.limit.rules().iter().filter(|rule| rule.kind == Kind::Bucket);
        buckets.map(compute_for_rule).min().unwrap_or(0)
    }

    fn record_response(&mut self, renewal: RenewalResponse) {
        (self.verdict, self.refund_token) =
            (renewal.response.verdict, renewal.response.refund_token);
        self.received_at = renewal.received_at;
    }

    /// Corrects a charge of `cost` to `actual` within the lease. Returns whether it could.
    pub fn try_settle(
        &mut self,
        refund_token: &RefundToken,
        cost: u64,
        actual: u64,
        now: u64,
    ) -> bool {
        // A refunded permit may be spent again only under the charge that paid for it.
        let is_covered = actual > cost || *refund_token == self.refund_token;
        let is_usable = is_covered && self.is_live(now) && self.verdict.allowed();
        let unused = (self.unused + cost).checked_sub(actual).filter(|_| is_usable);
        unused.map(|unused| self.unused = unused).is_some()
    }

    pub fn clear_refusal(&mut self) {
        if !self.verdict.allowed() {
            self.expires_at = 0;
        }
    }

    /// Ends the lease or the cached refusal. Returns the permits to refund, and their token.
    pub fn end_lease(&mut self) -> Option<(u64, RefundToken)> {
        let unused = std::mem::take(&mut self.unused);
        self.expires_at = 0;
        self.verdict.remaining = self.verdict.remaining.saturating_add(unused);
        (unused > 0 && !self.limit.rules().is_empty()).then(|| (unused, self.refund_token.clone()))
    }
}
