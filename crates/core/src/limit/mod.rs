//! Limits, their rules and their text form.

mod calendar;
mod parse;
#[cfg(feature = "governor")]
mod quota;
mod rule;
mod rule_set;

pub use calendar::CalendarUnit;
#[cfg(any(feature = "bindings", feature = "policy"))]
pub use parse::parse_duration;
pub(crate) use rule::{Kind, MIN_PERMIT_TTL};
pub use rule::{MAX_COUNT, Rule};
pub(crate) use rule_set::MAX_TIME_MICROS;
pub use rule_set::{IntoLimit, Limit};
