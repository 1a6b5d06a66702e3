//! The tower layer beside tower-governor. Both key by peer address and send their headers.

use std::hint::black_box;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::process::Command;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use axum::Router;
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::{HeaderName, HeaderValue, Request, Response};
use axum::routing::get;
use paceline::tower::RateLimitLayer;
use tower::Service;
use tower::util::MapResponseLayer;
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;

use crate::measure::{Case, measure_alternately};

const PEER: &str = "tower-governor 0.8";
const CLIENT_COUNT: u32 = 10_000;

/// An app with no limiter, with Paceline, and with the peer. Each client gets `burst` requests.
fn build_apps(burst: u32) -> [Router; 3] {
    let bare = Router::new().route("/", get(async || "ok"));
    let paceline = RateLimitLayer::new(format!("1/2m burst {burst}")).unwrap();
    let peer = GovernorConfigBuilder::default()
        .per_second(120)
        .burst_size(burst)
        .use_headers()
        .finish()
        .unwrap();
    [bare.clone(), bare.clone().layer(paceline), bare.layer(GovernorLayer::new(peer))]
        .map(|app| app.with_state(()))
}

fn send_request(app: &mut Router, client: u32) -> u16 {
    let mut request = Request::new(Body::empty());
    let address = Ipv4Addr::from_bits(client.wrapping_mul(0x9e37_79b1));
    request.extensions_mut().insert(ConnectInfo(SocketAddr::from((address, 50_000))));
    match pin!(app.call(request)).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Ok(response)) => black_box(response).status().as_u16(),
        Poll::Pending => unreachable!("nothing in these apps waits"),
    }
}

/// Each call returns the nanoseconds that `app` takes for a request, whose status is `expected`.
fn create_timer(mut app: Router, expected: u16) -> impl FnMut() -> f64 {
    const REQUEST_COUNT: u32 = 100_000;
    (0..CLIENT_COUNT).for_each(|client| assert_eq!(send_request(&mut app, client), 200));
    move || {
        let start = Instant::now();
        assert!(
            (0..REQUEST_COUNT)
                .all(|_| send_request(&mut app, fastrand::u32(..CLIENT_COUNT)) == expected)
        );
        start.elapsed().as_nanos() as f64 / f64::from(REQUEST_COUNT)
    }
}

pub fn measure_added_time() {
    for (label, burst, status) in [("admits", 10_000_000, 200), ("refuses", 1, 429)] {
        let [bare, paceline, peer] = build_apps(burst);
        // The cost in axum of any layer that sets three headers, and so a lower bound.
        let floor = bare.clone().layer(MapResponseLayer::new(add_constant_headers)).with_state(());
        let [bare, floor, paceline, peer] = measure_alternately([
            &mut create_timer(bare, 200),
            &mut create_timer(floor, 200),
            &mut create_timer(paceline, status),
            &mut create_timer(peer, status),
        ]);
        let name = &format!("time added to an axum request, 10k clients, {label}");
        let case = Case { row: "tower", name, unit: "ns", target: Some(1.3) };
        case.print(paceline - bare, Some((PEER, peer - bare)));
        if status == 200 {
            let peer = ("a layer that only sets constant headers", floor - bare);
            Case { target: None, ..case }.print(paceline - bare, Some(peer));
        }
    }
}

fn add_constant_headers(mut response: Response<Body>) -> Response<Body> {
    static NAMES: [HeaderName; 3] = [
        HeaderName::from_static("x-ratelimit-limit"),
        HeaderName::from_static("x-ratelimit-remaining"),
        HeaderName::from_static("x-ratelimit-reset"),
    ];
    for name in &NAMES {
        response.headers_mut().insert(name, HeaderValue::from_static("100"));
    }
    response
}

pub fn measure_throughput() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let [mut bare, mut paceline, mut peer] = build_apps(10_000_000).map(|app| {
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        runtime.spawn(
            axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
                .into_future(),
        );
        let runtime = &runtime;
        move || {
            runtime
                .block_on(runtime.spawn_blocking(move || measure_requests_per_second(address)))
                .unwrap()
        }
    });
    let [bare, paceline, peer] = measure_alternately([&mut bare, &mut paceline, &mut peer]);
    let case = Case { row: "wrk", name: "axum, one thread", unit: "/s", target: None };
    case.print(paceline, Some(("no limiter", bare)));
    case.print(paceline, Some((PEER, peer)));
}

fn measure_requests_per_second(address: SocketAddr) -> f64 {
    let output =
        Command::new("wrk").args(["-t1", "-c32", "-d1s", &format!("http://{address}/")]).output();
    let report = String::from_utf8(output.expect("wrk to be installed").stdout).unwrap();
    assert!(!report.contains("Non-2xx"), "{report}");
    report
        .lines()
        .find_map(|line| line.strip_prefix("Requests/sec:")?.trim().parse().ok())
        .expect(&report)
}
