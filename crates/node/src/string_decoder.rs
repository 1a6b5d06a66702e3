//! Reads string arguments without allocating. V8 copies UTF-16 faster than it encodes UTF-8, and
//! its encoder would hide lone surrogates, which merges distinct keys.

use crate::raw_function::Argument;

/// JavaScript passes no longer string.
const MAX_UNITS: usize = paceline::MAX_KEY_BYTES;
/// ASCII is narrowed in chunks of this many units, which compile to vector instructions.
const CHUNK_UNITS: usize = 16;

/// The buffers for one string argument.
pub struct StringDecoder {
    units: [u16; MAX_UNITS + CHUNK_UNITS],
    bytes: [u8; 3 * MAX_UNITS],
}

impl StringDecoder {
    /// Allocates the buffers.
    pub fn new() -> Box<Self> {
        Box::new(Self { units: [0; _], bytes: [0; _] })
    }

    /// Returns `None` if `argument` is not a string, or has a lone surrogate.
    #[inline(always)]
    pub fn decode(&mut self, argument: Argument) -> Option<&str> {
        let unit_count = argument.copy_utf16(&mut self.units[..=MAX_UNITS])?;
        // The last chunk extends past the string, where an earlier one may have left units.
        self.units[unit_count..][..CHUNK_UNITS].fill(0);
        let sources = self.units.as_chunks::<CHUNK_UNITS>().0;
        let targets = self.bytes.as_chunks_mut::<CHUNK_UNITS>().0;
        let mut bits = [0; CHUNK_UNITS];
        for (source, target) in sources.iter().zip(targets).take(unit_count.div_ceil(CHUNK_UNITS)) {
            *target = source.map(|unit| unit as u8);
            bits = std::array::from_fn(|index| bits[index] | source[index]);
        }
        let byte_count = match bits.into_iter().fold(0, |all, unit| all | unit) < 0x80 {
            true => unit_count,
            false => self.encode_utf8(unit_count)?,
        };
        // SAFETY: the bytes are ASCII, or `encode_utf8` wrote them.
        Some(unsafe { str::from_utf8_unchecked(&self.bytes[..byte_count]) })
    }

    #[inline(never)]
    fn encode_utf8(&mut self, unit_count: usize) -> Option<usize> {
        let (units, mut end) = (&self.units[..unit_count], 0);
        // Units below U+0800 take one or two bytes, and cannot be surrogates.
        let mut index = 0;
        while let Some(&unit) = units.get(index).filter(|&&unit| unit < 0x800) {
            let encoded = match unit < 0x80 {
                true => [unit as u8, 0],
                false => [0xC0 | (unit >> 6) as u8, 0x80 | (unit & 0x3F) as u8],
            };
            self.bytes[end..end + 2].copy_from_slice(&encoded);
            end += 1 + usize::from(unit >= 0x80);
            index += 1;
        }
        char::decode_utf16(units[index..].iter().copied()).try_fold(end, |end, character| {
            Some(end + character.ok()?.encode_utf8(&mut self.bytes[end..]).len())
        })
    }
}
