//! Who performs the I/O: an event loop, a blocking caller or the I/O thread; and when it all closes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use paceline::bindings::{Executor, SpawnResult, TaskId};
use paceline::{ErrorKind, Limiter, Result};

use crate::harness::{TIMEOUT, TimedTestGuard, build_limiter};
use crate::proxy::Proxy;
use crate::support::{RedisServer, TEST_TIMEOUT, assert_error, ms, wait_until};

/// Does what a binding's event loop does, with `poll(2)`.
struct EventLoop {
    executor: Executor<Result<u64>>,
    signal_count: Arc<AtomicU64>,
}

impl EventLoop {
    fn new() -> Self {
        let signal_count = Arc::new(AtomicU64::new(0));
        let counter = signal_count.clone();
        let executor = Executor::new(move || _ = counter.fetch_add(1, Relaxed));
        executor.enable_io();
        Self { executor, signal_count }
    }

    fn start_call(&self, limiter: &Limiter) -> TaskId {
        let limiter = limiter.clone();
        match self.executor.spawn(async move { Ok(limiter.try_acquire_async("k").await?.used()) }) {
            SpawnResult::Pending(id) => id,
            SpawnResult::Done(result) => panic!("expected a pending call, got {result:?}"),
        }
    }

    fn run_until_idle(&self) -> Vec<Result<u64>> {
        let mut results = Vec::new();
        while !self.executor.is_empty() {
            let fd = self.executor.get_io_descriptor().unwrap_or(-1);
            // SAFETY: the array has one element. The timeout stands in for the signal.
            unsafe { libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, 5) };
            results.extend(self.executor.run().into_iter().map(|(_, result)| result));
        }
        results
    }

    fn call(&self, limiter: &Limiter) -> Result<u64> {
        self.start_call(limiter);
        self.run_until_idle().remove(0)
    }
}

#[test]
fn event_loop_reads_its_own_replies_in_order() {
    let (_guard, server) = (TimedTestGuard::acquire_exclusive(), RedisServer::start());
    let (limiter, event_loop) =
        (build_limiter(&server.url(), "9000/day", TEST_TIMEOUT), EventLoop::new());
    assert!((1..=500).all(|used| event_loop.call(&limiter).unwrap() == used));
    // The I/O thread delivers a reply only if one of its ticks finds it first.
    assert!(event_loop.signal_count.load(Relaxed) < 250);
    let before = server.count_script_calls();
    // With no replies, the calls queue up however slowly this thread runs.
    server.send_signal("STOP");
    (0..1000).for_each(|_| _ = event_loop.start_call(&limiter));
    server.send_signal("CONT");
    assert!(event_loop.run_until_idle().into_iter().map(Result::unwrap).eq(501..=1500));
    assert!(server.count_script_calls() < before + 200);
}

#[test]
fn blocked_event_loop_causes_no_timeout() {
    let (guard, server) = (TimedTestGuard::acquire_exclusive(), RedisServer::start());
    let (limiter, event_loop) =
        (build_limiter(&server.url(), "1000/day", TIMEOUT), EventLoop::new());
    // The first round also connects while the loop is blocked.
    for first in [1, 301] {
        (0..300).for_each(|_| _ = event_loop.start_call(&limiter));
        std::thread::sleep(TIMEOUT + ms(100));
        assert!(event_loop.run_until_idle().into_iter().map(Result::unwrap).eq(first..first + 300));
    }
    assert_eq!(guard.find_log_lines(&server.address()), [""; 0]);
}

#[test]
fn event_loop_call_times_out_and_cancelled_call_is_refunded() {
    let (guard, server) = (TimedTestGuard::acquire_exclusive(), RedisServer::start());
    let proxy = Proxy::start(&server);
    let (limiter, event_loop) =
        (build_limiter(&proxy.url(), "1000/day", TIMEOUT), EventLoop::new());
    let count_keys = || server.count_usage_keys();
    limiter.peek("k").unwrap();
    proxy.network.holds_replies.store(true, Relaxed);
    let task_id = event_loop.start_call(&limiter);
    wait_until("the script has run", || count_keys() == 1);
    event_loop.executor.cancel(task_id);
    proxy.network.holds_replies.store(false, Relaxed);
    wait_until("the charge is refunded", || count_keys() == 0);

    server.send_signal("STOP");
    assert_error(event_loop.call(&limiter), ErrorKind::Store, "no answer");
    server.send_signal("CONT");
    guard.assert_recovers(&limiter);
}

#[test]
fn event_loops_and_blocking_callers_share_one_connection_exactly() {
    let (_guard, server) = (TimedTestGuard::acquire_exclusive(), RedisServer::start());
    let proxy = Proxy::start(&server);
    let limiter = build_limiter(&proxy.url(), "100000/day", TEST_TIMEOUT);
    let mut used = crate::support::run_concurrently(6, |index| {
        let event_loop = EventLoop::new();
        let call = |_| match index % 3 {
            0 => event_loop.call(&limiter).unwrap(),
            1 => limiter.try_acquire("k").unwrap().used(),
            _ => futures_lite::future::block_on(limiter.try_acquire_async("k")).unwrap().used(),
        };
        (0..300).map(call).collect::<Vec<_>>()
    })
    .concat();
    used.sort_unstable();
    assert!(used.into_iter().eq(1..=1800));
    assert_eq!(proxy.network.connections.load(Relaxed), 1);
}

#[cfg(target_os = "linux")]
#[test]
fn dropped_stores_flush_refunds_and_close_connections_and_thread() {
    let (_guard, server) = (TimedTestGuard::acquire_exclusive(), RedisServer::start());
    let count_descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let has_io_thread = || {
        let read_name =
            |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm")).ok();
        let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        tasks.filter_map(read_name).any(|name| name.starts_with("paceline-redis"))
    };
    let descriptor_count = count_descriptors();
    for index in 0..200 {
        // Stores that differ in their timeout share no connection.
        let limiter =
            build_limiter(&server.url(), "5/day", TEST_TIMEOUT + Duration::from_millis(index));
        limiter.refund_detached(limiter.try_acquire("k").unwrap().into_parts().1.unwrap());
    }
    assert!(has_io_thread() && server.get_info("connected_clients") != "1");
    wait_until("the connections are closed", || server.get_info("connected_clients") == "1");
    wait_until("the I/O thread has exited", || !has_io_thread());
    // The poller and its waker last as long as the process.
    assert!(count_descriptors() <= descriptor_count + 2);
    assert_eq!(server.count_usage_keys(), 0);
}
