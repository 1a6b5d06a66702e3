//! A validated call that has not run yet, and blocking waits for it.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use paceline::Result;
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::callbacks::get_wait_callbacks;
use crate::errors::to_py_error;
use crate::logs;
use crate::operation::{Operation, Outcome};

/// The maximum delay before a waiting main thread runs signal handlers.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// An operation with validated arguments. It runs once: with `wait`, or on a `Driver`.
#[pyclass(frozen, generic, module = "paceline._native")]
pub struct PendingCall(Mutex<Option<Operation>>);

impl PendingCall {
    pub fn new(operation: Operation) -> Self {
        Self(Mutex::new(Some(operation)))
    }

    pub fn take(&self) -> PyResult<Operation> {
        self.0.lock().take().ok_or_else(|| PyRuntimeError::new_err("this call has already run"))
    }
}

#[pymethods]
impl PendingCall {
    /// Block this thread, or only this greenlet, until the call completes.
    pub fn wait(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let operation = self.take()?;
        if let Some(wait) = find_gevent_wait(py)? {
            return wait.call1((Self::new(operation),)).map(Bound::unbind);
        }
        // Dropping a `Py` without the GIL takes a PyO3 lock, which a concurrent fork would leave
        // locked in the child. These references keep that drop on this side of `detach`.
        let _limiters: Vec<_> = operation.iterate_limiters().cloned().collect();
        let outcome = if operation.is_long_running() && is_main_thread(py)? {
            wait_interruptibly(py, operation)?
        } else {
            py.detach(|| operation.run())
        };
        convert_outcome(py, outcome)
    }
}

pub fn convert_outcome(py: Python<'_>, outcome: Result<Outcome>) -> PyResult<Py<PyAny>> {
    logs::flush(py);
    outcome.map_err(to_py_error)?.into_python(py)
}

/// Returns the cooperative wait function if gevent runs this thread.
pub fn find_gevent_wait(py: Python<'_>) -> PyResult<Option<Bound<'_, PyAny>>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    if !MODULES.import(py, "sys", "modules")?.contains(intern!(py, "gevent"))? {
        return Ok(None);
    }
    let wait = get_wait_callbacks(py)?.find_gevent_wait.bind(py).call0()?;
    Ok((!wait.is_none()).then_some(wait))
}

fn is_main_thread(py: Python<'_>) -> PyResult<bool> {
    let threading = py.import(intern!(py, "threading"))?;
    let main = threading.call_method0(intern!(py, "main_thread"))?.getattr(intern!(py, "ident"))?;
    main.eq(threading.call_method0(intern!(py, "get_ident"))?)
}

struct ThreadWaker {
    thread: Thread,
    is_woken: AtomicBool,
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

/// Python runs signal handlers only in `check_signals`. If one raises, dropping the future removes
/// the call from its wait queue.
fn wait_interruptibly(py: Python<'_>, operation: Operation) -> PyResult<Result<Outcome>> {
    let thread_waker =
        Arc::new(ThreadWaker { thread: thread::current(), is_woken: AtomicBool::new(true) });
    let waker = Waker::from(thread_waker.clone());
    let mut future = pin!(operation.run_async());
    loop {
        let progress = py.detach(|| {
            if !thread_waker.is_woken.load(Ordering::Acquire) {
                thread::park_timeout(SIGNAL_CHECK_INTERVAL);
            }
            if thread_waker.is_woken.swap(false, Ordering::AcqRel) {
                future.as_mut().poll(&mut Context::from_waker(&waker))
            } else {
                Poll::Pending
            }
        });
        match progress {
            Poll::Ready(outcome) => return Ok(outcome),
            Poll::Pending => py.check_signals()?,
        }
    }
}
