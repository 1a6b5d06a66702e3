//! Observes how a forwarded request ends, then releases its slots and applies `count`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::body::{Body, Bytes};
use futures_util::FutureExt;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderMap, Method, Response};
use http_body::{Body as HttpBody, Frame, SizeHint};

use super::config::LayerConfig;
use super::request::{Charge, ResolvedRequest};
use crate::http::policy::ResponseOutcome;

/// Applies `outcome` when dropped, so that a panic or a disconnect is also handled.
pub(super) struct OutcomeGuard {
    config: Arc<LayerConfig>,
    resolved: ResolvedRequest,
    charge: Charge,
    method: Method,
    /// Kept only for `is_success`.
    request: Option<Parts>,
    outcome: ResponseOutcome,
}

impl OutcomeGuard {
    pub fn new(
        config: &Arc<LayerConfig>,
        resolved: ResolvedRequest,
        charge: Charge,
        request: &Parts,
    ) -> Box<Self> {
        Box::new(Self {
            config: Arc::clone(config),
            resolved,
            charge,
            method: request.method.clone(),
            request: config.options.is_success.is_some().then(|| request.clone()),
            outcome: ResponseOutcome::Aborted,
        })
    }

    /// Moves the guard into the body of `response`, which drops it at the body's end.
    pub fn attach_to(mut self: Box<Self>, response: Response<Body>) -> Response<Body> {
        let (head, inner) = response.into_parts();
        let outcome = self.classify_response(&head);
        let content_length = head.headers.get(CONTENT_LENGTH);
        let remaining_bytes = content_length.and_then(|value| value.to_str().ok()?.parse().ok());
        // A server does not poll these bodies.
        let is_empty = inner.is_end_stream()
            || remaining_bytes == Some(0)
            || self.method == Method::HEAD
            || matches!(head.status.as_u16(), 100..=199 | 204 | 304);
        if is_empty {
            self.outcome = outcome;
            return Response::from_parts(head, inner);
        }
        let body = ObservedBody { inner, guard: Some(self), outcome, remaining_bytes };
        Response::from_parts(head, Body::new(body))
    }

    fn classify_response(&self, response: &http::response::Parts) -> ResponseOutcome {
        let Some((is_success, request)) =
            self.config.options.is_success.as_ref().zip(self.request.as_ref())
        else {
            if has_grpc_error(&response.headers) {
                return ResponseOutcome::Failure;
            }
            let content_type = response.headers.get(CONTENT_TYPE).and_then(|v| v.to_str().ok());
            let (method, status) = (self.method.as_str(), response.status.as_u16());
            return ResponseOutcome::from_response(method, status, content_type);
        };
        // The handler has run, so a panic here leaves the request charged and its response intact.
        match catch_unwind(AssertUnwindSafe(|| is_success(request, response))) {
            Ok(true) => ResponseOutcome::Success,
            Ok(false) => ResponseOutcome::Failure,
            Err(_) => ResponseOutcome::Ambiguous,
        }
    }
}

impl Drop for OutcomeGuard {
    fn drop(&mut self) {
        let should_refund = self.config.policy.should_refund(self.outcome);
        let items = self.resolved.iter_claims().zip(self.charge.receipts.drain(..));
        for ((limiter, claim), receipt) in items {
            match receipt {
                Some(receipt) if should_refund => limiter.refund_detached(receipt),
                Some(receipt) => {
                    // With the charged limit there is no lookup, so the future is ready.
                    let limit = receipt.limit().cloned().unwrap_or_else(|| limiter.limit());
                    limiter.confirm_charge(&claim.limit(&limit), None).now_or_never();
                }
                None => {}
            }
        }
    }
}

fn has_grpc_error(fields: &HeaderMap) -> bool {
    fields.get("grpc-status").is_some_and(|code| code != "0")
}

/// Drops its guard before it yields the last frame, so that the client's next request comes after
/// the refund.
struct ObservedBody {
    inner: Body,
    guard: Option<Box<OutcomeGuard>>,
    /// The outcome if the body completes.
    outcome: ResponseOutcome,
    /// From `Content-Length`. A server stops polling after that many bytes.
    remaining_bytes: Option<u64>,
}

impl ObservedBody {
    /// The request's outcome, if `frame` is the last.
    fn observe_frame(&mut self, frame: &Frame<Bytes>) -> Option<ResponseOutcome> {
        let Some(data) = frame.data_ref() else {
            let uses_default = self.guard.as_ref()?.request.is_none();
            let has_failed = uses_default && frame.trailers_ref().is_some_and(has_grpc_error);
            return Some(if has_failed { ResponseOutcome::Failure } else { self.outcome });
        };
        self.remaining_bytes =
            self.remaining_bytes.map(|bytes| bytes.saturating_sub(data.len() as u64));
        (self.remaining_bytes == Some(0) || self.inner.is_end_stream()).then_some(self.outcome)
    }
}

impl HttpBody for ObservedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let next = ready!(Pin::new(&mut self.inner).poll_frame(context));
        let outcome = match &next {
            Some(Ok(frame)) => self.observe_frame(frame),
            Some(Err(_)) => Some(ResponseOutcome::Aborted),
            None => Some(self.outcome),
        };
        if let Some(outcome) = outcome
            && let Some(mut guard) = self.guard.take()
        {
            guard.outcome = outcome;
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
