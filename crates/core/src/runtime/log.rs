//! Log messages go to `tracing` and to a binding's sink.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

/// The severity of a log message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// A recovery or a routine event.
    #[allow(dead_code, reason = "only optional features log at this level")]
    Info,
    /// A failure that needs an operator's attention.
    Warning,
}

type Sink = Box<dyn Fn(Level, &str) + Send + Sync>;

static SINK: OnceLock<Sink> = OnceLock::new();

/// Sends every message to `sink` as well as to `tracing`. Any thread may call the sink.
/// Only the first sink of a process is kept.
#[cfg(feature = "bindings")]
pub fn set_log_sink(sink: impl Fn(Level, &str) + Send + Sync + 'static) {
    SINK.get_or_init(|| Box::new(sink));
}

/// Callers quote user input with `{:?}`, so that it cannot forge a log line.
pub(crate) fn log(level: Level, message: &str) {
    match level {
        Level::Info => tracing::info!(target: "paceline", "{message}"),
        Level::Warning => tracing::warn!(target: "paceline", "{message}"),
    }
    if let Some(sink) = SINK.get() {
        sink(level, message);
    }
}

/// Bounds the rate of a message that every call could log. Lock-free, and so safe across `fork`.
pub(crate) struct LogThrottle {
    max_count: u64,
    interval: Duration,
    /// The interval's start in Unix milliseconds, shifted left by `COUNT_BITS`, plus its count.
    state: AtomicU64,
}

const COUNT_BITS: u32 = 16;

impl LogThrottle {
    pub const fn new(max_count: u16, interval: Duration) -> Self {
        Self { max_count: max_count as u64, interval, state: AtomicU64::new(0) }
    }

    pub fn warn(&self, message: &str) {
        if self.try_count() {
            log(Level::Warning, message);
        }
    }

    /// Counts one message and returns true, unless the current interval has had `max_count`.
    pub fn try_count(&self) -> bool {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let count_message = |state: u64| {
            let (started_at, count) = (state >> COUNT_BITS, state % (1 << COUNT_BITS));
            if Duration::from_millis(now.abs_diff(started_at)) >= self.interval {
                return Some(now << COUNT_BITS | 1);
            }
            (count < self.max_count).then_some(state + 1)
        };
        self.state.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count_message).is_ok()
    }
}
