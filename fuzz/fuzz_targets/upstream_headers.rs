//! Any response gives no pause, or a positive one that blocks the key for at most an hour.

#![no_main]

use std::time::Duration;

use paceline::Limiter;

/// Names that the parser reads, which random bytes would rarely spell.
const NAMES: [&str; 13] = [
    "retry-after",
    "retry-after-ms",
    "date",
    "age",
    "ratelimit",
    "x-ratelimit-remaining",
    "x-ratelimit-reset",
    "x-ratelimit-limit-tokens",
    "x-ratelimit-remaining-tokens",
    "x-ratelimit-reset-tokens",
    "anthropic-ratelimit-requests-limit",
    "anthropic-ratelimit-requests-remaining",
    "anthropic-ratelimit-requests-reset",
];

/// An index in `NAMES`, the name to use if that is out of range, and the value.
type Field<'a> = (u8, &'a str, &'a [u8]);

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Field<'_>>)| {
    let (is_refusal, fields) = input;
    let headers = fields.iter().map(|&(index, name, value)| {
        (NAMES.get(usize::from(index % 16)).copied().unwrap_or(name), value)
    });
    let limiter = Limiter::builder("1/s")
        .store(paceline_fuzz::build_store("memory://").0.build().unwrap())
        .build()
        .unwrap();
    let pause = limiter.apply_response("", if is_refusal { 429 } else { 200 }, headers).unwrap();
    let retry_after = limiter.peek("").unwrap().retry_after();
    assert!(retry_after <= Duration::from_secs(3600));
    assert!(retry_after.abs_diff(pause.unwrap_or_default()) <= Duration::from_micros(1));
});
