//! Runs the user's callbacks on a request, and charges its limiters.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_lite::FutureExt;
use http::request::Parts;
use smallvec::SmallVec;

use super::config::{LayerConfig, LimiterSource};
use crate::http::charge::{RequestCharge, charge_request};
use crate::http::policy::is_cors_preflight;
use crate::http::{ClientKey, Count};
use crate::{Claim, Decision, Error, ErrorKind, Limit, Limiter, Permit, Receipt, Result, Verdict};

/// The default key of `request`: its client's address, as the layer's `clients` resolve it.
///
/// For a `key` function that falls back on the address. `None` unless `request` has entered a
/// layer with a key function.
pub fn get_client_key(request: &Parts) -> Option<ClientKey> {
    request.extensions.get().map(|layer: &CurrentLayer| layer.0.get_client_key(request))
}

/// The request extension that [`get_client_key`] reads. The address is resolved on demand, since
/// that can log a warning about proxies that does not apply to other keys.
#[derive(Clone)]
struct CurrentLayer(Arc<LayerConfig>);

enum RequestKey {
    Client(ClientKey),
    Custom(String),
}

impl RequestKey {
    fn as_str(&self) -> &str {
        match self {
            Self::Client(key) => key,
            Self::Custom(key) => key,
        }
    }
}

/// The results of the callbacks for one request.
pub(super) struct ResolvedRequest {
    /// The layer's own limiter comes first.
    items: SmallVec<[(Limiter, RequestKey); 1]>,
    cost: u64,
    /// Applies to the first item.
    limit: Option<Limit>,
}

/// A request's decision.
pub(super) struct Charge {
    pub verdict: Verdict,
    /// One for each item, if the request can be refunded.
    pub receipts: Vec<Option<Receipt>>,
    pub permit: Option<Permit>,
}

impl ResolvedRequest {
    /// `None` if the request is exempt or skipped.
    pub async fn resolve(config: &Arc<LayerConfig>, request: &mut Parts) -> Result<Option<Self>> {
        let resolution = Self::run_callbacks(config, request);
        if !config.policy.options().dry_run {
            return resolution.await;
        }
        let result = AssertUnwindSafe(resolution).catch_unwind().await;
        result.unwrap_or_else(|_| Err(Error::config("a function of the request panicked")))
    }

    async fn run_callbacks(config: &Arc<LayerConfig>, request: &mut Parts) -> Result<Option<Self>> {
        let options = &config.options;
        // Before any exit, so that an inner layer's name does not depend on the request.
        let limiter = match &options.source {
            LimiterSource::Single(limiter) => limiter.clone(),
            LimiterSource::PerRoute(routes) => routes.get_limiter(request)?,
        };
        if config.is_exempt(&request.uri, &request.extensions) {
            return Ok(None);
        }
        if options.key.is_some() || !options.additional_limiters.is_empty() {
            request.extensions.insert(CurrentLayer(Arc::clone(config)));
        }
        if let Some(skip) = &options.skip
            && skip.call(request).await
        {
            return Ok(None);
        }
        let key = match &options.key {
            Some(get_key) => require_key(get_key.call(request).await, config, request)?,
            None => RequestKey::Client(config.get_client_key(request)),
        };
        let mut items = SmallVec::from_buf([(limiter, key)]);
        for (limiter, get_key) in &options.additional_limiters {
            items.push((limiter.clone(), require_key(get_key(request), config, request)?));
        }
        let cost = match &options.cost {
            Some(get_cost) => get_cost.call(request).await,
            None => 1,
        };
        let limit = options.limit.as_ref().and_then(|get_limit| get_limit(request)).transpose()?;
        if options.limit.is_some() {
            items[0].0.remember_limit(items[0].1.as_str(), limit.as_ref());
        }
        Ok(Some(Self { items, cost, limit }))
    }

    pub fn get_first_key(&self) -> &str {
        self.items[0].1.as_str()
    }

    pub fn iter_claims(&self) -> impl Iterator<Item = (&Limiter, Claim<'_>)> {
        self.items.iter().enumerate().map(|(index, (limiter, key))| {
            let claim = Claim::new(key.as_str()).cost(self.cost);
            match &self.limit {
                Some(limit) if index == 0 => (limiter, claim.limit(limit)),
                _ => (limiter, claim),
            }
        })
    }

    /// `None`, with nothing charged, if the decision needs [`charge`](Self::charge).
    pub fn charge_nonblocking(&self, config: &LayerConfig) -> Option<Result<Charge>> {
        let (limiter, claim) = self.get_simple_claim(config)?;
        let result = limiter.try_acquire_nonblocking(claim)?;
        Some(result.map(|decision| Charge::new(config, *decision, [decision])))
    }

    pub async fn charge(&self, config: &LayerConfig) -> Result<Charge> {
        if let Some((limiter, claim)) = self.get_simple_claim(config) {
            let decision = limiter.try_acquire_async(claim).await?;
            return Ok(Charge::new(config, *decision, [decision]));
        }
        let RequestCharge { decisions, permit } =
            charge_request(&config.policy, self.iter_claims().collect()).await?;
        Ok(Charge { permit, ..Charge::new(config, *decisions, decisions.into_parts()) })
    }

    /// The only claim, if `try_acquire` can decide it.
    fn get_simple_claim(&self, config: &LayerConfig) -> Option<(&Limiter, Claim<'_>)> {
        self.iter_claims().next().filter(|(limiter, _)| {
            self.items.len() == 1
                && !config.policy.needs_charge_request(limiter, self.limit.as_ref())
        })
    }
}

impl Charge {
    fn new<'l>(
        config: &LayerConfig,
        verdict: Verdict,
        decisions: impl IntoIterator<Item = Decision<'l>>,
    ) -> Self {
        let receipts = match config.policy.options().count {
            Count::All => Vec::new(),
            _ => decisions.into_iter().map(|decision| decision.into_parts().1).collect(),
        };
        Self { verdict, receipts, permit: None }
    }
}

fn require_key(key: Option<String>, config: &LayerConfig, request: &Parts) -> Result<RequestKey> {
    let has_header = |name| request.headers.contains_key(name);
    match key {
        Some(key) => Ok(RequestKey::Custom(key)),
        None if is_cors_preflight(request.method.as_str(), has_header) => {
            Ok(RequestKey::Client(config.get_client_key(request)))
        }
        None => Err(Error::new(ErrorKind::Key, "the key function returned None")),
    }
}
