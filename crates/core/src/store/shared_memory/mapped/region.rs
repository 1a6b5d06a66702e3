//! A shard's hash table: a header, an open-addressed index and an append-only heap of entries.
//!
//! An index slot holds 28 bits of the key's hash (its tag) and the entry's offset. Slots are never
//! emptied: a deleted or expired entry stays until the region is rebuilt.

use std::sync::atomic::{AtomicU64, Ordering};

use super::entry::{Entry, OFFSET_BITS, OFFSET_MASK, RowKey};
use super::error::{SegmentError, SegmentResult, Structure};
use super::word::{encode_word, load_checked, store_checked};

pub(super) const TAG_BITS: u32 = 28;
pub(super) const REGION_HEADER_WORDS: usize = 8;
/// The value of an unused index slot. No entry has offset 0.
pub(super) const EMPTY_SLOT: u64 = 0;

/// The control words at the start of a region.
#[derive(Clone, Copy)]
pub(super) enum RegionField {
    SlotCount,
    /// Never below the number of used slots; a crash can leave it above.
    EntryCount,
    HeapEnd,
    LargestCapacity,
    /// The Unix time of the last scan for live entries, or 0 if a row was deleted since.
    ScannedAt,
    /// The heap words that the last scan found live.
    LiveWords,
    LiveCount,
    /// The Unix time of the next background sweep.
    SweepAt,
}

#[derive(Clone, Copy)]
pub(super) struct Region<'a> {
    pub words: &'a [AtomicU64],
    pub slots: &'a [AtomicU64],
}

/// Where a key's entry is, or would be linked.
#[derive(Clone, Copy, Default)]
pub(super) struct Lookup {
    pub slot_index: usize,
    pub status: LookupStatus,
}

#[derive(Clone, Copy, Default)]
pub(super) enum LookupStatus {
    #[default]
    Missing,
    Found {
        offset: usize,
        capacity: usize,
    },
    /// The slot has the key's tag, and its entry is unreadable.
    Damaged,
}

#[inline]
pub(super) fn encode_slot(tag: u32, offset: usize) -> u64 {
    u64::from(tag) << OFFSET_BITS | offset as u64
}

/// Returns the tag and the offset.
#[inline]
pub(super) fn decode_slot(slot: u64) -> (u32, usize) {
    ((slot >> OFFSET_BITS) as u32 % (1 << TAG_BITS), (slot & OFFSET_MASK) as usize)
}

/// The slots needed for `entry_count` entries at a load factor of at most 3/4.
#[inline]
pub(super) fn count_required_slots(entry_count: usize) -> usize {
    entry_count + entry_count / 3 + 2
}

impl<'a> Region<'a> {
    #[inline]
    pub fn open(words: &'a [AtomicU64]) -> SegmentResult<Self> {
        let slot_count = load_checked(&words[RegionField::SlotCount as usize], Structure::Region)?;
        match words[REGION_HEADER_WORDS..].get(..slot_count as usize) {
            Some(slots) if !slots.is_empty() => Ok(Self { words, slots }),
            _ => Err(SegmentError::Damaged(Structure::Region)),
        }
    }

    /// Overwrites `words` with an empty table.
    pub fn create(words: &'a [AtomicU64], slot_count: usize) -> Self {
        let (header, slots) =
            words[..REGION_HEADER_WORDS + slot_count].split_at(REGION_HEADER_WORDS);
        header.iter().for_each(|word| store_checked(word, 0));
        slots.iter().for_each(|slot| store_checked(slot, EMPTY_SLOT));
        let region = Self { words, slots };
        region.set_field(RegionField::SlotCount, slot_count as u64);
        region.set_field(RegionField::HeapEnd, region.get_heap_start() as u64);
        region
    }

    #[inline]
    pub fn get_field(&self, field: RegionField) -> SegmentResult<u64> {
        load_checked(&self.words[field as usize], Structure::Region)
    }

    #[inline]
    pub fn set_field(&self, field: RegionField, value: u64) {
        store_checked(&self.words[field as usize], value);
    }

    #[inline]
    pub fn get_heap_start(&self) -> usize {
        REGION_HEADER_WORDS + self.slots.len()
    }

    #[inline]
    pub fn get_entry(&self, offset: usize) -> Option<Entry<'a>> {
        Entry::locate(self.words, offset).filter(|_| offset >= self.get_heap_start())
    }

    /// Where the search for `tag` starts. It increases with `tag`.
    #[inline]
    pub fn get_first_slot(&self, tag: u32) -> usize {
        (tag as usize * self.slots.len()) >> TAG_BITS
    }

    /// Every slot index once, starting at [`get_first_slot`](Self::get_first_slot).
    #[inline]
    pub fn probe_from(&self, tag: u32) -> impl Iterator<Item = usize> + use<> {
        let slot_count = self.slots.len();
        let first = self.get_first_slot(tag);
        (first..first + slot_count)
            .map(move |index| if index < slot_count { index } else { index - slot_count })
    }

    #[inline]
    pub fn is_slot_empty(&self, slot_index: usize) -> bool {
        self.slots[slot_index].load(Ordering::Relaxed) == encode_word(EMPTY_SLOT)
    }

    /// Looks up `key`. If it is found, `buffer` holds a verified copy of its entry.
    #[inline]
    pub fn find_entry(
        &self,
        key: &RowKey<'_>,
        tag: u32,
        buffer: &mut Vec<u64>,
    ) -> SegmentResult<Lookup> {
        for slot_index in self.probe_from(tag) {
            let slot = load_checked(&self.slots[slot_index], Structure::Index)?;
            let (slot_tag, offset) = decode_slot(slot);
            let status = if slot == EMPTY_SLOT {
                LookupStatus::Missing
            } else if slot_tag != tag {
                continue;
            } else {
                match self.get_entry(offset).filter(|entry| entry.read_verified(buffer)) {
                    Some(_) if !key.matches(buffer) => continue,
                    Some(Entry { capacity, .. }) => LookupStatus::Found { offset, capacity },
                    None => LookupStatus::Damaged,
                }
            };
            return Ok(Lookup { slot_index, status });
        }
        Err(SegmentError::Damaged(Structure::Index))
    }

    /// Visits the tag and entry of each row that is live at `unix_time`. An entry with an invalid
    /// checksum counts as live, so that damage is reported and never read as expiry.
    pub fn visit_live_entries(
        &self,
        unix_time: u64,
        mut visit: impl FnMut(u32, Entry<'a>) -> SegmentResult<()>,
    ) -> SegmentResult<()> {
        let mut buffer = Vec::new();
        for slot in self.slots {
            let slot = load_checked(slot, Structure::Index)?;
            if slot == EMPTY_SLOT {
                continue;
            }
            let (tag, offset) = decode_slot(slot);
            let entry = self.get_entry(offset).ok_or(SegmentError::Damaged(Structure::Region))?;
            if entry.get_expiry() > unix_time || !entry.read_verified(&mut buffer) {
                visit(tag, entry)?;
            }
        }
        Ok(())
    }
}
