//! Every operation that may wait, as an owned value that runs blocking or as a future.

use std::convert::identity;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_lite::future::block_on;
use paceline::bindings::{HttpPolicy, charge_request, confirm_charges};
use paceline::{
    Added, Claim, Event, EventLog, KeyQuery, Limit, NewEvent, Permit, Receipt, Result, Usage,
    Verdict,
};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::types::{
    Charge, Decision, Decisions, EventReference, Limiter, PermitHandle, take_decisions,
};
use crate::values;

/// A claim that owns its parts, so that it can outlive the call that made it.
pub struct OwnedClaim {
    pub limiter: Arc<Py<Limiter>>,
    pub key: String,
    pub cost: u64,
    pub limit: Option<Limit>,
    pub timeout: Option<Duration>,
    pub priority: i32,
}

#[inline]
pub fn build_claim<'a>(
    key: &'a str,
    cost: u64,
    limit: Option<&'a Limit>,
    timeout: Option<Duration>,
) -> Claim<'a> {
    let claim = Claim::new(key).cost(cost);
    let claim = if let Some(limit) = limit { claim.limit(limit) } else { claim };
    if let Some(timeout) = timeout { claim.timeout(timeout) } else { claim }
}

impl OwnedClaim {
    pub fn new(limiter: Py<Limiter>, key: String, cost: u64) -> Self {
        Self { limiter: Arc::new(limiter), key, cost, limit: None, timeout: None, priority: 0 }
    }

    fn core(&self) -> &paceline::Limiter {
        &self.limiter.get().core
    }

    fn as_claim(&self) -> Claim<'_> {
        build_claim(&self.key, self.cost, self.limit.as_ref(), self.timeout).priority(self.priority)
    }

    fn into_charge(self, receipt: Option<Receipt>) -> Option<Charge> {
        receipt.map(|receipt| Charge::Permits(self.core().clone(), receipt))
    }
}

pub enum Operation {
    TryAcquire(OwnedClaim),
    Acquire(OwnedClaim),
    Peek(OwnedClaim),
    Block(Core, String, Duration),
    Unblock(Core, String),
    Reset(Core, String),
    GetUsage(OwnedClaim),
    ListKeys {
        limiter: Arc<Py<Limiter>>,
        limited_only: bool,
        max_count: usize,
    },
    TryAcquirePermit(Vec<OwnedClaim>),
    AcquirePermit(Vec<OwnedClaim>, Option<Duration>),
    TryAcquireAll(Vec<OwnedClaim>),
    AcquireAll(Vec<OwnedClaim>, Option<Duration>),
    ChargeRequest(Arc<HttpPolicy>, Vec<OwnedClaim>),
    ConfirmCharges(Vec<OwnedClaim>),
    Settle(Vec<Charge>, u64),
    Add(Box<EventReference>, Option<String>, Option<SystemTime>),
    Recent(EventLog, String, Option<String>),
    Remove(Box<EventReference>),
    /// A core function that has only an async form.
    Future(Pin<Box<dyn Future<Output = Result<Outcome>> + Send>>),
}

type Conversion = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

pub enum Outcome {
    None,
    Removed(bool),
    Decision(Decision),
    Decisions(Verdict, Vec<Decision>),
    Permit(Box<Permit>, Vec<Core>),
    /// An incoming request that holds a slot.
    Request(Box<Permit>, Verdict, Vec<Decision>),
    Usage(Usage),
    Keys(Vec<(String, Usage)>),
    Events(Vec<Event>),
    Value(Conversion),
}

