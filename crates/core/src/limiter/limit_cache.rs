//! The cache behind `limit_for`.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ahash::AHashMap;
use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::Shared;
use hashbrown::HashTable;
use parking_lot::Mutex;

use crate::error::quote_truncated;
use crate::key::{HashedKey, Key};
use crate::limit::Limit;
use crate::runtime::clock::{Clock, Timer, to_micros};
use crate::runtime::fork::PerProcess;
use crate::runtime::log::LogThrottle;
use crate::store::Namespace;

pub(super) type StartLookup = Box<dyn Fn(&str, Answer) + Send + Sync>;

const SHARD_COUNT: usize = 16;
/// About 450,000 keys in all. A shard with this many fills its hash table exactly.
const MAX_SHARD_WEIGHT: usize = 28_672;
/// A long key weighs more than one, so that the cache's bytes are bounded too.
const BYTES_PER_WEIGHT: usize = 128;
/// The longest that a failed lookup is cached, in microseconds.
const MAX_FAILURE_TTL: u64 = 5_000_000;
/// After this long without a result, another lookup of the key may start.
const MAX_LOOKUP_DURATION: Duration = Duration::from_secs(60);

/// The limit of one claim.
#[derive(Clone, Default)]
pub(super) struct ResolvedLimit {
    /// `None` for the limiter's own.
    pub limit: Option<Limit>,
    /// If no lookup of the key has succeeded, the microseconds until the next. Otherwise zero.
    pub retry_lookup_after: u64,
}

pub(super) struct LimitCache {
    start_lookup: StartLookup,
    ttl: u64,
    timeout: Duration,
    allows_concurrent_rule: bool,
    /// A forked child starts empty, since it has neither the parent's lookups nor its lock holders.
    shards: PerProcess<[Mutex<Shard>; SHARD_COUNT]>,
    warnings: LogThrottle,
}

#[derive(Default)]
struct Shard {
    entries: HashTable<CacheEntry>,
    weight: usize,
    pending: AHashMap<Box<str>, PendingLookup>,
    last_lookup_id: u64,
    /// One parsed copy of each distinct result.
    parsed_limits: AHashMap<String, Limit>,
}

struct CacheEntry {
    key: Key,
    /// The result of the last lookup that succeeded, if `has_succeeded`.
    limit: Option<Limit>,
    expires_at: u64,
    /// The namespace whose clock `expires_at` is on. A test scope has its own.
    namespace_id: u32,
    has_succeeded: bool,
}

#[derive(Clone)]
struct PendingLookup {
    id: u64,
    started_at: Instant,
    result: Shared<oneshot::Receiver<ResolvedLimit>>,
}

/// Receives the result of a lookup. Dropping it without a result counts as a failure.
pub struct Answer {
    cache: Weak<LimitCache>,
    clock: Clock,
    namespace_id: u32,
    key: String,
    lookup_id: u64,
    sender: Option<oneshot::Sender<ResolvedLimit>>,
}

impl Answer {
    /// Gives the key's limit text, `None` for the default, or why the lookup failed.
    pub fn send(mut self, result: Result<Option<String>, String>) {
        self.complete(result);
    }

    fn complete(&mut self, result: Result<Option<String>, String>) {
        let (Some(sender), Some(cache)) = (self.sender.take(), self.cache.upgrade()) else {
            return;
        };
        let key = HashedKey::new(&self.key);
        let (resolved, failure) = cache.with_shard(key, |shard| {
            let parse = |limit_text| shard.parse_limit(limit_text, cache.allows_concurrent_rule);
            let (resolved, ttl, failure) =
                match result.and_then(|limit_text| limit_text.map(parse).transpose()) {
                    Ok(limit) => (ResolvedLimit { limit, retry_lookup_after: 0 }, cache.ttl, None),
                    Err(cause) => {
                        (cache.get_last_good(shard, key), cache.get_failure_ttl(), Some(cause))
                    }
                };
            // After `refresh` this result may be stale, so it serves only the calls that wait for it.
            if shard
                .pending
                .get(self.key.as_str())
                .is_some_and(|pending| pending.id == self.lookup_id)
            {
                shard.pending.remove(self.key.as_str());
                shard.insert(
                    key,
                    CacheEntry {
                        key: key.key.to_key(),
                        limit: resolved.limit.clone(),
                        expires_at: self.clock.coarse_monotonic() + ttl,
                        namespace_id: self.namespace_id,
                        has_succeeded: resolved.retry_lookup_after == 0,
                    },
                );
            }
            (resolved, failure)
        });
        failure.inspect(|cause| cache.log_failure(&self.key, cause));
        let _ = sender.send(resolved);
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        if self.sender.is_some() {
            self.complete(Err("the lookup ended without a result".into()));
        }
    }
}

