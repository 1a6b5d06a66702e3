//! The calls that charge, inspect and correct usage.

use std::rc::Rc;

use napi::Env;
use napi::bindgen_prelude::Function;
use napi_derive::napi;
use paceline::{Claim, Decision, Limit, Receipt};

use crate::call_buffer::{CallBuffer, Slot, Status};
use crate::convert::{Result, to_duration, to_js_error, to_timeout};
use crate::engine::{Engine, Environment, Reply};
use crate::raw_function::{self, Argument};

/// The operation of a hot call.
#[napi]
#[derive(Clone, Copy)]
pub enum Operation {
    /// Charge or refuse, blocking the thread if the store must be waited for.
    AttemptSync,
    /// Charge or refuse.
    Attempt,
    /// Decide without charging.
    Peek,
    /// Wait until admitted.
    Acquire,
}

/// The arguments of a hot call.
struct DecideRequest<Key> {
    operation: Operation,
    key: Key,
    cost: u64,
    limit: Option<Limit>,
    timeout_ms: f64,
    priority: i32,
}

impl<Key: AsRef<str>> DecideRequest<Key> {
    #[inline(always)]
    fn to_claim(&self) -> Claim<'_> {
        let mut claim = Claim::new(self.key.as_ref()).cost(self.cost);
        if let Some(limit) = &self.limit {
            claim = claim.limit(limit);
        }
        if matches!(self.operation, Operation::Acquire) {
            claim = to_timeout(self.timeout_ms).into_iter().fold(claim, Claim::timeout);
            claim = claim.priority(self.priority);
        }
        claim
    }
}

fn to_reply(decision: Decision) -> Reply {
    Reply::Decision(decision.into_parts())
}

/// Decides the request in the call buffer, with no allocation if the core does not have to wait.
///
/// It is compiled twice. With `IS_PLAIN`, the request is an attempt with no limit of its own, and
/// everything else is compiled out.
#[inline(never)]
fn decide<const IS_PLAIN: bool>(state: &Environment, [key, limit]: [Argument; 2]) {
    let call_buffer = &state.call_buffer;
    let handle = call_buffer.get_index(Slot::Limiter);
    let mut decoder = state.string_decoder.borrow_mut();
    let limit = match !IS_PLAIN && call_buffer.get(Slot::HasLimit) != 0.0 {
        true => match Limit::cached(decoder.decode(limit).expect("JavaScript validates limit")) {
            Ok(limit) => Some(limit),
            Err(error) => return state.deliver(Err(error)),
        },
        false => None,
    };
    let Some(key) = decoder.decode(key) else { return call_buffer.set_status(Status::InvalidKey) };
    let operation = if IS_PLAIN { Operation::Attempt } else { read_operation(call_buffer) };
    let request = DecideRequest {
        operation,
        key,
        cost: call_buffer.get(Slot::Cost) as i64 as u64,
        limit,
        timeout_ms: call_buffer.get(Slot::TimeoutMs),
        priority: call_buffer.get(Slot::Priority) as i32,
    };
    {
        let limiters = state.limiters.borrow();
        let (limiter, claim) = (limiters.get(handle), request.to_claim());
        let result = match operation {
            Operation::AttemptSync | Operation::Attempt => limiter.try_acquire_nonblocking(claim),
            Operation::Peek => limiter.peek_nonblocking(claim),
            Operation::Acquire => limiter.acquire_nonblocking(claim),
        };
        match result {
            Some(Ok(decision)) => return state.deliver_decision(&decision, decision.receipt()),
            Some(Err(error)) => return state.deliver(Err(error)),
            None => {}
        }
    }
    let DecideRequest { key, cost, limit, timeout_ms, priority, .. } = request;
    let (operation, key) = (read_operation(call_buffer), key.to_owned());
    // The slow path can call `limitFor`, which can call this function.
    drop(decoder);
    let request = DecideRequest { operation, key, cost, limit, timeout_ms, priority };
    decide_slow_path(state, handle, request);
}

#[inline(always)]
fn read_operation(call_buffer: &CallBuffer) -> Operation {
    [Operation::AttemptSync, Operation::Attempt, Operation::Peek, Operation::Acquire]
        [call_buffer.get_index(Slot::Operation) as usize]
}

#[inline(never)]
fn decide_slow_path(state: &Environment, handle: u32, request: DecideRequest<String>) {
    let limiter = state.get_limiter(handle);
    match request.operation {
        Operation::AttemptSync => {
            state.deliver(limiter.try_acquire(request.to_claim()).map(to_reply))
        }
        Operation::Attempt => {
            state.spawn(async move {
                limiter.try_acquire_async(request.to_claim()).await.map(to_reply)
            });
        }
        Operation::Peek => {
            state.spawn(async move { limiter.peek_async(request.to_claim()).await.map(to_reply) })
        }
        Operation::Acquire => {
            state.spawn(
                async move { limiter.acquire_async(request.to_claim()).await.map(to_reply) },
            );
        }
    }
}

/// Creates the function that decides the request in the call buffer.
#[napi(catch_unwind, ts_return_type = "(key: string, limit: string | undefined) => void")]
pub fn create_decide_function<'env>(
    env: &'env Env,
    engine: &Engine,
) -> napi::Result<Function<'env, (), ()>> {
    let state = Rc::clone(&engine.state);
    raw_function::create_function_with_arguments(env, move |arguments| {
        let call_buffer = &state.call_buffer;
        let is_attempt = call_buffer.get(Slot::Operation) <= f64::from(Operation::Attempt as u8);
        match is_attempt && call_buffer.get(Slot::HasLimit) == 0.0 {
            true => decide::<true>(&state, arguments),
            false => decide::<false>(&state, arguments),
        }
    })
}

/// Corrects a charge to `actual`. If this throws, the receipt has not been used.
#[napi(catch_unwind)]
pub fn settle(
    engine: &Engine,
    handle: u32,
    key: String,
    cost: f64,
    limit: Option<String>,
    numbers: Vec<f64>,
    actual: f64,
) -> Result<()> {
    let limiter = engine.state.get_limiter(handle);
    paceline::bindings::check_cost(actual as u64).map_err(to_js_error)?;
    let limit = limit.as_deref().map(Limit::cached).transpose().map_err(to_js_error)?;
    let receipt = Receipt::from_numbers(&key, cost as u64, limit, &numbers).map_err(to_js_error)?;
    engine.state.spawn(async move {
        limiter.settle_async(receipt, actual as u64).await.map(Reply::from_unit)
    });
    Ok(())
}

/// Refuses a key for a time.
#[napi(catch_unwind)]
pub fn block(engine: &Engine, handle: u32, key: String, duration_ms: f64) {
    let limiter = engine.state.get_limiter(handle);
    let duration = to_duration(duration_ms);
    engine
        .state
        .spawn(async move { limiter.block_async(&key, duration).await.map(Reply::from_unit) });
}

/// Ends a key's block, and replies with whether it had one.
#[napi(catch_unwind)]
pub fn unblock(engine: &Engine, handle: u32, key: String) {
    let limiter = engine.state.get_limiter(handle);
    engine.state.spawn(async move { limiter.unblock_async(&key).await.map(Reply::Flag) });
}

/// Deletes a key's usage and any block, and replies with whether it had either.
#[napi(catch_unwind)]
pub fn reset(engine: &Engine, handle: u32, key: String) {
    let limiter = engine.state.get_limiter(handle);
    engine.state.spawn(async move { limiter.reset_async(&key).await.map(Reply::Flag) });
}
