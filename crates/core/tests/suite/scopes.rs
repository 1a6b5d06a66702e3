//! `paceline::testing`. Each test has a scope of its own, because the global one would reach the
//! tests that run beside it.

use paceline::testing::Scope;

use crate::support::{START, StoreFixture, create_clock_at, find_free_port, for_each_store, secs};

#[test]
fn isolation_gives_existing_limiters_fresh_memory_and_then_ends() {
    for_each_store(|fixture| {
        let scope = Scope::new();
        let limiter = fixture.builder("2/day").scope(scope.clone()).build().unwrap();
        limiter.try_acquire("k").unwrap();
        for _ in 0..2 {
            let _isolated = scope.isolated(None);
            assert!(limiter.try_acquire(("k", 2)).unwrap().allowed());
            assert!(!limiter.try_acquire("k").unwrap().allowed());
        }
        assert_eq!(limiter.peek("k").unwrap().used(), 1);
    });
}

#[test]
fn isolated_limiter_needs_no_server_and_waits_on_given_clock() {
    let (scope, clock) = (Scope::new(), create_clock_at(START));
    let fixture = StoreFixture::new(&format!("redis://127.0.0.1:{}", find_free_port()));
    let _isolated = scope.isolated(Some(clock.clone()));
    let limiter = fixture.builder("1/hour").scope(scope.clone()).build().unwrap();
    (0..3).for_each(|_| drop(limiter.acquire("k").unwrap()));
    assert_eq!(clock.now(), fixture.start + secs(7200));
}

#[test]
fn disabling_admits_everything_and_nests() {
    for_each_store(|fixture| {
        let scope = Scope::new();
        let limiter = fixture.builder("1/day").scope(scope.clone()).build().unwrap();
        let _isolated = scope.isolated(None);
        limiter.block("k", secs(60)).unwrap();
        let disabled = scope.disabled();
        assert!(limiter.try_acquire(("k", 9)).unwrap().allowed());
        assert!(limiter.acquire(("k", 9)).unwrap().allowed());
        assert!(paceline::try_acquire_all([(&limiter, ("k", 9))]).unwrap().allowed());
        assert!(!fixture.limiter("0/s").try_acquire("outside the scope").unwrap().allowed());
        drop(disabled);
        assert!(!limiter.try_acquire("k").unwrap().allowed());
    });
}
