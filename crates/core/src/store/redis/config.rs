//! The settings of a Redis store, parsed from its URL.

use std::sync::atomic::AtomicBool;
use std::time::Duration;

use url::{Host, Url};

use super::error::RedisError;
use super::tls::{TlsConfig, Verification};
use super::url_options::{UrlOptions, decode_component};
use crate::runtime::clock::Clock;
use crate::runtime::log::{Level, log};
use crate::store::backend::StoreSettings;
use crate::store::credentials::{Credentials, CredentialsCallback};
use crate::store::url::redact_url;
use crate::{Error, Result};

/// Connecting takes several round trips, so it may outlast a short call timeout.
const MIN_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// A host and port, or a Unix socket's path and zero.
pub(super) type Address = (String, u16);

#[derive(Clone, PartialEq, Eq)]
pub(super) enum DeploymentMode {
    /// One address: a server, or a proxy in front of several.
    Standalone,
    UnixSocket,
    Cluster,
    Sentinel {
        master_name: String,
    },
}

pub(super) struct Config {
    pub redacted_url: String,
    pub clock: Clock,
    pub timeout: Duration,
    /// Bounds a connection attempt or a topology query. Calls wait only for `timeout`.
    pub connect_timeout: Duration,
    pub mode: DeploymentMode,
    /// The server, some nodes of the cluster, or the Sentinels.
    pub seeds: Vec<Address>,
    /// `None` allows both address families.
    pub is_ipv6: Option<bool>,
    pub database: u32,
    pub tls: Option<TlsConfig>,
    pub has_warned_about_eviction: AtomicBool,
    user: Option<String>,
    password: Option<String>,
    credentials_callback: Option<CredentialsCallback>,
    sentinel_credentials: Option<Credentials>,
}

impl Config {
    pub fn parse(settings: &StoreSettings) -> Result<Self> {
        let prefix = format!("bad store URL {}", redact_url(&settings.url));
        let config = Self::parse_url(settings)
            .map_err(|cause| Error::config(format!("{prefix}: {cause}")))?;
        if let Some(tls) = &config.tls {
            tls.validate_files()
                .map_err(|cause| Error::config(format!("{prefix}: {cause}")).with_source(cause))?;
            let unverified = match tls.verification {
                Verification::Full => return Ok(config),
                Verification::ChainOnly => "the name in the server's certificate",
                Verification::None => "the server's certificate",
            };
            let url = &config.redacted_url;
            log(
                Level::Warning,
                &format!("the URL of Redis at {url} turns off verification of {unverified}"),
            );
        }
        Ok(config)
    }

    fn parse_url(settings: &StoreSettings) -> Result<Self, String> {
        let url = &settings.url;
        let mut options = UrlOptions::parse(url)?;
        let (transport, variant) = url.scheme().split_once('+').unwrap_or((url.scheme(), ""));
        let mut path = url.path().split('/').filter(|segment| !segment.is_empty());
        let mode = match (transport, variant) {
            (_, "") => DeploymentMode::Standalone,
            ("redis", "unix") if cfg!(unix) => DeploymentMode::UnixSocket,
            (_, "cluster") => DeploymentMode::Cluster,
            (_, "sentinel") => DeploymentMode::Sentinel {
                master_name: decode_component(path.next().unwrap_or_default())?
                    .ok_or("name the master: redis+sentinel://host:26379/mymaster")?,
            },
            _ => {
                return Err("the schemes are redis, rediss, redis+unix, and redis or rediss with \
                    +cluster or +sentinel"
                    .into());
            }
        };
        let seeds = parse_seeds(url, &mode, &mut options)?;

        let database = Some(path.collect::<Vec<_>>().join("/"))
            .filter(|database| !database.is_empty() && mode != DeploymentMode::UnixSocket)
            .or_else(|| options.take("db"))
            .map_or(Ok(0), |database| database.parse::<u32>())
            .map_err(|_| "the database must be a number, as in redis://host/2")?;
        if database != 0 && mode == DeploymentMode::Cluster {
            return Err(format!("a cluster has only database 0, got {database}"));
        }

        let user = decode_component(url.username())?.or_else(|| options.take("user"));
        let password = decode_component(url.password().unwrap_or_default())?
            .or_else(|| options.take("password"));
        if settings.credentials.is_none() {
            build_credentials(user.clone(), password.clone())?;
        } else if password.is_some() {
            return Err(
                "it has a password, and the store has a credentials callback: remove one".into()
            );
        }
        let sentinel_credentials = match mode {
            DeploymentMode::Sentinel { .. } => {
                build_credentials(options.take("sentinel_user"), options.take("sentinel_password"))?
            }
            _ => None,
        };

        let is_tls = match options.take_boolean("ssl")? {
            Some(false) if transport == "rediss" => {
                return Err("ssl=false contradicts rediss://".into());
            }
            Some(true) if mode == DeploymentMode::UnixSocket => {
                return Err("a Unix socket has no TLS".into());
            }
            option => option.unwrap_or(transport == "rediss"),
        };
        let is_insecure = is_tls && url.fragment() == Some("insecure");
        if url.fragment().is_some() && !is_insecure {
            return Err(
                "only rediss:// takes a fragment, #insecure: in a password, write \"#\" as %23"
                    .into(),
            );
        }
        let tls =
            is_tls.then(|| TlsConfig::parse(&mut options, is_insecure, &seeds[0].0)).transpose()?;

        let timeout = options.take_seconds("socket_timeout")?.unwrap_or(settings.timeout);
        let connect_timeout = options.take_seconds("socket_connect_timeout")?;
        let is_ipv6 =
            options.take_choice("family", &[("0", None), ("4", Some(false)), ("6", Some(true))])?;
        // Every server that has RESP3 also has RESP2, and the scripts' replies are the same in both.
        options.take_choice("protocol", &[("2", ()), ("3", ()), ("resp2", ()), ("resp3", ())])?;
        options.finish()?;
        Ok(Self {
            redacted_url: redact_url(url),
            clock: settings.clock.clone(),
            timeout,
            connect_timeout: connect_timeout.unwrap_or(timeout.max(MIN_CONNECT_TIMEOUT)),
            mode,
            seeds,
            is_ipv6: is_ipv6.flatten(),
            database,
            tls,
            has_warned_about_eviction: AtomicBool::new(false),
            user,
            password,
            credentials_callback: settings.credentials.clone(),
            sentinel_credentials,
        })
    }

