//! The tower layer, on real axum and tonic servers.

pub mod app;
mod grpc;
mod vectors;

use std::io::Write;
use std::net::TcpStream;

use app::{Server, build_routes};
use axum::http::request::Parts;
use paceline::http::Clients;
use paceline::tower::{Count, RateLimitLayer, get_client_key};

use crate::support::{MEMORY, StoreFixture, for_each_store, secs, wait_until};

#[test]
fn disconnect_before_the_response_is_a_failure() {
    for (count, expected_used) in [(Count::Successes, 0), (Count::Failures, 1)] {
        let limiter = StoreFixture::new(MEMORY).limiter("5/hour");
        let (drop_signal, handler_dropped) = std::sync::mpsc::channel::<()>();
        let drop_signal = std::sync::Arc::new(std::sync::Mutex::new(Some(drop_signal)));
        let hang = async move || {
            let _drop_signal = drop_signal.lock().unwrap().take();
            std::future::pending::<()>().await;
        };
        let layer = RateLimitLayer::from(limiter.clone()).count(count);
        let server =
            Server::start(build_routes().route("/hang", axum::routing::get(hang)).layer(layer));
        let used = || limiter.peek("127.0.0.1").unwrap().used();
        let mut client = TcpStream::connect(server.address).unwrap();
        client.write_all(b"GET /hang HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
        wait_until("the request is charged", || used() == 1);
        drop(client);
        handler_dropped.recv().unwrap_err();
        // The server has one thread, so by its next response it has finished with the last request.
        assert_eq!(server.get("/status/400", &[]).status(), 400);
        assert_eq!(used(), expected_used * 2);
    }
}

#[test]
fn route_limiter_shares_usage_with_a_limiter_of_the_same_name() {
    for_each_store(|fixture| {
        let layer = RateLimitLayer::per_route("5/hour", fixture.store.clone()).unwrap();
        let server = Server::start(build_routes().layer(layer));
        for path in ["/users/1", "/users/2", "/nowhere/1", "/nowhere/2"] {
            server.get(path, &[]);
        }
        for name in ["GET /users/{id}", "GET *"] {
            let other = fixture.builder("5/hour").name(name).build().unwrap();
            assert_eq!(other.peek("127.0.0.1").unwrap().used(), 2, "{name}");
        }
    });
}

#[test]
fn disconnect_during_the_body_is_a_failure() {
    let layer = RateLimitLayer::new("5/hour").unwrap().count(Count::Successes);
    let limiter = layer.limiter().unwrap().clone();
    let server = Server::start(build_routes().layer(layer));
    let response = server.get("/stream", &[]);
    assert_eq!(limiter.peek("127.0.0.1").unwrap().used(), 1);
    drop(response);
    wait_until("the request is refunded", || limiter.peek("127.0.0.1").unwrap().used() == 0);
}

#[test]
fn success_is_refunded_when_the_server_does_not_poll_the_body_to_its_end() {
    let sized_stream = async || {
        let chunks = futures_lite::stream::once(Ok::<_, std::io::Error>("ok"));
        ([("content-length", "2")], axum::body::Body::from_stream(chunks))
    };
    let layer = RateLimitLayer::new("1/hour").unwrap().count(Count::Failures);
    let routes = build_routes().route("/sized", axum::routing::get(sized_stream));
    let server = Server::start(routes.layer(layer));
    for (method, path) in
        [("GET", "/sized"), ("HEAD", "/stream"), ("GET", "/json/304"), ("GET", "/")]
    {
        assert_ne!(server.send(method, path, &[]).status(), 429, "before {method} {path}");
    }
}

#[test]
fn key_function_can_fall_back_on_the_resolved_client_address() {
    let layer = RateLimitLayer::new("1/hour")
        .unwrap()
        .clients(Clients::new().trust_hops(1))
        .key(|request: &Parts| Some(format!("ip:{}", get_client_key(request)?)));
    let server = Server::start(build_routes().layer(layer.clone()));
    server.get("/", &[("x-forwarded-for", "192.0.2.7".into())]);
    assert_eq!(layer.limiters()[0].peek("ip:192.0.2.7").unwrap().used(), 1);
}

#[test]
#[should_panic(expected = "must start with /")]
fn applying_a_layer_with_invalid_options_panics() {
    let _ = build_routes().layer(RateLimitLayer::new("1/s").unwrap().exempt(["health"]));
}

#[test]
fn concurrent_slot_is_held_until_the_body_ends_or_the_client_disconnects() {
    for_each_store(|fixture| {
        let limiter = fixture.limiter("1 concurrent");
        let server = Server::start(build_routes().layer(RateLimitLayer::from(limiter.clone())));
        assert_eq!(
            ["/", "/error", "/"].map(|path| server.get(path, &[]).status()),
            [200, 500, 200]
        );
        let open_stream = server.get("/stream", &[]);
        assert_eq!([open_stream.status(), server.get("/", &[]).status()], [200, 429]);
        drop(open_stream);
        wait_until("the slot is free", || limiter.peek("127.0.0.1").unwrap().allowed());
    });
}

#[test]
fn block_starts_only_from_kept_charges_of_any_layer_on_the_store() {
    for_each_store(|fixture| {
        let build_limiter =
            || fixture.builder("2/minute").name("login").block_for(secs(3600)).build().unwrap();
        let [first, second] = [(); 2].map(|()| {
            let layer = RateLimitLayer::from(build_limiter()).count(Count::Failures);
            Server::start(build_routes().layer(layer))
        });
        let get_retry_after = || second.get("/", &[]).headers()["retry-after"].clone();
        for _ in 0..2 {
            first.get("/status/401", &[]);
            let in_flight = first.get("/stream", &[]);
            assert_eq!(get_retry_after(), "60");
            drop(in_flight);
            wait_until("the disconnect starts a block", || get_retry_after() == "3600");
            // A reset also removes the kept charges.
            build_limiter().reset("127.0.0.1").unwrap();
        }
    });
}

#[test]
fn inspection_uses_the_limit_that_the_limit_function_returned() {
    let get_limit = |request: &Parts| (request.uri.path() == "/").then_some("7/day");
    let layer = RateLimitLayer::new("2/hour").unwrap().limit(get_limit);
    let limiter = layer.limiter().unwrap().clone();
    limiter.try_acquire("127.0.0.1").unwrap();
    let server = Server::start(build_routes().layer(layer));
    server.get("/", &[]);
    assert_eq!(limiter.peek("127.0.0.1").unwrap().remaining(), 6);
    assert_eq!(limiter.get_usage("127.0.0.1").unwrap().rules[0].limit, 7);
    server.get("/users/1", &[]);
    assert_eq!(limiter.get_usage("127.0.0.1").unwrap().rules[0].limit, 2);
}
