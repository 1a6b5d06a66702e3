//! Growing, shrinking and sweeping are one operation: copy a shard's live entries to a new region.
//!
//! The old region is untouched until one store makes the new one current, so a crash loses nothing.

use std::sync::atomic::{Ordering, fence};

use super::entry::{Entry, encode_sizes};
use super::error::{SegmentError, SegmentResult, Structure};
use super::region::{REGION_HEADER_WORDS, Region, RegionField, count_required_slots, encode_slot};
use super::segment::{Extent, MAX_REGION_PAGES, PAGE_WORDS, Segment, ShardField};
use super::shard::{JOURNAL_REBUILDING, LockedShard, SpaceRequest, count_staging_words};
use super::word::{copy_words, publish_checked, store_checked, store_word};

const MIN_SWEEP_INTERVAL_MICROS: u64 = 1_000_000;
const MAX_SWEEP_INTERVAL_MICROS: u64 = 60_000_000;
/// A sweep starts no further shard after this many entries, which bounds its duration.
const MAX_ENTRIES_PER_SWEEP: u64 = 100_000;

/// Rebuilding keeps an entry's spare capacity only up to its length.
fn get_retained_capacity(entry: Entry<'_>) -> usize {
    entry.capacity.min(2 * entry.words.len())
}

impl SpaceRequest {
    fn combine(self, other: Self) -> Self {
        Self {
            word_count: self.word_count + other.word_count,
            new_entry_count: self.new_entry_count + other.new_entry_count,
            largest_capacity: self.largest_capacity.max(other.largest_capacity),
        }
    }

    /// The words of a region that holds exactly this.
    fn count_region_words(self) -> usize {
        REGION_HEADER_WORDS
            + count_required_slots(self.new_entry_count)
            + self.word_count
            + count_staging_words(self.largest_capacity)
    }

    /// Divides a region's spare words between its index and its heap, in proportion.
    fn count_slots(self, region_words: usize) -> usize {
        let slot_count = count_required_slots(self.new_entry_count);
        let spare_words = region_words - self.count_region_words();
        slot_count + spare_words * slot_count / (slot_count + self.word_count)
    }

    fn count_preferred_pages(self) -> usize {
        (2 * self.count_region_words()).div_ceil(PAGE_WORDS)
    }
}

