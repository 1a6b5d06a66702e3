//! The public handle of a store.

use std::fmt;
use std::sync::Arc;

use super::backend::SharingScope;
use super::inner::StoreInner;
use super::inspector::Inspector;
use super::namespace::Namespace;
use super::registry::OpenStore;
use crate::runtime::clock::Clock;

/// Where usage is kept: process memory, shared memory, a file or Redis. Stores opened with the
/// same settings are one store.
#[derive(Clone)]
pub struct Store {
    pub(super) inner: Arc<OpenStore>,
    pub(super) prefix: Arc<str>,
}

impl Store {
    /// Whether calls are answered without the network.
    pub fn is_local(&self) -> bool {
        self.inner.backend.get_sharing_scope() != SharingScope::Network
    }

    /// Whether other processes can use this store, so that its limiters need names.
    pub fn is_shared(&self) -> bool {
        self.inner.backend.get_sharing_scope() != SharingScope::Process
    }

    /// The bytes that a memory store counts against its `max_bytes`.
    pub fn used_bytes(&self) -> Option<usize> {
        self.inner.backend.get_used_bytes()
    }

    pub(crate) fn get_inspector(&self) -> Option<&dyn Inspector> {
        self.inner.backend.get_inspector()
    }

    pub(crate) fn get_prefix(&self) -> &str {
        &self.prefix
    }

    /// Whether one atomic call can span both stores.
    pub(crate) fn shares_backend_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.inner.backend, &other.inner.backend)
    }

    /// A memory store that no URL refers to.
    pub(crate) fn new_private(clock: Clock) -> Self {
        let inner = OpenStore::new_unregistered(StoreInner::new_private(clock, None));
        Self { inner, prefix: "".into() }
    }

    /// Equal names get the same namespace. Without a name, the namespace is new.
    pub(crate) fn open_namespace(&self, name: Option<&str>) -> Arc<Namespace> {
        self.inner.open_namespace(&self.prefix, name)
    }

    /// The same in the process memory that replaces this store during an outage.
    pub(crate) fn open_fallback_namespace(&self, name: Option<&str>) -> Arc<Namespace> {
        self.inner.get_fallback().open_namespace(&self.prefix, name)
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.inner.redacted_url)
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Store({:?}, prefix={:?})", self.inner.redacted_url, self.prefix)
    }
}
