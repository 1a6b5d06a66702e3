//! Releases a request's slots when its response body ends.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http_body::{Body as HttpBody, Frame, SizeHint};
use reqwest::{Body, Response, ResponseBuilderExt};

use crate::http::client::OutgoingRequest;

pub(super) fn release_at_end(response: Response, request: OutgoingRequest) -> Response {
    if !request.holds_slot() {
        return response;
    }
    // reqwest takes a response's URL from a private extension, which only a builder can set.
    let mut url_holder = http::Response::builder().url(response.url().clone());
    let (mut head, inner) = http::Response::<Body>::from(response).into_parts();
    head.extensions.extend(url_holder.extensions_mut().map(std::mem::take).unwrap_or_default());
    if inner.is_end_stream() {
        request.close();
    }
    http::Response::from_parts(head, Body::wrap(PermitBody { inner, request })).into()
}

struct PermitBody {
    inner: Body,
    request: OutgoingRequest,
}

impl HttpBody for PermitBody {
    type Data = <Body as HttpBody>::Data;
    type Error = reqwest::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<reqwest::Result<Frame<Self::Data>>>> {
        self.request.set_reading(true);
        let next = ready!(Pin::new(&mut self.inner).poll_frame(context));
        self.request.set_reading(false);
        if !matches!(next, Some(Ok(_))) || self.inner.is_end_stream() {
            self.request.close();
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

/// A `Settlement` can outlive the body, so the last clone's destructor is not enough.
impl Drop for PermitBody {
    fn drop(&mut self) {
        self.request.close();
    }
}
