//! The values of all response headers.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::SystemTime;

use arrayvec::ArrayString;
use itoa::Buffer;

use crate::error::quote_truncated;
use crate::{Error, Result, Verdict};

/// A longer policy name is truncated, so that a header value fits on the stack.
const MAX_NAME_BYTES: usize = 200;

/// A header that Paceline sets. `header as usize` is its index in [`Header::ALL`], so adapters can
/// keep their own form of the names in an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Header {
    /// `X-RateLimit-Limit`.
    XLimit,
    /// `X-RateLimit-Remaining`.
    XRemaining,
    /// `X-RateLimit-Reset`, in Unix seconds.
    XReset,
    /// `Retry-After`, in seconds.
    RetryAfter,
    /// `RateLimit-Policy`, in every draft.
    Policy,
    /// `RateLimit`, from draft 7.
    RateLimit,
    /// `RateLimit-Limit`, in draft 6.
    Limit,
    /// `RateLimit-Remaining`, in draft 6.
    Remaining,
    /// `RateLimit-Reset`, in draft 6.
    Reset,
}

impl Header {
    /// Every header, in discriminant order.
    pub const ALL: [Self; 9] = [
        Self::XLimit,
        Self::XRemaining,
        Self::XReset,
        Self::RetryAfter,
        Self::Policy,
        Self::RateLimit,
        Self::Limit,
        Self::Remaining,
        Self::Reset,
    ];

    /// The name in its usual letter case.
    pub const fn name(self) -> &'static str {
        match self {
            Self::XLimit => "X-RateLimit-Limit",
            Self::XRemaining => "X-RateLimit-Remaining",
            Self::XReset => "X-RateLimit-Reset",
            Self::RetryAfter => "Retry-After",
            Self::Policy => "RateLimit-Policy",
            Self::RateLimit => "RateLimit",
            Self::Limit => "RateLimit-Limit",
            Self::Remaining => "RateLimit-Remaining",
            Self::Reset => "RateLimit-Reset",
        }
    }
}

/// A version of the IETF `RateLimit` fields. Parse one from `"draft-6"` to `"draft-12"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// `RateLimit-Limit`, `RateLimit-Remaining` and `RateLimit-Reset`.
    Six,
    /// `RateLimit: limit=100, remaining=50, reset=30`.
    Seven,
    /// `RateLimit: "api";r=50;t=30`, also in drafts 9 to 11.
    Eight,
    /// `RateLimit: "api";a=50;w=30`.
    Twelve,
}

impl FromStr for Draft {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "draft-6" => Ok(Self::Six),
            "draft-7" => Ok(Self::Seven),
            "draft-8" | "draft-9" | "draft-10" | "draft-11" => Ok(Self::Eight),
            "draft-12" => Ok(Self::Twelve),
            _ => Err(Error::config(format!(
                "the RateLimit draft must be from draft-6 to draft-12, got {}",
                quote_truncated(text)
            ))),
        }
    }
}

/// The numbers of a [`Verdict`] that headers show. `u64::MAX` is infinity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeaderValues {
    /// See [`Verdict::limit`].
    pub limit: u64,
    /// See [`Verdict::remaining`].
    pub remaining: u64,
    /// Zero for a request that is forwarded, as in a dry run.
    pub retry_after_micros: u64,
    /// See [`Verdict::reset_after`].
    pub reset_after_micros: u64,
    /// See [`Verdict::period`].
    pub period_micros: u64,
}

impl From<Verdict> for HeaderValues {
    #[inline]
    fn from(verdict: Verdict) -> Self {
        Self {
            limit: verdict.limit(),
            remaining: verdict.remaining(),
            retry_after_micros: verdict.retry_after_micros(),
            reset_after_micros: verdict.reset_after_micros(),
            period_micros: verdict.period_micros(),
        }
    }
}

/// Which headers to send. By default: `X-RateLimit-*`, and `Retry-After` on a refusal.
#[derive(Clone, Debug)]
pub struct Headers {
    legacy: bool,
    draft: Option<Draft>,
    /// The policy name, escaped and without its quotes.
    name: Option<Arc<str>>,
}

impl Default for Headers {
    fn default() -> Self {
        Self::new()
    }
}

impl Headers {
    /// The default headers.
    pub fn new() -> Self {
        Self { legacy: true, draft: None, name: None }
    }

    /// Whether to send `X-RateLimit-Limit`, `-Remaining` and `-Reset`.
    pub fn legacy(self, legacy: bool) -> Self {
        Self { legacy, ..self }
    }

    /// Also sends the IETF fields of this draft.
    pub fn draft(self, draft: impl Into<Option<Draft>>) -> Self {
        Self { draft: draft.into(), ..self }
    }

    /// Names the policy in draft 8 and later. Bytes that a header cannot hold are percent-encoded.
    pub fn policy_name(self, name: &str) -> Self {
        let escaped = name.bytes().map(|byte| match byte {
            b'"' | b'\\' => format!("\\{}", char::from(byte)),
            b' '..=b'~' => char::from(byte).to_string(),
            _ => format!("%{byte:02X}"),
        });
        let truncated = escaped.scan(0, |length, sequence| {
            *length += sequence.len();
            (*length <= MAX_NAME_BYTES).then_some(sequence)
        });
        Self { name: Some(truncated.collect::<String>().into()), ..self }
    }