/// The only table of operations. `$call!` selects the blocking or the async function.
macro_rules! dispatch_operation {
    ($operation:expr, $call:ident) => {
        match $operation {
            Operation::TryAcquire(item) => {
                let decision = $call!(Core::try_acquire, Core::try_acquire_async; item.core(), item.as_claim())?;
                Ok(build_outcome(decision.into_parts(), item))
            }
            Operation::Acquire(item) => {
                let decision = $call!(Core::acquire, Core::acquire_async; item.core(), item.as_claim())?;
                Ok(build_outcome(decision.into_parts(), item))
            }
            Operation::Peek(item) => {
                let decision = $call!(Core::peek, Core::peek_async; item.core(), item.as_claim())?;
                Ok(build_outcome(decision.into_parts(), item))
            }
            Operation::Block(limiter, key, duration) => {
                $call!(Core::block, Core::block_async; &limiter, &key, duration)?;
                Ok(Outcome::None)
            }
            Operation::Reset(limiter, key) => {
                $call!(Core::reset, Core::reset_async; &limiter, &key).map(Outcome::Removed)
            }
            Operation::Unblock(limiter, key) => {
                $call!(Core::unblock, Core::unblock_async; &limiter, &key).map(Outcome::Removed)
            }
            Operation::GetUsage(item) => {
                $call!(Core::get_usage, Core::get_usage_async; item.core(), item.as_claim()).map(Outcome::Usage)
            }
            Operation::ListKeys { limiter, limited_only, max_count } => {
                let query = KeyQuery::default().limited_only(limited_only).max_count(max_count);
                $call!(Core::list_keys, Core::list_keys_async; &limiter.get().core, query).map(Outcome::Keys)
            }
            Operation::TryAcquirePermit(items) => {
                let permit = $call!(paceline::try_acquire_permit_all, paceline::try_acquire_permit_all_async; borrow_claims(&items))?;
                Ok(build_permit_outcome(permit, items))
            }
            Operation::AcquirePermit(items, timeout) => {
                let permit = $call!(paceline::acquire_permit_all, paceline::acquire_permit_all_async; borrow_claims(&items), timeout)?;
                Ok(build_permit_outcome(permit, items))
            }
            Operation::TryAcquireAll(items) => {
                let all = $call!(paceline::try_acquire_all, paceline::try_acquire_all_async; borrow_claims(&items))?;
                Ok(build_batch_outcome(split_decisions(all), items))
            }
            Operation::AcquireAll(items, timeout) => {
                let all = $call!(paceline::acquire_all, paceline::acquire_all_async; borrow_claims(&items), timeout)?;
                Ok(build_batch_outcome(split_decisions(all), items))
            }
            Operation::ChargeRequest(policy, items) => {
                let charge = $call!(block_on, identity; charge_request(&policy, borrow_claims(&items)))?;
                let (combined, parts) = split_decisions(charge.decisions);
                let permit = charge.permit;
                let parts = build_parts(parts, items);
                Ok(match permit {
                    Some(permit) => Outcome::Request(Box::new(permit), combined, parts),
                    None => Outcome::Decisions(combined, parts),
                })
            }
            Operation::ConfirmCharges(items) => {
                $call!(block_on, identity; confirm_charges(borrow_claims(&items))).map(|()| Outcome::None)
            }
            Operation::Settle(charges, actual) => {
                // One part's failure must not leave the others charged.
                let mut outcome = Ok(());
                for charge in charges {
                    outcome = outcome.and(match charge {
                        Charge::Permits(limiter, receipt) => {
                            $call!(Core::settle, Core::settle_async; &limiter, receipt, actual)
                        }
                        Charge::Event(it) => {
                            $call!(EventLog::remove, EventLog::remove_async; &it.log, &it.key, &it.id).map(drop)
                        }
                    });
                }
                outcome.map(|()| Outcome::None)
            }
            Operation::Add(it, kind, at) => {
                let event = build_event(&it.id, kind.as_deref(), at);
                let added = $call!(EventLog::add, EventLog::add_async; &it.log, &it.key, event)?;
                Ok(build_event_outcome(added, it))
            }
            Operation::Recent(log, key, kind) => {
                $call!(EventLog::recent, EventLog::recent_async; &log, &key, kind.as_deref()).map(Outcome::Events)
            }
            Operation::Future(future) => $call!(block_on, identity; future),
            Operation::Remove(it) => {
                $call!(EventLog::remove, EventLog::remove_async; &it.log, &it.key, &it.id).map(Outcome::Removed)
            }
        }
    };
}

macro_rules! call_blocking {
    ($blocking:path, $async:path; $($argument:expr),*) => { $blocking($($argument),*) };
}

macro_rules! call_async {
    ($blocking:path, $async:path; $($argument:expr),*) => { $async($($argument),*).await };
}

type Core = paceline::Limiter;
type Parts = (Verdict, Option<Receipt>);

impl Operation {
    pub fn from_future(future: impl Future<Output = Result<Outcome>> + Send + 'static) -> Self {
        Self::Future(Box::pin(future))
    }

    pub fn run(self) -> Result<Outcome> {
        dispatch_operation!(self, call_blocking)
    }

    pub async fn run_async(self) -> Result<Outcome> {
        dispatch_operation!(self, call_async)
    }

    /// Whether it is one store request that never enters a wait queue.
    pub fn is_single_store_request(&self) -> bool {
        matches!(self, Self::TryAcquire(_) | Self::Peek(_))
    }

    /// The Python limiters that it refers to.
    pub fn iterate_limiters(&self) -> impl Iterator<Item = &Arc<Py<Limiter>>> {
        let listed = if let Self::ListKeys { limiter, .. } = self { Some(limiter) } else { None };
        let claims = match self {
            Self::TryAcquire(claim)
            | Self::Acquire(claim)
            | Self::Peek(claim)
            | Self::GetUsage(claim) => std::slice::from_ref(claim),
            Self::TryAcquireAll(claims)
            | Self::AcquireAll(claims, _)
            | Self::ChargeRequest(_, claims)
            | Self::ConfirmCharges(claims)
            | Self::TryAcquirePermit(claims)
            | Self::AcquirePermit(claims, _) => claims,
            _ => &[],
        };
        claims.iter().map(|claim| &claim.limiter).chain(listed)
    }

