//! The reqwest middleware, against local servers.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{get, post};
use futures_util::future::join_all;
use paceline::reqwest::{RateLimitMiddleware, Settlement};
use paceline::{ErrorKind, Limiter};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};

use crate::support::{MEMORY, StoreFixture, ms, secs};
use crate::tower::app::{Server, build_routes};

fn build_client(middleware: RateLimitMiddleware) -> ClientWithMiddleware {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    ClientBuilder::new(client).with(middleware).build()
}

#[tokio::test]
async fn strict_upstream_with_random_delay_refuses_no_request() {
    let arrivals = Arc::new(Mutex::new(VecDeque::<Instant>::new()));
    let handler = async move || {
        tokio::time::sleep(ms(fastrand::u64(..=50))).await;
        let mut arrivals = arrivals.lock().unwrap();
        arrivals.retain(|arrived_at| arrived_at.elapsed() < ms(500));
        arrivals.push_back(Instant::now());
        if arrivals.len() > 10 { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK }
    };
    let server = Server::start(Router::new().route("/", get(handler)));
    let client = build_client(RateLimitMiddleware::new("10/500ms").unwrap());
    let responses =
        join_all((0..50).map(|_| client.get(format!("http://{}/", server.address)).send()));
    for response in responses.await {
        assert_eq!(response.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn slot_is_held_until_the_body_ends_fails_or_is_dropped() {
    let server = Server::start(build_routes());
    let middleware = RateLimitMiddleware::new("1 concurrent").unwrap().timeout(secs(0));
    let client = build_client(middleware);
    let send = |path| client.get(format!("http://{}{path}", server.address)).send();

    let open_stream = send("/stream").await.unwrap();
    assert_eq!(open_stream.url().path(), "/stream");
    let Err(reqwest_middleware::Error::Middleware(error)) = send("/").await else { panic!() };
    assert_eq!(error.downcast_ref::<paceline::Error>().unwrap().kind(), ErrorKind::RateLimited);
    let _settlement = open_stream.extensions().get::<Settlement>().cloned();
    drop(open_stream);

    assert!(send("/broken-stream").await.unwrap().text().await.is_err());
    let _empty_and_unread = send("/status/204").await.unwrap();
    assert_eq!(send("/").await.unwrap().text().await.unwrap(), "ok");
    assert_eq!(send("/").await.unwrap().status(), 200);
}

#[tokio::test]
async fn refused_request_is_retried_after_the_pause_and_then_settled() {
    let request_count = Arc::new(AtomicU32::new(0));
    let handler = async move |body: String| match request_count.fetch_add(1, Ordering::Relaxed) {
        0 => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "7")], body),
        _ => (StatusCode::OK, [("x-tokens", "30")], body),
    };
    let server = Server::start(Router::new().route("/", post(handler)));
    let fixture = StoreFixture::new(MEMORY);
    let (tokens, requests) = (fixture.limiter("900/hour"), fixture.limiter("9/hour; 1 concurrent"));
    let middleware = RateLimitMiddleware::from(tokens.clone())
        .also(requests.clone())
        .cost(|_| 100)
        .actual_cost(|response| response.headers().get("x-tokens")?.to_str().ok()?.parse().ok())
        .max_retries(1);
    let request = build_client(middleware).post(format!("http://{}/", server.address));
    let response = request.bearer_auth("token").body("prompt").send().await.unwrap();
    assert_eq!(response.text().await.unwrap(), "prompt");
    let get_used =
        |limiter: &Limiter| limiter.get_usage(server.address.to_string()).unwrap().rules[0].used;
    assert_eq!((fixture.elapsed(), get_used(&tokens), get_used(&requests)), (secs(7), 130, 2));
}
