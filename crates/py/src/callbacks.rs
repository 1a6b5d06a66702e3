//! Python functions that the native module calls. `paceline/__init__.py` registers them.

use std::sync::OnceLock;

use pyo3::exceptions::PyImportError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

pub struct WaitCallbacks {
    pub settle_async: Py<PyAny>,
    /// Returns a function that waits cooperatively, or `None` if gevent does not run this thread.
    pub find_gevent_wait: Py<PyAny>,
}

static WAIT_CALLBACKS: PyOnceLock<WaitCallbacks> = PyOnceLock::new();

/// The callbacks and the exception classes are cached per process, so they belong to the first
/// interpreter that imports the module.
pub fn check_single_interpreter(_py: Python<'_>) -> PyResult<()> {
    static FIRST_ID: OnceLock<i64> = OnceLock::new();
    // SAFETY: `_py` proves that this thread is attached to an interpreter.
    let id = unsafe { ffi::PyInterpreterState_GetID(ffi::PyInterpreterState_Get()) };
    match *FIRST_ID.get_or_init(|| id) {
        first_id if first_id == id => Ok(()),
        first_id => Err(PyImportError::new_err(format!(
            "paceline supports one interpreter per process: interpreter {first_id} has imported it, \
             so interpreter {id} cannot (under mod_wsgi, set WSGIApplicationGroup %{{GLOBAL}})"
        ))),
    }
}

#[pyfunction]
pub fn register_wait_callbacks(
    py: Python<'_>,
    settle_async: Py<PyAny>,
    find_gevent_wait: Py<PyAny>,
) {
    WAIT_CALLBACKS.get_or_init(py, || WaitCallbacks { settle_async, find_gevent_wait });
}

pub fn get_wait_callbacks(py: Python<'_>) -> PyResult<&WaitCallbacks> {
    WAIT_CALLBACKS.get(py).ok_or_else(|| PyImportError::new_err("paceline is not fully imported"))
}
