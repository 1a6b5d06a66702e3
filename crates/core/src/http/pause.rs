//! Pauses that an upstream asks for. A pause is a block, so it applies to every process on the store.

use std::time::Duration;

use futures_lite::future::block_on;

use super::upstream::UpstreamResponse;
use crate::{KeyText, Limiter, Result};

/// The default of `max_pause`.
pub(super) const DEFAULT_MAX_PAUSE: Duration = Duration::from_secs(3600);

impl Limiter {
    /// Blocks `key` for as long as an upstream's response asks, up to an hour, and returns that
    /// time. It reads `Retry-After` on 429, 503 and 403, and any remaining count of 0.
    ///
    /// ```
    /// let limiter = paceline::Limiter::new("500/minute")?;
    /// limiter.apply_response("api", 429, [("Retry-After", "30")])?;
    /// assert!(!limiter.try_acquire("api")?.allowed());
    /// # Ok::<(), paceline::Error>(())
    /// ```
    pub fn apply_response<'a>(
        &self,
        key: impl Into<KeyText<'a>>,
        status: u16,
        headers: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>,
    ) -> Result<Option<Duration>> {
        block_on(self.apply_response_async(key, status, headers))
    }

    /// [`apply_response`](Self::apply_response) without blocking.
    pub async fn apply_response_async<'a>(
        &self,
        key: impl Into<KeyText<'a>>,
        status: u16,
        headers: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>,
    ) -> Result<Option<Duration>> {
        let key = key.into();
        crate::key::check_key(key.as_str())?;
        let pause = UpstreamResponse::new(status, headers).compute_pause(self.get_store_time());
        let Some(pause) = pause.map(|pause| pause.min(DEFAULT_MAX_PAUSE)) else { return Ok(None) };
        self.block_async(key.as_str(), pause).await.map(|()| Some(pause))
    }
}
