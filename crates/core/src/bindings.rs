//! The API for Paceline's own language bindings. It is not covered by semantic versioning.

pub use crate::claim::check_cost;
pub use crate::http::charge::{RequestCharge, charge_request, confirm_charges};
pub use crate::http::client::{
    CREDENTIAL_HEADERS, ClientOptions, ClientPolicy, CredentialDigest, OutgoingRequest,
    RequestItem, RequestPlan, digest_credential, format_host_key,
};
pub use crate::http::header_stack::HeaderStack;
pub use crate::http::headers::{FieldValue, HeaderValues};
pub use crate::http::policy::{
    HttpAction, HttpOptions, HttpPolicy, REJECTION_CONTENT_TYPE, ResponseOutcome, get_rejection,
    is_cors_preflight,
};
pub use crate::http::route_name::{format_route_name, normalize_method};
pub use crate::http::upstream::UpstreamResponse;
pub use crate::limit::parse_duration;
pub use crate::runtime::executor::{Executor, SpawnResult, TaskId};
pub use crate::runtime::log::{Level, set_log_sink};
pub use crate::runtime::waiter::with_executor_id;
pub use crate::selector::{join_pool, replace_pool};
pub use crate::store::pool::{
    get_pool_generation, get_pool_id, get_pool_store, remove_ended_pools,
};
