//! The TLS settings of a `rediss` URL. They never touch the process's default crypto provider.

#![allow(deprecated, reason = "the alternative to ring needs a far larger C build")]

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore,
    SignatureScheme,
};

use super::error::RedisError;
use super::url_options::UrlOptions;
use crate::store::credentials::CallbackError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verification {
    Full,
    /// Any name is accepted.
    ChainOnly,
    None,
}

/// Holds paths: each connection reads the files again, and so uses a renewed certificate.
pub(super) struct TlsConfig {
    pub verification: Verification,
    ca_file: Option<String>,
    /// `cert_file` and `key_file`.
    identity_files: Option<(String, String)>,
    server_name: Option<ServerName<'static>>,
    /// The URL's host, which a certificate may name in place of the address that a node announces.
    seed_name: Option<ServerName<'static>>,
}

impl TlsConfig {
    pub fn parse(
        options: &mut UrlOptions,
        is_insecure: bool,
        seed_host: &str,
    ) -> Result<Self, String> {
        let identity_files = match (options.take("cert_file"), options.take("key_file")) {
            (Some(cert_file), Some(key_file)) => Some((cert_file, key_file)),
            (None, None) => None,
            _ => return Err("a client certificate needs both cert_file and key_file".into()),
        };
        let requirements = [
            ("required", true),
            ("optional", true),
            ("none", false),
            ("CERT_REQUIRED", true),
            ("CERT_OPTIONAL", true),
            ("CERT_NONE", false),
        ];
        let verifies_chain =
            options.take_choice("ssl_cert_reqs", &requirements)?.unwrap_or(!is_insecure);
        let verification = match (verifies_chain, options.take_boolean("ssl_check_hostname")?) {
            (false, _) => Verification::None,
            (true, Some(false)) => Verification::ChainOnly,
            (true, _) => Verification::Full,
        };
        let parse_name = |name: String| {
            let error =
                format!("tls_server_name must be a host name or an IP address, got {name:?}");
            ServerName::try_from(name).map_err(|_| error)
        };
        let server_name = options.take("tls_server_name").map(parse_name).transpose()?;
        let seed_name =
            ServerName::try_from(seed_host.to_owned()).ok().filter(|_| server_name.is_none());
        Ok(Self {
            verification,
            ca_file: options.take("ca_file"),
            identity_files,
            server_name,
            seed_name,
        })
    }

    pub fn validate_files(&self) -> Result<(), RedisError> {
        self.ca_file.as_deref().map(load_authorities).transpose()?;
        self.load_identity(&ring::default_provider()).map(drop)
    }

    pub fn create_connection(&self, host: &str) -> Result<ClientConnection, RedisError> {
        let provider = Arc::new(ring::default_provider());
        let (roots, pinned_certificates) = match &self.ca_file {
            Some(path) => load_authorities(path)?,
            None => (load_default_roots(), Vec::new()),
        };
        let inner =
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build();
        let verifier = CertificateVerifier {
            inner: inner
                .map_err(|error| RedisError::Tls(rustls::Error::General(error.to_string())))?,
            verification: self.verification,
            pinned_certificates,
            seed_name: self.seed_name.clone(),
        };
        let identity = self.load_identity(&provider)?;
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder = builder
            .map_err(RedisError::Tls)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let config = match identity {
            Some(identity) => {
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
            }
            None => builder.with_no_client_auth(),
        };
        let server_name =
            self.server_name.clone().map_or_else(|| ServerName::try_from(host.to_owned()), Ok);
        let server_name =
            server_name.map_err(|error| RedisError::Connect(std::io::Error::other(error)))?;
        ClientConnection::new(config.into(), server_name).map_err(RedisError::Tls)
    }

    fn load_identity(&self, provider: &CryptoProvider) -> Result<Option<CertifiedKey>, RedisError> {
        let Some((cert_file, key_file)) = &self.identity_files else { return Ok(None) };
        let chain = load_file("cert_file", cert_file, parse_certificates)?;
        load_file("key_file", key_file, |pem| {
            let key = PrivateKeyDer::from_pem_slice(pem)
                .map_err(|_| "it is not an unencrypted PEM key")?;
            let identity = CertifiedKey::from_der(chain, key, provider);
            Ok(Some(identity.map_err(|error| format!("it does not match cert_file ({error})"))?))
        })
    }
}

fn load_file<T>(
    option: &'static str,
    path: &str,
    parse: impl FnOnce(&[u8]) -> Result<T, CallbackError>,
) -> Result<T, RedisError> {
    let parsed = std::fs::read(path).map_err(Into::into).and_then(|pem| parse(&pem));
    parsed.map_err(|source| RedisError::TlsFile { option, path: path.into(), source })
}

fn parse_certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, CallbackError> {
    let certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
    if certificates.is_empty() {
        Err("it is not a PEM certificate".into())
    } else {
        Ok(certificates)
    }
}

fn load_authorities(
    path: &str,
) -> Result<(RootCertStore, Vec<CertificateDer<'static>>), RedisError> {
    load_file("ca_file", path, |pem| {
        let (certificates, mut roots) = (parse_certificates(pem)?, RootCertStore::empty());
        certificates.iter().try_for_each(|certificate| roots.add(certificate.clone()))?;
        Ok((roots, certificates))
    })
}

/// The system's roots, or Mozilla's in a container image that has none.
fn load_default_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
    }
    roots
}

/// Standard verification, which also accepts `seed_name` and a server certificate that is itself in
/// `ca_file`. Handshake signatures are always verified.
#[derive(Debug)]
struct CertificateVerifier {
    inner: Arc<WebPkiServerVerifier>,
    verification: Verification,
    pinned_certificates: Vec<CertificateDer<'static>>,
    seed_name: Option<ServerName<'static>>,
}

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext, Other};
        use rustls::Error::InvalidCertificate;
        if self.verification == Verification::None {
            return Ok(ServerCertVerified::assertion());
        }
        let is_pinned = self.pinned_certificates.iter().any(|pinned| pinned == certificate);
        // webpki checks the validity period, then the basic constraints, the chain and the name.
        match self.inner.verify_server_cert(
            certificate,
            intermediates,
            server_name,
            ocsp_response,
            now,
        ) {
            // `openssl req -x509` marks its certificate as a CA, which webpki rejects in a server's.
            Err(InvalidCertificate(Other(_))) if is_pinned => {}
            Err(InvalidCertificate(NotValidForName | NotValidForNameContext { .. })) => {}
            result => return result,
        }
        let parsed = ParsedCertificate::try_from(certificate)?;
        let is_seed = self.seed_name.iter().any(|name| verify_server_name(&parsed, name).is_ok());
        match verify_server_name(&parsed, server_name) {
            _ if is_seed || self.verification == Verification::ChainOnly => {}
            // It has only a common name, but it is the very certificate that the user supplied.
            Err(InvalidCertificate(NotValidForNameContext { presented, .. }))
                if is_pinned && presented.is_empty() => {}
            result => result?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.inner.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.inner.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.inner.supported_verify_schemes()
    }
}
