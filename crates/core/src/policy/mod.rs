//! Named limiters from a TOML file that is reloaded when it changes.

mod document;
mod options;
mod state;
mod watcher;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arc_swap::ArcSwap;
use document::{Source, build_read_error, read_bytes};
use state::PolicyState;

use crate::testing::Scope;
use crate::{Builder, Error, Limiter, Result, Store};

/// Limiters and per-key limits from a TOML file. Edits take effect within about a second; a bad
/// edit is logged and changes nothing.
///
/// ```toml
/// store = "redis://localhost"
///
/// [limiters.api]
/// limit = "60/minute"
/// keys = { acme = "6000/minute", monitor = "unlimited" }
/// ```
#[derive(Clone)]
pub struct Policy {
    state: Arc<PolicyState>,
    /// `None` selects the default store, which the workers of a pool share.
    store: Option<Store>,
    scope: Scope,
    /// Lock-free, so that `fork` cannot copy it locked.
    limiters: Arc<ArcSwap<BTreeMap<String, Limiter>>>,
}

impl Policy {
    /// Reads the file, and watches it while this policy or any of its limiters is alive.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(path, None, Scope::global())
    }

    /// Like [`load`](Self::load), with a store that overrides the file's, and a testing scope.
    pub fn load_with(path: impl AsRef<Path>, store: Option<Store>, scope: Scope) -> Result<Self> {
        let path = path.as_ref();
        // Absolute, to survive a change of directory; not canonical, to follow a symlink swap.
        let path = std::path::absolute(path).map_err(|error| build_read_error(path, error))?;
        let source = Source::decode(&path, &read_bytes(&path)?)?;
        let document = source.parse()?;
        let initial_store_url = store.is_none().then(|| document.store_url.clone());
        let open_store = |url: &str| {
            Store::open(url).map_err(|error| {
                source.build_error(document.store_offset, &error).with_source(error)
            })
        };
        let store =
            store.map(Ok).or_else(|| document.store_url.as_deref().map(open_store)).transpose()?;
        let text = source.text;
        let state = Arc::new(PolicyState { path, initial_store_url, entries: ArcSwap::default() });
        state.install_sections(document.limiters);
        watcher::start_watching(Arc::clone(&state), text);
        Ok(Self { state, store, scope, limiters: Arc::default() })
    }

    /// The names of the file's limiters, in alphabetical order.
    pub fn list_names(&self) -> Vec<String> {
        self.state.entries.load().keys().cloned().collect()
    }

    /// The limiter of `[limiters.<name>]`. Every call with one name returns the same limiter.
    pub fn limiter(&self, name: &str) -> Result<Limiter> {
        if let Some(limiter) = self.limiters.load().get(name) {
            return Ok(limiter.clone());
        }
        let limiter = self.builder(name)?.build()?;
        self.limiters.rcu(|limiters| {
            let mut limiters = BTreeMap::clone(limiters);
            limiters.entry(name.to_owned()).or_insert_with(|| limiter.clone());
            limiters
        });
        Ok(self.limiters.load()[name].clone())
    }

    /// A builder with the file's limits, store and options for `name`, to add or override options.
    /// Its limiter shares usage with every other of that name, and follows edits.
    pub fn builder(&self, name: &str) -> Result<Builder> {
        let entries = self.state.entries.load();
        let entry = entries.get(name).ok_or_else(|| {
            let (path, names) = (&self.state.path, Vec::from_iter(entries.keys().take(20)));
            Error::config(format!("policy {path:?} has no limiter {name:?}: it has {names:?}"))
        })?;
        let limit = entry.limits.load().default.clone();
        entry.has_rate_only_limiter.fetch_or(limit.max_concurrent().is_none(), Ordering::Relaxed);
        let builder = Limiter::builder(limit).name(name).scope(self.scope.clone());
        let builder = self.store.clone().into_iter().fold(builder, Builder::store);
        Ok(entry.options.apply_to(builder.limit_table(Arc::clone(&entry.limits))))
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Policy({:?})", self.state.path)
    }
}