    /// Sets the policy name to `name`, unless one is set.
    #[cfg(feature = "tower")]
    pub(crate) fn with_default_policy_name(self, name: Option<&str>) -> Self {
        match name {
            Some(name) if self.name.is_none() => self.policy_name(name),
            _ => self,
        }
    }

    /// Like [`for_each`](Self::for_each), with every value as text.
    #[inline]
    pub fn each(
        &self,
        values: impl Into<HeaderValues>,
        now: SystemTime,
        mut set: impl FnMut(Header, &str),
    ) {
        self.for_each(values, now, |header, value| set(header, value.format(&mut Buffer::new())));
    }

    /// Calls `set` with each header and its value. Allocates nothing.
    #[inline]
    pub fn for_each(
        &self,
        values: impl Into<HeaderValues>,
        now: SystemTime,
        mut set: impl FnMut(Header, FieldValue<'_>),
    ) {
        let values = values.into();
        let is_limited = values.limit != u64::MAX;
        if self.legacy && is_limited {
            let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            let reset_at = (now.as_micros() as u64).saturating_add(values.reset_after_micros);
            set(Header::XLimit, FieldValue::Number(values.limit));
            set(Header::XRemaining, FieldValue::Number(values.remaining));
            set(Header::XReset, FieldValue::Number(ceil_seconds(reset_at)));
        }
        if let Some(retry_after) = values.get_finite_retry_after() {
            set(Header::RetryAfter, FieldValue::Number(ceil_seconds(retry_after)));
        }
        if let Some(draft) = self.draft.filter(|_| is_limited) {
            self.for_each_ietf(draft, values, &mut set);
        }
    }

    /// Whether the IETF fields are lists of named policies.
    pub(super) fn names_policy(&self) -> bool {
        matches!(self.draft, Some(Draft::Eight | Draft::Twelve))
    }

    fn for_each_ietf(
        &self,
        draft: Draft,
        values: HeaderValues,
        set: &mut dyn FnMut(Header, FieldValue<'_>),
    ) {
        // On a refusal the drafts require a reset no later than Retry-After.
        let reset_micros = values.get_finite_retry_after().unwrap_or(values.reset_after_micros);
        let numbers = [values.limit, values.remaining, ceil_seconds(reset_micros)];
        let mut buffers = [Buffer::new(); 4];
        let [limit, remaining, reset, window] = &mut buffers;
        let (limit, remaining) = (limit.format(numbers[0]), remaining.format(numbers[1]));
        let reset = reset.format(numbers[2]);
        let window = window.format(ceil_seconds(values.period_micros).max(1));
        let mut set_joined = |header, parts: &[&str]| {
            let mut value = ArrayString::<{ MAX_NAME_BYTES + 56 }>::new();
            parts.iter().for_each(|part| value.push_str(part));
            set(header, FieldValue::Text(&value));
        };
        let name = self.name.as_deref().unwrap_or("default");
        if self.names_policy() {
            set_joined(Header::Policy, &["\"", name, "\";q=", limit, ";w=", window]);
        } else {
            set_joined(Header::Policy, &[limit, ";w=", window]);
        }
        match draft {
            Draft::Six => {
                let headers = [Header::Limit, Header::Remaining, Header::Reset];
                for (header, number) in headers.into_iter().zip(numbers) {
                    set(header, FieldValue::Number(number));
                }
            }
            Draft::Seven => {
                let parts = ["limit=", limit, ", remaining=", remaining, ", reset=", reset];
                set_joined(Header::RateLimit, &parts);
            }
            Draft::Eight => {
                set_joined(Header::RateLimit, &["\"", name, "\";r=", remaining, ";t=", reset]);
            }
            Draft::Twelve => {
                set_joined(Header::RateLimit, &["\"", name, "\";a=", remaining, ";w=", reset]);
            }
        }
    }
}

/// The value of a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldValue<'a> {
    /// A decimal integer.
    Number(u64),
    /// Printable ASCII.
    Text(&'a str),
}

impl<'a> FieldValue<'a> {
    #[inline]
    fn format(self, buffer: &'a mut Buffer) -> &'a str {
        match self {
            Self::Number(number) => buffer.format(number),
            Self::Text(text) => text,
        }
    }
}

impl fmt::Display for FieldValue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.format(&mut Buffer::new()))
    }
}

impl HeaderValues {
    /// Whether the request is refused.
    #[inline]
    pub fn is_refusal(&self) -> bool {
        self.retry_after_micros != 0
    }

    /// Whether these values replace those of a limiter that ran earlier on the same request.
    pub fn should_replace(&self, previous: &Self) -> bool {
        self.compute_rank() >= previous.compute_rank()
    }

    /// Orders a refusal above any admission, and then less remaining above more.
    pub(super) fn compute_rank(&self) -> (bool, u64) {
        (self.is_refusal(), u64::MAX - self.remaining)
    }

    #[inline]
    fn get_finite_retry_after(&self) -> Option<u64> {
        Some(self.retry_after_micros).filter(|micros| (1..u64::MAX).contains(micros))
    }
}

#[inline]
fn ceil_seconds(micros: u64) -> u64 {
    micros.div_ceil(1_000_000)
}