fn compute_weight(key: &Key) -> usize {
    1 + key.as_ref().heap_bytes() / BYTES_PER_WEIGHT
}

impl Shard {
    #[inline]
    fn find_entry(&mut self, key: HashedKey<'_>) -> Option<&mut CacheEntry> {
        self.entries.find_mut(key.hash, |entry| key.key.matches(&entry.key))
    }

    #[inline]
    fn get_unexpired(
        &mut self,
        key: HashedKey<'_>,
        namespace: &Namespace,
    ) -> Option<ResolvedLimit> {
        let entry =
            self.find_entry(key).filter(|entry| entry.namespace_id == namespace.id as u32)?;
        let ttl = entry
            .expires_at
            .checked_sub(namespace.clock.coarse_monotonic())
            .filter(|ttl| *ttl > 0)?;
        Some(ResolvedLimit {
            limit: entry.limit.clone(),
            retry_lookup_after: if entry.has_succeeded { 0 } else { ttl },
        })
    }

    fn insert(&mut self, key: HashedKey<'_>, new_entry: CacheEntry) {
        if let Some(entry) = self.find_entry(key) {
            *entry = new_entry;
            return;
        }
        if self.weight >= MAX_SHARD_WEIGHT {
            // Evicting the older half at once keeps the amortized cost of an insertion constant.
            let mut expiries: Vec<_> = self.entries.iter().map(|entry| entry.expires_at).collect();
            let middle_index = expiries.len() / 2;
            let median = *expiries.select_nth_unstable(middle_index).1;
            self.entries.retain(|entry| entry.expires_at > median);
            self.weight = self.entries.iter().map(|entry| compute_weight(&entry.key)).sum();
        }
        self.weight += compute_weight(&new_entry.key);
        self.entries.insert_unique(key.hash, new_entry, |entry| entry.key.hash());
    }

    fn parse_limit(
        &mut self,
        limit_text: String,
        allows_concurrent_rule: bool,
    ) -> Result<Limit, String> {
        if let Some(limit) = self.parsed_limits.get(&limit_text) {
            return Ok(limit.clone());
        }
        let limit = Limit::cached(&limit_text).map_err(|error| error.to_string())?;
        if limit.slot_limit().is_some() && !allows_concurrent_rule {
            return Err(format!(
                "limit \"{limit}\" has a concurrent rule, but the limiter was created without one"
            ));
        }
        if self.parsed_limits.len() == 256 {
            self.parsed_limits.clear();
        }
        self.parsed_limits.insert(limit_text, limit.clone());
        Ok(limit)
    }
}

#[inline]
fn get_shard_index(key: HashedKey<'_>) -> usize {
    (key.hash >> 36) as usize % SHARD_COUNT
}

