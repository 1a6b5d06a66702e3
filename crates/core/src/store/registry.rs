//! The table of URL schemes, and the stores that are open in this process.

use std::ops::Deref;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::backend::{SharingScope, StoreSettings};
use super::inner::StoreInner;
use super::namespace::AnyBackend;
use super::url::{URL_FORMS, redact_url};
use crate::error::{Error, Result};
use crate::runtime::clock::Clock;
use crate::runtime::fork::{ForkStage, register_fork_hook};
use crate::runtime::scheduler::schedule_once;
use crate::runtime::sync::lock;

/// The store of a limiter that names none.
pub(crate) const DEFAULT_STORE_URL: &str = "memory://";
/// How long an unused store stays open, so that a store opened per request keeps its connection.
const CLOSE_DELAY: Duration = Duration::from_secs(2);

struct BackendFactory {
    /// The part of the scheme before any `+`.
    schemes: &'static [&'static str],
    /// The Cargo feature, for the message given when it is disabled.
    feature: &'static str,
    open: Option<OpenBackend>,
}

type OpenBackend = fn(&StoreSettings) -> Result<Arc<dyn AnyBackend>>;

macro_rules! optional_backend {
    ($schemes:expr, $feature:literal, $open:path) => {{
        #[cfg(feature = $feature)]
        #[allow(clippy::needless_question_mark, reason = "it erases the backend's type")]
        let open: Option<OpenBackend> = Some(|settings| Ok($open(settings)?));
        #[cfg(not(feature = $feature))]
        let open = None;
        BackendFactory { schemes: $schemes, feature: $feature, open }
    }};
}

const FACTORIES: &[BackendFactory] = &[
    BackendFactory {
        schemes: &["memory"],
        feature: "",
        open: Some(|settings| Ok(super::memory::MemoryBackend::open(settings)?)),
    },
    optional_backend!(&["shm"], "shm", super::shared_memory::open_backend),
    optional_backend!(&["file"], "file", super::file::SqliteBackend::open),
    optional_backend!(&["redis", "rediss"], "redis", super::redis::RedisBackend::open),
];

fn open_backend(settings: &StoreSettings) -> Result<Arc<dyn AnyBackend>> {
    let scheme = settings.url.scheme();
    let base_scheme = scheme.split('+').next().unwrap_or(scheme);
    match FACTORIES.iter().find(|factory| factory.schemes.contains(&base_scheme)) {
        Some(BackendFactory { open: Some(open), .. }) => open(settings),
        Some(BackendFactory { feature, .. }) => Err(Error::config(format!(
            "store URL scheme {scheme:?} requires the Cargo feature `{feature}`"
        ))),
        None => Err(Error::config(format!("unknown store URL scheme {scheme:?}: {URL_FORMS}"))),
    }
}

/// Shared by all handles of one store. Dropping it schedules the store's closing.
pub(super) struct OpenStore {
    inner: Arc<StoreInner>,
    /// The entry to remove on drop, or `None` for a store that is pinned or not registered.
    registration_id: Option<u64>,
}

struct Registration {
    /// Changes when the store is reopened, which cancels a scheduled closing.
    id: u64,
    settings: StoreSettings,
    inner: Arc<StoreInner>,
    handle: Weak<OpenStore>,
}

struct Registry {
    stores: Vec<Registration>,
    last_id: u64,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry { stores: Vec::new(), last_id: 0 });

/// Returns the open store with these settings, or opens it.
pub(super) fn open_store(settings: StoreSettings) -> Result<Arc<OpenStore>> {
    register_fork_hook(ForkStage::Stores, lock_stores_for_fork);
    let mut registry = lock(&REGISTRY);
    let inner = match registry.stores.iter().position(|store| store.settings == settings) {
        Some(index) => match registry.stores[index].handle.upgrade() {
            Some(handle) => return Ok(handle),
            None => registry.stores.swap_remove(index).inner,
        },
        None => StoreInner::new(
            redact_url(&settings.url),
            settings.clock.clone(),
            settings.max_bytes,
            open_backend(&settings)?,
        ),
    };
    registry.last_id += 1;
    let id = registry.last_id;
    // Process memory is the only copy of its usage, so it is never closed on the system clock.
    let is_pinned =
        inner.backend.get_sharing_scope() == SharingScope::Process && inner.clock == Clock::System;
    let handle =
        Arc::new(OpenStore { inner: inner.clone(), registration_id: (!is_pinned).then_some(id) });
    if is_pinned {
        std::mem::forget(handle.clone());
    }
    registry.stores.push(Registration { id, settings, inner, handle: Arc::downgrade(&handle) });
    Ok(handle)
}

fn close_store(registration_id: u64) {
    let mut registry = lock(&REGISTRY);
    let index = registry.stores.iter().position(|store| store.id == registration_id);
    let removed = index.map(|index| registry.stores.swap_remove(index));
    drop(registry);
    removed.iter().for_each(|store| store.inner.backend.close());
}

fn lock_stores_for_fork() -> Box<dyn std::any::Any> {
    Box::new((lock(&REGISTRY), lock(&super::inner::NAMESPACE_TABLES)))
}

impl OpenStore {
    pub fn new_unregistered(inner: Arc<StoreInner>) -> Arc<Self> {
        Arc::new(Self { inner, registration_id: None })
    }
}

impl Deref for OpenStore {
    type Target = StoreInner;

    fn deref(&self) -> &StoreInner {
        &self.inner
    }
}

impl Drop for OpenStore {
    fn drop(&mut self) {
        let Some(id) = self.registration_id else { return };
        if self.backend.get_sharing_scope() == SharingScope::Process {
            close_store(id);
        } else {
            schedule_once(CLOSE_DELAY, move || close_store(id));
        }
    }
}
