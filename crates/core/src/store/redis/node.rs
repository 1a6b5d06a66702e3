//! One server: sends its jobs, and completes, retries or fails each of them.
//!
//! A job is sent again only when it is certain that Redis did not run it.

use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::config::{Address, Config, DeploymentMode};
use super::connection::{ConnectionEvent, ManagedConnection};
use super::error::{RedisError, ServerError, ServerErrorKind};
use super::health::HealthTracker;
use super::job::{Batch, ClockOffset, Job, Response};
use super::keys::KeyGrouping;
use super::pipeline::PipelinedConnection;
use super::queue::{JobQueue, MAX_PIPELINE_WORK};
use super::resp::Value;
use super::script::ScriptResult;
use super::topology::parse_redirection;
use crate::Error;
use crate::runtime::reactor::IoContext;

/// With this many pipelines in flight, only full ones are sent, so that batches grow with load.
const MAX_PARTIAL_PIPELINES: usize = 2;
const MAX_IN_FLIGHT_WORK: usize = 64 * MAX_PIPELINE_WORK;
/// A reply that takes this long triggers a topology refresh, whatever the timeout is.
const REFRESH_DELAY: Duration = Duration::from_millis(500);
/// How long a connection that timed out stays open for late replies.
const LATE_REPLY_TIMEOUT: Duration = Duration::from_secs(30);

/// The jobs that nodes return to the dispatcher. None of them has run.
#[derive(Default)]
pub(super) struct ReturnedJobs {
    /// Jobs with the server that owns their slot.
    pub redirected: Vec<(Job, Address)>,
    /// Jobs to retry on the next tick.
    pub deferred: Vec<Job>,
    /// Jobs whose server is unreachable, with the cause.
    pub unreachable: Vec<(Job, Error)>,
    pub needs_topology_refresh: bool,
}

pub(super) struct Node {
    pub address: Address,
    pub health: HealthTracker,
    pub queue: JobQueue,
    config: Arc<Config>,
    connection: ManagedConnection,
    /// The last connection that timed out. Its late replies are rolled back.
    timed_out_connection: Option<PipelinedConnection>,
    clock_offset: ClockOffset,
    /// Reused between reads.
    replies: Vec<(Batch, Value)>,
}

impl Node {
    pub fn new(address: Address, config: Arc<Config>) -> Self {
        let component = config.uses_discovery().then(|| format!("{}:{}", address.0, address.1));
        Self {
            health: HealthTracker::new(&config, component.as_deref()),
            queue: JobQueue::default(),
            connection: ManagedConnection::new(config.clone(), address.clone()),
            timed_out_connection: None,
            clock_offset: ClockOffset::default(),
            replies: Vec::new(),
            address,
            config,
        }
    }

    pub fn push(&mut self, job: Job, returned: &mut ReturnedJobs) {
        match self.health.error() {
            Some(error) if self.connection.rejects_calls() => {
                returned.unreachable.push((job, error.clone()))
            }
            _ => self.queue.push(job),
        }
    }

    pub fn has_jobs(&self) -> bool {
        let established = self.connection.established.as_ref();
        !self.queue.is_empty()
            || established.is_some_and(|connection| connection.pipeline_count() > 0)
    }

    pub fn needs_ticks(&self) -> bool {
        self.has_jobs()
            || self.timed_out_connection.is_some()
            || self.connection.is_circuit_open()
            || self.health.is_recovering()
    }

    /// Handles the replies that have arrived.
    pub fn receive(&mut self, context: &IoContext<'_>, returned: &mut ReturnedJobs) {
        self.receive_late_replies(context);
        let Some(connection) = &mut self.connection.established else { return };
        let mut replies = take(&mut self.replies);
        let result = connection.read_replies(context, &mut replies);
        replies.drain(..).for_each(|(batch, reply)| self.handle_reply(batch, reply, returned));
        self.replies = replies;
        if let Err(cause) = result {
            self.handle_disconnection(cause, returned);
        }
    }

    fn receive_late_replies(&mut self, context: &IoContext<'_>) {
        let Some(mut connection) = self.timed_out_connection.take() else { return };
        let mut replies = Vec::new();
        let is_open = connection.read_replies(context, &mut replies).is_ok();
        for (batch, reply) in replies {
            // The time in a late reply is stale, so it must not update `clock_offset`.
            let results = batch.decode(&reply, &mut ClockOffset::default());
            self.complete_batch(batch, results.unwrap_or_default());
        }
        let is_pending =
            |sent_at: Instant| sent_at.elapsed() < self.config.timeout + LATE_REPLY_TIMEOUT;
        if is_open && connection.get_oldest_send_time().is_some_and(is_pending) {
            self.timed_out_connection = Some(connection);
        }
    }

