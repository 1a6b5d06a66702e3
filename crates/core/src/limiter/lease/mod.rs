//! Permits that are taken from Redis in batches and spent in this process.
//!
//! A lease is charged as if at its end, and none of its permits is spent later than that, so a
//! sliding window frees none of them early. A lease also ends with a fixed or calendar window.
//!
//! No call waits for another: while one renews a key's lease, the others ask Redis directly.

mod state;
mod table;

use std::sync::Arc;
use std::time::Instant;

use state::{LeaseState, RenewalResponse, compute_lease_duration};
use table::LeaseTable;

use super::options::Mode;
use crate::error::Result;
use crate::limit::Limit;
use crate::runtime::fork::PerProcess;
use crate::store::Namespace;
use crate::store::operation::{
    ChargeParams, IoMode, Operation, RefundToken, StoreItem, StoreResponse,
};
use crate::verdict::Verdict;

type Item<'a> = StoreItem<'a, Namespace>;
type LeaseDecision = (Verdict, RefundToken);

/// A forked child starts with none, or it would spend its parent's permits again.
#[derive(Default)]
pub(super) struct Leases(PerProcess<LeaseTable>);

/// The exclusive right to request a key's next lease.
struct RenewalGuard<'a> {
    table: &'a LeaseTable,
    key: &'a str,
    id: u64,
}

impl RenewalGuard<'_> {
    /// Calls `visit` if this call has the right. A block or a reset revokes it.
    fn with_state<T>(&self, visit: impl FnOnce(&mut LeaseState) -> T) -> Option<T> {
        self.table.with_state(self.key, |state, _| {
            (state.renewal_id == Some(self.id)).then(|| visit(state))
        })
    }
}

impl Drop for RenewalGuard<'_> {
    fn drop(&mut self) {
        self.with_state(|state| state.renewal_id = None);
    }
}

#[inline]
fn try_decide(state: &mut LeaseState, cost: u64, mode: Mode, now: u64) -> Option<LeaseDecision> {
    let decision = state.try_decide(cost, mode != Mode::Peek, now);
    // `Mode::Wait` bypasses a cached refusal: it may be stale after a sleep or a refund notification.
    decision.filter(|(verdict, _)| verdict.allowed() || mode != Mode::Wait)
}

async fn execute_one(
    operation: Operation,
    item: Item<'_>,
    io_mode: IoMode,
) -> Result<StoreResponse> {
    Ok(Namespace::execute(&operation, &[item], io_mode).await?.remove(0))
}

impl Leases {
    /// Decides from the key's lease or cached refusal, if it has one that applies.
    #[inline]
    pub fn try_spend(
        &self,
        key: &str,
        limit: &Limit,
        cost: u64,
        mode: Mode,
    ) -> Option<LeaseDecision> {
        self.0.with_current(|table| {
            table.with_state(key, |state, now| {
                let decision =
                    state.has_limit(limit).then(|| try_decide(state, cost, mode, now))??;
                state.count_demand(if mode == Mode::Peek { 0 } else { cost }, now);
                Some(decision)
            })
        })?
    }

    /// The same, and otherwise asks Redis, for a new lease if this call can renew it.
    pub async fn spend(
        &self,
        namespace: &Arc<Namespace>,
        item: Item<'_>,
        mode: Mode,
        io_mode: IoMode,
    ) -> Result<LeaseDecision> {
        if let Some(decision) = self.try_spend(item.key, item.limit, item.params.cost, mode) {
            return Ok(decision);
        }
        if mode == Mode::Peek || item.params.cost == 0 || item.params.timestamp_offset > 0 {
            let response = execute_one(mode.to_operation(), item, io_mode).await?;
            return Ok((response.verdict, response.refund_token));
        }
        charge_or_renew(&self.0.get(|| LeaseTable::new(namespace)), item, mode, io_mode).await
    }

    /// Ends the key's lease, so that a block or a reset applies at once in this process.
    pub fn cancel(&self, key: &str) {
        let Some(table) = self.0.current() else { return };
        table.with_state(key, |state, _| {
            state.renewal_id = None;
            table.return_unused_permits(key, state);
            Some(())
        });
    }