    /// Whether the masters' addresses come from a topology query.
    pub fn uses_discovery(&self) -> bool {
        matches!(self.mode, DeploymentMode::Cluster | DeploymentMode::Sentinel { .. })
    }

    /// The credentials for a new connection. This runs the user's callback, which may block.
    pub fn resolve_credentials(
        &self,
        is_sentinel: bool,
    ) -> Result<Option<Credentials>, RedisError> {
        let credentials = match &self.credentials_callback {
            _ if is_sentinel => return Ok(self.sentinel_credentials.clone()),
            Some(callback) => Some((callback.0)().map_err(RedisError::CredentialsCallback)?),
            None => self.password.as_ref().map(Credentials::new),
        };
        Ok(credentials
            .map(|found| Credentials { user: found.user.or_else(|| self.user.clone()), ..found }))
    }

    pub fn build_error(&self, cause: RedisError) -> Error {
        Error::store(format!("Redis at {} failed: {cause}", self.redacted_url)).with_source(cause)
    }

    pub fn build_connect_timeout_error(&self) -> RedisError {
        RedisError::ConnectTimeout {
            timeout: self.timeout.min(self.connect_timeout),
            is_tls: self.tls.is_some(),
        }
    }
}

fn build_credentials(
    user: Option<String>,
    password: Option<String>,
) -> Result<Option<Credentials>, String> {
    if user.is_some() && password.is_none() {
        return Err(
            "it has a user but no password: write user:password@host or :password@host".into()
        );
    }
    Ok(password.map(|password| Credentials { user, password }))
}

fn parse_address(url: &Url, default_port: u16) -> Result<Address, String> {
    let host = match url.host().ok_or("it names no host")? {
        Host::Ipv6(address) => address.to_string(),
        host => host.to_string(),
    };
    if host.contains(',') {
        return Err("only redis+cluster and redis+sentinel take several hosts".into());
    }
    match url.port().unwrap_or(default_port) {
        0 => Err("the port must be from 1 to 65535, got port 0".into()),
        port => Ok((host, port)),
    }
}

fn parse_seeds(
    url: &Url,
    mode: &DeploymentMode,
    options: &mut UrlOptions,
) -> Result<Vec<Address>, String> {
    let default_port = match mode {
        DeploymentMode::UnixSocket if url.host_str().is_some_and(|host| host != "localhost") => {
            return Err("write three slashes: redis+unix:///path/to/socket".into());
        }
        DeploymentMode::UnixSocket => {
            return Ok(vec![(decode_component(url.path())?.ok_or("it names no socket")?, 0)]);
        }
        DeploymentMode::Standalone => return Ok(vec![parse_address(url, 6379)?]),
        DeploymentMode::Cluster => 6379,
        DeploymentMode::Sentinel { .. } => 26379,
    };
    let mut seeds = vec![parse_address(url, default_port)?];
    while let Some(node) = options.take("node") {
        let node = Url::parse(&format!("redis://{node}")).map_err(|cause| {
            format!("host number {} is not host:port: {cause}", seeds.len() + 1)
        })?;
        seeds.push(parse_address(&node, default_port)?);
    }
    Ok(seeds)
}
