//! The query of a Redis URL, including the option names of other clients.

use std::time::Duration;

use percent_encoding::percent_decode_str;
use url::Url;

/// Names that redis-py, ioredis, Celery and redis-rs use, with Paceline's.
const ALIASES: [(&str, &str); 9] = [
    ("username", "user"),
    ("pass", "password"),
    ("virtual_host", "db"),
    ("tls", "ssl"),
    ("ssl_ca_certs", "ca_file"),
    ("ssl_certfile", "cert_file"),
    ("ssl_keyfile", "key_file"),
    ("sentinel_username", "sentinel_user"),
    ("addr", "node"),
];

/// What to write instead of an option that is not accepted.
fn get_hint(name: &str) -> &'static str {
    match name {
        "timeout" | "read_timeout" | "write_timeout" | "commandTimeout" => {
            "write socket_timeout, in seconds, or set the store's timeout"
        }
        "dial_timeout" | "connect_timeout" | "connectTimeout" => {
            "write socket_connect_timeout, in seconds"
        }
        "ca_file" | "cert_file" | "key_file" | "tls_server_name" | "ssl_cert_reqs"
        | "ssl_check_hostname" => "it requires rediss://, and can be given once",
        "ssl_ca_data" | "ssl_ca_path" => "write ca_file, with the path of a PEM file",
        "ssl_password" => "key_file must be unencrypted",
        "skip_verify" | "insecure" | "rejectUnauthorized" => "write ssl_cert_reqs=none",
        "servername" | "sni" => "write tls_server_name",
        "keyPrefix" | "key_prefix" | "prefix" => "set the store's prefix",
        "master_name" | "sentinelMasterId" | "sentinel_user" | "sentinel_password" => {
            "write redis+sentinel://host:26379/mymaster"
        }
        "max_connections" | "pool_size" => {
            "remove it, since a process has one connection to each master"
        }
        "socket_keepalive" | "keepAlive" | "health_check_interval" => {
            "remove it, since TCP keepalive is always on"
        }
        "retry_on_timeout" | "max_retries" | "maxRetriesPerRequest" => {
            "remove it, since a call that may have run is never sent again"
        }
        _ => {
            "the options are user, password, db, node, sentinel_user, sentinel_password, ssl, ca_file, \
            cert_file, key_file, tls_server_name, ssl_cert_reqs, ssl_check_hostname, socket_timeout, \
            socket_connect_timeout, family and protocol"
        }
    }
}

/// Returns `None` for an empty string.
pub(super) fn decode_component(encoded: &str) -> Result<Option<String>, String> {
    let decoded = percent_decode_str(encoded).decode_utf8();
    let decoded = decoded.map_err(|_| "a percent-encoded value is not UTF-8")?;
    Ok((!decoded.is_empty()).then(|| decoded.into_owned()))
}

struct UrlOption {
    /// As the URL spells it.
    name: String,
    value: String,
    follows_password: bool,
}

impl UrlOption {
    fn get_canonical_name(&self) -> &str {
        ALIASES.iter().find(|(alias, _)| *alias == self.name).map_or(&self.name, |(_, name)| name)
    }
}

/// Each option is removed when it is read, so the unknown ones remain.
pub(super) struct UrlOptions(Vec<UrlOption>);

impl UrlOptions {
    /// The query is not decoded as a form, which would turn the `+` of a password into a space.
    pub fn parse(url: &Url) -> Result<Self, String> {
        let (mut options, mut follows_password) = (Vec::new(), false);
        for pair in url.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let value = decode_component(value)?.unwrap_or_default();
            let option = UrlOption { name: name.into(), value, follows_password };
            follows_password |= option.get_canonical_name().ends_with("password");
            options.push(option);
        }
        Ok(Self(options))
    }

    pub fn take(&mut self, name: &str) -> Option<String> {
        let index = self.0.iter().position(|option| option.get_canonical_name() == name)?;
        Some(self.0.remove(index).value)
    }

    /// Reads an option whose value is one of `choices`, in any case.
    pub fn take_choice<T: Copy>(
        &mut self,
        name: &str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>, String> {
        let Some(value) = self.take(name) else { return Ok(None) };
        let choice = choices.iter().find(|(choice, _)| choice.eq_ignore_ascii_case(&value));
        choice.map(|(_, meaning)| Some(*meaning)).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(choice, _)| *choice).collect();
            format!("{name} must be one of {}, got {value:?}", names.join(", "))
        })
    }

    pub fn take_boolean(&mut self, name: &str) -> Result<Option<bool>, String> {
        self.take_choice(name, &[("true", true), ("false", false), ("1", true), ("0", false)])
    }

    pub fn take_seconds(&mut self, name: &str) -> Result<Option<Duration>, String> {
        let Some(value) = self.take(name) else { return Ok(None) };
        let seconds = value.parse().ok().filter(|seconds| (0.001..=3600.0).contains(seconds));
        let seconds =
            seconds.ok_or(format!("{name} must be from 0.001 to 3600 seconds, got {value:?}"))?;
        Ok(Some(Duration::from_secs_f64(seconds)))
    }

    /// Fails if an option has not been read.
    pub fn finish(self) -> Result<(), String> {
        const PROBLEM: &str = "is unknown, repeated or not for this scheme";
        let Some(option) = self.0.first() else { return Ok(()) };
        let hint = get_hint(option.get_canonical_name());
        // The name could be the end of a password that contains `&`, so it is not printed.
        Err(match option.follows_password {
            true => format!(
                "an option after the password {PROBLEM} (in a password, write \"&\" as %26): {hint}"
            ),
            false => format!("the option {:?} {PROBLEM}: {hint}", option.name),
        })
    }
}
