//! Bad input gets an error that names the cause, and changes nothing.

use std::time::Duration;

use paceline::http::{Clients, Draft};
use paceline::{
    CalendarUnit, ErrorKind, EventLog, Limiter, MAX_COUNT, MAX_KEY_BYTES, OnStoreError, Rule,
    Store, try_acquire_all,
};

use crate::support::{MEMORY, RedisServer, StoreFixture, assert_error, for_each_store, secs};

#[test]
fn oversized_key_fails_every_operation() {
    for_each_store(|fixture| {
        let limiter = fixture.limiter("1/day");
        let (longest, too_long) = ("k".repeat(MAX_KEY_BYTES), &"k".repeat(MAX_KEY_BYTES + 1));
        let failures = [
            limiter.try_acquire(too_long).map(drop),
            limiter.acquire(too_long).map(drop),
            limiter.peek(too_long).map(drop),
            limiter.block(too_long, secs(1)),
            limiter.reset(too_long).map(drop),
            try_acquire_all([(&limiter, &longest), (&limiter, too_long)]).map(drop),
        ];
        failures.into_iter().for_each(|failure| assert_error(failure, ErrorKind::Key, "got 8193"));
        assert!(limiter.try_acquire(&longest).unwrap().allowed());
        assert!(!limiter.try_acquire(&longest).unwrap().allowed());
    });
}

#[test]
fn oversized_cost_charges_nothing_and_keeps_receipt() {
    for_each_store(|fixture| {
        let limiter = fixture.limiter("5/day");
        let mut decision = limiter.try_acquire("k").unwrap();
        for cost in [MAX_COUNT + 1, u64::MAX] {
            assert_error(
                limiter.try_acquire(("k", cost)),
                ErrorKind::Cost,
                "at most 1000000000000",
            );
            let items = [(&limiter, ("k", 1)), (&limiter, ("k", cost))];
            assert_error(try_acquire_all(items), ErrorKind::Cost, "at most 1000000000000");
            assert_error(decision.settle(cost), ErrorKind::Cost, "at most 1000000000000");
        }
        decision.settle(2).unwrap();
        assert_eq!(limiter.peek("k").unwrap().used(), 2);
    });
}

#[test]
fn error_truncates_long_input() {
    let long = "键".repeat(100_000);
    let errors = [
        Limiter::new(&long).unwrap_err(),
        long.parse::<OnStoreError>().unwrap_err(),
        long.parse::<Draft>().unwrap_err(),
        Clients::new().trust_ranges([&long]).unwrap_err(),
        Rule::calendar(1, CalendarUnit::Day, &long).unwrap_err(),
        EventLog::new("1/s").unwrap().recent("key", Some(&long)).unwrap_err(),
    ];
    for message in errors.map(|error| error.to_string()) {
        assert!(message.contains("键\"...") && message.len() < 300, "{message:.400}");
    }
}

#[test]
fn invalid_url_fails_at_construction_without_password() {
    let urls = [
        "",
        "localhost",
        "mysql://user:hunter2@localhost",
        "redis://:hunter2@localhost:port",
        "redis://:hunter2@localhost/first",
        "redis://:hunter2@",
        "redis//:hunter2@localhost",
        "memory://elsewhere",
    ];
    for url in urls {
        let error = Store::open(url).expect_err(url);
        assert_eq!(error.kind(), ErrorKind::Config, "{url}");
        assert!(!format!("{error:?}").contains("hunter2"), "{error}");
    }
}

#[test]
fn wrong_password_is_redacted() {
    let server =
        RedisServer::start_on(crate::support::find_free_port(), &["--requirepass", "right"]);
    let fixture = StoreFixture::new(&server.url().replace("//", "//:hunter2@"));
    let limiter = fixture.limiter("1/s");
    let error = limiter.try_acquire("k").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Store);
    let formatted = format!("{error:?} {limiter:?} {0} {0:?}", fixture.store);
    assert!(!formatted.contains("hunter2"), "{formatted}");
}

#[test]
fn shared_store_requires_name() {
    for_each_store(|fixture| {
        let unnamed = Limiter::builder("1/s").store(fixture.store.clone()).build();
        match fixture.store.is_shared() {
            true => assert_error(unnamed, ErrorKind::Config, "name"),
            false => assert_eq!(unnamed.unwrap().name(), None),
        }
    });
}

#[test]
fn all_or_none_call_requires_one_store() {
    let [first, second] = [(); 2].map(|()| StoreFixture::new(MEMORY).limiter("1/day"));
    assert_error(try_acquire_all([(&first, "k"), (&second, "k")]), ErrorKind::Config, "store");
    assert_eq!(first.peek("k").unwrap().used(), 0);
}

#[test]
fn zero_store_timeout_is_config_error() {
    assert_error(
        Store::builder(MEMORY).timeout(Duration::ZERO).build(),
        ErrorKind::Config,
        "timeout",
    );
}
