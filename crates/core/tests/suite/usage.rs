//! Seeing who is limited, and unblocking them.

use std::sync::{Arc, Mutex};

use paceline::{ErrorKind, KeyQuery, Limiter, Usage, list_limiters};

use crate::support::{
    MEMORY, StoreFixture, assert_error, find_free_port, find_log_lines, for_each_store, secs,
};

fn summarize(usage: &Usage) -> Vec<(String, u64, u64, u64, u64)> {
    let rules = usage.rules.iter();
    rules
        .map(|rule| {
            (
                rule.rule.to_string(),
                rule.limit,
                rule.used,
                rule.remaining,
                rule.reset_after.as_secs(),
            )
        })
        .collect()
}

#[test]
fn get_usage_shows_every_rule_and_the_block_apart() {
    for_each_store(|fixture| {
        let limiter = fixture.limiter("10/minute; 100/day fixed");
        limiter.try_acquire(("k", 4)).unwrap();
        limiter.block("k", secs(900)).unwrap();
        fixture.advance(secs(10));
        let usage = limiter.get_usage("k").unwrap();
        let expected =
            [("10/minute".into(), 10, 4, 6, 50), ("100/day fixed".into(), 100, 4, 96, 86_390)];
        assert_eq!((summarize(&usage), usage.blocked_for), (expected.to_vec(), secs(890)));

        let unlimited = fixture.limiter("unlimited");
        assert_eq!(unlimited.get_usage("k").unwrap(), Usage::default());
        unlimited.block("k", secs(5)).unwrap();
        assert_eq!(unlimited.get_usage("k").unwrap().blocked_for, secs(5));
    });
}

#[test]
fn unblock_keeps_usage_and_like_reset_reports_what_it_removed() {
    for_each_store(|fixture| {
        let limiter = fixture.limiter("10/day");
        assert_eq!((limiter.unblock("k").unwrap(), limiter.reset("k").unwrap()), (false, false));
        limiter.try_acquire(("k", 4)).unwrap();
        limiter.block("k", secs(900)).unwrap();
        assert_eq!((limiter.unblock("k").unwrap(), limiter.unblock("k").unwrap()), (true, false));
        assert_eq!(limiter.try_acquire("k").unwrap().used(), 5);
        assert_eq!((limiter.reset("k").unwrap(), limiter.reset("k").unwrap()), (true, false));
        limiter.block("k", secs(900)).unwrap();
        assert!(limiter.reset("k").unwrap());
    });
}

#[test]
fn list_keys_returns_most_used_first_across_pages() {
    for_each_store(|fixture| {
        let (limiter, neighbor) = (fixture.limiter("10/day"), fixture.limiter("10/day"));
        (0..600).for_each(|index| drop(limiter.try_acquire(index).unwrap()));
        neighbor.try_acquire(("neighbor", 10)).unwrap();
        for (key, cost) in [("full {*}[é]", 10), ("half", 5), ("", 7)] {
            limiter.try_acquire((key, cost)).unwrap();
        }
        limiter.block("blocked", secs(60)).unwrap();
        let list = |query| {
            limiter.list_keys(query).unwrap().into_iter().map(|(key, _)| key).collect::<Vec<_>>()
        };
        assert_eq!(list(KeyQuery::default().max_count(4)), ["blocked", "full {*}[é]", "", "half"]);
        assert_eq!(list(KeyQuery::default().limited_only(true)), ["blocked", "full {*}[é]"]);
        assert_eq!(list(KeyQuery::default().max_count(10_000)).len(), 604);
        fixture.advance(secs(86_400));
        assert_eq!(list(KeyQuery::default()), [""; 0]);
    });
}

#[test]
fn list_keys_includes_keys_that_only_hold_slots() {
    for_each_store(|fixture| {
        let limiter = fixture.builder("1 concurrent").permit_ttl(secs(3600)).build().unwrap();
        let _permit = limiter.acquire_permit("busy").unwrap();
        let listed = limiter.list_keys(KeyQuery::default().limited_only(true)).unwrap();
        let [(key, usage)] = &listed[..] else { panic!("{listed:?}") };
        assert_eq!(
            (key.as_str(), summarize(usage)),
            ("busy", vec![("1 concurrent".into(), 1, 1, 0, 1)])
        );
    });
}

#[test]
fn on_refusal_gets_each_refusal_and_its_panic_is_logged() {
    assert!(find_log_lines("on_refusal panicked").is_empty());
    let refusals = Arc::new(Mutex::new(Vec::new()));
    let builder = StoreFixture::new(MEMORY).builder("1/minute").on_refusal({
        let refusals = refusals.clone();
        move |key, verdict| {
            assert_ne!(key, "panics");
            refusals.lock().unwrap().push((key.to_owned(), verdict.retry_after()));
        }
    });
    let limiter = builder.build().unwrap();
    for key in ["k", "k", "panics", "panics"] {
        limiter.try_acquire(key).unwrap();
        limiter.peek(key).unwrap();
    }
    assert_error(
        limiter.acquire(paceline::Claim::new("k").timeout(secs(1))),
        ErrorKind::RateLimited,
        "retry",
    );
    assert_eq!(*refusals.lock().unwrap(), [("k".to_owned(), secs(60)), ("k".to_owned(), secs(60))]);
    assert_eq!(find_log_lines("on_refusal panicked").len(), 1);
}

#[test]
fn stats_count_store_errors() {
    let limiter =
        StoreFixture::new(&format!("redis://127.0.0.1:{}", find_free_port())).limiter("1/s");
    assert_error(limiter.try_acquire("k"), ErrorKind::Store, "");
    assert_error(limiter.reset("k"), ErrorKind::Store, "");
    assert_error(limiter.try_acquire(("k", u64::MAX)), ErrorKind::Cost, "");
    let stats = limiter.stats();
    assert_eq!((stats.errors, stats.allowed, stats.refused), (2, 0, 0));
}

#[test]
fn list_limiters_has_live_limiters_only() {
    let is_listed = || list_limiters().iter().any(|limiter| limiter.name() == Some("listed"));
    let limiter = Limiter::builder("1/s").name("listed").build().unwrap();
    assert!(is_listed());
    drop(limiter);
    assert!(!is_listed());
}
