//! Process-level services: clocks, background threads, fork handling and logging.

pub(crate) mod clock;
#[cfg(feature = "bindings")]
pub(crate) mod executor;
pub(crate) mod fork;
pub(crate) mod hint;
pub(crate) mod instance_list;
pub(crate) mod log;
#[cfg(feature = "redis")]
pub(crate) mod reactor;
pub(crate) mod scheduler;
pub(crate) mod sync;
pub(crate) mod thread_pool;
pub(crate) mod waiter;
