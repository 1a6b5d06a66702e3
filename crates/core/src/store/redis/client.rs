//! The callers' side of a dispatcher: submits jobs and awaits their completions.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures_channel::oneshot;
use futures_util::FutureExt;

use super::config::Config;
use super::dispatcher::{Dispatcher, Inbox};
use super::error::RedisError;
use super::job::{Completion, Job, Request, build_rollbacks};
use crate::Result;
use crate::runtime::fork;
use crate::runtime::log::{Level, log};
use crate::runtime::reactor::{IoTaskId, Reactor};
use crate::runtime::sync::lock;
use crate::store::operation::IoMode;

/// One process's client of a store. Dropping it closes its connections.
pub(super) struct Client {
    config: Arc<Config>,
    reactor: Arc<Reactor>,
    inbox: Arc<Mutex<Inbox>>,
    fork_generation: u64,
}

/// Rolls back a completion that its caller was cancelled before reading.
struct PendingCall<'a> {
    client: &'a Client,
    receiver: oneshot::Receiver<Completion>,
}

impl Drop for PendingCall<'_> {
    fn drop(&mut self) {
        // A call that a forked child inherited belongs to the parent.
        if self.client.fork_generation == fork::generation() {
            self.receiver.close();
            let completion = self.receiver.try_recv().ok().flatten();
            let rollbacks = completion.map(build_rollbacks).unwrap_or_default();
            rollbacks.into_iter().for_each(|request| self.client.send_detached(request));
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.close();
    }
}

impl Client {
    pub fn new(config: &Arc<Config>) -> Result<Self> {
        let reactor =
            Reactor::get().map_err(|error| config.build_error(RedisError::Runtime(error)))?;
        Ok(Self {
            config: config.clone(),
            reactor,
            inbox: Arc::default(),
            fork_generation: fork::generation(),
        })
    }

    /// Closes the connections once the pending jobs have completed. A later call reconnects.
    pub fn close(&self) {
        if self.fork_generation == fork::generation() {
            let mut inbox = lock(&self.inbox);
            inbox.is_closed = true;
            let task_id = inbox.task_id;
            drop(inbox);
            task_id.into_iter().for_each(|task_id| self.reactor.wake_task(task_id));
        }
    }

    /// Adds `job` to the inbox, and returns the dispatcher's task for the caller to schedule.
    fn enqueue(&self, job: Job) -> IoTaskId {
        let mut inbox = lock(&self.inbox);
        inbox.jobs.push(job);
        *inbox.task_id.get_or_insert_with(|| {
            self.reactor
                .add_task(Box::new(Dispatcher::new(self.config.clone(), self.inbox.clone())))
        })
    }

    fn submit(&self, job: Job) -> Result<()> {
        let (owner, call_guard) = self.reactor.register_call();
        let task_id = self.enqueue(Job { call_guard: Some(call_guard), ..job });
        let scheduled = self.reactor.schedule(task_id, owner);
        scheduled.map_err(|error| self.config.build_error(RedisError::Runtime(error)))
    }

    pub fn send_detached(&self, request: Request) {
        if let Err(error) = self.submit(Job::new(request, Instant::now() + self.config.timeout)) {
            log(Level::Warning, &error.to_string());
        }
    }

    pub async fn call(&self, request: Request, io_mode: IoMode) -> Completion {
        let started_at =
            if let IoMode::AsyncSince(instant) = io_mode { instant } else { Instant::now() };
        let (sender, mut receiver) = oneshot::channel();
        let job =
            Job { caller: Some(sender), ..Job::new(request, started_at + self.config.timeout) };
        let received = if io_mode == IoMode::Blocking
            && let Some(driver) = self.reactor.try_drive()
        {
            driver.run_until(self.enqueue(job), || receiver.try_recv().transpose())
        } else {
            let (mut call, mut unsent_job) = (PendingCall { client: self, receiver }, Some(job));
            // The waker is registered first and the first poll is always pending, so calls
            // complete in the order of their replies.
            std::future::poll_fn(|context| {
                let received = call.receiver.poll_unpin(context);
                unsent_job.take().map(|job| self.submit(job)).transpose()?;
                received.map(Result::Ok)
            })
            .await?
        };
        received.map_err(|_| self.config.build_error(RedisError::TaskPanicked))?
    }
}
