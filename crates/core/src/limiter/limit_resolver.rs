//! Finds the limit that applies to a claim.

use std::sync::Arc;

use ahash::AHashMap;
use arc_swap::ArcSwap;
use hashbrown::HashTable;
use parking_lot::Mutex;

use super::limit_cache::{LimitCache, ResolvedLimit};
use crate::claim::Claim;
use crate::key::{HashedKey, Key};
use crate::limit::Limit;
use crate::runtime::fork::PerProcess;
use crate::runtime::scheduler;
use crate::store::Namespace;

/// One limiter's limits in a policy file.
pub(crate) struct LimitTable {
    pub default: Limit,
    /// Short keys are inline, which saves each lookup a cache miss.
    pub keys: HashTable<(Key, Limit)>,
}

impl LimitTable {
    #[inline]
    fn get_limit(&self, key: &str) -> &Limit {
        let HashedKey { key, hash } = HashedKey::new(key);
        self.keys.find(hash, |entry| key.matches(&entry.0)).map_or(&self.default, |entry| &entry.1)
    }
}

pub(super) enum LimitResolver {
    Constant,
    Table(Arc<ArcSwap<LimitTable>>),
    Lookup(Arc<LimitCache>),
}

impl LimitResolver {
    /// `None` if the limit takes a lookup.
    #[inline]
    pub fn try_resolve(&self, claim: &Claim<'_>, namespace: &Namespace) -> Option<ResolvedLimit> {
        let limit = match (claim.limit, self) {
            (Some(limit), _) => Some(limit.clone()),
            (None, Self::Constant) => None,
            (None, Self::Table(table)) => {
                // The policy watcher has to be restarted in a forked child.
                scheduler::ensure_started();
                Some(table.load().get_limit(claim.key()).clone())
            }
            (None, Self::Lookup(cache)) => return cache.get_cached(claim.key(), namespace),
        };
        Some(ResolvedLimit { limit, retry_lookup_after: 0 })
    }

    pub async fn resolve(&self, claim: &Claim<'_>, namespace: &Namespace) -> ResolvedLimit {
        match (self.try_resolve(claim, namespace), self) {
            (None, Self::Lookup(cache)) => Box::pin(cache.look_up(claim.key(), namespace)).await,
            (resolved, _) => resolved.unwrap_or_default(),
        }
    }
}

/// At least this many of the most recent keys are kept, and at most twice as many.
#[cfg(any(feature = "bindings", feature = "tower"))]
const GENERATION_SIZE: usize = 50_000;

/// The limit that a web adapter's limit function last returned for each key, for inspection.
#[derive(Default)]
pub(super) struct RecentLimits(PerProcess<Mutex<Generations>>);

/// By the key's hash, which bounds an entry's size. A collision affects no decision.
#[derive(Default)]
struct Generations {
    current: AHashMap<u64, Limit>,
    previous: AHashMap<u64, Limit>,
}

impl RecentLimits {
    #[cfg(any(feature = "bindings", feature = "tower"))]
    pub fn set(&self, key: &str, limit: Option<&Limit>) {
        let (hash, generations) = (HashedKey::new(key).hash, self.0.get(Mutex::default));
        let Generations { current, previous } = &mut *generations.lock();
        let Some(limit) = limit else {
            current.remove(&hash);
            previous.remove(&hash);
            return;
        };
        if current.len() == GENERATION_SIZE {
            *previous = std::mem::take(current);
        }
        current.insert(hash, limit.clone());
    }

    pub fn get(&self, key: &str) -> Option<Limit> {
        let (hash, generations) = (HashedKey::new(key).hash, self.0.current()?);
        let Generations { current, previous } = &*generations.lock();
        current.get(&hash).or_else(|| previous.get(&hash)).cloned()
    }
}
