//! Lists keys in the order of their shard and tag, which a rebuild does not change.

use super::entry::RowKind;
use super::error::{SegmentError, SegmentResult, Structure};
use super::region::{EMPTY_SLOT, TAG_BITS, decode_slot};
use super::segment::Segment;
use super::shard::LockedShard;
use super::word::load_checked;
use crate::store::backend::KeyPage;

const TAG_COUNT: usize = 1 << TAG_BITS;
/// About this many slots are read under one lock.
const SLOTS_PER_STEP: usize = 256;
/// Bounds a page's duration where most entries belong to other keyspaces.
const MAX_STEPS_PER_PAGE: usize = 64;

/// A cursor holds the next position: the shard index times `TAG_COUNT`, plus the tag.
pub(super) fn scan_keys(
    segment: &Segment,
    keyspace: (u64, RowKind),
    cursor: &[u8],
    max_count: usize,
    unix_time: u64,
) -> SegmentResult<KeyPage> {
    let mut position = cursor.try_into().map_or(0, usize::from_le_bytes);
    let (end, mut keys) = (segment.shard_count * TAG_COUNT, Vec::new());
    for _ in 0..MAX_STEPS_PER_PAGE {
        if position >= end || keys.len() >= max_count {
            break;
        }
        let shard = match LockedShard::try_lock(segment, position / TAG_COUNT) {
            Err(SegmentError::Busy(_)) if !keys.is_empty() => break,
            result => result?,
        };
        position += scan_tags(&shard, position % TAG_COUNT, keyspace, unix_time, &mut keys)?;
    }
    Ok(KeyPage { keys, next_cursor: (position < end).then(|| position.to_le_bytes().into()) })
}

/// Appends the keys of a range of tags that starts at `first_tag`. Returns the range's length.
fn scan_tags(
    shard: &LockedShard<'_>,
    first_tag: usize,
    keyspace: (u64, RowKind),
    unix_time: u64,
    keys: &mut Vec<String>,
) -> SegmentResult<usize> {
    let Some(region) = shard.region else { return Ok(TAG_COUNT - first_tag) };
    let tags =
        first_tag..TAG_COUNT.min(first_tag + TAG_COUNT / region.slots.len() * SLOTS_PER_STEP);
    let [first_slot, last_slot] =
        [tags.start, tags.end - 1].map(|tag| region.get_first_slot(tag as u32));
    let mut buffer = Vec::new();
    for (distance, slot_index) in region.probe_from(first_tag as u32).enumerate() {
        let slot = load_checked(&region.slots[slot_index], Structure::Index)?;
        let (tag, offset) = decode_slot(slot);
        // Probing places an entry after its first slot, but never beyond an empty one.
        if slot == EMPTY_SLOT && first_slot + distance >= last_slot {
            break;
        }
        if slot != EMPTY_SLOT && tags.contains(&(tag as usize)) {
            let entry = region.get_entry(offset).filter(|entry| entry.get_expiry() > unix_time);
            keys.extend(entry.and_then(|entry| entry.read_key(keyspace, &mut buffer)));
        }
    }
    Ok(tags.len())
}
