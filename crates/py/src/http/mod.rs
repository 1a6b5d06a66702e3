//! The native half of the web adapters: the core's HTTP policy, over ASGI and WSGI values.

mod asgi_headers;
mod context;
mod policy;
mod send;

pub use asgi_headers::decode_asgi_headers;
pub use context::RequestContext;
pub use policy::{HttpPolicy, convert_key, format_route_name, normalize_method};
pub use send::SendWithHeaders;
