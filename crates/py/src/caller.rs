//! Describes the caller of the operation that is being polled, for `limit_for` and `on_refusal`.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;

use paceline::bindings::with_executor_id;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

thread_local! {
    static IS_POLLING: Cell<bool> = const { Cell::new(false) };
    static CONTEXT: RefCell<Option<Py<PyAny>>> = const { RefCell::new(None) };
}

/// Whether an event loop is polling a call on this thread, as opposed to being blocked by it.
pub fn is_polling() -> bool {
    IS_POLLING.get()
}

/// Runs `poll` on behalf of the event loop that `driver` belongs to.
pub fn poll_on_event_loop<D, T>(driver: &D, poll: impl FnOnce() -> T) -> T {
    let was_polling = IS_POLLING.replace(true);
    let result = with_executor_id(std::ptr::from_ref(driver).addr(), poll);
    IS_POLLING.set(was_polling);
    result
}

/// Returns the `contextvars.Context` of the task whose call is being polled.
pub fn get_context(py: Python<'_>) -> Option<Py<PyAny>> {
    CONTEXT.with_borrow(|context| context.as_ref().map(|context| context.clone_ref(py)))
}

pub fn copy_context(py: Python<'_>) -> PyResult<Py<PyAny>> {
    static COPY_CONTEXT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    COPY_CONTEXT.import(py, "contextvars", "copy_context")?.call0().map(Bound::unbind)
}

/// Makes `get_context` return `context` during each poll of `future`. Polls after the first run in
/// a callback of the event loop, outside the caller's task.
pub async fn run_in_context<F: Future>(mut context: Option<Py<PyAny>>, future: F) -> F::Output {
    let mut future = pin!(future);
    poll_fn(|task| {
        let outer_context = CONTEXT.replace(context.take());
        let poll = future.as_mut().poll(task);
        context = CONTEXT.replace(outer_context);
        poll
    })
    .await
}
