//! The app that the HTTP cases describe, and a client for it.

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::body::Body;
use axum::extract::Path;
use axum::http::{Request, Response, StatusCode};
use axum::routing::{any, get};
use axum::{Extension, Router};
use futures_channel::oneshot;
use futures_lite::{FutureExt, StreamExt, stream};
use paceline::Verdict;
use tower_http::catch_panic::CatchPanicLayer;

use crate::support::{TEST_TIMEOUT, ms};

pub fn build_routes() -> Router {
    let status = async |Path(code)| StatusCode::from_u16(code).unwrap();
    let slow = async move |code| (tokio::time::sleep(ms(200)).await, status(code).await).1;
    let endless = || stream::once(Ok::<_, Infallible>("first\n")).chain(stream::pending());
    let broken = || {
        let failure = async { (tokio::time::sleep(ms(100)).await, Err("the body failed")).1 };
        stream::once(Ok("first\n")).chain(stream::once_future(failure))
    };
    let with_type = |content_type: &'static str| {
        any(async move |code| (status(code).await, [("content-type", content_type)], "{}"))
    };
    let decision = async |Extension::<Verdict>(verdict)| verdict.remaining().to_string();
    Router::new()
        .route("/html/{code}", with_type("text/html"))
        .route("/json/{code}", with_type("application/json"))
        .route("/decision", get(decision))
        .route("/broken-stream", get(async move || Body::from_stream(broken())))
        .route("/", get(async || "ok"))
        .route("/users/{id}", get(async || "ok"))
        .route("/status/{code}", get(status))
        .route("/slow/{code}", get(slow))
        .route("/error", get(async || -> () { panic!("a handler failed") }))
        .route("/stream", get(async move || Body::from_stream(endless())))
}

/// Serves on one thread until dropped.
pub struct Server {
    pub address: SocketAddr,
    _stop: oneshot::Sender<()>,
}

impl Server {
    pub fn start(app: Router) -> Self {
        let app =
            app.layer(CatchPanicLayer::new()).into_make_service_with_connect_info::<SocketAddr>();
        Self::spawn(async |listener| axum::serve(listener, app).await.unwrap())
    }

    pub fn spawn(serve: impl AsyncFnOnce(tokio::net::TcpListener) + Send + 'static) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (address, (_stop, stopped)) = (listener.local_addr().unwrap(), oneshot::channel());
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let server =
                async { serve(tokio::net::TcpListener::from_std(listener).unwrap()).await };
            runtime.unwrap().block_on(server.or(async { stopped.await.unwrap_or(()) }))
        });
        Self { address, _stop }
    }

    pub fn get(&self, path: &str, headers: &[(&str, String)]) -> Response<ureq::Body> {
        self.send("GET", path, headers)
    }

    pub fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, String)],
    ) -> Response<ureq::Body> {
        let request =
            Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
        let config = ureq::config::Config::builder()
            .proxy(None)
            .http_status_as_error(false)
            .max_redirects(0);
        let agent = config.timeout_global(Some(TEST_TIMEOUT)).build().new_agent();
        agent.run(request.body("").unwrap()).unwrap()
    }
}
