//! A limiter's configuration and state.

use std::fmt;
use std::sync::{Arc, OnceLock};

use super::fast_path::FastPath;
use super::lease::Leases;
use super::limit_resolver::{LimitResolver, RecentLimits};
use super::options::OnStoreError;
use super::stats::{Counters, Stats};
use crate::limit::Limit;
use crate::runtime::instance_list::InstanceList;
use crate::selector::NamespaceSelector;
use crate::store::Store;
use crate::store::limit_recorder::RecordedLimit;
use crate::verdict::Verdict;

static LIMITERS: InstanceList<LimiterInner> = InstanceList::new();

/// Applies a [`Limit`] to each key. Use [`try_acquire`](Self::try_acquire) for incoming work, and
/// [`acquire`](Self::acquire) for outgoing work.
///
/// Clones are the same limiter. The `_async` methods run on any executor. Dropping the future
/// cancels the call, which then charges nothing.
#[derive(Clone)]
pub struct Limiter(pub(super) Arc<LimiterInner>);

pub(super) type RefusalCallback = Box<dyn Fn(&str, &Verdict) + Send + Sync>;

pub(super) struct LimiterInner {
    pub limit: Limit,
    pub fast_path: Option<FastPath>,
    pub resolver: LimitResolver,
    pub selector: Arc<NamespaceSelector>,
    /// In microseconds, like `permit_ttl`.
    pub block_for: u64,
    pub permit_ttl: u64,
    pub max_waiting: usize,
    pub on_store_error: OnStoreError,
    pub on_refusal: Option<RefusalCallback>,
    pub leases: Option<Leases>,
    pub counters: Counters,
    /// Set once a web adapter has called a limit function for this limiter.
    pub recent_limits: OnceLock<RecentLimits>,
}

/// Every live limiter of this process, in order of creation.
pub fn list_limiters() -> Vec<Limiter> {
    LIMITERS.list_live().into_iter().map(Limiter).collect()
}

impl Limiter {
    pub(super) fn register(inner: LimiterInner) -> Self {
        let inner = Arc::new(inner);
        LIMITERS.insert(&inner);
        Self(inner)
    }

    /// This process's counts.
    pub fn stats(&self) -> Stats {
        self.0
            .counters
            .read_stats(self.0.fast_path.as_ref().map_or([0; 2], FastPath::sum_decision_counts))
    }

    /// The name that it was given.
    pub fn name(&self) -> Option<&str> {
        self.0.selector.name.as_deref()
    }

    /// The limit of keys that have none of their own.
    pub fn limit(&self) -> Limit {
        match &self.0.resolver {
            LimitResolver::Table(table) => table.load().default.clone(),
            _ => self.0.limit.clone(),
        }
    }

    #[cold]
    pub(super) fn describe_limit(&self) -> RecordedLimit {
        let has_key_limits = match &self.0.resolver {
            LimitResolver::Constant => false,
            LimitResolver::Table(table) => !table.load().keys.is_empty(),
            LimitResolver::Lookup(_) => true,
        };
        RecordedLimit { limit: self.limit(), has_key_limits }
    }

    /// Records what a web adapter's limit function returned for `key`. `peek` and `get_usage` then
    /// use that limit.
    #[cfg(any(feature = "bindings", feature = "tower"))]
    #[doc(hidden)]
    pub fn remember_limit(&self, key: &str, limit: Option<&Limit>) {
        self.0.recent_limits.get_or_init(RecentLimits::default).set(key, limit);
    }

    /// Where usage is kept.
    pub fn store(&self) -> &Store {
        &self.0.selector.store
    }

    /// See [`Builder::pool_identity`](super::Builder::pool_identity). The usage so far is kept.
    #[cfg(feature = "bindings")]
    #[doc(hidden)]
    pub fn set_pool_identity(&self, identity: &str) {
        self.0.selector.set_pool_identity(identity);
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Limiter");
        fields
            .field("limit", &self.limit())
            .field("name", &self.name())
            .field("store", self.store())
            .finish()
    }
}
