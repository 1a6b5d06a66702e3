//! The policy for outgoing requests, which every client adapter uses.

mod credential;
mod options;
mod policy;
mod request;

pub use credential::{CREDENTIAL_HEADERS, CredentialDigest, digest_credential, format_host_key};
pub use options::ClientOptions;
pub use policy::{ClientPolicy, RequestItem, RequestPlan};
pub use request::OutgoingRequest;
