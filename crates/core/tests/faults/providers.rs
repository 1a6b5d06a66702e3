//! The URLs, certificates and expiring passwords that hosting providers hand out.

use std::error::Error as _;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use paceline::{Credentials, ErrorKind, Limiter, Store};
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

use crate::harness::{TimedTestGuard, build_limiter};
use crate::support::secure_server::{
    Certificates, PASSWORD_IN_URL, SecureRedisServer, add_data_user,
};
use crate::support::topology::{assign_slots, is_cluster_up};
use crate::support::{
    RedisServer, TEST_TIMEOUT, assert_error, build_isolated_store, ms, wait_until,
};

const NO_CLIENT_CERTIFICATE: &[&str] = &["--tls-auth-clients", "no"];

#[track_caller]
fn assert_connects(url: &str) {
    let result = build_limiter(url, "5/day", TEST_TIMEOUT).try_acquire("k").map(|d| d.used());
    assert!(matches!(result, Ok(1)), "{url}: {result:?}");
}

#[track_caller]
fn assert_untrusted(url: &str) {
    let limiter = build_limiter(url, "5/day", TEST_TIMEOUT);
    assert_error(limiter.try_acquire("k"), ErrorKind::Store, "certificate is not trusted");
}

#[test]
fn schemes_and_options_of_other_clients_connect() {
    let (_guard, secure) = (TimedTestGuard::acquire(), SecureRedisServer::start());
    let (plain, tls) = (secure.server.address(), format!("127.0.0.1:{}", secure.tls_port));
    let files = secure.certificates.url_options();
    let python_files = files
        .replace("ca_file", "ssl_ca_certs")
        .replace("cert_file", "ssl_certfile")
        .replace("key_file", "ssl_keyfile");
    let unix_url = secure.unix_url();
    let socket = unix_url.trim_start_matches("redis+unix://").split('?').next().unwrap();
    for url in [
        format!("valkey://{plain}"),
        format!("async+redis://{plain}/1"),
        format!("redis://{plain}?socket_timeout=20&socket_connect_timeout=20&family=0&protocol=3"),
        format!("redis://localhost:{}?family=4&ssl=false", secure.server.port),
        format!("redis://{plain}?username=paceline&pass={PASSWORD_IN_URL}"),
        format!("valkeys://{tls}?{files}"),
        format!("async+rediss://{tls}?{files}"),
        format!("redis://{tls}?ssl=True&ssl_cert_reqs=required&{python_files}"),
        format!("unix://{socket}"),
        format!("unix://paceline:{PASSWORD_IN_URL}@{socket}?db=4"),
        format!("redis+socket://{socket}?virtual_host=5"),
    ] {
        assert_connects(&url);
    }
    // The key's usage, and the recorded limit.
    assert!(
        ["db1", "db4", "db5"].iter().all(|db| secure.server.get_info(db).starts_with("keys=2,"))
    );
    let ipv6_only = build_limiter(&format!("redis://{plain}?family=6"), "5/day", TEST_TIMEOUT);
    assert_error(
        ipv6_only.try_acquire("k"),
        ErrorKind::Store,
        "no address of the requested family",
    );
}

