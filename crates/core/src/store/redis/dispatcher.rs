//! The I/O task of one store: routes jobs to nodes and enforces their deadlines.

use std::mem::{swap, take};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::config::{Address, Config, DeploymentMode};
use super::discovery::Discovery;
use super::error::RedisError;
use super::health::HealthTracker;
use super::job::Job;
use super::keys::compute_slot;
use super::node::{Node, ReturnedJobs};
use crate::runtime::reactor::{IoContext, IoTask, IoTaskId, TaskStatus};
use crate::runtime::sync::lock;

const MAX_QUEUED_JOBS: usize = 250_000;

/// The state that callers share with the dispatcher.
#[derive(Default)]
pub(super) struct Inbox {
    pub jobs: Vec<Job>,
    /// `None` while no dispatcher is running.
    pub task_id: Option<IoTaskId>,
    /// Set to make the dispatcher finish once it has no jobs.
    pub is_closed: bool,
}

pub(super) struct Dispatcher {
    config: Arc<Config>,
    /// `None` once the dispatcher has finished.
    inbox: Option<Arc<Mutex<Inbox>>>,
    /// Swapped with the inbox's list, so that both keep their capacity.
    new_jobs: Vec<Job>,
    nodes: Vec<Node>,
    returned: ReturnedJobs,
    /// Jobs that wait for a topology refresh.
    unrouted: Vec<Job>,
    discovery: Discovery,
    queue_health: HealthTracker,
}

impl IoTask for Dispatcher {
    fn run(&mut self, context: &IoContext<'_>) -> TaskStatus {
        self.nodes.iter_mut().for_each(|node| node.receive(context, &mut self.returned));
        if let Some(now) = context.tick_time {
            self.check_deadlines(now);
        }
        let is_closed = self.accept_jobs();
        loop {
            self.nodes.iter_mut().for_each(|node| node.send(context, &mut self.returned));
            if !(self.handle_returned_jobs() | self.poll_discovery(context)) {
                break;
            }
        }
        let has_waiting_jobs = !self.returned.deferred.is_empty() || !self.unrouted.is_empty();
        if is_closed
            && !has_waiting_jobs
            && !self.nodes.iter().any(Node::has_jobs)
            && self.try_finish()
        {
            return TaskStatus::Finished;
        }
        let is_busy = has_waiting_jobs
            || self.nodes.iter().any(Node::needs_ticks)
            || self.discovery.needs_ticks()
            || self.queue_health.is_recovering();
        if is_busy { TaskStatus::Busy } else { TaskStatus::Idle }
    }
}

/// After a panic, fails the jobs in the inbox and lets the next call start another dispatcher.
impl Drop for Dispatcher {
    fn drop(&mut self) {
        let _jobs = self.inbox.as_ref().map(|inbox| {
            let mut inbox = lock(inbox);
            inbox.task_id = None;
            take(&mut inbox.jobs)
        });
    }
}

impl Dispatcher {
    pub fn new(config: Arc<Config>, inbox: Arc<Mutex<Inbox>>) -> Self {
        Self {
            inbox: Some(inbox),
            new_jobs: Vec::new(),
            nodes: Vec::new(),
            returned: ReturnedJobs::default(),
            unrouted: Vec::new(),
            discovery: Discovery::new(config.clone()),
            queue_health: HealthTracker::new(&config, Some("queue")),
            config,
        }
    }

    /// Detaches from the inbox, unless a job has arrived.
    fn try_finish(&mut self) -> bool {
        let detach = |inbox: &mut Arc<Mutex<Inbox>>| {
            let mut inbox = lock(inbox);
            inbox.jobs.is_empty() && inbox.task_id.take().is_some()
        };
        self.inbox.take_if(detach).is_some()
    }