    /// Connects if necessary, and sends the queued jobs that the in-flight bounds allow.
    pub fn send(&mut self, context: &IoContext<'_>, returned: &mut ReturnedJobs) {
        let established = self.connection.established.as_ref();
        if established
            .is_some_and(|connection| connection.is_draining && connection.pipeline_count() == 0)
        {
            self.connection.close();
        }
        match self
            .connection
            .poll(context, self.queue.front().map(|job| job.request.get_first_key()))
        {
            Some(ConnectionEvent::Opened { was_circuit_open: true }) => {
                self.health.record_success()
            }
            Some(ConnectionEvent::Failed(cause)) => {
                let error = self.health.record_failure(cause);
                self.return_queue(&error, returned);
            }
            _ => {}
        }
        if let Err(cause) = self.send_pipelines(context) {
            self.handle_disconnection(cause, returned);
        }
    }

    fn send_pipelines(&mut self, context: &IoContext<'_>) -> Result<(), RedisError> {
        let Some(connection) = &mut self.connection.established else { return Ok(()) };
        connection.write_output(context)?;
        while !self.queue.is_empty() && !connection.is_draining {
            let is_full = self.queue.len() >= MAX_PIPELINE_WORK;
            if connection.get_in_flight_work() >= MAX_IN_FLIGHT_WORK
                || !is_full && connection.pipeline_count() >= MAX_PARTIAL_PIPELINES
            {
                break;
            }
            if is_full {
                // Under overload, the reply to every oldest job would come just after its deadline.
                let margin = (connection.round_trip * 2).min(self.config.timeout / 2);
                let mut error = None;
                for mut job in self.queue.take_expired(Instant::now() + margin) {
                    let cause = RedisError::Overloaded(self.config.timeout);
                    job.fail(
                        error.get_or_insert_with(|| self.health.record_partial_failure(cause)),
                    );
                }
            }
            let (batches, work) =
                self.queue.take_batches(connection.grouping.unwrap_or(KeyGrouping::Key));
            if !batches.is_empty() {
                connection.add_pipeline(batches, work, &self.config.clock, &self.clock_offset);
                connection.write_output(context)?;
            }
        }
        Ok(())
    }

    /// Fails the jobs whose deadline is before `now`, and opens the circuit of an unresponsive server.
    pub fn check_deadlines(&mut self, now: Instant, returned: &mut ReturnedJobs) {
        self.health.check_recovery();
        let sent_at = self
            .connection
            .established
            .as_ref()
            .and_then(PipelinedConnection::get_oldest_send_time);
        let delay = sent_at.or(self.connection.get_connect_start_time()).map(|start| now - start);
        returned.needs_topology_refresh |=
            self.connection.is_circuit_open() || delay >= Some(REFRESH_DELAY);
        let build_cause = || match sent_at {
            Some(_) => RedisError::Timeout(self.config.timeout),
            None => self.config.build_connect_timeout_error(),
        };
        if delay >= Some(self.config.timeout) && !self.connection.is_circuit_open() {
            let error = self.health.record_failure(build_cause());
            if let Some(mut connection) = self.connection.open_circuit() {
                connection.jobs_mut().for_each(|job| job.fail(&error));
                self.timed_out_connection = Some(connection);
            }
            return self.return_queue(&error, returned);
        }
        let mut error = None;
        let mut fail_job = |job: &mut Job| {
            job.fail(
                error.get_or_insert_with(|| self.health.record_partial_failure(build_cause())),
            );
        };
        let in_flight =
            self.connection.established.iter_mut().flat_map(PipelinedConnection::jobs_mut);
        in_flight.filter(|job| job.deadline <= now && job.caller.is_some()).for_each(&mut fail_job);
        self.queue.take_expired(now).for_each(|mut job| fail_job(&mut job));
    }

    fn return_queue(&mut self, error: &Error, returned: &mut ReturnedJobs) {
        returned.unreachable.extend(self.queue.take_all().map(|job| (job, error.clone())));
        returned.needs_topology_refresh = true;
    }

