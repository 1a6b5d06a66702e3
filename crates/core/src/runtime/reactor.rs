//! The process's socket poller. One thread at a time drives it, whichever saves context switches:
//! a blocking caller, a binding's event loop that watches the poller's descriptor, or the reactor's
//! own thread. That thread also takes a turn every [`TICK`] while any task is busy, so replies are
//! read and deadlines are kept while an event loop is blocked.

use std::cell::Cell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use ahash::AHashMap;
use mio::{Events, Poll, Registry, Token};

use super::fork::PerProcess;
use super::log::{Level, log};
use super::sync::lock;

/// The interval at which busy tasks check their deadlines.
const TICK: Duration = Duration::from_millis(10);
/// The thread ticks this many more times once idle, so that the next call need not wake it.
const IDLE_TICK_COUNT: u32 = 100;
/// After this long, sockets are polled before a write, to detect a connection that was closed.
const MAX_POLL_AGE: Duration = Duration::from_micros(50);
/// The most calls of an event loop that accumulate before they are sent.
const MAX_UNSENT_CALLS: usize = 128;
const TOKENS_PER_TASK: usize = 4096;
const WAKER_TOKEN: Token = Token(0);

/// Identifies an [`IoTask`]. It is never zero.
pub(crate) type IoTaskId = usize;

/// A state machine that owns non-blocking sockets.
pub(crate) trait IoTask: Send {
    /// Called when the task is scheduled, when one of its sockets is ready, and on ticks. It must
    /// not block.
    fn run(&mut self, context: &IoContext<'_>) -> TaskStatus;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TaskStatus {
    Idle,
    /// The task needs ticks.
    Busy,
    Finished,
}

pub(crate) struct IoContext<'a> {
    pub registry: &'a Registry,
    /// Set on a tick. The sockets were polled after this instant, so a reply that arrived before
    /// it has been reported.
    pub tick_time: Option<Instant>,
    reactor: &'a Arc<Reactor>,
    task_id: IoTaskId,
    events: &'a Events,
    last_token: &'a Cell<usize>,
}

impl IoContext<'_> {
    /// A token whose events run this task.
    pub fn create_token(&self) -> Token {
        self.last_token.set((self.last_token.get() + 1) % TOKENS_PER_TASK);
        Token(self.task_id * TOKENS_PER_TASK + self.last_token.get())
    }

    pub fn get_events(&self, token: Token) -> impl Iterator<Item = &mio::event::Event> {
        self.events.iter().filter(move |event| event.token() == token)
    }

    /// Runs `work` on a new thread, and this task when the result is ready. The channel
    /// disconnects if `work` panics.
    pub fn spawn_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<mpsc::Receiver<T>> {
        let (sender, receiver) = mpsc::channel();
        let (reactor, task_id) = (self.reactor.clone(), self.task_id);
        std::thread::Builder::new().name("paceline-conn".into()).spawn(move || {
            if sender.send(work()).is_ok() {
                reactor.wake_task(task_id);
            }
        })?;
        Ok(receiver)
    }
}

pub(crate) struct Reactor {
    state: Mutex<State>,
    thread_wakeup: Condvar,
    waker: mio::Waker,
    /// The pending calls whose I/O is left to the reactor's thread.
    thread_call_count: Arc<AtomicUsize>,
    /// The pending calls of the event loop `loop_id`.
    loop_call_count: Arc<AtomicUsize>,
    /// The event loop that watches the descriptor, or zero. With several, each reply would wake all.
    loop_id: AtomicU64,
    /// `loop_call_count` at the start of the event loop's last turn.
    loop_concurrency: AtomicUsize,
    /// The epoll descriptor. On other systems, event loops leave their I/O to the thread.
    #[cfg_attr(not(feature = "bindings"), allow(dead_code))]
    descriptor: Option<i32>,
}

