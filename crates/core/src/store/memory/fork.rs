//! Holds the lock of every shard across `fork`, so that a child inherits consistent tables and no
//! lock that belongs to a thread it does not have.

use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use super::keyspace::{KEYSPACES, MemoryKeyspace};
use super::shard::Shard;
use crate::runtime::sync::lock;

/// Fields are dropped in order, so each guard is dropped before the keyspace that owns its mutex.
struct ForkGuards {
    _shards: Vec<MutexGuard<'static, Shard>>,
    _registry: MutexGuard<'static, Vec<Weak<MemoryKeyspace>>>,
    _keyspaces: Vec<Arc<MemoryKeyspace>>,
}

pub(super) fn lock_all_shards() -> Box<dyn Any> {
    let registry = lock(&KEYSPACES);
    let keyspaces: Vec<_> = registry.iter().filter_map(Weak::upgrade).collect();
    let shards = keyspaces.iter().flat_map(|keyspace| keyspace.iter_shards());
    let mut shards: Vec<*const Mutex<Shard>> = shards.map(std::ptr::from_ref).collect();
    // Address order is also the lock order of calls with several items.
    shards.sort_unstable();
    // SAFETY: a shard lives as long as its keyspace, which `ForkGuards` drops after the guard.
    let shards = shards.into_iter().map(|shard| lock(unsafe { &*shard })).collect();
    Box::new(ForkGuards { _shards: shards, _registry: registry, _keyspaces: keyspaces })
}
