//! A server that is reached by TLS, by a Unix socket, or as the documented ACL user.

use std::path::PathBuf;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use super::{RedisServer, find_free_port, generate_unique_name};

/// Contains every URL delimiter.
pub const PASSWORD: &str = "hunter2/?#@:+&%,";
pub const PASSWORD_IN_URL: &str = "hunter2%2F%3F%23%40%3A+%26%25%2C";

/// A private CA, with a server and a client certificate that it issued.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn new() -> Self {
        Self::for_host("127.0.0.1")
    }

    pub fn for_host(host: &str) -> Self {
        let files = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, generate_unique_name("authority"));
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        std::fs::write(files.path("ca.crt"), authority.pem()).unwrap();
        for subject in ["server", "client"] {
            let (key, params) =
                (KeyPair::generate().unwrap(), CertificateParams::new([host.into()]));
            let certificate = params.unwrap().signed_by(&key, &authority).unwrap();
            std::fs::write(files.path(&format!("{subject}.crt")), certificate.pem()).unwrap();
            std::fs::write(files.path(&format!("{subject}.key")), key.serialize_pem()).unwrap();
        }
        files
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// Starts a server that also listens for TLS, on the port returned.
    pub fn start_server(&self, options: &[&str]) -> (RedisServer, u16) {
        let port = find_free_port();
        let [ca, cert, key] = ["ca.crt", "server.crt", "server.key"].map(|name| self.path(name));
        let files = ["--tls-ca-cert-file", &ca, "--tls-cert-file", &cert, "--tls-key-file", &key];
        let server = RedisServer::start_with(
            &[&files, &["--tls-port", &port.to_string()][..], options].concat(),
        );
        (server, port)
    }

    pub fn url_options(&self) -> String {
        let [ca, cert, key] = ["ca.crt", "client.crt", "client.key"].map(|name| self.path(name));
        format!("ca_file={ca}&cert_file={cert}&key_file={key}")
    }
}

/// Adds the user `paceline` with the manual's `ACL SETUSER` line that has `substring` in it.
pub fn add_documented_user(server: &RedisServer, substring: &str) {
    let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/redis.md");
    let manual = std::fs::read_to_string(manual).unwrap();
    let mut lines = manual.lines().filter(|line| line.starts_with("ACL SETUSER"));
    let line = lines.find(|line| line.contains(substring)).unwrap();
    // Each test has a prefix of its own.
    server.run_command(
        &line.replace(">secret", &format!(">{PASSWORD}")).replace("~paceline:", "~test-"),
    );
}

/// Grants only the commands that the manual requires, which are those of release 0.1.0.
pub fn add_minimal_user(server: &RedisServer) {
    add_documented_user(server, "+evalsha");
    add_documented_user(server, "+zadd");
}

pub fn add_data_user(server: &RedisServer) {
    add_minimal_user(server);
    add_documented_user(server, "+scan");
}

pub struct SecureRedisServer {
    pub server: RedisServer,
    pub certificates: Certificates,
    pub tls_port: u16,
    socket: PathBuf,
}

impl SecureRedisServer {
    pub fn start() -> Self {
        let certificates = Certificates::new();
        // Socket paths are limited to about 100 bytes, so use the server's temporary directory.
        let (server, tls_port) = certificates.start_server(&["--unixsocket", "socket"]);
        let (_, directory): (String, String) = server.query(&["CONFIG", "GET", "dir"]);
        add_data_user(&server);
        Self { server, certificates, tls_port, socket: PathBuf::from(directory).join("socket") }
    }

    pub fn tls_url(&self) -> String {
        format!("rediss://127.0.0.1:{}?{}", self.tls_port, self.certificates.url_options())
    }

    pub fn unix_url(&self) -> String {
        let login = format!("user=paceline&password={PASSWORD_IN_URL}");
        format!("redis+unix://{}?db=2&{login}", self.socket.display())
    }

    pub fn user_url(&self) -> String {
        format!("redis://paceline:{PASSWORD_IN_URL}@{}/3", self.server.address())
    }
}
