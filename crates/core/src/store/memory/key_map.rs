//! A map from keys to values that accounts for its bytes and can be swept in slices.
//!
//! Each length class of [`KeyRef`] has its own table, so that an entry is no larger than its key
//! needs. The empty key has a field instead of a table.

use std::ops::Range;

use hashbrown::HashTable;

use super::budget::BudgetReservation;
use crate::key::{HashedKey, KeyRef, MediumKey, ShortKey, estimate_allocation};

/// An upper bound on the first allocation of a table.
const INITIAL_TABLE_BYTES: usize = 512;

pub(super) trait HeapSize {
    /// The bytes that the value owns outside the table.
    fn heap_bytes(&self) -> usize;
}

trait TableKey {
    fn as_key_ref(&self) -> KeyRef<'_>;
}

impl TableKey for ShortKey {
    fn as_key_ref(&self) -> KeyRef<'_> {
        KeyRef::Short(*self)
    }
}

impl TableKey for MediumKey {
    fn as_key_ref(&self) -> KeyRef<'_> {
        KeyRef::Medium(*self)
    }
}

impl TableKey for Box<str> {
    fn as_key_ref(&self) -> KeyRef<'_> {
        KeyRef::Long(self)
    }
}

struct Table<K, V> {
    entries: HashTable<(K, V)>,
    /// The address of bucket 0, for `prefetch`. It is never dereferenced.
    first_bucket_address: usize,
}

impl<K: TableKey, V: HeapSize> Table<K, V> {
    const EMPTY: Self = Self { entries: HashTable::new(), first_bucket_address: 0 };

    fn hash_entry(entry: &(K, V)) -> u64 {
        entry.0.as_key_ref().hashed().hash
    }

    fn measure_entry(entry: &(K, V)) -> usize {
        entry.0.as_key_ref().heap_bytes() + entry.1.heap_bytes()
    }

    #[inline]
    fn measure_table(&self) -> usize {
        estimate_allocation(self.entries.allocation_size())
    }

    /// The bytes by which an insertion enlarges the table, after `pending_count` others.
    #[inline]
    fn get_growth_bytes(&self, pending_count: usize) -> usize {
        let is_full = self.entries.len() + pending_count >= self.entries.capacity();
        if is_full { self.measure_table().max(INITIAL_TABLE_BYTES) } else { 0 }
    }

    /// Prefetches the key's first bucket and the next two, which together hold most keys.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn prefetch(&self, hash: u64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        let entry_size = size_of::<(K, V)>();
        let bucket_index = hash as usize & (self.entries.num_buckets() - 1);
        let start = self.first_bucket_address.wrapping_sub((bucket_index + 2) * entry_size);
        for line_index in 0..=(3 * entry_size).div_ceil(64) {
            let address = start.wrapping_add((line_index * 64).min(3 * entry_size - 1));
            // SAFETY: a prefetch cannot fault, whatever the address.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)) };
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn prefetch(&self, _hash: u64) {}

    fn get(&self, key: &HashedKey<'_>) -> Option<&V> {
        Some(&self.entries.find(key.hash, |entry| entry.0.as_key_ref() == key.key)?.1)
    }

    fn insert(&mut self, hash: u64, entry: (K, V), budget: &BudgetReservation) {
        let (old_bytes, entry_bytes) = (self.measure_table(), Self::measure_entry(&entry));
        let inserted = self.entries.insert_unique(hash, entry, Self::hash_entry);
        // hashbrown stores its buckets at descending addresses.
        self.first_bucket_address = std::ptr::from_ref(inserted.get()).addr()
            + inserted.bucket_index() * size_of::<(K, V)>();
        budget.record_resize(old_bytes, self.measure_table() + entry_bytes);
    }

    fn remove(&mut self, key: &HashedKey<'_>, budget: &BudgetReservation) {
        let is_match = |entry: &(K, V)| entry.0.as_key_ref() == key.key;
        if let Ok(entry) = self.entries.find_entry(key.hash, is_match) {
            budget.record_resize(Self::measure_entry(&entry.remove().0), 0);
        }
    }

    /// Sweeps the part of `buckets` that is in this table, and makes `buckets` relative to the
    /// next. Returns whether this table has buckets after that part.
    fn sweep(
        &mut self,
        buckets: &mut Range<usize>,
        budget: &BudgetReservation,
        is_live: &mut impl FnMut(&mut V) -> bool,
    ) -> bool {
        let (bucket_count, mut freed_bytes) = (self.entries.num_buckets(), 0);
        for bucket_index in buckets.start..buckets.end.min(bucket_count) {
            if let Ok(mut entry) = self.entries.get_bucket_entry(bucket_index)
                && !is_live(&mut entry.get_mut().1)
            {
                freed_bytes += Self::measure_entry(&entry.remove().0);
            }
        }
        budget.record_resize(freed_bytes, 0);
        let has_more = buckets.end < bucket_count;
        *buckets =
            buckets.start.saturating_sub(bucket_count)..buckets.end.saturating_sub(bucket_count);
        has_more
    }

    fn shrink_if_sparse(&mut self, budget: &BudgetReservation) {
        if self.entries.len() <= self.entries.num_buckets() / 8 {
            let old_bytes = self.measure_table();
            self.entries.shrink_to(self.entries.len() * 2, Self::hash_entry);
            budget.record_resize(old_bytes, self.measure_table());
        }
    }

    fn iter(&self) -> impl Iterator<Item = (KeyRef<'_>, &V)> {
        self.entries.iter().map(|(key, value)| (key.as_key_ref(), value))
    }
}

/// The map records the bytes of the entries that it inserts and removes. Code that resizes a value
/// in place records that change itself.
#[repr(C)]
pub(super) struct KeyMap<V> {
    short: Table<ShortKey, V>,
    empty: Option<V>,
    medium: Table<MediumKey, V>,
    long: Table<Box<str>, V>,
}

impl<V: HeapSize> KeyMap<V> {
    pub fn new() -> Self {
        Self { short: Table::EMPTY, empty: None, medium: Table::EMPTY, long: Table::EMPTY }
    }

