//! Middleware for axum, tonic and other tower servers.
//!
//! ```
//! use axum::{Router, routing::get};
//! use paceline::tower::RateLimitLayer;
//!
//! let app: Router = Router::new()
//!     .route("/", get(async || "hello"))
//!     .layer(RateLimitLayer::new("100/minute")?);
//! // Serve it with `app.into_make_service_with_connect_info::<SocketAddr>()`.
//! # Ok::<(), paceline::Error>(())
//! ```

mod config;
mod outcome;
mod request;
mod respond;
mod response;
mod routes;
mod service;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

pub use config::RequestFn;
use config::{Callback, LayerConfig, LayerOptions, LimiterSource};
use http::Response;
use http::request::Parts;
pub use request::get_client_key;
pub use respond::{Custom, Grpc, PlainText, Respond};
use routes::RouteLimiters;
pub use service::{RateLimit, ResponseFuture};

pub use crate::http::Count;
use crate::http::{Clients, Headers};
use crate::{IntoLimit, Limit, Limiter, Result, Store, Verdict};

/// Limits requests, by client address unless [`key`](Self::key) says otherwise. Clones share usage.
///
/// A refusal is 429, a missing or oversized key 400, and a store failure 503. Handlers find the
/// [`Verdict`] in the request's extensions.
#[derive(Clone)]
#[must_use]
pub struct RateLimitLayer<R = PlainText> {
    options: LayerOptions,
    /// Built from `options` once: axum applies a layer to each route, and again for each connection.
    config: Arc<OnceLock<Arc<LayerConfig>>>,
    responder: R,
}

impl RateLimitLayer {
    /// One budget for all that the layer wraps, in this process. For a shared store and the other
    /// options of a limiter, use `RateLimitLayer::from(limiter)`.
    pub fn new(limit: impl IntoLimit) -> Result<Self> {
        Limiter::new(limit).map(Self::from)
    }

    /// A budget for each axum route, named by its method and template: `GET /users/{id}`.
    pub fn per_route(limit: impl IntoLimit, store: Store) -> Result<Self> {
        let routes = RouteLimiters::new(limit.into_limit()?, store);
        Ok(Self::from_source(LimiterSource::PerRoute(Arc::new(routes))))
    }

    fn from_source(source: LimiterSource) -> Self {
        Self { options: LayerOptions::new(source), config: Arc::default(), responder: PlainText }
    }

    /// Builds refusals with `refuse`. The rate-limit headers are added to what it returns.
    pub fn refusal<B, F: Fn(&Parts, Verdict) -> Response<B>>(
        self,
        refuse: F,
    ) -> RateLimitLayer<Custom<F>> {
        RateLimitLayer { options: self.options, config: self.config, responder: Custom(refuse) }
    }

    /// Responds with gRPC statuses, for tonic. A refusal is `RESOURCE_EXHAUSTED`.
    pub fn grpc(self) -> RateLimitLayer<Grpc> {
        RateLimitLayer { options: self.options, config: self.config, responder: Grpc }
    }
}

impl From<Limiter> for RateLimitLayer {
    fn from(limiter: Limiter) -> Self {
        Self::from_source(LimiterSource::Single(limiter))
    }
}

impl<R> RateLimitLayer<R> {
    fn with_options(mut self, update: impl FnOnce(&mut LayerOptions)) -> Self {
        update(&mut self.options);
        Self { config: Arc::default(), ..self }
    }

    /// Checks the options. Applying a layer with invalid options panics with the same message.
    pub fn validate(self) -> Result<Self> {
        LayerConfig::new(self.options.clone()).map(|_| self)
    }

    /// The layer's limiter. `None` for [`per_route`](RateLimitLayer::per_route).
    pub fn limiter(&self) -> Option<&Limiter> {
        match &self.options.source {
            LimiterSource::Single(limiter) => Some(limiter),
            LimiterSource::PerRoute(_) => None,
        }
    }

    /// The layer's limiter, or that of each route requested so far; then those added by
    /// [`also`](Self::also).
    pub fn limiters(&self) -> Vec<Limiter> {
        let mut limiters = match &self.options.source {
            LimiterSource::Single(limiter) => vec![limiter.clone()],
            LimiterSource::PerRoute(routes) => routes.list_limiters(),
        };
        let additional = self.options.additional_limiters.iter();
        limiters.extend(additional.map(|(limiter, _)| limiter.clone()));
        limiters
    }

