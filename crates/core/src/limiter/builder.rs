//! Validates a limiter's options.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;

use super::fast_path::FastPath;
use super::handle::{Limiter, LimiterInner, RefusalCallback};
use super::lease::Leases;
use super::limit_cache::{Answer, LimitCache, StartLookup};
use super::limit_resolver::{LimitResolver, LimitTable};
use super::options::{OnStoreError, convert_block_duration};
use crate::error::{Error, Result};
use crate::limit::{IntoLimit, Limit, MIN_PERMIT_TTL};
use crate::runtime::clock::to_micros;
use crate::runtime::thread_pool::spawn_blocking;
use crate::selector::{NamespaceSelector, SelectorOptions};
use crate::store::Store;
use crate::testing::Scope;
use crate::verdict::Verdict;

const MAX_PERMIT_TTL: Duration = Duration::from_secs(86_400);

/// The options of a [`Limiter`].
#[must_use]
pub struct Builder {
    limit: Result<Limit>,
    selector: SelectorOptions,
    block_for: Duration,
    permit_ttl: Duration,
    max_waiting: usize,
    on_store_error: OnStoreError,
    on_refusal: Option<RefusalCallback>,
    lease: bool,
    start_lookup: Option<StartLookup>,
    limit_ttl: Duration,
    limit_timeout: Duration,
    limit_table: Option<Arc<ArcSwap<LimitTable>>>,
}

impl Limiter {
    /// A limiter in memory, from text such as `"100/minute"`.
    pub fn new(limit: impl IntoLimit) -> Result<Self> {
        Self::builder(limit).build()
    }

    /// Like [`new`](Self::new), with options.
    pub fn builder(limit: impl IntoLimit) -> Builder {
        Builder {
            limit: limit.into_limit(),
            selector: SelectorOptions::default(),
            block_for: Duration::ZERO,
            permit_ttl: Duration::from_secs(10),
            max_waiting: usize::MAX,
            on_store_error: OnStoreError::Raise,
            on_refusal: None,
            lease: false,
            start_lookup: None,
            limit_ttl: Duration::from_secs(60),
            limit_timeout: Duration::from_secs(1),
            limit_table: None,
        }
    }
}

impl Builder {
    /// Limiters of one name share usage, in any language. A shared store requires a name.
    pub fn name(mut self, name: &str) -> Self {
        self.selector.name = Some(name.into());
        self
    }

    /// Where usage is kept. The default is `memory://`.
    pub fn store(mut self, store: Store) -> Self {
        self.selector.store = Some(store);
        self
    }

    /// Puts the limiter in a [`testing`](crate::testing) scope other than the global one.
    pub fn scope(mut self, scope: Scope) -> Self {
        self.selector.scope = Some(scope);
        self
    }

    /// Identifies a limiter that has no name and no store to the other workers of a pool.
    #[cfg(feature = "bindings")]
    #[doc(hidden)]
    pub fn pool_identity(mut self, identity: &str) -> Self {
        self.selector.pool_identity = Some(identity.into());
        self
    }

    /// Blocks a key for this long when `try_acquire` first refuses it.
    pub fn block_for(self, block_for: Duration) -> Self {
        Self { block_for, ..self }
    }

    /// How soon the slots of a process that was killed are freed. The default is 10 seconds.
    pub fn permit_ttl(self, permit_ttl: Duration) -> Self {
        Self { permit_ttl, ..self }
    }

    /// Refuses at once a call that would wait behind this many others on its key.
    pub fn max_waiting(self, max_waiting: usize) -> Self {
        Self { max_waiting, ..self }
    }

    /// What to do when the store fails. The default is to return the error.
    pub fn on_store_error(self, on_store_error: OnStoreError) -> Self {
        Self { on_store_error, ..self }
    }

    /// Called with the key and the verdict of each refusal, on the caller's thread. A panic in it is
    /// logged.
    pub fn on_refusal(self, callback: impl Fn(&str, &Verdict) + Send + Sync + 'static) -> Self {
        Self { on_refusal: Some(Box::new(callback)), ..self }
    }

    /// Takes permits from Redis in batches and spends them in this process. Other stores ignore it.
    pub fn lease(self, lease: bool) -> Self {
        Self { lease, ..self }
    }

    /// Looks up each key's limit text, or `None` for the default. It runs on a thread pool.
    pub fn limit_for<E: Display>(
        self,
        lookup: impl Fn(&str) -> Result<Option<String>, E> + Send + Sync + 'static,
    ) -> Self {
        let lookup = Arc::new(lookup);
        self.limit_for_with(move |key, answer| {
            let (lookup, key) = (lookup.clone(), key.to_owned());
            spawn_blocking(move || answer.send(lookup(&key).map_err(|error| error.to_string())));
        })
    }

    /// Like [`limit_for`](Self::limit_for), but `start` only starts the lookup, as by spawning a
    /// task, and returns at once. It is called on the caller's thread, with no lock held.
    pub fn limit_for_with(self, start: impl Fn(&str, Answer) + Send + Sync + 'static) -> Self {
        Self { start_lookup: Some(Box::new(start)), ..self }
    }

    /// How long the result of a lookup is cached. The default is 60 seconds.
    pub fn limit_ttl(self, limit_ttl: Duration) -> Self {
        Self { limit_ttl, ..self }
    }

    /// How long a call waits for a lookup before it falls back. The default is one second.
    pub fn limit_timeout(self, limit_timeout: Duration) -> Self {
        Self { limit_timeout, ..self }
    }

    #[cfg(feature = "policy")]
    pub(crate) fn limit_table(self, limit_table: Arc<ArcSwap<LimitTable>>) -> Self {
        Self { limit_table: Some(limit_table), ..self }
    }

    /// Validates the options and creates the limiter.
    pub fn build(self) -> Result<Limiter> {
        let (limit, block_for) = (self.limit?, convert_block_duration(self.block_for)?);
        if self.limit_timeout.is_zero() {
            return Err(Error::config("limit_timeout must be above zero"));
        }
        if !(MIN_PERMIT_TTL..=MAX_PERMIT_TTL).contains(&self.permit_ttl) {
            let message =
                format!("permit_ttl must be from 100 ms to 1 day, got {:?}", self.permit_ttl);
            return Err(Error::config(message));
        }
        let selector = NamespaceSelector::new(self.selector)?;
        let has_slots = limit.slot_limit().is_some();
        let resolver = match (self.limit_table, self.start_lookup) {
            (Some(_), Some(_)) => {
                return Err(Error::config(
                    "limit_for cannot be combined with a policy file's limits",
                ));
            }
            (Some(table), _) => LimitResolver::Table(table),
            (_, Some(start)) => LimitResolver::Lookup(LimitCache::new(
                start,
                self.limit_ttl,
                self.limit_timeout,
                has_slots,
            )),
            _ => LimitResolver::Constant,
        };
        let constant_limit = matches!(resolver, LimitResolver::Constant).then_some(&limit);
        let returns_refusals = block_for == 0 && self.on_refusal.is_none();
        let fast_path =
            FastPath::new(&selector, constant_limit, returns_refusals).filter(|_| !has_slots);
        Ok(Limiter::register(LimiterInner {
            limit,
            fast_path,
            resolver,
            block_for,
            permit_ttl: to_micros(self.permit_ttl),
            max_waiting: self.max_waiting,
            on_store_error: self.on_store_error,
            on_refusal: self.on_refusal,
            leases: (self.lease && !selector.store.is_local()).then(Leases::default),
            counters: Default::default(),
            recent_limits: Default::default(),
            selector,
        }))
    }
}
