//! Stores and the manual clock.

use napi_derive::napi;
use paceline::{ManualClock, Store};

use crate::callbacks::{Callback, CallbackEvent};
use crate::convert::{Result, to_duration, to_js_error, to_system_time, to_unix_ms};
use crate::credentials::request_credentials;
use crate::engine::Engine;

/// A clock that only `advance` moves.
#[napi]
pub struct NativeClock {
    pub(crate) clock: ManualClock,
}

#[napi]
impl NativeClock {
    /// Starts at a Unix time.
    #[napi(constructor, catch_unwind)]
    pub fn new(start_ms: f64) -> Result<Self> {
        Ok(Self { clock: ManualClock::new(to_system_time(start_ms)).map_err(to_js_error)? })
    }

    /// Moves the clock; a negative step goes back.
    #[napi(catch_unwind)]
    pub fn advance(&self, ms: f64) -> Result<()> {
        let step = to_duration(ms.abs());
        if ms < 0.0 { self.clock.step_back(step) } else { self.clock.advance(step) }
            .map_err(to_js_error)
    }

    /// The Unix time in milliseconds.
    #[napi(catch_unwind)]
    pub fn now(&self) -> f64 {
        to_unix_ms(self.clock.now())
    }
}

/// An open store.
#[napi]
pub struct NativeStore {
    pub(crate) store: Store,
}

#[napi]
impl NativeStore {
    /// Checks the URL and the options. It connects later.
    #[napi(constructor, catch_unwind)]
    pub fn new(
        engine: &Engine,
        url: String,
        prefix: Option<String>,
        timeout_ms: Option<f64>,
        clock: Option<&NativeClock>,
        max_bytes: Option<f64>,
        credentials_callback_id: Option<u32>,
    ) -> Result<Self> {
        let mut builder = Store::builder(&url);
        if let Some(prefix) = &prefix {
            builder = builder.prefix(prefix);
        }
        if let Some(ms) = timeout_ms {
            builder = builder.timeout(to_duration(ms));
        }
        if let Some(clock) = clock {
            builder = builder.clock(clock.clock.clone());
        }
        if let Some(bytes) = max_bytes {
            builder = builder.max_bytes(bytes as usize);
        }
        if let Some(id) = credentials_callback_id {
            let callback = Callback::new(&engine.state.callbacks, id);
            builder = builder.credentials(move || {
                let send = |responder| callback.send(CallbackEvent::Credentials(responder));
                Ok(request_credentials(send)?)
            });
        }
        Ok(Self { store: builder.build().map_err(to_js_error)? })
    }

    /// The URL, with no password.
    #[napi(catch_unwind)]
    pub fn get_url(&self) -> String {
        self.store.to_string()
    }

    /// Whether other processes can use it, so that limiters need names.
    #[napi(catch_unwind)]
    pub fn is_shared(&self) -> bool {
        self.store.is_shared()
    }
}
