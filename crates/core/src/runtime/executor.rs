//! Runs the core's futures on a binding's event loop, in batches.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};

use ahash::AHashMap;
use parking_lot::Mutex;

use super::reactor::EventLoopIo;

/// Identifies a pending task. It is below 2^53.
pub type TaskId = u64;

/// The result of a future's first poll.
pub enum SpawnResult<T> {
    /// It finished at once.
    Done(T),
    /// [`Executor::run`] will return its result.
    Pending(TaskId),
}

/// The pending calls of one event loop. No lock is held while a future is polled or dropped.
pub struct Executor<T> {
    table: Mutex<Table<T>>,
    ready_queue: Arc<ReadyQueue>,
    io: OnceLock<EventLoopIo>,
}

struct Table<T> {
    /// A task is `None` while it is being polled.
    tasks: AHashMap<TaskId, Option<Task<T>>>,
    last_id: TaskId,
}

struct Task<T> {
    future: Pin<Box<dyn Future<Output = T> + Send>>,
    waker: Waker,
}

struct ReadyQueue {
    state: Mutex<ReadyState>,
    signal: Box<dyn Fn() + Send + Sync>,
}

#[derive(Default)]
struct ReadyState {
    ids: Vec<TaskId>,
    /// Whether a run will take `ids` without a further signal.
    is_run_pending: bool,
}

struct TaskWaker(TaskId, Arc<ReadyQueue>);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        let mut state = self.1.state.lock();
        state.ids.push(self.0);
        let was_run_pending = std::mem::replace(&mut state.is_run_pending, true);
        drop(state);
        if !was_run_pending {
            (self.1.signal)();
        }
    }
}

impl<T> Executor<T> {
    /// `signal` is called, from any thread, when [`run`](Self::run) has work: once between runs.
    pub fn new(signal: impl Fn() + Send + Sync + 'static) -> Self {
        let ready_queue =
            Arc::new(ReadyQueue { state: Mutex::default(), signal: Box::new(signal) });
        Self {
            table: Mutex::new(Table { tasks: AHashMap::new(), last_id: 0 }),
            ready_queue,
            io: OnceLock::new(),
        }
    }

    /// Makes the event loop perform its calls' Redis I/O, which saves two context switches a call.
    /// The loop must then follow [`get_io_descriptor`](Self::get_io_descriptor).
    pub fn enable_io(&self) {
        self.io.get_or_init(EventLoopIo::new);
    }

    /// The descriptor that the loop must watch, calling [`run`](Self::run) whenever it is readable.
    /// Check it after each `spawn` and `run`; `None` means to stop watching.
    pub fn get_io_descriptor(&self) -> Option<i32> {
        self.io.get()?.get_descriptor()
    }

    /// Polls `future` once, and keeps it if it is not done.
    pub fn spawn(&self, future: impl Future<Output = T> + Send + 'static) -> SpawnResult<T> {
        let mut table = self.table.lock();
        table.last_id += 1;
        let id = table.last_id;
        table.tasks.insert(id, None);
        drop(table);
        let waker = Arc::new(TaskWaker(id, self.ready_queue.clone())).into();
        self.poll(id, Task { future: Box::pin(future), waker })
            .map_or(SpawnResult::Pending(id), SpawnResult::Done)
    }

    /// Polls the tasks woken since the last run, and returns those that finished.
    pub fn run(&self) -> Vec<(TaskId, T)> {
        if let Some(io) = self.io.get() {
            self.ready_queue.state.lock().is_run_pending = true;
            io.run_ready();
        }
        let ready_queue = std::mem::take(&mut *self.ready_queue.state.lock()).ids;
        let mut finished = Vec::with_capacity(ready_queue.len());
        for id in ready_queue {
            let task = self.table.lock().tasks.get_mut(&id).and_then(Option::take);
            finished.extend(task.and_then(|task| self.poll(id, task)).map(|result| (id, result)));
        }
        finished
    }

    fn poll(&self, id: TaskId, mut task: Task<T>) -> Option<T> {
        let mut poll_future = || task.future.as_mut().poll(&mut Context::from_waker(&task.waker));
        let poll_result = match self.io.get() {
            Some(io) => io.enter(poll_future),
            None => poll_future(),
        };
        let mut table = self.table.lock();
        if let Poll::Ready(result) = poll_result {
            table.tasks.remove(&id);
            return Some(result);
        }
        if let Some(slot) = table.tasks.get_mut(&id) {
            *slot = Some(task);
        }
        None
    }

    /// Drops a task's future, which cancels its call.
    pub fn cancel(&self, id: TaskId) {
        let _task = self.table.lock().tasks.remove(&id);
    }

    /// How many tasks are pending.
    pub fn len(&self) -> usize {
        self.table.lock().tasks.len()
    }

    /// Whether no task is pending.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}
