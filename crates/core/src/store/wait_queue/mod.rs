//! This process's waiters on the keys of one namespace. At most one lock is held at a time.

mod key_queues;

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hashbrown::HashTable;
pub(crate) use key_queues::{GroupId, KeyQueues, Position, QueueBacklog, QueueEntry};
use once_cell::race::OnceBox;

use crate::key::HashedKey;
use crate::runtime::clock::Clock;
use crate::runtime::fork::{self, PerProcess};
use crate::runtime::scheduler::schedule_periodic;
use crate::runtime::sync::lock;
use crate::runtime::waiter::{NO_EXECUTOR, Waiter};

const SHARD_COUNT: usize = 16;
const FILTER_SIZE: usize = 1024;
/// How long a runnable waiter keeps its turn without running, in microseconds.
const STALL_TIMEOUT: u64 = 250_000;
/// Tests step through waits by hand, so their order must not depend on the machine's load.
const MANUAL_CLOCK_STALL_TIMEOUT: u64 = 5_000_000;
const MONITOR_INTERVAL: Duration = Duration::from_millis(50);

/// For each hash bucket, the number of keys with waiters.
type Filter = [AtomicU32; FILTER_SIZE];

type Shard = Mutex<HashTable<(Box<str>, KeyQueues)>>;

pub(crate) struct WaitQueues {
    /// Allocated by the first waiter.
    filter: OnceBox<Arc<Filter>>,
    table: PerProcess<QueueTable>,
    release_count: AtomicU64,
    pub stall_timeout: u64,
}

struct QueueTable {
    filter: Arc<Filter>,
    shards: [Shard; SHARD_COUNT],
    stall_timeout: u64,
}

#[inline]
fn get_filter_index(hash: u64) -> usize {
    (hash >> 24) as usize % FILTER_SIZE
}

impl WaitQueues {
    pub fn new(clock: &Clock) -> Self {
        let stall_timeout =
            if *clock == Clock::System { STALL_TIMEOUT } else { MANUAL_CLOCK_STALL_TIMEOUT };
        let (filter, table, release_count) = Default::default();
        Self { filter, table, release_count, stall_timeout }
    }

    /// Whether the key with this hash may have waiters. A false positive only costs time.
    #[inline]
    pub fn may_have_waiters(&self, hash: u64) -> bool {
        self.filter
            .get()
            .is_some_and(|filter| filter[get_filter_index(hash)].load(Ordering::SeqCst) > 0)
    }

    /// The same, and hashes `key` only if the namespace has had waiters.
    #[inline]
    pub fn may_have_waiters_on(&self, key: &str) -> bool {
        self.filter.get().is_some() && self.may_have_waiters(HashedKey::new(key).hash)
    }

    /// Calls `visit` with the key's queues locked, if it has waiters.
    #[inline]
    pub fn with_existing<T>(
        &self,
        key: &str,
        visit: impl FnOnce(&mut KeyQueues) -> T,
    ) -> Option<T> {
        self.may_have_waiters_on(key).then(|| self.with_key(key, visit))
    }

    /// Calls `visit` with the key's queues locked, and then notifies the waiters that it woke.
    pub fn with_key<T>(&self, key: &str, visit: impl FnOnce(&mut KeyQueues) -> T) -> T {
        let filter = self
            .filter
            .get_or_init(|| Box::new(Arc::new([const { AtomicU32::new(0) }; FILTER_SIZE])));
        let create_table = || QueueTable {
            filter: filter.clone(),
            shards: Default::default(),
            stall_timeout: self.stall_timeout,
        };
        self.table.get(create_table).with_key(key, visit)
    }

    /// Makes the key's first waiter try again, because permits were freed or its limit changed.
    pub fn wake_first_waiter(&self, key: &str) {
        self.release_count.fetch_add(1, Ordering::SeqCst);
        self.with_existing(key, KeyQueues::wake_first_waiter);
    }

    /// Changes on each [`wake_first_waiter`](Self::wake_first_waiter). A call compares it before an
    /// attempt and after joining a queue, so that it misses no wake-up in between.
    pub fn get_release_count(&self) -> u64 {
        self.release_count.load(Ordering::SeqCst)
    }
}

impl QueueTable {
    fn with_key<T>(self: &Arc<Self>, key: &str, visit: impl FnOnce(&mut KeyQueues) -> T) -> T {
        let hash = HashedKey::new(key).hash;
        let key_count = &self.filter[get_filter_index(hash)];
        let mut shard = lock(&self.shards[(hash >> 36) as usize % SHARD_COUNT]);
        let rehash = |(key, _): &(Box<str>, _)| HashedKey::new(key).hash;
        let mut entry =
            shard.entry(hash, |(other, _)| **other == *key, rehash).or_insert_with(|| {
                key_count.fetch_add(1, Ordering::SeqCst);
                (key.into(), KeyQueues::default())
            });
        let queues = &mut entry.get_mut().1;
        let result = visit(queues);
        let wakeups = std::mem::take(&mut queues.wakeups);
        let starts_monitor =
            queues.needs_monitor && !std::mem::replace(&mut queues.has_monitor, true);
        if queues.get_waiter_count() == 0 {
            entry.remove();
            key_count.fetch_sub(1, Ordering::SeqCst);
            let capacity = (shard.len() * 4).max(16);
            shard.shrink_to(capacity, rehash);
        }
        drop(shard);
        if starts_monitor {
            self.start_monitor(key.into());
        }
        wakeups.into_iter().for_each(Waiter::notify);
        result
    }

    /// Evicts stalled waiters for as long as the key's queues exist.
    fn start_monitor(self: &Arc<Self>, key: Box<str>) {
        let (table, generation) = (Arc::downgrade(self), fork::generation());
        schedule_periodic(MONITOR_INTERVAL, move || {
            let table = table.upgrade().filter(|_| generation == fork::generation());
            table.is_some_and(|table| {
                table.with_key(&key, |queues| {
                    queues.evict_stalled_waiters(
                        &queues.list_group_ids(),
                        NO_EXECUTOR,
                        table.stall_timeout,
                    );
                    queues.has_monitor
                })
            })
        });
    }
}
