//! Failures specific to the file store: killed writers, held locks and damage.

mod event_journal;
mod shared_files;

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::process::{Child, Command, Stdio};

use futures_lite::future::{block_on, poll_once};
use paceline::{ErrorKind, Limiter, ManualClock, Store, StoreBuilder};
use rusqlite::Connection;
use tempfile::TempDir;

use crate::support::{
    START, TEST_TIMEOUT, assert_error, create_clock_at, find_log_lines, ms, secs, wait_until,
};

/// Set in a child process that runs the same test as its parent.
pub const CHILD_ARGUMENT: &str = "PACELINE_TEST_CHILD_ARGUMENT";

fn create_child_command(test_name: &str, argument: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test_name]).env(CHILD_ARGUMENT, argument);
    command
}

/// Runs a test in a child process, and asserts that it ran and passed.
pub fn run_child(test_name: &str, argument: impl AsRef<std::ffi::OsStr>) {
    let output = create_child_command(test_name, argument).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("1 passed"), "{report}");
}

struct StoreDirectory(TempDir);

impl StoreDirectory {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("app data/limits")
    }

    fn database_path(&self) -> PathBuf {
        self.path().join("paceline.sqlite")
    }

    fn wal_path(&self) -> PathBuf {
        self.path().join("paceline.sqlite-wal")
    }

    /// A store with its own clock has its own connection.
    fn configure_store(&self, clock: &ManualClock) -> StoreBuilder {
        Store::builder(&format_url(&self.path())).clock(clock.clone()).timeout(TEST_TIMEOUT)
    }

    fn open_limiter(&self) -> Limiter {
        build_limiter("2/day calendar", self.configure_store(&create_clock_at(START)))
    }

    /// A directory with one permit used, all of it in the main file.
    fn with_usage() -> Self {
        let directory = Self::new();
        assert!(directory.open_limiter().try_acquire("k").unwrap().allowed());
        directory.execute_sql("PRAGMA wal_checkpoint(TRUNCATE)");
        directory
    }

    fn execute_sql(&self, sql: &str) -> Connection {
        let connection = Connection::open(self.database_path()).unwrap();
        connection.execute_batch(sql).unwrap();
        connection
    }

    #[track_caller]
    fn assert_fails(&self, expected: &str) {
        for expected in [expected, self.path().to_str().unwrap()] {
            assert_error(self.open_limiter().try_acquire("k"), ErrorKind::Store, expected);
        }
    }
}

fn format_url(path: &Path) -> String {
    format!("file://{}", path.display())
}

fn build_limiter(limit: &str, store: StoreBuilder) -> Limiter {
    Limiter::builder(limit).name("api").store(store.build().unwrap()).build().unwrap()
}

#[test]
fn usage_persists_across_connections() {
    let directory = StoreDirectory::new();
    let outcomes: Vec<_> =
        (0..3).map(|_| directory.open_limiter().try_acquire("k").unwrap().allowed()).collect();
    assert_eq!(outcomes, [true, true, false]);
}

#[test]
fn killed_writers_lose_no_admitted_call() {
    const NAME: &str = "file_store::killed_writers_lose_no_admitted_call";
    const ROUNDS: usize = 200;
    let open = |url: &str| {
        build_limiter("1000000000/30d fixed", Store::builder(url).timeout(TEST_TIMEOUT))
    };
    // The writers are copies of this test. Each reports an admission with one byte.
    if let Ok(url) = std::env::var(CHILD_ARGUMENT) {
        let limiter = open(&url);
        while limiter.try_acquire("k").unwrap().allowed()
            && std::io::stderr().write_all(b".").is_ok()
        {}
        return;
    }

    let directory = StoreDirectory::new();
    let url = format_url(&directory.path());
    let start = || {
        let mut command = create_child_command(NAME, &url);
        command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let kill = |mut writer: Child| {
        let (mut reports, mut pipe) = (vec![0; 20], writer.stderr.take().unwrap());
        pipe.read_exact(&mut reports).expect("the writer continues after the others are killed");
        writer.kill().unwrap();
        assert_eq!(writer.wait().unwrap().code(), None, "it was running until it was killed");
        pipe.read_to_end(&mut reports).unwrap();
        assert!(reports.iter().all(|byte| *byte == b'.'));
        reports.len() as u64
    };
    let mut writers = std::collections::VecDeque::from([start(), start()]);
    let mut reported = 0;
    for round in 0..ROUNDS {
        writers.extend((round + 2 < ROUNDS).then(start));
        reported += kill(writers.pop_front().unwrap());
    }
    // A writer can die between its commit and its report.
    let used = open(&url).peek("k").unwrap().used();
    assert!(
        (reported..=reported + ROUNDS as u64).contains(&used),
        "{used} used, {reported} reported"
    );
}

#[test]
fn files_are_private_to_the_owner() {
    let directory = StoreDirectory::new();
    let limiter = directory.open_limiter();
    limiter.try_acquire("k").unwrap();
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&directory.path()), 0o700);
    let files = fs::read_dir(directory.path()).unwrap().map(|file| mode(&file.unwrap().path()));
    assert_eq!(files.collect::<Vec<_>>(), [0o600; 3]);
}

