//! Process-wide lists of live objects, which do not keep them alive.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use super::fork::{ForkStage, register_fork_hook};
use super::sync::lock;

/// Held while any list is locked, and across `fork`.
static INSTANCES: Mutex<()> = Mutex::new(());

pub(crate) fn lock_instances() -> MutexGuard<'static, ()> {
    register_fork_hook(ForkStage::Limiters, || Box::new(lock(&INSTANCES)));
    lock(&INSTANCES)
}

pub(crate) struct InstanceList<T>(Mutex<Vec<Weak<T>>>);

impl<T> InstanceList<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn insert(&self, instance: &Arc<T>) {
        let _fork_guard = lock_instances();
        let mut instances = lock(&self.0);
        if instances.len() == instances.capacity() {
            instances.retain(|instance| instance.strong_count() > 0);
            // Pruning again only after as many insertions keeps the cost constant.
            let live_count = instances.len();
            instances.shrink_to(live_count * 2);
            instances.reserve(live_count + 1);
        }
        instances.push(Arc::downgrade(instance));
    }

    /// In order of insertion.
    pub fn list_live(&self) -> Vec<Arc<T>> {
        let _fork_guard = lock_instances();
        lock(&self.0).iter().filter_map(Weak::upgrade).collect()
    }
}
