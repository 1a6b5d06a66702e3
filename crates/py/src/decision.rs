//! The methods of `Decision` and `Decisions`.

use paceline::{Error, Verdict};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::callbacks::get_wait_callbacks;
use crate::errors::{ConfigError, to_py_error};
use crate::operation::Operation;
use crate::pending_call::PendingCall;
use crate::types::{Charge, Decision, Decisions};
use crate::values::Count;

#[pymethods]
impl Decision {
    /// Whether the call was admitted (from `peek`: whether it would be).
    #[getter]
    fn allowed(&self) -> bool {
        self.verdict.allowed()
    }

    /// The rule's count, or a bucket's burst. `math.inf` if unlimited.
    #[getter]
    fn limit(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        convert_count(py, self.verdict.limit())
    }

    /// Permits in use.
    #[getter]
    fn used(&self) -> u64 {
        self.verdict.used()
    }

    /// Permits that could be taken now. `math.inf` if unlimited.
    #[getter]
    fn remaining(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        convert_count(py, self.verdict.remaining())
    }

    /// Seconds until the same call passes: 0 if allowed, `math.inf` if it never can.
    #[getter]
    fn retry_after(&self) -> f64 {
        convert_micros(self.verdict.retry_after_micros())
    }

    /// Seconds until nothing is used.
    #[getter]
    fn reset_after(&self) -> f64 {
        convert_micros(self.verdict.reset_after_micros())
    }

    /// Whether the store failed and `on_store_error` made this decision.
    #[getter]
    fn degraded(&self) -> bool {
        self.verdict.degraded()
    }

    /// Return the charged permits. Does nothing on a refusal or after an earlier correction.
    fn refund(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        Self::settle(slf, Count(0))
    }

    /// Replace the charge with the real cost. What does not fit is carried forward.
    fn settle(slf: &Bound<'_, Self>, actual: Count) -> PyResult<Py<PyAny>> {
        Self::_settle(slf, actual)?.wait(slf.py())
    }

    /// `refund` that never blocks the event loop.
    fn refund_async<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        Self::settle_async(slf, 0.into_bound_py_any(slf.py())?)
    }

    /// `settle` that never blocks the event loop.
    fn settle_async<'py>(
        slf: &Bound<'py, Self>,
        actual: Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        get_wait_callbacks(slf.py())?.settle_async.bind(slf.py()).call1((slf, actual))
    }

    fn _settle(slf: &Bound<'_, Self>, actual: Count) -> PyResult<PendingCall> {
        let Count(actual) = actual;
        paceline::bindings::check_cost(actual).map_err(to_py_error)?;
        let charges: Vec<_> = match slf.cast::<Decisions>() {
            Ok(_) if actual > 0 => {
                return Err(PyTypeError::new_err(format!(
                    "cannot settle an all-or-none call with actual={actual}: settle each of its parts"
                )));
            }
            Ok(all) => all.get().0.iter().filter_map(|it| it.get().charge.lock().take()).collect(),
            Err(_) => {
                let mut charge = slf.get().charge.lock();
                if actual > 0 && matches!(*charge, Some(Charge::Event(_))) {
                    return Err(ConfigError::new_err(format!(
                        "cannot settle an event with actual={actual}: it has no cost, and supports only refund"
                    )));
                }
                charge.take().into_iter().collect()
            }
        };
        Ok(PendingCall::new(Operation::Settle(charges, actual)))
    }

    fn _format_refusal(&self) -> String {
        Error::rate_limited(self.verdict).to_string()
    }

    fn __bool__(&self) -> bool {
        self.verdict.allowed()
    }

    fn __repr__(slf: &Bound<'_, Self>) -> PyResult<String> {
        let names =
            ["allowed", "limit", "used", "remaining", "retry_after", "reset_after", "degraded"];
        let format_field = |name| Ok(format!("{name}={}", slf.getattr(name)?));
        let fields = names.into_iter().map(format_field).collect::<PyResult<Vec<_>>>()?;
        Ok(format!("{}({})", slf.get_type().name()?, fields.join(", ")))
    }

    /// A copy has the fields but not the receipt, so that a charge cannot be refunded twice.
    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, ([u64; 7],))> {
        Ok((py.get_type::<Self>().getattr("_from_numbers")?, (self.verdict.to_numbers(),)))
    }

    #[staticmethod]
    fn _from_numbers(numbers: [u64; 7]) -> Self {
        Self::new(Verdict::from_numbers(numbers), None)
    }
}

#[pymethods]
impl Decisions {
    /// One `Decision` per item, in order. Each can be settled separately.
    #[getter]
    fn parts<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.0)
    }
}

fn convert_count(py: Python<'_>, count: u64) -> PyResult<Py<PyAny>> {
    if count == u64::MAX { f64::INFINITY.into_py_any(py) } else { count.into_py_any(py) }
}

fn convert_micros(micros: u64) -> f64 {
    if micros == u64::MAX { f64::INFINITY } else { micros as f64 / 1e6 }
}
