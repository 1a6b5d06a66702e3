//! Outgoing requests: the upstream's headers, the client policy and the reqwest middleware.

mod client_policy;
mod reqwest_middleware;
mod upstream_headers;
