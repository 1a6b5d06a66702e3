//! Threads for blocking `limit_for` callbacks. A forked child starts its own.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::fork::PerProcess;
use super::sync::lock;

const MAX_THREADS: usize = 256;
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
struct ThreadPool {
    state: Mutex<PoolState>,
    has_jobs: Condvar,
}

#[derive(Default)]
struct PoolState {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    thread_count: usize,
    idle_count: usize,
}

static POOL: PerProcess<ThreadPool> = PerProcess::new();

pub(crate) fn spawn_blocking(job: impl FnOnce() + Send + 'static) {
    let pool = POOL.get(ThreadPool::default);
    let mut state = lock(&pool.state);
    state.jobs.push_back(Box::new(job));
    pool.has_jobs.notify_one();
    if state.jobs.len() > state.idle_count && state.thread_count < MAX_THREADS {
        let (builder, pool) =
            (std::thread::Builder::new().name("paceline-lookup".into()), pool.clone());
        // If no thread can start, the job stays queued and its caller times out.
        state.thread_count += usize::from(builder.spawn(move || run_jobs(&pool)).is_ok());
    }
}

fn run_jobs(pool: &ThreadPool) {
    loop {
        let mut state = lock(&pool.state);
        state.idle_count += 1;
        let waited =
            pool.has_jobs.wait_timeout_while(state, IDLE_TIMEOUT, |state| state.jobs.is_empty());
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.idle_count -= 1;
        let Some(job) = state.jobs.pop_front() else {
            state.thread_count -= 1;
            return;
        };
        drop(state);
        let _ = catch_unwind(AssertUnwindSafe(job));
    }
}
