//! The state that all limiters on one request share.

use std::time::SystemTime;

use paceline::bindings::{FieldValue, HeaderStack, HeaderValues};
use paceline::http::{ClientKey, Header, Headers};
use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple, PyType};

use super::asgi_headers::{convert_to_list, get_element};

/// The type of header names and values.
#[derive(Clone, Copy, PartialEq)]
pub enum Encoding {
    /// ASGI: bytes, with lower-case names.
    Bytes,
    /// WSGI: strings.
    Text,
}

/// The forms of one header's name.
struct HeaderName {
    text: Py<PyAny>,
    lower_text: Py<PyAny>,
    lower_bytes: Py<PyAny>,
}

fn get_header_name(py: Python<'_>, header: Header) -> &'static HeaderName {
    static NAMES: PyOnceLock<[HeaderName; Header::ALL.len()]> = PyOnceLock::new();
    let create_name = |header: Header| {
        let lower = header.name().to_ascii_lowercase();
        HeaderName {
            text: PyString::new(py, header.name()).into_any().unbind(),
            lower_text: PyString::new(py, &lower).into_any().unbind(),
            lower_bytes: PyBytes::new(py, lower.as_bytes()).into_any().unbind(),
        }
    };
    &NAMES.get_or_init(py, || Header::ALL.map(create_name))[header as usize]
}

/// What an adapter reads from a request.
#[derive(Clone, Copy)]
pub struct RequestSummary {
    pub client_key: ClientKey,
    /// Normalised as in a route name.
    pub method: &'static str,
    pub is_preflight: bool,
}

struct ContextState {
    summary: RequestSummary,
    header_stack: HeaderStack,
    /// The address of the first policy that added headers, or 0.
    first_policy_id: usize,
}

/// Stored as `"paceline.context"` in the ASGI scope or the WSGI environment.
#[pyclass(frozen, module = "paceline._native")]
pub struct RequestContext(Mutex<ContextState>);

impl RequestContext {
    pub fn find<'py>(state: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, Self>>> {
        let context = get_optional_item(state, intern!(state.py(), "paceline.context"))?;
        Ok(context.and_then(|context| context.cast_into().ok()))
    }

    /// Returns the context in `state`, which is created by the request's first limiter.
    pub fn open<'py>(
        state: &Bound<'py, PyAny>,
        summary: RequestSummary,
        policy_id: usize,
    ) -> PyResult<Bound<'py, Self>> {
        if let Some(context) = Self::find(state)? {
            let mut existing = context.get().0.lock();
            // The same policy comes first again only if `state` is reused for another request.
            if existing.first_policy_id != policy_id {
                existing.summary = summary;
                drop(existing);
                return Ok(context);
            }
        }
        let initial =
            ContextState { summary, header_stack: HeaderStack::default(), first_policy_id: 0 };
        let context = Bound::new(state.py(), Self(Mutex::new(initial)))?;
        state.set_item(intern!(state.py(), "paceline.context"), &context)?;
        Ok(context)
    }

    pub fn get_summary(&self) -> RequestSummary {
        self.0.lock().summary
    }

    pub fn push_headers(&self, policy_id: usize, headers: &Headers, values: HeaderValues) {
        let mut state = self.0.lock();
        if state.first_policy_id == 0 {
            state.first_policy_id = policy_id;
        }
        state.header_stack.push(headers, values);
    }

    /// Creating a string or bytes runs no Python code, so the lock can be held meanwhile.
    fn encode_values<'py>(
        &self,
        py: Python<'py>,
        encoding: Encoding,
    ) -> Vec<(Header, Bound<'py, PyAny>)> {
        let mut values = Vec::with_capacity(Header::ALL.len());
        self.0.lock().header_stack.for_each(SystemTime::now(), |header, value| {
            let mut buffer = itoa::Buffer::new();
            let text = match value {
                FieldValue::Number(number) => buffer.format(number),
                FieldValue::Text(text) => text,
            };
            values.push(match encoding {
                Encoding::Bytes => (header, PyBytes::new(py, text.as_bytes()).into_any()),
                Encoding::Text => (header, PyString::new(py, text).into_any()),
            });
        });
        values
    }

    /// Returns a copy of `response_headers` with the limiters' headers set. A `Retry-After` in the
    /// response is kept, since a custom refusal or the app chose it.
    pub fn merge<'py>(
        &self,
        response_headers: Bound<'py, PyAny>,
        encoding: Encoding,
    ) -> PyResult<Bound<'py, PyList>> {
        let py = response_headers.py();
        let mut limit_headers = self.encode_values(py, encoding);
        let merged = PyList::empty(py);
        for pair in convert_to_list(response_headers)? {
            let name = get_element(&pair, 0)?;
            let name = match name.cast::<PyBytes>() {
                Ok(bytes) => bytes.as_bytes(),
                Err(_) => name.extract::<&str>().map_or(&[][..], str::as_bytes),
            };
            let index = limit_headers
                .iter()
                .position(|(header, _)| header.name().as_bytes().eq_ignore_ascii_case(name));
            match index {
                Some(index) if limit_headers[index].0 == Header::RetryAfter => {
                    limit_headers.remove(index);
                }
                Some(_) => continue,
                None => {}
            }
            merged.append(&pair)?;
        }
        for (header, value) in limit_headers {
            let name = get_header_name(py, header);
            let name = if encoding == Encoding::Bytes { &name.lower_bytes } else { &name.text };
            merged.append((name, value))?;
        }
        Ok(merged)
    }
}

#[pymethods]
impl RequestContext {
    /// The client's address, as resolved by the adapter that ran last.
    #[getter]
    fn client_key<'py>(&self, py: Python<'py>) -> Bound<'py, PyString> {
        PyString::new(py, &self.get_summary().client_key)
    }

    #[getter]
    fn is_preflight(&self) -> bool {
        self.get_summary().is_preflight
    }

    /// Returns a copy of a list of WSGI headers with the limiters' headers set.
    fn merge_headers<'py>(&self, headers: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyList>> {
        self.merge(headers, Encoding::Text)
    }

    /// Sets the limiters' headers in a dict from lower-case name to `(name, value)`.
    fn update_header_store(&self, store: &Bound<'_, PyDict>) -> PyResult<()> {
        for (header, value) in self.encode_values(store.py(), Encoding::Text) {
            let name = get_header_name(store.py(), header);
            if header != Header::RetryAfter || !store.contains(&name.lower_text)? {
                store.set_item(&name.lower_text, (&name.text, value))?;
            }
        }
        Ok(())
    }

    /// Apps copy and pickle `request.META`. The copy gets `None`.
    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, Bound<'py, PyTuple>) {
        (py.None().bind(py).get_type(), PyTuple::empty(py))
    }
}

/// Returns `mapping.get(key)`.
#[inline]
pub fn get_optional_item<'py>(
    mapping: &Bound<'py, PyAny>,
    key: &Bound<'py, PyString>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let value = match mapping.cast_exact::<PyDict>() {
        Ok(dict) => dict.get_item(key)?,
        Err(_) => Some(mapping.call_method1(intern!(mapping.py(), "get"), (key,))?),
    };
    Ok(value.filter(|value| !value.is_none()))
}
