//! Decides the common call without the pipeline: one key in process memory, with no waiter.

use std::sync::Arc;

use smallvec::SmallVec;

use super::options::Mode;
use super::receipt::{Receipt, ReceiptKey};
use super::stats::Counters;
use crate::claim::Claim;
use crate::key::{KeyRef, MAX_STORED_KEY_BYTES};
use crate::limit::{Kind, Limit, MAX_COUNT, Rule};
use crate::runtime::hint::{likely_some, require_likely};
use crate::selector::NamespaceSelector;
use crate::store::Namespace;
use crate::store::memory::{FastPathResult, MemoryKeyspace};
use crate::store::operation::{ChargeParams, RefundToken, StoreItem, StoreResponse, build_verdict};
use crate::verdict::Verdict;

type TryKey = fn(&FastPath, &str, &Rule, u64) -> Option<FastPathResult>;

pub(super) struct FastPath {
    keyspace: Arc<MemoryKeyspace>,
    namespace: Arc<Namespace>,
    selector: Arc<NamespaceSelector>,
    /// The rule of a claim that has no limit, if that is one rule and the same for every key.
    pub own_rule: Option<Rule>,
    /// False if a refusal needs the pipeline, to start a block or to call `on_refusal`.
    returns_refusals: bool,
    /// Whether this limiter counts its decisions in the keyspace's shards.
    owns_counters: bool,
    /// `owns_counters && returns_refusals`.
    counts_refusals: bool,
}

impl FastPath {
    /// `None` unless the primary namespace is in process memory.
    pub fn new(
        selector: &Arc<NamespaceSelector>,
        constant_limit: Option<&Limit>,
        returns_refusals: bool,
    ) -> Option<Self> {
        let keyspace = selector.primary.clone_keyspace::<MemoryKeyspace>()?;
        let owns_counters = keyspace.try_acquire_counters();
        Some(Self {
            owns_counters,
            counts_refusals: owns_counters && returns_refusals,
            namespace: selector.primary.clone(),
            keyspace,
            selector: selector.clone(),
            own_rule: match constant_limit.map(Limit::rules) {
                Some([rule]) => Some(rule.clone()),
                _ => None,
            },
            returns_refusals,
        })
    }

    /// `None` means that nothing was changed. A receipt has no limit, so the caller has to set it
    /// unless `rule` is `own_rule`.
    ///
    /// This is inlined so that the caller computes only the parts of the result that it reads.
    #[inline(always)]
    pub fn try_decide_rule(
        &self,
        claim: &Claim<'_>,
        rule: &Rule,
        mode: Mode,
        counters: &Counters,
    ) -> Option<(Verdict, Option<Receipt>)> {
        let (key, cost) = (claim.key(), claim.cost);
        require_likely(cost <= MAX_COUNT && self.selector.is_primary_selected())?;
        let result = match mode {
            Mode::Try => self.dispatch_key::<{ Mode::Try as u8 }>(key, rule, cost),
            Mode::Wait => self.dispatch_key::<{ Mode::Wait as u8 }>(key, rule, cost),
            Mode::Peek => self.dispatch_key::<{ Mode::Peek as u8 }>(key, rule, cost),
        };
        let FastPathResult { used, wait, reset_after, charge_expiry, epoch } = likely_some(result)?;
        let verdict = build_verdict(rule, cost, used, wait, reset_after);
        if mode == Mode::Peek {
            return Some((verdict, None));
        }
        require_likely(wait == 0 || (mode == Mode::Try && self.returns_refusals))?;
        if require_likely(self.owns_counters).is_none() {
            counters.count(wait == 0, false);
        }
        if wait > 0 {
            return Some((verdict, None));
        }
        let charge_expiries = SmallVec::from_buf_and_len([charge_expiry, 0], 1);
        Some((verdict, Some(self.build_receipt(claim, RefundToken { epoch, charge_expiries }))))
    }

