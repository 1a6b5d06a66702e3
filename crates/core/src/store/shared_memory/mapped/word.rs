//! Control words: 56 bits of value and a parity byte, read and written in one instruction.
//!
//! Damage to any one byte of a word is detected, and so is a word of zeros.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::error::{SegmentError, SegmentResult, Structure};

const VALUE_BITS: u32 = 56;
/// The XOR of a valid word's eight bytes.
const PARITY: u8 = 0xa5;

#[inline]
const fn xor_bytes(word: u64) -> u8 {
    let word = word ^ word >> 32;
    let word = word ^ word >> 16;
    (word ^ word >> 8) as u8
}

#[inline]
pub(super) const fn encode_word(value: u64) -> u64 {
    debug_assert!(value >> VALUE_BITS == 0);
    value | ((xor_bytes(value) ^ PARITY) as u64) << VALUE_BITS
}

#[inline]
pub(super) fn decode_word(word: u64) -> Option<u64> {
    (xor_bytes(word) == PARITY).then_some(word & ((1 << VALUE_BITS) - 1))
}

/// `structure` names the word's owner in the error.
#[inline]
pub(super) fn load_checked(word: &AtomicU64, structure: Structure) -> SegmentResult<u64> {
    match decode_word(word.load(Ordering::Relaxed)) {
        Some(value) => Ok(value),
        None => Err(SegmentError::Damaged(structure)),
    }
}

/// Every write to a shard goes through this, so that the tests can crash before each one.
#[inline]
pub(super) fn store_word(word: &AtomicU64, value: u64) {
    #[cfg(test)]
    super::crash_tests::count_store();
    word.store(value, Ordering::Relaxed);
}

#[inline]
pub(super) fn store_checked(word: &AtomicU64, value: u64) {
    store_word(word, encode_word(value));
}

/// A store that no earlier or later store is reordered across. A process can be killed between any
/// two instructions, so each step that recovery depends on is one of these.
#[inline]
pub(super) fn publish_checked(word: &AtomicU64, value: u64) {
    fence(Ordering::Release);
    store_checked(word, value);
    fence(Ordering::Release);
}

#[inline]
pub(super) fn copy_words(source: &[AtomicU64], destination: &[AtomicU64]) {
    write_words(source, destination, |word| word.load(Ordering::Relaxed));
}

/// Atomic stores are not vectorized, so this unrolls the loop. `destination` is at least as long
/// as `source`.
#[inline]
pub(super) fn write_words<T>(source: &[T], destination: &[AtomicU64], read: impl Fn(&T) -> u64) {
    let (source_chunks, source_rest) = source.as_chunks::<4>();
    let (destination_chunks, destination_rest) = destination[..source.len()].as_chunks::<4>();
    for (source, destination) in source_chunks.iter().zip(destination_chunks) {
        (0..4).for_each(|index| store_word(&destination[index], read(&source[index])));
    }
    source_rest
        .iter()
        .zip(destination_rest)
        .for_each(|(value, word)| store_word(word, read(value)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decode_word_rejects_zero_and_every_single_byte_change() {
        assert_eq!(decode_word(0), None);
        for value in [0, 1, 0x00ab_cdef_0123_4567, (1 << VALUE_BITS) - 1] {
            assert_eq!(decode_word(encode_word(value)), Some(value));
            for (byte_index, change) in (0..8).flat_map(|i| (1..=255u64).map(move |c| (i, c))) {
                assert_eq!(decode_word(encode_word(value) ^ change << (8 * byte_index)), None);
            }
        }
    }
}
