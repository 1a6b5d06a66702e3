//! The state transitions of each rule kind. Each file has a Lua port beside it.
//!
//! The store guarantees that `now` never decreases for a state. A calendar rule is a fixed window
//! whose time is the number of the calendar window.

mod bucket;
pub(crate) mod event_log;
mod sliding;
mod state;
mod window;

pub(crate) use bucket::TokenBucket;
#[cfg(feature = "file")]
pub(crate) use sliding::Debt;
pub(crate) use sliding::{HitGroup, SlidingWindow};
pub(crate) use state::{MAX_DEBT, RuleAction, RuleResult, RuleState};
pub(crate) use window::FixedWindow;

#[cfg(feature = "file")]
pub(crate) use crate::limit::MAX_TIME_MICROS;