impl LockedShard<'_> {
    /// Rebuilds the region with space for `self.request`. The caller must then release the lock,
    /// since `self.region` is stale.
    #[cold]
    pub fn grow_region(&self, unix_time: u64) -> SegmentResult<()> {
        let (max_pages, capacity_error) = self.get_page_limit()?;
        // A rebuild must free a fraction of the region, or a full store would rebuild on each call.
        let spare_divisor = if self.request.new_entry_count > 0 { 6 } else { 32 };
        let count_min_pages = |live: SpaceRequest| {
            let word_count = live.combine(self.request).count_region_words();
            (word_count + word_count / spare_divisor).div_ceil(PAGE_WORDS)
        };
        if self.get_recent_scan(unix_time)?.is_some_and(|live| count_min_pages(live) > max_pages) {
            return Err(capacity_error);
        }
        let live = self.scan_region(unix_time)?;
        let (contents, min_pages) = (live.combine(self.request), count_min_pages(live));
        if min_pages > max_pages {
            return Err(capacity_error);
        }
        // Spare space beyond an equal share would be missing from the other shards.
        let equal_share = self.segment.max_pages / self.segment.shard_count;
        let page_count =
            contents.count_preferred_pages().min(equal_share).clamp(min_pages, max_pages);
        self.rebuild_region(contents, page_count, unix_time)
    }

    /// The most pages that a new region may have, and the error for needing more.
    fn get_page_limit(&self) -> SegmentResult<(usize, SegmentError)> {
        let current_pages = self.control.load_extent(ShardField::Extent)?.page_count;
        let (other_pages, largest_pages) = self.count_other_pages();
        let budget_limit = self.segment.max_pages.saturating_sub(other_pages).max(current_pages);
        // Growth leaves the file system enough space to rebuild any shard later.
        let file_system_limit = self.segment.count_free_pages()?.map_or(usize::MAX, |free_pages| {
            let usable_pages = free_pages + current_pages;
            let growth_limit = (usable_pages / 2).min(usable_pages.saturating_sub(largest_pages));
            growth_limit.max(current_pages).min(free_pages)
        });
        Ok(match budget_limit.min(MAX_REGION_PAGES) {
            limit if limit <= file_system_limit => (limit, SegmentError::MaxBytesReached),
            _ => (file_system_limit, SegmentError::FileSystemFull),
        })
    }

    /// The total and the maximum of the other shards' page counts.
    fn count_other_pages(&self) -> (usize, usize) {
        let others =
            self.segment.list_page_counts().enumerate().filter(|shard| shard.0 != self.index);
        others.fold((0, 0), |(total, largest), (_, count)| (total + count, count.max(largest)))
    }

    /// The last scan's totals, unless it is old enough that repeating it costs a few percent of
    /// one core over all shards.
    fn get_recent_scan(&self, unix_time: u64) -> SegmentResult<Option<SpaceRequest>> {
        let Some(region) = self.region else { return Ok(None) };
        let scanned_at = region.get_field(RegionField::ScannedAt)?;
        let validity_micros = (region.slots.len() * self.segment.shard_count / 2) as u64;
        let live = SpaceRequest {
            word_count: region.get_field(RegionField::LiveWords)? as usize,
            new_entry_count: region.get_field(RegionField::LiveCount)? as usize,
            largest_capacity: region.get_field(RegionField::LargestCapacity)? as usize,
        };
        let is_recent = scanned_at > 0 && unix_time.wrapping_sub(scanned_at) <= validity_micros;
        Ok(is_recent.then_some(live))
    }

    /// Totals the live entries, and schedules the next sweep for their mean expiry.
    fn scan_region(&self, unix_time: u64) -> SegmentResult<SpaceRequest> {
        let (mut live, mut total_ttl) = (SpaceRequest::default(), 0);
        let Some(region) = self.region else { return Ok(live) };
        region.visit_live_entries(unix_time, |_, entry| {
            let capacity = get_retained_capacity(entry);
            live = live.combine(SpaceRequest {
                word_count: capacity,
                new_entry_count: 1,
                largest_capacity: capacity,
            });
            total_ttl +=
                entry.get_expiry().saturating_sub(unix_time).min(MAX_SWEEP_INTERVAL_MICROS);
            match live.word_count <= region.words.len() {
                true => Ok(()),
                false => Err(SegmentError::Damaged(Structure::Index)),
            }
        })?;
        let mean_ttl = total_ttl / live.new_entry_count.max(1) as u64;
        region.set_field(RegionField::SweepAt, unix_time + mean_ttl.max(MIN_SWEEP_INTERVAL_MICROS));
        region.set_field(RegionField::LiveWords, live.word_count as u64);
        region.set_field(RegionField::LiveCount, live.new_entry_count as u64);
        region.set_field(RegionField::ScannedAt, unix_time);
        Ok(live)
    }

    /// Replaces the region with one of `page_count` pages, which may be zero if nothing is live.
    fn rebuild_region(
        &self,
        contents: SpaceRequest,
        page_count: usize,
        unix_time: u64,
    ) -> SegmentResult<()> {
        let source = self.control.load_extent(ShardField::Extent)?;
        let target = Extent { page_count, is_second: !source.is_second };
        self.set_journal(JOURNAL_REBUILDING);
        publish_checked(self.control.get_word(ShardField::SourceExtent), source.encode());
        publish_checked(self.control.get_word(ShardField::TargetExtent), target.encode());
        // Of two shards that grow at once, at least one now sees the other's target.
        fence(Ordering::SeqCst);
        let result = if page_count == 0 {
            Ok(())
        } else if page_count > source.page_count
            && self.count_other_pages().0 + page_count > self.segment.max_pages
        {
            Err(SegmentError::Busy(self.index))
        } else {
            self.fill_region(target, contents, unix_time)
        };
        if result.is_ok() {
            publish_checked(self.control.get_word(ShardField::Extent), target.encode());
        }
        self.finish_rebuild().and(result)
    }

    fn fill_region(
        &self,
        target: Extent,
        contents: SpaceRequest,
        unix_time: u64,
    ) -> SegmentResult<()> {
        self.segment.allocate_extent(self.index, target)?;
        let words = self.segment.map_extent(self.index, target)?;
        let region = Region::create(words, contents.count_slots(words.len()));
        let Some(source) = self.region else { return Ok(()) };
        let (mut heap_end, mut entry_count) = (region.get_heap_start(), 0);
        source.visit_live_entries(unix_time, |tag, entry| {
            let capacity = get_retained_capacity(entry);
            let destination = words.get(heap_end..heap_end + capacity);
            let slot_index = region.probe_from(tag).find(|&index| region.is_slot_empty(index));
            let (Some(destination), Some(slot_index)) = (destination, slot_index) else {
                return Err(SegmentError::Damaged(Structure::Region));
            };
            copy_words(entry.words, destination);
            store_word(&destination[0], encode_sizes(capacity, entry.words.len()));
            store_checked(&region.slots[slot_index], encode_slot(tag, heap_end));
            (heap_end, entry_count) = (heap_end + capacity, entry_count + 1);
            Ok(())
        })?;
        region.set_field(RegionField::HeapEnd, heap_end as u64);
        region.set_field(RegionField::EntryCount, entry_count);
        region.set_field(RegionField::LargestCapacity, contents.largest_capacity as u64);
        region.set_field(RegionField::SweepAt, source.get_field(RegionField::SweepAt)?);
        Ok(())
    }

    /// Shrinks the region if much of it has expired. Returns the number of entries scanned.
    fn sweep_region(self, unix_time: u64, is_urgent: bool) -> SegmentResult<u64> {
        let Some(region) = self.region else { return Ok(0) };
        let time_until_sweep = region.get_field(RegionField::SweepAt)?.saturating_sub(unix_time);
        let is_due = match is_urgent {
            true => self.get_recent_scan(unix_time)?.is_none(),
            // A longer interval means that the clock has stepped back.
            false => !(1..=MAX_SWEEP_INTERVAL_MICROS).contains(&time_until_sweep),
        };
        if !is_due {
            return Ok(0);
        }
        let entry_count = region.get_field(RegionField::EntryCount)?;
        let live = self.scan_region(unix_time)?;
        let page_count = if live.new_entry_count == 0 { 0 } else { live.count_preferred_pages() };
        let current_pages = region.words.len() / PAGE_WORDS;
        if page_count <= if is_urgent { current_pages - 1 } else { current_pages / 2 } {
            self.rebuild_region(live, page_count, unix_time)?;
        }
        Ok(entry_count)
    }
}

/// Sweeps the shards that are due, or if `is_urgent` those not scanned recently. It skips a shard
/// that is locked or damaged: a call on one of its keys reports that.
pub(super) fn sweep_segment(segment: &Segment, get_unix_time: impl Fn() -> u64, is_urgent: bool) {
    let mut scanned_count = 0;
    // A random start lets repeated sweeps reach every shard of a large segment.
    let first_index = crate::store::operation::generate_epoch() as usize;
    for index in (first_index..first_index + segment.shard_count).map(|i| i % segment.shard_count) {
        scanned_count += LockedShard::try_lock(segment, index)
            .and_then(|shard| shard.sweep_region(get_unix_time(), is_urgent))
            .unwrap_or(0);
        if scanned_count > MAX_ENTRIES_PER_SWEEP {
            break;
        }
    }
}
