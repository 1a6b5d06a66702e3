use std::borrow::Cow;
use std::time::Duration;

use arrayvec::ArrayString;

use crate::error::{Error, ErrorKind, Result};
use crate::key::check_key;
use crate::limit::{Limit, MAX_COUNT};

/// The arguments of a call: a key, and optionally a cost, a limit, a timeout and a priority.
///
/// A string, an integer or a `(key, cost)` pair converts into one. `7` and `"7"` are the same key.
#[derive(Clone, Debug)]
#[must_use]
pub struct Claim<'a> {
    key: KeyText<'a>,
    pub(crate) cost: u64,
    pub(crate) limit: Option<&'a Limit>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) priority: i32,
    /// A refusal starts no block, whatever the limiter's `block_for`.
    pub(crate) defers_block: bool,
    /// The caller will release the slot of a `concurrent` rule.
    pub(crate) takes_permit: bool,
}

/// A string or an integer, used as a key.
#[derive(Clone, Debug)]
pub struct KeyText<'a>(Text<'a>);

#[derive(Clone, Debug)]
enum Text<'a> {
    Text(Cow<'a, str>),
    Digits(ArrayString<20>),
}

impl KeyText<'_> {
    /// The key as text.
    #[inline(always)]
    pub fn as_str(&self) -> &str {
        match &self.0 {
            Text::Text(text) => text,
            Text::Digits(digits) => digits,
        }
    }
}

impl<'a> Claim<'a> {
    /// A claim of one permit.
    #[inline(always)]
    pub fn new(key: impl Into<KeyText<'a>>) -> Self {
        Self {
            key: key.into(),
            cost: 1,
            limit: None,
            timeout: None,
            priority: 0,
            defers_block: false,
            takes_permit: false,
        }
    }

    /// How many permits to take.
    #[inline(always)]
    pub fn cost(self, cost: u64) -> Self {
        Self { cost, ..self }
    }

    /// Replaces the limiter's limit for this call.
    #[inline(always)]
    pub fn limit(self, limit: &'a Limit) -> Self {
        Self { limit: Some(limit), ..self }
    }

    /// The longest that `acquire` may wait.
    #[inline(always)]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Among the waiters on a key, a higher priority is served first. The default is 0.
    #[inline]
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    #[inline(always)]
    pub(crate) fn key(&self) -> &str {
        self.key.as_str()
    }

    #[inline]
    pub(crate) fn validate(&self) -> Result<()> {
        check_key(self.key())?;
        check_cost(self.cost)
    }
}

/// Fails for a cost above [`MAX_COUNT`].
#[inline(always)]
pub fn check_cost(cost: u64) -> Result<()> {
    #[cold]
    fn build_error(cost: u64) -> Error {
        Error::new(ErrorKind::Cost, format!("cost must be at most {MAX_COUNT}, got {cost}"))
    }
    if cost > MAX_COUNT { Err(build_error(cost)) } else { Ok(()) }
}

impl<'a, K: Into<KeyText<'a>>> From<(K, u64)> for Claim<'a> {
    #[inline(always)]
    fn from((key, cost): (K, u64)) -> Self {
        Self::new(key).cost(cost)
    }
}

macro_rules! impl_key_conversions {
    ($key:ident => $text:expr; $($type:ty),+) => {$(
        impl<'a> From<$type> for KeyText<'a> {
            #[inline(always)]
            fn from($key: $type) -> Self {
                Self($text)
            }
        }

        impl<'a> From<$type> for Claim<'a> {
            #[inline(always)]
            fn from(key: $type) -> Self {
                Self::new(key)
            }
        }
    )+};
}

impl_key_conversions!(key => Text::Text(key.into()); &'a str, &'a String, String);
impl_key_conversions!(key => Text::Text(key); Cow<'a, str>);
impl_key_conversions!(
    key => Text::Digits(ArrayString::from(itoa::Buffer::new().format(key)).unwrap_or_default());
    u16, u32, u64, usize, i16, i32, i64, isize
);