    /// The jobs in flight may or may not have run, so they fail. Closing an idle connection is no error.
    fn handle_disconnection(&mut self, cause: RedisError, returned: &mut ReturnedJobs) {
        if let Some(mut connection) = self.connection.close().filter(|c| c.pipeline_count() > 0) {
            let error = self.health.record_failure(cause);
            connection.jobs_mut().for_each(|job| job.fail(&error));
            returned.needs_topology_refresh = true;
        }
    }

    fn handle_reply(&mut self, batch: Batch, reply: Value, returned: &mut ReturnedJobs) {
        if let Value::Error(error) = reply {
            return self.handle_error_reply(batch, error, returned);
        }
        let Some(results) = batch.decode(&reply, &mut self.clock_offset) else {
            let job_count = batch.0.len();
            return self.fail_batch(batch, RedisError::InvalidScriptReply { job_count });
        };
        self.health.record_success();
        self.complete_batch(batch, results);
    }

    fn complete_batch(&mut self, batch: Batch, results: Vec<ScriptResult<Response>>) {
        for (mut job, result) in batch.0.into_iter().zip(results) {
            match result {
                ScriptResult::Done(response) => {
                    for rollback in job.complete(response) {
                        self.queue
                            .push(Job::new(rollback, Instant::now() + self.config.connect_timeout));
                    }
                }
                ScriptResult::Retry => self.queue.push(job),
                ScriptResult::Failed(cause) => job.fail(&self.health.record_partial_failure(cause)),
            }
        }
    }

    fn handle_error_reply(
        &mut self,
        batch: Batch,
        error: ServerError,
        returned: &mut ReturnedJobs,
    ) {
        use ServerErrorKind::{
            Ask, CrossSlot, MasterDown, Moved, NoAuth, NoScript, ReadOnly, TryAgain,
        };
        let Some(connection) = &mut self.connection.established else { return };
        // A new connection may reach the new master, or authenticate with renewed credentials.
        connection.is_draining |= matches!(error.kind, ReadOnly | MasterDown | NoAuth);
        let target = parse_redirection(&self.address, &error)
            .filter(|_| self.config.mode == DeploymentMode::Cluster);
        match (error.kind, target) {
            (NoScript, _) => {
                connection.forget_scripts();
                batch.0.into_iter().for_each(|job| self.queue.push(job));
            }
            (CrossSlot, _) => {
                // The endpoint has been sharded since the handshake.
                let grouping =
                    connection.grouping.unwrap_or(KeyGrouping::Key).max(KeyGrouping::HashTag);
                connection.grouping = Some(grouping);
                let spans_groups = |job: &Job| {
                    job.request.spans_groups(grouping)
                        || job.get_group(grouping) != batch.0[0].get_group(grouping)
                };
                match batch.0.iter().any(spans_groups) {
                    true => batch.0.into_iter().for_each(|job| self.queue.push(job)),
                    false => self.fail_batch(batch, RedisError::Server(error)),
                }
            }
            (NoAuth, _) if batch.0.iter().all(|job| !job.has_reauthenticated) => {
                batch
                    .0
                    .into_iter()
                    .for_each(|job| self.queue.push(Job { has_reauthenticated: true, ..job }));
            }
            (kind @ (Ask | Moved), Some(target)) => {
                let is_asking = kind == Ask;
                returned.needs_topology_refresh |= !is_asking;
                let redirect =
                    |job| (Job { is_asking, is_unbatchable: is_asking, ..job }, target.clone());
                returned.redirected.extend(batch.0.into_iter().map(redirect));
            }
            (TryAgain, _) => {
                let isolate = |job| Job { is_asking: false, is_unbatchable: true, ..job };
                returned.deferred.extend(batch.0.into_iter().map(isolate));
            }
            // A replica rejects the script's first write, so nothing has changed.
            (ReadOnly | MasterDown, _) if self.config.uses_discovery() => {
                self.health.record_partial_failure(RedisError::Server(error));
                returned.needs_topology_refresh = true;
                returned.deferred.extend(batch.0);
            }
            _ => {
                self.fail_batch(batch, RedisError::Server(error));
                returned.needs_topology_refresh = true;
            }
        }
    }

    fn fail_batch(&mut self, batch: Batch, cause: RedisError) {
        let error = self.health.record_partial_failure(cause);
        batch.0.into_iter().for_each(|mut job| job.fail(&error));
    }
}
