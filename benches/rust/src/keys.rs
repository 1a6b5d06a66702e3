//! Keys in random order, each copied into a buffer as a request's key would be.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Long enough that the branch predictor cannot learn the order.
const MIN_SEQUENCE_LENGTH: usize = 100_000;

#[derive(Clone, Copy)]
pub enum KeyFormat {
    /// From 7 to 15 bytes.
    Ipv4,
    /// 14 bytes.
    UserId,
    /// 36 bytes.
    Uuid,
}

impl KeyFormat {
    fn format_key(self, index: u32) -> String {
        // An odd multiplier maps distinct indexes to distinct values.
        let scrambled = index.wrapping_mul(0x9e37_79b1);
        match self {
            Self::Ipv4 => Ipv4Addr::from_bits(scrambled).to_string(),
            Self::UserId => format!("user:{index:09}"),
            Self::Uuid => {
                let suffix = fastrand::Rng::with_seed(index.into()).u64(..1 << 48);
                format!("{scrambled:08x}-7c1e-4b9a-a3f0-{suffix:012x}")
            }
        }
    }

    /// The number of chunks that hold a key and, in the last byte, its length.
    fn get_chunk_count(self) -> usize {
        if matches!(self, Self::Uuid) { 3 } else { 1 }
    }
}

/// Distinct keys, stored contiguously so that reading the next one causes no cache miss.
pub struct Keys {
    /// Several shuffles of all the keys.
    chunks: Vec<[u8; 16]>,
    format: KeyFormat,
    count: usize,
    next_start: AtomicUsize,
}

impl Keys {
    /// IPv4 addresses.
    pub fn new(count: usize) -> Self {
        Self::with_format(count, KeyFormat::Ipv4)
    }

    pub fn with_format(count: usize, format: KeyFormat) -> Self {
        let (mut random, mut chunks) = (fastrand::Rng::with_seed(1), Vec::new());
        let mut indexes: Vec<_> = (0..count as u32).collect();
        while chunks.len() < MIN_SEQUENCE_LENGTH * format.get_chunk_count() {
            random.shuffle(&mut indexes);
            for &index in &indexes {
                let mut bytes = format.format_key(index).into_bytes();
                let length = bytes.len() as u8;
                bytes.resize(format.get_chunk_count() * 16 - 1, 0);
                bytes.push(length);
                chunks.extend(bytes.as_chunks().0);
            }
        }
        Self { chunks, format, count, next_start: AtomicUsize::new(0) }
    }

    /// An endless cursor that starts far from where the last few did.
    pub fn create_cursor(&self) -> KeyCursor<'_> {
        let length = self.chunks.len() / self.format.get_chunk_count();
        let start = self.next_start.fetch_add(length * 382 / 1000 + 197, Ordering::Relaxed);
        self.create_cursor_at(start % length)
    }

    fn create_cursor_at(&self, index: usize) -> KeyCursor<'_> {
        let chunk_count = self.format.get_chunk_count();
        let mut cursor = KeyCursor {
            chunks: &self.chunks,
            remaining: &self.chunks[index * chunk_count..],
            is_long: chunk_count == 3,
            buffers: [(); 2].map(|()| String::with_capacity(48)),
            next_index: 0,
        };
        cursor.next_key();
        cursor
    }

    /// Calls `visit` once with each key.
    pub fn for_each(&self, mut visit: impl FnMut(&String)) {
        let mut cursor = self.create_cursor_at(0);
        (0..self.count).for_each(|_| visit(cursor.next_key()));
    }

    pub fn format_label(&self) -> String {
        let format = match self.format {
            KeyFormat::Ipv4 => "",
            KeyFormat::UserId => "14-byte ",
            KeyFormat::Uuid => "36-byte ",
        };
        match self.count {
            1 => format!("one {format}key"),
            count @ ..1_000_000 => format!("{}k {format}keys", count / 1000),
            count => format!("{}M {format}keys", count / 1_000_000),
        }
    }
}

/// Each key is copied one call before it is used. Reading bytes that have only just been written
/// stalls the CPU, which a key that arrived in a request does not.
pub struct KeyCursor<'k> {
    chunks: &'k [[u8; 16]],
    remaining: &'k [[u8; 16]],
    is_long: bool,
    buffers: [String; 2],
    next_index: usize,
}

impl KeyCursor<'_> {
    /// A `String`, because that is what governor's keyed limiter takes.
    #[inline(always)]
    pub fn next_key(&mut self) -> &String {
        self.next_index ^= 1;
        if self.is_long {
            self.copy_key::<3>()
        } else {
            self.copy_key::<1>()
        }
        &self.buffers[!self.next_index & 1]
    }

    /// The time of this is added to both sides of a comparison, so it is a copy of constant length.
    #[inline(always)]
    fn copy_key<const CHUNK_COUNT: usize>(&mut self) {
        let next = self.remaining.split_first_chunk::<CHUNK_COUNT>();
        let (chunks, remaining) = next.or_else(|| self.chunks.split_first_chunk()).unwrap();
        self.remaining = remaining;
        // SAFETY: the capacity is 48 bytes, the length is below those copied, and all are ASCII.
        unsafe {
            let bytes = self.buffers[self.next_index & 1].as_mut_vec();
            bytes.as_mut_ptr().copy_from_nonoverlapping(chunks.as_ptr().cast(), CHUNK_COUNT * 16);
            bytes.set_len(chunks[CHUNK_COUNT - 1][15].into());
        }
    }
}
