//! The keys of one limiter name, partitioned into shards.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

use crossbeam_utils::CachePadded;
use smallvec::SmallVec;

use super::budget::{BudgetReservation, StoreBudget};
use super::shard::{MAX_NEW_KEY_BYTES, Shard, ShardKeyState};
use crate::algorithm::event_log::EventResult;
use crate::key::{HashedKey, bound_key};
use crate::runtime::clock::{Clock, Timestamps};
use crate::runtime::sync::lock;
use crate::store::backend::EventRequest;
use crate::store::operation::{Operation, StoreItem, StoreResponses, all_allowed};
use crate::store::transaction::{self, CapacityError, KeyState, Transaction};

pub(super) const MAX_SHARD_COUNT: usize = 96;
/// The number of buckets that a sweep visits before it releases the shard's lock.
const SWEEP_SLICE_BUCKETS: usize = 2048;
const MAX_SWEEP_DELAY_MICROS: u64 = 60_000_000;

/// The keyspaces of all memory stores. Its lock is held while a shard is created, so that the
/// holder sees every shard. It is acquired before any shard's lock.
pub(super) static KEYSPACES: Mutex<Vec<Weak<MemoryKeyspace>>> = Mutex::new(Vec::new());

type PaddedShard = CachePadded<Mutex<Shard>>;

pub(crate) struct MemoryKeyspace {
    pub(super) clock: Clock,
    /// Created on first use, so that a limiter with few keys is small.
    shards: [OnceLock<Box<PaddedShard>>; MAX_SHARD_COUNT],
    /// A small store has a smaller mask, and so uses only the first shards.
    shard_hash_mask: u64,
    pub(super) budget: CachePadded<BudgetReservation>,
    /// Whether a limiter uses the `decision_counts` of the shards.
    pub(super) has_counter_owner: AtomicBool,
    next_sweep_at: AtomicU64,
}

impl MemoryKeyspace {
    pub(super) fn new(clock: Clock, budget: &Arc<StoreBudget>) -> Arc<Self> {
        let keyspace = Arc::new(Self {
            clock,
            shards: [const { OnceLock::new() }; MAX_SHARD_COUNT],
            shard_hash_mask: 0xffff
                >> 22_u32.saturating_sub(budget.max_bytes.max(1).ilog2()).min(4),
            budget: BudgetReservation::new(budget.clone()).into(),
            has_counter_owner: AtomicBool::new(false),
            next_sweep_at: AtomicU64::new(0),
        });
        let mut keyspaces = lock(&KEYSPACES);
        if keyspaces.len() == keyspaces.capacity() {
            keyspaces.retain(|keyspace| keyspace.strong_count() > 0);
            let live_count = keyspaces.len();
            keyspaces.shrink_to(live_count * 2);
            keyspaces.reserve(live_count);
        }
        keyspaces.push(Arc::downgrade(&keyspace));
        keyspace
    }

    /// The first shard gets twice the keys of the last, so that their tables double at different
    /// times. That spreads the pauses, and keeps the bytes per key constant as keys are added.
    #[inline]
    fn get_shard_slot(&self, hash: u64) -> &OnceLock<Box<PaddedShard>> {
        let fraction = (hash >> 36) & self.shard_hash_mask;
        &self.shards[((fraction * ((4 << 16) - fraction)) >> 27) as usize]
    }

    #[inline]
    pub(super) fn find_shard(&self, hash: u64) -> Option<&Mutex<Shard>> {
        Some(self.get_shard_slot(hash).get()?)
    }

    /// The caller must not hold the lock of a shard.
    #[inline]
    fn get_or_create_shard(&self, hash: u64) -> &Mutex<Shard> {
        self.find_shard(hash).unwrap_or_else(|| self.create_shard(hash))
    }

    #[cold]
    fn create_shard(&self, hash: u64) -> &Mutex<Shard> {
        let _keyspaces = lock(&KEYSPACES);
        self.get_shard_slot(hash).get_or_init(|| {
            self.budget.record_resize(0, size_of::<PaddedShard>() + align_of::<PaddedShard>());
            Box::new(Mutex::new(Shard::new()).into())
        })
    }

    pub(super) fn iter_shards(&self) -> impl Iterator<Item = &Mutex<Shard>> {
        (0..MAX_SHARD_COUNT).filter_map(|index| self.get_shard(index))
    }

