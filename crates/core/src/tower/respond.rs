//! The responses to requests that are not forwarded.

use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};

use crate::http::policy::{REJECTION_CONTENT_TYPE, get_rejection};
use crate::{ErrorKind, Verdict};

/// Builds the response to a request that is not forwarded, with a body of type `B`.
pub trait Respond<B> {
    /// The response that reports an error of this kind.
    fn fail(&self, kind: ErrorKind) -> Response<B>;

    /// The response to a refused request.
    fn refuse(&self, _request: &Parts, _verdict: Verdict) -> Response<B> {
        self.fail(ErrorKind::RateLimited)
    }
}

/// Responds with a status and a short text, such as `Too Many Requests`.
#[derive(Clone, Copy, Debug)]
pub struct PlainText;

/// See [`RateLimitLayer::grpc`](super::RateLimitLayer::grpc).
#[derive(Clone, Copy, Debug)]
pub struct Grpc;

/// See [`RateLimitLayer::refusal`](super::RateLimitLayer::refusal).
#[derive(Clone, Copy, Debug)]
pub struct Custom<F>(pub(super) F);

fn build_response<B>(kind: ErrorKind, body: B) -> Response<B> {
    let mut response = Response::new(body);
    *response.status_mut() =
        StatusCode::from_u16(get_rejection(kind).0).expect("rejection statuses are valid");
    response
}

impl<B: From<&'static str>> Respond<B> for PlainText {
    fn fail(&self, kind: ErrorKind) -> Response<B> {
        let mut response = build_response(kind, get_rejection(kind).1.into());
        let content_type = HeaderValue::from_static(REJECTION_CONTENT_TYPE);
        response.headers_mut().insert(CONTENT_TYPE, content_type);
        response
    }
}

impl<B: Default> Respond<B> for Grpc {
    fn fail(&self, kind: ErrorKind) -> Response<B> {
        let (status, message) = get_rejection(kind);
        let code = match status {
            400 => "3",  // INVALID_ARGUMENT
            429 => "8",  // RESOURCE_EXHAUSTED
            503 => "14", // UNAVAILABLE
            _ => "13",   // INTERNAL
        };
        let mut response = Response::default();
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.insert("grpc-status", HeaderValue::from_static(code));
        headers.insert("grpc-message", HeaderValue::from_static(message));
        response
    }
}

impl<B: Default, F: Fn(&Parts, Verdict) -> Response<B>> Respond<B> for Custom<F> {
    fn fail(&self, kind: ErrorKind) -> Response<B> {
        build_response(kind, B::default())
    }

    fn refuse(&self, request: &Parts, verdict: Verdict) -> Response<B> {
        self.0(request, verdict)
    }
}
