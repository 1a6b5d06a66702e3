//! Runs calls on one event loop. The core's threads only write a byte to a socket that the loop
//! watches, so they never attach to the interpreter.

use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use ahash::AHashMap;
use futures_lite::future::yield_now;
use paceline::Result;
use paceline::bindings::{Executor, SpawnResult, TaskId};
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::caller::{copy_context, poll_on_event_loop, run_in_context};
use crate::operation::Outcome;
use crate::pending_call::{PendingCall, convert_outcome};

/// With this many calls pending, those made in one loop iteration start together in the next,
/// so that they share round trips. A loop that performs its own I/O batches them anyway.
const BATCH_THRESHOLD: usize = 16;

enum CallState {
    Waiting(Py<PyAny>),
    Finished(Result<Outcome>),
}

/// The pending calls of one asyncio loop or gevent hub.
#[pyclass(frozen, module = "paceline._native")]
pub struct Driver {
    executor: Executor<Result<Outcome>>,
    /// No Python code runs, and nothing is dropped, while this is locked.
    calls: Mutex<AHashMap<TaskId, CallState>>,
    /// See [`Driver::enable_io`].
    watch_io: OnceLock<Py<PyAny>>,
    is_watching_io: AtomicBool,
}

impl Driver {
    fn update_io_watcher(&self, py: Python<'_>) {
        let Some(watch_io) = self.watch_io.get() else { return };
        let descriptor = self.executor.get_io_descriptor();
        if self.is_watching_io.swap(descriptor.is_some(), Ordering::Relaxed) != descriptor.is_some()
            && let Err(error) = watch_io.call1(py, (descriptor,))
        {
            // The calls still complete, on the ticks of the core's thread.
            error.write_unraisable(py, None);
        }
    }
}

#[pymethods]
impl Driver {
    /// Takes ownership of `wakeup_socket`, the writing end of a socket pair.
    #[new]
    fn new(wakeup_socket: usize) -> Self {
        let wakeup_socket = adopt_socket(wakeup_socket);
        // A write fails only if the loop has closed or has bytes to read already.
        let executor = Executor::new(move || drop((&wakeup_socket).write(&[0])));
        Self {
            executor,
            calls: Mutex::default(),
            watch_io: OnceLock::new(),
            is_watching_io: false.into(),
        }
    }

    /// Makes the loop perform its own Redis I/O. `watch_io(descriptor)` must arrange for
    /// `poll_ready_calls` to run whenever `descriptor` is readable, until `watch_io(None)`.
    fn enable_io(&self, watch_io: Py<PyAny>) {
        self.watch_io.get_or_init(|| watch_io);
        self.executor.enable_io();
    }

    /// Returns `(0, result)` if the call completed immediately, else `(call_id, None)`. In that case
    /// `poll_ready_calls` returns `waiter` once `take_result(call_id)` is ready.
    fn start_call(
        &self,
        py: Python<'_>,
        call: &Bound<'_, PendingCall>,
        waiter: Py<PyAny>,
    ) -> PyResult<(TaskId, Py<PyAny>)> {
        let operation = call.get().take()?;
        let joins_batch = self.watch_io.get().is_none()
            && operation.is_single_store_request()
            && self.calls.lock().len() >= BATCH_THRESHOLD;
        let context = operation.may_run_callbacks().then(|| copy_context(py)).transpose()?;
        let future = async move {
            if joins_batch {
                yield_now().await;
            }
            match context {
                None => operation.run_async().await,
                // Boxed so that it does not enlarge the future of every other call.
                context => Box::pin(run_in_context(context, operation.run_async())).await,
            }
        };
        match poll_on_event_loop(self, || self.executor.spawn(future)) {
            SpawnResult::Done(outcome) => Ok((0, convert_outcome(py, outcome)?)),
            SpawnResult::Pending(call_id) => {
                self.calls.lock().insert(call_id, CallState::Waiting(waiter));
                self.update_io_watcher(py);
                Ok((call_id, py.None()))
            }
        }
    }

    /// Polls the calls that were woken, and returns the waiters of those that completed.
    fn poll_ready_calls(&self, py: Python<'_>) -> Vec<Py<PyAny>> {
        let record_outcome = |(call_id, outcome)| match self
            .calls
            .lock()
            .insert(call_id, CallState::Finished(outcome))
        {
            Some(CallState::Waiting(waiter)) => Some(waiter),
            _ => None,
        };
        let outcomes = poll_on_event_loop(self, || self.executor.run());
        self.update_io_watcher(py);
        outcomes.into_iter().filter_map(record_outcome).collect()
    }

    fn take_result(&self, py: Python<'_>, call_id: TaskId) -> PyResult<Py<PyAny>> {
        let state = self.calls.lock().remove(&call_id);
        match state {
            Some(CallState::Finished(outcome)) => convert_outcome(py, outcome),
            _ => Err(PyRuntimeError::new_err("the event loop closed during the call")),
        }
    }

    /// Cancels a call, and refunds it if it was already admitted.
    fn cancel_call(&self, call_id: TaskId) {
        self.executor.cancel(call_id);
        let state = self.calls.lock().remove(&call_id);
        if let Some(CallState::Finished(Ok(outcome))) = state {
            outcome.refund_unclaimed();
        }
    }

    /// Cancels every call, so that a closed loop's waiters leave their queues.
    fn close(&self) {
        let call_ids: Vec<_> = self.calls.lock().keys().copied().collect();
        call_ids.into_iter().for_each(|call_id| self.cancel_call(call_id));
    }
}

#[cfg(unix)]
fn adopt_socket(socket: usize) -> std::os::unix::net::UnixStream {
    // SAFETY: the caller detached this open socket from its Python object.
    unsafe { std::os::fd::FromRawFd::from_raw_fd(socket as _) }
}

#[cfg(windows)]
fn adopt_socket(socket: usize) -> std::net::TcpStream {
    // SAFETY: the caller detached this open socket from its Python object.
    unsafe { std::os::windows::io::FromRawSocket::from_raw_socket(socket as _) }
}
