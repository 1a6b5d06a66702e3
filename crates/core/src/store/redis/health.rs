//! Logs an outage once when it starts and once when it ends.

use std::time::{Duration, Instant};

use super::config::Config;
use super::error::RedisError;
use crate::Error;
use crate::runtime::log::{Level, log};

/// An intermittent outage ends once there has been no failure for this long.
const RECOVERY_INTERVAL: Duration = Duration::from_secs(1);

/// The health of one component of a store: a server, the topology or the queue.
pub(super) struct HealthTracker {
    subject: String,
    /// The latest failure, until the recovery is logged.
    error: Option<Error>,
    /// Set if one success is not enough to end the outage.
    earliest_recovery_at: Option<Instant>,
    has_succeeded_since_failure: bool,
    recovered_at: Option<Instant>,
}

impl HealthTracker {
    /// `component` appears in messages, for a store that has several.
    pub fn new(config: &Config, component: Option<&str>) -> Self {
        let component = component.map(|name| format!(" ({name})")).unwrap_or_default();
        Self {
            subject: format!("Redis at {}{component}", config.redacted_url),
            error: None,
            earliest_recovery_at: None,
            has_succeeded_since_failure: false,
            recovered_at: None,
        }
    }

    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// Records a failure of all calls. The next success ends the outage, unless another ended
    /// within `RECOVERY_INTERVAL`.
    pub fn record_failure(&mut self, cause: RedisError) -> Error {
        let is_intermittent = self.recovered_at.is_some_and(|at| at.elapsed() < RECOVERY_INTERVAL);
        self.record(cause, is_intermittent)
    }

    /// Records a failure of some calls. Others still succeed, which must not end the outage.
    pub fn record_partial_failure(&mut self, cause: RedisError) -> Error {
        self.record(cause, true)
    }

    fn record(&mut self, cause: RedisError, is_intermittent: bool) -> Error {
        let error = Error::store(format!("{} failed: {cause}", self.subject)).with_source(cause);
        self.earliest_recovery_at = is_intermittent.then(|| Instant::now() + RECOVERY_INTERVAL);
        self.has_succeeded_since_failure = false;
        if self.error.replace(error.clone()).is_none() {
            log(Level::Warning, &error.to_string());
        }
        error
    }

    pub fn record_success(&mut self) {
        self.has_succeeded_since_failure = true;
        self.check_recovery();
    }

    /// Whether [`check_recovery`](Self::check_recovery) will end the outage after some time.
    pub fn is_recovering(&self) -> bool {
        self.error.is_some() && self.has_succeeded_since_failure
    }

    pub fn check_recovery(&mut self) {
        if self.is_recovering() && self.earliest_recovery_at.is_none_or(|at| at <= Instant::now()) {
            self.end_outage("");
        }
    }

    /// Ends the outage of a server that is no longer a master.
    pub fn record_replacement(&mut self) {
        self.end_outage(": another server has replaced it");
    }

    fn end_outage(&mut self, detail: &str) {
        if self.error.take().is_some() {
            self.recovered_at = Some(Instant::now());
            log(Level::Info, &format!("{} has recovered{detail}", self.subject));
        }
    }
}
