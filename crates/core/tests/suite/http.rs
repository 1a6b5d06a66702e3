//! Client keys, header values and the HTTP policy.

use std::time::{Duration, SystemTime};

use paceline::ErrorKind;
use paceline::bindings::{
    HeaderStack, HeaderValues, HttpAction, HttpOptions, HttpPolicy, ResponseOutcome,
    format_route_name,
};
use paceline::http::{Clients, Draft, Header, Headers};

use crate::support::{assert_error, find_log_lines};

#[test]
fn equivalent_addresses_have_one_key() {
    let cases = [
        (
            "192.0.2.7",
            "192.0.2.7 192.0.2.7:50123 ::ffff:192.0.2.7 ::FFFF:c000:207 [::ffff:c000:207]:1",
        ),
        ("192.0.2.7", "::192.0.2.7 ::ffff:0:c000:207 64:ff9b::c000:207 2002:c000:207:5::1"),
        ("192.0.2.45", "2001:0:4136:e378:8000:63bf:3fff:fdd2"),
        ("192.0.2.8", "::ffff:192.0.2.8"),
        ("2001:db8::/56", "2001:db8::1 [2001:db8::1]:443 [2001:DB8:0:ff::2] 2001:0db8:0:1:2:3:4:5"),
        ("2001:db8:0:100::/56", "2001:db8:0:100::1"),
        ("fe80::/56", "fe80::1%eth0 [fe80::1%eth0]:80"),
        ("::/56", "::1"),
        ("unknown", "testclient /run/app.sock 192.0.2 192.0.2.007 "),
    ];
    for (key, peers) in cases {
        for peer in peers.split(' ') {
            assert_eq!(&*Clients::new().key(Some(peer), None), key, "{peer}");
        }
    }
}

#[test]
fn ipv6_prefix_sets_the_network_length() {
    let address = "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff";
    let key =
        |bits| Clients::new().ipv6_prefix(bits).map(|c| c.key(Some(address), None).to_string());
    assert_eq!(key(1).unwrap(), "8000::/1");
    assert_eq!(key(128).unwrap(), format!("{address}/128"));
    assert_error(key(0), ErrorKind::Config, "from 1 to 128");
    assert_error(key(129), ErrorKind::Config, "from 1 to 128");
}

#[test]
fn forwarded_for_is_used_only_from_trusted_proxies() {
    let hops = |count| Clients::new().trust_hops(count);
    let ranges = || Clients::new().trust_ranges(["10.0.0.0/8", " 2001:db8::9 "]).unwrap();
    let chain = "198.51.100.1, 192.0.2.7:4000,10.0.0.2";
    let cases = [
        (hops(0), Some("10.0.0.1"), chain, "10.0.0.1"),
        (hops(1), Some("10.0.0.1"), chain, "10.0.0.2"),
        (hops(2), None, chain, "192.0.2.7"),
        (hops(9), None, chain, "198.51.100.1"),
        (hops(1), Some("10.0.0.1"), "192.0.2.7, ,", "192.0.2.7"),
        (ranges(), Some("10.0.0.1"), chain, "192.0.2.7"),
        (ranges(), Some("::ffff:10.0.0.1"), chain, "192.0.2.7"),
        (ranges(), Some("2001:db8::9"), chain, "192.0.2.7"),
        (ranges(), Some("2001:db8::8"), chain, "2001:db8::/56"),
        (ranges(), Some("2002:a00:1::"), chain, "10.0.0.1"),
        (ranges(), Some("203.0.113.5"), chain, "203.0.113.5"),
        (ranges(), None, chain, "unknown"),
        (ranges(), Some("10.0.0.1"), "192.0.2.7, nonsense", "10.0.0.1"),
    ];
    for (clients, peer, forwarded, key) in cases {
        assert_eq!(&*clients.key(peer, Some(forwarded)), key, "{clients:?} {peer:?} {forwarded}");
    }
    let lines: [&[u8]; 2] = [b"\xff, 198.51.100.1", b"192.0.2.7"];
    assert_eq!(&*hops(2).key_of(None, lines), "198.51.100.1");
}

#[test]
fn ignored_forwarded_for_is_logged_once() {
    let clients = Clients::new();
    let count_warnings = || {
        find_log_lines(&format!("{:?}: ignoring X-Forwarded-For", std::thread::current().id()))
            .len()
    };
    assert_eq!(count_warnings(), 0);
    for forwarded in ["192.0.2.1", "192.0.2.2"] {
        clients.key(Some("10.0.0.1"), Some(forwarded));
    }
    assert_eq!(count_warnings(), 1);
}

#[test]
fn invalid_or_universal_proxy_range_is_rejected() {
    for (range, expected) in
        [("10.0.0.0/33", "10.0.0.0/8"), ("proxy", "10.0.0.0/8"), ("::/0", "hop count")]
    {
        assert_error(Clients::new().trust_ranges([range]), ErrorKind::Config, expected);
    }
}

const ADMITTED: HeaderValues = HeaderValues {
    limit: 100,
    remaining: 50,
    retry_after_micros: 0,
    reset_after_micros: 29_600_000,
    period_micros: 60_000_000,
};
const REFUSED: HeaderValues =
    HeaderValues { remaining: 0, retry_after_micros: 2_000_001, ..ADMITTED };

fn format_headers(headers: &Headers, values: HeaderValues) -> Vec<String> {
    let now = SystemTime::UNIX_EPOCH + Duration::from_millis(1_000_500);
    let mut lines = Vec::new();
    headers.each(values, now, |header, value| {
        assert_eq!(Header::ALL[header as usize], header);
        lines.push(format!("{}: {value}", header.name()));
    });
    lines
}

