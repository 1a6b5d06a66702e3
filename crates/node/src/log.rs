//! Sends the core's messages to the environments that listen, or else to stderr.

use std::io::Write;
use std::sync::{Arc, Weak};

use napi_derive::napi;
use paceline::bindings::{Level, set_log_sink};
use parking_lot::Mutex;

use crate::engine::Engine;
use crate::notifier::LoopNotifier;

struct MessageQueue {
    notifier: Arc<LoopNotifier>,
    messages: Mutex<Vec<(&'static str, String)>>,
}

static QUEUES: Mutex<Vec<Weak<MessageQueue>>> = Mutex::new(Vec::new());

/// Starts receiving the core's messages. It is idempotent.
#[napi(catch_unwind)]
pub fn install_log_sink() {
    set_log_sink(|level, message| {
        let level = match level {
            Level::Info => "info",
            Level::Warning => "warn",
        };
        let mut queues = QUEUES.lock();
        queues.retain(|queue| queue.strong_count() > 0);
        for queue in queues.iter().filter_map(Weak::upgrade) {
            queue.messages.lock().push((level, message.to_owned()));
            queue.notifier.notify();
        }
        if queues.is_empty() {
            // A failed write to stderr cannot be reported.
            let _ = std::io::stderr().write_all(format!("paceline: {message}\n").as_bytes());
        }
    });
}

/// Collects messages for one environment's logger.
#[napi]
pub struct LogListener {
    queue: Option<Arc<MessageQueue>>,
}

#[napi]
impl LogListener {
    /// Wakes the engine's event loop at each message.
    #[napi(constructor, catch_unwind)]
    pub fn new(engine: &Engine) -> Self {
        let notifier = Arc::clone(&engine.state.notifier);
        let queue = Arc::new(MessageQueue { notifier, messages: Mutex::default() });
        QUEUES.lock().push(Arc::downgrade(&queue));
        Self { queue: Some(queue) }
    }

    /// The levels and messages since the last call.
    #[napi(catch_unwind, ts_return_type = "Array<['info' | 'warn', string]>")]
    pub fn take_messages(&self) -> Vec<(&'static str, String)> {
        self.queue.iter().flat_map(|queue| std::mem::take(&mut *queue.messages.lock())).collect()
    }

    /// Stops listening.
    #[napi(catch_unwind)]
    pub fn close(&mut self) {
        self.queue = None;
    }
}
