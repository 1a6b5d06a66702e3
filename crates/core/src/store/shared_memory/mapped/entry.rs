//! One row in a region's heap.
//!
//! | word | content |
//! |---|---|
//! | 0 | the capacity and the length, in words (a control word) |
//! | 1 | a 48-bit checksum, the row kind and the key's length in bytes |
//! | 2 | the expiry in Unix time |
//! | 3 | the keyspace id |
//! | 4.. | the key, padded with zeros; then the payload, which is empty for a deleted row |

use std::borrow::Cow;
use std::sync::atomic::{AtomicU64, Ordering};

use super::word::{decode_word, encode_word};
use crate::key::{MAX_STORED_KEY_BYTES, bound_key};

/// The width of an offset, length or index within a region.
pub(super) const OFFSET_BITS: u32 = 27;
pub(super) const OFFSET_MASK: u64 = (1 << OFFSET_BITS) - 1;

const SIZES: usize = 0;
const CHECKSUM: usize = 1;
pub(super) const EXPIRY: usize = 2;
const KEYSPACE_ID: usize = 3;
const HEADER_WORDS: usize = 4;
const KEY_INFO_MASK: u64 = 0xffff;
const _: () = assert!(MAX_STORED_KEY_BYTES <= u8::MAX as usize);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum RowKind {
    Limiter = 1,
    EventLog = 2,
    /// A limiter's recorded limit.
    Limit = 3,
}

pub(super) fn compute_keyspace_id(prefix: &str, name: &str) -> u64 {
    // 0xff does not occur in UTF-8.
    let digest = blake2b_simd::blake2b(&[prefix.as_bytes(), &[0xff], name.as_bytes()].concat());
    u64::from_le_bytes(digest.as_array().as_chunks().0[0])
}

/// What identifies a row.
#[derive(PartialEq)]
pub(super) struct RowKey<'a> {
    pub keyspace_id: u64,
    pub kind: RowKind,
    pub text: Cow<'a, str>,
}

impl<'a> RowKey<'a> {
    #[inline]
    pub fn new(keyspace_id: u64, kind: RowKind, key: &'a str) -> Self {
        Self { keyspace_id, kind, text: bound_key(key) }
    }

    #[inline]
    fn get_key_info(&self) -> u64 {
        (self.kind as u64) << 8 | self.text.len() as u64
    }

    /// The offset of the payload within an entry.
    #[inline]
    pub fn get_payload_offset(&self) -> usize {
        HEADER_WORDS + self.text.len().div_ceil(8)
    }

    /// Whether `entry`, whose checksum is valid, has this key.
    #[inline]
    pub fn matches(&self, entry: &[u64]) -> bool {
        let (chunks, last_word) = split_into_words(self.text.as_bytes());
        let stored_words = entry.get(HEADER_WORDS..self.get_payload_offset());
        entry[CHECKSUM] & KEY_INFO_MASK == self.get_key_info()
            && entry[KEYSPACE_ID] == self.keyspace_id
            && stored_words.is_some_and(|words| {
                chunks.iter().zip(words).all(|(chunk, word)| u64::from_le_bytes(*chunk) == *word)
                    && last_word.is_none_or(|word| words.last() == Some(&word))
            })
    }

    /// Replaces `entry` with this key's header. The caller appends the payload.
    #[inline]
    pub fn start_entry(&self, entry: &mut Vec<u64>, expires_at: u64) {
        entry.clear();
        entry.extend([0, self.get_key_info(), expires_at, self.keyspace_id]);
        append_bytes(entry, self.text.as_bytes());
    }
}

/// The whole words of `bytes`, and any remainder as a little-endian word.
#[inline]
fn split_into_words(bytes: &[u8]) -> (&[[u8; 8]], Option<u64>) {
    let (chunks, rest) = bytes.as_chunks::<8>();
    let last_word = (!rest.is_empty()).then(|| match bytes.last_chunk() {
        Some(last) => u64::from_le_bytes(*last) >> (64 - 8 * rest.len()),
        None => rest.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte)),
    });
    (chunks, last_word)
}

/// Appends `bytes` as little-endian words, the last one padded with zeros.
#[inline]
pub(super) fn append_bytes(words: &mut Vec<u64>, bytes: &[u8]) {
    let (chunks, last_word) = split_into_words(bytes);
    words.extend(chunks.iter().map(|chunk| u64::from_le_bytes(*chunk)));
    words.extend(last_word);
}

