//! One thread for background tasks: sweeping, policy reloading, lease expiry and closing stores.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::fork::{self, ForkStage};
use super::log::{Level, log};
use super::sync::lock;

struct PeriodicTask {
    interval: Duration,
    run: Box<dyn FnMut() -> bool + Send>,
}

struct Scheduler {
    /// By due time and sequence number.
    tasks: BTreeMap<(Instant, u64), PeriodicTask>,
    last_sequence: u64,
    thread: Option<Thread>,
}

static SCHEDULER: Mutex<Scheduler> =
    Mutex::new(Scheduler { tasks: BTreeMap::new(), last_sequence: 0, thread: None });
/// Held while a task runs, so that `fork` never copies a lock that the task holds.
static RUNNING_TASK: Mutex<()> = Mutex::new(());
/// The fork generation in which the thread was started.
static THREAD_GENERATION: AtomicU64 = AtomicU64::new(0);

/// Calls `run` every `interval` until it returns false. A forked child inherits the task, and
/// resumes it on the next call of [`ensure_started`].
pub(crate) fn schedule_periodic(interval: Duration, run: impl FnMut() -> bool + Send + 'static) {
    ensure_started();
    enqueue_task(Instant::now() + interval, PeriodicTask { interval, run: Box::new(run) });
}

/// Calls `run` once after `delay`, in this process only.
pub(crate) fn schedule_once(delay: Duration, run: impl FnOnce() + Send + 'static) {
    let (generation, mut run) = (fork::generation(), Some(run));
    schedule_periodic(delay, move || {
        run.take().filter(|_| generation == fork::generation()).into_iter().for_each(|run| run());
        false
    });
}

fn enqueue_task(due_at: Instant, task: PeriodicTask) {
    let mut scheduler = lock(&SCHEDULER);
    scheduler.last_sequence += 1;
    let position = (due_at, scheduler.last_sequence);
    scheduler.tasks.insert(position, task);
    if scheduler.tasks.keys().next() == Some(&position) {
        scheduler.thread.iter().for_each(Thread::unpark);
    }
}

#[inline]
pub(crate) fn ensure_started() {
    if THREAD_GENERATION.load(Ordering::Relaxed) != fork::generation() {
        start_thread();
    }
}

#[cold]
fn start_thread() {
    fork::register_fork_hook(ForkStage::RunningTask, || Box::new(lock(&RUNNING_TASK)));
    fork::register_fork_hook(ForkStage::TaskQueue, || Box::new(lock(&SCHEDULER)));
    if THREAD_GENERATION.swap(fork::generation(), Ordering::Relaxed) == fork::generation() {
        return;
    }
    match thread::Builder::new().name("paceline-sched".into()).spawn(run_tasks) {
        Ok(handle) => lock(&SCHEDULER).thread.insert(handle.thread().clone()).unpark(),
        Err(error) => log(Level::Warning, &format!("cannot start the scheduler thread: {error}")),
    }
}

fn run_tasks() {
    loop {
        let running = lock(&RUNNING_TASK);
        let mut scheduler = lock(&SCHEDULER);
        let now = Instant::now();
        match scheduler.tasks.first_entry() {
            Some(first) if first.key().0 <= now => {
                let mut task = first.remove();
                drop(scheduler);
                if (task.run)() {
                    // A slow task runs less often, so that it takes at most 5% of a core.
                    enqueue_task(now + task.interval.max(now.elapsed() * 20), task);
                }
            }
            first => {
                let idle_time =
                    first.map_or(Duration::from_secs(3600), |first| first.key().0 - now);
                drop((running, scheduler));
                thread::park_timeout(idle_time);
            }
        }
    }
}
