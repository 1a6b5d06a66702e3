//! The limiter. `fast_path.rs` decides the common call in process memory, and `pipeline.rs` takes
//! every other call through the stages, each of which is a module here.

mod attempt;
mod batch;
mod builder;
mod correction;
mod decide;
mod decision;
#[cfg(any(feature = "bindings", feature = "tower"))]
mod deferred_block;
mod dispatch;
mod failure_policy;
mod fast_path;
mod handle;
mod lease;
mod limit_cache;
mod limit_resolver;
#[cfg(feature = "metrics")]
mod metrics;
mod options;
mod pace;
mod permit;
mod pipeline;
mod receipt;
#[cfg(any(feature = "bindings", feature = "reqwest"))]
mod redate;
mod request;
mod resolve;
mod stats;
mod usage;
mod wait;
mod waiter;

pub use batch::{acquire_all, acquire_all_async, try_acquire_all, try_acquire_all_async};
pub use builder::Builder;
pub use decision::{Decision, Decisions};
pub use handle::{Limiter, list_limiters};
pub use limit_cache::Answer;
#[cfg(feature = "policy")]
pub(crate) use limit_resolver::LimitTable;
#[cfg(feature = "metrics")]
pub use metrics::{export_metrics, record_metrics};
pub use options::OnStoreError;
pub use permit::{
    Permit, PermitPart, acquire_permit_all, acquire_permit_all_async, try_acquire_permit_all,
    try_acquire_permit_all_async,
};
pub use receipt::Receipt;
pub use stats::Stats;
pub use usage::{KeyQuery, RuleUsage, Usage};
