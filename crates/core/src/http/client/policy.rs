//! When an outgoing request may be sent. The adapters do the HTTP I/O.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::credential::CredentialDigest;
use super::options::ClientOptions;
use super::request::{OutgoingRequest, PauseTarget, UnsentRequest};
use crate::{Claim, Error, Limit, Limiter, Result, acquire_permit_all_async};

const MAX_PAUSE_BOUND: Duration = Duration::from_secs(3650 * 86_400);
const MAX_REQUEST_DELAY_BOUND: Duration = Duration::from_secs(3600);

/// One limiter's part of a request.
#[derive(Clone, Debug)]
pub struct RequestItem {
    /// The limiter to charge.
    pub limiter: Limiter,
    /// The key to charge.
    pub key: String,
    /// The estimated cost.
    pub cost: u64,
}

/// What a request is charged.
#[derive(Clone, Debug)]
pub struct RequestPlan {
    /// Charged all or none. Pauses are stored with the first.
    pub items: Vec<RequestItem>,
    /// See [`Claim::priority`].
    pub priority: i32,
    /// A pause applies only to requests with the same credential.
    pub credential: Option<CredentialDigest>,
}

/// One client adapter's validated [`ClientOptions`].
#[derive(Clone, Copy, Debug)]
pub struct ClientPolicy(ClientOptions);

impl ClientPolicy {
    /// Validates `options`.
    pub fn new(options: ClientOptions) -> Result<Self> {
        let ClientOptions { max_pause, max_request_delay, .. } = options;
        if max_pause > MAX_PAUSE_BOUND {
            return Err(Error::config(format!(
                "max_pause must be at most 10 years, got {max_pause:?}"
            )));
        }
        if max_request_delay > MAX_REQUEST_DELAY_BOUND {
            let message =
                format!("max_request_delay must be at most 1 hour, got {max_request_delay:?}");
            return Err(Error::config(message));
        }
        Ok(Self(options))
    }

    /// Waits until the request may be sent. `attempt` counts the retries so far.
    pub async fn start_request(&self, plan: &RequestPlan, attempt: u32) -> Result<OutgoingRequest> {
        static UNLIMITED: LazyLock<Limit> = LazyLock::new(Limit::unlimited);
        let Some(RequestItem { limiter, key, .. }) = plan.items.first() else {
            return Err(Error::config("a request needs at least one limiter"));
        };
        // A block on the charged key would also stop the requests that have other credentials.
        let pause_key = plan.credential.map(|credential| format!("{key}#{credential}"));
        let pause_claim = pause_key.as_ref().map(|key| Claim::new(key).limit(&UNLIMITED));
        let started_at = Instant::now();
        let prepare_wait = |claim| {
            let time_left =
                self.0.timeout.map(|timeout| timeout.saturating_sub(started_at.elapsed()));
            time_left.into_iter().fold(Claim::priority(claim, plan.priority), Claim::timeout)
        };
        loop {
            let claims = plan
                .items
                .iter()
                .map(|item| (&item.limiter, prepare_wait(Claim::new(&item.key).cost(item.cost))));
            let permit = acquire_permit_all_async(claims.collect::<Vec<_>>(), None).await?;
            let pause_target = PauseTarget {
                limiter: limiter.clone(),
                key: pause_key.as_ref().unwrap_or(key).clone(),
            };
            let limiters = plan.items.iter().map(|item| item.limiter.clone());
            let request = UnsentRequest::new(permit, limiters);
            // Checked last, since a pause may start while the request waits. A store failure is
            // ignored here, because `on_store_error` has just admitted the request.
            match &pause_claim {
                Some(claim) if is_blocked(limiter, claim.clone()).await => {
                    drop(request);
                    limiter.acquire_async(prepare_wait(claim.clone())).await?;
                }
                _ => return Ok(request.start(self.0, pause_target, attempt)),
            }
        }
    }
}

async fn is_blocked(limiter: &Limiter, claim: Claim<'_>) -> bool {
    limiter.get_usage_async(claim).await.is_ok_and(|usage| !usage.blocked_for.is_zero())
}
