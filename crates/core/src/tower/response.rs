//! Sets the rate-limit headers of a response.

use std::time::SystemTime;

use axum::body::Body;
use http::{HeaderMap, HeaderName, HeaderValue, Response};

use super::outcome::OutcomeGuard;
use crate::http::header_stack::HeaderStack;
use crate::http::headers::HeaderValues;
use crate::http::{FieldValue, Header, Headers};

/// In the order of [`Header::ALL`].
static HEADER_NAMES: [HeaderName; Header::ALL.len()] = [
    HeaderName::from_static("x-ratelimit-limit"),
    HeaderName::from_static("x-ratelimit-remaining"),
    HeaderName::from_static("x-ratelimit-reset"),
    http::header::RETRY_AFTER,
    HeaderName::from_static("ratelimit-policy"),
    HeaderName::from_static("ratelimit"),
    HeaderName::from_static("ratelimit-limit"),
    HeaderName::from_static("ratelimit-remaining"),
    HeaderName::from_static("ratelimit-reset"),
];

/// The state of a decided request until its response starts.
pub(super) struct ResponseContext {
    pub headers: Headers,
    pub values: HeaderValues,
    /// Whether an outer layer also decided on this request, and so needs these values.
    pub is_stacked: bool,
    pub outcome_guard: Option<Box<OutcomeGuard>>,
}

impl ResponseContext {
    #[inline]
    pub fn finalize_response(self, mut response: Response<Body>) -> Response<Body> {
        let now = SystemTime::now();
        if self.is_stacked || !response.extensions().is_empty() {
            self.set_stacked_headers(&mut response, now);
        } else {
            let headers = response.headers_mut();
            self.headers.for_each(self.values, now, |name, value| set_header(headers, name, value));
        }
        match self.outcome_guard {
            Some(guard) => guard.attach_to(response),
            None => response,
        }
    }

    /// Inner layers pass their values outwards in a response extension.
    fn set_stacked_headers(&self, response: &mut Response<Body>, now: SystemTime) {
        let mut stack = HeaderStack::default();
        stack.push(&self.headers, self.values);
        stack.append(response.extensions_mut().remove().unwrap_or_default());
        stack.for_each(now, |name, value| set_header(response.headers_mut(), name, value));
        if self.is_stacked {
            response.extensions_mut().insert(stack);
        }
    }
}

#[inline]
fn set_header(headers: &mut HeaderMap, header: Header, value: FieldValue<'_>) {
    let name = &HEADER_NAMES[header as usize];
    // A custom refusal's own Retry-After is kept.
    if header == Header::RetryAfter && headers.contains_key(name) {
        return;
    }
    let value = match value {
        FieldValue::Number(number) => format_number(number),
        FieldValue::Text(text) => HeaderValue::from_str(text).expect("the text is printable ASCII"),
    };
    headers.insert(name, value);
}

/// Most counts have at most four digits. Those are slices of a static table, and so not allocated.
#[inline]
fn format_number(number: u64) -> HeaderValue {
    static DIGITS: &str = {
        static TABLE: [u8; 40_000] = {
            let mut table = [0; 40_000];
            let mut index = 0;
            while index < table.len() {
                table[index] = b'0' + (index / 4 / [1000, 100, 10, 1][index % 4] % 10) as u8;
                index += 1;
            }
            table
        };
        match str::from_utf8(&TABLE) {
            Ok(digits) => digits,
            Err(_) => unreachable!(),
        }
    };
    if number >= 10_000 {
        let value = HeaderValue::from_str(itoa::Buffer::new().format(number));
        return value.expect("digits are printable ASCII");
    }
    let end = (number as usize + 1) * 4;
    let digit_count = number.checked_ilog10().unwrap_or(0) as usize + 1;
    HeaderValue::from_static(&DIGITS[end - digit_count..end])
}

#[cfg(test)]
mod tests {
    #[test]
    fn format_number_matches_display() {
        for number in (0..10_002).chain([u64::MAX]) {
            assert_eq!(super::format_number(number), number.to_string());
        }
    }
}