struct State {
    /// `None` while a thread is driving.
    poller: Option<Box<Poller>>,
    new_tasks: Vec<(IoTaskId, Box<dyn IoTask>)>,
    scheduled_ids: Vec<IoTaskId>,
    last_task_id: IoTaskId,
    task_count: usize,
    has_busy_tasks: bool,
    /// Whether the driver is blocked in `poll` and has not been woken.
    is_polling: bool,
    /// Whether `scheduled_ids` must not wait for the next tick.
    is_turn_requested: bool,
    unsent_call_count: usize,
    thread_state: ThreadState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ThreadState {
    Stopped,
    Parked,
    Ticking,
    Running,
}

struct Poller {
    poll: Poll,
    events: Events,
    tasks: AHashMap<IoTaskId, Box<dyn IoTask>>,
    runnable_ids: Vec<IoTaskId>,
    busy_ids: Vec<IoTaskId>,
    last_token: Cell<usize>,
    polled_at: Instant,
    next_tick_at: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TurnMode {
    /// Runs the scheduled tasks, and polls only if the last poll is older than `MAX_POLL_AGE`.
    Flush,
    /// Also polls, without blocking.
    Poll,
    /// Like `Flush` if a task is scheduled; otherwise blocks for up to a tick.
    Block,
}

/// Counts a pending call until it is dropped. Drop it on the driving thread when the call
/// completes, so that the driver knows when to stop.
pub(crate) struct CallGuard(Arc<AtomicUsize>);

impl Drop for CallGuard {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Who is responsible for the I/O of a call that does not block its thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IoOwner {
    Thread,
    EventLoop,
}

static REACTOR: PerProcess<Reactor> = PerProcess::new();

thread_local! {
    /// The event loop on whose behalf this thread is polling a future, or zero.
    static CURRENT_LOOP_ID: Cell<u64> = const { Cell::new(0) };
}

impl Reactor {
    pub fn get() -> io::Result<Arc<Self>> {
        REACTOR.try_get(Self::new)
    }

    fn new() -> io::Result<Self> {
        let poll = Poll::new()?;
        let waker = mio::Waker::new(poll.registry(), WAKER_TOKEN)?;
        #[cfg(target_os = "linux")]
        let descriptor = Some(std::os::fd::AsRawFd::as_raw_fd(&poll));
        #[cfg(not(target_os = "linux"))]
        let descriptor = None;
        let poller = Poller {
            poll,
            events: Events::with_capacity(256),
            tasks: AHashMap::new(),
            runnable_ids: Vec::new(),
            busy_ids: Vec::new(),
            last_token: Cell::new(0),
            polled_at: Instant::now(),
            next_tick_at: Instant::now(),
        };
        let state = State {
            poller: Some(Box::new(poller)),
            new_tasks: Vec::new(),
            scheduled_ids: Vec::new(),
            last_task_id: 0,
            task_count: 0,
            has_busy_tasks: false,
            is_polling: false,
            is_turn_requested: false,
            unsent_call_count: 0,
            thread_state: ThreadState::Stopped,
        };
        Ok(Self {
            state: Mutex::new(state),
            thread_wakeup: Condvar::new(),
            waker,
            thread_call_count: Arc::default(),
            loop_call_count: Arc::default(),
            loop_id: AtomicU64::new(0),
            loop_concurrency: AtomicUsize::new(0),
            descriptor,
        })
    }

    /// `task` first runs when it is scheduled.
    pub fn add_task(&self, task: Box<dyn IoTask>) -> IoTaskId {
        let mut state = lock(&self.state);
        let id = state.last_task_id % (usize::MAX / TOKENS_PER_TASK - 1) + 1;
        state.last_task_id = id;
        state.task_count += 1;
        state.new_tasks.push((id, task));
        id
    }

