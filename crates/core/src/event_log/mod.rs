//! Exact limits on things that have ids.

mod builder;
mod event;
mod handle;

pub use builder::EventLogBuilder;
pub use event::{Added, Event, NewEvent};
pub use handle::EventLog;
