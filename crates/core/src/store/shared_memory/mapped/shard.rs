//! A locked shard, and the redo journal that makes its writes atomic under `kill -9`.
//!
//! A write first stages each new entry in the free part of the heap, after one word that says
//! where it goes. One store to the shard's `Journal` word commits them, and they are then applied.
//! Applying is idempotent, so the next holder of the lock repeats it if that word is still set.
//! A call that spans shards commits with one update of the segment's commit mask instead.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use smallvec::SmallVec;

use super::entry::{OFFSET_BITS, OFFSET_MASK, RowKey, finish_entry};
use super::error::{SegmentError, SegmentResult, Structure};
use super::region::{
    Lookup, LookupStatus, Region, RegionField, TAG_BITS, count_required_slots, decode_slot,
    encode_slot,
};
use super::segment::{Segment, ShardControl, ShardField};
use super::word::{copy_words, load_checked, publish_checked, store_checked, write_words};
use crate::store::shared_memory::system::{LockError, MutexGuard};

/// Locks are held for well under a microsecond, unless their holder is preempted or rebuilding.
const SPIN_COUNT: u32 = 64;

// Values of the `Journal` word. Otherwise it holds the start and end offsets of the journal.
const JOURNAL_IDLE: u64 = 0;
pub(super) const JOURNAL_REBUILDING: u64 = 1 << 55;
/// The journal is committed only if the shard's bit of the commit mask is set.
const JOURNAL_SPANS_SHARDS: u64 = 1 << 54;

/// In the word before a staged entry: link it from the given slot. Otherwise it is copied over the
/// entry at the given offset.
const LINK_ENTRY: u64 = 1 << (TAG_BITS + OFFSET_BITS);

/// The space that a call needs in one region.
#[derive(Clone, Copy, Default)]
pub(super) struct SpaceRequest {
    pub word_count: usize,
    pub new_entry_count: usize,
    pub largest_capacity: usize,
}

/// The heap words that stay free for staging, so that a full region still updates its entries.
pub(super) fn count_staging_words(largest_capacity: usize) -> usize {
    largest_capacity + 128
}

pub(super) struct LockedShard<'a> {
    pub segment: &'a Segment,
    pub index: usize,
    pub control: ShardControl<'a>,
    pub region: Option<Region<'a>>,
    /// The totals of what has been staged, and of an entry that did not fit.
    pub request: SpaceRequest,
    /// The offset of the first staged word.
    journal_start: usize,
    /// Empty slots that staged entries will take.
    claimed_slots: SmallVec<[u32; 4]>,
    _guard: MutexGuard<'a>,
}

impl<'a> LockedShard<'a> {
    /// Locks the shard, and completes whatever its previous holder left unfinished.
    #[inline(always)]
    pub fn try_lock(segment: &'a Segment, index: usize) -> SegmentResult<Self> {
        let control = segment.get_shard_control(index);
        let mut attempt_count = 0;
        let guard = loop {
            match control.get_mutex().try_lock(segment.mutex_type) {
                Ok(guard) => break guard,
                Err(LockError::Damaged) => return Err(SegmentError::Damaged(Structure::Mutex)),
                Err(LockError::Busy) if attempt_count == SPIN_COUNT => {
                    return Err(SegmentError::Busy(index));
                }
                Err(LockError::Busy) => (0..4).for_each(|_| std::hint::spin_loop()),
            }
            attempt_count += 1;
        };
        let extent = control.load_extent(ShardField::Extent)?;
        let region = match extent.page_count {
            0 => None,
            _ => Some(Region::open(segment.map_extent(index, extent)?)?),
        };
        let shard = Self {
            segment,
            index,
            control,
            region,
            request: SpaceRequest::default(),
            journal_start: 0,
            claimed_slots: SmallVec::new(),
            _guard: guard,
        };
        match load_checked(control.get_word(ShardField::Journal), Structure::Journal)? {
            JOURNAL_IDLE => {}
            journal => shard.recover(journal)?,
        }
        Ok(shard)
    }