    /// The key of a request. `None` responds with 400. See also [`get_client_key`].
    pub fn key(self, key: impl RequestFn<Option<String>>) -> Self {
        self.with_options(|options| options.key = Some(Callback::from_sync(key)))
    }

    /// Like [`key`](Self::key), with a function that returns a future.
    pub fn key_async<F>(self, key: impl RequestFn<F>) -> Self
    where
        F: Future<Output = Option<String>> + Send + 'static,
    {
        self.with_options(|options| options.key = Some(Callback::from_async(key)))
    }

    /// How many permits a request takes. The default is 1.
    pub fn cost(self, cost: impl RequestFn<u64>) -> Self {
        self.with_options(|options| options.cost = Some(Callback::from_sync(cost)))
    }

    /// Like [`cost`](Self::cost), with a function that returns a future.
    pub fn cost_async<F: Future<Output = u64> + Send + 'static>(
        self,
        cost: impl RequestFn<F>,
    ) -> Self {
        self.with_options(|options| options.cost = Some(Callback::from_async(cost)))
    }

    /// Forwards a request, uncharged and with no headers, when `skip` returns true.
    pub fn skip(self, skip: impl RequestFn<bool>) -> Self {
        self.with_options(|options| options.skip = Some(Callback::from_sync(skip)))
    }

    /// Like [`skip`](Self::skip), with a function that returns a future.
    pub fn skip_async<F: Future<Output = bool> + Send + 'static>(
        self,
        skip: impl RequestFn<F>,
    ) -> Self {
        self.with_options(|options| options.skip = Some(Callback::from_async(skip)))
    }

    /// Limit text that replaces the layer's for a request. Invalid text is logged, with a 500.
    pub fn limit<T: AsRef<str>>(self, limit: impl RequestFn<Option<T>>) -> Self {
        let parse_limit =
            move |request: &Parts| limit(request).map(|text| Limit::cached(text.as_ref()));
        self.with_options(|options| options.limit = Some(Arc::new(parse_limit)))
    }

    /// Also charges `limiter` under `key`, all or none. It must be on the same store.
    pub fn also(self, limiter: Limiter, key: impl RequestFn<Option<String>>) -> Self {
        self.with_options(|options| options.additional_limiters.push((limiter, Arc::new(key))))
    }

    /// Whole paths that are never limited, including a nested router's prefix.
    pub fn exempt(self, paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.with_options(|options| options.http.exempt.extend(paths.into_iter().map(Into::into)))
    }

    /// Which requests stay charged. The others are refunded at the end of the response's body.
    pub fn count(self, count: Count) -> Self {
        self.with_options(|options| options.http.count = count)
    }

    /// Whether a response is a success for [`count`](Self::count). The default is a status below 400
    /// and no gRPC error; for [`Count::Failures`], also no HTML or redirect in response to a POST.
    pub fn is_success(
        self,
        predicate: impl Fn(&Parts, &http::response::Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.with_options(|options| options.is_success = Some(Arc::new(predicate)))
    }

    /// Counts and sends headers, but forwards every request.
    pub fn dry_run(self, dry_run: bool) -> Self {
        self.with_options(|options| options.http.dry_run = dry_run)
    }

    /// Trusted proxies and the IPv6 prefix of the default key.
    pub fn clients(self, clients: Clients) -> Self {
        self.with_options(|options| options.clients = Arc::new(clients))
    }

    /// Where to find the peer's address. The default is axum's `ConnectInfo<SocketAddr>`.
    pub fn peer(self, peer: impl RequestFn<Option<SocketAddr>>) -> Self {
        self.with_options(|options| options.peer = Some(Arc::new(peer)))
    }

    /// Which headers responses have. The policy name defaults to the limiter's name.
    pub fn headers(self, headers: Headers) -> Self {
        self.with_options(|options| options.headers = headers)
    }
}

impl<S, R: Clone> tower_layer::Layer<S> for RateLimitLayer<R> {
    type Service = RateLimit<S, R>;

    fn layer(&self, inner: S) -> Self::Service {
        let config = self.config.get_or_init(|| match LayerConfig::new(self.options.clone()) {
            Ok(config) => Arc::new(config),
            Err(error) => panic!("invalid RateLimitLayer: {error}"),
        });
        RateLimit { inner, config: Arc::clone(config), responder: self.responder.clone() }
    }
}