    pub(super) fn get_shard(&self, index: usize) -> Option<&Mutex<Shard>> {
        Some(self.shards[index].get()?)
    }

    /// Reads the clocks for a locked shard. `unix_time` is zero unless it is needed.
    #[inline]
    pub(super) fn read_clocks(&self, shard: &mut Shard, needs_unix_time: bool) -> Timestamps {
        let unix_time = if needs_unix_time { self.clock.unix_time() } else { 0 };
        Timestamps { monotonic: shard.clock.monotonic(&self.clock), unix_time }
    }

    pub(super) fn execute(
        operation: &Operation,
        items: &[StoreItem<'_, Self>],
    ) -> Result<StoreResponses, CapacityError> {
        let [item] = items else { return Self::execute_batch(operation, items) };
        let (keyspace, stored_key) = (item.keyspace, bound_key(item.key));
        let key = &HashedKey::new(&stored_key);
        let shard = &mut *lock(keyspace.get_or_create_shard(key.hash));
        shard.tables.prefetch(key, item.limit);
        let now = keyspace.read_clocks(shard, item.limit.needs_unix_time());
        let mut state =
            ShardKeyState { shard, key, now, budget: &keyspace.budget, clock: &keyspace.clock };
        transaction::execute(&mut state, operation, std::slice::from_ref(item))
    }

    #[inline(never)]
    fn execute_batch(
        operation: &Operation,
        items: &[StoreItem<'_, Self>],
    ) -> Result<StoreResponses, CapacityError> {
        let stored_keys: SmallVec<[_; 4]> = items.iter().map(|item| bound_key(item.key)).collect();
        let keys = items.iter().zip(&stored_keys).map(|(item, key)| (item.keyspace, &**key));
        let needs_unix_time = items.iter().any(|item| item.limit.needs_unix_time());
        let mut transaction = BatchTransaction::lock(keys, needs_unix_time);
        // A refusal needs no capacity.
        if *operation == Operation::Charge
            && !transaction.has_capacity_for_new_keys(items)
            && all_allowed(&transaction::execute(&mut transaction, &Operation::Peek, items)?)
        {
            return Err(CapacityError);
        }
        transaction::execute(&mut transaction, operation, items)
    }

    pub(super) fn execute_event_operation(
        &self,
        request: &EventRequest<'_>,
    ) -> Result<EventResult, CapacityError> {
        let stored_key = bound_key(request.key);
        let key = HashedKey::new(&stored_key);
        let mut shard = lock(self.get_or_create_shard(key.hash));
        let operation = (&**request.list_configs, &request.operation);
        shard.execute_event_operation(&key, operation, self.clock.unix_time(), &self.budget)
    }

    /// Removes expired state. Unless `is_forced`, a table is swept at most twice per period.
    pub(super) fn sweep(&self, is_forced: bool) {
        if !is_forced && self.clock.monotonic() < self.next_sweep_at.load(Ordering::Relaxed) {
            return;
        }
        let (budget, mut next_delay) = (&*self.budget, MAX_SWEEP_DELAY_MICROS);
        for mutex in self.iter_shards() {
            let mut shard = lock(mutex);
            let now = self.read_clocks(&mut shard, true);
            for index in 0..shard.tables.slot_count() {
                let Some(table) = shard.tables.get_slot(index) else { continue };
                let delay = (table.rule.period / 2).min(MAX_SWEEP_DELAY_MICROS);
                next_delay = next_delay.min(delay);
                if is_forced || now.monotonic >= table.swept_at + delay {
                    shard = self.sweep_in_slices(mutex, shard, |shard, buckets, now| {
                        shard
                            .tables
                            .get_slot(index)
                            .is_some_and(|table| table.sweep(buckets, now, budget))
                    });
                }
            }
            shard = self.sweep_in_slices(mutex, shard, |shard, buckets, now| {
                shard.sweep_metadata(buckets, now, budget)
            });
            shard = self.sweep_in_slices(mutex, shard, |shard, buckets, now| {
                shard.sweep_event_logs(buckets, now.unix_time, budget)
            });
            shard.tables.remove_empty(budget);
        }
        self.next_sweep_at.store(self.clock.monotonic() + next_delay, Ordering::Relaxed);
    }

    /// Calls `sweep_slice` until it returns false, releasing the lock between calls. The clocks
    /// are read for each slice, because a state must never see an earlier time than it has seen.
    fn sweep_in_slices<'a>(
        &self,
        mutex: &'a Mutex<Shard>,
        mut shard: MutexGuard<'a, Shard>,
        mut sweep_slice: impl FnMut(&mut Shard, std::ops::Range<usize>, Timestamps) -> bool,
    ) -> MutexGuard<'a, Shard> {
        for start in (0..).step_by(SWEEP_SLICE_BUCKETS) {
            let now = self.read_clocks(&mut shard, true);
            if !sweep_slice(&mut shard, start..start + SWEEP_SLICE_BUCKETS, now) {
                break;
            }
            drop(shard);
            // The mutex is not fair, so let a waiting thread acquire it.
            std::thread::yield_now();
            shard = lock(mutex);
        }
        shard
    }

