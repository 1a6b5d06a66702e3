//! One slot of a `concurrent` rule, held by this process.
//!
//! A slot is a hit that expires after `permit_ttl`. Renewing it charges a new hit regardless of the
//! count, and then refunds the old one, so the slot is never free in between.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use parking_lot::Mutex;

use crate::error::quote_truncated;
use crate::limit::{Limit, MAX_COUNT, Rule};
use crate::limiter::request::{ResolvedClaim, SlotCharge};
use crate::runtime::fork;
use crate::runtime::log::LogThrottle;
use crate::store::Namespace;
use crate::store::backend::SharingScope;
use crate::store::operation::{ChargeParams, IoMode, Operation, RefundToken, StoreItem};

pub(super) struct Slot {
    namespace: Arc<Namespace>,
    /// The namespace in which calls wait for this slot.
    waiter_namespace: Arc<Namespace>,
    key: Box<str>,
    limit: Limit,
    ttl: u64,
    fork_generation: u64,
    state: Mutex<SlotState>,
}

struct SlotState {
    /// `None` once the slot is released or lost.
    refund_token: Option<RefundToken>,
    /// A lower bound on the hit's expiry, on the namespace's clock.
    expires_at: u64,
    /// `None` while a renewal is in flight, or if the slot needs none.
    renew_at: Option<Instant>,
    is_lost: bool,
    listener: Option<Waker>,
}

impl Slot {
    pub fn new(claim: &ResolvedClaim<'_>, limit: &Limit, charge: SlotCharge) -> Self {
        let SlotCharge { namespace, refund_token, requested_at } = charge;
        let ttl = claim.get_permit_ttl(&namespace);
        let is_shared = namespace.sharing_scope != SharingScope::Process;
        let age =
            if is_shared { namespace.clock.monotonic().saturating_sub(requested_at) } else { 0 };
        let renewal_delay = Duration::from_micros((ttl / 4).saturating_sub(age));
        let state = SlotState {
            refund_token: Some(refund_token),
            expires_at: requested_at + ttl,
            renew_at: is_shared.then(|| Instant::now() + renewal_delay),
            is_lost: false,
            listener: None,
        };
        fork::register_fork_handlers();
        Self {
            namespace,
            waiter_namespace: Arc::clone(&claim.namespace),
            key: claim.key().into(),
            limit: limit.clone(),
            ttl,
            fork_generation: fork::generation(),
            state: Mutex::new(state),
        }
    }

    pub fn needs_renewal(&self) -> bool {
        self.namespace.sharing_scope != SharingScope::Process
    }

    /// Whether too little of `permit_ttl` is left to rely on a renewal.
    pub fn is_expiring(&self) -> bool {
        self.needs_renewal()
            && self.namespace.clock.monotonic() + self.ttl / 4 >= self.state.lock().expires_at
    }

    /// A forked child has a copy of its parent's slots, which it must neither release nor lock.
    pub fn is_owned(&self) -> bool {
        self.fork_generation == fork::generation()
    }

    fn build_item<'a>(
        &'a self,
        limit: &'a Limit,
        params: ChargeParams,
    ) -> StoreItem<'a, Namespace> {
        StoreItem { keyspace: &self.namespace, key: &self.key, limit, params }
    }

    fn refund_hit(&self, refund_token: RefundToken, is_blocking: bool) {
        let (operation, item) = (
            Operation::Refund(refund_token),
            self.build_item(&self.limit, ChargeParams::with_cost(1)),
        );
        if is_blocking {
            // The store logs a failure, and the hit then expires by itself.
            let _ = block_on(Namespace::execute(&operation, &[item], IoMode::Blocking));
        } else {
            Namespace::execute_detached(&operation, item);
        }
        self.waiter_namespace.wait_queues.wake_first_waiter(&self.key);
    }

    /// Frees the slot, once. If `is_blocking`, the store has applied that on return.
    pub fn release(&self, is_blocking: bool) {
        if self.is_lost() {
            return;
        }
        let mut state = self.state.lock();
        let (refund_token, listener) = (state.refund_token.take(), state.listener.take());
        drop(state);
        refund_token.into_iter().for_each(|token| self.refund_hit(token, is_blocking));
        listener.into_iter().for_each(Waker::wake);
    }

    /// Whether the slot expired before it was released. Once true, this stays true.
    pub fn is_lost(&self) -> bool {
        static WARNINGS: LogThrottle = LogThrottle::new(10, Duration::from_secs(1));
        if !self.is_owned() {
            return true;
        }
        let mut state = self.state.lock();
        if state.refund_token.is_none()
            || !self.needs_renewal()
            || self.namespace.clock.monotonic() < state.expires_at
        {
            return state.is_lost;
        }
        (state.refund_token, state.is_lost) = (None, true);
        let listener = state.listener.take();
        drop(state);
        let (key, ttl) = (quote_truncated(&self.key), Duration::from_micros(self.ttl));
        WARNINGS.warn(&format!(
            "the permit for key {key} is lost: it could not be renewed within permit_ttl={ttl:?}"
        ));
        listener.into_iter().for_each(Waker::wake);
        true
    }

    /// Returns whether the slot is still held. If so, `waker` is woken when it is released or lost.
    pub fn register_listener(&self, waker: &Waker) -> bool {
        if !self.is_owned() {
            return false;
        }
        let mut state = self.state.lock();
        state.listener = Some(waker.clone());
        state.refund_token.is_some()
    }

    /// Returns whether a renewal is due at `now`. If so, the caller has to [`renew`](Self::renew).
    pub fn claim_renewal(&self, now: Instant) -> bool {
        !self.is_lost() && self.state.lock().renew_at.take_if(|renew_at| *renew_at <= now).is_some()
    }

    pub async fn renew(self: Arc<Self>) {
        let rule = &self.limit.rules()[0];
        let renewal_limit =
            Limit::from(Rule { count: MAX_COUNT, capacity: MAX_COUNT, ..rule.clone() });
        let unbounded = renewal_limit.slot_limit().expect("the rule is a concurrent rule");
        let params =
            ChargeParams { timestamp_offset: self.ttl - rule.period, ..ChargeParams::with_cost(1) };
        let requested_at = self.namespace.clock.monotonic();
        let responses = Namespace::execute(
            &Operation::Charge,
            &[self.build_item(unbounded, params)],
            IoMode::Async,
        )
        .await;
        let response = responses.ok().and_then(|mut responses| responses.pop());
        let mut spare_token = response
            .filter(|response| response.verdict.allowed())
            .map(|response| response.refund_token);
        // A renewal that is confirmed after the expiry may have found the slot taken.
        let is_lost = self.is_lost();
        let mut state = self.state.lock();
        let delay = if spare_token.is_some() { self.ttl / 4 } else { self.ttl / 20 };
        if !is_lost && spare_token.is_some() && state.refund_token.is_some() {
            std::mem::swap(&mut state.refund_token, &mut spare_token);
            state.expires_at = requested_at + self.ttl;
        }
        state.renew_at =
            state.refund_token.is_some().then(|| Instant::now() + Duration::from_micros(delay));
        drop(state);
        spare_token.into_iter().for_each(|token| self.refund_hit(token, false));
    }
}
