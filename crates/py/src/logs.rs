//! Passes the core's messages to `logging`.
//!
//! A Rust thread that attaches during interpreter exit crashes the process, so messages wait in a
//! queue until a Python thread next calls Paceline, or exits.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Mutex, OnceLock, PoisonError};

use paceline::bindings::{Level, set_log_sink};
use pyo3::prelude::*;

const MAX_QUEUED: usize = 1000;

static QUEUE: OnceLock<Mutex<Receiver<(Level, String)>>> = OnceLock::new();
/// Locked only by attached threads, which run no Python code meanwhile.
static CALLBACKS: Mutex<Vec<Py<PyAny>>> = Mutex::new(Vec::new());
static HAS_MESSAGES: AtomicBool = AtomicBool::new(false);

pub fn install_sink() {
    let (sender, receiver) = sync_channel(MAX_QUEUED);
    QUEUE.get_or_init(|| Mutex::new(receiver));
    set_log_sink(move |level, message| {
        if sender.try_send((level, message.to_owned())).is_ok() {
            HAS_MESSAGES.store(true, Ordering::Release);
        }
    });
}

/// Schedules `callback()` for the next `flush`.
#[pyfunction]
pub fn call_at_next_flush(callback: Py<PyAny>) {
    CALLBACKS.lock().unwrap_or_else(PoisonError::into_inner).push(callback);
    HAS_MESSAGES.store(true, Ordering::Release);
}

/// Logs the queued messages, if there are any.
#[inline]
#[pyfunction(name = "flush_logs")]
pub fn flush(py: Python<'_>) {
    if HAS_MESSAGES.load(Ordering::Acquire) {
        drain_queue(py);
    }
}

#[cold]
fn drain_queue(py: Python<'_>) {
    HAS_MESSAGES.swap(false, Ordering::AcqRel);
    let callbacks = std::mem::take(&mut *CALLBACKS.lock().unwrap_or_else(PoisonError::into_inner));
    for error in callbacks.into_iter().filter_map(|callback| callback.call0(py).err()) {
        error.write_unraisable(py, None);
    }
    while let Some((level, message)) = pop_message() {
        let method = match level {
            Level::Info => "info",
            Level::Warning => "warning",
        };
        let logger =
            py.import("logging").and_then(|it| it.call_method1("getLogger", ("paceline",)));
        // The call that is flushing may already be charged, so a broken handler must not fail it.
        if let Err(error) = logger.and_then(|it| it.call_method1(method, ("%s", message))) {
            error.write_unraisable(py, None);
        }
    }
}

fn pop_message() -> Option<(Level, String)> {
    QUEUE.get()?.lock().ok()?.try_recv().ok()
}
