//! A layer's options.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Once};

use axum::extract::{ConnectInfo, OriginalUri};
use futures_lite::future::Boxed;
use http::request::Parts;
use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Uri, response};

use super::routes::RouteLimiters;
use crate::http::policy::{HttpOptions, HttpPolicy};
use crate::http::{ClientKey, Clients, Count, Headers};
use crate::runtime::log::{Level, log};
use crate::{Limit, Limiter, Result};

static FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// A function of the request, as the layer's options take.
pub trait RequestFn<T>: Fn(&Parts) -> T + Send + Sync + 'static {}

impl<T, F: Fn(&Parts) -> T + Send + Sync + 'static> RequestFn<T> for F {}

type SyncCallback<T> = Arc<dyn RequestFn<T>>;
type SuccessPredicate = Arc<dyn Fn(&Parts, &response::Parts) -> bool + Send + Sync>;

#[derive(Clone)]
pub(super) enum Callback<T> {
    Sync(SyncCallback<T>),
    Async(SyncCallback<Boxed<T>>),
}

impl<T: 'static> Callback<T> {
    pub fn from_sync(function: impl RequestFn<T>) -> Self {
        Self::Sync(Arc::new(function))
    }

    pub fn from_async<F: Future<Output = T> + Send + 'static>(function: impl RequestFn<F>) -> Self {
        Self::Async(Arc::new(move |request: &Parts| Box::pin(function(request)) as Boxed<T>))
    }

    pub async fn call(&self, request: &Parts) -> T {
        match self {
            Self::Sync(function) => function(request),
            Self::Async(function) => function(request).await,
        }
    }
}

fn is_async<T>(callback: &Option<Callback<T>>) -> bool {
    matches!(callback, Some(Callback::Async(_)))
}

#[derive(Clone)]
pub(super) enum LimiterSource {
    Single(Limiter),
    PerRoute(Arc<RouteLimiters>),
}

/// The options as the builder methods set them.
#[derive(Clone)]
pub(super) struct LayerOptions {
    pub source: LimiterSource,
    pub additional_limiters: Vec<(Limiter, SyncCallback<Option<String>>)>,
    pub key: Option<Callback<Option<String>>>,
    pub cost: Option<Callback<u64>>,
    pub skip: Option<Callback<bool>>,
    pub limit: Option<SyncCallback<Option<Result<Limit>>>>,
    pub peer: Option<SyncCallback<Option<SocketAddr>>>,
    pub is_success: Option<SuccessPredicate>,
    pub http: HttpOptions,
    pub clients: Arc<Clients>,
    pub headers: Headers,
}

impl LayerOptions {
    pub fn new(source: LimiterSource) -> Self {
        Self {
            source,
            additional_limiters: Vec::new(),
            key: None,
            cost: None,
            skip: None,
            limit: None,
            peer: None,
            is_success: None,
            http: HttpOptions::default(),
            clients: Arc::default(),
            headers: Headers::new(),
        }
    }
}

/// Validated options, shared by all clones of a service.
pub(super) struct LayerConfig {
    pub options: LayerOptions,
    pub policy: HttpPolicy,
    pub has_async_callback: bool,
    /// The limiter, if a request needs nothing but a charge of 1 to its client's address.
    pub default_limiter: Option<Limiter>,
}

impl LayerConfig {
    pub fn new(mut options: LayerOptions) -> Result<Self> {
        options.http.has_success_predicate = options.is_success.is_some();
        let policy = HttpPolicy::new(options.http.clone())?;
        let LayerOptions { key, cost, skip, limit, peer, .. } = &options;
        let has_callback = key.is_some()
            || cost.is_some()
            || skip.is_some()
            || limit.is_some()
            || peer.is_some()
            || !options.additional_limiters.is_empty();
        let has_async_callback = is_async(key) || is_async(cost) || is_async(skip);
        let mut default_limiter = None;
        if let LimiterSource::Single(limiter) = &options.source {
            options.headers = options.headers.with_default_policy_name(limiter.name());
            let is_default = !has_callback
                && options.http.count == Count::All
                && !policy.needs_charge_request(limiter, None);
            default_limiter = is_default.then(|| limiter.clone());
        }
        Ok(Self { options, policy, has_async_callback, default_limiter })
    }

    /// A nested axum router removes its prefix from `uri`, so the original is preferred.
    #[inline]
    pub fn is_exempt(&self, uri: &Uri, extensions: &Extensions) -> bool {
        !self.policy.options().exempt.is_empty()
            && self.policy.is_exempt(extensions.get().map_or(uri, |uri: &OriginalUri| uri).path())
    }

    pub fn get_client_key(&self, request: &Parts) -> ClientKey {
        let peer = match &self.options.peer {
            Some(get_peer) => get_peer(request).map(|peer| peer.ip()),
            None => get_connected_peer(&request.extensions),
        };
        self.resolve_client_key(peer, &request.headers)
    }

    #[inline]
    pub fn resolve_client_key(&self, peer: Option<IpAddr>, headers: &HeaderMap) -> ClientKey {
        let forwarded_for = headers.get_all(&FORWARDED_FOR).iter().map(HeaderValue::as_bytes);
        self.options.clients.key_of(peer, forwarded_for)
    }
}

#[inline]
pub(super) fn get_connected_peer(extensions: &Extensions) -> Option<IpAddr> {
    static WARNING: Once = Once::new();
    const MESSAGE: &str = "requests have no peer address, so all clients share one limit: serve \
        with into_make_service_with_connect_info::<SocketAddr>(), or set the layer's peer or key";
    let peer = extensions.get().map(|info: &ConnectInfo<SocketAddr>| info.ip());
    if peer.is_none() {
        WARNING.call_once(|| log(Level::Warning, MESSAGE));
    }
    peer
}
