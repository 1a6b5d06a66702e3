//! The wake-up signal of a waiting call, which also detects an executor that has stopped.

use std::cell::Cell;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;

use super::clock::Clock;

/// Identifies an event loop, or else a thread and whether it is blocked in the call.
pub(crate) type ExecutorId = usize;

/// The id of a call that does not wait. No executor has it.
pub(crate) const NO_EXECUTOR: ExecutorId = 0;

thread_local! {
    static EXECUTOR_ID: Cell<Option<ExecutorId>> = const { Cell::new(None) };
}

/// Attributes the calls that `poll` polls to the event loop with the address `executor_id`. One of
/// several loops on a thread, or a blocking wait on it, can then run while the others are stalled.
#[cfg(feature = "bindings")]
pub fn with_executor_id<T>(executor_id: usize, poll: impl FnOnce() -> T) -> T {
    let outer_id = EXECUTOR_ID.replace(Some(executor_id));
    let result = poll();
    EXECUTOR_ID.set(outer_id);
    result
}

#[derive(Default)]
pub(crate) struct Waiter {
    task_waker: AtomicWaker,
    is_notified: AtomicBool,
    /// One more than the system time of the first wake-up since the last poll, or zero.
    woken_at: AtomicU64,
    executor_id: AtomicUsize,
}

impl Wake for Waiter {
    fn wake(self: Arc<Self>) {
        let now = Clock::System.monotonic() + 1;
        let _ = self.woken_at.compare_exchange(0, now, Ordering::Relaxed, Ordering::Relaxed);
        self.task_waker.wake();
    }
}

impl Waiter {
    /// Polls `future` with this waiter as its waker, so that every wake-up is timed.
    pub async fn run<T>(self: &Arc<Self>, is_blocking: bool, future: impl Future<Output = T>) -> T {
        let (mut future, waker) = (pin!(future), Waker::from(self.clone()));
        std::future::poll_fn(|context| {
            let thread_id = EXECUTOR_ID.with(|marker| std::ptr::from_ref(marker).addr());
            let executor_id = EXECUTOR_ID.get().unwrap_or(thread_id + usize::from(is_blocking));
            self.executor_id.store(executor_id, Ordering::Relaxed);
            self.task_waker.register(context.waker());
            self.woken_at.store(0, Ordering::Relaxed);
            future.as_mut().poll(&mut Context::from_waker(&waker))
        })
        .await
    }

    pub fn notify(self: Arc<Self>) {
        self.is_notified.store(true, Ordering::Release);
        self.wake();
    }

    /// Completes if [`notify`](Self::notify) has been called since it last completed. It must be
    /// polled inside [`run`](Self::run).
    pub async fn wait_for_notification(&self) {
        std::future::poll_fn(|_| match self.is_notified.swap(false, Ordering::Acquire) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        })
        .await;
    }

    pub fn get_executor_id(&self) -> ExecutorId {
        self.executor_id.load(Ordering::Relaxed)
    }

    /// Whether it was woken more than `timeout` microseconds ago and has not been polled since.
    pub fn is_stalled(&self, timeout: u64) -> bool {
        let woken_at = self.woken_at.load(Ordering::Relaxed);
        woken_at > 0 && Clock::System.monotonic() >= woken_at + timeout
    }
}
