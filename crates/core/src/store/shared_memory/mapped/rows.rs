//! The locked rows of one call.

use std::cell::Cell;

use serde::Serialize;
use serde::de::DeserializeOwned;
use smallvec::SmallVec;

use super::entry::{RowKey, RowKind, append_bytes, unpack_bytes};
use super::error::{SegmentError, SegmentResult, Structure};
use super::rebuild::sweep_segment;
use super::region::{Lookup, LookupStatus, RegionField};
use super::segment::Segment;
use super::shard::{LockedShard, commit_shards};
use crate::runtime::clock::Clock;
use crate::store::record::{DamagedRecord, OpenRecord, Record, RowTransaction};

/// A thread frees its buffers after a row of more words than this.
const MAX_RETAINED_BUFFER_WORDS: usize = 4096;

/// Reused by a thread's calls, so that a decision on an existing key allocates nothing.
#[derive(Default)]
struct Buffers {
    entry: Vec<u64>,
    records: Vec<OpenRecord>,
}

thread_local!(static BUFFERS: Cell<Option<Box<Buffers>>> = const { Cell::new(None) });

/// Returns the buffers to the thread when dropped. A refund in a destructor may run after the
/// thread's locals are gone, and then has buffers of its own.
struct BufferLease(Option<Box<Buffers>>);

impl BufferLease {
    #[inline]
    fn new() -> Self {
        Self(BUFFERS.try_with(Cell::take).ok().flatten())
    }

    #[inline]
    fn get_buffers(&mut self) -> &mut Buffers {
        self.0.get_or_insert_default()
    }
}

impl Drop for BufferLease {
    #[inline]
    fn drop(&mut self) {
        let buffers =
            self.0.take_if(|buffers| buffers.entry.capacity() <= MAX_RETAINED_BUFFER_WORDS);
        let _ = BUFFERS.try_with(|cell| cell.set(buffers));
    }
}

pub(super) struct Row<'a> {
    key: RowKey<'a>,
    tag: u32,
    shard_index: usize,
    /// `None` until the row has been looked up under the current locks.
    lookup: Option<Lookup>,
}

impl<'a> Row<'a> {
    #[inline(always)]
    pub fn new(segment: &Segment, keyspace_id: u64, kind: RowKind, key: &'a str) -> Self {
        let key = RowKey::new(keyspace_id, kind, key);
        let (shard_index, tag) = segment.hash_key(&key);
        Self { key, tag, shard_index, lookup: None }
    }
}

pub(super) struct LockedRows<'call, 'a> {
    rows: &'call mut [Row<'a>],
    /// In index order.
    shards: &'call mut [LockedShard<'a>],
    entry: &'call mut Vec<u64>,
    clock: &'a Clock,
    unix_time: u64,
    /// The position in `shards` of the shard that was last written to.
    last_position: usize,
}

/// Locks the shards of `rows`, runs `work` and commits what it saved. `work` runs again after a
/// region has grown.
pub(super) fn transact_rows<'a, T>(
    segment: &'a Segment,
    clock: &'a Clock,
    rows: &mut [Row<'a>],
    work: impl Fn(&mut LockedRows<'_, 'a>, &mut Vec<OpenRecord>) -> SegmentResult<T>,
) -> SegmentResult<T> {
    let shard_bits = rows.iter().fold(0u64, |bits, row| bits | 1 << row.shard_index);
    // A busy shard releases the others, so a stopped process delays only the keys that it locked.
    let lock_shards = || {
        let (mut shards, mut remaining_bits) = (SmallVec::<[_; 4]>::new(), shard_bits);
        while remaining_bits != 0 {
            shards.push(LockedShard::try_lock(segment, remaining_bits.trailing_zeros() as usize)?);
            remaining_bits &= remaining_bits - 1;
        }
        Ok(shards)
    };
    transact(segment, clock, rows, lock_shards, work)
}

/// [`transact_rows`] for one row. With lengths that are known at compile time, it takes about
/// half the instructions.
#[inline(always)]
pub(super) fn transact_row<'a, T>(
    segment: &'a Segment,
    clock: &'a Clock,
    row: Row<'a>,
    work: impl Fn(&mut LockedRows<'_, 'a>, &mut Vec<OpenRecord>) -> SegmentResult<T>,
) -> SegmentResult<T> {
    let shard_index = row.shard_index;
    let lock_shard = || Ok([LockedShard::try_lock(segment, shard_index)?]);
    transact(segment, clock, &mut [row], lock_shard, work)
}

