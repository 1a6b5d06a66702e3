//! Queues the core's calls to users' functions. The core makes them from any thread, or while the
//! call buffer is in use, so JavaScript runs them afterwards.

use std::collections::VecDeque;
use std::sync::Arc;

use paceline::Verdict;
use parking_lot::Mutex;

use crate::credentials::CredentialsResponder;
use crate::notifier::LoopNotifier;

/// Why a callback is due.
pub enum CallbackEvent {
    /// A key was refused.
    Refusal(String, Verdict),
    /// A new Redis connection needs credentials.
    Credentials(CredentialsResponder),
    /// The core dropped the callback, so JavaScript can drop the function.
    Dropped,
}

/// The pending callbacks of one environment.
pub struct CallbackQueue {
    notifier: Arc<LoopNotifier>,
    events: Mutex<VecDeque<(u32, CallbackEvent)>>,
}

impl CallbackQueue {
    /// `notifier` is called for each event.
    pub fn new(notifier: Arc<LoopNotifier>) -> Arc<Self> {
        Arc::new(Self { notifier, events: Mutex::default() })
    }

    /// Removes the oldest event, with the id of its callback.
    pub fn take_event(&self) -> Option<(u32, CallbackEvent)> {
        self.events.lock().pop_front()
    }
}

/// Refers to a JavaScript function from any thread.
pub struct Callback {
    id: u32,
    queue: Arc<CallbackQueue>,
}

impl Callback {
    /// `id` is what JavaScript registered the function under.
    pub fn new(queue: &Arc<CallbackQueue>, id: u32) -> Self {
        Self { id, queue: Arc::clone(queue) }
    }

    /// Schedules a call.
    pub fn send(&self, event: CallbackEvent) {
        self.queue.events.lock().push_back((self.id, event));
        self.queue.notifier.notify();
    }
}

impl Drop for Callback {
    fn drop(&mut self) {
        self.send(CallbackEvent::Dropped);
    }
}