    /// Counts a call, and assigns it to the current event loop unless another is using the poller.
    pub fn register_call(&self) -> (IoOwner, CallGuard) {
        let loop_id = CURRENT_LOOP_ID.get();
        let owns_poller = loop_id != 0
            && self.descriptor.is_some()
            && (self.loop_id.load(Ordering::Relaxed) == loop_id
                || self.loop_call_count.load(Ordering::Relaxed) == 0);
        let (owner, call_count) = if owns_poller {
            self.loop_id.store(loop_id, Ordering::Relaxed);
            (IoOwner::EventLoop, &self.loop_call_count)
        } else {
            (IoOwner::Thread, &self.thread_call_count)
        };
        call_count.fetch_add(1, Ordering::Relaxed);
        (owner, CallGuard(call_count.clone()))
    }

    /// Schedules the task that has just received a call. Fails if the thread cannot be started.
    pub fn schedule(self: &Arc<Self>, task_id: IoTaskId, owner: IoOwner) -> io::Result<()> {
        let mut state = self.mark_scheduled(task_id);
        let has_other_thread_calls = self.thread_call_count.load(Ordering::Relaxed) > 1;
        if state.poller.is_none() || owner == IoOwner::Thread && has_other_thread_calls {
            return self.request_turn(state);
        }
        if owner == IoOwner::Thread {
            // The caller sends a lone call, so that the thread wakes while the server works.
            if state.thread_state == ThreadState::Stopped {
                self.wake_thread(&mut state)?;
            }
            self.flush(state);
            return Ok(());
        }
        self.start_ticking(&mut state)?;
        // Sending half of the concurrent calls at a time lets the server work on one half while
        // the event loop handles the other.
        let concurrency = (self.loop_call_count.load(Ordering::Relaxed))
            .max(self.loop_concurrency.load(Ordering::Relaxed));
        state.unsent_call_count += 1;
        if state.unsent_call_count >= (concurrency / 2).min(MAX_UNSENT_CALLS) {
            self.flush(state);
        } else if state.unsent_call_count == 1 {
            // Makes the descriptor readable, so that the loop's next iteration sends the rest.
            drop(state);
            self.waker.wake()?;
        }
        Ok(())
    }

    /// Runs the task soon, on whichever thread is available.
    pub fn wake_task(self: &Arc<Self>, task_id: IoTaskId) {
        log_thread_failure(self.request_turn(self.mark_scheduled(task_id)));
    }

    fn mark_scheduled(&self, task_id: IoTaskId) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        if state.scheduled_ids.last() != Some(&task_id) {
            state.scheduled_ids.push(task_id);
        }
        state
    }

    fn flush(self: &Arc<Self>, state: MutexGuard<'_, State>) {
        if let Some(mut driver) = self.take_driver(state) {
            driver.run(TurnMode::Flush);
        }
    }

    /// Returns `None` if another thread is driving.
    pub fn try_drive(self: &Arc<Self>) -> Option<Driver<'_>> {
        self.take_driver(lock(&self.state))
    }

