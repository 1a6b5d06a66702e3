//! Parses and redacts store URLs.

use url::Url;

use crate::{Error, Result};

const MAX_URL_BYTES: usize = 4096;
pub(super) const URL_FORMS: &str = "write memory://, shm://name, file:///path or redis://host:port";

/// Parses a store's URL. The error never quotes it, since it may hold a password.
pub(super) fn parse_url(url_string: &str) -> Result<Url> {
    if url_string.len() > MAX_URL_BYTES {
        return Err(Error::config(format!(
            "the store URL must be at most {MAX_URL_BYTES} bytes long, got {}",
            url_string.len()
        )));
    }
    let url =
        Url::parse(&move_extra_hosts_to_query(&normalize_scheme(url_string))).map_err(|cause| {
            Error::config(format!(
            "the store URL cannot be read ({cause}): {URL_FORMS}, and percent-encode any password"
        ))
        .with_source(cause)
        })?;
    if url.cannot_be_a_base() {
        return Err(Error::config(format!(
            "the store URL lacks a scheme and \"://\": {URL_FORMS}"
        )));
    }
    // The parser would read `file:limits` and `file://./limits` as paths from the root or on a host.
    if url.scheme() == "file"
        && !url_string
            .trim_start()
            .get(..8)
            .is_some_and(|start| start.eq_ignore_ascii_case("file:///"))
    {
        return Err(Error::config(
            "a file store's URL has three slashes and an absolute path, such as file:///var/lib/app/limits",
        ));
    }
    // An unescaped `/`, `?` or `#` in a password leaves the rest of it in a part that is not redacted.
    let is_path = matches!(url.scheme(), "file" | "redis+unix");
    if !is_path && url[url::Position::BeforePath..].contains('@') {
        return Err(Error::config(
            "the store URL has an \"@\" after its host: percent-encode the password",
        ));
    }
    Ok(url)
}

/// Replaces the schemes that other Redis clients use with Paceline's.
fn normalize_scheme(url_string: &str) -> String {
    let Some((scheme, rest)) = url_string.trim_start().split_once("://") else {
        return url_string.into();
    };
    let scheme = scheme.to_ascii_lowercase().replacen("valkey", "redis", 1);
    match scheme
        .strip_prefix("async+")
        .filter(|inner| inner.starts_with("redis"))
        .unwrap_or(&scheme)
    {
        // A URL with no host cannot have credentials, but redis-py writes `unix://:password@/path`.
        "unix" | "redis+unix" | "redis+socket" => match rest.split_once('/') {
            Some((authority, path)) if authority.ends_with('@') => {
                format!("redis+unix://{authority}localhost/{path}")
            }
            _ => format!("redis+unix://{rest}"),
        },
        scheme if scheme.starts_with("redis") => format!("{scheme}://{rest}"),
        _ => url_string.into(),
    }
}

/// A URL can have only one host, so `a:1,b:2` becomes `a:1` and the option `node=b:2`.
fn move_extra_hosts_to_query(url_string: &str) -> String {
    let rewrite = || {
        let (scheme, rest) = url_string.split_once("://")?;
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (userinfo, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let (first, others) = hosts.split_once(',')?;
        let (path, options) = tail.split_at(tail.find(['?', '#']).unwrap_or(tail.len()));
        let options = options.trim_start_matches('?');
        let nodes = others.replace(',', "&node=");
        (scheme.ends_with("+cluster") || scheme.ends_with("+sentinel"))
            .then(|| format!("{scheme}://{userinfo}{first}{path}?node={nodes}&{options}"))
    };
    rewrite().unwrap_or_else(|| url_string.into())
}

/// The URL with no password and no options, since those can hold one too.
pub(super) fn redact_url(url: &Url) -> String {
    let mut url = url.clone();
    // `redis://secret@host` is a common mistake for `redis://:secret@host`.
    if url.password().is_some() {
        let _ = url.set_password(Some("***"));
    } else if !url.username().is_empty() {
        let _ = url.set_username("***");
    }
    url.set_query(None);
    url.set_fragment(None);
    url.into()
}
