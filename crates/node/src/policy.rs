//! Limiters that are read from a file.

use napi::bindgen_prelude::Object;
use napi_derive::napi;
use paceline::{Builder, Policy};

use crate::convert::{Result, to_js_error};
use crate::engine::Engine;
use crate::limiter::{LimiterSettings, build_limiter};
use crate::lookup::LookupDispatcher;
use crate::store::NativeStore;

/// A policy file that is watched for changes.
#[napi]
pub struct NativePolicy {
    policy: Policy,
}

#[napi]
impl NativePolicy {
    /// Reads the file.
    #[napi(constructor, catch_unwind)]
    pub fn new(engine: &Engine, path: String, store: Option<&NativeStore>) -> Result<Self> {
        let store = store.map(|store| store.store.clone());
        let policy =
            Policy::load_with(path, store, engine.state.scope.clone()).map_err(to_js_error)?;
        Ok(Self { policy })
    }

    /// Whether other processes can use the store of the file's limiters.
    #[napi(catch_unwind)]
    pub fn is_shared(&self) -> Result<bool> {
        let Some(name) = self.policy.list_names().pop() else { return Ok(false) };
        let limiter = self.policy.builder(&name).and_then(Builder::build).map_err(to_js_error)?;
        Ok(limiter.store().is_shared())
    }

    /// Builds one of its limiters, with the options that are set, and returns the handle.
    #[napi(catch_unwind)]
    pub fn create_limiter(
        &self,
        engine: &Engine,
        owner: Object,
        name: String,
        settings: LimiterSettings,
        store: Option<&NativeStore>,
        dispatcher: Option<&LookupDispatcher>,
    ) -> Result<u32> {
        let builder = self.policy.builder(&name).map_err(to_js_error)?;
        build_limiter(engine, owner, builder, settings, store, dispatcher)
    }
}
