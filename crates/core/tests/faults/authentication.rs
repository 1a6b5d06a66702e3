//! Passwords, certificates and URL schemes that a running server rejects or accepts.

use paceline::ErrorKind;

use crate::harness::{TimedTestGuard, build_limiter};
use crate::support::secure_server::{Certificates, PASSWORD_IN_URL, SecureRedisServer};
use crate::support::topology::{assign_slots, is_cluster_up};
use crate::support::{RedisServer, TEST_TIMEOUT, assert_error, find_log_lines, secs, wait_until};

#[track_caller]
fn assert_call_fails(url: &str, cause: &str) {
    let limiter = build_limiter(url, "5/day", secs(2));
    let error = limiter.try_acquire("k").unwrap_err();
    let output =
        format!("{error} {error:?} {limiter:?} {} {:?}", limiter.store(), find_log_lines(""));
    assert!(!output.contains("hunter"), "{output}");
    assert_error::<()>(Err(error), ErrorKind::Store, cause);
    assert!(!find_log_lines(cause).is_empty());
}

#[test]
fn authentication_errors_name_their_cause() {
    let (_guard, secure) = (TimedTestGuard::acquire(), SecureRedisServer::start());
    let (server, address) = (&secure.server, secure.server.address());
    assert_call_fails(
        &format!("redis://paceline:hunter3@{address}"),
        "user name or password is wrong",
    );
    assert_call_fails(
        &format!("redis://{address}?user=nobody&password=hunter2"),
        "password is wrong",
    );
    assert_call_fails(&format!("redis://:hunter2@{address}"), "the server has none");
    assert_call_fails(&format!("redis://{address}/99"), "DB index is out of range");
    server.run_command("ACL SETUSER paceline -set -setrange");
    assert_call_fails(&secure.user_url(), "ACL lacks a permission");
    server.run_command("ACL SETUSER paceline -eval");
    assert_call_fails(&secure.unix_url(), "ACL lacks a permission");
    server.run_command("CONFIG SET requirepass hunter4");
    assert_call_fails(&server.url(), "the server requires a password");
    assert!(
        build_limiter(&format!("redis://:hunter4@{address}"), "1/s", TEST_TIMEOUT)
            .peek("k")
            .is_ok()
    );
}

#[test]
fn password_echoed_by_server_is_omitted_from_error() {
    let _guard = TimedTestGuard::acquire();
    let server = RedisServer::start_with(&["--rename-command", "AUTH", "LOGIN"]);
    assert_call_fails(&format!("redis://:hunter2@{}", server.address()), "password");
}

#[test]
fn certificate_errors_name_their_cause() {
    let (_guard, secure, other) =
        (TimedTestGuard::acquire(), SecureRedisServer::start(), Certificates::new());
    let (own, port) = (&secure.certificates, secure.tls_port);
    let (url, ca) = (format!("rediss://127.0.0.1:{port}"), own.path("ca.crt"));
    let untrusted = "the server's certificate is not trusted";
    assert_call_fails(&url, untrusted);
    assert_call_fails(&format!("{url}?{}", other.url_options()), untrusted);
    let misnamed = Certificates::for_host("other.invalid");
    let (_server, misnamed_port) = misnamed.start_server(&[]);
    assert_call_fails(
        &format!("rediss://127.0.0.1:{misnamed_port}?{}", misnamed.url_options()),
        untrusted,
    );
    assert_call_fails(&format!("{url}?ca_file={ca}"), "client certificate");
    let foreign = other.url_options().replace(&other.path("ca.crt"), &ca);
    assert_call_fails(&format!("{url}?{foreign}"), "client certificate");
    assert_call_fails(&format!("redis://127.0.0.1:{port}"), "write rediss://");
    assert_call_fails(
        &format!("rediss://{}?ca_file={ca}", secure.server.address()),
        "write redis://",
    );
}

#[test]
fn renewed_certificates_are_used_without_a_restart() {
    let (guard, secure, expired) =
        (TimedTestGuard::acquire(), SecureRedisServer::start(), Certificates::new());
    let url = format!("rediss://127.0.0.1:{}?{}", secure.tls_port, expired.url_options());
    let limiter = build_limiter(&url, "5/day", TEST_TIMEOUT);
    assert_error(limiter.try_acquire("k"), ErrorKind::Store, "certificate");
    for name in ["ca.crt", "client.crt", "client.key"] {
        std::fs::copy(secure.certificates.path(name), expired.path(name)).unwrap();
    }
    guard.assert_recovers(&limiter);
}

#[test]
fn database_number_selects_database() {
    let (_guard, secure) = (TimedTestGuard::acquire(), SecureRedisServer::start());
    for url in [secure.tls_url(), secure.unix_url(), secure.user_url()] {
        build_limiter(&url, "5/day", TEST_TIMEOUT).try_acquire("k").unwrap();
    }
    // The key's usage, and the recorded limit.
    for database in ["db0", "db2", "db3"] {
        assert!(secure.server.get_info(database).starts_with("keys=2,"));
    }
}

#[test]
fn tls_cluster_requires_cluster_scheme() {
    let (_guard, certificates) = (TimedTestGuard::acquire(), Certificates::new());
    let options = ["--cluster-enabled", "yes", "--tls-cluster", "yes"];
    let nodes = [(); 2].map(|()| certificates.start_server(&options));
    let url =
        |scheme| format!("{scheme}://127.0.0.1:{}?{}", nodes[0].1, certificates.url_options());
    assert_call_fails(&url("rediss+cluster"), "no slots assigned");
    nodes.iter().enumerate().for_each(|(index, (node, _))| assign_slots(node, index, 2));
    nodes[0].0.run_command(&format!("CLUSTER MEET 127.0.0.1 {}", nodes[1].1));
    wait_until("the cluster has formed", || nodes.iter().all(|(node, _)| is_cluster_up(node)));
    let limiter = build_limiter(&url("rediss+cluster"), "5/day", TEST_TIMEOUT);
    assert!((0..20).all(|key| limiter.try_acquire(key).unwrap().used() == 1));
    assert!(nodes.iter().all(|(node, _)| node.count_usage_keys() > 0));

    let mistaken = build_limiter(&url("rediss"), "5/day", TEST_TIMEOUT);
    let all_keys = (0..20).try_for_each(|key| mistaken.try_acquire(key).map(drop));
    assert_error(all_keys, ErrorKind::Store, "write redis+cluster://");
}

#[test]
fn wrong_deployment_mode_error_names_correct_scheme() {
    let (_guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    let sentinel = RedisServer::start_with(&["--sentinel"]);
    assert_call_fails(&format!("redis+cluster://{}", server.address()), "not part of a cluster");
    assert_call_fails(&format!("redis+sentinel://{}/main", server.address()), "not a Sentinel");
    assert_call_fails(&sentinel.url(), "write redis+sentinel://");
    let url = format!("redis+sentinel://{}", sentinel.address());
    assert_call_fails(&format!("{url}/typo"), "no master of that name");
    sentinel.run_command("ACL SETUSER default >hunter2");
    assert_call_fails(&format!("{url}/main"), "sentinel_password");
    assert_call_fails(
        &format!("{url}/main?sentinel_password={PASSWORD_IN_URL}"),
        "password is wrong",
    );
}

#[test]
fn maxclients_error_is_reported() {
    let (_guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    let mut only = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
    redis::cmd("CONFIG").arg(&["SET", "maxclients", "1"]).exec(&mut only).unwrap();
    assert_call_fails(&server.url(), "clients");
}
