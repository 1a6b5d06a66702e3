//! `Store` and `ManualClock`.

use std::time::SystemTime;

use paceline::Credentials;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyString, PyTuple};

use crate::errors::{build_type_error, to_py_error};
use crate::values::{self, Url};

/// Where usage is stored: `memory://`, `shm://name`, `file:///path` or a Redis URL. Connecting is
/// lazy.
///
/// `prefix` starts every key, `timeout` bounds every call, `clock` replaces real time, and
/// `max_bytes` bounds a memory, shm or file store. `credentials` returns a Redis password or
/// `(user, password)`, and is called on another thread for each new connection.
#[pyclass(frozen, module = "paceline")]
pub struct Store {
    core: paceline::Store,
    /// The constructor's arguments, for pickling.
    arguments: Py<PyDict>,
}

#[pymethods]
impl Store {
    #[new]
    #[pyo3(
        signature = (url = Url("memory://".into()), *, prefix = None, timeout = None, clock = None, max_bytes = None, credentials = None),
        text_signature = "(url='memory://', *, prefix=None, timeout=None, clock=None, max_bytes=None, credentials=None)"
    )]
    fn new(
        py: Python<'_>,
        url: Url,
        prefix: Option<&Bound<'_, PyAny>>,
        timeout: Option<&Bound<'_, PyAny>>,
        clock: Option<&Bound<'_, ManualClock>>,
        max_bytes: Option<&Bound<'_, PyAny>>,
        credentials: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let arguments = [
            ("prefix", prefix),
            ("timeout", timeout),
            ("clock", clock.map(Bound::as_any)),
            ("max_bytes", max_bytes),
            ("credentials", credentials),
        ]
        .into_py_dict(py)?;
        arguments.set_item("url", &url.0)?;
        let mut builder = paceline::Store::builder(&url.0);
        if let Some(prefix) = prefix {
            builder = builder.prefix(values::extract_str("prefix", prefix)?);
        }
        if let Some(timeout) = timeout {
            builder = builder.timeout(values::extract_duration("timeout", timeout)?);
        }
        if let Some(clock) = clock {
            builder = builder.clock(clock.get().0.clone());
        }
        if let Some(max_bytes) = max_bytes {
            builder = builder.max_bytes(values::extract_size("max_bytes", max_bytes)?);
        }
        if let Some(credentials) = credentials {
            if !credentials.is_callable() {
                return Err(build_type_error("credentials must be a function", credentials));
            }
            let callback = credentials.clone().unbind();
            builder = builder.credentials(move || Ok(fetch_credentials(&callback)?));
        }
        Ok(Self { core: builder.build().map_err(to_py_error)?, arguments: arguments.unbind() })
    }

    /// Whether other processes can use this store, so that its limiters need names.
    #[getter]
    fn shared(&self) -> bool {
        self.core.is_shared()
    }

    fn __repr__(&self) -> String {
        format!("Store({:?})", self.core.to_string())
    }

    fn __copy__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __deepcopy__(slf: Py<Self>, _memo: &Bound<'_, PyAny>) -> Py<Self> {
        slf
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        if !self.core.is_shared() {
            return Err(PyTypeError::new_err(format!(
                "cannot pickle {}: it is process memory, so a copy would have separate usage",
                self.__repr__()
            )));
        }
        let construct = py.import("copyreg")?.getattr("__newobj_ex__")?;
        (construct, (py.get_type::<Self>(), PyTuple::empty(py), &self.arguments)).into_pyobject(py)
    }
}

/// Runs on a native thread. The error is a string, since formatting a `PyErr` attaches again.
fn fetch_credentials(callback: &Py<PyAny>) -> Result<Credentials, String> {
    let call_and_extract = |py: Python<'_>| {
        let result = callback.bind(py).call0()?;
        if let Ok((user, password)) = result.extract::<(String, String)>() {
            return Ok(Credentials::new(password).user(user));
        }
        result.extract::<String>().map(Credentials::new).map_err(|_| {
            build_type_error("credentials must return a password or (user, password)", &result)
        })
    };
    Python::try_attach(|py| call_and_extract(py).map_err(|error| error.to_string()))
        .unwrap_or_else(|| Err("the interpreter is exiting".into()))
}

/// A `store=` option: a `Store` or its URL.
pub struct StoreOption(pub paceline::Store);

impl FromPyObject<'_, '_> for StoreOption {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(store) = value.cast::<Store>() {
            Ok(Self(store.get().core.clone()))
        } else if value.is_instance_of::<PyString>() {
            paceline::Store::open(values::extract_str("url", &value)?)
                .map(Self)
                .map_err(to_py_error)
        } else {
            Err(build_type_error(
                "store must be a Store or a URL such as redis://localhost",
                &value,
            ))
        }
    }
}

/// A clock for tests, which moves only on `advance` or when a call waits on it.
///
/// `start` is Unix time or a `datetime`; the default is now.
#[pyclass(frozen, module = "paceline")]
pub struct ManualClock(pub paceline::ManualClock);

#[pymethods]
impl ManualClock {
    #[new]
    #[pyo3(signature = (start = None))]
    fn new(start: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        let start = start
            .map_or(Ok(SystemTime::now()), |start| values::extract_timestamp("start", start))?;
        paceline::ManualClock::new(start).map(Self).map_err(to_py_error)
    }

    /// Move the clock by seconds or a `timedelta`. A negative amount steps it back.
    fn advance(&self, seconds: &Bound<'_, PyAny>) -> PyResult<()> {
        let seconds = values::extract_signed_seconds("seconds", seconds)?;
        let step = values::to_duration(seconds.abs());
        if seconds < 0.0 { self.0.step_back(step) } else { self.0.advance(step) }
            .map_err(to_py_error)
    }

    /// The clock's Unix time.
    fn now(&self) -> f64 {
        values::to_unix_time(self.0.now())
    }

    fn __repr__(&self) -> String {
        format!("ManualClock({:?})", self.now())
    }
}
