//! Validates a store's options.

use std::sync::Arc;
use std::time::Duration;

use super::backend::StoreSettings;
use super::credentials::{Credentials, CredentialsCallback};
use super::handle::Store;
use super::registry::{DEFAULT_STORE_URL, open_store};
use super::url::parse_url;
use crate::error::{Error, Result};
use crate::runtime::clock::{Clock, ManualClock};

const MIN_MAX_BYTES: usize = 64 * 1024;
const MAX_PREFIX_BYTES: usize = 256;
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

/// The options of a [`Store`].
#[must_use]
pub struct StoreBuilder {
    url: String,
    prefix: String,
    timeout: Duration,
    clock: Clock,
    max_bytes: Option<usize>,
    credentials: Option<CredentialsCallback>,
}

impl Store {
    /// Opens `memory://`, `shm://name`, `file:///path` or a Redis URL. I/O starts at the first call.
    pub fn open(url: &str) -> Result<Self> {
        Self::builder(url).build()
    }

    /// Like [`open`](Self::open), with options.
    pub fn builder(url: &str) -> StoreBuilder {
        let (prefix, timeout) = ("paceline".into(), Duration::from_secs(1));
        StoreBuilder {
            url: url.into(),
            prefix,
            timeout,
            clock: Clock::System,
            max_bytes: None,
            credentials: None,
        }
    }
}

impl StoreBuilder {
    /// Starts every stored key, which separates applications that share a server.
    /// The default is `paceline`.
    pub fn prefix(self, prefix: &str) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// The longest that a call waits for the store. The default is one second.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Takes time from `clock`, for tests.
    pub fn clock(self, clock: ManualClock) -> Self {
        Self { clock: Clock::Manual(clock), ..self }
    }

    /// The capacity of a store on this host. The default is 1 GiB.
    pub fn max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes: Some(max_bytes), ..self }
    }

    /// Supplies the password of each new Redis connection, for tokens that expire. `callback` runs
    /// on a background thread and may block. Its error fails the calls that wait for the connection.
    pub fn credentials(
        self,
        callback: impl Fn() -> Result<Credentials, Box<dyn std::error::Error + Send + Sync>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self { credentials: Some(CredentialsCallback(Arc::new(callback))), ..self }
    }

    /// Validates the options and opens the store.
    pub fn build(self) -> Result<Store> {
        let url = parse_url(&self.url)?;
        self.validate_options()?;
        if self.credentials.is_some() && !url.scheme().starts_with("redis") {
            let scheme = url.scheme();
            return Err(Error::config(format!(
                "credentials applies only to Redis, got a {scheme}:// store"
            )));
        }
        // Process memory never waits, so `timeout` does not distinguish two such stores.
        let timeout = if url.as_str() == DEFAULT_STORE_URL { Duration::ZERO } else { self.timeout };
        let settings = StoreSettings {
            url,
            timeout,
            clock: self.clock,
            max_bytes: self.max_bytes,
            credentials: self.credentials,
        };
        Ok(Store { inner: open_store(settings)?, prefix: self.prefix.into() })
    }

    fn validate_options(&self) -> Result<()> {
        let Self { prefix, timeout, .. } = self;
        let message = if prefix.is_empty() || prefix.len() > MAX_PREFIX_BYTES {
            format!("prefix must be from 1 to {MAX_PREFIX_BYTES} bytes long, got {}", prefix.len())
        } else if prefix.contains(['{', '}']) {
            format!(
                "prefix {prefix:?} has a brace, which Redis Cluster reads as a hash tag: remove it"
            )
        } else if !(Duration::from_millis(1)..=MAX_TIMEOUT).contains(timeout) {
            format!("store timeout must be from 1 ms to 1 hour, got {timeout:?}")
        } else if let Some(max_bytes @ ..MIN_MAX_BYTES) = self.max_bytes {
            format!("max_bytes must be at least {MIN_MAX_BYTES}, got {max_bytes}")
        } else {
            return Ok(());
        };
        Err(Error::config(message))
    }
}
