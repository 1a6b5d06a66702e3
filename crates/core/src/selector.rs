//! Selects the namespace that a limiter or an event log uses: a test scope's, a worker pool's, or
//! its own store's.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use once_cell::race::OnceBox;

use crate::error::{Error, Result, quote_truncated};
use crate::key::{HashedKey, bound_key};
use crate::runtime::clock::Clock;
use crate::runtime::instance_list::{InstanceList, lock_instances};
#[cfg(feature = "bindings")]
use crate::store::pool;
use crate::store::{DEFAULT_STORE_URL, Namespace, Store};
use crate::testing::{Scope, ScopeTarget};

const MAX_NAME_BYTES: usize = 1024;

/// The selectors that have no explicit store, and so follow the process into a pool.
static POOL_CANDIDATES: InstanceList<NamespaceSelector> = InstanceList::new();

/// The options that limiters and event logs have in common.
#[derive(Default)]
pub(crate) struct SelectorOptions {
    pub name: Option<String>,
    pub store: Option<Store>,
    pub scope: Option<Scope>,
    pub pool_identity: Option<String>,
}

pub(crate) struct NamespaceSelector {
    pub name: Option<String>,
    pub store: Store,
    pub scope: Scope,
    /// The namespace in `store`.
    pub primary: Arc<Namespace>,
    /// Its name in pool storage. It is never set if `store` is explicit.
    pool_name: OnceLock<String>,
    has_explicit_store: bool,
    /// Set before the usage is copied to a pool, and so before `pooled`.
    is_pooled: AtomicBool,
    pooled: OnceLock<Box<PooledNamespace>>,
    fallback: OnceBox<Arc<Namespace>>,
}

/// An append-only list, so that the current namespace is read without a lock or a reference count.
struct PooledNamespace {
    namespace: Arc<Namespace>,
    #[cfg(feature = "bindings")]
    pool_generation: u64,
    replacement: OnceLock<Box<Self>>,
}

impl NamespaceSelector {
    pub fn new(options: SelectorOptions) -> Result<Arc<Self>> {
        let SelectorOptions { name, store, scope, pool_identity } = options;
        let has_explicit_store = store.is_some();
        let store = store.map_or_else(|| Store::open(DEFAULT_STORE_URL), Ok)?;
        validate_name(name.as_deref(), &store)?;
        // These initialize statics, which a child forked during a first call would wait on for ever.
        let _ = (HashedKey::new("key"), Clock::System.monotonic());
        let selector = Arc::new(Self {
            primary: store.open_namespace(name.as_deref()),
            scope: scope.unwrap_or_else(Scope::global),
            name,
            store,
            pool_name: OnceLock::new(),
            has_explicit_store,
            is_pooled: AtomicBool::new(false),
            pooled: OnceLock::new(),
            fallback: OnceBox::new(),
        });
        match (&selector.name, pool_identity) {
            (Some(name), _) => selector.set_pool_name(name.clone()),
            (None, Some(identity)) => selector.set_pool_identity(&identity),
            (None, None) => {}
        }
        Ok(selector)
    }

    /// Shares an unnamed limiter's usage with the workers that give the same `identity`.
    pub fn set_pool_identity(self: &Arc<Self>, identity: &str) {
        self.set_pool_name(format!("\0{}", bound_key(identity)));
    }

    fn set_pool_name(self: &Arc<Self>, pool_name: String) {
        if !self.has_explicit_store && self.pool_name.set(pool_name).is_ok() {
            POOL_CANDIDATES.insert(self);
            self.attach_to_pool();
        }
    }

    /// Whether calls go to `primary`.
    #[inline]
    pub fn is_primary_selected(&self) -> bool {
        !self.scope.is_overridden() && !self.is_pooled.load(Ordering::Relaxed)
    }

