//! Concurrent calls, and calls on several keys.

use futures_lite::future::block_on;
use futures_util::future::join_all;
use paceline::{ErrorKind, Limiter, try_acquire_all};

use crate::support::{
    RedisServer, StoreFixture, assert_error, build_isolated_store, for_each_store,
    list_limits_of_each_kind, list_store_urls, run_concurrently,
};

fn count_admitted_of_1000(limiter: &Limiter) -> usize {
    let run_calls = |_| (0..50).filter(|_| limiter.try_acquire("k").unwrap().allowed()).count();
    run_concurrently(20, run_calls).into_iter().sum()
}

#[test]
fn concurrent_threads_admit_exactly_the_limit() {
    for_each_store(|fixture| {
        for count in [5, 700] {
            for limit in list_limits_of_each_kind(count) {
                assert_eq!(
                    count_admitted_of_1000(&fixture.limiter(&limit)) as u64,
                    count,
                    "{limit}"
                );
            }
        }
    });
}

#[test]
fn concurrent_threads_admit_exactly_the_limit_on_system_clock() {
    for url in list_store_urls() {
        for limit in ["500/30d", "500/30d fixed", "1/30d burst 500", "500/30d; 600/60d fixed"] {
            let store = build_isolated_store(&url).build().unwrap();
            let limiter = Limiter::builder(limit).name("flood").store(store).build().unwrap();
            assert_eq!(count_admitted_of_1000(&limiter), 500, "{limit} on {url}");
        }
    }
}

#[test]
fn concurrent_async_calls_each_get_their_own_decision() {
    for_each_store(|fixture| {
        let limiter = fixture.limiter("3/minute");
        let calls = (0..1000_u64).map(|call| limiter.try_acquire_async(call % 100));
        for (call, decision) in block_on(join_all(calls)).into_iter().enumerate() {
            let (decision, earlier) = (decision.unwrap(), call as u64 / 100);
            assert_eq!((decision.allowed(), decision.used()), (earlier < 3, (earlier + 1).min(3)));
        }
        let stats = limiter.stats();
        assert_eq!((stats.allowed, stats.refused), (300, 700));
    });
}

#[test]
fn try_acquire_all_in_different_orders_neither_deadlocks_nor_charges_partially() {
    for_each_store(|fixture| {
        let (high_limiter, low_limiter) = (fixture.limiter("1000/day"), fixture.limiter("300/day"));
        let admitted = run_concurrently(8, |thread| {
            let mut items = [(&high_limiter, "a"), (&high_limiter, "b"), (&low_limiter, "a")];
            items.rotate_left(thread % 3);
            (0..100).filter(|_| try_acquire_all(items).unwrap().allowed()).count()
        });
        let admitted = admitted.into_iter().sum::<usize>() as u64;
        assert_eq!(admitted, 300);
        assert_eq!(["a", "b"].map(|key| high_limiter.peek(key).unwrap().used()), [admitted; 2]);
    });
}

#[test]
fn concurrent_charges_and_refunds_leave_zero_usage() {
    for_each_store(|fixture| {
        for limit in ["4/day", "4/day calendar", "4/day fixed"] {
            let limiter = fixture.limiter(limit);
            run_concurrently(8, |_| {
                (0..100).for_each(|_| limiter.try_acquire("k").unwrap().refund().unwrap())
            });
            assert_eq!(limiter.peek("k").unwrap().used(), 0, "{limit}");
        }
    });
}

#[test]
fn refund_of_all_parts_continues_after_failing_part() {
    let server = RedisServer::start();
    let limiter = StoreFixture::new(&server.url()).limiter("5/day");
    for is_async in [false, true] {
        let mut decisions = try_acquire_all([(&limiter, "damaged"), (&limiter, "valid")]).unwrap();
        let [stored_key]: [String; 1] = server.query(&["KEYS", "*damaged*"]);
        server.query::<()>(&["SET", &stored_key, "junk"]);
        let result = if is_async { block_on(decisions.refund_async()) } else { decisions.refund() };
        assert_error(result, ErrorKind::Store, "did not write");
        assert_eq!(limiter.peek("valid").unwrap().used(), 0);
        limiter.reset("damaged").unwrap();
    }
}
