//! Where usage is kept. Each backend is one directory and one row of `registry.rs`.

pub(crate) mod backend;
mod builder;
mod credentials;
pub(crate) mod cross_backend;
#[cfg(feature = "file")]
mod file;
mod handle;
mod inner;
pub(crate) mod inspector;
pub(crate) mod limit_recorder;
pub(crate) mod memory;
mod namespace;
pub(crate) mod operation;
#[cfg(feature = "bindings")]
pub(crate) mod pool;
#[cfg(feature = "file")]
mod record;
#[cfg(feature = "redis")]
mod redis;
mod registry;
#[cfg(feature = "shm")]
mod shared_memory;
mod transaction;
mod url;
pub(crate) mod wait_queue;

pub use builder::StoreBuilder;
pub use credentials::Credentials;
pub use handle::Store;
pub(crate) use namespace::Namespace;
pub(crate) use registry::DEFAULT_STORE_URL;
