//! Applies an [`Operation`] to locked keys, for the stores that run in this process.
//! `redis/lua/operations.lua` is the Lua port.

use super::operation::{Operation, StoreItem, StoreResponse, StoreResponses, all_allowed};
use crate::algorithm::{RuleAction, RuleResult};
use crate::limit::Rule;
use crate::runtime::clock::Timestamps;

/// The store has no capacity for new state.
#[derive(Debug)]
pub(crate) struct CapacityError;

/// One key's state, locked exclusively.
pub(crate) trait KeyState {
    fn now(&self) -> Timestamps;
    /// A `TryCharge` that is refused changes nothing.
    fn apply(&mut self, rule: &Rule, action: RuleAction) -> RuleResult;
    /// Fails if charging `rule` would exceed the store's capacity.
    fn reserve(&mut self, rule: &Rule) -> Result<(), CapacityError>;
    /// [`reserve`](Self::reserve) for a charge that may become debt.
    fn reserve_debt(&mut self, rule: &Rule) -> Result<(), CapacityError> {
        self.reserve(rule)
    }
    fn blocked_until(&self) -> u64;
    fn block_until(&mut self, until: u64) -> Result<(), CapacityError>;
    fn epoch(&self) -> u64;
    fn was_reset_since(&self, epoch: u64) -> bool;
    /// Returns whether the key had usage of any rule, or a block that had not ended.
    fn reset(&mut self) -> bool;
}

/// The locked keys of one call.
pub(crate) trait Transaction {
    fn open(&mut self, item_index: usize) -> impl KeyState;
}

