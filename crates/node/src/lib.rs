//! The native addon of the npm package. It converts values; `node/src` is its only caller.

pub mod batch;
pub mod call_buffer;
pub mod callback_request;
pub mod callbacks;
pub mod cli;
pub mod client;
pub mod convert;
pub mod credentials;
pub mod engine;
pub mod event_log;
pub mod http;
pub mod limiter;
pub mod limiter_table;
pub mod log;
pub mod lookup;
pub mod notifier;
pub mod operations;
pub mod permit;
pub mod policy;
pub mod pool;
pub mod raw_function;
pub mod store;
pub mod string_decoder;
pub mod testing;
pub mod usage;

/// The version of the addon. JavaScript loads only the addon of its own version.
#[napi_derive::napi]
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
