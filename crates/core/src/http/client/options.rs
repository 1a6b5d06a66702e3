//! The options of the client adapters.

use std::time::Duration;

use crate::http::pause::DEFAULT_MAX_PAUSE;

/// The adapter options that a [`ClientPolicy`](super::ClientPolicy) applies.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ClientOptions {
    /// The longest pause that a response can cause.
    pub max_pause: Duration,
    /// The longest that a request is assumed to take to reach the upstream's limiter.
    pub max_request_delay: Duration,
    /// How many times a refused request is repeated.
    pub max_retries: u32,
    /// The longest that each attempt waits to be sent.
    pub timeout: Option<Duration>,
}

impl Default for ClientOptions {
    fn default() -> Self {
        let max_request_delay = Duration::from_secs(1);
        Self { max_pause: DEFAULT_MAX_PAUSE, max_request_delay, max_retries: 0, timeout: None }
    }
}
