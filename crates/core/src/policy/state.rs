//! The version of a policy file that is in force.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::ArcSwap;

use super::document::{LimiterSection, Source};
use super::options::LimiterOptions;
use crate::Result;
use crate::limiter::LimitTable;

/// Shared by a policy and its watcher. It holds no limiter.
pub(super) struct PolicyState {
    pub path: PathBuf,
    /// The file's `store` at first load. `None` if the caller overrode it.
    pub initial_store_url: Option<Option<String>>,
    pub entries: ArcSwap<BTreeMap<String, LimiterEntry>>,
}

pub(super) struct LimiterEntry {
    /// Each live limiter holds a reference.
    pub limits: Arc<ArcSwap<LimitTable>>,
    pub options: LimiterOptions,
    /// Whether a limiter was created while the limit had no `concurrent` rule.
    pub has_rate_only_limiter: AtomicBool,
}

impl LimiterEntry {
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.limits) > 1
    }

    /// Why a live limiter cannot follow an edit to `section`.
    fn find_conflict(&self, section: &LimiterSection) -> Option<&'static str> {
        if section.options != self.options {
            return Some("changing its options takes a restart");
        }
        let adds_concurrent_rule = section.limits.default.max_concurrent().is_some()
            && self.has_rate_only_limiter.load(Ordering::Relaxed);
        adds_concurrent_rule.then_some("adding a concurrent rule takes a restart")
    }
}

impl PolicyState {
    /// Applies all of an edit or none of it.
    pub fn apply_edit(&self, source: &Source<'_>) -> Result<()> {
        let document = source.parse()?;
        if self.initial_store_url.as_ref().is_some_and(|url| *url != document.store_url) {
            let cause = "the store has changed, which takes a restart";
            return Err(source.build_error(document.store_offset, cause));
        }
        for (name, entry) in self.entries.load().iter().filter(|(_, entry)| entry.is_in_use()) {
            let Some(section) = document.limiters.get(name) else {
                let cause =
                    format!("limiter {name:?} is in use but missing: set it to \"unlimited\"");
                return Err(source.build_error(source.text.trim_end().len(), cause));
            };
            if let Some(conflict) = entry.find_conflict(section) {
                let cause = format!("limiter {name:?} is in use, so {conflict}");
                return Err(source.build_error(section.offset, cause));
            }
        }
        self.install_sections(document.limiters);
        Ok(())
    }

    pub fn install_sections(&self, sections: BTreeMap<String, LimiterSection>) {
        let previous_entries = self.entries.load();
        let entries = sections.into_iter().map(|(name, section)| {
            let previous = previous_entries.get(&name);
            let has_rate_only_limiter = previous.is_some_and(|previous| {
                previous.is_in_use() && previous.has_rate_only_limiter.load(Ordering::Relaxed)
            });
            let limits = match previous {
                Some(previous) => {
                    previous.limits.store(Arc::new(section.limits));
                    Arc::clone(&previous.limits)
                }
                None => Arc::new(ArcSwap::from_pointee(section.limits)),
            };
            let has_rate_only_limiter = has_rate_only_limiter.into();
            (name, LimiterEntry { limits, options: section.options, has_rate_only_limiter })
        });
        self.entries.store(Arc::new(entries.collect()));
    }

    pub fn has_limiters_in_use(&self) -> bool {
        self.entries.load().values().any(LimiterEntry::is_in_use)
    }
}