#[inline(always)]
fn transact<'a, T, Shards: AsMut<[LockedShard<'a>]>>(
    segment: &'a Segment,
    clock: &'a Clock,
    rows: &mut [Row<'a>],
    lock_shards: impl Fn() -> SegmentResult<Shards>,
    work: impl Fn(&mut LockedRows<'_, 'a>, &mut Vec<OpenRecord>) -> SegmentResult<T>,
) -> SegmentResult<T> {
    let mut buffers = BufferLease::new();
    let (mut rebuild_count, mut has_swept) = (0, false);
    loop {
        let mut guards = lock_shards()?;
        let (shards, Buffers { entry, records }) = (guards.as_mut(), buffers.get_buffers());
        let mut locked = LockedRows { rows, shards, entry, clock, unix_time: 0, last_position: 0 };
        let result = work(&mut locked, records);
        let LockedRows { unix_time, last_position, .. } = locked;
        if !matches!(result, Err(SegmentError::RegionFull)) {
            if result.is_ok() {
                commit_shards(shards)?;
            }
            return result;
        }
        let (shard_index, growth) =
            (shards[last_position].index, shards[last_position].grow_region(unix_time));
        drop(guards);
        rows.iter_mut().for_each(|row| row.lookup = None);
        rebuild_count += 1;
        match growth {
            // Other processes keep taking the new space, so retry within the caller's timeout.
            Ok(()) if rebuild_count > 2 * rows.len() => {
                return Err(SegmentError::Busy(shard_index));
            }
            Ok(()) => {}
            Err(SegmentError::MaxBytesReached | SegmentError::FileSystemFull) if !has_swept => {
                sweep_segment(segment, || clock.unix_time(), true);
                has_swept = true;
            }
            Err(error) => return Err(error),
        }
    }
}

impl LockedRows<'_, '_> {
    #[inline]
    fn get_shard_position(&self, row_index: usize) -> usize {
        let shard_index = self.rows[row_index].shard_index;
        self.shards[1..].iter().take_while(|shard| shard.index <= shard_index).count()
    }

    #[inline(always)]
    fn find_row(&mut self, row_index: usize) -> SegmentResult<Lookup> {
        let shard = &self.shards[self.get_shard_position(row_index)];
        let row = &mut self.rows[row_index];
        Ok(*row.lookup.insert(shard.find_entry(&row.key, row.tag, self.entry)?))
    }

    /// Empty if there is no such row.
    #[inline(always)]
    pub fn load_payload(&mut self, row_index: usize) -> SegmentResult<&[u64]> {
        match self.find_row(row_index)?.status {
            LookupStatus::Found { .. } => {
                Ok(&self.entry[self.rows[row_index].key.get_payload_offset()..])
            }
            LookupStatus::Missing => Ok(&[]),
            LookupStatus::Damaged => Err(SegmentError::Damaged(Structure::Record)),
        }
    }

    /// Zero if there is no such row.
    pub fn load_expiry(&mut self, row_index: usize) -> SegmentResult<u64> {
        let is_stored = !self.load_payload(row_index)?.is_empty();
        Ok(if is_stored { self.entry[super::entry::EXPIRY] } else { 0 })
    }

    /// Deletes the row instead if `expires_at` has passed.
    #[inline(always)]
    fn save_payload(
        &mut self,
        row_index: usize,
        expires_at: u64,
        append_payload: impl FnOnce(&mut Vec<u64>),
    ) -> SegmentResult<()> {
        let lookup = self.rows[row_index].lookup.map_or_else(|| self.find_row(row_index), Ok)?;
        self.last_position = self.get_shard_position(row_index);
        let (row, shard) = (&self.rows[row_index], &mut self.shards[self.last_position]);
        if expires_at > self.unix_time {
            row.key.start_entry(self.entry, expires_at);
            append_payload(self.entry);
        } else if matches!(lookup.status, LookupStatus::Missing) {
            return Ok(());
        } else {
            row.key.start_entry(self.entry, 0);
            shard.region.inspect(|region| region.set_field(RegionField::ScannedAt, 0));
        }
        shard.stage_entry(lookup, row.tag, self.entry)
    }

    /// The payload is a length in bytes, and a value encoded with postcard.
    pub fn load_value<T: DeserializeOwned>(
        &mut self,
        row_index: usize,
    ) -> SegmentResult<Option<T>> {
        let Some((&length, words)) = self.load_payload(row_index)?.split_first() else {
            return Ok(None);
        };
        let bytes = unpack_bytes(words, length as usize).ok_or(DamagedRecord)?;
        Ok(Some(postcard::from_bytes(&bytes).or(Err(DamagedRecord))?))
    }

    pub fn save_value(
        &mut self,
        row_index: usize,
        value: &impl Serialize,
        expires_at: u64,
    ) -> SegmentResult<()> {
        let bytes = postcard::to_allocvec(value).or(Err(DamagedRecord))?;
        self.save_payload(row_index, expires_at, |entry| {
            entry.push(bytes.len() as u64);
            append_bytes(entry, &bytes);
        })
    }
}

impl RowTransaction for LockedRows<'_, '_> {
    type Error = SegmentError;

    #[inline]
    fn is_same_row(&self, first_index: usize, second_index: usize) -> bool {
        let (first, second) = (&self.rows[first_index], &self.rows[second_index]);
        first.tag == second.tag && first.key == second.key
    }

    #[inline(always)]
    fn load_record(&mut self, item_index: usize, record: &mut Record) -> SegmentResult<bool> {
        match self.load_payload(item_index)? {
            [] => Ok(false),
            payload => Ok(record.decode_words(payload).map(|()| true)?),
        }
    }

    #[inline]
    fn get_unix_time(&mut self) -> u64 {
        self.unix_time = self.clock.unix_time();
        self.unix_time
    }

    #[inline(always)]
    fn save_record(
        &mut self,
        item_index: usize,
        record: &Record,
        expires_at: u64,
    ) -> SegmentResult<()> {
        self.save_payload(item_index, expires_at, |entry| record.encode_words(entry))
    }
}