#[test]
fn socket_timeout_option_replaces_store_timeout() {
    let (_guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    server.send_signal("STOP");
    let limiter =
        build_limiter(&format!("{}?socket_timeout=0.05", server.url()), "5/day", TEST_TIMEOUT);
    assert_error(limiter.try_acquire("k"), ErrorKind::Store, "timeout of 50ms");
}

#[test]
fn self_signed_certificate_is_trusted_only_as_its_own_ca_file() {
    let _guard = TimedTestGuard::acquire();
    // The names of the certificate, whether it is marked as a CA, its last year, and the result.
    for (names, is_ca, last_year, is_trusted) in [
        (&["127.0.0.1"][..], true, 2999, true),
        (&["127.0.0.1"], false, 2999, true),
        (&[], true, 2999, true),
        (&["other.invalid"], true, 2999, false),
        (&["127.0.0.1"], true, 2020, false),
    ] {
        let mut params =
            CertificateParams::new(names.iter().map(|name| name.to_string()).collect::<Vec<_>>())
                .unwrap();
        params.is_ca = if is_ca { IsCa::Ca(BasicConstraints::Unconstrained) } else { IsCa::NoCa };
        params.not_after = date_time_ymd(last_year, 1, 1);
        let (files, key) = (Certificates::new(), KeyPair::generate().unwrap());
        std::fs::write(files.path("server.crt"), params.self_signed(&key).unwrap().pem()).unwrap();
        std::fs::write(files.path("server.key"), key.serialize_pem()).unwrap();
        let (_server, port) = files.start_server(NO_CLIENT_CERTIFICATE);
        let format_url = |name| format!("rediss://127.0.0.1:{port}?ca_file={}", files.path(name));
        (if is_trusted { assert_connects } else { assert_untrusted })(&format_url("server.crt"));
        assert_untrusted(&format_url("ca.crt"));
    }
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}

#[test]
fn verification_is_off_only_if_url_says_so_and_is_logged() {
    let (guard, files) = (TimedTestGuard::acquire(), Certificates::for_host("cache.invalid"));
    let (_server, port) = files.start_server(NO_CLIENT_CERTIFICATE);
    let (url, ca_file) = (format!("rediss://127.0.0.1:{port}"), files.path("ca.crt"));
    assert_untrusted(&format!("{url}?ssl_cert_reqs=required"));
    assert_untrusted(&format!("{url}?ca_file={ca_file}"));
    assert_untrusted(&format!("{url}?ca_file={ca_file}&tls_server_name=other.invalid"));
    assert_connects(&format!("{url}?ca_file={ca_file}&tls_server_name=cache.invalid"));
    let count_warnings = || guard.find_log_lines(&format!("{port} turns off verification")).len();
    assert_eq!(count_warnings(), 0);
    for suffix in ["?ssl_cert_reqs=none", "?ssl_cert_reqs=CERT_NONE", "#insecure"] {
        assert_connects(&format!("{url}{suffix}"));
    }
    assert_connects(&format!("{url}?ca_file={ca_file}&ssl_check_hostname=false"));
    assert_untrusted(&format!("{url}?ssl_check_hostname=false"));
    assert_eq!(count_warnings(), 5);
}

#[test]
fn cluster_nodes_that_announce_addresses_may_present_the_host_name() {
    let (_guard, files) = (TimedTestGuard::acquire(), Certificates::for_host("localhost"));
    let (node, port) = files.start_server(&[
        "--cluster-enabled",
        "yes",
        "--tls-cluster",
        "yes",
        "--cluster-announce-ip",
        "127.0.0.1",
    ]);
    assign_slots(&node, 0, 1);
    wait_until("the cluster is up", || is_cluster_up(&node));
    let options = files.url_options();
    assert_connects(&format!("rediss+cluster://localhost:{port}?{options}"));
    assert_connects(&format!(
        "rediss+cluster://127.0.0.1:{port}?{options}&tls_server_name=localhost"
    ));
    assert_untrusted(&format!("rediss+cluster://127.0.0.1:{port}?{options}"));
}

#[test]
fn credentials_callback_supplies_each_connection_with_current_password() {
    let (_guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    add_data_user(&server);
    let (password, call_count) = (Arc::new(Mutex::new(String::new())), Arc::new(AtomicU64::new(0)));
    let (current_password, counter) = (password.clone(), call_count.clone());
    let store = build_isolated_store(&format!("redis://paceline@{}", server.address()))
        .credentials(move || {
            counter.fetch_add(1, Relaxed);
            Ok(Credentials::new(current_password.lock().unwrap().clone()))
        });
    let limiter =
        Limiter::builder("100/day").name("api").store(store.build().unwrap()).build().unwrap();
    for rotation in 1..=3 {
        *password.lock().unwrap() = format!("token{rotation}");
        server.run_command(&format!("ACL SETUSER paceline resetpass >token{rotation}"));
        server.run_command("CLIENT KILL USER paceline");
        let used = [(); 2].map(|()| limiter.try_acquire("k").unwrap().used());
        assert_eq!((used, call_count.load(Relaxed)), ([rotation * 2 - 1, rotation * 2], rotation));
    }
}

#[test]
fn noauth_reply_on_open_connection_reauthenticates_and_charges_once() {
    let (_guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    add_data_user(&server);
    let proxy = crate::proxy::Proxy::start(&server);
    let limiter = build_limiter(
        &format!("redis://paceline:{PASSWORD_IN_URL}@{}", proxy.address()),
        "5/day",
        TEST_TIMEOUT,
    );
    assert_eq!(limiter.try_acquire("k").unwrap().used(), 1);
    proxy.network.reject_next_command("-NOAUTH Authentication required.\r\n");
    assert_eq!(limiter.try_acquire("k").unwrap().used(), 2);
    assert_eq!(proxy.network.connections.load(Relaxed), 2);
}

#[test]
fn failing_credentials_callback_is_a_store_error_with_its_source() {
    let (guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    server.run_command("ACL SETUSER app on >hunter2 ~* +@all");
    let attempt_count = AtomicU64::new(0);
    let store = build_isolated_store(&server.url()).credentials(move || {
        match attempt_count.fetch_add(1, Relaxed) {
            0 => Err(std::io::Error::other("the token service is down").into()),
            1 => panic!("a bug in the callback"),
            _ => Ok(Credentials::new("hunter2").user("app")),
        }
    });
    let limiter =
        Limiter::builder("100/day").name("api").store(store.build().unwrap()).build().unwrap();
    let error = limiter.try_acquire("k").unwrap_err();
    let source = error.source().and_then(|cause| cause.source()?.downcast_ref::<std::io::Error>());
    assert_eq!(source.unwrap().to_string(), "the token service is down");
    assert_error::<()>(Err(error), ErrorKind::Store, "credentials callback failed");
    guard.assert_recovers(&limiter);
}

#[test]
fn slow_credentials_callback_does_not_extend_timeout() {
    let (guard, server) =
        (TimedTestGuard::acquire(), RedisServer::start_with(&["--requirepass", "hunter2"]));
    let store = build_isolated_store(&server.url()).timeout(ms(200)).credentials(|| {
        std::thread::sleep(ms(1200));
        Ok(Credentials::new("hunter2"))
    });
    let limiter =
        Limiter::builder("100/day").name("api").store(store.build().unwrap()).build().unwrap();
    guard.assert_completes_within(ms(600), || {
        assert_error(limiter.try_acquire("k"), ErrorKind::Store, "no answer")
    });
    wait_until("a call succeeds", || limiter.try_acquire("k").is_ok());
}

#[test]
fn credentials_callback_is_rejected_where_it_cannot_apply() {
    let _guard = TimedTestGuard::acquire();
    for (url, cause) in
        [("memory://", "only to Redis"), ("redis://:hunter2@localhost", "remove one")]
    {
        let store = Store::builder(url).credentials(|| Ok(Credentials::new("token"))).build();
        assert_error(store, ErrorKind::Config, cause);
    }
}