    #[cold]
    fn recover(&self, journal: u64) -> SegmentResult<()> {
        if journal == JOURNAL_REBUILDING {
            return self.finish_rebuild();
        }
        let (commit_mask, shard_bit) = (self.segment.get_commit_mask(), 1 << self.index);
        if journal & JOURNAL_SPANS_SHARDS == 0
            || commit_mask.load(Ordering::SeqCst) & shard_bit != 0
        {
            let [start, end] = [journal >> OFFSET_BITS, journal].map(|bits| bits & OFFSET_MASK);
            self.apply_journal(start as usize..end as usize)?;
            commit_mask.fetch_and(!shard_bit, Ordering::SeqCst);
        }
        self.set_journal(JOURNAL_IDLE);
        Ok(())
    }

    /// Releases whichever extent of a rebuild is not the current one.
    pub fn finish_rebuild(&self) -> SegmentResult<()> {
        let current = self.control.load_extent(ShardField::Extent)?;
        for field in [ShardField::SourceExtent, ShardField::TargetExtent] {
            let extent = self.control.load_extent(field)?;
            // Extents of one size class overlap unless they differ in `is_second`.
            if extent.is_second != current.is_second {
                self.segment.release_extent(self.index, extent)?;
            }
            publish_checked(self.control.get_word(field), 0);
        }
        self.set_journal(JOURNAL_IDLE);
        Ok(())
    }

    #[inline]
    pub fn set_journal(&self, value: u64) {
        publish_checked(self.control.get_word(ShardField::Journal), value);
    }

    #[inline]
    pub fn find_entry(
        &self,
        key: &RowKey<'_>,
        tag: u32,
        buffer: &mut Vec<u64>,
    ) -> SegmentResult<Lookup> {
        self.region.map_or(Ok(Lookup::default()), |region| region.find_entry(key, tag, buffer))
    }

    /// Stages `entry` to replace what `lookup` found. After `RegionFull`, `self.request` holds the
    /// space to rebuild with, and the lookups are void.
    #[inline(always)]
    pub fn stage_entry(
        &mut self,
        lookup: Lookup,
        tag: u32,
        entry: &mut [u64],
    ) -> SegmentResult<()> {
        let length = entry.len();
        let (old_offset, capacity) = match lookup.status {
            LookupStatus::Found { offset, capacity } if length <= capacity => {
                (Some(offset), capacity)
            }
            // An entry that has grown is likely to grow again.
            LookupStatus::Found { .. } => (None, length + length / 2),
            LookupStatus::Missing | LookupStatus::Damaged => (None, length),
        };
        let is_new = matches!(lookup.status, LookupStatus::Missing);
        let staged_words = self.request.word_count;
        self.request.word_count += 1 + if old_offset.is_some() { length } else { capacity };
        self.request.new_entry_count += usize::from(is_new);
        self.request.largest_capacity = self.request.largest_capacity.max(capacity);

        let Some(region) = self.region else { return Err(SegmentError::RegionFull) };
        self.journal_start = region.get_field(RegionField::HeapEnd)? as usize;
        if self.journal_start < region.get_heap_start() {
            return Err(SegmentError::Damaged(Structure::Region));
        }
        let destination = match old_offset {
            Some(offset) if self.get_journal_range().end <= region.words.len() => offset as u64,
            Some(_) => return Err(SegmentError::RegionFull),
            None => LINK_ENTRY | encode_slot(tag, self.claim_slot(region, lookup, tag)?),
        };
        finish_entry(entry, capacity);
        let staging = &region.words[self.journal_start + staged_words..];
        store_checked(&staging[0], destination);
        write_words(entry, &staging[1..], |value| *value);
        Ok(())
    }

