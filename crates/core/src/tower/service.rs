//! The tower service and its future.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::BoxError;
use axum::body::{Body, Bytes, HttpBody};
use futures_lite::future::Boxed;
use futures_util::FutureExt;
use http::request::Parts;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::config::{LayerConfig, get_connected_peer};
use super::outcome::OutcomeGuard;
use super::request::{Charge, ResolvedRequest};
use super::respond::{PlainText, Respond};
use super::response::ResponseContext;
use crate::http::policy::HttpAction;
use crate::runtime::log::LogThrottle;
use crate::{Error, Result, Verdict};

/// The service that [`RateLimitLayer`](super::RateLimitLayer) creates.
#[derive(Clone)]
pub struct RateLimit<S, R = PlainText> {
    pub(super) inner: S,
    pub(super) config: Arc<LayerConfig>,
    pub(super) responder: R,
}

impl<S, R, In, Out> Service<Request<In>> for RateLimit<S, R>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send> + Clone + Send + 'static,
    R: Respond<Out> + Clone + Send + 'static,
    In: Send + 'static,
    Out: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, S::Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    #[inline]
    fn call(&mut self, request: Request<In>) -> Self::Future {
        let config = &*self.config;
        if let Some(limiter) = &config.default_limiter
            && !config.is_exempt(request.uri(), request.extensions())
        {
            let peer = get_connected_peer(request.extensions());
            let key = config.resolve_client_key(peer, request.headers());
            let result = limiter.try_acquire_nonblocking(&*key);
            match result.map(|result| result.map(|decision| *decision)) {
                Some(Ok(verdict)) => {
                    let action = config.policy.select_action(verdict, &key);
                    return self.dispatch_request(request, verdict, action, None);
                }
                Some(Err(error)) => return self.dispatch_error(request, &error),
                None => {}
            }
        }
        self.call_slow_path(request)
    }
}

