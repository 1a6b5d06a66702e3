//! Real processes, made by `fork`, on the real clock.

use std::io::{PipeReader, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use paceline::Limiter;

use crate::harness::{TimedTestGuard, build_limiter, create_builder};
use crate::support::topology::{Cluster, Failover};
use crate::support::{RedisServer, StoreFixture, TEST_TIMEOUT, ms, secs, wait_until};

struct Child {
    id: libc::pid_t,
    output: PipeReader,
}

impl Child {
    fn fork(work: impl FnOnce() -> Vec<u64>) -> Self {
        let (output, mut input) = std::io::pipe().unwrap();
        // SAFETY: the other tests are blocked on the exclusive guard, and the child never returns to them.
        let id = unsafe { libc::fork() };
        assert!(id >= 0);
        if id == 0 {
            let report = || {
                let bytes: Vec<_> = work().into_iter().flat_map(u64::to_le_bytes).collect();
                input.write_all(&bytes).unwrap();
            };
            // SAFETY: these end the child, hung or not, without running its parent's destructors.
            unsafe {
                libc::alarm(60);
                libc::_exit(catch_unwind(AssertUnwindSafe(report)).is_err().into())
            }
        }
        Self { id, output }
    }

    fn join(mut self) -> Vec<u64> {
        let (mut bytes, mut status) = (Vec::new(), 0);
        self.output.read_to_end(&mut bytes).unwrap();
        // SAFETY: `status` outlives the call.
        unsafe { libc::waitpid(self.id, &mut status, 0) };
        assert_eq!(status, 0, "the child failed");
        bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
    }
}

fn count_admitted(limiter: &Limiter, calls: usize) -> u64 {
    (0..calls).filter(|_| limiter.try_acquire("k").unwrap().allowed()).count() as u64
}

#[test]
fn parent_and_child_share_limit_after_fork() {
    let (_guard, server, cluster) = (
        TimedTestGuard::acquire_exclusive(),
        RedisServer::start(),
        Cluster::start(Failover::Never),
    );
    for url in [server.url(), cluster.url()] {
        let limiter = build_limiter(&url, "500/day", TEST_TIMEOUT);
        assert_eq!(count_admitted(&limiter, 100), 100);
        let child = Child::fork(|| vec![count_admitted(&limiter, 400)]);
        assert_eq!(count_admitted(&limiter, 400) + child.join()[0], 400);
    }
}

#[test]
fn child_does_not_inherit_leases() {
    let (_guard, server) = (TimedTestGuard::acquire_exclusive(), RedisServer::start());
    let fixture = StoreFixture::new(&server.url());
    let [leased, plain] =
        [true, false].map(|lease| fixture.builder("1000/day").name("api").lease(lease));
    let (mut leased, plain) = (Some(leased.build().unwrap()), plain.build().unwrap());
    assert_eq!(count_admitted(leased.as_ref().unwrap(), 100), 100);
    let charged = plain.peek("k").unwrap().used();
    assert!(charged > 100);

    let dropper = Child::fork(|| {
        leased.take();
        vec![plain.peek("k").unwrap().used()]
    });
    assert_eq!(dropper.join(), [charged]);
    let leased = leased.unwrap();
    let spender = Child::fork(|| vec![count_admitted(&leased, 2000)]);
    assert_eq!(spender.join(), [1000 - charged]);
    assert_eq!(count_admitted(&leased, 2000), charged - 100);
}

#[test]
fn child_returns_unused_permits() {
    let (_guard, server) = (TimedTestGuard::acquire_exclusive(), RedisServer::start());
    let limiter =
        create_builder(&server.url(), "10000/day", TEST_TIMEOUT).lease(true).build().unwrap();
    let child = Child::fork(|| {
        let count = count_admitted(&limiter, 100);
        let is_returned = || limiter.peek(("k", 10_000)).unwrap().used() == count;
        wait_until("the unused permits are returned", is_returned);
        vec![count]
    });
    assert_eq!(child.join(), [100]);
}

#[test]
fn four_processes_with_leases_keep_the_limit_in_every_window() {
    const COUNT: usize = 20_000;
    const PERIOD: Duration = Duration::from_millis(500);
    let (_guard, server) = (TimedTestGuard::acquire_exclusive(), RedisServer::start());
    let limiter =
        create_builder(&server.url(), "20000/500ms", TEST_TIMEOUT).lease(true).build().unwrap();
    let start = Instant::now();
    let now = || start.elapsed().as_micros() as u64;
    // A call is admitted at some moment between two readings of the clock.
    let call = |waits: bool| {
        let before = now();
        let decision = if waits { limiter.acquire("k") } else { limiter.try_acquire("k") };
        let interval = decision.unwrap().allowed().then(|| [before, now()]);
        if interval.is_none() {
            std::thread::sleep(ms(1));
        }
        interval
    };
    let flood = |waits| {
        let calls =
            std::iter::repeat_with(|| call(waits)).take_while(|_| start.elapsed() < secs(3));
        calls.flatten().flatten().collect()
    };
    let children = [false, false, false, true].map(|waits| Child::fork(|| flood(waits)));
    let numbers: Vec<u64> = children.into_iter().flat_map(Child::join).collect();
    let mut intervals = numbers.as_chunks::<2>().0.to_vec();
    assert!(intervals.len() > COUNT, "the limit was never reached");
    assert!(server.count_script_calls() < intervals.len() as u64 / 4);

    // From the last call back, keep the earliest ends among calls that began no sooner.
    intervals.sort_unstable();
    let mut earliest_ends = std::collections::BinaryHeap::new();
    for [before, after] in intervals.into_iter().rev() {
        earliest_ends.push(after);
        if earliest_ends.len() > COUNT {
            let window = Duration::from_micros(earliest_ends.pop().unwrap() - before);
            assert!(window >= PERIOD, "more than the limit within {window:?}");
        }
    }
}

#[test]
fn child_does_not_repeat_a_deferred_file_refund() {
    let (_guard, directory) = (TimedTestGuard::acquire_exclusive(), tempfile::tempdir().unwrap());
    let url = format!("file://{}", directory.path().display());
    let limiter = build_limiter(&url, "10/day fixed", TEST_TIMEOUT);
    assert_eq!(count_admitted(&limiter, 3), 3);
    let receipt = limiter.try_acquire("k").unwrap().into_parts().1.unwrap();
    // The store takes this lock for each write.
    let write_lock = std::fs::File::open(directory.path()).unwrap();
    write_lock.lock().unwrap();
    limiter.refund_detached(receipt);
    let child = Child::fork(|| {
        // Deferring a refund of its own starts the child's scheduler.
        let receipt = limiter.try_acquire("other").unwrap().into_parts().1.unwrap();
        write_lock.lock().unwrap();
        limiter.refund_detached(receipt);
        write_lock.unlock().unwrap();
        wait_until("the child's refund is applied", || limiter.peek("other").unwrap().used() == 0);
        Vec::new()
    });
    write_lock.unlock().unwrap();
    child.join();
    wait_until("the parent's refund is applied", || limiter.peek("k").unwrap().used() < 4);
    assert_eq!(limiter.peek("k").unwrap().used(), 3);
}
