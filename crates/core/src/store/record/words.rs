//! A record as 64-bit words, which the shared memory store reads and writes without allocating.
//! The encoding is part of that store's layout.

use super::key_record::{Record, RuleSlot};
use super::rows::DamagedRecord;

impl Record {
    /// Appends the four fields, the slot count, and each slot's rule id, expiry, length and state.
    #[inline]
    pub fn encode_words(&self, words: &mut Vec<u64>) {
        let slot_count = self.slots.len() as u64;
        words.extend([self.written_at, self.skew, self.epoch, self.blocked_until, slot_count]);
        for slot in &self.slots {
            words.extend([slot.rule_id, slot.expires_at, slot.fields.len() as u64]);
            words.extend_from_slice(&slot.fields);
        }
    }

    /// Overwrites `self`, reusing its allocations.
    #[inline]
    pub fn decode_words(&mut self, words: &[u64]) -> Result<(), DamagedRecord> {
        let (&[written_at, skew, epoch, blocked_until, slot_count], mut rest) =
            words.split_first_chunk().ok_or(DamagedRecord)?;
        if slot_count > rest.len() as u64 {
            return Err(DamagedRecord);
        }
        (self.written_at, self.skew, self.epoch, self.blocked_until) =
            (written_at, skew, epoch, blocked_until);
        self.slots.resize_with(slot_count as usize, RuleSlot::default);
        for slot in &mut self.slots {
            let (&[rule_id, expires_at, field_count], tail) =
                rest.split_first_chunk().ok_or(DamagedRecord)?;
            let (fields, tail) =
                tail.split_at_checked(field_count as usize).ok_or(DamagedRecord)?;
            (slot.rule_id, slot.expires_at, rest) = (rule_id, expires_at, tail);
            slot.fields.clear();
            slot.fields.extend_from_slice(fields);
        }
        if rest.is_empty() { Ok(()) } else { Err(DamagedRecord) }
    }
}