#[test]
fn damaged_file_is_reported_and_not_modified() {
    let truncated =
        fs::read(StoreDirectory::with_usage().database_path()).unwrap()[..1500].to_vec();
    for damaged in [vec![], vec![b'x'; 5000], truncated] {
        let directory = StoreDirectory::new();
        fs::create_dir_all(directory.path()).unwrap();
        fs::write(directory.database_path(), &damaged).unwrap();
        directory.assert_fails("damaged");
        assert_eq!(fs::read(directory.database_path()).unwrap(), damaged);
    }
}

#[test]
fn wal_without_database_is_reported_as_damage() {
    let directory = StoreDirectory::new();
    directory.open_limiter().try_acquire("k").unwrap();
    fs::remove_file(directory.database_path()).unwrap();
    directory.assert_fails("is missing");
}

#[test]
fn damaged_record_fails_only_its_key_until_reset() {
    let directory = StoreDirectory::with_usage();
    directory.execute_sql("UPDATE state SET value = unhex('01' || substr(hex(value), 3))");
    directory.assert_fails("record cannot be read");
    assert!(directory.open_limiter().try_acquire("other").unwrap().allowed());
    directory.open_limiter().reset("k").unwrap();
    assert_eq!(directory.open_limiter().try_acquire("k").unwrap().used(), 1);
}

#[test]
fn newer_format_is_rejected() {
    let directory = StoreDirectory::with_usage();
    directory.execute_sql("PRAGMA user_version = 2");
    directory.assert_fails("version 2");
}

#[test]
fn path_of_a_regular_file_is_rejected() {
    let directory = StoreDirectory::new();
    fs::create_dir_all(directory.path().parent().unwrap()).unwrap();
    fs::write(directory.path(), "notes").unwrap();
    directory.assert_fails("is not a directory");
}

#[test]
#[cfg(target_os = "linux")]
fn missing_permission_is_reported() {
    let directory = StoreDirectory::with_usage();
    fs::set_permissions(directory.path(), fs::Permissions::from_mode(0o000)).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // SAFETY: no pointers are involved. It makes this one thread of root an ordinary user.
            unsafe { libc::setfsuid(65534) };
            directory.assert_fails("ermission");
        });
    });
    fs::set_permissions(directory.path(), fs::Permissions::from_mode(0o700)).unwrap();
    assert_eq!(directory.open_limiter().peek("k").unwrap().used(), 1);
}

#[test]
fn full_store_keeps_live_keys_and_reuses_expired_space() {
    let (directory, clock) = (StoreDirectory::new(), create_clock_at(START));
    let limiter = build_limiter("1/hour", directory.configure_store(&clock).max_bytes(64 * 1024));
    // A record's random epoch varies its length, so a second try of the same key might just fit.
    let mut outcomes = (0..10_000).map(|key| (key, limiter.try_acquire(key)));
    let (first_unstored, outcome) = outcomes.find(|(_, outcome)| outcome.is_err()).unwrap();
    assert_error(outcome, ErrorKind::Store, "max_bytes=65536");
    assert!((0..first_unstored).all(|key| !limiter.try_acquire(key).unwrap().allowed()));
    clock.advance(secs(3600)).unwrap();
    assert!((0..first_unstored / 2).all(|key| limiter.try_acquire(-1 - key).unwrap().allowed()));
}

#[test]
fn file_size_is_bounded_under_key_churn() {
    let (directory, clock) = (StoreDirectory::new(), create_clock_at(START));
    let limiter = build_limiter("1/s", directory.configure_store(&clock));
    let count_pages_after = |keys: std::ops::Range<u32>| {
        for key in keys {
            assert!(limiter.try_acquire(format!("{key:08}")).unwrap().allowed());
            clock.advance(ms(1)).unwrap();
        }
        directory
            .execute_sql("")
            .pragma_query_value(None, "page_count", |row| row.get::<_, u32>(0))
            .unwrap()
    };
    let (early, late) = (count_pages_after(0..10_000), count_pages_after(10_000..50_000));
    assert!(late < early * 2, "{early} pages, then {late}");
}

#[test]
fn stalled_writer_causes_timeouts_without_blocking_async_calls() {
    let directory = StoreDirectory::with_usage();
    let long_timeout = directory.open_limiter();
    let short_timeout = build_limiter(
        "2/day calendar",
        directory.configure_store(&create_clock_at(START)).timeout(ms(50)),
    );
    let path = directory.path().display().to_string();
    assert!(find_log_lines(&path).is_empty());

    let stalled = directory.execute_sql("BEGIN IMMEDIATE");
    let mut waiting = pin!(long_timeout.try_acquire_async("k"));
    assert!(block_on(poll_once(&mut waiting)).is_none());
    for _ in 0..2 {
        assert_error(short_timeout.try_acquire("k"), ErrorKind::Store, "held its lock");
    }
    assert_eq!(short_timeout.peek("k").unwrap().used(), 1);
    drop(stalled);

    assert_eq!(block_on(waiting).unwrap().used(), 2);
    assert!(!short_timeout.try_acquire("k").unwrap().allowed());
    let lines = find_log_lines(&path);
    assert!(
        matches!(&lines[..], [start, end] if start.contains("failed") && end.contains("recovered")),
        "{lines:?}"
    );
}

