//! For testing an application that uses limiters.
//!
//! A scope covers every thread. Where tests run in parallel in one process, give each its own
//! [`Scope`], or its own store and [`ManualClock`].

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use ahash::AHashMap;
use parking_lot::Mutex;

use crate::runtime::clock::{Clock, ManualClock};
use crate::store::{Namespace, Store};

/// Points every limiter, existing ones too, at fresh memory until the guard is dropped.
pub fn isolated(clock: Option<ManualClock>) -> Guard {
    Scope::global().isolated(clock)
}

/// Makes every limiter admit everything until the guard is dropped.
pub fn disabled() -> Guard {
    Scope::global().disabled()
}

/// The limiters that a guard covers. A limiter is in the global scope unless built with another.
#[derive(Clone, Default)]
pub struct Scope(Arc<OverrideStack>);

#[derive(Default)]
struct OverrideStack {
    is_active: AtomicBool,
    /// The last applies.
    overrides: Mutex<Vec<Arc<Override>>>,
}

enum Override {
    /// The namespaces are indexed by the id of the primary namespace that each replaces.
    Isolated {
        store: Store,
        namespaces: Mutex<AHashMap<u64, IsolatedNamespace>>,
    },
    Disabled,
}

struct IsolatedNamespace {
    namespace: Arc<Namespace>,
    /// Kept alive, so that its name goes on resolving to the same id.
    _primary: Arc<Namespace>,
}

/// Where a limiter's calls go.
pub(crate) enum ScopeTarget {
    Primary,
    Isolated(Arc<Namespace>),
    Disabled,
}

/// Ends an override when dropped.
#[must_use = "the override ends when the guard is dropped"]
pub struct Guard(Scope, Arc<Override>);

impl Scope {
    /// A scope with no limiters in it yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The scope that limiters are in by default.
    pub fn global() -> Self {
        static GLOBAL: LazyLock<Scope> = LazyLock::new(Scope::new);
        GLOBAL.clone()
    }

    /// [`isolated`], for this scope's limiters.
    pub fn isolated(&self, clock: Option<ManualClock>) -> Guard {
        let store = Store::new_private(clock.map_or(Clock::System, Clock::Manual));
        self.push_override(Override::Isolated { store, namespaces: Mutex::default() })
    }

    /// [`disabled`], for this scope's limiters.
    pub fn disabled(&self) -> Guard {
        self.push_override(Override::Disabled)
    }

    fn push_override(&self, setting: Override) -> Guard {
        let setting = Arc::new(setting);
        let mut overrides = self.0.overrides.lock();
        overrides.push(setting.clone());
        self.0.is_active.store(true, Ordering::SeqCst);
        Guard(self.clone(), setting)
    }

    #[inline]
    pub(crate) fn is_overridden(&self) -> bool {
        self.0.is_active.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn get_target(&self, primary: &Arc<Namespace>) -> ScopeTarget {
        if self.is_overridden() { self.get_override_target(primary) } else { ScopeTarget::Primary }
    }

    fn get_override_target(&self, primary: &Arc<Namespace>) -> ScopeTarget {
        match self.0.overrides.lock().last().map(Arc::as_ref) {
            None => ScopeTarget::Primary,
            Some(Override::Disabled) => ScopeTarget::Disabled,
            Some(Override::Isolated { store, namespaces }) => {
                let open = || IsolatedNamespace {
                    namespace: store.open_namespace(None),
                    _primary: primary.clone(),
                };
                ScopeTarget::Isolated(
                    namespaces.lock().entry(primary.id).or_insert_with(open).namespace.clone(),
                )
            }
        }
    }
}

impl PartialEq for Scope {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let Self(Scope(stack), own) = self;
        let mut overrides = stack.overrides.lock();
        overrides.retain(|setting| !Arc::ptr_eq(setting, own));
        stack.is_active.store(!overrides.is_empty(), Ordering::SeqCst);
    }
}