    /// [`try_decide_rule`](Self::try_decide_rule) for any limit without a `concurrent` rule.
    #[inline(always)]
    pub fn try_decide_limit(
        &self,
        claim: &Claim<'_>,
        limit: &Limit,
        mode: Mode,
        counters: &Counters,
    ) -> Option<(Verdict, Option<Receipt>)> {
        if let [rule] = limit.rules() {
            return self.try_decide_rule(claim, rule, mode, counters);
        }
        let (key, cost) = (claim.key(), claim.cost);
        require_likely(
            cost <= MAX_COUNT
                && key.len() <= MAX_STORED_KEY_BYTES
                && self.selector.is_primary_selected(),
        )?;
        let hashed_key = &KeyRef::new(key).hashed();
        require_likely(!self.namespace.wait_queues.may_have_waiters(hashed_key.hash))?;
        let item = StoreItem {
            keyspace: &*self.keyspace,
            key,
            limit,
            params: ChargeParams::with_cost(cost),
        };
        let StoreResponse { verdict, refund_token, .. } =
            self.keyspace.try_decide_item(hashed_key, &item, mode != Mode::Peek)?;
        if mode == Mode::Peek {
            return Some((verdict, None));
        }
        require_likely(verdict.allowed() || (mode == Mode::Try && self.returns_refusals))?;
        counters.count(verdict.allowed(), false);
        Some((
            verdict,
            if verdict.allowed() { Some(self.build_receipt(claim, refund_token)) } else { None },
        ))
    }

    #[inline(always)]
    fn build_receipt(&self, claim: &Claim<'_>, refund_token: RefundToken) -> Receipt {
        let (key, namespace_id) = (ReceiptKey::new(claim.key()), self.namespace.id);
        Receipt { key, cost: claim.cost, limit: None, namespace_id, refund_token }
    }

    /// Calls the copy of `try_key` for the rule's kind and the key's length class. A copy has no
    /// branch on either, and keeps its values in registers.
    #[inline(always)]
    fn dispatch_key<const MODE: u8>(
        &self,
        key: &str,
        rule: &Rule,
        cost: u64,
    ) -> Option<FastPathResult> {
        let functions = &const {
            [
                Self::list_functions::<MODE, { Kind::Sliding as u8 }>(),
                Self::list_functions::<MODE, { Kind::Bucket as u8 }>(),
                Self::list_functions::<MODE, { Kind::Fixed as u8 }>(),
                Self::list_functions::<MODE, { Kind::Calendar as u8 }>(),
            ]
        };
        let length_class = match key.len() {
            1..=15 => 1,
            0 => 0,
            16..=39 => 2,
            _ => 3,
        };
        functions[rule.kind as usize][length_class](self, key, rule, cost)
    }

    const fn list_functions<const MODE: u8, const KIND: u8>() -> [TryKey; 4] {
        [
            Self::try_key::<MODE, KIND, 0, 0>,
            Self::try_key::<MODE, KIND, 1, 15>,
            Self::try_key::<MODE, KIND, 16, 39>,
            Self::try_key::<MODE, KIND, 40, MAX_STORED_KEY_BYTES>,
        ]
    }

    fn try_key<const MODE: u8, const KIND: u8, const MIN_BYTES: usize, const MAX_BYTES: usize>(
        &self,
        key: &str,
        rule: &Rule,
        cost: u64,
    ) -> Option<FastPathResult> {
        // These conditions tell the compiler the kind and the class.
        require_likely(rule.kind as u8 == KIND && (MIN_BYTES..=MAX_BYTES).contains(&key.len()))?;
        let key = KeyRef::new(key).hashed();
        require_likely(!self.namespace.wait_queues.may_have_waiters(key.hash))?;
        let is_charged = MODE != Mode::Peek as u8;
        let is_counted = |is_allowed| match is_allowed {
            true => is_charged && self.owns_counters,
            false => MODE == Mode::Try as u8 && self.counts_refusals,
        };
        self.keyspace.try_charge_rule(key, rule, cost, is_charged, is_counted)
    }

    /// The calls that it allowed and refused, apart from those in the limiter's `Counters`.
    pub fn sum_decision_counts(&self) -> [u64; 2] {
        if self.owns_counters { self.keyspace.sum_decision_counts() } else { [0; 2] }
    }
}

impl Drop for FastPath {
    fn drop(&mut self) {
        if self.owns_counters {
            self.keyspace.release_counters();
        }
    }
}
