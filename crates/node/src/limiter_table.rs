//! The limiters of one environment, by integer handle.
//!
//! Each entry has a weak reference to its JavaScript owner. Finalizers run only on the event loop,
//! so code that never yields would accumulate limiters; weak references clear during collection.

use std::ptr::null_mut;

use napi::bindgen_prelude::Object;
use napi::{Env, JsValue, sys};
use paceline::Limiter;
use slab::Slab;

/// The native size of a limiter as reported to V8, whose collector sees only the small owner.
const EXTERNAL_BYTES: i64 = 4096;
/// Handles examined per insertion. Above 1, sweeping is faster than growth.
const SWEEP_STEP: usize = 4;

struct Entry {
    limiter: Limiter,
    owner: sys::napi_ref,
}

/// See the module's documentation.
pub struct LimiterTable {
    env: Env,
    entries: Slab<Entry>,
    sweep_index: usize,
}

impl LimiterTable {
    /// Creates an empty table for `env`.
    pub fn new(env: Env) -> Self {
        Self { env, entries: Slab::new(), sweep_index: 0 }
    }

    /// Panics if `handle` was freed, which cannot happen while its owner is alive.
    #[inline(always)]
    pub fn get(&self, handle: u32) -> &Limiter {
        &self.entries[handle as usize].limiter
    }

    /// The handle that the next `insert` returns.
    pub fn get_next_handle(&self) -> u32 {
        self.entries.vacant_key() as u32
    }

    /// Adds `limiter`, which lives until `owner` is collected.
    pub fn insert(&mut self, owner: Object, limiter: Limiter) -> u32 {
        let mut reference = null_mut();
        // SAFETY: `owner` is a live object of this environment.
        let status =
            unsafe { sys::napi_create_reference(self.env.raw(), owner.raw(), 0, &mut reference) };
        assert_eq!(status, sys::Status::napi_ok, "cannot create a reference to a Limiter");
        let handle = self.entries.insert(Entry { limiter, owner: reference }) as u32;
        self.report_external_memory(EXTERNAL_BYTES);
        for _ in 0..SWEEP_STEP {
            self.sweep_index = (self.sweep_index + 1) % self.entries.capacity();
            self.free_if_collected(self.sweep_index);
        }
        handle
    }

    /// Frees every limiter whose owner was collected, and returns how many remain.
    pub fn free_collected(&mut self) -> usize {
        for index in 0..self.entries.capacity() {
            self.free_if_collected(index);
        }
        self.entries.len()
    }

    /// The owners of all live limiters.
    pub fn list_owners<'env>(&self, env: &'env Env) -> Vec<Object<'env>> {
        let owners = self.entries.iter().map(|(_, entry)| self.get_owner(entry));
        let live_owners = owners.filter(|owner| !owner.is_null());
        live_owners.map(|owner| Object::from_raw(env.raw(), owner)).collect()
    }

    /// Returns null if the owner was collected.
    fn get_owner(&self, entry: &Entry) -> sys::napi_value {
        let mut owner = null_mut();
        // SAFETY: the reference is valid for as long as its entry exists.
        let status =
            unsafe { sys::napi_get_reference_value(self.env.raw(), entry.owner, &mut owner) };
        assert_eq!(status, sys::Status::napi_ok, "cannot read the reference to a Limiter");
        owner
    }

    fn free_if_collected(&mut self, index: usize) {
        if self.entries.get(index).is_some_and(|entry| self.get_owner(entry).is_null()) {
            let entry = self.entries.remove(index);
            // SAFETY: the entry is gone, so nothing uses the reference again.
            unsafe { sys::napi_delete_reference(self.env.raw(), entry.owner) };
            self.report_external_memory(-EXTERNAL_BYTES);
        }
    }

    fn report_external_memory(&self, byte_change: i64) {
        // A failure only delays garbage collection.
        let _ = self.env.adjust_external_memory(byte_change);
    }
}
