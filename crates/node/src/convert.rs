//! Converts errors and times between Rust and JavaScript.

use std::time::{Duration, SystemTime};

use paceline::{Error, ErrorKind};

/// A result whose error is thrown with a stable `code`.
pub type Result<T> = napi::Result<T, &'static str>;

/// Converts a core error to a JavaScript error with a `code`.
pub fn to_js_error(error: Error) -> napi::Error<&'static str> {
    let code = match error.kind() {
        ErrorKind::Config => "PACELINE_CONFIG",
        ErrorKind::Key => "PACELINE_KEY",
        ErrorKind::Cost => "PACELINE_COST",
        ErrorKind::Store => "PACELINE_STORE",
        ErrorKind::RateLimited => "PACELINE_RATE_LIMITED",
    };
    napi::Error::new(code, error)
}

/// Converts to the core's resolution, the microsecond. `Infinity` is the longest duration.
pub fn to_duration(milliseconds: f64) -> Duration {
    match (milliseconds * 1e3).round() as u64 {
        u64::MAX => Duration::MAX,
        micros => Duration::from_micros(micros),
    }
}

/// Converts from Unix milliseconds.
pub fn to_system_time(unix_ms: f64) -> SystemTime {
    SystemTime::UNIX_EPOCH + to_duration(unix_ms)
}

/// Converts to Unix milliseconds.
pub fn to_unix_ms(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as f64 / 1e3
}

/// Converts a timeout, where `Infinity` means none.
pub fn to_timeout(milliseconds: f64) -> Option<Duration> {
    milliseconds.is_finite().then(|| to_duration(milliseconds))
}

/// Converts a wait, rounding up so that a retry is never early.
pub fn to_ms_rounded_up(duration: Duration) -> f64 {
    duration.as_micros().div_ceil(1000) as f64
}
