//! Middleware for `reqwest-middleware` that paces outgoing requests and obeys the upstream's headers.
//!
//! ```
//! use paceline::reqwest::RateLimitMiddleware;
//!
//! let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
//!     .with(RateLimitMiddleware::new("500/minute; 8 concurrent")?.max_retries(2))
//!     .build();
//! # Ok::<(), paceline::Error>(())
//! ```

mod body;

use std::sync::Arc;
use std::time::Duration;

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Middleware, Next};

use crate::http::client::{
    ClientOptions, ClientPolicy, OutgoingRequest, RequestItem, RequestPlan, digest_credential,
    format_host_key,
};
use crate::http::upstream::UpstreamResponse;
use crate::{ErrorKind, IntoLimit, Limiter, Result};

type Callback<Input, Output> = Arc<dyn Fn(&Input) -> Output + Send + Sync>;

/// Makes each request wait until the limit admits it. A failure to wait is a
/// `reqwest_middleware::Error::Middleware` that holds a [`paceline::Error`](crate::Error).
#[derive(Clone)]
#[must_use]
pub struct RateLimitMiddleware {
    limiter: Limiter,
    additional_limiters: Vec<Limiter>,
    key: Option<Callback<Request, String>>,
    cost: Option<Callback<Request, u64>>,
    priority: Option<Callback<Request, i32>>,
    actual_cost: Option<Callback<Response, Option<u64>>>,
    options: ClientOptions,
}

/// A response extension that corrects the request's cost, for a cost that is in the body.
#[derive(Clone)]
pub struct Settlement(OutgoingRequest);

impl Settlement {
    /// Corrects the charge to `actual`. A second correction does nothing.
    pub async fn settle(&self, actual: u64) -> Result<()> {
        self.0.settle(0, actual).await
    }
}

impl From<Limiter> for RateLimitMiddleware {
    fn from(limiter: Limiter) -> Self {
        Self {
            limiter,
            additional_limiters: Vec::new(),
            key: None,
            cost: None,
            priority: None,
            actual_cost: None,
            options: ClientOptions::default(),
        }
    }
}

impl RateLimitMiddleware {
    /// A limit in this process. For a shared store, use `RateLimitMiddleware::from(limiter)`.
    pub fn new(limit: impl IntoLimit) -> Result<Self> {
        Limiter::new(limit).map(Self::from)
    }

    /// The limiter that [`cost`](Self::cost) applies to, and that stores pauses.
    pub fn limiter(&self) -> &Limiter {
        &self.limiter
    }

    /// Also charges `limiter` 1 for each request, all or none. It must be on the same store.
    pub fn also(mut self, limiter: Limiter) -> Self {
        self.additional_limiters.push(limiter);
        self
    }

    /// The key of a request. The default is its URL's host and port.
    pub fn key(self, key: impl Fn(&Request) -> String + Send + Sync + 'static) -> Self {
        Self { key: Some(Arc::new(key)), ..self }
    }

    /// The estimated cost of a request. The default is 1.
    pub fn cost(self, cost: impl Fn(&Request) -> u64 + Send + Sync + 'static) -> Self {
        Self { cost: Some(Arc::new(cost)), ..self }
    }

    /// Among waiting requests, a higher priority is sent first. The default is 0.
    pub fn priority(self, priority: impl Fn(&Request) -> i32 + Send + Sync + 'static) -> Self {
        Self { priority: Some(Arc::new(priority)), ..self }
    }

    /// Settles the estimate from a response's headers. `None` keeps it. See also [`Settlement`].
    pub fn actual_cost(
        self,
        cost: impl Fn(&Response) -> Option<u64> + Send + Sync + 'static,
    ) -> Self {
        Self { actual_cost: Some(Arc::new(cost)), ..self }
    }

    /// The longest that each attempt waits to be sent. The default is no limit.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// How many times a refused request is repeated, if its body can be cloned. The default is 0.
    pub fn max_retries(mut self, max_retries: u32) -> Self {
        self.options.max_retries = max_retries;
        self
    }

    /// The longest pause that a response can cause, up to 10 years. The default is an hour.
    pub fn max_pause(mut self, max_pause: Duration) -> Result<Self> {
        self.options.max_pause = max_pause;
        ClientPolicy::new(self.options).map(|_| self)
    }

    /// The longest that a request takes to reach the upstream, up to an hour. The default is 1 s.
    pub fn max_request_delay(mut self, max_request_delay: Duration) -> Result<Self> {
        self.options.max_request_delay = max_request_delay;
        ClientPolicy::new(self.options).map(|_| self)
    }

    fn build_plan(&self, request: &Request) -> Result<RequestPlan> {
        let key = match &self.key {
            Some(get_key) => get_key(request),
            None => format_host_key(request.url().as_str())?,
        };
        let cost = self.cost.as_ref().map_or(1, |get_cost| get_cost(request));
        let additional = self.additional_limiters.iter().map(|limiter| (limiter, 1));
        let items = [(&self.limiter, cost)].into_iter().chain(additional);
        let build_item = |(limiter, cost)| RequestItem {
            limiter: Limiter::clone(limiter),
            key: key.clone(),
            cost,
        };
        Ok(RequestPlan {
            items: items.map(build_item).collect(),
            priority: self.priority.as_ref().map_or(0, |get_priority| get_priority(request)),
            credential: digest_credential(request.headers()),
        })
    }
}

#[async_trait::async_trait]
impl Middleware for RateLimitMiddleware {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let convert_error = reqwest_middleware::Error::middleware;
        let policy = ClientPolicy::new(self.options).map_err(convert_error)?;
        let plan = self.build_plan(&request).map_err(convert_error)?;
        let mut attempt = 0;
        loop {
            let outgoing = policy.start_request(&plan, attempt).await.map_err(convert_error)?;
            let replay =
                (attempt < self.options.max_retries).then(|| request.try_clone()).flatten();
            let mut response = next.clone().run(request, extensions).await?;
            let upstream = UpstreamResponse::new(response.status().as_u16(), response.headers());
            if outgoing.record_response(&upstream).await
                && let Some(replay) = replay
            {
                (request, attempt) = (replay, attempt + 1);
                continue;
            }
            if let Some(actual) = self.actual_cost.as_ref().and_then(|get_cost| get_cost(&response))
            {
                // The store logs its failure, which must not discard a response that has arrived.
                if let Err(error) = outgoing.settle(0, actual).await
                    && error.kind() != ErrorKind::Store
                {
                    return Err(convert_error(error));
                }
            }
            response.extensions_mut().insert(Settlement(outgoing.clone()));
            return Ok(body::release_at_end(response, outgoing));
        }
    }
}
