//! The pause that a response asks for.

use std::time::{Duration, SystemTime};

use fastrand::Rng;
use paceline::bindings::UpstreamResponse;
use paceline::{ErrorKind, Limiter};

use crate::support::{START, assert_error, for_each_store, secs};

/// A status, header lines separated by `|`, and the pause in milliseconds. The time is [`START`],
/// which is 2027-01-15 08:00:00 UTC.
const CASES: &[(u16, &str, u64)] = &[
    (429, "Retry-After: 30", 30_000),
    (503, "retry-after:  1.5 ", 1500),
    (403, "Retry-After: 2", 2000),
    (200, "Retry-After: 30", 0),
    (301, "Retry-After: 30", 0),
    (429, "retry-after-ms: 250|Retry-After: 1", 250),
    (429, "retry-after-ms: soon|Retry-After: 1", 1000),
    (429, "Retry-After: 5, 9|Retry-After: 7", 9000),
    (429, "Retry-After: Fri, 15 Jan 2027 08:00:20 GMT", 20_000),
    (429, "Retry-After: Friday, 15-Jan-27 08:00:20 GMT", 20_000),
    (429, "Retry-After: Fri Jan 15 08:00:20 2027", 20_000),
    (429, "Date: Fri, 15 Jan 2027 09:00:00 GMT|Retry-After: Fri, 15 Jan 2027 09:00:20 GMT", 20_000),
    (429, "Retry-After: Fri, 15 Jan 2027 07:59:00 GMT", 0),
    (429, "Retry-After: 30|Age: 25", 5000),
    (429, "Retry-After: -5", 0),
    (429, "Retry-After: inf|Retry-After: NaN|Retry-After: 1e9|Retry-After:", 0),
    (429, "Retry-After: 3|X-RateLimit-Remaining: 0|X-RateLimit-Reset: 60", 3000),
    (429, "Retry-After: 0|X-RateLimit-Remaining: 0|X-RateLimit-Reset: 60", 0),
    // OpenAI and Groq give the time until the quota is full.
    (200, "x-ratelimit-remaining-requests: 0|x-ratelimit-reset-requests: 6m0s", 360_000),
    (
        200,
        "x-ratelimit-limit-requests: 14400|x-ratelimit-remaining-requests: 0|x-ratelimit-reset-requests: 24h0m0s",
        6000,
    ),
    (
        200,
        "x-ratelimit-limit-tokens: 30000|x-ratelimit-remaining-tokens: 0|x-ratelimit-reset-tokens: 1m0s",
        2000,
    ),
    (
        200,
        "x-ratelimit-remaining-tokens: 0|x-ratelimit-reset-tokens: 7.66s|x-ratelimit-remaining-requests: 0|x-ratelimit-reset-requests: 20ms",
        7660,
    ),
    (200, "x-ratelimit-remaining-requests: 1|x-ratelimit-reset-requests: 6m0s", 0),
    (
        200,
        "anthropic-ratelimit-input-tokens-limit: 20000|anthropic-ratelimit-input-tokens-remaining: 0|anthropic-ratelimit-input-tokens-reset: 2027-01-15T08:01:00Z",
        3000,
    ),
    // Azure.
    (200, "x-ratelimit-remaining-requests: 0", 0),
    (200, "x-ratelimit-remaining-tokens: -1|x-ratelimit-reset-tokens: 9", 0),
    (200, "x-ratelimit-remaining-tokens: 0|x-ratelimit-reset-tokens: -1", 0),
    // GitHub and its variants.
    (403, "x-ratelimit-limit: 60|x-ratelimit-remaining: 0|x-ratelimit-reset: 1800000045", 45_000),
    (200, "X-Rate-Limit-Remaining: 0|X-Rate-Limit-Reset: 1800000045000", 45_000),
    (200, "x-ratelimit-remaining: 0|x-ratelimit-reset: 1799999000", 0),
    // The IETF drafts.
    (200, "RateLimit-Remaining: 0|RateLimit-Reset: 12", 12_000),
    (200, "RateLimit: limit=100, remaining=0, reset=12", 12_000),
    (200, r#"RateLimit: "day";r=5;t=900, "burst";r=0;t=12"#, 12_000),
    (200, r#"RateLimit: "api";a=0;w=12"#, 12_000),
    (200, r#"RateLimit: "a\";r=0;t=99;";r=5;t=12"#, 0),
];

fn compute_pause(status: u16, lines: &str) -> Option<Duration> {
    let headers = lines.split('|').filter_map(|line| line.split_once(':'));
    UpstreamResponse::new(status, headers).compute_pause(SystemTime::UNIX_EPOCH + secs(START))
}

#[test]
fn each_provider_header_gives_its_pause() {
    for &(status, lines, expected) in CASES {
        let actual =
            compute_pause(status, lines).map(|pause| (pause.as_secs_f64() * 1e3).round() as u64);
        assert_eq!(actual, Some(expected).filter(|&pause| pause > 0), "{status} {lines}");
    }
}

#[test]
fn mutated_headers_give_no_pause_or_one_within_the_cap() {
    let (mut random, limiter, mut pause_count) =
        (Rng::with_seed(4), Limiter::new("1/s").unwrap(), 0);
    let fragments =
        ["9999999999999999999999999", ".", "-", "\"", "\\", ",", ";", "=", "h", "é", "0"];
    for _ in 0..20_000 {
        let (status, lines, _) = CASES[random.usize(..CASES.len())];
        let mut lines = lines.to_owned();
        for _ in 0..random.u8(1..4) {
            let index = lines.floor_char_boundary(random.usize(..=lines.len()));
            lines.insert_str(
                index,
                &fragments[random.usize(..fragments.len())].repeat(random.usize(1..20)),
            );
        }
        let headers = lines.split('|').filter_map(|line| line.split_once(':'));
        if let Some(pause) = limiter.apply_response("k", status, headers).unwrap() {
            assert!(pause <= secs(3600), "{lines}");
            pause_count += 1;
        }
    }
    assert!(pause_count > 500, "{pause_count}");
}

#[test]
fn apply_response_blocks_every_limiter_of_the_name_and_only_tightens() {
    for_each_store(|fixture| {
        let [first, second] = [(); 2].map(|()| fixture.builder("9/s").name("api").build().unwrap());
        let apply =
            |seconds: &str| first.apply_response("k", 429, [("retry-after", seconds)]).unwrap();
        assert_eq!([apply("30"), apply("5"), apply("x")], [Some(secs(30)), Some(secs(5)), None]);
        assert_eq!(second.try_acquire("k").unwrap().retry_after(), secs(30));
        assert_eq!(apply("999999"), Some(secs(3600)));
        let result = first.apply_response("k".repeat(9000), 200, [("a", "b")]);
        assert_error(result, ErrorKind::Key, "key");
    });
}