    /// Corrects a charge of `cost` within the key's lease. Returns false if Redis has to do it.
    pub fn try_settle(
        &self,
        key: &str,
        limit: &Limit,
        token: &RefundToken,
        cost: u64,
        actual: u64,
    ) -> bool {
        let Some(table) = self.0.current() else { return false };
        let settled = table.with_state(key, |state, now| {
            if state.has_limit(limit) && state.try_settle(token, cost, actual, now) {
                return Some(());
            }
            if actual > cost {
                // The excess may become debt, which is paid before any new call.
                table.return_unused_permits(key, state);
            }
            state.clear_refusal();
            None
        });
        settled.is_some()
    }
}

async fn charge_or_renew(
    table: &Arc<LeaseTable>,
    item: Item<'_>,
    mode: Mode,
    io_mode: IoMode,
) -> Result<LeaseDecision> {
    let (key, limit, cost) = (item.key, item.limit, item.params.cost);
    let guard = RenewalGuard { table, key, id: table.generate_renewal_id() };
    let decision = table.with_state_or_new(key, limit, |state, now| {
        state.count_demand(cost, now);
        let decision = try_decide(state, cost, mode, now);
        if decision.is_none() && state.renewal_id.is_none() {
            state.renewal_id = Some(guard.id);
            table.return_unused_permits(key, state);
        }
        decision
    });
    if let Some(decision) = decision {
        return Ok(decision);
    }
    if let Some(size) = guard.with_state(|state| state.compute_lease_size(cost, None)) {
        return renew_lease(&guard, size, item, mode, io_mode).await;
    }
    let response = execute_one(Operation::Charge, item, io_mode).await?;
    // The concurrent renewal may have taken the last permits.
    let spend_from_lease = |state: &mut LeaseState, now| {
        let is_usable = !response.verdict.allowed() && state.has_limit(limit);
        is_usable.then(|| try_decide(state, cost, Mode::Wait, now))?
    };
    Ok(table.with_state(key, spend_from_lease).unwrap_or((response.verdict, response.refund_token)))
}

/// Requests `size` permits, then fewer, and finally the call's own cost.
async fn renew_lease(
    guard: &RenewalGuard<'_>,
    mut size: u64,
    item: Item<'_>,
    mode: Mode,
    mut io_mode: IoMode,
) -> Result<LeaseDecision> {
    let (cost, clock, started_at) = (item.params.cost, &item.keyspace.clock, Instant::now());
    loop {
        // Only a refusal of the call's own cost may start a block.
        let params = match size == cost {
            true => item.params,
            false => ChargeParams {
                timestamp_offset: compute_lease_duration(item.limit),
                ..ChargeParams::with_cost(size)
            },
        };
        let requested_at = clock.monotonic();
        let response =
            execute_one(Operation::Charge, StoreItem { params, ..item }, io_mode).await?;
        let (verdict, refund_token) = (response.verdict, response.refund_token.clone());
        if !verdict.allowed() && size > cost {
            let is_first_retry = !matches!(io_mode, IoMode::AsyncSince(_));
            let smaller_size =
                guard.with_state(|state| state.compute_lease_size(cost, Some(verdict.remaining)));
            size = smaller_size.filter(|_| is_first_retry).unwrap_or(cost);
            io_mode = IoMode::AsyncSince(started_at);
            continue;
        }
        let received_at = clock.monotonic();
        let renewal = RenewalResponse { response, size, requested_at, received_at };
        let decision = guard.with_state(|state| {
            match verdict.allowed() {
                true => state.start_lease(renewal, cost),
                // A waiter's refusal starts no block, so it cannot stand for one that would.
                false => state.record_refusal(renewal, mode == Mode::Try),
            }
            state.get_verdict(received_at)
        });
        return Ok(decision.unwrap_or_else(|| {
            if size > cost && !refund_token.charge_expiries.is_empty() {
                let item = StoreItem { params: ChargeParams::with_cost(size - cost), ..item };
                Namespace::execute_detached(&Operation::Refund(refund_token.clone()), item);
            }
            (verdict, refund_token)
        }));
    }
}