#[test]
fn url_without_an_absolute_directory_is_rejected() {
    for url in [
        "file:limits",
        "file://limits",
        "file://./limits",
        "file:///",
        "file:///a?mode=ro",
        "file:///a#b",
    ] {
        assert_error(Store::open(url), ErrorKind::Config, "URL");
    }
}

#[test]
fn wal_is_bounded_by_max_bytes() {
    let directory = StoreDirectory::new();
    let store = directory.configure_store(&create_clock_at(START)).max_bytes(1 << 20);
    let limiter = build_limiter("1000000/day fixed", store);
    for _ in 0..3000 {
        assert!(limiter.try_acquire("k").unwrap().allowed());
        assert!(fs::metadata(directory.wal_path()).unwrap().len() < 600 << 10);
    }
}

#[test]
fn wal_is_reset_when_each_connection_makes_one_call() {
    let directory = StoreDirectory::new();
    for call_count in 1..=400 {
        let store = directory.configure_store(&create_clock_at(START));
        let used = build_limiter("1000/day fixed", store).try_acquire("k").unwrap().used();
        assert_eq!(used, call_count);
        assert!(fs::metadata(directory.wal_path()).unwrap().len() < 160 << 10);
    }
}

#[test]
fn descriptor_shortage_is_reported_as_such() {
    let Ok(url) = std::env::var(CHILD_ARGUMENT) else {
        let directory = StoreDirectory::with_usage();
        let url = format_url(&directory.path());
        return run_child("file_store::descriptor_shortage_is_reported_as_such", url);
    };
    let limiter = build_limiter("1/day", Store::builder(&url));
    let mut descriptors = exhaust_descriptors();
    // Each of a connection's files is the one that fails in turn.
    let mut failure_count = 0;
    while let Err(error) = limiter.try_acquire("k") {
        assert!(error.to_string().contains("Too many open files"), "{error}");
        descriptors.pop();
        failure_count += 1;
    }
    assert!(failure_count >= 3, "{failure_count}");
}

/// Lowers this process's descriptor limit, and opens files up to it.
pub fn exhaust_descriptors() -> Vec<fs::File> {
    let limit = libc::rlimit { rlim_cur: 64, rlim_max: 64 };
    // SAFETY: `limit` outlives the call.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
    std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect()
}

#[test]
fn retry_after_from_peek_holds_after_the_clock_steps_back() {
    let (directory, clock) = (StoreDirectory::new(), create_clock_at(START));
    let limiter = build_limiter("1/10s", directory.configure_store(&clock));
    limiter.try_acquire("k").unwrap();
    clock.step_back(secs(3600)).unwrap();
    assert_eq!(limiter.peek("k").unwrap().retry_after(), secs(10));
    clock.advance(secs(10)).unwrap();
    assert!(limiter.peek("k").unwrap().allowed());
}

#[test]
fn detached_refund_is_applied_after_the_lock_is_released_and_the_store_dropped() {
    let directory = StoreDirectory::new();
    let limiter = directory.open_limiter();
    let receipt = limiter.try_acquire("k").unwrap().into_parts().1.unwrap();
    let lock_holder = directory.execute_sql("BEGIN IMMEDIATE");
    limiter.refund_detached(receipt);
    drop(limiter);
    let observer = directory.open_limiter();
    assert_eq!(observer.peek("k").unwrap().used(), 1);
    drop(lock_holder);
    wait_until("the refund is applied", || observer.peek("k").unwrap().used() == 0);
}

#[test]
fn list_keys_pages_through_one_limiter_and_skips_event_logs() {
    let (directory, clock) = (StoreDirectory::new(), create_clock_at(START));
    let limiter = build_limiter("5/hour", directory.configure_store(&clock));
    let store = limiter.store();
    let other = Limiter::builder("5/hour").name("api2").store(store.clone()).build().unwrap();
    let log =
        paceline::EventLog::builder("5/hour").name("api").store(store.clone()).build().unwrap();
    let mut expected: Vec<_> = (0..600).map(|key| key.to_string()).collect();
    expected.extend(["", "\0", "é"].map(String::from));
    for key in &expected {
        limiter.try_acquire(key).unwrap();
    }
    other.try_acquire("other").unwrap();
    assert!(log.add("event", paceline::NewEvent::new("id")).unwrap().counted());
    let listed = limiter.list_keys(paceline::KeyQuery::default().max_count(1000)).unwrap();
    let mut actual: Vec<_> = listed.into_iter().map(|(key, _)| key).collect();
    actual.sort();
    expected.sort();
    assert_eq!(actual, expected);
}
