//! Monotonic time and Unix time, in microseconds.

mod manual;
mod source;
mod timer;
mod timestamps;
mod tsc;

pub use manual::ManualClock;
pub(crate) use source::Clock;
pub(crate) use timer::Timer;
pub(crate) use timestamps::{Timestamps, to_micros};
pub(crate) use tsc::TscClock;