fn build_ietf_headers(draft: &str) -> Headers {
    Headers::new().legacy(false).draft(draft.parse::<Draft>().unwrap()).policy_name("api")
}

#[test]
fn default_headers_round_times_up_and_omit_infinity() {
    let headers = Headers::new();
    let legacy = ["X-RateLimit-Limit: 100", "X-RateLimit-Remaining: 50", "X-RateLimit-Reset: 1031"];
    assert_eq!(format_headers(&headers, ADMITTED), legacy);
    assert_eq!(format_headers(&headers, REFUSED)[3], "Retry-After: 3");
    assert_eq!(
        format_headers(&headers, HeaderValues { retry_after_micros: u64::MAX, ..ADMITTED }),
        legacy
    );
    let headers = headers.draft(Draft::Eight);
    assert_eq!(
        format_headers(&headers, HeaderValues { limit: u64::MAX, ..REFUSED }),
        ["Retry-After: 3"]
    );
}

#[test]
fn each_draft_uses_its_own_syntax() {
    let (old, new) = ("RateLimit-Policy: 100;w=60", r#"RateLimit-Policy: "api";q=100;w=60"#);
    let forms: [(_, &[_]); 4] = [
        (
            "draft-6",
            &[old, "RateLimit-Limit: 100", "RateLimit-Remaining: 50", "RateLimit-Reset: 30"],
        ),
        ("draft-7", &[old, "RateLimit: limit=100, remaining=50, reset=30"]),
        ("draft-8", &[new, r#"RateLimit: "api";r=50;t=30"#]),
        ("draft-12", &[new, r#"RateLimit: "api";a=50;w=30"#]),
    ];
    for (draft, form) in forms {
        assert_eq!(format_headers(&build_ietf_headers(draft), ADMITTED), form);
    }
    assert_eq!(
        format_headers(&build_ietf_headers("draft-11"), REFUSED),
        ["Retry-After: 3", new, r#"RateLimit: "api";r=0;t=3"#]
    );
    assert_error("draft-5".parse::<Draft>(), ErrorKind::Config, "draft-6 to draft-12");
}

#[test]
fn policy_name_is_escaped_and_truncated() {
    let field = |name: &str| {
        format_headers(&build_ietf_headers("draft-8").policy_name(name), ADMITTED).remove(1)
    };
    assert_eq!(field("a\"\\\r\né"), r#"RateLimit: "a\"\\%0D%0A%C3%A9";r=50;t=30"#);
    assert_eq!(
        field(&"\"".repeat(9999)),
        format!("RateLimit: \"{}\";r=50;t=30", "\\\"".repeat(100))
    );
}

#[test]
fn header_stack_takes_each_header_from_the_most_restrictive_limiter_that_sends_it() {
    let mut stack = HeaderStack::default();
    stack.push(&Headers::new(), HeaderValues { limit: 7, ..ADMITTED });
    stack.push(&build_ietf_headers("draft-7"), HeaderValues { remaining: 1, ..ADMITTED });
    stack.push(&build_ietf_headers("draft-7"), HeaderValues { remaining: 2, ..ADMITTED });
    let mut lines = Vec::new();
    stack.for_each(SystemTime::UNIX_EPOCH, |header, value| {
        lines.push(format!("{}: {value}", header.name()));
    });
    let expected = [
        "RateLimit-Policy: 100;w=60",
        "RateLimit: limit=100, remaining=1, reset=30",
        "X-RateLimit-Limit: 7",
        "X-RateLimit-Remaining: 50",
        "X-RateLimit-Reset: 30",
    ];
    assert_eq!(lines, expected);
    let refused_with_remaining = HeaderValues { remaining: 99, ..REFUSED };
    assert!(refused_with_remaining.should_replace(&ADMITTED));
    assert!(!ADMITTED.should_replace(&refused_with_remaining));
}

#[test]
fn html_or_redirect_is_ambiguous_only_for_a_submission() {
    use ResponseOutcome::{Ambiguous, Failure, Success};

    let cases = [
        ("POST", 200, Some("Text/HTML; charset=utf-8"), Ambiguous),
        ("POST", 200, Some("application/xhtml+xml"), Ambiguous),
        ("PUT", 303, None, Ambiguous),
        ("POST", 200, Some("application/json; profile=html"), Success),
        ("POST", 204, None, Success),
        ("GET", 200, Some("text/html"), Success),
        ("GET", 302, None, Success),
        ("POST", 400, Some("text/html"), Failure),
    ];
    for (method, status, content_type, expected) in cases {
        let actual = ResponseOutcome::from_response(method, status, content_type);
        assert_eq!(actual, expected, "{method} {status} {content_type:?}");
    }
}

#[test]
fn dry_run_log_is_throttled_and_escapes_the_key() {
    let mut options = HttpOptions::default();
    options.dry_run = true;
    let policy = HttpPolicy::new(options).unwrap();
    let count_lines = || find_log_lines(r#"would refuse key "throttled\n""#).len();
    assert_eq!(count_lines(), 0);
    for _ in 0..100 {
        let action = policy.select_action(REFUSED, "throttled\n");
        let headers = Some(HeaderValues { retry_after_micros: 0, ..REFUSED });
        assert_eq!(action, HttpAction::Forward { headers, track_outcome: false });
    }
    assert_eq!(count_lines(), 10);
}

#[test]
fn route_names_normalize_the_method_and_number_stacked_limiters() {
    assert_eq!(format_route_name("HEAD", "/users/{id}", 1), "GET /users/{id}");
    assert_eq!(format_route_name("PURGE", "/", 2), "OTHER /#2");
}