impl LimitCache {
    pub fn new(
        start_lookup: StartLookup,
        ttl: Duration,
        timeout: Duration,
        allows_concurrent_rule: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            start_lookup,
            ttl: to_micros(ttl),
            timeout: timeout.min(MAX_LOOKUP_DURATION),
            allows_concurrent_rule,
            shards: PerProcess::new(),
            warnings: LogThrottle::new(10, Duration::from_secs(1)),
        })
    }

    fn with_shard<T>(&self, key: HashedKey<'_>, visit: impl FnOnce(&mut Shard) -> T) -> T {
        visit(&mut self.shards.get(Default::default)[get_shard_index(key)].lock())
    }

    #[inline]
    pub fn get_cached(&self, key: &str, namespace: &Namespace) -> Option<ResolvedLimit> {
        let key = HashedKey::new(key);
        self.shards.with_current(|shards| {
            shards[get_shard_index(key)].lock().get_unexpired(key, namespace)
        })?
    }

    pub fn invalidate(&self, key_string: &str) {
        let key = HashedKey::new(key_string);
        let _pending = self.with_shard(key, |shard| {
            shard.find_entry(key).into_iter().for_each(|entry| entry.expires_at = 0);
            shard.pending.remove(key_string)
        });
    }

    /// Waits for the key's lookup, which it starts unless another call has.
    pub async fn look_up(
        self: &Arc<Self>,
        key_string: &str,
        namespace: &Namespace,
    ) -> ResolvedLimit {
        let key = HashedKey::new(key_string);
        let cached_or_pending = self.with_shard(key, |shard| {
            shard
                .get_unexpired(key, namespace)
                .ok_or_else(|| self.join_or_register_lookup(shard, key_string, namespace))
        });
        let (pending, answer) = match cached_or_pending {
            Ok(resolved) => return resolved,
            Err(lookup) => lookup,
        };
        let is_initiator = answer.map(|answer| (self.start_lookup)(key_string, answer)).is_some();
        let timeout = Timer::at(pending.started_at + self.timeout).map(|()| None);
        futures_lite::future::or(pending.result.map(Result::ok), timeout).await.unwrap_or_else(
            || {
                if is_initiator {
                    self.log_failure(
                        key_string,
                        &format!("no result within limit_timeout={:?}", self.timeout),
                    );
                }
                self.with_shard(key, |shard| self.get_last_good(shard, key))
            },
        )
    }

    /// Returns the key's pending lookup, with its `Answer` if the caller has to start it.
    fn join_or_register_lookup(
        self: &Arc<Self>,
        shard: &mut Shard,
        key: &str,
        namespace: &Namespace,
    ) -> (PendingLookup, Option<Answer>) {
        if let Some(pending) = shard
            .pending
            .get(key)
            .filter(|pending| pending.started_at.elapsed() < MAX_LOOKUP_DURATION)
        {
            return (pending.clone(), None);
        }
        shard.last_lookup_id += 1;
        let (sender, receiver) = oneshot::channel();
        let pending = PendingLookup {
            id: shard.last_lookup_id,
            started_at: Instant::now(),
            result: receiver.shared(),
        };
        shard.pending.insert(key.into(), pending.clone());
        let answer = Answer {
            cache: Arc::downgrade(self),
            clock: namespace.clock.clone(),
            namespace_id: namespace.id as u32,
            key: key.into(),
            lookup_id: pending.id,
            sender: Some(sender),
        };
        (pending, Some(answer))
    }

    fn get_failure_ttl(&self) -> u64 {
        self.ttl.min(MAX_FAILURE_TTL)
    }

    /// The limit that applies after a failed lookup.
    fn get_last_good(&self, shard: &mut Shard, key: HashedKey<'_>) -> ResolvedLimit {
        match shard.find_entry(key).filter(|entry| entry.has_succeeded) {
            Some(entry) => ResolvedLimit { limit: entry.limit.clone(), retry_lookup_after: 0 },
            // With a `limit_ttl` of zero, a refusal must still have a wait.
            None => ResolvedLimit {
                limit: None,
                retry_lookup_after: self.get_failure_ttl().max(100_000),
            },
        }
    }

    fn log_failure(&self, key: &str, cause: &str) {
        self.warnings.warn(&format!(
            "limit_for failed for key {}, so its last good limit or the default applies: {cause:?}",
            quote_truncated(key)
        ));
    }
}
