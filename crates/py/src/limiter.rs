//! The native methods of `Limiter`. A call that the core cannot decide without waiting becomes a
//! `PendingCall`.

use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::builder::LimiterHandle;
use crate::errors::{ConfigError, to_py_error};
use crate::logs;
use crate::operation::{Operation, Outcome, OwnedClaim, build_claim};
use crate::pending_call::PendingCall;
use crate::types::Limiter;
use crate::values::{self, CallLimit, Count, HeaderList, Key, Priority};

#[derive(Clone, Copy)]
enum Method {
    TryAcquire,
    Peek,
    Acquire(Option<Duration>, Priority),
}

/// What a method returns.
#[derive(Clone, Copy, PartialEq)]
enum ReturnMode {
    /// A `Decision`, blocking if necessary.
    Decision,
    /// A `Decision`, or a `PendingCall` that will return one.
    DecisionOrCall,
    /// The same, but `None` for an admission.
    NoneIfAllowed,
}

#[inline(always)]
fn decide(
    slf: &Bound<'_, Limiter>,
    (method, return_mode): (Method, ReturnMode),
    Key(key): Key<'_>,
    Count(cost): Count,
    limit: Option<CallLimit>,
) -> PyResult<Py<PyAny>> {
    let (py, core, limit) = (slf.py(), &slf.get().core, limit.map(|CallLimit(limit)| limit));
    logs::flush(py);
    let claim = build_claim(&key, cost, limit.as_ref(), None);
    let immediate = match method {
        Method::TryAcquire => core.try_acquire_nonblocking(claim),
        Method::Peek => core.peek_nonblocking(claim),
        Method::Acquire(_, Priority(priority)) => {
            core.acquire_nonblocking(claim.priority(priority))
        }
    };
    match immediate {
        Some(Ok(decision)) if return_mode == ReturnMode::NoneIfAllowed && decision.allowed() => {
            Ok(py.None())
        }
        Some(Ok(decision)) => slf.get().convert_decision(py, decision).map(Py::into_any),
        Some(Err(error)) => Err(to_py_error(error)),
        None => {
            let limiter = slf.clone().unbind();
            create_pending_call(
                py,
                (method, return_mode),
                OwnedClaim { limit, ..OwnedClaim::new(limiter, key.into(), cost) },
            )
        }
    }
}

#[inline(never)]
fn create_pending_call(
    py: Python<'_>,
    (method, return_mode): (Method, ReturnMode),
    item: OwnedClaim,
) -> PyResult<Py<PyAny>> {
    let call = PendingCall::new(match method {
        Method::TryAcquire => Operation::TryAcquire(item),
        Method::Peek => Operation::Peek(item),
        Method::Acquire(timeout, Priority(priority)) => {
            Operation::Acquire(OwnedClaim { timeout, priority, ..item })
        }
    });
    if return_mode == ReturnMode::Decision { call.wait(py) } else { call.into_py_any(py) }
}

#[pymethods]
impl Limiter {
    #[new]
    fn new(handle: &Bound<'_, LimiterHandle>) -> Self {
        Self::with_core(handle.get().core.clone(), handle.get().has_callbacks)
    }