    /// `None` if a test has disabled the limiter.
    #[inline]
    pub fn select(&self) -> Option<Cow<'_, Arc<Namespace>>> {
        match self.scope.get_target(&self.primary) {
            ScopeTarget::Primary => Some(Cow::Borrowed(self.select_without_scope())),
            ScopeTarget::Isolated(namespace) => Some(Cow::Owned(namespace)),
            ScopeTarget::Disabled => None,
        }
    }

    /// The pool's namespace, or else `primary`.
    #[inline]
    pub fn select_without_scope(&self) -> &Arc<Namespace> {
        if !self.is_pooled.load(Ordering::Acquire) {
            return &self.primary;
        }
        if self.pooled.get().is_none() {
            // The usage is being copied under this lock.
            drop(lock_instances());
        }
        self.get_pooled().map_or(&self.primary, |pooled| &pooled.namespace)
    }

    #[inline]
    fn get_pooled(&self) -> Option<&PooledNamespace> {
        std::iter::successors(self.pooled.get(), |pooled| pooled.replacement.get())
            .last()
            .map(Box::as_ref)
    }

    pub fn is_pool_namespace(&self, namespace: &Namespace) -> bool {
        self.get_pooled().is_some_and(|pooled| pooled.namespace.id == namespace.id)
    }

    /// The process memory that is used while the store fails.
    pub fn get_fallback(&self) -> &Arc<Namespace> {
        self.fallback
            .get_or_init(|| Box::new(self.store.open_fallback_namespace(self.name.as_deref())))
    }

    /// The fallback namespace, if it is open and has this id.
    pub fn find_fallback(&self, namespace_id: u64) -> Option<&Arc<Namespace>> {
        self.fallback.get().filter(|fallback| fallback.id == namespace_id)
    }

    #[cfg(not(feature = "bindings"))]
    fn attach_to_pool(&self) {}

    /// Switches to the storage of the process's pool, if it is in one.
    #[cfg(feature = "bindings")]
    fn attach_to_pool(&self) {
        let pool_generation = pool::get_pool_generation();
        let Some(store) = pool::get_pool_store() else { return };
        let _switching = lock_instances();
        let current = self.get_pooled();
        if current.is_some_and(|pooled| pooled.pool_generation == pool_generation) {
            return;
        }
        let namespace = store.open_namespace(self.pool_name.get().map(String::as_str));
        self.is_pooled.store(true, Ordering::SeqCst);
        if current.is_none() {
            // The store logs a failure.
            let _ = pool::copy_usage(&self.primary, &namespace);
        }
        let pooled =
            Box::new(PooledNamespace { namespace, pool_generation, replacement: OnceLock::new() });
        let _ = current.map_or(&self.pooled, |current| &current.replacement).set(pooled);
    }
}

/// Makes this process a member of a supervisor's pool, unless it is in one. Limiters and event logs
/// with a name or a pool identity, and no explicit store, then use the pool's storage.
#[cfg(feature = "bindings")]
pub fn join_pool(supervisor_pid: u32, label: &str) {
    change_pool(|| pool::join_pool(supervisor_pid, label));
}

/// [`join_pool`] for a forked child that leaves its parent's pool to supervise its own.
#[cfg(feature = "bindings")]
pub fn replace_pool(supervisor_pid: u32, label: &str) {
    change_pool(|| pool::replace_pool(supervisor_pid, label));
}

#[cfg(feature = "bindings")]
fn change_pool(change: impl FnOnce()) {
    let previous_generation = pool::get_pool_generation();
    change();
    if pool::get_pool_generation() != previous_generation {
        POOL_CANDIDATES.list_live().iter().for_each(|selector| selector.attach_to_pool());
    }
}

fn validate_name(name: Option<&str>, store: &Store) -> Result<()> {
    let message = match name {
        None if store.is_shared() => format!(
            "a name is required on {store}, so that processes know which usage they share: give one, such as \"api\""
        ),
        Some(name) if ["\0permits", "\0confirmed"].iter().any(|suffix| name.ends_with(suffix)) => {
            format!("name {} ends with a reserved suffix", quote_truncated(name))
        }
        Some(name) if name.is_empty() || name.len() > MAX_NAME_BYTES => {
            format!("name must be from 1 to {MAX_NAME_BYTES} bytes long, got {}", name.len())
        }
        _ => return Ok(()),
    };
    Err(Error::config(message))
}
