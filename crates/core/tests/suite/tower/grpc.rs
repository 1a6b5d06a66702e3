use axum::http::request::Parts;
use paceline::tower::{Count, RateLimitLayer};
use tonic::Code;
use tonic::transport::server::{TcpConnectInfo, TcpIncoming};
use tonic::transport::{self, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use super::app::Server;
use crate::support::{MEMORY, StoreFixture};

#[test]
fn grpc_errors_count_as_failures_and_a_refusal_is_resource_exhausted() {
    let limiter = StoreFixture::new(MEMORY).limiter("2/hour");
    let layer = RateLimitLayer::from(limiter.clone())
        .grpc()
        .count(Count::Failures)
        .peer(|request: &Parts| request.extensions.get::<TcpConnectInfo>()?.remote_addr());
    let server = Server::spawn(async |listener| {
        let mut server = transport::Server::builder().layer(layer);
        let router = server.add_service(tonic_health::server::health_reporter().1);
        router.serve_with_incoming(TcpIncoming::from(listener)).await.unwrap();
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let endpoint = Endpoint::from_shared(format!("http://{}", server.address)).unwrap();
    let mut client = HealthClient::new(runtime.block_on(endpoint.connect()).unwrap());
    let mut check = |service: &str| {
        runtime.block_on(client.check(HealthCheckRequest { service: service.into() }))
    };

    assert_eq!(check("").unwrap().metadata().get("x-ratelimit-limit").unwrap(), "2");
    assert_eq!([(); 2].map(|()| check("missing").unwrap_err().code()), [Code::NotFound; 2]);
    let refusal = check("").unwrap_err();
    assert_eq!(refusal.code(), Code::ResourceExhausted);
    assert_eq!(refusal.metadata().get("retry-after").unwrap(), "3600");
    assert_eq!(limiter.peek("127.0.0.1").unwrap().used(), 2);
}
