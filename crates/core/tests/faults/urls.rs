//! URLs that are refused before any connection. None of these stores is ever called.

use paceline::{ErrorKind, Store};

use crate::harness::TimedTestGuard;
use crate::support::assert_error;
use crate::support::secure_server::Certificates;

#[track_caller]
fn assert_url_rejected(url: &str, cause: &str) {
    let opened = Store::open(url);
    assert!(!format!("{opened:?}").contains("hunter"), "{opened:?}");
    assert_error(opened, ErrorKind::Config, cause);
}

#[test]
fn invalid_url_error_names_cause_and_omits_password() {
    let _guard = TimedTestGuard::acquire();
    for (url, cause) in [
        ("redis://", "names no host"),
        ("redis://:hunter2@localhost:0", "port 0"),
        ("redis://:hunter2@localhost:port", "invalid port"),
        ("redis://:hunter2@localhost/first", "database must be a number"),
        ("redis://:hunter2@localhost/1/2", "database must be a number"),
        ("redis://:hunter2@localhost/1?db=2", "\"db\""),
        ("redis://hunter2@localhost", "a user but no password"),
        ("redis://:a/hunter2@localhost", "percent-encode"),
        ("redis://:1#hunter2@localhost", "percent-encode"),
        ("redis://localhost?password=a#hunter2", "%23"),
        ("redis://localhost?password=a&hunter2", "%26"),
        ("redis://:hunter2@localhost?timeout=1", "\"timeout\""),
        ("redis://:hunter2@localhost?ca_file=ca.crt", "\"ca_file\""),
        ("redis://:hunter2@localhost?timeout=1", "write socket_timeout"),
        ("redis://:hunter2@localhost?max_connections=9", "one connection to each master"),
        ("redis://:hunter2@localhost?decode_responses=1", "the options are user, password"),
        (
            "redis://:hunter2@localhost?socket_timeout=nan",
            "from 0.001 to 3600 seconds, got \"nan\"",
        ),
        ("redis://:hunter2@localhost?family=5", "family must be one of 0, 4, 6, got \"5\""),
        ("redis://:hunter2@localhost?ssl_cert_reqs=none", "requires rediss://"),
        ("redis://:hunter2@localhost#insecure", "only rediss://"),
        ("rediss://:hunter2@localhost?ssl=false", "contradicts"),
        ("rediss://:hunter2@localhost?ssl_cert_reqs=nope", "ssl_cert_reqs must be one of"),
        ("rediss://:hunter2@localhost?tls_server_name=a%20b", "tls_server_name must be"),
        ("unix://:hunter2@/socket?ssl=true", "no TLS"),
        ("redis://:hunter2@localhost,localhost", "take several hosts"),
        ("redis+ring://:hunter2@localhost", "the schemes are"),
        ("redis+unix://socket?password=hunter2", "three slashes"),
        ("redis+cluster://:hunter2@localhost/1", "only database 0"),
        ("redis+cluster://:hunter2@localhost:1,localhost:port", "not host:port"),
        ("redis+cluster://:hunter2@localhost:1,", "names no host"),
        ("redis+sentinel://:hunter2@localhost:1,localhost:2", "name the master"),
        ("rediss://:hunter2@localhost?cert_file=client.crt", "both cert_file and key_file"),
        ("rediss://:hunter2@localhost?ca_file=missing.crt", "cannot use ca_file"),
    ] {
        assert_url_rejected(url, cause);
    }
}

#[test]
fn invalid_certificate_files_are_rejected_at_open() {
    let (_guard, files) = (TimedTestGuard::acquire(), Certificates::new());
    for (right, wrong, cause) in [
        ("ca.crt", "client.key", "it is not a PEM certificate"),
        ("client.crt", "client.key", "cannot use cert_file"),
        ("client.key", "client.crt", "it is not an unencrypted PEM key"),
        ("client.key", "server.key", "does not match cert_file"),
    ] {
        assert_url_rejected(
            &format!("rediss://localhost?{}", files.url_options().replace(right, wrong)),
            cause,
        );
    }
}

#[test]
fn comma_separated_hosts_are_accepted() {
    let _guard = TimedTestGuard::acquire();
    for (url, output) in [
        ("redis+cluster://:a,b@localhost:1,[::1]:2,localhost", "redis+cluster://:***@localhost:1"),
        (
            "redis+sentinel://localhost,localhost:2/main/3?password=a,b",
            "redis+sentinel://localhost/main/3",
        ),
    ] {
        assert_eq!(Store::open(url).unwrap().to_string(), output);
    }
}
