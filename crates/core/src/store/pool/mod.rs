//! The storage that the workers of one pool share when a limiter names no store.

mod identity;
mod lifetime;
mod listing;
mod storage;
mod usage_copy;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arc_swap::ArcSwapOption;
use identity::PoolIdentity;
pub use lifetime::remove_ended_pools;
pub use listing::{LocalStore, list_local_stores, open_pool_store};
pub(crate) use usage_copy::copy_usage;

use super::handle::Store;
use crate::runtime::log::{Level, log};

struct Pool {
    identity: PoolIdentity,
    store: Store,
}

static POOL: ArcSwapOption<Pool> = ArcSwapOption::const_empty();
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Makes this process and its forked children members of the pool that `supervisor_pid` runs.
/// `label` separates the applications of one supervisor. The first call wins. No file is opened
/// until the pool's store is used.
pub fn join_pool(supervisor_pid: u32, label: &str) {
    if POOL.load().is_none()
        && let Some(pool) = open_pool(PoolIdentity::new(supervisor_pid, label))
        && POOL.compare_and_swap(&None::<Arc<Pool>>, Some(pool)).is_none()
    {
        GENERATION.fetch_add(1, Ordering::Release);
    }
}

/// Like [`join_pool`], but leaves an inherited pool. For a forked child that starts a server.
pub fn replace_pool(supervisor_pid: u32, label: &str) {
    let identity = PoolIdentity::new(supervisor_pid, label);
    if POOL.load().as_ref().is_none_or(|pool| pool.identity != identity)
        && let Some(pool) = open_pool(identity)
    {
        POOL.store(Some(pool));
        GENERATION.fetch_add(1, Ordering::Release);
    }
}

/// The name of the pool's directory, or `None` outside a pool.
pub fn get_pool_id() -> Option<String> {
    POOL.load().as_ref().map(|pool| pool.identity.to_string())
}

/// The pool's store, or `None` outside a pool.
pub fn get_pool_store() -> Option<Store> {
    POOL.load().as_ref().map(|pool| pool.store.clone())
}

/// Zero outside a pool. It changes after [`get_pool_store`] does.
#[inline]
pub fn get_pool_generation() -> u64 {
    GENERATION.load(Ordering::Acquire)
}

fn open_pool(identity: PoolIdentity) -> Option<Arc<Pool>> {
    let store = storage::open_store(identity).inspect_err(|error| {
        let message =
            format!("each worker counts its own usage, since pool storage failed: {error}");
        log(Level::Warning, &message);
    });
    Some(Arc::new(Pool { identity, store: store.ok()? }))
}