    pub(super) fn sweep_and_check_empty(&self) -> bool {
        self.sweep(true);
        self.iter_shards().all(|shard| lock(shard).is_empty())
    }
}

impl Transaction for ShardKeyState<'_> {
    #[inline]
    fn open(&mut self, _item_index: usize) -> impl KeyState {
        ShardKeyState { shard: self.shard, ..*self }
    }
}

/// The locked shards of a call with several items.
struct BatchTransaction<'a> {
    shards: SmallVec<[(MutexGuard<'a, Shard>, Timestamps); 4]>,
    items: SmallVec<[BatchItem<'a>; 4]>,
}

struct BatchItem<'a> {
    keyspace: &'a MemoryKeyspace,
    key: HashedKey<'a>,
    shard_index: usize,
}

impl<'a> BatchTransaction<'a> {
    /// Locks in address order, so that no two calls deadlock.
    fn lock(
        keys: impl Iterator<Item = (&'a MemoryKeyspace, &'a str)>,
        needs_unix_time: bool,
    ) -> Self {
        let items: SmallVec<[_; 4]> = keys
            .map(|(keyspace, key)| BatchItem { keyspace, key: HashedKey::new(key), shard_index: 0 })
            .collect();
        let get_shard = |item: &BatchItem<'a>| item.keyspace.get_or_create_shard(item.key.hash);
        let mut order: SmallVec<[_; 4]> = items.iter().map(get_shard).zip(0..).collect();
        order.sort_unstable_by_key(|(mutex, _)| std::ptr::from_ref(*mutex));
        let mut transaction = Self { shards: SmallVec::new(), items };
        for group in order.chunk_by(|first, second| std::ptr::eq(first.0, second.0)) {
            for &(_, item_index) in group {
                transaction.items[item_index].shard_index = transaction.shards.len();
            }
            transaction.shards.push((lock(group[0].0), Timestamps { monotonic: 0, unix_time: 0 }));
        }
        let keyspace = transaction.items[0].keyspace;
        for (shard, now) in &mut transaction.shards {
            *now = keyspace.read_clocks(shard, needs_unix_time);
        }
        transaction
    }

    /// Checks the items' new keys together, since one can fill the table that another then enlarges.
    fn has_capacity_for_new_keys(&mut self, items: &[StoreItem<'_, MemoryKeyspace>]) -> bool {
        let (mut needed_bytes, mut pending_count) = (0, 0);
        self.items.iter().zip(items).all(|(BatchItem { keyspace, key, shard_index }, item)| {
            if item.params.cost == 0 || keyspace.budget.can_double(MAX_NEW_KEY_BYTES * items.len())
            {
                return true;
            }
            for rule in item.limit.rules() {
                let table = self.shards[*shard_index].0.tables.find(rule);
                if let Some(table) = table.filter(|table| table.states.get(key).is_none()) {
                    needed_bytes += table.states.get_growth_bytes_after(key, pending_count)
                        + key.key.heap_bytes();
                    pending_count += 1;
                }
            }
            needed_bytes <= keyspace.budget.get_new_key_allowance()
        })
    }
}

impl Transaction for BatchTransaction<'_> {
    fn open(&mut self, item_index: usize) -> impl KeyState {
        let BatchItem { keyspace, key, shard_index } = &self.items[item_index];
        let (shard, now) = &mut self.shards[*shard_index];
        ShardKeyState { shard, key, now: *now, budget: &keyspace.budget, clock: &keyspace.clock }
    }
}