/// The inverse of [`append_bytes`]. `None` if `words` is too short.
pub(super) fn unpack_bytes(words: &[u64], length: usize) -> Option<Vec<u8>> {
    let words = words.get(..length.div_ceil(8))?;
    let mut bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    bytes.truncate(length);
    Some(bytes)
}

/// Fletcher's two sums, over the key information, the length, and the words from `EXPIRY` on.
struct Checksum {
    sum: u64,
    weighted_sum: u64,
    key_info: u64,
}

impl Checksum {
    #[inline]
    fn new(checksum_word: u64, length: usize) -> Self {
        let key_info = checksum_word & KEY_INFO_MASK;
        Self { sum: key_info, weighted_sum: length as u64, key_info }
    }

    #[inline]
    fn add_word(&mut self, word: u64) -> u64 {
        self.sum = self.sum.wrapping_add(word);
        self.weighted_sum = self.weighted_sum.wrapping_add(self.sum);
        word
    }

    #[inline]
    fn to_word(&self) -> u64 {
        let mix = |value: u64, factor: u64| {
            let product = u128::from(value) * u128::from(factor);
            (product >> 64) as u64 ^ product as u64
        };
        let mixed =
            mix(self.sum, 0x9e37_79b9_7f4a_7c15) ^ mix(self.weighted_sum, 0xd6e8_feb8_6659_fd93);
        mixed << 16 | self.key_info
    }
}

/// Fills in the sizes and the checksum.
#[inline]
pub(super) fn finish_entry(entry: &mut [u64], capacity: usize) {
    entry[SIZES] = encode_sizes(capacity, entry.len());
    let mut checksum = Checksum::new(entry[CHECKSUM], entry.len());
    entry[EXPIRY..].iter().for_each(|word| _ = checksum.add_word(*word));
    entry[CHECKSUM] = checksum.to_word();
}

#[inline]
pub(super) fn encode_sizes(capacity: usize, length: usize) -> u64 {
    encode_word((capacity as u64) << OFFSET_BITS | length as u64)
}

/// An entry in the mapping, whose sizes are within its region.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    /// The words in use.
    pub words: &'a [AtomicU64],
    pub capacity: usize,
}

impl<'a> Entry<'a> {
    #[inline]
    pub fn locate(region: &'a [AtomicU64], offset: usize) -> Option<Self> {
        let words = region.get(offset..)?;
        let sizes = decode_word(words.first()?.load(Ordering::Relaxed))?;
        let (capacity, length) = ((sizes >> OFFSET_BITS) as usize, (sizes & OFFSET_MASK) as usize);
        let words = words.get(..capacity)?.get(..length)?;
        (length >= HEADER_WORDS).then_some(Self { words, capacity })
    }

    /// Not verified by the checksum.
    pub fn get_expiry(&self) -> u64 {
        self.words[EXPIRY].load(Ordering::Relaxed)
    }

    /// The key, if the row has this keyspace and kind and is not damaged.
    pub fn read_key(
        &self,
        (keyspace_id, kind): (u64, RowKind),
        buffer: &mut Vec<u64>,
    ) -> Option<String> {
        if self.words[KEYSPACE_ID].load(Ordering::Relaxed) != keyspace_id
            || !self.read_verified(buffer)
        {
            return None;
        }
        let [length, stored_kind, ..] = buffer[CHECKSUM].to_le_bytes();
        let key = unpack_bytes(&buffer[HEADER_WORDS..], length.into())?;
        String::from_utf8(key).ok().filter(|_| stored_kind == kind as u8)
    }

    /// Replaces `buffer` with a copy, and returns whether its checksum is valid.
    #[inline]
    #[allow(unexpected_cfgs, reason = "cargo-fuzz sets `fuzzing`")]
    pub fn read_verified(&self, buffer: &mut Vec<u64>) -> bool {
        buffer.clear();
        let checksum_word = self.words[CHECKSUM].load(Ordering::Relaxed);
        let mut checksum = Checksum::new(checksum_word, self.words.len());
        buffer.extend([0, checksum_word]);
        let words = self.words[EXPIRY..].iter().map(|word| word.load(Ordering::Relaxed));
        buffer.extend(words.map(|word| checksum.add_word(word)));
        cfg!(fuzzing) || checksum_word == checksum.to_word()
    }
}