    /// Routes the jobs in the inbox. Returns whether the store is closed.
    fn accept_jobs(&mut self) -> bool {
        let mut jobs = take(&mut self.new_jobs);
        let is_closed = self.inbox.as_ref().is_none_or(|inbox| {
            let mut inbox = lock(inbox);
            swap(&mut inbox.jobs, &mut jobs);
            inbox.is_closed
        });
        if !jobs.is_empty() {
            self.discovery.record_traffic();
            let queued_count = self.nodes.iter().map(|node| node.queue.len()).sum::<usize>()
                + self.returned.deferred.len()
                + self.unrouted.len();
            let available = MAX_QUEUED_JOBS.saturating_sub(queued_count);
            if jobs.len() > available {
                let error = self
                    .queue_health
                    .record_partial_failure(RedisError::QueueFull(MAX_QUEUED_JOBS));
                jobs.drain(available..).for_each(|mut job| job.fail(&error));
            } else {
                self.queue_health.record_success();
            }
            jobs.drain(..).for_each(|job| self.route(job));
        }
        self.new_jobs = jobs;
        is_closed
    }

    fn route(&mut self, job: Job) {
        let is_cluster = self.config.mode == DeploymentMode::Cluster;
        let slot = if is_cluster { compute_slot(job.request.get_first_key()) } else { 0 };
        match (self.discovery.topology.get_master(slot), self.discovery.health.error()) {
            (Some(master), _) => {
                get_or_insert_node(&mut self.nodes, master, &self.config)
                    .push(job, &mut self.returned);
            }
            (None, Some(error)) => self.returned.unreachable.push((job, error.clone())),
            (None, None) => {
                self.returned.needs_topology_refresh |= self.unrouted.is_empty();
                self.unrouted.push(job);
            }
        }
    }

    /// Returns whether a job was queued on a node.
    fn handle_returned_jobs(&mut self) -> bool {
        let redirected = take(&mut self.returned.redirected);
        let has_redirected = !redirected.is_empty();
        for (job, address) in redirected {
            get_or_insert_node(&mut self.nodes, &address, &self.config)
                .push(job, &mut self.returned);
        }
        if take(&mut self.returned.needs_topology_refresh) || !self.returned.unreachable.is_empty()
        {
            self.discovery.request_refresh();
            let may_wait = self.discovery.may_wait_for_refresh();
            for (mut job, error) in take(&mut self.returned.unreachable) {
                if may_wait { self.unrouted.push(job) } else { job.fail(&error) }
            }
        }
        has_redirected
    }

    /// Returns whether a refresh has finished, after which the waiting jobs are routed again.
    fn poll_discovery(&mut self, context: &IoContext<'_>) -> bool {
        if !self.discovery.poll(context) {
            return false;
        }
        self.nodes.retain_mut(|node| {
            if self.discovery.topology.is_master(&node.address) {
                return true;
            }
            self.unrouted.extend(node.queue.take_all().map(|job| Job { is_asking: false, ..job }));
            if !node.has_jobs() {
                node.health.record_replacement();
            }
            node.has_jobs()
        });
        take(&mut self.unrouted).into_iter().for_each(|job| self.route(job));
        true
    }

    fn check_deadlines(&mut self, now: Instant) {
        self.nodes.iter_mut().for_each(|node| node.check_deadlines(now, &mut self.returned));
        self.queue_health.check_recovery();
        self.discovery.health.check_recovery();
        let mut error = None;
        for waiting_jobs in [&mut self.returned.deferred, &mut self.unrouted] {
            for mut job in waiting_jobs.extract_if(.., |job| job.deadline <= now) {
                let cause = RedisError::RoutingTimeout(self.config.timeout);
                job.fail(
                    error
                        .get_or_insert_with(|| self.discovery.health.record_partial_failure(cause)),
                );
                self.returned.needs_topology_refresh = true;
            }
        }
        take(&mut self.returned.deferred).into_iter().for_each(|job| self.route(job));
    }
}

fn get_or_insert_node<'a>(
    nodes: &'a mut Vec<Node>,
    address: &Address,
    config: &Arc<Config>,
) -> &'a mut Node {
    let index = nodes.iter().position(|node| node.address == *address).unwrap_or_else(|| {
        nodes.push(Node::new(address.clone(), config.clone()));
        nodes.len() - 1
    });
    &mut nodes[index]
}
