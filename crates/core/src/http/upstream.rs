//! Parses what an upstream's response headers say about its rate limit.

use std::time::{Duration, SystemTime};

use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

/// Bounds the work for one response.
const MAX_FIELDS: usize = 64;
const MAX_VALUE_BYTES: usize = 1024;
/// A numeric reset from this value on is a Unix time in seconds, and below it a delay.
const MIN_UNIX_SECONDS: f64 = 1e9;
const MIN_UNIX_MILLISECONDS: f64 = 1e12;
/// Anthropic rounds token counts to this, and few requests need fewer.
const MIN_USEFUL_TOKENS: f64 = 1000.0;

/// The status and rate-limit headers of a response.
#[derive(Clone, Debug)]
pub struct UpstreamResponse {
    status: u16,
    /// Lower-case names and trimmed values.
    fields: Vec<(String, String)>,
}

impl UpstreamResponse {
    /// Keeps the relevant ones among `headers`.
    pub fn new(
        status: u16,
        headers: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>,
    ) -> Self {
        let fields = headers.into_iter().filter_map(|(name, value)| {
            let name = name.as_ref().to_ascii_lowercase().replace("rate-limit", "ratelimit");
            let is_relevant = name.contains("ratelimit")
                || matches!(&*name, "retry-after" | "retry-after-ms" | "date" | "age");
            let value = Some(value.as_ref())
                .filter(|value| is_relevant && value.len() <= MAX_VALUE_BYTES)?;
            Some((name, str::from_utf8(value).ok()?.trim().to_owned()))
        });
        Self { status, fields: fields.take(MAX_FIELDS).collect() }
    }

    /// Whether the upstream refused the request because of its rate.
    pub(super) fn is_refusal(&self, now: SystemTime) -> bool {
        self.status == 429 || self.may_have_retry_after() && self.has_delay(now)
    }

    /// Whether the response says how long to wait, even if that is zero.
    pub(super) fn has_delay(&self, now: SystemTime) -> bool {
        self.compute_delay(now).is_some()
    }

    /// How long the upstream asks callers to wait. Absolute times are relative to the response's
    /// `Date`, or else to `now`. Malformed, negative and past values are ignored.
    pub fn compute_pause(&self, now: SystemTime) -> Option<Duration> {
        let seconds = self.compute_delay(now).filter(|seconds| *seconds > 0.0)?;
        Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    }

    fn may_have_retry_after(&self) -> bool {
        matches!(self.status, 403 | 429 | 503)
    }

    /// In seconds.
    fn compute_delay(&self, now: SystemTime) -> Option<f64> {
        let date = self.get_values("date").find_map(parse_http_date);
        let sent_at = date.unwrap_or(
            now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
        );
        let delay = self.find_retry_after(sent_at).or_else(|| self.find_quota_delay(sent_at))?;
        // A cache replays the headers of a response that is this old.
        let age = self.get_values("age").find_map(parse_number).unwrap_or(0.0);
        Some(delay - age).filter(|delay| *delay >= 0.0)
    }

    fn get_values<'s>(&'s self, name: &'s str) -> impl Iterator<Item = &'s str> {
        self.fields.iter().filter(move |field| field.0 == name).map(|field| &*field.1)
    }

    fn find_retry_after(&self, sent_at: f64) -> Option<f64> {
        if !self.may_have_retry_after() {
            return None;
        }
        let milliseconds = find_max(self.get_values("retry-after-ms").filter_map(parse_numbers));
        milliseconds.map(|milliseconds| milliseconds / 1e3).or_else(|| {
            find_max(self.get_values("retry-after").filter_map(|value| {
                parse_numbers(value).or_else(|| Some(parse_http_date(value)? - sent_at))
            }))
        })
    }

    /// The longest delay among the quotas that have nothing remaining.
    fn find_quota_delay(&self, sent_at: f64) -> Option<f64> {
        find_max(self.fields.iter().filter_map(|(name, value)| match &**name {
            "ratelimit" => parse_ietf_field(value),
            _ if name.contains("remaining") && parse_number(value) == Some(0.0) => {
                self.find_reset_delay(name, sent_at)
            }
            _ => None,
        }))
    }