    /// Checks that the region can keep the staged entries, and returns the slot for the last one.
    fn claim_slot(&mut self, region: Region<'_>, lookup: Lookup, tag: u32) -> SegmentResult<usize> {
        let largest_capacity = (region.get_field(RegionField::LargestCapacity)? as usize)
            .max(self.request.largest_capacity);
        let entry_count =
            region.get_field(RegionField::EntryCount)? as usize + self.request.new_entry_count;
        // New keys leave a margin, in which the existing ones can grow.
        let margin = if self.request.new_entry_count > 0 { region.words.len() / 16 } else { 0 };
        let required_end =
            self.get_journal_range().end + count_staging_words(largest_capacity) + margin;
        if required_end > region.words.len()
            || count_required_slots(entry_count) > region.slots.len()
        {
            return Err(SegmentError::RegionFull);
        }
        region.set_field(RegionField::LargestCapacity, largest_capacity as u64);
        if !matches!(lookup.status, LookupStatus::Missing) {
            return Ok(lookup.slot_index);
        }
        let slot_index = region
            .probe_from(tag)
            .find(|&index| {
                region.is_slot_empty(index) && !self.claimed_slots.contains(&(index as u32))
            })
            .ok_or(SegmentError::Damaged(Structure::Index))?;
        self.claimed_slots.push(slot_index as u32);
        Ok(slot_index)
    }

    #[inline]
    fn get_journal_range(&self) -> Range<usize> {
        self.journal_start..self.journal_start + self.request.word_count
    }

    #[inline]
    fn publish_journal(&self, flags: u64) {
        let Range { start, end } = self.get_journal_range();
        self.set_journal(flags | (start as u64) << OFFSET_BITS | end as u64);
    }

    #[inline]
    fn apply_journal(&self, range: Range<usize>) -> SegmentResult<()> {
        let report_damage = || SegmentError::Damaged(Structure::Journal);
        let region = self.region.ok_or_else(report_damage)?;
        let mut position = range.start;
        while position < range.end {
            let entry = region.get_entry(position + 1).ok_or_else(report_damage)?;
            let destination = load_checked(&region.words[position], Structure::Journal)?;
            let (tag, target) = decode_slot(destination);
            position += 1;
            if destination & LINK_ENTRY == 0 {
                let old_words = region.words.get(target..target + entry.words.len());
                copy_words(entry.words, old_words.ok_or_else(report_damage)?);
                position += entry.words.len();
                continue;
            }
            let slot = region.slots.get(target).ok_or_else(report_damage)?;
            if region.is_slot_empty(target) {
                let entry_count = region.get_field(RegionField::EntryCount)?;
                let entry_count = entry_count.min(region.slots.len() as u64);
                region.set_field(RegionField::EntryCount, entry_count + 1);
            }
            publish_checked(slot, encode_slot(tag, position));
            position += entry.capacity;
            region.set_field(RegionField::HeapEnd, position as u64);
        }
        Ok(())
    }
}

/// Applies everything that is staged in `shards`, atomically.
#[inline(always)]
pub(super) fn commit_shards(shards: &[LockedShard<'_>]) -> SegmentResult<()> {
    let changed_shards = || shards.iter().filter(|shard| shard.request.word_count > 0);
    let shard_bits = changed_shards().fold(0u64, |bits, shard| bits | 1 << shard.index);
    let Some(first) = changed_shards().next() else { return Ok(()) };
    if shard_bits.is_power_of_two() {
        first.publish_journal(0);
        first.apply_journal(first.get_journal_range())?;
        first.set_journal(JOURNAL_IDLE);
        return Ok(());
    }
    let commit_mask = first.segment.get_commit_mask();
    changed_shards().for_each(|shard| shard.publish_journal(JOURNAL_SPANS_SHARDS));
    commit_mask.fetch_or(shard_bits, Ordering::SeqCst);
    fence(Ordering::Release);
    changed_shards().try_for_each(|shard| shard.apply_journal(shard.get_journal_range()))?;
    // The bits are cleared first: one left set would commit the shard's next journal.
    commit_mask.fetch_and(!shard_bits, Ordering::SeqCst);
    changed_shards().for_each(|shard| shard.set_journal(JOURNAL_IDLE));
    Ok(())
}
