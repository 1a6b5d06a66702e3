//! JavaScript functions with no result and no argument conversion: the cheapest call that Node-API has.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use napi::bindgen_prelude::{FromNapiValue, Function};
use napi::{Env, check_status, sys};

/// An unconverted argument of the current call. It must not be used after the call returns.
#[derive(Clone, Copy)]
pub struct Argument {
    env: sys::napi_env,
    value: sys::napi_value,
}

impl Argument {
    /// Copies a string into `units`, truncated to leave one unit for Node's terminator, and returns
    /// the length. Returns `None` for any other type.
    #[inline(always)]
    pub fn copy_utf16(self, units: &mut [u16]) -> Option<usize> {
        let (start, capacity, mut length) = (units.as_mut_ptr(), units.len(), 0);
        // SAFETY: the value belongs to the running call, and Node writes at most `capacity` units.
        let status = unsafe {
            sys::napi_get_value_string_utf16(self.env, self.value, start, capacity, &mut length)
        };
        (status == sys::Status::napi_ok).then_some(length)
    }
}

/// Creates a function that runs `body`, and drops it when the function is collected.
pub fn create_function(env: &Env, body: impl Fn() + 'static) -> napi::Result<Function<'_, (), ()>> {
    create_function_with_arguments(env, move |[]| body())
}

/// Like [`create_function`], and passes `body` the first `N` arguments.
pub fn create_function_with_arguments<const N: usize, F: Fn([Argument; N]) + 'static>(
    env: &Env,
    body: F,
) -> napi::Result<Function<'_, (), ()>> {
    let (env, data) = (env.raw(), Box::into_raw(Box::new(body)).cast());
    let mut value = null_mut();
    // SAFETY: `data` is an `F`, as both callbacks expect, and only the finalizer frees it.
    unsafe {
        let name = c"paceline".as_ptr();
        check_status!(sys::napi_create_function(
            env,
            name,
            -1,
            Some(invoke_body::<N, F>),
            data,
            &mut value
        ))?;
        let free = Some(drop_body::<F> as _);
        check_status!(sys::napi_add_finalizer(env, value, data, free, null_mut(), null_mut()))?;
        Function::from_napi_value(env, value)
    }
}

unsafe extern "C" fn invoke_body<const N: usize, F: Fn([Argument; N])>(
    env: sys::napi_env,
    info: sys::napi_callback_info,
) -> sys::napi_value {
    let (mut data, mut count, mut values) = (null_mut(), N, [null_mut(); N]);
    // SAFETY: Node passes the `data` of a function that is running, and so not yet collected.
    unsafe {
        sys::napi_get_cb_info(env, info, &mut count, values.as_mut_ptr(), null_mut(), &mut data);
        let (body, arguments) = (&*data.cast::<F>(), values.map(|value| Argument { env, value }));
        if catch_unwind(AssertUnwindSafe(|| body(arguments))).is_err() {
            sys::napi_throw_error(env, null_mut(), c"paceline panicked: see stderr".as_ptr());
        }
    }
    null_mut()
}

unsafe extern "C" fn drop_body<F>(_: sys::napi_env, data: *mut c_void, _: *mut c_void) {
    // SAFETY: Node finalizes once, after the last call.
    let body = unsafe { Box::from_raw(data.cast::<F>()) };
    // The panic hook has already reported a panic, and a finalizer cannot throw.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(body)));
}
