//! The policy that the client adapters share, with no HTTP.

use std::time::Duration;

use futures_lite::future::block_on;
use paceline::bindings::{
    ClientOptions, ClientPolicy, OutgoingRequest, RequestItem, RequestPlan, UpstreamResponse,
    digest_credential, format_host_key,
};
use paceline::{ErrorKind, KeyQuery, Limiter};

use crate::support::{
    MEMORY, StoreFixture, assert_error, find_log_lines, for_each_backend, ms, secs, wait_until,
};

/// A `max_request_delay` that no test reaches, since it runs on the real clock.
const LONG_DELAY: Duration = Duration::from_secs(600);

fn build_policy(configure: impl FnOnce(&mut ClientOptions)) -> ClientPolicy {
    let mut options = ClientOptions::default();
    options.max_request_delay = LONG_DELAY;
    configure(&mut options);
    ClientPolicy::new(options).unwrap()
}

fn build_plan(limiter: &Limiter, cost: u64, token: Option<&str>) -> RequestPlan {
    let items = vec![RequestItem { limiter: limiter.clone(), key: "api".into(), cost }];
    let credential = digest_credential(token.map(|token| ("Authorization", token)));
    RequestPlan { items, priority: 0, credential }
}

fn record_response(request: &OutgoingRequest, status: u16, headers: &[(&str, &str)]) -> bool {
    block_on(request.record_response(&UpstreamResponse::new(status, headers.iter().copied())))
}

#[test]
fn usage_runs_from_the_response_and_can_be_settled() {
    for_each_backend(|fixture| {
        for (limit, actual) in [("10/hour", 3), ("10/hour", 9), ("1000/hour; 5000/day fixed", 3)] {
            let limiter = fixture.limiter(limit);
            let plan = build_plan(&limiter, 6, None);
            let request = block_on(build_policy(|_| {}).start_request(&plan, 0)).unwrap();
            fixture.advance(secs(40));
            assert!(!record_response(&request, 200, &[]));
            let get_usage = || limiter.get_usage("api").unwrap().rules.remove(0);
            wait_until("the first charge is refunded", || get_usage().used == 6);
            assert_eq!(get_usage().reset_after, secs(3600));
            for _ in 0..2 {
                block_on(request.settle(0, actual)).unwrap();
                assert_eq!(get_usage().used, actual);
            }
        }
    });
}

#[test]
fn bucket_starts_to_refill_at_the_response() {
    for_each_backend(|fixture| {
        let limiter = fixture.limiter("1/100s burst 2");
        let plan = build_plan(&limiter, 1, None);
        let requests =
            [(); 2].map(|()| block_on(build_policy(|_| {}).start_request(&plan, 0)).unwrap());
        fixture.advance(secs(10));
        requests.iter().for_each(|request| assert!(!record_response(request, 200, &[])));
        let retry_after = limiter.peek("api").unwrap().retry_after();
        assert!((secs(100)..=secs(110)).contains(&retry_after), "{retry_after:?}");
    });
}

#[test]
fn usage_runs_from_max_request_delay_when_no_response_arrives() {
    let fixture = StoreFixture::new(MEMORY);
    let limiter = fixture.limiter("1/hour");
    let policy = build_policy(|options| options.max_request_delay = ms(500));
    let request = block_on(policy.start_request(&build_plan(&limiter, 1, None), 0)).unwrap();
    fixture.advance(secs(1));
    let get_retry_after = || limiter.peek("api").unwrap().retry_after();
    wait_until("the charge is moved", || get_retry_after() == secs(3600));
    fixture.advance(secs(30));
    record_response(&request, 200, &[]);
    assert_eq!(get_retry_after(), secs(3570));
}

#[test]
fn pause_applies_to_the_same_credential_and_stores_only_its_digest() {
    for_each_backend(|fixture| {
        let [first, second] =
            [(); 2].map(|()| fixture.builder("9/hour").name("api").build().unwrap());
        let policy = build_policy(|options| options.max_pause = secs(20));
        let start =
            |limiter, token| block_on(policy.start_request(&build_plan(limiter, 1, token), 0));
        record_response(&start(&first, Some("secret-a")).unwrap(), 429, &[("retry-after", "99")]);
        start(&second, Some("secret-b")).unwrap();
        start(&second, None).unwrap();
        assert_eq!(fixture.elapsed(), secs(0));
        assert!(!format!("{:?}", first.list_keys(KeyQuery::default()).unwrap()).contains("secret"));

        let short_timeout = build_policy(|options| options.timeout = Some(secs(5)));
        let result =
            block_on(short_timeout.start_request(&build_plan(&second, 1, Some("secret-a")), 0));
        assert_error(result, ErrorKind::RateLimited, "retry after 20 s");
        start(&second, Some("secret-a")).unwrap();
        assert_eq!((fixture.elapsed(), first.peek("api").unwrap().used()), (secs(20), 4));
    });
}

#[test]
fn only_a_refusal_within_max_retries_and_timeout_is_retried() {
    let fixture = StoreFixture::new(MEMORY);
    let policy =
        build_policy(|options| (options.max_retries, options.timeout) = (2, Some(secs(60))));
    let exhausted = [("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "9")];
    let cases: [(u32, u16, &[_], bool, u64); 9] = [
        (0, 429, &[("retry-after", "2")], true, 2000),
        (0, 429, &[("retry-after", "0")], true, 0),
        (1, 429, &[], true, 1000),
        (2, 429, &[], false, 0),
        (0, 429, &[("retry-after", "61")], false, 61_000),
        (0, 403, &exhausted, true, 9000),
        (0, 200, &exhausted, false, 9000),
        (0, 403, &[], false, 0),
        (0, 503, &[], false, 0),
    ];
    for (attempt, status, headers, expected_retry, expected_pause) in cases {
        let limiter = fixture.limiter("9/hour");
        let request =
            block_on(policy.start_request(&build_plan(&limiter, 1, None), attempt)).unwrap();
        let should_retry = record_response(&request, status, headers);
        let usage = limiter.get_usage("api").unwrap();
        let actual = (should_retry, usage.blocked_for, usage.rules[0].used);
        assert_eq!(actual, (expected_retry, ms(expected_pause), 1), "{status} {headers:?}");
    }
}

#[test]
fn slot_is_released_when_the_body_is_idle_but_not_while_a_read_waits() {
    let limiter = Limiter::builder("2 concurrent").permit_ttl(ms(200)).build().unwrap();
    let count_warnings = || find_log_lines("was not read or closed for permit_ttl=200ms").len();
    assert_eq!(count_warnings(), 0);
    let plan = build_plan(&limiter, 1, None);
    let [reading, idle] =
        [(); 2].map(|()| block_on(build_policy(|_| {}).start_request(&plan, 0)).unwrap());
    record_response(&reading, 200, &[]);
    reading.set_reading(true);
    record_response(&idle, 200, &[]);
    wait_until("the idle body is logged", || count_warnings() == 1);
    assert_eq!(limiter.peek("api").unwrap().used(), 1);
    drop(reading);
    assert_eq!(limiter.peek("api").unwrap().used(), 0);
}

#[test]
fn default_key_is_the_host_and_port() {
    let cases = [
        ("https://user:password@API.example.com/v1?q", "api.example.com:443"),
        ("http://[::1]:8080/", "[::1]:8080"),
    ];
    for (url, expected) in cases {
        assert_eq!(format_host_key(url).unwrap(), expected);
    }
    assert_error(format_host_key("/relative"), ErrorKind::Key, "URL");
}
