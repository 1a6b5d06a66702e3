//! One thread that wakes futures at their deadlines, so that waiting needs no particular executor.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::runtime::fork::PerProcess;
use crate::runtime::sync::lock;

#[derive(Default)]
struct TimerQueue {
    wakers: BTreeMap<(Instant, u64), Waker>,
    last_id: u64,
    thread: Option<Thread>,
}

static TIMER_QUEUE: PerProcess<Mutex<TimerQueue>> = PerProcess::new();

/// A future that completes at an instant of real time.
pub(crate) struct Timer {
    deadline: Instant,
    registration: Option<(Arc<Mutex<TimerQueue>>, u64)>,
}

impl Timer {
    pub fn at(deadline: Instant) -> Self {
        Self { deadline, registration: None }
    }

    fn unregister(&mut self) {
        if let Some((queue, id)) = self.registration.take() {
            let _waker = lock(&queue).wakers.remove(&(self.deadline, id));
        }
    }
}

impl Future for Timer {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if Instant::now() >= self.deadline {
            return Poll::Ready(());
        }
        self.unregister();
        let shared = TIMER_QUEUE.get(Mutex::default);
        let mut queue = lock(&shared);
        queue.last_id += 1;
        let position = (self.deadline, queue.last_id);
        queue.wakers.insert(position, context.waker().clone());
        let is_first = queue.wakers.keys().next() == Some(&position);
        let thread = queue.thread.get_or_insert_with(|| {
            let queue = shared.clone();
            let builder = thread::Builder::new().name("paceline-timer".into());
            builder
                .spawn(move || run_timer_thread(&queue))
                .expect("cannot start the timer thread")
                .thread()
                .clone()
        });
        if is_first {
            thread.unpark();
        }
        drop(queue);
        self.registration = Some((shared, position.1));
        Poll::Pending
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.unregister();
    }
}

fn run_timer_thread(queue: &Mutex<TimerQueue>) {
    loop {
        let now = Instant::now();
        let mut queue = lock(queue);
        let (due, idle_time) = match queue.wakers.first_entry() {
            Some(first) if first.key().0 <= now => (Some(first.remove()), Duration::ZERO),
            Some(first) => (None, first.key().0 - now),
            None => (None, Duration::from_secs(3600)),
        };
        drop(queue);
        match due {
            Some(waker) => waker.wake(),
            None => thread::park_timeout(idle_time),
        }
    }
}
