//! The connection to one server, with reconnection and a circuit breaker.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::blocking::BlockingTask;
use super::config::{Address, Config};
use super::error::RedisError;
use super::handshake::{Handshake, perform_handshake};
use super::pipeline::PipelinedConnection;
use crate::runtime::reactor::IoContext;

/// A connection attempt that takes this long to fail opens the circuit.
const SLOW_FAILURE: Duration = Duration::from_millis(100);
/// The delay between connection attempts while the circuit is open.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// The delay before a handshake is repeated because the key grouping is still unknown.
const GROUPING_RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// Failures drain a token bucket, which limits the rate of reconnections that calls can cause.
const FAILURE_COST: Duration = Duration::from_millis(50);
const FAILURE_BUDGET: Duration = Duration::from_millis(500);

pub(super) enum ConnectionEvent {
    Opened { was_circuit_open: bool },
    Failed(RedisError),
}

pub(super) struct ManagedConnection {
    pub established: Option<PipelinedConnection>,
    config: Arc<Config>,
    address: Address,
    /// The key of the latest call that needed a handshake.
    sample_key: String,
    handshake: Option<BlockingTask<Handshake>>,
    last_handshake_at: Instant,
    /// Set while the circuit is open: the time of the next connection attempt.
    retry_at: Option<Instant>,
    budget_full_at: Option<Instant>,
}

impl ManagedConnection {
    pub fn new(config: Arc<Config>, address: Address) -> Self {
        Self {
            established: None,
            config,
            address,
            sample_key: String::new(),
            handshake: None,
            last_handshake_at: Instant::now(),
            retry_at: None,
            budget_full_at: None,
        }
    }

    pub fn get_connect_start_time(&self) -> Option<Instant> {
        self.handshake.as_ref().filter(|_| self.established.is_none()).map(|task| task.started_at)
    }

    pub fn is_circuit_open(&self) -> bool {
        self.retry_at.is_some()
    }

    /// Whether a new call must fail at once instead of waiting for a connection.
    pub fn rejects_calls(&self) -> bool {
        let is_exhausted = |full_at: Instant| full_at > Instant::now() + FAILURE_BUDGET;
        let is_closed = self.established.is_none() && self.handshake.is_none();
        self.is_circuit_open() || is_closed && self.budget_full_at.is_some_and(is_exhausted)
    }

    /// Counts a failure, and returns the connection if there was one.
    pub fn close(&mut self) -> Option<PipelinedConnection> {
        let now = Instant::now();
        self.budget_full_at =
            Some(self.budget_full_at.map_or(now, |at| at.max(now)) + FAILURE_COST);
        self.established.take()
    }

    /// Rejects calls until a connection attempt succeeds. An attempt in progress continues.
    pub fn open_circuit(&mut self) -> Option<PipelinedConnection> {
        self.retry_at = Some(Instant::now());
        self.close()
    }

    /// Starts and finishes handshakes. `queued_key` is the key of the first queued job, if any.
    pub fn poll(
        &mut self,
        context: &IoContext<'_>,
        queued_key: Option<&str>,
    ) -> Option<ConnectionEvent> {
        if self.handshake.is_none() && self.needs_handshake(queued_key.is_some()) {
            self.sample_key = queued_key.unwrap_or(&self.sample_key).to_owned();
            let (config, address, key) =
                (self.config.clone(), self.address.clone(), self.sample_key.clone());
            self.handshake = Some(BlockingTask::spawn(context, move || {
                perform_handshake(&config, &address, &key)
            }));
        }
        let result = self.handshake.as_mut()?.try_take_result(&self.config)?;
        let duration = self.handshake.take()?.started_at.elapsed();
        self.last_handshake_at = Instant::now();
        if let Some(connection) = &mut self.established {
            connection.grouping = connection.grouping.or(result.ok()?.grouping);
            return None;
        }
        Some(match result.and_then(|handshake| PipelinedConnection::new(handshake, context)) {
            Ok(connection) => {
                self.established = Some(connection);
                ConnectionEvent::Opened { was_circuit_open: self.retry_at.take().is_some() }
            }
            Err(error) => {
                self.retry_at = (duration >= SLOW_FAILURE).then(|| Instant::now() + RETRY_INTERVAL);
                self.close();
                ConnectionEvent::Failed(error)
            }
        })
    }

    fn needs_handshake(&self, has_queued_jobs: bool) -> bool {
        match &self.established {
            None => self.retry_at.map_or(has_queued_jobs, |at| at <= Instant::now()),
            Some(connection) => {
                connection.grouping.is_none()
                    && has_queued_jobs
                    && self.last_handshake_at.elapsed() >= GROUPING_RETRY_INTERVAL
            }
        }
    }
}
