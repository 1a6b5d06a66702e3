//! Processes that are killed or stopped while they write.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::pin::pin;
use std::time::Duration;

use futures_lite::future::{block_on, poll_once};
use paceline::{Claim, ErrorKind, EventLog, Limiter, Store};

use super::child::{ChildProcess, get_child_argument};
use super::{TestSegment, build_limiter};
use crate::support::{TEST_TIMEOUT, assert_error, find_log_lines, ms, wait_until};

/// Keys that every call charges together. They are spread over several shards.
const JOINT_KEYS: [&str; 5] = ["a", "b", "c", "d", "e"];

struct Workload {
    totals: Limiter,
    /// One new key for each call, which makes the regions grow.
    calls: Limiter,
    /// Large rows that expire at once, so that regions are rebuilt all the time.
    churn: EventLog,
}

impl Workload {
    fn open(url: &str) -> Self {
        let store = Store::builder(url).timeout(TEST_TIMEOUT).build().unwrap();
        let build = |limit, name| Limiter::builder(limit).name(name).store(store.clone()).build();
        Self {
            totals: build("1000000000/30d fixed; 1000000000/30d", "totals").unwrap(),
            calls: build("1/30d", "calls").unwrap(),
            churn: EventLog::builder("1/5ms").name("churn").store(store.clone()).build().unwrap(),
        }
    }

    /// Reports each admitted call with one byte.
    fn write_until_killed(&self, round: &str) {
        let event_id = "x".repeat(128);
        for index in 0.. {
            let key = format!("{round}/{index}");
            let claims = JOINT_KEYS.map(|key| (&self.totals, Claim::new(key)));
            let claims = claims.into_iter().chain([(&self.calls, Claim::new(key.as_str()))]);
            assert!(paceline::try_acquire_all(claims).unwrap().allowed());
            std::io::stderr().write_all(b".").unwrap();
            assert!(self.churn.add(format!("{key:>160}"), event_id.as_str()).unwrap().counted());
        }
    }
}

/// `PACELINE_KILL_ROUNDS=1000` is the long form.
#[test]
fn killed_writers_lose_no_admitted_call_and_split_no_all_or_none_call() {
    if let Some(argument) = get_child_argument() {
        let (round, url) = argument.split_once(' ').unwrap();
        return Workload::open(url).write_until_killed(round);
    }
    let round_count = std::env::var("PACELINE_KILL_ROUNDS").map_or(150, |n| n.parse().unwrap());
    let segment = TestSegment::new();
    let workload = Workload::open(&segment.get_url());
    let start = |round| ChildProcess::spawn_test(&format!("{round} {}", segment.get_url()));
    let mut writers: VecDeque<_> = (0..2).map(start).collect();
    let mut committed_count = 0;
    for round in 0..round_count {
        writers.extend((round + 2 < round_count).then(|| start(round + 2)));
        let mut writer = writers.pop_front().unwrap();
        let mut reports = vec![0; 5];
        writer.reports.read_exact(&mut reports).expect("a writer outlives the others");
        std::thread::sleep(Duration::from_micros(fastrand::u64(..500)));
        writer.process.kill().unwrap();
        writer.reports.read_to_end(&mut reports).unwrap();
        assert!(reports.iter().all(|byte| *byte == b'.'), "{}", String::from_utf8_lossy(&reports));
        assert_eq!(writer.process.wait().unwrap().code(), None);

        let get_used = |index| workload.calls.peek(format!("{round}/{index}")).unwrap().used();
        assert!((0..reports.len()).all(|index| get_used(index) == 1), "round {round}");
        // The writer may have died between its commit and its report.
        committed_count += reports.len() as u64 + get_used(reports.len());
    }
    let totals = JOINT_KEYS.map(|key| workload.totals.peek(key).unwrap().used());
    assert_eq!(totals, [committed_count; 5]);
    println!("{round_count} kills, {committed_count} calls");
}

#[test]
fn processes_that_start_together_admit_exactly_the_limit() {
    if let Some(url) = get_child_argument() {
        let limiter = build_limiter("7/hour", Store::builder(&url).timeout(TEST_TIMEOUT));
        let is_allowed = |index: &u32| limiter.try_acquire(index % 500).unwrap().allowed();
        return eprintln!("{}", (0..2500).filter(is_allowed).count());
    }
    let segment = TestSegment::new();
    let workers = [(); 4].map(|()| ChildProcess::spawn_test(&segment.get_url()));
    let counts = workers.map(|worker| worker.finish().parse::<u32>().unwrap());
    assert_eq!(counts.iter().sum::<u32>(), 7 * 500);
}

#[test]
fn stopped_lock_holder_causes_a_timeout_and_blocks_no_event_loop() {
    let open = |url: &str, timeout| {
        build_limiter("1000000000/day fixed", Store::builder(url).timeout(timeout))
    };
    if let Some(url) = get_child_argument() {
        let limiter = open(&url, TEST_TIMEOUT);
        while limiter.try_acquire("k").unwrap().allowed() {}
    }
    let segment = TestSegment::new();
    let url = segment.get_url().replace("//test", "//stopped");
    let [short_timeout, long_timeout] = [ms(50), TEST_TIMEOUT].map(|timeout| open(&url, timeout));
    assert!(find_log_lines("shm://stopped").is_empty());
    let holder = ChildProcess::spawn_test(&url);
    wait_until("the child is stopped while it holds the lock", || {
        holder.send_signal(libc::SIGCONT);
        std::thread::sleep(ms(2));
        holder.send_signal(libc::SIGSTOP);
        // SAFETY: a null status pointer is allowed.
        unsafe { libc::waitpid(holder.process.id() as i32, std::ptr::null_mut(), libc::WUNTRACED) };
        short_timeout.peek("k").is_err()
    });
    assert_error(
        short_timeout.try_acquire("k"),
        ErrorKind::Store,
        "held its lock for over timeout=50ms",
    );
    assert!((0..20).any(|key| short_timeout.try_acquire(key).is_ok()), "other shards go on");
    let mut waiting = pin!(long_timeout.try_acquire_async("k"));
    assert!(block_on(poll_once(&mut waiting)).is_none());

    drop(holder);
    let used = block_on(waiting).unwrap().used();
    assert_eq!(short_timeout.try_acquire("k").unwrap().used(), used + 1);
    let lines = find_log_lines("shm://stopped");
    let is_logged = matches!(&lines[..], [a, b] if a.contains("failed") && b.contains("recovered"));
    assert!(is_logged, "{lines:?}");
}
