//! An open backend and its named namespaces.

use std::sync::{Arc, Mutex};

use ahash::AHashMap;
use once_cell::race::OnceBox;

use super::memory::MemoryBackend;
use super::namespace::{AnyBackend, Namespace};
use crate::runtime::clock::Clock;
use crate::runtime::sync::lock;

/// Held while any store's `namespaces` is locked, and across `fork`.
pub(super) static NAMESPACE_TABLES: Mutex<()> = Mutex::new(());

type PrefixAndName = (Arc<str>, String);

/// The state that handles with different prefixes share.
pub(super) struct StoreInner {
    pub redacted_url: String,
    pub clock: Clock,
    pub backend: Arc<dyn AnyBackend>,
    max_bytes: Option<usize>,
    namespaces: Mutex<AHashMap<PrefixAndName, Arc<Namespace>>>,
    fallback: OnceBox<Arc<Self>>,
}

impl StoreInner {
    pub fn new(
        redacted_url: String,
        clock: Clock,
        max_bytes: Option<usize>,
        backend: Arc<dyn AnyBackend>,
    ) -> Arc<Self> {
        let (namespaces, fallback) = Default::default();
        Arc::new(Self { redacted_url, clock, backend, max_bytes, namespaces, fallback })
    }

    /// A memory store that no URL refers to.
    pub fn new_private(clock: Clock, max_bytes: Option<usize>) -> Arc<Self> {
        let backend = MemoryBackend::new(clock.clone(), max_bytes);
        Self::new("memory://".into(), clock, max_bytes, backend)
    }

    /// The process memory that replaces this store during an outage. It has the same `max_bytes`.
    pub fn get_fallback(&self) -> &Arc<Self> {
        self.fallback
            .get_or_init(|| Box::new(Self::new_private(self.clock.clone(), self.max_bytes)))
    }

    /// Equal names get the same namespace. Without a name, the namespace is new.
    pub fn open_namespace(&self, prefix: &Arc<str>, name: Option<&str>) -> Arc<Namespace> {
        let open = || {
            Arc::new(Namespace::open(&self.backend, &self.clock, prefix, name.unwrap_or_default()))
        };
        let Some(name) = name else { return open() };
        let _fork_guard = lock(&NAMESPACE_TABLES);
        let mut namespaces = lock(&self.namespaces);
        if namespaces.len() == namespaces.capacity() {
            // Usage in process memory must outlive its limiters, for the next one of that name.
            namespaces
                .retain(|_, namespace| Arc::strong_count(namespace) > 1 || namespace.holds_usage());
            let live_count = namespaces.len();
            namespaces.reserve(live_count + 1);
        }
        namespaces.entry((prefix.clone(), name.into())).or_insert_with(open).clone()
    }
}
