//! Client keys and response headers, as used by every web adapter.

// Some items are used only by the bindings.
#![cfg_attr(not(feature = "bindings"), allow(dead_code, unused_imports))]

mod address;
#[cfg(any(feature = "bindings", feature = "tower"))]
pub(crate) mod charge;
#[cfg(any(feature = "bindings", feature = "reqwest"))]
pub(crate) mod client;
mod clients;
mod count;
#[cfg(any(feature = "bindings", feature = "tower"))]
pub(crate) mod header_stack;
pub(crate) mod headers;
mod pause;
#[cfg(any(feature = "bindings", feature = "tower"))]
pub(crate) mod policy;
#[cfg(any(feature = "bindings", feature = "tower"))]
pub(crate) mod route_name;
pub(crate) mod upstream;

pub use address::ClientKey;
pub use clients::Clients;
pub use count::Count;
pub use headers::{Draft, FieldValue, Header, Headers};