    /// Whether it may call a `limit_for` or an `on_refusal` function.
    pub fn may_run_callbacks(&self) -> bool {
        matches!(self, Self::Future(_))
            || self.iterate_limiters().any(|limiter| limiter.get().has_callbacks)
    }

    /// Whether it may take longer than a store's timeout.
    pub fn is_long_running(&self) -> bool {
        matches!(
            self,
            Self::Acquire(_)
                | Self::AcquireAll(..)
                | Self::AcquirePermit(..)
                | Self::ListKeys { .. }
                | Self::Future(_)
        )
    }
}

fn borrow_claims(items: &[OwnedClaim]) -> Vec<(&Core, Claim<'_>)> {
    items.iter().map(|item| (item.core(), item.as_claim())).collect()
}

fn split_decisions(all: paceline::Decisions<'_>) -> (Verdict, Vec<Parts>) {
    (*all, all.into_parts().into_iter().map(|part| part.into_parts()).collect())
}

fn build_outcome((verdict, receipt): Parts, item: OwnedClaim) -> Outcome {
    Outcome::Decision(Decision::new(verdict, item.into_charge(receipt)))
}

fn build_batch_outcome(
    (combined, parts): (Verdict, Vec<Parts>),
    items: Vec<OwnedClaim>,
) -> Outcome {
    Outcome::Decisions(combined, build_parts(parts, items))
}

fn build_parts(parts: Vec<Parts>, items: Vec<OwnedClaim>) -> Vec<Decision> {
    let build_part = |((verdict, receipt), item): (Parts, OwnedClaim)| {
        Decision::new(verdict, item.into_charge(receipt))
    };
    parts.into_iter().zip(items).map(build_part).collect()
}

fn build_permit_outcome(permit: Permit, items: Vec<OwnedClaim>) -> Outcome {
    Outcome::Permit(Box::new(permit), items.iter().map(|item| item.core().clone()).collect())
}

type RuleUsageRow = (String, u64, u64, u64, f64);

fn convert_usage(usage: &Usage) -> (Vec<RuleUsageRow>, f64) {
    let rules = usage.rules.iter().map(|it| {
        (it.rule.to_string(), it.limit, it.used, it.remaining, it.reset_after.as_secs_f64())
    });
    (rules.collect(), usage.blocked_for.as_secs_f64())
}

fn build_event<'a>(id: &'a str, kind: Option<&'a str>, at: Option<SystemTime>) -> NewEvent<'a> {
    let event = NewEvent::new(id);
    let event = if let Some(kind) = kind { event.kind(kind) } else { event };
    if let Some(at) = at { event.at(at) } else { event }
}

fn build_event_outcome(added: Added, reference: Box<EventReference>) -> Outcome {
    Outcome::Decision(Decision::new(*added, added.counted().then_some(Charge::Event(reference))))
}

impl Outcome {
    pub fn from_value<T: for<'py> IntoPyObject<'py> + Send + 'static>(value: T) -> Self {
        Self::Value(Box::new(move |py| value.into_py_any(py)))
    }

    pub fn into_python(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self {
            Self::None => Ok(py.None()),
            Self::Value(convert) => convert(py),
            Self::Removed(removed) => removed.into_py_any(py),
            Self::Decision(decision) => decision.into_py_any(py),
            Self::Decisions(combined, parts) => {
                Decisions::create(py, combined, parts).map(Py::into_any)
            }
            Self::Permit(permit, limiters) => {
                PermitHandle::create(py, *permit, limiters)?.into_py_any(py)
            }
            Self::Request(permit, combined, parts) => {
                let decisions = Decisions::create(py, combined, parts)?;
                PermitHandle { core: *permit, decisions }.into_py_any(py)
            }
            Self::Usage(usage) => convert_usage(&usage).into_py_any(py),
            Self::Keys(keys) => {
                let rows = keys.iter().map(|(key, usage)| (key, convert_usage(usage)));
                rows.collect::<Vec<_>>().into_py_any(py)
            }
            Self::Events(events) => {
                let to_row = |event: Event| (event.id, event.kind, values::to_unix_time(event.at));
                events.into_iter().map(to_row).collect::<Vec<_>>().into_py_any(py)
            }
        }
    }

    /// Refunds a result whose caller was cancelled before receiving it.
    pub fn refund_unclaimed(self) {
        match self {
            Self::Decision(decision) => decision.refund_unclaimed(),
            Self::Decisions(_, parts) | Self::Request(_, _, parts) => {
                parts.into_iter().for_each(Decision::refund_unclaimed)
            }
            Self::Permit(mut permit, limiters) => {
                take_decisions(&mut permit, limiters)
                    .into_iter()
                    .for_each(Decision::refund_unclaimed);
            }
            _ => {}
        }
    }
}
