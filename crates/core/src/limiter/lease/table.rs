//! One process's lease states for one limiter.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use hashbrown::HashTable;
use parking_lot::Mutex;

use super::state::LeaseState;
use crate::limit::Limit;
use crate::runtime::{fork, scheduler};
use crate::store::Namespace;
use crate::store::operation::{ChargeParams, Operation, StoreItem};

const SHARD_COUNT: usize = 16;
const EXPIRY_INTERVAL: Duration = Duration::from_millis(50);

type Shard = Mutex<HashTable<(Box<str>, LeaseState)>>;

pub(super) struct LeaseTable {
    namespace: Arc<Namespace>,
    hasher: ahash::RandomState,
    shards: [CachePadded<Shard>; SHARD_COUNT],
    next_renewal_id: AtomicU64,
    /// The expiry task runs only while the table has keys, so an idle limiter costs nothing.
    has_expiry_task: AtomicBool,
}

impl LeaseTable {
    pub fn new(namespace: &Arc<Namespace>) -> Self {
        let (hasher, shards, next_renewal_id, has_expiry_task) = Default::default();
        Self { namespace: namespace.clone(), hasher, shards, next_renewal_id, has_expiry_task }
    }

    pub fn generate_renewal_id(&self) -> u64 {
        self.next_renewal_id.fetch_add(1, Ordering::Relaxed)
    }

    #[inline]
    fn select_shard(&self, key: &str) -> (u64, &Shard) {
        let hash = self.hasher.hash_one(key);
        // The hash table itself uses the lowest and the highest bits.
        (hash, &self.shards[(hash >> 32) as usize % SHARD_COUNT])
    }

    /// Calls `visit` with the key's state, if it has one, and the time.
    #[inline]
    pub fn with_state<T>(
        &self,
        key: &str,
        visit: impl FnOnce(&mut LeaseState, u64) -> Option<T>,
    ) -> Option<T> {
        let (hash, shard) = self.select_shard(key);
        let mut shard = shard.lock();
        let (_, state) = shard.find_mut(hash, |(other, _)| **other == *key)?;
        // Read under the lock, or waiting for it could let a permit be spent after its lease ended.
        visit(state, self.namespace.clock.monotonic())
    }

    /// The same, but creates a state for `limit` if the key has none.
    pub fn with_state_or_new<T>(
        self: &Arc<Self>,
        key: &str,
        limit: &Limit,
        visit: impl FnOnce(&mut LeaseState, u64) -> T,
    ) -> T {
        let (hash, shard) = self.select_shard(key);
        let mut shard = shard.lock();
        let now = self.namespace.clock.monotonic();
        let rehash = |(key, _): &(Box<str>, _)| self.hasher.hash_one(&**key);
        let entry = shard.entry(hash, |(other, _)| **other == *key, rehash);
        let (_, state) =
            entry.or_insert_with(|| (key.into(), LeaseState::new(limit, now))).into_mut();
        if !state.has_limit(limit) {
            self.return_unused_permits(key, state);
            *state = LeaseState::new(limit, now);
        }
        let result = visit(state, now);
        drop(shard);
        self.ensure_expiry_task();
        result
    }

    /// Ends the key's lease, and refunds what is left of it.
    pub fn return_unused_permits(&self, key: &str, state: &mut LeaseState) {
        if let Some((unused, token)) = state.end_lease() {
            let item = StoreItem {
                keyspace: &*self.namespace,
                key,
                limit: &state.limit,
                params: ChargeParams::with_cost(unused),
            };
            Namespace::execute_detached(&Operation::Refund(token), item);
        }
    }

    fn ensure_expiry_task(self: &Arc<Self>) {
        if self.has_expiry_task.swap(true, Ordering::SeqCst) {
            return;
        }
        let (table, generation) = (Arc::downgrade(self), fork::generation());
        scheduler::schedule_periodic(EXPIRY_INTERVAL, move || {
            let Some(table) = table.upgrade().filter(|_| generation == fork::generation()) else {
                return false;
            };
            // Cleared before the scan, so that a key added during it schedules a task of its own.
            table.has_expiry_task.store(false, Ordering::SeqCst);
            table.expire_leases(table.namespace.clock.monotonic())
                && !table.has_expiry_task.swap(true, Ordering::SeqCst)
        });
    }

    /// Ends the leases that have expired at `now`, and removes idle keys. Returns whether any remain.
    fn expire_leases(&self, now: u64) -> bool {
        let mut has_keys = false;
        for shard in &self.shards {
            let mut shard = shard.lock();
            shard.retain(|(key, state)| {
                if !state.is_live(now) {
                    self.return_unused_permits(key, state);
                }
                !state.is_idle(now)
            });
            let capacity = shard.len() * 4;
            shard.shrink_to(capacity, |(key, _)| self.hasher.hash_one(&**key));
            has_keys |= capacity > 0;
        }
        has_keys
    }
}

impl Drop for LeaseTable {
    fn drop(&mut self) {
        self.expire_leases(u64::MAX);
    }
}
