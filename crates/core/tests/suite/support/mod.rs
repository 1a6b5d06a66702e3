//! The stores that behaviour tests run on, and shared helpers.

pub mod secure_server;
mod server;
pub mod topology;

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, Once};
use std::time::{Duration, Instant, SystemTime};

use paceline::{Builder, Limiter, ManualClock, Store, StoreBuilder};
use secure_server::SecureRedisServer;
pub use server::{RedisServer, find_free_port};
use tempfile::TempDir;
use topology::{Cluster, Failover, Sentinels};

/// Friday 2027-01-15 08:00 UTC.
pub const START: u64 = 1_800_000_000;
/// Expires only on a failure, even on a loaded machine.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(30);
pub const MEMORY: &str = "memory://";

/// The URL of every kind of store. A store added here gets the whole behaviour suite.
pub fn list_store_urls() -> Vec<String> {
    static REDIS: LazyLock<SecureRedisServer> = LazyLock::new(SecureRedisServer::start);
    static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| Cluster::start(Failover::Never));
    static SENTINELS: LazyLock<Sentinels> = LazyLock::new(|| Sentinels::start(Failover::Never));
    let single = [REDIS.server.url(), REDIS.tls_url(), REDIS.unix_url(), REDIS.user_url()];
    let directory = create_temporary_directory();
    let shm_url = format!("shm://test?directory={directory}");
    let local = [MEMORY.into(), format!("file://{directory}"), shm_url.clone()];
    [&local[..], &single, &[CLUSTER.url(), SENTINELS.url(), shm_url + "&engine=file"]].concat()
}

/// One store for each implementation of the rules. Long runs that only check arithmetic use these,
/// since the Redis transport and topology do not affect it.
pub fn list_backend_urls() -> Vec<String> {
    list_store_urls()[..4].to_vec()
}

/// The path of a temporary directory that is removed when the test thread exits.
fn create_temporary_directory() -> String {
    thread_local!(static DIRECTORIES: RefCell<Vec<TempDir>> = RefCell::default());
    let directory = TempDir::new().unwrap();
    let path = directory.path().display().to_string();
    DIRECTORIES.with_borrow_mut(|directories| directories.push(directory));
    path
}

/// Runs `test` on an empty store of every kind.
pub fn for_each_store(test: impl Fn(&StoreFixture)) {
    run_on_each_url(list_store_urls(), test);
}

pub fn for_each_backend(test: impl Fn(&StoreFixture)) {
    run_on_each_url(list_backend_urls(), test);
}

fn run_on_each_url(urls: Vec<String>, test: impl Fn(&StoreFixture)) {
    for url in urls {
        println!("on {url}");
        test(&StoreFixture::new(&url));
    }
}

pub fn generate_unique_name(label: &str) -> String {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    format!("{label}-{}", NEXT_ID.fetch_add(1, Ordering::Relaxed))
}

/// A store that shares no usage with any other test's.
pub fn build_isolated_store(url: &str) -> StoreBuilder {
    Store::builder(url).prefix(&generate_unique_name("test")).timeout(TEST_TIMEOUT)
}

pub fn create_clock_at(unix_seconds: u64) -> ManualClock {
    ManualClock::new(SystemTime::UNIX_EPOCH + secs(unix_seconds)).unwrap()
}

/// An empty store on a manual clock.
pub struct StoreFixture {
    pub store: Store,
    pub clock: ManualClock,
    pub start: SystemTime,
}

impl StoreFixture {
    pub fn new(url: &str) -> Self {
        Self::with_clock(url, create_clock_at(START))
    }

    pub fn with_clock(url: &str, clock: ManualClock) -> Self {
        let store = build_isolated_store(url).clock(clock.clone()).build().unwrap();
        Self { store, start: clock.now(), clock }
    }

    pub fn builder(&self, limit: &str) -> Builder {
        Limiter::builder(limit).name(&generate_unique_name("limiter")).store(self.store.clone())
    }

    pub fn limiter(&self, limit: &str) -> Limiter {
        self.builder(limit).build().unwrap()
    }

    pub fn advance(&self, duration: Duration) {
        self.clock.advance(duration).unwrap();
    }

    pub fn elapsed(&self) -> Duration {
        self.clock.now().duration_since(self.start).unwrap()
    }
}

/// One limit of each kind, each admitting `count` at once and then nothing for some seconds.
pub fn list_limits_of_each_kind(count: u64) -> [String; 4] {
    ["", " fixed", " calendar", &format!(" burst {count}")].map(|kind| format!("{count}/day{kind}"))
}

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Polls `is_met` until it returns true, and panics after `TEST_TIMEOUT`.
#[track_caller]
pub fn wait_until(condition: &str, mut is_met: impl FnMut() -> bool) {
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !is_met() {
        assert!(Instant::now() < deadline, "timed out waiting until {condition}");
        std::thread::sleep(ms(5));
    }
}

/// Runs `work` on `count` threads that start together.
pub fn run_concurrently<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let barrier = std::sync::Barrier::new(count);
    std::thread::scope(|scope| {
        let (barrier, work) = (&barrier, &work);
        let spawn = |index| scope.spawn(move || (barrier.wait(), work(index)).1);
        let threads: Vec<_> = (0..count).map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The messages that contain `substring`, among all logged since the first call of this function.
/// Each starts with the id of the thread that logged it.
pub fn find_log_lines(substring: &str) -> Vec<String> {
    static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
    static CAPTURE: Once = Once::new();
    CAPTURE.call_once(|| {
        paceline::bindings::set_log_sink(|_, line| {
            LINES.lock().unwrap().push(format!("{:?}: {line}", std::thread::current().id()));
        });
    });
    LINES.lock().unwrap().iter().filter(|line| line.contains(substring)).cloned().collect()
}

#[track_caller]
pub fn assert_error<T>(
    result: paceline::Result<T>,
    kind: paceline::ErrorKind,
    expected_message: &str,
) {
    let Err(error) = result else { panic!("expected an error that contains {expected_message:?}") };
    assert!(error.kind() == kind && error.to_string().contains(expected_message), "{error:?}");
}

/// Loads a file of `tests/vectors`, which all three languages run.
pub fn load_vectors(name: &str) -> serde_json::Value {
    let path = format!("{}/../../tests/vectors/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// The items of a JSON list that must not be empty.
pub fn get_items(list: &serde_json::Value) -> &[serde_json::Value] {
    list.as_array().filter(|items| !items.is_empty()).expect("a list with items")
}