    fn take_driver(self: &Arc<Self>, mut state: MutexGuard<'_, State>) -> Option<Driver<'_>> {
        state.poller.take().map(|poller| Driver { reactor: self, poller: Some(poller) })
    }

    fn request_turn(self: &Arc<Self>, mut state: MutexGuard<'_, State>) -> io::Result<()> {
        state.is_turn_requested = true;
        if state.poller.is_some() || state.thread_state == ThreadState::Stopped {
            self.wake_thread(&mut state)?;
        }
        if std::mem::take(&mut state.is_polling) {
            drop(state);
            self.waker.wake()?;
        }
        Ok(())
    }

    fn start_ticking(self: &Arc<Self>, state: &mut State) -> io::Result<()> {
        match state.thread_state {
            ThreadState::Ticking | ThreadState::Running => Ok(()),
            ThreadState::Stopped | ThreadState::Parked => self.wake_thread(state),
        }
    }

    fn wake_thread(self: &Arc<Self>, state: &mut State) -> io::Result<()> {
        match state.thread_state {
            ThreadState::Running => {}
            ThreadState::Parked | ThreadState::Ticking => self.thread_wakeup.notify_one(),
            ThreadState::Stopped => {
                let reactor = self.clone();
                let builder = std::thread::Builder::new().name("paceline-redis".into());
                builder.spawn(move || reactor.run_thread())?;
            }
        }
        state.thread_state = ThreadState::Running;
        Ok(())
    }

    fn has_thread_calls(&self) -> bool {
        self.thread_call_count.load(Ordering::Relaxed) > 0
    }

    /// Exits when the last task has finished.
    fn run_thread(self: Arc<Self>) {
        let (mut idle_tick_count, mut is_tick_due) = (0, false);
        let mut state = lock(&self.state);
        while state.task_count > 0 {
            state.thread_state = ThreadState::Running;
            let is_urgent = state.is_turn_requested || self.has_thread_calls();
            let has_work = is_urgent || state.has_busy_tasks || !state.scheduled_ids.is_empty();
            idle_tick_count = if has_work { 0 } else { idle_tick_count + 1 };
            if state.poller.is_some() && (is_urgent || has_work && is_tick_due) {
                if let Some(mut driver) = self.take_driver(state) {
                    driver.run(if is_tick_due { TurnMode::Poll } else { TurnMode::Flush });
                    while self.has_thread_calls() {
                        driver.run(TurnMode::Block);
                    }
                }
                (state, is_tick_due) = (lock(&self.state), false);
            } else if idle_tick_count < IDLE_TICK_COUNT {
                state.thread_state = ThreadState::Ticking;
                let wakeup = self.thread_wakeup.wait_timeout(state, TICK);
                let (guard, wait_result) = wakeup.unwrap_or_else(PoisonError::into_inner);
                (state, is_tick_due) = (guard, wait_result.timed_out());
            } else {
                state.thread_state = ThreadState::Parked;
                state = self.thread_wakeup.wait(state).unwrap_or_else(PoisonError::into_inner);
                idle_tick_count = 0;
            }
        }
        state.thread_state = ThreadState::Stopped;
    }
}

fn log_thread_failure(result: io::Result<()>) {
    if let Err(error) = result {
        log(Level::Warning, &format!("cannot start the Redis I/O thread: {error}"));
    }
}

/// The exclusive right to run the reactor. Dropping it passes remaining work to the thread.
pub(crate) struct Driver<'a> {
    reactor: &'a Arc<Reactor>,
    /// `None` only during `drop`.
    poller: Option<Box<Poller>>,
}

impl Driver<'_> {
    /// Runs the task, and then every task as it becomes ready, until `get_result` returns a value.
    pub fn run_until<T>(
        mut self,
        task_id: IoTaskId,
        mut get_result: impl FnMut() -> Option<T>,
    ) -> T {
        self.poller.iter_mut().for_each(|poller| poller.runnable_ids.push(task_id));
        loop {
            self.run(TurnMode::Block);
            if let Some(result) = get_result() {
                return result;
            }
        }
    }

    fn run(&mut self, mode: TurnMode) {
        let Some(poller) = &mut self.poller else { return };
        let mut state = lock(&self.reactor.state);
        poller.tasks.extend(state.new_tasks.drain(..));
        poller.runnable_ids.append(&mut state.scheduled_ids);
        let blocks = mode == TurnMode::Block && poller.runnable_ids.is_empty();
        (state.is_polling, state.is_turn_requested, state.unsent_call_count) = (blocks, false, 0);
        drop(state);

        let now = Instant::now();
        poller.events.clear();
        let mut tick_time = None;
        if blocks || mode == TurnMode::Poll || now - poller.polled_at > MAX_POLL_AGE {
            let timeout = if blocks { TICK } else { Duration::ZERO };
            // The only error that a valid poller returns is `EINTR`, which is an empty turn.
            let is_polled = poller.poll.poll(&mut poller.events, Some(timeout)).is_ok();
            poller.polled_at = if blocks { Instant::now() } else { now };
            tick_time = Some(now).filter(|now| is_polled && *now >= poller.next_tick_at);
        }
        let finished_count = poller.run_tasks(self.reactor, tick_time);
        if finished_count > 0 {
            lock(&self.reactor.state).task_count -= finished_count;
        }
    }
}

