//! The common sliding decision on the encoded state, which saves building a `SlidingWindow`.

use crate::algorithm::{MAX_TIME_MICROS, RuleAction, RuleResult};
use crate::limit::{MAX_COUNT, Rule};

/// The debt's two fields precede the groups.
const DEBT_FIELD_COUNT: usize = 2;
/// Deltas and hit counts below 2^48, in fewer than 2^15 groups, cannot overflow their sums.
const MAX_VALUE_BITS: u32 = 48;
const MAX_GROUP_COUNT: usize = 1 << 15;

/// Returns `None`, with `fields` unchanged, for debt, a refund, a demand above the count, and
/// values that may be invalid. Expired groups are removed only by a charge.
#[inline]
pub(super) fn try_apply_to_groups(
    fields: &mut Vec<u64>,
    rule: &Rule,
    now: u64,
    action: RuleAction,
) -> Option<RuleResult> {
    let (demand, amount, timestamp_offset) = match action {
        RuleAction::Read { demand } => (demand, 0, 0),
        RuleAction::TryCharge { demand, amount, timestamp_offset } => {
            (demand, amount, timestamp_offset)
        }
        _ => return None,
    };
    let ([[0, _], groups @ ..], []) = fields.as_chunks::<2>() else { return None };
    let ([first_timestamp, first_hit_count], later_groups) = groups.split_first()?;
    let (mut elapsed, mut total, mut value_bits) = (0u64, *first_hit_count, *first_hit_count);
    for [delta, hit_count] in later_groups {
        (elapsed, total) = (elapsed.wrapping_add(*delta), total.wrapping_add(*hit_count));
        value_bits |= delta | hit_count;
    }
    let is_bounded = value_bits >> MAX_VALUE_BITS == 0 && groups.len() < MAX_GROUP_COUNT;
    let mut newest =
        first_timestamp.checked_add(elapsed).filter(|time| *time < 4 * MAX_TIME_MICROS)?;
    if !is_bounded || total > MAX_COUNT || demand.max(1) > rule.count || newest + rule.period <= now
    {
        return None;
    }

    // The newest group is live, so this ends within `groups`.
    let (mut expired_count, mut oldest) = (0, *first_timestamp);
    while oldest + rule.period <= now {
        total -= groups[expired_count][1];
        expired_count += 1;
        oldest += groups[expired_count][0];
    }
    let mut wait = 0;
    if let Some(excess @ 1..) = (total + demand).checked_sub(rule.count) {
        let (mut released, mut timestamp) = (groups[expired_count][1], oldest);
        for [delta, hit_count] in &groups[expired_count + 1..] {
            if released >= excess {
                break;
            }
            (released, timestamp) = (released + hit_count, timestamp + delta);
        }
        wait = timestamp + rule.period - now;
    } else if amount > 0 {
        if total + amount > rule.count {
            return None;
        }
        if expired_count > 0 {
            fields.drain(DEBT_FIELD_COUNT..DEBT_FIELD_COUNT + 2 * expired_count);
            fields[DEBT_FIELD_COUNT] = oldest;
        }
        let timestamp = now + timestamp_offset;
        let delta = timestamp.saturating_sub(newest);
        match fields.last_chunk_mut() {
            Some([last_delta, hit_count]) if newest >= timestamp - timestamp % rule.granularity => {
                (*last_delta, *hit_count) = (*last_delta + delta, *hit_count + amount);
            }
            _ => fields.extend([delta, amount]),
        }
        (newest, total) = (newest + delta, total + amount);
    }
    let reset_after = newest + rule.period - now;
    Some(RuleResult {
        used: total,
        wait: wait.min(MAX_TIME_MICROS),
        reset_after: reset_after.min(MAX_TIME_MICROS),
    })
}
