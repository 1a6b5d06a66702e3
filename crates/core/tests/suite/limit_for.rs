//! Limits per account, from the user's own source.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use futures_lite::future::block_on;
use paceline::{Claim, Limit, Limiter};

use crate::support::{
    MEMORY, StoreFixture, TEST_TIMEOUT, find_log_lines, for_each_store, ms, run_concurrently, secs,
};

/// A table with one plan for everyone, which counts its lookups.
struct Plans {
    result: Mutex<Result<Option<&'static str>, &'static str>>,
    lookup_count: AtomicUsize,
}

impl Plans {
    fn build_with_limiter(fixture: &StoreFixture, plan: &'static str) -> (Arc<Self>, Limiter) {
        let plans = Arc::new(Self { result: Mutex::new(Ok(Some(plan))), lookup_count: 0.into() });
        let source = Arc::clone(&plans);
        let lookup = move |_: &str| {
            source.lookup_count.fetch_add(1, Ordering::SeqCst);
            source.result.lock().unwrap().map(|plan| plan.map(String::from))
        };
        let builder = fixture.builder("2/day").limit_for(lookup).limit_ttl(secs(60));
        (plans, builder.limit_timeout(TEST_TIMEOUT).build().unwrap())
    }

    fn set_result(&self, result: Result<Option<&'static str>, &'static str>) {
        *self.result.lock().unwrap() = result;
    }

    fn get_lookup_count(&self) -> usize {
        self.lookup_count.load(Ordering::SeqCst)
    }
}

fn peek_limit(limiter: &Limiter, key: &str) -> u64 {
    limiter.peek(key).unwrap().limit()
}

#[test]
fn changed_limit_keeps_usage() {
    for_each_store(|fixture| {
        let (plans, limiter) = Plans::build_with_limiter(fixture, "5/day");
        assert!(limiter.try_acquire(("acme", 5)).unwrap().allowed());
        plans.set_result(Ok(Some("8/day")));
        assert!(!limiter.try_acquire("acme").unwrap().allowed());
        limiter.refresh("acme");
        assert_eq!(block_on(limiter.try_acquire_async("acme")).unwrap().remaining(), 2);
        plans.set_result(Ok(None));
        limiter.refresh("acme");
        let decision = limiter.try_acquire("acme").unwrap();
        assert_eq!((decision.allowed(), decision.limit(), decision.used()), (false, 2, 6));
    });
}

#[test]
fn every_operation_uses_the_looked_up_limit() {
    for_each_store(|fixture| {
        let (_, limiter) = Plans::build_with_limiter(fixture, "5/hour");
        limiter.acquire(("a", 5)).unwrap().settle(1).unwrap();
        assert_eq!(limiter.peek("a").unwrap().remaining(), 4);
        assert!(paceline::try_acquire_all([(&limiter, ("b", 5))]).unwrap().allowed());
    });
}

#[test]
fn lookup_is_cached_for_limit_ttl() {
    let fixture = StoreFixture::new(MEMORY);
    let (plans, limiter) = Plans::build_with_limiter(&fixture, "5/day");
    assert_eq!(peek_limit(&limiter, "acme"), 5);
    plans.set_result(Ok(Some("8/day")));
    fixture.advance(secs(59));
    assert_eq!((peek_limit(&limiter, "acme"), plans.get_lookup_count()), (5, 1));
    fixture.advance(secs(1));
    assert_eq!((peek_limit(&limiter, "acme"), plans.get_lookup_count()), (8, 2));
}

#[test]
fn concurrent_calls_share_one_lookup() {
    let (plans, limiter) = Plans::build_with_limiter(&StoreFixture::new(MEMORY), "20/day");
    let admitted = run_concurrently(50, |_| limiter.try_acquire("acme").unwrap().allowed());
    assert_eq!(
        (admitted.into_iter().filter(|&allowed| allowed).count(), plans.get_lookup_count()),
        (20, 1)
    );
}

