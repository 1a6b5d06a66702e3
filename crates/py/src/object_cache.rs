//! Reuses objects that only the cache still references, as CPython's `zip` reuses its tuple.
//! Allocating and freeing a `Decision` costs about as much as deciding.

use std::cell::UnsafeCell;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::{PyClass, pyclass::boolean_struct::True};

/// Two objects, because `decision = limiter.try_acquire()` holds the previous one during the call.
pub struct ObjectCache<T>(UnsafeCell<[Option<Py<T>>; 2]>);

// SAFETY: every access takes a `Python` token, and the module declares that it needs the GIL.
unsafe impl<T> Sync for ObjectCache<T> {}

impl<T> Default for ObjectCache<T> {
    fn default() -> Self {
        Self(UnsafeCell::new([None, None]))
    }
}

impl<T: PyClass<Frozen = True> + Sync> ObjectCache<T> {
    /// Returns a cached object that nothing else references, and a pointer to its value. The
    /// pointer is valid for writes until the object is passed to Python or the GIL is released.
    #[inline(always)]
    pub fn find_unused(&self, py: Python<'_>) -> Option<(Py<T>, *mut T)> {
        // SAFETY: the GIL is held, and no Python code runs during this borrow.
        let objects = unsafe { &*self.0.get() };
        // SAFETY: each object is alive.
        let object =
            objects.iter().flatten().find(|it| unsafe { ffi::Py_REFCNT(it.as_ptr()) } == 1)?;
        // The pointer is derived from the object's, since `get` permits only reads.
        let value = object.as_ptr().cast::<T>().with_addr(std::ptr::from_ref(object.get()).addr());
        Some((object.clone_ref(py), value))
    }

    /// Replaces the older object.
    pub fn insert(&self, _py: Python<'_>, object: Py<T>) {
        // SAFETY: as above. The evicted object is dropped after the borrow has ended.
        let _evicted = unsafe {
            let objects = &mut *self.0.get();
            objects.swap(0, 1);
            objects[0].replace(object)
        };
    }
}