impl<S, R> RateLimit<S, R> {
    /// Runs callbacks, and boxes a future only if one of them or the store has to be awaited.
    #[inline(never)]
    fn call_slow_path<In, Out>(
        &mut self,
        request: Request<In>,
    ) -> ResponseFuture<S::Future, S::Error>
    where
        S: Service<Request<In>, Response = Response<Out>, Future: Send> + Clone + Send + 'static,
        R: Respond<Out> + Clone + Send + 'static,
        In: Send + 'static,
        Out: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let (mut head, body) = request.into_parts();
        let mut resolution = None;
        if !self.config.has_async_callback {
            resolution = ResolvedRequest::resolve(&self.config, &mut head).now_or_never();
        }
        if let Some(Ok(Some(resolved))) = &resolution
            && let Some(charge) = resolved.charge_nonblocking(&self.config)
            && let Some(Ok(Some(resolved))) = resolution.take()
        {
            return self.dispatch_charge(head, body, charge.map(|charge| (resolved, charge)));
        }
        // The clone has not been polled for readiness, so it replaces `self`.
        let mut service = std::mem::replace(self, self.clone());
        let future = Box::pin(async move {
            let resolution = match resolution {
                Some(resolution) => resolution,
                None => ResolvedRequest::resolve(&service.config, &mut head).await,
            };
            let future = match resolution {
                Ok(Some(resolved)) => {
                    let charge = resolved.charge(&service.config).await;
                    service.dispatch_charge(head, body, charge.map(|charge| (resolved, charge)))
                }
                Ok(None) => service.forward_request(Request::from_parts(head, body), None),
                Err(error) => service.dispatch_error(Request::from_parts(head, body), &error),
            };
            future.await
        });
        ResponseFuture { state: State::Deciding { future } }
    }

    fn dispatch_charge<In, Out>(
        &mut self,
        head: Parts,
        body: In,
        result: Result<(ResolvedRequest, Charge)>,
    ) -> ResponseFuture<S::Future, S::Error>
    where
        S: Service<Request<In>, Response = Response<Out>>,
        R: Respond<Out>,
        Out: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let (resolved, charge) = match result {
            Ok(charged) => charged,
            Err(error) => return self.dispatch_error(Request::from_parts(head, body), &error),
        };
        let verdict = charge.verdict;
        let action = self.config.policy.select_action(verdict, resolved.get_first_key());
        let tracks_outcome = matches!(action, HttpAction::Forward { track_outcome: true, .. });
        let guard = (tracks_outcome || charge.permit.is_some())
            .then(|| OutcomeGuard::new(&self.config, resolved, charge, &head));
        self.dispatch_request(Request::from_parts(head, body), verdict, action, guard)
    }

    #[inline]
    fn dispatch_request<In, Out>(
        &mut self,
        mut request: Request<In>,
        verdict: Verdict,
        action: HttpAction,
        outcome_guard: Option<Box<OutcomeGuard>>,
    ) -> ResponseFuture<S::Future, S::Error>
    where
        S: Service<Request<In>, Response = Response<Out>>,
        R: Respond<Out>,
        Out: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let is_stacked = request.extensions_mut().insert(verdict).is_some();
        let headers = self.config.options.headers.clone();
        let create_context =
            |values| ResponseContext { headers, values, is_stacked, outcome_guard };
        if let HttpAction::Forward { headers: values, .. } = action {
            return self.forward_request(request, values.map(create_context));
        }
        let response = self.responder.refuse(&request.into_parts().0, verdict).map(Body::new);
        ResponseFuture::from_response(create_context(verdict.into()).finalize_response(response))
    }

    #[cold]
    fn dispatch_error<In, Out>(
        &mut self,
        request: Request<In>,
        error: &Error,
    ) -> ResponseFuture<S::Future, S::Error>
    where
        S: Service<Request<In>, Response = Response<Out>>,
        R: Respond<Out>,
        Out: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        static ERROR_LOG: LogThrottle = LogThrottle::new(10, Duration::from_secs(60));
        match self.config.policy.select_error_action(error.kind(), &error.to_string()) {
            HttpAction::Forward { .. } => return self.forward_request(request, None),
            // tower has no error handler to propagate to.
            HttpAction::Propagate => ERROR_LOG.warn(&format!("cannot limit a request: {error}")),
            HttpAction::Reject { .. } => {}
        }
        ResponseFuture::from_response(self.responder.fail(error.kind()).map(Body::new))
    }

    #[inline]
    fn forward_request<In>(
        &mut self,
        request: Request<In>,
        context: Option<ResponseContext>,
    ) -> ResponseFuture<S::Future, S::Error>
    where
        S: Service<Request<In>>,
    {
        ResponseFuture { state: State::Forwarded { future: self.inner.call(request), context } }
    }
}

pin_project! {
    /// The response of a [`RateLimit`] service.
    pub struct ResponseFuture<F, E> {
        #[pin]
        state: State<F, E>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<F, E> {
        Forwarded { #[pin] future: F, context: Option<ResponseContext> },
        Rejected { response: Option<Response<Body>> },
        Deciding { future: Boxed<Result<Response<Body>, E>> },
    }
}

impl<F, E> ResponseFuture<F, E> {
    fn from_response(response: Response<Body>) -> Self {
        Self { state: State::Rejected { response: Some(response) } }
    }
}

impl<F, B, E> Future for ResponseFuture<F, E>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Output = Result<Response<Body>, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().state.project() {
            StateProjection::Forwarded { future, context } => {
                let result = ready!(future.poll(task));
                let context = context.take();
                // `Body::new` does not box a body that already is axum's.
                let response = result?.map(Body::new);
                Poll::Ready(Ok(match context {
                    Some(context) => context.finalize_response(response),
                    None => response,
                }))
            }
            StateProjection::Rejected { response } => {
                Poll::Ready(Ok(response.take().expect("polled after completion")))
            }
            StateProjection::Deciding { future } => future.as_mut().poll(task),
        }
    }
}
