//! Identifies the upstream and the credential of an outgoing request.

use std::fmt;

use url::Url;

use crate::{Error, ErrorKind, Result};

/// The request headers that carry a credential.
pub const CREDENTIAL_HEADERS: [&str; 6] =
    ["authorization", "x-api-key", "api-key", "apikey", "x-goog-api-key", "private-token"];

/// A truncated digest of a request's credential headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CredentialDigest(u64);

impl fmt::Display for CredentialDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

/// `None` if `headers` has none of [`CREDENTIAL_HEADERS`]. Their order does not matter.
pub fn digest_credential(
    headers: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>,
) -> Option<CredentialDigest> {
    let is_credential =
        |name: &str| CREDENTIAL_HEADERS.iter().any(|c| c.eq_ignore_ascii_case(name));
    let credentials = headers.into_iter().filter(|(name, _)| is_credential(name.as_ref()));
    let digests = credentials.map(|(_, value)| {
        let digest = sha1_smol::Sha1::from(value.as_ref().trim_ascii()).digest().bytes();
        digest[..6].iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
    });
    digests.reduce(|a, b| (a + b) % (1 << 48)).map(CredentialDigest)
}

/// The default key of a request to `url`, such as `api.example.com:443`.
pub fn format_host_key(url: &str) -> Result<String> {
    // The URL is not quoted, since it can contain a password.
    let build_error = |cause: &dyn fmt::Display| {
        Error::new(ErrorKind::Key, format!("cannot derive a key from the request's URL: {cause}"))
    };
    let url = Url::parse(url).map_err(|error| build_error(&error).with_source(error))?;
    let host = url.host_str().ok_or_else(|| build_error(&"it has no host"))?;
    Ok(url.port_or_known_default().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}")))
}