impl Drop for Driver<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.reactor.state);
        state.poller = self.poller.take();
        state.has_busy_tasks = state.poller.iter().any(|poller| !poller.busy_ids.is_empty());
        state.is_polling = false;
        let must_exit = state.task_count == 0 && state.thread_state != ThreadState::Stopped;
        let result = if state.is_turn_requested || self.reactor.has_thread_calls() || must_exit {
            self.reactor.wake_thread(&mut state)
        } else if state.has_busy_tasks {
            self.reactor.start_ticking(&mut state)
        } else {
            Ok(())
        };
        drop(state);
        log_thread_failure(result);
    }
}

impl Poller {
    /// Returns the number of tasks that finished.
    fn run_tasks(&mut self, reactor: &Arc<Reactor>, tick_time: Option<Instant>) -> usize {
        self.runnable_ids.extend(self.events.iter().map(|event| event.token().0 / TOKENS_PER_TASK));
        if let Some(now) = tick_time {
            self.next_tick_at = now + TICK;
            self.runnable_ids.extend(&self.busy_ids);
        }
        self.runnable_ids.sort_unstable();
        self.runnable_ids.dedup();
        let task_count = self.tasks.len();
        for task_id in self.runnable_ids.drain(..) {
            let Some(task) = self.tasks.get_mut(&task_id) else { continue };
            let (registry, events, last_token) =
                (self.poll.registry(), &self.events, &self.last_token);
            let context = IoContext { registry, tick_time, reactor, task_id, events, last_token };
            // Dropping a task that panicked fails its calls, and leaves the other tasks running.
            let status = catch_unwind(AssertUnwindSafe(|| task.run(&context)));
            let status = status.unwrap_or(TaskStatus::Finished);
            self.busy_ids.retain(|id| *id != task_id);
            match status {
                TaskStatus::Idle => {}
                TaskStatus::Busy => self.busy_ids.push(task_id),
                TaskStatus::Finished => drop(self.tasks.remove(&task_id)),
            }
        }
        task_count - self.tasks.len()
    }
}

/// An event loop that performs the I/O of the calls started on it.
#[cfg(feature = "bindings")]
pub(crate) struct EventLoopIo {
    id: u64,
}

#[cfg(feature = "bindings")]
impl EventLoopIo {
    pub fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed) }
    }

    /// Assigns the calls that `poll_future` starts to this event loop.
    pub fn enter<T>(&self, poll_future: impl FnOnce() -> T) -> T {
        struct RestoreLoopId(u64);
        impl Drop for RestoreLoopId {
            fn drop(&mut self) {
                CURRENT_LOOP_ID.set(self.0);
            }
        }
        let _guard = RestoreLoopId(CURRENT_LOOP_ID.replace(self.id));
        poll_future()
    }

    fn owns(&self, reactor: &Reactor) -> bool {
        reactor.loop_id.load(Ordering::Relaxed) == self.id
    }

    /// The descriptor to watch for readability, while this loop owns the poller.
    pub fn get_descriptor(&self) -> Option<i32> {
        REACTOR.with_current(|reactor| reactor.descriptor.filter(|_| self.owns(reactor)))?
    }

    /// Sends the scheduled calls and reads the available replies, without blocking.
    pub fn run_ready(&self) {
        let Some(reactor) = REACTOR.current().filter(|reactor| self.owns(reactor)) else { return };
        let call_count = reactor.loop_call_count.load(Ordering::Relaxed);
        reactor.loop_concurrency.store(call_count, Ordering::Relaxed);
        if call_count == 0 {
            // The event is another thread's, so stop watching until the loop's next call.
            let _ =
                reactor.loop_id.compare_exchange(self.id, 0, Ordering::Relaxed, Ordering::Relaxed);
        } else if let Some(mut driver) = reactor.try_drive() {
            driver.run(TurnMode::Poll);
        }
    }
}