#[test]
fn claim_with_own_limit_skips_lookup() {
    let (plans, limiter) = Plans::build_with_limiter(&StoreFixture::new(MEMORY), "5/day");
    let own: Limit = "9/day".parse().unwrap();
    let decision = limiter.try_acquire(Claim::new("acme").limit(&own)).unwrap();
    assert_eq!((decision.limit(), plans.get_lookup_count()), (9, 0));
}

#[test]
fn failed_lookup_is_logged_and_uses_last_good_limit_or_default() {
    for (failure, expected_message) in
        [(Err("the plans table is locked"), "table is locked"), (Ok(Some("5/eon")), "5/eon")]
    {
        let fixture = StoreFixture::new(MEMORY);
        let (plans, limiter) = Plans::build_with_limiter(&fixture, "5/day");
        assert_eq!((peek_limit(&limiter, "known"), find_log_lines(expected_message).len()), (5, 0));
        plans.set_result(failure);
        fixture.advance(secs(60));
        assert_eq!((peek_limit(&limiter, "known"), peek_limit(&limiter, "new")), (5, 2));
        assert!(!find_log_lines(expected_message).is_empty());
        plans.set_result(Ok(Some("8/day")));
        fixture.advance(secs(60));
        assert_eq!((peek_limit(&limiter, "known"), peek_limit(&limiter, "new")), (8, 8));
    }
}

#[test]
fn lookup_that_hangs_or_panics_uses_default() {
    let (_release, hang) = mpsc::channel::<()>();
    let hang = Mutex::new(hang);
    let lookup = move |key: &str| {
        assert_ne!(key, "panics");
        hang.lock().unwrap().recv().ok();
        Ok::<_, Infallible>(Some("9/day".to_owned()))
    };
    assert!(find_log_lines("hangs").is_empty());
    let builder = Limiter::builder("2/day").limit_for(lookup);
    let limiter = builder.limit_timeout(ms(20)).build().unwrap();
    assert_eq!((peek_limit(&limiter, "hangs"), peek_limit(&limiter, "panics")), (2, 2));
    assert!(!find_log_lines("hangs").is_empty());
}

#[test]
fn refusal_after_first_lookup_failed_is_degraded_and_ends_at_next_lookup() {
    for_each_store(|fixture| {
        let is_down = Arc::new(std::sync::atomic::AtomicBool::new(true));
        let builder = fixture.builder("2/month calendar").block_for(secs(3600)).limit_for_with({
            let is_down = is_down.clone();
            move |_, answer| match is_down.load(Ordering::SeqCst) {
                true => answer.send(Err("the database is down".into())),
                false => answer.send(Ok(Some("1000/month calendar".into()))),
            }
        });
        let limiter = builder.build().unwrap();
        assert!(limiter.try_acquire(("acme", 2)).unwrap().degraded());
        fixture.advance(secs(2));
        let refusal = limiter.try_acquire("acme").unwrap();
        assert_eq!((refusal.degraded(), refusal.retry_after()), (true, secs(3)));
        is_down.store(false, Ordering::SeqCst);
        fixture.advance(secs(3));
        let decision = limiter.try_acquire("acme").unwrap();
        assert_eq!((decision.allowed(), decision.degraded(), decision.used()), (true, false, 3));
    });
}

#[test]
fn lookup_cached_before_isolation_expires_on_the_isolated_clock() {
    let (scope, lookup_count) = (paceline::testing::Scope::new(), Arc::new(AtomicUsize::new(0)));
    let builder =
        Limiter::builder("1/day").scope(scope.clone()).limit_for_with(move |_, answer| {
            answer.send(Ok(Some(format!(
                "{}/day",
                lookup_count.fetch_add(1, Ordering::SeqCst) + 10
            ))));
        });
    let limiter = builder.build().unwrap();
    assert_eq!(peek_limit(&limiter, "acme"), 10);
    let clock = crate::support::create_clock_at(crate::support::START);
    let _isolated = scope.isolated(Some(clock.clone()));
    let limit_before = peek_limit(&limiter, "acme");
    clock.advance(secs(60)).unwrap();
    assert_eq!(peek_limit(&limiter, "acme"), limit_before + 1);
}
