//! Steady calls, blocking and async, and the invariants that must hold through any Redis failure.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use futures_util::future::join_all;
use paceline::{Decision, ErrorKind, Limiter};

use crate::harness::{MARGIN, TimedTestGuard, build_limiter};
use crate::support::{RedisServer, ms, wait_until};

const COUNT: u64 = 5;
const SPENT_KEYS: u64 = 12;

struct Call {
    key: String,
    interval: Range<Instant>,
    /// Whether it was admitted.
    outcome: paceline::Result<bool>,
}

struct Shared {
    limiter: Limiter,
    calls: Mutex<Vec<Call>>,
    started: AtomicU64,
    is_stopped: AtomicBool,
}

pub struct Load<'a> {
    guard: &'a TimedTestGuard,
    timeout: Duration,
    shared: Arc<Shared>,
    callers: Vec<JoinHandle<()>>,
}

#[derive(PartialEq)]
pub enum DataLoss {
    /// Redis kept everything, and no call may have failed.
    NoneAndNoErrors,
    None,
    /// Redis may have lost what was written after the load began.
    RecentWrites,
    All,
}

impl Shared {
    /// A key that is used once reveals a double charge. The others are at or near their limit.
    fn generate_key(&self) -> String {
        match self.started.fetch_add(1, Relaxed) {
            number if number % 4 == 0 => format!("spent {}", number / 4 % SPENT_KEYS),
            number if number % 4 == 1 => format!("busy {}", number / 64),
            number => format!("once {number}"),
        }
    }

    fn record(&self, key: String, start: Instant, outcome: paceline::Result<Decision<'_>>) {
        let (interval, outcome) =
            (start..Instant::now(), outcome.map(|decision| decision.allowed()));
        self.calls.lock().unwrap().push(Call { key, interval, outcome });
    }

    fn call_blocking(&self) {
        let (key, start) = (self.generate_key(), Instant::now());
        self.record(key.clone(), start, self.limiter.try_acquire(key));
    }

    fn call_many_async(&self) {
        block_on(join_all((0..24).map(|_| async {
            let (key, start) = (self.generate_key(), Instant::now());
            self.record(key.clone(), start, self.limiter.try_acquire_async(key).await);
        })));
    }
}

impl<'a> Load<'a> {
    pub fn start(guard: &'a TimedTestGuard, url: &str, timeout: Duration) -> Self {
        Self::start_with(guard, url, timeout, &[Shared::call_blocking, Shared::call_many_async])
    }

    /// With no async call, the callers do the I/O themselves.
    pub fn start_blocking(guard: &'a TimedTestGuard, url: &str, timeout: Duration) -> Self {
        Self::start_with(guard, url, timeout, &[Shared::call_blocking, Shared::call_blocking])
    }

    fn start_with(
        guard: &'a TimedTestGuard,
        url: &str,
        timeout: Duration,
        call_functions: &[fn(&Shared)],
    ) -> Self {
        let limiter = build_limiter(url, &format!("{COUNT}/day"), timeout);
        for key in 0..SPENT_KEYS {
            assert!(limiter.try_acquire((format!("spent {key}"), COUNT)).unwrap().allowed());
        }
        let (calls, started, is_stopped) = Default::default();
        let shared = Arc::new(Shared { limiter, calls, started, is_stopped });
        let spawn = |&call: &fn(&Shared)| {
            let shared = shared.clone();
            std::thread::spawn(move || {
                while !shared.is_stopped.load(Relaxed) {
                    call(&shared);
                    std::thread::sleep(ms(4));
                }
            })
        };
        let callers = call_functions.iter().chain(call_functions).map(spawn).collect();
        let load = Self { guard, timeout, shared, callers };
        load.wait_for_progress();
        load
    }

    pub fn limiter(&self) -> &Limiter {
        &self.shared.limiter
    }

    /// Waits until 200 more calls have completed.
    pub fn wait_for_progress(&self) {
        let ended = || self.shared.calls.lock().unwrap().len();
        let target = ended() + 200;
        wait_until("more calls have ended", || ended() >= target);
    }

    /// Waits until a call fails for this cause.
    #[track_caller]
    pub fn wait_for_error(&self, cause: &str) {
        let has_cause =
            |call: &Call| call.outcome.as_ref().is_err_and(|e| e.to_string().contains(cause));
        wait_until(cause, || self.shared.calls.lock().unwrap().iter().rev().any(has_cause));
    }

    #[track_caller]
    pub fn assert_recovers(&self) {
        self.guard.assert_recovers(self.limiter());
        self.wait_for_progress();
    }

    /// Stops the calls and checks the invariants. `masters` are the servers that now hold the keys.
    #[track_caller]
    pub fn assert_invariants<'s>(
        mut self,
        data: DataLoss,
        masters: impl IntoIterator<Item = &'s RedisServer>,
    ) {
        self.stop();
        let calls = self.shared.calls.lock().unwrap();
        // For each key, the calls that were admitted and those that failed.
        let mut counts_by_key = HashMap::<&str, (u64, u64)>::new();
        for Call { key, interval, outcome } in calls.iter() {
            if interval.end - interval.start > self.timeout + MARGIN {
                let elapsed = self.guard.measure_elapsed(interval);
                assert!(elapsed <= self.timeout + MARGIN, "a call took {elapsed:?}: {outcome:?}");
            }
            let counts = counts_by_key.entry(key).or_default();
            match outcome {
                Ok(allowed) => counts.0 += u64::from(*allowed),
                Err(error) => {
                    assert!(
                        data != DataLoss::NoneAndNoErrors && error.kind() == ErrorKind::Store,
                        "{error}"
                    );
                    counts.1 += 1;
                }
            }
        }
        for keys in counts_by_key.iter().collect::<Vec<_>>().chunks(200) {
            let peeks = block_on(join_all(keys.iter().map(|(key, _)| self.peek_used(key))));
            for (&(key, &(admitted, failed)), used) in keys.iter().zip(peeks) {
                let earlier = if key.starts_with("spent") { COUNT } else { 0 };
                let is_kept =
                    data != DataLoss::All && (data != DataLoss::RecentWrites || earlier > 0);
                let summary = format!("{key}: {admitted} admitted, {failed} failed, {used} used");
                assert!(used <= COUNT.min(earlier + admitted + failed), "charged twice: {summary}");
                assert!(!is_kept || used >= earlier + admitted, "beyond the limit: {summary}");
            }
        }
        assert!(masters.into_iter().map(count_keys_with_ttls).sum::<u64>() > 0);
    }

    /// On a loaded machine, even these calls can time out.
    async fn peek_used(&self, key: &str) -> u64 {
        let deadline = Instant::now() + crate::support::TEST_TIMEOUT;
        loop {
            match self.limiter().peek_async(key).await {
                Ok(decision) => return decision.used(),
                Err(error) => assert!(Instant::now() < deadline, "{error}"),
            }
        }
    }

    fn stop(&mut self) {
        self.shared.is_stopped.store(true, Relaxed);
        self.callers.drain(..).for_each(|caller| caller.join().unwrap());
    }
}

impl Drop for Load<'_> {
    fn drop(&mut self) {
        self.stop();
    }
}

pub fn count_keys_with_ttls(server: &RedisServer) -> u64 {
    let keyspace: String = server.query(&["INFO", "keyspace"]);
    let count = |line: &str| {
        let fields: Vec<_> = line.split(['=', ',']).collect();
        assert_eq!(fields[1], fields[3], "some keys have no TTL: {line}");
        fields[1].parse::<u64>().unwrap()
    };
    keyspace.lines().filter(|line| line.starts_with("db")).map(count).sum()
}
