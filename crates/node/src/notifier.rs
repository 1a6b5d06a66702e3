//! Wakes a JavaScript event loop from any thread.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use napi::bindgen_prelude::{Function, Object};
use napi::{Env, JsValue, check_status, sys};
use parking_lot::Mutex;

/// A dispatch is scheduled or running, so a notification does not have to schedule one.
const SCHEDULED: u8 = 1;
/// There was a notification since the latest dispatch started.
const NOTIFIED: u8 = 2;

struct ThreadsafeFunction(sys::napi_threadsafe_function);

// SAFETY: Node-API allows calling a thread-safe function from any thread.
unsafe impl Send for ThreadsafeFunction {}

/// Schedules a JavaScript callback on its event loop. By default it does not keep the loop alive.
pub struct LoopNotifier {
    /// `None` once Node has finalized the function, at the end of its environment.
    function: Mutex<Option<ThreadsafeFunction>>,
    flags: AtomicU8,
}

impl LoopNotifier {
    /// `resource` is what `async_hooks` users see. Jest calls its `hasRef` to detect open handles,
    /// which is why this does not use napi's own wrapper: that one passes no resource.
    pub fn new(env: &Env, callback: Function<(), ()>, resource: Object) -> napi::Result<Arc<Self>> {
        let notifier = Arc::new(Self { function: Mutex::new(None), flags: AtomicU8::new(0) });
        let (name, mut function) = (env.create_string("paceline")?, null_mut());
        // SAFETY: the values belong to `env`, and `finalize` takes over the leaked reference.
        check_status!(unsafe {
            sys::napi_create_threadsafe_function(
                env.raw(),
                callback.raw(),
                resource.raw(),
                name.raw(),
                0,
                1,
                Arc::into_raw(Arc::clone(&notifier)).cast_mut().cast(),
                Some(finalize),
                null_mut(),
                None,
                &mut function,
            )
        })?;
        *notifier.function.lock() = Some(ThreadsafeFunction(function));
        notifier.set_keep_alive(env, false);
        Ok(notifier)
    }

    /// Schedules the callback. Does nothing once the environment has closed.
    pub fn notify(&self) {
        if self.flags.fetch_or(SCHEDULED | NOTIFIED, Ordering::AcqRel) & SCHEDULED != 0 {
            return;
        }
        let mut slot = self.function.lock();
        let Some(function) = slot.as_ref() else { return };
        let mode = sys::ThreadsafeFunctionCallMode::nonblocking;
        // SAFETY: `finalize` needs the lock, so the function is not freed during this call.
        let status = unsafe { sys::napi_call_threadsafe_function(function.0, null_mut(), mode) };
        if status == sys::Status::napi_closing {
            *slot = None;
        }
    }

    /// Marks all earlier notifications as handled.
    pub fn start_dispatch(&self) {
        self.flags.swap(SCHEDULED, Ordering::AcqRel);
    }

    /// Returns whether there was a notification during the dispatch. The caller then schedules the
    /// next one: Node would run up to 1,000 in a row with no I/O between them.
    pub fn finish_dispatch(&self) -> bool {
        self.flags.compare_exchange(SCHEDULED, 0, Ordering::AcqRel, Ordering::Acquire).is_err()
    }

    /// Sets whether the event loop of `env`, which created this notifier, stays alive for it.
    pub fn set_keep_alive(&self, env: &Env, keep_alive: bool) {
        let set_reference = match keep_alive {
            true => sys::napi_ref_threadsafe_function,
            false => sys::napi_unref_threadsafe_function,
        };
        if let Some(function) = self.function.lock().as_ref() {
            // SAFETY: `Env` is not `Send`, so this is the loop's thread; the function is not freed.
            unsafe { set_reference(env.raw(), function.0) };
        }
    }
}

unsafe extern "C" fn finalize(_: sys::napi_env, data: *mut c_void, _: *mut c_void) {
    // SAFETY: `data` is the reference that `new` leaked, and Node finalizes once.
    let notifier = unsafe { Arc::from_raw(data.cast::<LoopNotifier>()) };
    *notifier.function.lock() = None;
}
