//! Leases on the manual clock. Each limiter has leases of its own, and so simulates a process.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_lite::future::block_on;
use futures_util::future::join_all;
use paceline::{Claim, ErrorKind, Limit, Limiter, OnStoreError};

use crate::harness::{MARGIN, TIMEOUT, TimedTestGuard, create_builder};
use crate::proxy::Proxy;
use crate::support::{RedisServer, StoreFixture, assert_error, ms, secs, wait_until};

struct Fleet {
    fixture: StoreFixture,
    server: RedisServer,
    limit: String,
    _guard: TimedTestGuard,
}

impl Fleet {
    fn new(limit: &str) -> Self {
        let (_guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
        Self { fixture: StoreFixture::new(&server.url()), server, limit: limit.into(), _guard }
    }

    fn builder(&self) -> paceline::Builder {
        self.fixture.builder(&self.limit).name("api")
    }

    fn create_member(&self) -> Limiter {
        self.builder().lease(true).build().unwrap()
    }

    /// What Redis has charged.
    fn get_stored_usage(&self) -> u64 {
        self.builder().build().unwrap().peek("k").unwrap().used()
    }

    /// A member that has spent 100 permits and holds more.
    fn create_busy_member(&self) -> Limiter {
        let member = self.create_member();
        assert_eq!(count_admitted(&member, 100), 100);
        assert!(self.get_stored_usage() > 110);
        member
    }

    /// The times at which three members, calling in bursts, are admitted, one for each permit.
    fn record_admissions(&self, period: Duration, count: u64) -> Vec<Duration> {
        let (members, mut random) =
            ([(); 3].map(|()| self.create_member()), fastrand::Rng::with_seed(7));
        let mut times = Vec::new();
        while self.fixture.elapsed() < period * 4 {
            let (member, cost) = (&members[random.usize(..3)], random.u64(1..=2));
            for _ in 0..random.u64(..count / 50) {
                if member.try_acquire(("k", cost)).unwrap().allowed() {
                    times.extend((0..cost).map(|_| self.fixture.elapsed()));
                }
            }
            self.fixture.advance(period / 1000 * random.u32(..8));
        }
        assert!(self.server.count_script_calls() * 3 < times.len() as u64, "little was leased");
        times
    }
}

fn count_admitted(limiter: &Limiter, calls: usize) -> usize {
    (0..calls).filter(|_| limiter.try_acquire("k").unwrap().allowed()).count()
}

#[test]
fn sliding_limit_holds_across_processes_in_every_window() {
    for (limit, period) in [("5000/s", secs(1)), ("5000/hour", secs(3600))] {
        let times = Fleet::new(limit).record_admissions(period, 5000);
        assert!(times.windows(5001).all(|run| run[5000] - run[0] >= period), "{limit}");
        assert!(times.len() >= 19_000, "{limit}: {}", times.len());
    }
}

#[test]
fn calendar_limit_holds_across_processes_in_every_window() {
    let mut minutes = HashMap::<_, u64>::new();
    for time in Fleet::new("5000/minute calendar").record_admissions(secs(60), 5000) {
        *minutes.entry(time.as_secs() / 60).or_default() += 1;
    }
    assert!(minutes.values().all(|count| (4750..=5000).contains(count)), "{minutes:?}");
}

#[test]
fn fixed_limit_holds_across_processes_in_every_window() {
    let times = Fleet::new("5000/minute fixed").record_admissions(secs(60), 5000);
    let mut rest = &times[..];
    for _ in 0..4 {
        let count = rest.partition_point(|time| *time < rest[0] + secs(60));
        assert!((4750..=5000).contains(&count), "{count}");
        rest = &rest[count..];
    }
}

#[test]
fn bucket_exceeds_burst_by_at_most_leased_permits() {
    let times = Fleet::new("5000/s burst 500").record_admissions(secs(1), 5000);
    let (mut level, mut last) = (0.0_f64, Duration::ZERO);
    for time in &times {
        level = (level - (*time - last).as_secs_f64() * 5000.0).max(0.0) + 1.0;
        last = *time;
        assert!(level <= 500.0 + 3.0 * 125.0);
    }
    assert!((19_000..=20_500).contains(&times.len()), "{}", times.len());
}

#[test]
fn leased_permits_are_dated_at_lease_expiry() {
    let fleet = Fleet::new("1000/s");
    let member = fleet.create_busy_member();
    fleet.fixture.advance(ms(9));
    let late = count_admitted(&member, 2000);
    fleet.fixture.advance(ms(999));
    assert_eq!((late, count_admitted(&member, 2000) <= 100), (900, true));
}

#[test]
fn lease_expires_at_window_end() {
    for limit in ["10000/minute fixed", "10000/minute calendar", "10000/minute fixed; 99999/day"] {
        let fleet = Fleet::new(limit);
        assert_eq!(count_admitted(&fleet.create_member(), 1), 1);
        fleet.fixture.advance(ms(59_999));
        let member = fleet.create_busy_member();
        fleet.fixture.advance(ms(1));
        assert!(member.try_acquire_nonblocking("k").is_none());
        assert_eq!(count_admitted(&member, 11_000), 10_000);
    }
}

#[test]
fn unused_permits_are_returned() {
    for (limit, lease_duration) in [("10000/minute", ms(600)), ("10000/day fixed", secs(1))] {
        let fleet = Fleet::new(limit);
        let member = fleet.create_busy_member();
        fleet.fixture.advance(lease_duration - ms(1));
        assert_eq!(member.try_acquire_nonblocking("k").unwrap().unwrap().used(), 101);
        fleet.fixture.advance(ms(1));
        assert!(member.try_acquire_nonblocking("k").is_none());
        wait_until("the unused permits are returned", || fleet.get_stored_usage() == 101);
        drop(fleet.create_busy_member());
        wait_until("a dropped limiter returns its permits", || fleet.get_stored_usage() == 201);
    }
}

#[test]
fn low_rate_key_is_not_leased() {
    let fleet = Fleet::new("10000/minute");
    let member = fleet.create_member();
    for count in 1..=20 {
        assert_eq!((count_admitted(&member, 1), fleet.get_stored_usage()), (1, count));
        fleet.fixture.advance(ms(400));
    }
}

#[test]
fn settle_uses_live_lease_or_redis() {
    let fleet = Fleet::new("10000/minute");
    let member = fleet.create_busy_member();
    let mut kept = member.try_acquire(("k", 5)).unwrap();
    let calls = fleet.server.count_script_calls();
    for _ in 0..1000 {
        member.try_acquire(("k", 3)).unwrap().refund().unwrap();
    }
    member.try_acquire("k").unwrap().settle(4).unwrap();
    assert_eq!(fleet.server.count_script_calls(), calls);
    fleet.fixture.advance(secs(1));
    kept.refund().unwrap();
    wait_until("only the settled cost is left", || fleet.get_stored_usage() == 104);
}

#[test]
fn expired_refund_does_not_extend_later_lease() {
    let fleet = Fleet::new("1000/minute fixed");
    let member = fleet.create_busy_member();
    let mut old = member.try_acquire(("k", 5)).unwrap();
    fleet.fixture.advance(secs(60));
    assert_eq!(count_admitted(&member, 100), 100);
    old.refund().unwrap();
    assert_eq!(count_admitted(&member, 2000), 900);
}

#[test]
fn debt_invalidates_lease() {
    let fleet = Fleet::new("10000/minute");
    let member = fleet.create_busy_member();
    member.try_acquire("k").unwrap().settle(20_000).unwrap();
    assert_eq!((count_admitted(&member, 5), fleet.get_stored_usage()), (0, 20_100));
}

#[test]
fn block_and_reset_reach_other_processes_by_lease_expiry() {
    let fleet = Fleet::new("10000/minute");
    let (here, elsewhere) = (fleet.create_busy_member(), fleet.create_busy_member());
    here.block("k", secs(30)).unwrap();
    assert_eq!(count_admitted(&here, 5), 0);
    fleet.fixture.advance(ms(600));
    assert_eq!((count_admitted(&here, 5), count_admitted(&elsewhere, 5)), (0, 0));
    here.reset("k").unwrap();
    assert_eq!(here.try_acquire("k").unwrap().used(), 1);
    fleet.fixture.advance(ms(100));
    assert_eq!(count_admitted(&elsewhere, 11_000), 9999);
}

#[test]
fn refused_lease_request_starts_no_block() {
    let fleet = Fleet::new("1000/minute");
    let [first, second] = [(); 2].map(|()| fleet.builder().lease(true).block_for(secs(600)));
    let (first, second) = (first.build().unwrap(), second.build().unwrap());
    assert_eq!(count_admitted(&first, 100), 100);
    second.try_acquire(("k", 990 - fleet.get_stored_usage())).unwrap();
    assert_eq!(count_admitted(&first, 1000) as u64 + 100, first.stats().allowed);
    assert_eq!(
        (fleet.get_stored_usage(), first.peek("k").unwrap().retry_after()),
        (1000, secs(600))
    );
}

#[test]
fn refusal_is_cached_for_100_ms_with_exact_retry_after() {
    let fleet = Fleet::new("5/minute");
    let member = fleet.create_member();
    assert_eq!(count_admitted(&member, 6), 5);
    let calls = fleet.server.count_script_calls();
    fleet.fixture.advance(ms(99));
    assert_eq!(member.try_acquire("k").unwrap().retry_after(), ms(59_901));
    assert_eq!(fleet.server.count_script_calls(), calls);
    fleet.fixture.advance(ms(1));
    assert_eq!(member.try_acquire("k").unwrap().retry_after(), ms(59_900));
    assert_eq!(fleet.server.count_script_calls(), calls + 1);
}

#[test]
fn cached_refusal_expires_at_retry_after() {
    for limit in
        ["2000/s", "2000/s fixed", "2000/minute calendar", "100000/s burst 5000", "3/s burst 1"]
    {
        let fleet = Fleet::new(limit);
        let member = fleet.create_member();
        for _ in 0..3 {
            let refusal = std::iter::repeat_with(|| member.try_acquire("k").unwrap());
            let wait = refusal.into_iter().find(|d| !d.allowed()).unwrap().retry_after();
            let tick = Duration::from_micros(1);
            fleet.fixture.advance(wait - tick);
            assert_eq!(member.try_acquire("k").unwrap().retry_after(), tick, "{limit}");
            fleet.fixture.advance(tick);
            assert_eq!(count_admitted(&member, 1), 1, "{limit}");
        }
    }
}

#[test]
fn cached_refusal_is_bypassed_after_refund_or_for_other_cost_or_limit() {
    let fleet = Fleet::new("5/minute");
    let member = fleet.create_member();
    let mut first = member.try_acquire(("k", 4)).unwrap();
    assert!(!member.try_acquire(("k", 2)).unwrap().allowed());
    assert_eq!(count_admitted(&member, 2), 1);
    first.refund().unwrap();
    assert_eq!(count_admitted(&member, 5), 4);
    let higher: Limit = "6/minute".parse().unwrap();
    assert!(member.try_acquire(Claim::new("k").limit(&higher)).unwrap().allowed());
}

#[test]
fn lease_is_not_used_for_lower_limit() {
    let fleet = Fleet::new("10000/minute");
    let (member, lower) = (fleet.create_busy_member(), "100/minute".parse::<Limit>().unwrap());
    assert!(!member.try_acquire(Claim::new("k").limit(&lower)).unwrap().allowed());
    assert_eq!(fleet.get_stored_usage(), 100);
}

#[test]
fn unlimited_key_is_decided_locally_and_can_be_blocked() {
    let fleet = Fleet::new("unlimited");
    let member = fleet.create_member();
    assert_eq!(count_admitted(&member, 10_000), 10_000);
    assert!(fleet.server.count_script_calls() < 30);
    fleet.create_member().block("k", secs(30)).unwrap();
    fleet.fixture.advance(secs(1));
    assert_eq!(count_admitted(&member, 5), 0);
}

#[test]
fn acquire_with_lease_reaches_exactly_the_rate() {
    let fleet = Fleet::new("5000/s");
    let member = fleet.create_member();
    let acquire = |_| member.acquire("k").map(|_| fleet.fixture.elapsed()).unwrap();
    let times: Vec<_> = (0..25_000).map(acquire).collect();
    assert!(times.windows(5001).all(|run| run[5000] - run[0] >= secs(1)));
    assert!(fleet.fixture.elapsed() <= ms(4080) && fleet.server.count_script_calls() < 1000);
    let short_timeout = Claim::new("k").cost(5000).timeout(ms(100));
    assert_error(member.acquire(short_timeout), ErrorKind::RateLimited, "retry after");
}

#[test]
fn concurrent_calls_admit_exactly_the_limit() {
    let fleet = Fleet::new("5000/day");
    let member = fleet.create_member();
    let caller = async || {
        for _ in 0..100 {
            member.try_acquire_async("k").await.unwrap();
        }
    };
    block_on(join_all((0..100).map(|_| caller())));
    count_admitted(&member, 5000);
    assert_eq!(member.stats().allowed, 5000);
}

#[test]
fn calls_do_not_queue_behind_a_slow_renewal() {
    let (guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    let proxy = Proxy::start(&server);
    let limiter = create_builder(&proxy.url(), "20/day", TIMEOUT).lease(true).build().unwrap();
    limiter.peek("k").unwrap();
    proxy.network.delay.store(100, Relaxed);
    let call_concurrently = || block_on(join_all((0..50).map(|_| limiter.try_acquire_async("k"))));
    let decisions = guard.assert_completes_within(TIMEOUT + MARGIN, call_concurrently);
    assert!(decisions.into_iter().flatten().filter(|decision| decision.allowed()).count() <= 20);
}

#[test]
fn failure_policy_applies_after_lease_is_exhausted() {
    let fleet = Fleet::new("10000/minute");
    let member = fleet.builder().lease(true).on_store_error(OnStoreError::Deny).build().unwrap();
    assert_eq!(count_admitted(&member, 100), 100);
    let left = fleet.get_stored_usage() as usize - 100;
    drop(fleet.server);
    assert_eq!((left > 0, count_admitted(&member, 1000)), (true, left));
    assert!(member.try_acquire("k").unwrap().degraded());
}
