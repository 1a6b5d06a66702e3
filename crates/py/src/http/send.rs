//! Adds the limiters' headers to an ASGI response.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use pyo3::{PyTraverseError, PyVisit, intern};

use super::context::{Encoding, RequestContext, get_optional_item};

/// An ASGI `send` that sets the headers of the `RequestContext` in `scope`, if there is one.
#[pyclass(frozen, module = "paceline._native")]
pub struct SendWithHeaders {
    send: Py<PyAny>,
    scope: Py<PyAny>,
    /// Whether messages go through `scope["paceline.observer"]`, once a dependency has set it.
    notifies_observer: bool,
}

#[pymethods]
impl SendWithHeaders {
    #[new]
    #[pyo3(signature = (send, scope, notifies_observer = false))]
    pub fn new(send: Py<PyAny>, scope: Py<PyAny>, notifies_observer: bool) -> Self {
        Self { send, scope, notifies_observer }
    }

    fn __call__<'py>(&self, message: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = message.py();
        let (send, scope) = (self.send.bind(py), self.scope.bind(py));
        let is_response_head = matches!(
            message.get_item(intern!(py, "type"))?.extract::<&str>()?,
            "http.response.start" | "websocket.accept" | "websocket.http.response.start"
        );
        let message = if is_response_head && let Some(context) = RequestContext::find(scope)? {
            copy_with_headers(&message, context.get())?
        } else {
            message
        };
        if self.notifies_observer
            && let Some(observer) = get_optional_item(scope, intern!(py, "paceline.observer"))?
        {
            return observer.call_method1(intern!(py, "relay_send"), (send, message));
        }
        send.call1((message,))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.send)?;
        visit.call(&self.scope)
    }
}

/// The app may send the same message again, so `message` is not modified.
fn copy_with_headers<'py>(
    message: &Bound<'py, PyAny>,
    context: &RequestContext,
) -> PyResult<Bound<'py, PyAny>> {
    let py = message.py();
    let copy = match message.cast::<PyDict>() {
        Ok(message) => message.copy()?.into_any(),
        Err(_) => py.get_type::<PyDict>().call1((message,))?,
    };
    let headers = get_optional_item(&copy, intern!(py, "headers"))?;
    let headers = headers.unwrap_or_else(|| PyList::empty(py).into_any());
    copy.set_item(intern!(py, "headers"), context.merge(headers, Encoding::Bytes)?)?;
    Ok(copy)
}
