//! Creates and describes limiters. JavaScript holds each by an integer handle.

use napi::Env;
use napi::bindgen_prelude::Object;
use napi_derive::napi;
use paceline::{Builder, Limiter};

use crate::callbacks::{Callback, CallbackEvent};
use crate::convert::{Result, to_duration, to_js_error};
use crate::engine::Engine;
use crate::lookup::LookupDispatcher;
use crate::store::NativeStore;

/// A limiter's options, already checked for their types.
#[napi(object, object_to_js = false)]
pub struct LimiterSettings {
    /// The name under which usage is shared.
    pub name: Option<String>,
    /// Identifies an unnamed limiter among the workers of a pool.
    pub pool_identity: Option<String>,
    /// How long a refused key is blocked.
    pub block_for_ms: Option<f64>,
    /// The policy for store failures.
    pub on_store_error: Option<String>,
    /// Whether to take permits in blocks.
    pub lease: Option<bool>,
    /// How long a looked-up limit is cached.
    pub limit_ttl_ms: Option<f64>,
    /// How long a lookup may take.
    pub limit_timeout_ms: Option<f64>,
    /// How soon the slots of a killed process are freed.
    pub permit_ttl_ms: Option<f64>,
    /// The maximum number of waiters on a key.
    pub max_waiting: Option<f64>,
    /// The callback to call for each refusal.
    pub refusal_callback_id: Option<u32>,
}

/// A limiter's configuration.
#[napi(object, object_from_js = false)]
pub struct LimiterDescription {
    /// The limit's canonical text.
    pub limit: String,
    /// The limiter's name.
    pub name: Option<String>,
    /// The store's URL, with no password.
    pub store: String,
    /// Whether the store responds without the network.
    pub is_local: bool,
    /// Whether the limit has a `concurrent` rule.
    pub has_concurrency_rule: bool,
}

/// This process's counts for one limiter.
#[napi(object, object_from_js = false)]
pub struct LimiterStats {
    /// Calls admitted.
    pub allowed: f64,
    /// Calls refused.
    pub refused: f64,
    /// Calls decided without the store.
    pub degraded: f64,
    /// Calls that failed with a store error.
    pub errors: f64,
    /// Calls that are waiting now.
    pub waiting: f64,
}

/// Builds a limiter and returns its handle. `dispatcher` looks up each key's limit.
#[napi(catch_unwind)]
pub fn create_limiter(
    engine: &Engine,
    owner: Object,
    limit: String,
    settings: LimiterSettings,
    store: Option<&NativeStore>,
    dispatcher: Option<&LookupDispatcher>,
) -> Result<u32> {
    let builder = Limiter::builder(limit).scope(engine.state.scope.clone());
    build_limiter(engine, owner, builder, settings, store, dispatcher)
}

/// Applies the options that are set to `builder`, and returns the new limiter's handle. The limiter
/// lives until `owner` is garbage collected.
pub fn build_limiter(
    engine: &Engine,
    owner: Object,
    mut builder: Builder,
    settings: LimiterSettings,
    store: Option<&NativeStore>,
    dispatcher: Option<&LookupDispatcher>,
) -> Result<u32> {
    if let Some(name) = &settings.name {
        builder = builder.name(name);
    }
    if let Some(identity) = &settings.pool_identity {
        builder = builder.pool_identity(identity);
    }
    if let Some(store) = store {
        builder = builder.store(store.store.clone());
    }
    if let Some(ms) = settings.block_for_ms {
        builder = builder.block_for(to_duration(ms));
    }
    if let Some(policy) = settings.on_store_error {
        builder = builder.on_store_error(policy.parse().map_err(to_js_error)?);
    }
    if let Some(lease) = settings.lease {
        builder = builder.lease(lease);
    }
    if let Some(dispatcher) = dispatcher {
        let handle = engine.state.limiters.borrow().get_next_handle();
        builder = builder.limit_for_with(dispatcher.create_callback(handle));
    }
    if let Some(ms) = settings.limit_ttl_ms {
        builder = builder.limit_ttl(to_duration(ms));
    }
    if let Some(ms) = settings.limit_timeout_ms {
        builder = builder.limit_timeout(to_duration(ms));
    }
    if let Some(ms) = settings.permit_ttl_ms {
        builder = builder.permit_ttl(to_duration(ms));
    }
    if let Some(count) = settings.max_waiting {
        builder = builder.max_waiting(count as usize);
    }
    if let Some(id) = settings.refusal_callback_id {
        let callback = Callback::new(&engine.state.callbacks, id);
        builder = builder.on_refusal(move |key, verdict| {
            callback.send(CallbackEvent::Refusal(key.to_owned(), *verdict));
        });
    }
    let limiter = builder.build().map_err(to_js_error)?;
    Ok(engine.state.limiters.borrow_mut().insert(owner, limiter))
}

/// Shares a limiter among the workers of a pool, unless it has a name, a store or an identity.
#[napi(catch_unwind)]
pub fn set_pool_identity(engine: &Engine, handle: u32, identity: String) {
    engine.state.get_limiter(handle).set_pool_identity(&identity);
}

/// See [`LimiterDescription`].
#[napi(catch_unwind)]
pub fn describe_limiter(engine: &Engine, handle: u32) -> LimiterDescription {
    let limiter = engine.state.get_limiter(handle);
    LimiterDescription {
        limit: limiter.limit().to_string(),
        name: limiter.name().map(str::to_owned),
        store: limiter.store().to_string(),
        is_local: limiter.store().is_local(),
        has_concurrency_rule: limiter.limit().max_concurrent().is_some(),
    }
}

/// See [`LimiterStats`].
#[napi(catch_unwind)]
pub fn get_stats(engine: &Engine, handle: u32) -> LimiterStats {
    let stats = engine.state.get_limiter(handle).stats();
    LimiterStats {
        allowed: stats.allowed as f64,
        refused: stats.refused as f64,
        degraded: stats.degraded as f64,
        errors: stats.errors as f64,
        waiting: stats.waiting as f64,
    }
}

/// The JavaScript objects of all live limiters.
#[napi(catch_unwind)]
pub fn list_limiters<'env>(env: &'env Env, engine: &Engine) -> Vec<Object<'env>> {
    engine.state.limiters.borrow().list_owners(env)
}

/// Evicts a key's cached limit.
#[napi(catch_unwind)]
pub fn refresh(engine: &Engine, handle: u32, key: String) {
    engine.state.get_limiter(handle).refresh(&key);
}
