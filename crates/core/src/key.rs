//! Key validation, and the representation of keys in in-process hash tables.

use std::borrow::Cow;
use std::hash::{BuildHasher, Hasher};
use std::sync::LazyLock;

use ahash::RandomState;

use crate::error::{Error, ErrorKind, Result};

/// The longest key, in bytes of UTF-8.
pub const MAX_KEY_BYTES: usize = 8 * 1024;

#[inline]
pub(crate) fn check_key(key: &str) -> Result<()> {
    #[cold]
    fn build_error(length: usize) -> Error {
        let message = format!("key must be at most {MAX_KEY_BYTES} bytes long, got {length}");
        Error::new(ErrorKind::Key, message)
    }
    if key.len() > MAX_KEY_BYTES { Err(build_error(key.len())) } else { Ok(()) }
}

/// The longest key that the memory and shared memory stores hold, in bytes.
pub(crate) const MAX_STORED_KEY_BYTES: usize = 160;

/// Returns `key` if it has at most [`MAX_STORED_KEY_BYTES`], and otherwise its prefix, `...` and
/// its BLAKE2b-256 digest in hexadecimal. The function is idempotent, so a key that a store lists
/// can be passed back to it. The result is part of the shared memory format.
#[inline]
pub(crate) fn bound_key(key: &str) -> Cow<'_, str> {
    #[cold]
    fn abbreviate_key(key: &str) -> String {
        let digest = blake2b_simd::Params::new().hash_length(32).hash(key.as_bytes()).to_hex();
        let prefix_length = key.floor_char_boundary(MAX_STORED_KEY_BYTES - 3 - digest.len());
        [&key[..prefix_length], "...", &digest].concat()
    }
    if key.len() <= MAX_STORED_KEY_BYTES { key.into() } else { abbreviate_key(key).into() }
}

/// Seeded at random, so that clients cannot choose keys that collide.
static HASH_SEED: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// A key in `N` words, which compare and hash without a loop over its bytes. The words are filled
/// by overlapping loads. The last holds the length in its top byte and, if the key has at least 8
/// bytes, its last 7 bytes.
#[derive(Clone, Copy, Debug, Eq)]
pub(crate) struct InlineKey<const N: usize>([u64; N]);

pub(crate) const MAX_INLINE_KEY_BYTES: usize = 39;

/// From 1 to 15 bytes, such as an IPv4 address.
pub(crate) type ShortKey = InlineKey<2>;
/// From 16 to 39 bytes, such as a UUID or an IPv6 address.
pub(crate) type MediumKey = InlineKey<5>;

#[inline]
fn load_word<const WIDTH: usize>(bytes: &[u8], offset: usize) -> u64 {
    let mut word = [0; 8];
    word[..WIDTH].copy_from_slice(&bytes[offset..offset + WIDTH]);
    u64::from_le_bytes(word)
}

impl<const N: usize> InlineKey<N> {
    #[inline]
    fn compute_hash(self) -> u64 {
        let mut hasher = HASH_SEED.build_hasher();
        let (pairs, remainder) = self.0.as_chunks();
        for &[low, high] in pairs {
            hasher.write_u128(u128::from(high) << 64 | u128::from(low));
        }
        remainder.iter().for_each(|word| hasher.write_u64(*word));
        hasher.finish()
    }

    /// Reverses the loads of [`KeyRef::new`].
    fn to_text(self) -> String {
        let words = self.0.map(u64::to_le_bytes);
        let (length, packed) = (usize::from(words[N - 1][7]), words.as_flattened());
        let mut bytes = [0; MAX_INLINE_KEY_BYTES];
        let mut store = |offset: usize, source: &[u8]| {
            bytes[offset..offset + source.len()].copy_from_slice(source);
        };
        match length {
            ..4 => (0..3).for_each(|index| {
                store([0, length / 2, length - 1][index], &packed[index..=index])
            }),
            4..8 => {
                store(0, &packed[..4]);
                store(length - 4, &packed[4..8]);
            }
            8..16 => store(0, &packed[..8]),
            16.. => {
                store(0, &packed[..16]);
                store(length.min(32) - 16, &packed[16..32]);
            }
        }
        if length >= 8 {
            store(length - 7, &words[N - 1][..7]);
        }
        str::from_utf8(&bytes[..length]).expect("the words were loaded from a str").into()
    }
}

impl<const N: usize> PartialEq for InlineKey<N> {
    /// Array equality would spill the words to memory in order to compare them as vectors.
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        (0..N).all(|index| self.0[index] == other.0[index])
    }
}

/// A key to look up, classified by length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeyRef<'a> {
    Empty,
    Short(ShortKey),
    Medium(MediumKey),
    Long(&'a str),
}

