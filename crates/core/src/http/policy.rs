//! The rules that map a decision to a response, for every web adapter. This module does no I/O.

use std::fmt;
use std::time::Duration;

use super::Count;
use super::headers::HeaderValues;
use crate::error::quote_truncated;
use crate::runtime::log::{Level, LogThrottle, log};
use crate::{Error, ErrorKind, Result};

/// The `Content-Type` of the bodies that [`get_rejection`] returns.
pub const REJECTION_CONTENT_TYPE: &str = "text/plain; charset=utf-8";

const MAX_LOGS_PER_INTERVAL: u16 = 10;
const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// The adapter options that an [`HttpPolicy`] applies.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct HttpOptions {
    /// Whole paths that are not limited.
    pub exempt: Vec<String>,
    /// Which requests stay charged.
    pub count: Count,
    /// Whether the user gave `is_success`.
    pub has_success_predicate: bool,
    /// Whether every request is forwarded, whatever the decision.
    pub dry_run: bool,
}

/// What an adapter does with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HttpAction {
    /// Call the application.
    Forward {
        /// The values of the response's headers. `None` after an error in a dry run.
        headers: Option<HeaderValues>,
        /// Whether the request's [`ResponseOutcome`] determines a refund.
        track_outcome: bool,
    },
    /// Respond without calling the application.
    Reject {
        /// The response's status.
        status: u16,
        /// The response's body, of type [`REJECTION_CONTENT_TYPE`].
        body: &'static str,
        /// The values of the response's headers. `None` unless the limit refused the request.
        headers: Option<HeaderValues>,
    },
    /// Pass the error to the framework, which responds with 500.
    Propagate,
}

/// How a forwarded request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResponseOutcome {
    /// The response was complete and reports success.
    Success,
    /// The response was complete and reports an error.
    Failure,
    /// The status is below 400, but a rejected form submission gets the same response.
    Ambiguous,
    /// The handler raised, the body failed, or the client disconnected.
    Aborted,
}

impl ResponseOutcome {
    /// The outcome of a complete response, when the user gave no `is_success`.
    pub fn from_response(method: &str, status: u16, content_type: Option<&str>) -> Self {
        if status >= 400 {
            return Self::Failure;
        }
        // Method overrides turn a form's POST into other methods, so only safe ones are excluded.
        let is_submission = !matches!(method, "GET" | "HEAD" | "OPTIONS");
        if is_submission && (status >= 300 || content_type.is_some_and(is_html)) {
            return Self::Ambiguous;
        }
        Self::Success
    }
}

/// Matches `text/html`, `application/xhtml+xml` and `text/vnd.turbo-stream.html`.
fn is_html(content_type: &str) -> bool {
    let media_type = content_type.split(';').next().unwrap_or_default();
    media_type.as_bytes().windows(4).any(|window| window.eq_ignore_ascii_case(b"html"))
}

/// One adapter's validated [`HttpOptions`].
pub struct HttpPolicy {
    options: HttpOptions,
    refusal_log: LogThrottle,
    error_log: LogThrottle,
}

impl HttpPolicy {
    /// Validates `options`.
    pub fn new(mut options: HttpOptions) -> Result<Self> {
        let is_valid = |path: &&String| path.starts_with('/') && !path.contains('?');
        if let Some(path) = options.exempt.iter().find(|path| !is_valid(path)) {
            return Err(Error::config(format!(
                "an exempt path must start with / and have no query, got {}",
                quote_truncated(path)
            )));
        }
        if options.has_success_predicate && options.count == Count::All {
            return Err(Error::config(
                r#"is_success applies only with count "failures" or "successes", got count "all""#,
            ));
        }
        options.exempt.sort_unstable();
        let create_throttle = || LogThrottle::new(MAX_LOGS_PER_INTERVAL, LOG_INTERVAL);
        Ok(Self { options, refusal_log: create_throttle(), error_log: create_throttle() })
    }

    /// The options that the policy was created with.
    #[inline]
    pub fn options(&self) -> &HttpOptions {
        &self.options
    }

    /// Whether a request for `path` is not limited. A query string is ignored.
    #[inline]
    pub fn is_exempt(&self, path: &str) -> bool {
        let exempt = &self.options.exempt;
        !exempt.is_empty() && {
            let path = path.split('?').next().unwrap_or_default();
            exempt.binary_search_by(|candidate| candidate.as_str().cmp(path)).is_ok()
        }
    }

    /// The action for a decision. `key` is used only to log a dry run's refusal.
    #[inline]
    pub fn select_action(&self, values: impl Into<HeaderValues>, key: &str) -> HttpAction {
        let values = values.into();
        if !values.is_refusal() {
            let track_outcome = self.options.count != Count::All;
            return HttpAction::Forward { headers: Some(values), track_outcome };
        }
        if self.options.dry_run {
            self.log_dry_run_refusal(&values, key);
            let headers = Some(HeaderValues { retry_after_micros: 0, ..values });
            return HttpAction::Forward { headers, track_outcome: false };
        }
        let (status, body) = get_rejection(ErrorKind::RateLimited);
        HttpAction::Reject { status, body, headers: Some(values) }
    }

    /// The action when there is no decision. A user callback's exception is [`ErrorKind::Config`].
    #[cold]
    pub fn select_error_action(&self, kind: ErrorKind, message: &str) -> HttpAction {
        let (status, body) = get_rejection(kind);
        if self.options.dry_run {
            if self.error_log.try_count() {
                let level = if status == 400 { Level::Info } else { Level::Warning };
                log(level, &format!("dry run: would respond with {status}: {message:?}"));
            }
            return HttpAction::Forward { headers: None, track_outcome: false };
        }
        match status {
            500 => HttpAction::Propagate,
            _ => HttpAction::Reject { status, body, headers: None },
        }
    }

    /// Whether the charge of a request that ended with `outcome` is refunded.
    pub fn should_refund(&self, outcome: ResponseOutcome) -> bool {
        match self.options.count {
            Count::All => false,
            Count::Failures => outcome == ResponseOutcome::Success,
            Count::Successes => {
                matches!(outcome, ResponseOutcome::Failure | ResponseOutcome::Aborted)
            }
        }
    }

    #[cold]
    fn log_dry_run_refusal(&self, values: &HeaderValues, key: &str) {
        if self.refusal_log.try_count() {
            let (key, limit) = (quote_truncated(key), values.limit);
            log(Level::Info, &format!("dry run: would refuse key {key} at limit {limit}"));
        }
    }
}

impl fmt::Debug for HttpPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HttpPolicy").field(&self.options).finish()
    }
}

/// The status and body that report an error of this kind. The body never includes the cause.
pub fn get_rejection(kind: ErrorKind) -> (u16, &'static str) {
    match kind {
        ErrorKind::RateLimited => (429, "Too Many Requests"),
        ErrorKind::Key => (400, "The rate limit key is missing or invalid"),
        ErrorKind::Store => (503, "Service Unavailable"),
        _ => (500, "Internal Server Error"),
    }
}

/// Whether a request is a CORS preflight. `has_header` receives lower-case names.
///
/// A preflight carries no credentials, so it is charged to the client's address when the key
/// function returns nothing.
pub fn is_cors_preflight(method: &str, has_header: impl FnMut(&'static str) -> bool) -> bool {
    method == "OPTIONS" && ["origin", "access-control-request-method"].into_iter().all(has_header)
}
