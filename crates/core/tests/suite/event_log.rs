//! Exact limits on things that have ids.

use std::time::{Duration, SystemTime};

use fastrand::Rng;
use paceline::{ErrorKind, Event, EventLog, NewEvent};

use crate::support::{
    RedisServer, StoreFixture, TEST_TIMEOUT, assert_error, build_isolated_store, for_each_backend,
    for_each_store, generate_unique_name, list_backend_urls, ms, run_concurrently, secs,
};

fn build_post_log(store: &paceline::Store, overall: &str, video: &str) -> EventLog {
    let builder =
        EventLog::builder(overall).kind("video", video).name(&generate_unique_name("posts"));
    builder.store(store.clone()).build().unwrap()
}

#[test]
fn concurrent_adds_admit_exactly_the_limits() {
    for_each_store(|fixture| {
        let log = build_post_log(&fixture.store, "5/hour", "2/hour");
        let counted = |key: &str, event: &(dyn Fn(usize) -> NewEvent<'static> + Sync)| {
            let added =
                run_concurrently(50, |thread| log.add(key, event(thread)).unwrap().counted());
            (
                added.into_iter().filter(|&counted| counted).count(),
                log.recent(key, None).unwrap().len(),
            )
        };
        assert_eq!(counted("plain", &NewEvent::new), (5, 5));
        assert_eq!(counted("videos", &|thread| NewEvent::new(thread).kind("video")), (2, 2));
        assert_eq!(counted("repeats", &|_| NewEvent::new("same")), (1, 1));
    });
}

#[test]
fn random_adds_and_removals_equal_a_plain_list() {
    for_each_backend(|fixture| {
        for seed in 0..20 {
            let mut random = Rng::with_seed(seed);
            let (overall, videos) = (random.usize(1..12), random.usize(1..5));
            let log =
                build_post_log(&fixture.store, &format!("{overall}/s"), &format!("{videos}/s"));
            // Newest first, as `recent` lists them.
            let mut list: Vec<Event> = Vec::new();
            for _ in 0..150 {
                fixture.advance(ms(random.u64(..3) * 50));
                let now = fixture.clock.now();
                list.retain(|event| event.at + secs(1) > now);
                let id = random.u8(..20).to_string();
                let position = list.iter().position(|event| event.id == id);
                if random.u8(..5) == 0 {
                    assert_eq!(
                        log.remove("k", &id).unwrap(),
                        position.map(|at| list.remove(at)).is_some()
                    );
                    continue;
                }
                let kind = random.bool().then_some("video");
                let at = now - ms(random.choice([0, 0, 50, 700]).unwrap());
                let get_ttl = |at: SystemTime| (at + secs(1)).duration_since(now).unwrap();
                let get_release_time =
                    |event: Option<&Event>| event.map_or(Duration::ZERO, |event| get_ttl(event.at));
                let mut same_kind =
                    list.iter().filter(|event| kind.is_some() && event.kind.is_some());
                let wait = get_release_time(list.get(overall - 1))
                    .max(get_release_time(same_kind.nth(videos - 1)));
                // A backdated event passes, uncounted, once it is too old to matter.
                let wait = if position.is_some() { Duration::ZERO } else { wait.min(get_ttl(at)) };

                let event = kind.into_iter().fold(NewEvent::new(&id).at(at), NewEvent::kind);
                let added = log.add("k", event).unwrap();
                assert_eq!(
                    (added.retry_after(), added.counted()),
                    (wait, position.is_none() && wait.is_zero()),
                    "seed {seed}"
                );
                if added.counted() {
                    list.push(Event { id, kind: kind.map(String::from), at });
                    list.sort_by(|a, b| (b.at, &b.id).cmp(&(a.at, &a.id)));
                }
                assert_eq!(log.recent("k", None).unwrap(), list, "seed {seed}");
            }
        }
    });
}

#[test]
fn count_of_ten_thousand_is_exact() {
    // A file rewrites the key's whole list on each add, which takes too long in a debug build.
    for url in list_backend_urls().iter().filter(|url| !url.starts_with("file:")) {
        let fixture = StoreFixture::new(url);
        let log = build_post_log(&fixture.store, "10000/hour", "1/hour");
        for id in 0..10_000_u32 {
            assert!(log.add("k", id).unwrap().counted());
            fixture.advance(ms(1));
        }
        assert_eq!(log.add("k", "extra").unwrap().retry_after(), secs(3590));
        assert_eq!(log.recent("k", None).unwrap().len(), 10_000);
        fixture.advance(secs(3599));
        assert_eq!(log.add("k", "extra").unwrap().used(), 1000);
    }
}

#[test]
fn bad_events_and_limits_are_errors_that_add_nothing() {
    for_each_store(|fixture| {
        let log = build_post_log(&fixture.store, "5/hour", "2/hour");
        assert_error(
            log.add("k", NewEvent::new("a").kind("vidoe")),
            ErrorKind::Config,
            "\"video\"",
        );
        assert_error(
            log.add("k", NewEvent::new("a").at(fixture.start + ms(1))),
            ErrorKind::Config,
            "future",
        );
        assert_error(log.add("k", ""), ErrorKind::Key, "bytes long, got 0");
        assert_error(log.add("k".repeat(9000), "a"), ErrorKind::Key, "bytes long, got 9000");
        assert_eq!(log.recent("k", None).unwrap(), []);
    });
    for limit in ["10001/hour", "5/hour fixed", "5/s burst 5"] {
        assert_error(EventLog::new(limit), ErrorKind::Config, "use a Limiter");
    }
}

#[test]
fn redis_holds_one_sorted_set_and_one_hash_with_ttls() {
    let server = RedisServer::start();
    let log =
        build_post_log(&build_isolated_store(&server.url()).build().unwrap(), "5/hour", "2/day");
    let describe_keys = || {
        let describe =
            |key: &String| (server.query::<String>(&["TYPE", key]), server.query(&["TTL", key]));
        let mut stored: Vec<(_, u64)> =
            server.query::<Vec<_>>(&["KEYS", "*"]).iter().map(describe).collect();
        stored.sort();
        stored
    };
    for id in ["a", "b"] {
        assert!(log.add("k", NewEvent::new(id).kind("video")).unwrap().counted());
    }
    log.remove("k", "a").unwrap();
    let [(hash, kinds_ttl), (sorted_set, overall_ttl)] = &describe_keys()[..] else {
        panic!("{:?}", describe_keys())
    };
    assert_eq!([hash, sorted_set], ["hash", "zset"]);
    assert!(
        secs(*kinds_ttl) + TEST_TIMEOUT > secs(86_400)
            && secs(*overall_ttl) + TEST_TIMEOUT > secs(3600)
    );
    log.remove("k", "b").unwrap();
    assert_eq!(describe_keys(), []);
}