    pub fn len(&self) -> usize {
        let table_lengths =
            self.short.entries.len() + self.medium.entries.len() + self.long.entries.len();
        usize::from(self.empty.is_some()) + table_lengths
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get(&self, key: &HashedKey<'_>) -> Option<&V> {
        match key.key {
            KeyRef::Empty => self.empty.as_ref(),
            KeyRef::Short(_) => self.short.get(key),
            KeyRef::Medium(_) => self.medium.get(key),
            KeyRef::Long(_) => self.long.get(key),
        }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, &HashedKey { key, hash }: &HashedKey<'_>) -> Option<&mut V> {
        Some(match key {
            KeyRef::Empty => self.empty.as_mut()?,
            KeyRef::Short(key) => &mut self.short.entries.find_mut(hash, |entry| entry.0 == key)?.1,
            KeyRef::Medium(key) => {
                &mut self.medium.entries.find_mut(hash, |entry| entry.0 == key)?.1
            }
            KeyRef::Long(key) => &mut self.long.entries.find_mut(hash, |entry| *entry.0 == *key)?.1,
        })
    }

    /// Starts loading the key's most likely bucket. A lookup in a large table would otherwise have
    /// two consecutive cache misses: the control bytes, and then the bucket.
    #[inline(always)]
    pub fn prefetch(&self, key: &HashedKey<'_>) {
        match key.key {
            KeyRef::Empty => {}
            KeyRef::Short(_) => self.short.prefetch(key.hash),
            KeyRef::Medium(_) => self.medium.prefetch(key.hash),
            KeyRef::Long(_) => self.long.prefetch(key.hash),
        }
    }

    /// The bytes by which inserting `key` would enlarge its table.
    #[inline]
    pub fn get_growth_bytes(&self, key: &HashedKey<'_>) -> usize {
        self.get_growth_bytes_after(key, 0)
    }

    /// The same, if `pending_count` other keys are inserted first.
    #[inline]
    pub fn get_growth_bytes_after(&self, key: &HashedKey<'_>, pending_count: usize) -> usize {
        match key.key {
            KeyRef::Empty => 0,
            KeyRef::Short(_) => self.short.get_growth_bytes(pending_count),
            KeyRef::Medium(_) => self.medium.get_growth_bytes(pending_count),
            KeyRef::Long(_) => self.long.get_growth_bytes(pending_count),
        }
    }

    /// The bytes that inserting `key` would allocate, without those of its value.
    #[inline]
    pub fn get_insertion_bytes(&self, key: &HashedKey<'_>) -> usize {
        self.get_growth_bytes(key) + key.key.heap_bytes()
    }

    /// `key` must not be in the map.
    pub fn insert(&mut self, key: &HashedKey<'_>, value: V, budget: &BudgetReservation) {
        match key.key {
            KeyRef::Empty => budget.record_resize(0, self.empty.insert(value).heap_bytes()),
            KeyRef::Short(short) => self.short.insert(key.hash, (short, value), budget),
            KeyRef::Medium(medium) => self.medium.insert(key.hash, (medium, value), budget),
            KeyRef::Long(long) => self.long.insert(key.hash, (long.into(), value), budget),
        }
    }

    pub fn remove(&mut self, key: &HashedKey<'_>, budget: &BudgetReservation) {
        match key.key {
            KeyRef::Empty => {
                budget.record_resize(self.empty.take().map_or(0, |value| value.heap_bytes()), 0);
            }
            KeyRef::Short(_) => self.short.remove(key, budget),
            KeyRef::Medium(_) => self.medium.remove(key, budget),
            KeyRef::Long(_) => self.long.remove(key, budget),
        }
    }

    /// Removes the values in `buckets` for which `is_live` is false, and returns whether there are
    /// more buckets. The buckets of the tables are numbered consecutively. The last slice also
    /// shrinks sparse tables, so that an empty map has no allocation.
    pub fn sweep(
        &mut self,
        mut buckets: Range<usize>,
        budget: &BudgetReservation,
        mut is_live: impl FnMut(&mut V) -> bool,
    ) -> bool {
        if self.short.sweep(&mut buckets, budget, &mut is_live)
            || self.medium.sweep(&mut buckets, budget, &mut is_live)
            || self.long.sweep(&mut buckets, budget, &mut is_live)
        {
            return true;
        }
        if self.empty.as_mut().is_some_and(|value| !is_live(value)) {
            self.remove(&KeyRef::Empty.hashed(), budget);
        }
        self.short.shrink_if_sparse(budget);
        self.medium.shrink_if_sparse(budget);
        self.long.shrink_if_sparse(budget);
        false
    }

    pub fn iter(&self) -> impl Iterator<Item = (KeyRef<'_>, &V)> {
        let empty = self.empty.iter().map(|value| (KeyRef::Empty, value));
        empty.chain(self.short.iter()).chain(self.medium.iter()).chain(self.long.iter())
    }

    pub fn keys(&self) -> impl Iterator<Item = KeyRef<'_>> {
        self.iter().map(|(key, _)| key)
    }

    /// The bytes of the tables, without those that the entries own.
    pub fn measure_tables(&self) -> usize {
        self.short.measure_table() + self.medium.measure_table() + self.long.measure_table()
    }
}
