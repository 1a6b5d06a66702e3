//! What only `shm://` and pool storage must survive. The behaviour suite covers the rest.
#![cfg(target_os = "linux")]

mod capacity;
mod child;
mod crashes;
mod damage;
mod files;
mod pools;

use std::path::PathBuf;

use paceline::{Limiter, ManualClock, Store, StoreBuilder};
use tempfile::TempDir;

use crate::support::{START, TEST_TIMEOUT, create_clock_at};

/// A `shm://` store in a directory of its own.
struct TestSegment {
    root: TempDir,
    clock: ManualClock,
}

impl TestSegment {
    fn new() -> Self {
        Self { root: TempDir::new_in("/dev/shm").unwrap(), clock: create_clock_at(START) }
    }

    fn get_url(&self) -> String {
        format!("shm://test?directory={}", self.root.path().display())
    }

    fn get_user_directory(&self) -> PathBuf {
        self.root.path().join(format!("paceline-{}", get_user_id()))
    }

    fn get_path(&self) -> PathBuf {
        self.get_user_directory().join("store-test")
    }

    fn build_store(&self) -> StoreBuilder {
        Store::builder(&self.get_url()).clock(self.clock.clone()).timeout(TEST_TIMEOUT)
    }

    /// A store on another clock has a mapping of its own, as another process would.
    fn reopen_store(&self) -> StoreBuilder {
        self.build_store().clock(ManualClock::new(self.clock.now()).unwrap())
    }
}

fn get_user_id() -> u32 {
    // SAFETY: no arguments, and no failure.
    unsafe { libc::geteuid() }
}

fn build_limiter(limit: &str, store: StoreBuilder) -> Limiter {
    Limiter::builder(limit).name("api").store(store.build().unwrap()).build().unwrap()
}
