//! A fast rate limiter that never admits more than the limit.
//!
//! ```
//! let limiter = paceline::Limiter::new("2/minute")?;
//! assert!(limiter.try_acquire("alice")?.allowed());
//! assert!(limiter.try_acquire("alice")?.allowed());
//! assert!(!limiter.try_acquire("alice")?.allowed());
//! # Ok::<(), paceline::Error>(())
//! ```

mod algorithm;
#[cfg(feature = "bindings")]
#[doc(hidden)]
pub mod bindings;
mod claim;
mod error;
mod event_log;
pub mod http;
#[doc(hidden)]
pub mod inspection;
mod key;
mod limit;
mod limiter;
#[cfg(feature = "policy")]
mod policy;
#[cfg(feature = "reqwest")]
pub mod reqwest;
mod runtime;
mod selector;
mod store;
pub mod testing;
#[cfg(feature = "tower")]
pub mod tower;
mod verdict;

pub use claim::{Claim, KeyText};
pub use error::{Error, ErrorKind, Result};
pub use event_log::{Added, Event, EventLog, EventLogBuilder, NewEvent};
pub use key::MAX_KEY_BYTES;
pub use limit::{CalendarUnit, IntoLimit, Limit, MAX_COUNT, Rule};
pub use limiter::{
    Answer, Builder, Decision, Decisions, KeyQuery, Limiter, OnStoreError, Permit, PermitPart,
    Receipt, RuleUsage, Stats, Usage, acquire_all, acquire_all_async, acquire_permit_all,
    acquire_permit_all_async, list_limiters, try_acquire_all, try_acquire_all_async,
    try_acquire_permit_all, try_acquire_permit_all_async,
};
#[cfg(feature = "metrics")]
pub use limiter::{export_metrics, record_metrics};
#[cfg(feature = "policy")]
pub use policy::Policy;
pub use runtime::clock::ManualClock;
pub use store::{Credentials, Store, StoreBuilder};
pub use verdict::Verdict;

/// Runs the manual's Rust examples as doctests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../../README.md")]
    struct Readme;
    #[doc = include_str!("../../../docs/http.md")]
    struct Http;
    #[doc = include_str!("../../../docs/limits.md")]
    struct Limits;
    #[doc = include_str!("../../../docs/outgoing.md")]
    struct Outgoing;
    #[doc = include_str!("../../../docs/policy.md")]
    struct Policy;
    #[doc = include_str!("../../../docs/rust.md")]
    struct Rust;
    #[doc = include_str!("../../../docs/testing.md")]
    struct Testing;
    #[doc = include_str!("../../../docs/waiting.md")]
    struct Waiting;
}