    /// Charge `cost` to `key`, or refuse, now. `limit` replaces the limiter's text for this call.
    #[pyo3(
        signature = (key = Key::EMPTY, cost = Count::ONE, *, limit = None),
        text_signature = "($self, key='', cost=1, *, limit=None)"
    )]
    fn try_acquire(
        slf: &Bound<'_, Self>,
        key: Key<'_>,
        cost: Count,
        limit: Option<CallLimit>,
    ) -> PyResult<Py<PyAny>> {
        decide(slf, (Method::TryAcquire, ReturnMode::Decision), key, cost, limit)
    }

    /// Wait until admitted. Raises `RateLimited` immediately if `timeout` cannot be met.
    #[pyo3(
        signature = (key = Key::EMPTY, cost = Count::ONE, *, limit = None, timeout = None, priority = Priority::DEFAULT),
        text_signature = "($self, key='', cost=1, *, limit=None, timeout=None, priority=0)"
    )]
    fn acquire(
        slf: &Bound<'_, Self>,
        key: Key<'_>,
        cost: Count,
        limit: Option<CallLimit>,
        timeout: Option<&Bound<'_, PyAny>>,
        priority: Priority,
    ) -> PyResult<Py<PyAny>> {
        decide(
            slf,
            (Method::Acquire(values::extract_timeout(timeout)?, priority), ReturnMode::Decision),
            key,
            cost,
            limit,
        )
    }

    /// Whether `try_acquire` would pass. Charges nothing.
    #[pyo3(
        signature = (key = Key::EMPTY, cost = Count::ONE, *, limit = None),
        text_signature = "($self, key='', cost=1, *, limit=None)"
    )]
    fn peek(
        slf: &Bound<'_, Self>,
        key: Key<'_>,
        cost: Count,
        limit: Option<CallLimit>,
    ) -> PyResult<Py<PyAny>> {
        decide(slf, (Method::Peek, ReturnMode::Decision), key, cost, limit)
    }

    /// Drop the cached result of `limit_for` for this key.
    #[pyo3(signature = (key = Key::EMPTY), text_signature = "($self, key='')")]
    fn refresh(&self, key: Key<'_>) {
        self.core.refresh(&*key.0);
    }

    /// The limiter's name, if it has one.
    #[getter]
    fn name(&self) -> Option<&str> {
        self.core.name()
    }

    /// The limiter's own limit, as canonical text.
    #[getter]
    fn limit(&self) -> String {
        self.core.limit().to_string()
    }

    fn __repr__(&self) -> String {
        let name = self.name().map(|name| format!(", name={name:?}")).unwrap_or_default();
        format!("Limiter({:?}{name}, store={:?})", self.limit(), self.core.store().to_string())
    }

    pub fn _try_acquire(
        slf: &Bound<'_, Self>,
        key: Key<'_>,
        cost: Count,
        limit: Option<CallLimit>,
    ) -> PyResult<Py<PyAny>> {
        decide(slf, (Method::TryAcquire, ReturnMode::DecisionOrCall), key, cost, limit)
    }

    #[pyo3(signature = (key = Key::EMPTY, cost = Count::ONE, limit = None, timeout = None, priority = Priority::DEFAULT))]
    fn _acquire(
        slf: &Bound<'_, Self>,
        key: Key<'_>,
        cost: Count,
        limit: Option<CallLimit>,
        timeout: Option<&Bound<'_, PyAny>>,
        priority: Priority,
    ) -> PyResult<Py<PyAny>> {
        decide(
            slf,
            (
                Method::Acquire(values::extract_timeout(timeout)?, priority),
                ReturnMode::DecisionOrCall,
            ),
            key,
            cost,
            limit,
        )
    }

    fn _peek(
        slf: &Bound<'_, Self>,
        key: Key<'_>,
        cost: Count,
        limit: Option<CallLimit>,
    ) -> PyResult<Py<PyAny>> {
        decide(slf, (Method::Peek, ReturnMode::DecisionOrCall), key, cost, limit)
    }

    #[pyo3(signature = (key = Key::EMPTY, cost = Count::ONE))]
    fn _admit(slf: &Bound<'_, Self>, key: Key<'_>, cost: Count) -> PyResult<Py<PyAny>> {
        decide(slf, (Method::TryAcquire, ReturnMode::NoneIfAllowed), key, cost, None)
    }

    /// `_admit` without arguments to parse, and with a key that the compiler knows.
    fn _admit_keyless(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        decide(slf, (Method::TryAcquire, ReturnMode::NoneIfAllowed), Key::EMPTY, Count::ONE, None)
    }

    fn _block(slf: Py<Self>, key: Key<'_>, duration: &Bound<'_, PyAny>) -> PyResult<PendingCall> {
        let duration = values::extract_duration("duration", duration)?;
        Ok(PendingCall::new(Operation::Block(slf.get().core.clone(), key.into_string(), duration)))
    }

    fn _reset(slf: Py<Self>, key: Key<'_>) -> PendingCall {
        PendingCall::new(Operation::Reset(slf.get().core.clone(), key.into_string()))
    }

    fn _unblock(slf: Py<Self>, key: Key<'_>) -> PendingCall {
        PendingCall::new(Operation::Unblock(slf.get().core.clone(), key.into_string()))
    }

    fn _get_usage(slf: Py<Self>, key: Key<'_>, limit: Option<CallLimit>) -> PendingCall {
        let limit = limit.map(|CallLimit(limit)| limit);
        let claim = OwnedClaim { limit, ..OwnedClaim::new(slf, key.into_string(), 1) };
        PendingCall::new(Operation::GetUsage(claim))
    }

    fn _list_keys(
        slf: Py<Self>,
        limited_only: bool,
        max_count: &Bound<'_, PyAny>,
    ) -> PyResult<PendingCall> {
        let max_count = values::extract_size("max_count", max_count)?;
        Ok(PendingCall::new(Operation::ListKeys { limiter: slf.into(), limited_only, max_count }))
    }

    fn _apply_response(
        &self,
        key: Key<'_>,
        status: &Bound<'_, PyAny>,
        headers: HeaderList,
    ) -> PyResult<PendingCall> {
        let status = match values::extract_count("status", status)? {
            status @ 100..=999 => status as u16,
            status => {
                let message = format!("status must be from 100 to 999, got {status}");
                return Err(ConfigError::new_err(message));
            }
        };
        let (core, key) = (self.core.clone(), key.into_string());
        Ok(PendingCall::new(Operation::from_future(async move {
            let pause = core.apply_response_async(&key, status, headers.0).await?;
            Ok(Outcome::from_value(pause.map(|pause| pause.as_secs_f64())))
        })))
    }

    #[getter]
    fn _has_concurrency_rule(&self) -> bool {
        self.core.limit().max_concurrent().is_some()
    }

    fn _is_on_shared_store(&self) -> bool {
        self.core.store().is_shared()
    }

    fn _set_core_identity(&self, py: Python<'_>, identity: &str) {
        py.detach(|| self.core.set_pool_identity(identity));
    }

    fn _get_stats(&self) -> (u64, u64, u64, u64, u64) {
        let stats = self.core.stats();
        (stats.allowed, stats.refused, stats.degraded, stats.waiting, stats.errors)
    }
}

#[pyfunction]
pub fn check_cost(cost: Count) -> PyResult<()> {
    paceline::bindings::check_cost(cost.0).map_err(to_py_error)
}

#[pyfunction]
pub fn check_timeout(timeout: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
    values::extract_timeout(timeout).map(drop)
}
