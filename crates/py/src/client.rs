//! The calls behind the HTTP client adapters.

use paceline::bindings::{self, ClientOptions, RequestItem, RequestPlan, UpstreamResponse};
use pyo3::prelude::*;

use crate::batch::extract_claims;
use crate::errors::to_py_error;
use crate::operation::{Operation, Outcome};
use crate::pending_call::PendingCall;
use crate::values::{self, Count, HeaderList, Priority};

/// One adapter's options.
#[pyclass(frozen, module = "paceline._native")]
pub struct ClientPolicy(bindings::ClientPolicy);

#[pymethods]
impl ClientPolicy {
    #[new]
    fn new(
        timeout: Option<&Bound<'_, PyAny>>,
        max_retries: Option<&Bound<'_, PyAny>>,
        max_pause: Option<&Bound<'_, PyAny>>,
        max_request_delay: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let mut options = ClientOptions::default();
        options.timeout = values::extract_timeout(timeout)?;
        if let Some(max_retries) = max_retries {
            let max_retries = values::extract_count("max_retries", max_retries)?;
            options.max_retries = max_retries.try_into().unwrap_or(u32::MAX);
        }
        if let Some(max_pause) = max_pause {
            options.max_pause = values::extract_duration("max_pause", max_pause)?;
        }
        if let Some(delay) = max_request_delay {
            options.max_request_delay = values::extract_duration("max_request_delay", delay)?;
        }
        bindings::ClientPolicy::new(options).map(Self).map_err(to_py_error)
    }

    /// The call waits until the request may be sent, and returns its `OutgoingRequest`.
    fn start_request(
        &self,
        items: &Bound<'_, PyAny>,
        priority: Priority,
        headers: HeaderList,
        attempt: u32,
    ) -> PyResult<PendingCall> {
        let claims = extract_claims(items, priority)?.into_iter();
        let items = claims.map(|claim| RequestItem {
            limiter: claim.limiter.get().core.clone(),
            key: claim.key,
            cost: claim.cost,
        });
        let credential = bindings::digest_credential(headers.0);
        let plan = RequestPlan { items: items.collect(), priority: priority.0, credential };
        let policy = self.0;
        Ok(PendingCall::new(Operation::from_future(async move {
            Ok(Outcome::from_value(OutgoingRequest(policy.start_request(&plan, attempt).await?)))
        })))
    }
}

/// An admitted request. Dropping it releases its slot.
#[pyclass(frozen, module = "paceline._native")]
pub struct OutgoingRequest(bindings::OutgoingRequest);

#[pymethods]
impl OutgoingRequest {
    /// The call returns whether to repeat the request.
    fn record_response(&self, status: u16, headers: HeaderList) -> PendingCall {
        let (request, response) = (self.0.clone(), UpstreamResponse::new(status, headers.0));
        PendingCall::new(Operation::from_future(async move {
            Ok(Outcome::from_value(request.record_response(&response).await))
        }))
    }

    fn settle(&self, item_index: usize, actual: Count) -> PendingCall {
        let request = self.0.clone();
        PendingCall::new(Operation::from_future(async move {
            request.settle(item_index, actual.0).await.map(|()| Outcome::None)
        }))
    }

    #[getter]
    fn holds_slot(&self) -> bool {
        self.0.holds_slot()
    }

    fn set_reading(&self, is_reading: bool) {
        self.0.set_reading(is_reading);
    }

    fn close(&self) {
        self.0.close();
    }
}

#[pyfunction]
pub fn format_host_key(url: &str) -> PyResult<String> {
    bindings::format_host_key(url).map_err(to_py_error)
}