pub(crate) fn execute<K>(
    transaction: &mut impl Transaction,
    operation: &Operation,
    items: &[StoreItem<'_, K>],
) -> Result<StoreResponses, CapacityError> {
    let StoreItem { limit, params, .. } = items[0];
    match operation {
        Operation::Charge => return charge_items(transaction, items),
        Operation::Peek => return Ok(read_items(transaction, items)),
        Operation::ForceCharge => {
            let mut state = transaction.open(0);
            limit.rules().iter().try_for_each(|rule| state.reserve_debt(rule))?;
            for rule in limit.rules() {
                state.apply(rule, RuleAction::ForceCharge { amount: params.cost });
            }
        }
        Operation::Refund(token) => {
            let mut state = transaction.open(0);
            if !state.was_reset_since(token.epoch) {
                for (rule, &charge_expiry) in limit.rules().iter().zip(&token.charge_expiries) {
                    state.apply(rule, RuleAction::Refund { amount: params.cost, charge_expiry });
                }
            }
        }
        Operation::Block => {
            let mut state = transaction.open(0);
            let until = state.now().monotonic + params.block_for;
            state.block_until(until.max(state.blocked_until()))?;
        }
        Operation::Unblock => {
            let mut state = transaction.open(0);
            if state.blocked_until() > state.now().monotonic {
                state.block_until(0)?;
                return Ok([StoreResponse::new(0)].into());
            }
        }
        Operation::Reset => {
            if transaction.open(0).reset() {
                return Ok([StoreResponse::new(0)].into());
            }
        }
    }
    Ok(StoreResponses::new())
}

#[inline]
fn apply_rules<K>(
    state: &mut impl KeyState,
    item: &StoreItem<'_, K>,
    action: RuleAction,
) -> StoreResponse {
    let now = state.now();
    let mut response = StoreResponse::new(state.epoch());
    for rule in item.limit.rules() {
        response.add_rule_result(rule, state.apply(rule, action), now, &item.params);
    }
    response.with_block(state.blocked_until().saturating_sub(now.monotonic))
}

fn read_items<K>(transaction: &mut impl Transaction, items: &[StoreItem<'_, K>]) -> StoreResponses {
    let read_item = |(index, item): (usize, &StoreItem<'_, K>)| {
        let action = RuleAction::Read { demand: item.params.demand() };
        apply_rules(&mut transaction.open(index), item, action)
    };
    items.iter().enumerate().map(read_item).collect()
}

fn charge_items<K>(
    transaction: &mut impl Transaction,
    items: &[StoreItem<'_, K>],
) -> Result<StoreResponses, CapacityError> {
    let reserved = items.iter().enumerate().try_for_each(|(index, item)| {
        let mut state = transaction.open(index);
        let mut rules = item.limit.rules().iter().filter(|_| item.params.cost > 0);
        rules.try_for_each(|rule| state.reserve(rule))
    });
    let mut responses = match (items, &reserved) {
        ([item], Ok(())) => {
            StoreResponses::from_buf([decide_item(&mut transaction.open(0), item, true)])
        }
        _ => read_items(transaction, items),
    };
    if !all_allowed(&responses) {
        start_blocks(transaction, items, &mut responses)?;
        return Ok(responses);
    }
    // A refusal needs no capacity, so a full store fails only a call that would be admitted.
    reserved?;
    if items.len() > 1 {
        for (index, (item, response)) in items.iter().zip(&mut responses).enumerate() {
            let action = RuleAction::TryCharge {
                demand: 0,
                amount: item.params.cost,
                timestamp_offset: item.params.timestamp_offset,
            };
            *response = apply_rules(&mut transaction.open(index), item, action);
        }
    }
    Ok(responses)
}

/// Checks the only item of a call, and charges it if it is admitted and `is_charged`. The caller has
/// reserved capacity. The last rule is checked and charged in one step, so it takes one lookup.
#[inline(always)]
pub(super) fn decide_item<K>(
    state: &mut impl KeyState,
    item: &StoreItem<'_, K>,
    is_charged: bool,
) -> StoreResponse {
    let (now, demand, timestamp_offset) =
        (state.now(), item.params.demand(), item.params.timestamp_offset);
    let (read, blocked_for) =
        (RuleAction::Read { demand }, state.blocked_until().saturating_sub(now.monotonic));
    let mut response = StoreResponse::new(state.epoch());
    if let Some((last_rule, other_rules)) = item.limit.rules().split_last() {
        let may_charge = is_charged
            && blocked_for == 0
            && other_rules.iter().all(|rule| state.apply(rule, read).wait == 0);
        let mut amount = if may_charge { item.params.cost } else { 0 };
        let last_result =
            state.apply(last_rule, RuleAction::TryCharge { demand, amount, timestamp_offset });
        if last_result.wait > 0 {
            amount = 0;
        }
        for rule in other_rules {
            let action = RuleAction::TryCharge { demand, amount, timestamp_offset };
            response.add_rule_result(rule, state.apply(rule, action), now, &item.params);
        }
        response.add_rule_result(last_rule, last_result, now, &item.params);
    }
    response.with_block(blocked_for)
}

/// Whether all of the key's usage predates its last block, which has ended. A second block for the
/// same usage would outlast the `retry_after` that the first refusal reported.
fn is_in_cooldown<K>(state: &mut impl KeyState, item: &StoreItem<'_, K>) -> bool {
    let (now, blocked_until) = (state.now(), state.blocked_until());
    let mut has_usage = false;
    let predates_block = |rule: &Rule| {
        let result = state.apply(rule, RuleAction::Read { demand: 0 });
        let reset_after = now.convert_to_micros(rule, result.reset_after);
        // How long the rule takes to release its whole capacity.
        let fill_time = (u128::from(rule.capacity) * u128::from(rule.period))
            .div_ceil(rule.count.max(1).into());
        has_usage |= reset_after > 0;
        reset_after == 0
            || u128::from(now.monotonic + reset_after + item.params.block_for)
                <= u128::from(blocked_until) + fill_time
    };
    blocked_until > 0 && item.limit.rules().iter().all(predates_block) && has_usage
}

/// Blocks each refused item that has a `block_for`.
fn start_blocks<K>(
    transaction: &mut impl Transaction,
    items: &[StoreItem<'_, K>],
    responses: &mut [StoreResponse],
) -> Result<(), CapacityError> {
    for (index, (item, response)) in items.iter().zip(responses).enumerate() {
        let mut state = transaction.open(index);
        let now = state.now().monotonic;
        if item.params.block_for > 0
            && !response.verdict.allowed()
            && state.blocked_until() <= now
            && !is_in_cooldown(&mut state, item)
        {
            state.block_until(now + item.params.block_for)?;
        }
        // An earlier item of this call may have started the block.
        if state.blocked_until() > now {
            response.verdict = response.verdict.with_min_retry_after(state.blocked_until() - now);
        }
    }
    Ok(())
}
