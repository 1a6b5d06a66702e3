//! Exact decimal numbers, with optional digit grouping.

use super::scanner::ParseResult;
use crate::limit::rule::MAX_COUNT;

/// `digits / scale`, where `scale` is a power of ten.
#[derive(Clone, Copy)]
pub(super) struct Decimal {
    pub digits: u128,
    pub scale: u128,
}

/// Enough for any valid number, and few enough that no product below overflows.
const MAX_DIGITS: usize = 24;

impl Decimal {
    /// Parses `1000`, `1_000`, `1,000`, `1.5` or `.5`. The error says what to write instead.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (integer, fraction) = text.split_once('.').unwrap_or((text, ""));
        if integer.contains(',') && !has_thousands_groups(integer) || fraction.contains(',') {
            return Err(format!(
                "the comma in {text} does not group thousands: write 1,000 or 1.5, and separate \
                 rules with a semicolon"
            ));
        }
        if fraction.contains('.') || text.ends_with('.') || text.split('_').any(str::is_empty) {
            return Err(format!("{text} is not a number: write it like 1000, 1_000 or 1,000"));
        }
        let digits = || text.bytes().filter(u8::is_ascii_digit);
        if digits().count() > MAX_DIGITS {
            return Err(format!("{text} has too many digits: the largest count is 10^12"));
        }
        Ok(Self {
            digits: digits().fold(0, |sum, digit| sum * 10 + u128::from(digit - b'0')),
            scale: fraction.bytes().filter(u8::is_ascii_digit).fold(1, |scale, _| scale * 10),
        })
    }

    /// The product, if it is a whole number.
    pub fn multiply_exactly(self, factor: u64) -> Option<u128> {
        let product = self.digits * u128::from(factor);
        product.is_multiple_of(self.scale).then(|| product / self.scale)
    }

    /// Numerator and denominator in lowest terms.
    pub fn to_fraction(self) -> (u128, u128) {
        let (mut divisor, mut remainder) = (self.scale, self.digits);
        while remainder != 0 {
            (divisor, remainder) = (remainder, divisor % remainder);
        }
        (self.digits / divisor, self.scale / divisor)
    }
}

fn has_thousands_groups(integer: &str) -> bool {
    let mut groups = integer.split(',');
    let is_leading_group = |first: &str| (1..=3).contains(&first.len()) && !first.starts_with('0');
    !integer.contains('_')
        && groups.next().is_some_and(is_leading_group)
        && groups.all(|group| group.len() == 3)
}

/// `text` is what `Scanner::take_count` returned.
pub(super) fn parse_count(text: &str, parameter: &str) -> ParseResult<u64> {
    let digits = text.trim_end_matches(['k', 'K', 'M']);
    let number = Decimal::parse(digits)?;
    let value = match &text[digits.len()..] {
        // `1.000` is a thousand in many locales, so it is not read as 1.
        "" => (number.scale == 1).then_some(number.digits),
        "M" => number.multiply_exactly(1_000_000),
        _ => number.multiply_exactly(1000),
    };
    let value = value.ok_or_else(|| {
        format!("the {parameter} {text} must be a whole number: write it with no point")
    })?;
    let value = u64::try_from(value).ok().filter(|&value| value <= MAX_COUNT);
    value.ok_or_else(|| format!("the {parameter} must be at most 10^12, got {text}"))
}