    /// Every provider names a quota's fields alike, but for `limit`, `remaining` and `reset`.
    fn find_reset_delay(&self, remaining_name: &str, sent_at: f64) -> Option<f64> {
        let [reset_name, limit_name] =
            ["reset", "limit"].map(|field| remaining_name.replace("remaining", field));
        let resets = self.get_values(&reset_name).filter_map(|value| parse_reset(value, sent_at));
        let delay = find_max(resets)?;
        // These quotas refill continuously, and their reset is the time until they are full.
        let needed_count = match remaining_name {
            name if name.contains("-tokens") => MIN_USEFUL_TOKENS,
            name if name.contains("-requests") => 1.0,
            _ => return Some(delay),
        };
        let limit = self.get_values(&limit_name).find_map(parse_number);
        Some(delay * (needed_count / limit.unwrap_or(0.0).max(needed_count)))
    }
}

/// The largest of the values that are not negative.
fn find_max(values: impl Iterator<Item = f64>) -> Option<f64> {
    values.filter(|value| *value >= 0.0).reduce(f64::max)
}

/// Digits with an optional fraction. `f64` would also accept signs, exponents, `inf` and `NaN`.
fn parse_number(text: &str) -> Option<f64> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    text.parse().ok().filter(|_| is_plain).map(|number: f64| number.min(f64::MAX))
}

/// The largest of a list. Clients join repeated header lines with commas.
fn parse_numbers(text: &str) -> Option<f64> {
    text.split(',').try_fold(0.0, |max: f64, number| Some(max.max(parse_number(number.trim())?)))
}

fn parse_http_date(text: &str) -> Option<f64> {
    // The three formats of RFC 9110.
    let formats = ["%a, %d %b %Y %T GMT", "%A, %d-%b-%y %T GMT", "%a %b %e %T %Y"];
    let date = formats.into_iter().find_map(|format| DateTime::strptime(format, text).ok())?;
    Some(Offset::UTC.to_timestamp(date).ok()?.as_second() as f64)
}

/// The seconds until a reset that is given as seconds, a Unix time, a duration or a date.
fn parse_reset(text: &str, sent_at: f64) -> Option<f64> {
    let reset_at = match parse_number(text) {
        Some(milliseconds @ MIN_UNIX_MILLISECONDS..) => milliseconds / 1e3,
        Some(seconds @ MIN_UNIX_SECONDS..) => seconds,
        Some(delay) => return Some(delay),
        None => match text.parse::<SignedDuration>() {
            Ok(delay) => return Some(delay.as_secs_f64()),
            Err(_) => parse_http_date(text)
                .or_else(|| Some(text.parse::<Timestamp>().ok()?.as_duration().as_secs_f64()))?,
        },
    };
    Some(reset_at - sent_at)
}

/// The `RateLimit` field: `limit=9, remaining=0, reset=5` in draft 7, and from draft 8 a list such
/// as `"a";r=0;t=5, "b";a=0;w=5`.
fn parse_ietf_field(value: &str) -> Option<f64> {
    let unquoted = remove_quoted_strings(value);
    let find_delay = |parameters: &str, separator, remaining_name, reset_name| {
        let get = |name| {
            let mut pairs =
                parameters.split(separator).filter_map(|pair: &str| pair.split_once('='));
            parse_number(pairs.find(|pair| pair.0.trim() == name)?.1.trim())
        };
        get(reset_name).filter(|_| get(remaining_name) == Some(0.0))
    };
    let policies = unquoted.split(',').filter_map(|policy| {
        find_delay(policy, ';', "r", "t").or_else(|| find_delay(policy, ';', "a", "w"))
    });
    find_max(policies.chain(find_delay(&unquoted, ',', "remaining", "reset")))
}

/// A policy's name can contain the separators.
fn remove_quoted_strings(text: &str) -> String {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let is_outside = |character: &char| {
        let is_quote = *character == '"' && !is_escaped;
        is_escaped = is_quoted && *character == '\\' && !is_escaped;
        is_quoted ^= is_quote;
        !is_quoted && !is_quote
    };
    text.chars().filter(is_outside).collect()
}
