//! Watches the core's I/O descriptor on Node's own event loop, through libuv.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::null_mut;
use std::rc::Rc;

use napi::bindgen_prelude::Function;
use napi::{Env, JsValue, check_status, sys};

const UV_POLL: c_int = 8;
const UV_READABLE: c_int = 1;

type Handle = *mut c_void;
type PollCallback = unsafe extern "C" fn(Handle, c_int, c_int);

unsafe extern "C" {
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

/// Resolved at run time, so that the addon also loads in a runtime that has no libuv.
struct Libuv {
    handle_size: unsafe extern "C" fn(c_int) -> usize,
    poll_init: unsafe extern "C" fn(*mut sys::uv_loop_s, Handle, c_int) -> c_int,
    poll_start: unsafe extern "C" fn(Handle, c_int, PollCallback) -> c_int,
    poll_stop: unsafe extern "C" fn(Handle) -> c_int,
    unref: unsafe extern "C" fn(Handle),
    close: unsafe extern "C" fn(Handle, unsafe extern "C" fn(Handle)),
}

impl Libuv {
    fn load() -> Option<Self> {
        /// `F` must be the function pointer type of `name`.
        unsafe fn find_symbol<F>(name: &CStr) -> Option<F> {
            // SAFETY: a null library is `RTLD_DEFAULT` on Linux.
            let address = unsafe { dlsym(null_mut(), name.as_ptr()) };
            // SAFETY: the caller guarantees the type.
            (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
        }
        // SAFETY: the fields have the signatures that libuv 1.x declares.
        unsafe {
            Some(Self {
                handle_size: find_symbol(c"uv_handle_size")?,
                poll_init: find_symbol(c"uv_poll_init")?,
                poll_start: find_symbol(c"uv_poll_start")?,
                poll_stop: find_symbol(c"uv_poll_stop")?,
                unref: find_symbol(c"uv_unref")?,
                close: find_symbol(c"uv_close")?,
            })
        }
    }
}

/// Calls a JavaScript function while a descriptor is readable. It does not keep the loop alive.
pub struct IoWatcher {
    env: sys::napi_env,
    callback: sys::napi_ref,
    libuv: Libuv,
    /// The memory of a `uv_poll_t`, whose first word is its `data` field.
    handle: Box<[Cell<usize>]>,
    /// Set once `handle` is initialized. It is a duplicate, because a loop allows one watcher for a
    /// descriptor and Jest creates an engine for each test file.
    descriptor: Cell<Option<OwnedFd>>,
    is_watching: Cell<bool>,
    /// Set once the environment has started to close.
    cleanup_hook: Cell<Option<sys::napi_async_cleanup_hook_handle>>,
}

impl IoWatcher {
    /// Returns `None` if the runtime does not export libuv.
    pub fn new(env: &Env, callback: &Function<(), ()>) -> napi::Result<Option<Rc<Self>>> {
        let Some(libuv) = Libuv::load() else { return Ok(None) };
        let mut reference = null_mut();
        // SAFETY: `callback` belongs to `env`, which frees the reference when it closes.
        check_status!(unsafe {
            sys::napi_create_reference(env.raw(), callback.raw(), 1, &mut reference)
        })?;
        // SAFETY: `UV_POLL` is a valid handle type.
        let word_count = unsafe { (libuv.handle_size)(UV_POLL) }.div_ceil(size_of::<usize>());
        Ok(Some(Rc::new(Self {
            env: env.raw(),
            callback: reference,
            libuv,
            handle: vec![Cell::new(0); word_count].into(),
            descriptor: Cell::new(None),
            is_watching: Cell::new(false),
            cleanup_hook: Cell::new(None),
        })))
    }

    fn get_handle(&self) -> Handle {
        self.handle.as_ptr().cast_mut().cast()
    }

    /// Watches `descriptor`, which is the same on every call, or stops watching. If libuv fails,
    /// the core's thread still reads the replies on its ticks, and the next call retries.
    #[inline]
    pub fn set_descriptor(self: &Rc<Self>, descriptor: Option<i32>) {
        if descriptor.is_some() == self.is_watching.get() || self.cleanup_hook.get().is_some() {
            return;
        }
        // SAFETY: this is the loop's thread, and the handle is initialized and not closed.
        let is_watching = unsafe {
            match descriptor {
                Some(descriptor) => {
                    self.initialize_handle(descriptor).is_some()
                        && (self.libuv.poll_start)(self.get_handle(), UV_READABLE, handle_readable)
                            == 0
                }
                None => (self.libuv.poll_stop)(self.get_handle()) != 0,
            }
        };
        self.is_watching.set(is_watching);
    }

    fn initialize_handle(self: &Rc<Self>, descriptor: i32) -> Option<()> {
        if self.handle[0].get() != 0 {
            return Some(());
        }
        // SAFETY: the core never closes its descriptor.
        let duplicate = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned().ok()?;
        let mut event_loop = null_mut();
        // SAFETY: this is the loop's thread. The reference that is leaked here keeps the handle's
        // memory alive until `free_watcher`.
        unsafe {
            check_status!(sys::napi_get_uv_event_loop(self.env, &mut event_loop)).ok()?;
            if (self.libuv.poll_init)(event_loop, self.get_handle(), duplicate.as_raw_fd()) != 0 {
                return None;
            }
            let watcher = Rc::into_raw(Rc::clone(self)).cast_mut();
            self.handle[0].set(watcher.expose_provenance());
            (self.libuv.unref)(self.get_handle());
            sys::napi_add_async_cleanup_hook(
                self.env,
                Some(close_handle),
                watcher.cast(),
                null_mut(),
            );
        }
        self.descriptor.set(Some(duplicate));
        Some(())
    }
}

unsafe extern "C" fn handle_readable(handle: Handle, _status: c_int, _events: c_int) {
    let (mut scope, mut receiver, mut function, mut error) =
        (null_mut(), null_mut(), null_mut(), null_mut());
    // SAFETY: the handle's `data` is its live watcher, and libuv calls this on the loop's thread.
    unsafe {
        let IoWatcher { env, callback, .. } = **handle.cast::<*const IoWatcher>();
        sys::napi_open_handle_scope(env, &mut scope);
        sys::napi_get_global(env, &mut receiver);
        sys::napi_get_reference_value(env, callback, &mut function);
        // Unlike `napi_call_function`, this then runs the promise continuations.
        let status =
            sys::napi_make_callback(env, null_mut(), receiver, function, 0, null_mut(), null_mut());
        let mut has_exception = false;
        if status != sys::Status::napi_ok {
            sys::napi_is_exception_pending(env, &mut has_exception);
        }
        if has_exception {
            sys::napi_get_and_clear_last_exception(env, &mut error);
            sys::napi_fatal_exception(env, error);
        }
        sys::napi_close_handle_scope(env, scope);
    }
}

/// The hook is asynchronous so that a worker's loop runs until libuv has released the handle.
unsafe extern "C" fn close_handle(hook: sys::napi_async_cleanup_hook_handle, data: *mut c_void) {
    // SAFETY: `data` is the leaked watcher, whose handle is initialized. Node calls this once.
    unsafe {
        let watcher = &*data.cast::<IoWatcher>();
        watcher.cleanup_hook.set(Some(hook));
        (watcher.libuv.close)(watcher.get_handle(), free_watcher);
    }
}

unsafe extern "C" fn free_watcher(handle: Handle) {
    // SAFETY: the handle's `data` is the reference that `initialize_handle` leaked.
    unsafe {
        let watcher = Rc::from_raw(*handle.cast::<*const IoWatcher>());
        drop(watcher.descriptor.take());
        watcher.cleanup_hook.get().map(|hook| sys::napi_remove_async_cleanup_hook(hook));
    }
}