impl<'a> KeyRef<'a> {
    #[inline(always)]
    pub fn new(key: &'a str) -> Self {
        let (bytes, length) = (key.as_bytes(), key.len());
        let length_tag = (length as u64) << 56;
        let word_at = |offset| load_word::<8>(bytes, offset);
        if (8..16).contains(&length) {
            Self::Short(InlineKey([word_at(0), word_at(length - 8) >> 8 | length_tag]))
        } else if length == 0 {
            Self::Empty
        } else if (16..=MAX_INLINE_KEY_BYTES).contains(&length) {
            let end = length.min(32);
            let last = word_at(length - 8) >> 8 | length_tag;
            Self::Medium(InlineKey([
                word_at(0),
                word_at(8),
                word_at(end - 16),
                word_at(end - 8),
                last,
            ]))
        } else if length > MAX_INLINE_KEY_BYTES {
            Self::Long(key)
        } else if length >= 4 {
            let first = load_word::<4>(bytes, 0) | load_word::<4>(bytes, length - 4) << 32;
            Self::Short(InlineKey([first, length_tag]))
        } else {
            let first = u32::from_le_bytes([bytes[0], bytes[length / 2], bytes[length - 1], 0]);
            Self::Short(InlineKey([first.into(), length_tag]))
        }
    }

    #[inline(always)]
    pub fn hashed(self) -> HashedKey<'a> {
        let hash = match self {
            Self::Empty => 0,
            Self::Short(key) => key.compute_hash(),
            Self::Medium(key) => key.compute_hash(),
            Self::Long(key) => HASH_SEED.hash_one(key.as_bytes()),
        };
        HashedKey { key: self, hash }
    }

    #[inline]
    pub fn matches(self, key: &Key) -> bool {
        self == key.as_ref()
    }

    #[inline(always)]
    pub fn to_key(self) -> Key {
        match self {
            Self::Empty => Key::Empty,
            Self::Short(key) => Key::Short(key),
            Self::Medium(key) => Key::Medium(key),
            Self::Long(key) => Key::Long(key.into()),
        }
    }

    pub fn to_text(self) -> Cow<'a, str> {
        match self {
            Self::Empty => "".into(),
            Self::Short(key) => key.to_text().into(),
            Self::Medium(key) => key.to_text().into(),
            Self::Long(key) => key.into(),
        }
    }

    /// The bytes that [`to_key`](Self::to_key) allocates.
    #[inline]
    pub fn heap_bytes(self) -> usize {
        if let Self::Long(key) = self { estimate_allocation(key.len()) } else { 0 }
    }
}

/// The memory that an allocation of `size` bytes occupies, with the allocator's header and padding.
#[inline]
pub(crate) const fn estimate_allocation(size: usize) -> usize {
    match size {
        0 => 0,
        1..=24 => 32,
        _ => (size + 8).next_multiple_of(16),
    }
}

/// An owned key. It allocates only above 39 bytes.
#[derive(Clone, Debug)]
pub(crate) enum Key {
    Empty,
    Short(ShortKey),
    Medium(MediumKey),
    Long(Box<str>),
}

impl Key {
    #[inline]
    pub fn as_ref(&self) -> KeyRef<'_> {
        match self {
            Self::Empty => KeyRef::Empty,
            Self::Short(key) => KeyRef::Short(*key),
            Self::Medium(key) => KeyRef::Medium(*key),
            Self::Long(key) => KeyRef::Long(key),
        }
    }

    pub fn hash(&self) -> u64 {
        self.as_ref().hashed().hash
    }
}

/// A key with its hash, which selects both its shard and its bucket.
#[derive(Clone, Copy)]
pub(crate) struct HashedKey<'a> {
    pub key: KeyRef<'a>,
    pub hash: u64,
}

impl<'a> HashedKey<'a> {
    #[inline]
    pub fn new(key: &'a str) -> Self {
        KeyRef::new(key).hashed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn key_of_each_length_round_trips_and_equals_only_itself() {
        let mut texts = Vec::new();
        for length in 0..48 {
            let text: String = ('!'..='~').take(length).collect();
            let replace_byte = |index| [&text[..index], "\0", &text[index + 1..]].concat();
            texts.extend((0..length).map(replace_byte));
            texts.extend([text.clone(), "\0".repeat(length + 2), "é".repeat(length + 1)]);
        }
        let keys: Vec<_> = texts.iter().map(|text| KeyRef::new(text).to_key()).collect();
        for (text, key) in texts.iter().zip(&keys) {
            assert_eq!(key.as_ref().to_text(), text.as_str());
            assert_eq!(key.hash(), HashedKey::new(text).hash);
            assert_eq!(key.as_ref().heap_bytes() == 0, text.len() <= 39);
            assert_eq!(keys.iter().filter(|other| key.as_ref().matches(other)).count(), 1);
        }
    }

    #[test]
    fn bound_key_is_idempotent_and_depends_on_every_byte() {
        let longest = "k".repeat(MAX_STORED_KEY_BYTES);
        assert_eq!(bound_key(&longest), longest);
        let [first, second] = ["a", "b"].map(|suffix| "€".repeat(2000) + suffix);
        let bounded = bound_key(&first);
        assert!(bounded.len() <= MAX_STORED_KEY_BYTES && bounded.starts_with("€€€"));
        assert_eq!(bound_key(&bounded), bounded);
        assert_ne!(bound_key(&second), bounded);
    }

    #[test]
    fn bound_key_ends_with_blake2b_256_digest() {
        let digest = "4155687d7d7ae918df7ce85487f1c4b1ce2490f5ae0b642cad836dcf989a2e92";
        assert_eq!(bound_key(&"k".repeat(161)), format!("{}...{digest}", "k".repeat(93)));
    }
}
