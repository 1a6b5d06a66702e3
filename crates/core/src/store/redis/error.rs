//! The causes of a failed Redis call. Server and TLS errors are classified here, once.

use std::error::Error as StdError;
use std::time::Duration;
use std::{fmt, io};

use crate::store::credentials::CallbackError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ServerErrorKind {
    Ask,
    ClusterDisabled,
    CrossSlot,
    MasterDown,
    MaxClients,
    Moved,
    NoAuth,
    NoPasswordConfigured,
    NoPermission,
    NoScript,
    NoSuchMaster,
    OutOfMemory,
    ReadOnly,
    ScriptsUnsupported,
    SentinelUnsupported,
    TryAgain,
    Other,
}

/// An error reply.
#[derive(Debug, PartialEq)]
pub(super) struct ServerError {
    pub kind: ServerErrorKind,
    pub message: String,
}

impl ServerError {
    pub fn new(message: String) -> Self {
        use ServerErrorKind::*;
        // Redis 6.2 wraps the errors of a script's commands in `ERR`, and so do some proxies.
        const SUBSTRINGS: [(&str, ServerErrorKind); 10] = [
            ("ACL failure", NoPermission),
            ("user executing the script", NoPermission),
            ("CROSSSLOT", CrossSlot),
            ("-MASTERDOWN", MasterDown),
            ("-OOM", OutOfMemory),
            ("-READONLY", ReadOnly),
            ("cluster support disabled", ClusterDisabled),
            ("ERR max number of clients", MaxClients),
            ("No such master", NoSuchMaster),
            ("without any password configured", NoPasswordConfigured),
        ];
        // The command's name is quoted with backticks before Redis 7.
        let unknown_command = message.strip_prefix("ERR unknown command ").and_then(|m| m.get(1..));
        let kind = match (message.split(' ').next().unwrap_or_default(), unknown_command) {
            ("ASK", _) => Ask,
            ("MASTERDOWN", _) => MasterDown,
            ("MOVED", _) => Moved,
            ("NOAUTH", _) => NoAuth,
            ("NOPERM", _) => NoPermission,
            ("NOSCRIPT", _) => NoScript,
            ("OOM", _) => OutOfMemory,
            ("READONLY", _) => ReadOnly,
            ("TRYAGAIN", _) => TryAgain,
            (_, Some(command)) if command.starts_with("EVAL") => ScriptsUnsupported,
            (_, Some(command)) if command.starts_with("SENTINEL") => SentinelUnsupported,
            _ => (SUBSTRINGS.iter().find(|(substring, _)| message.contains(substring)))
                .map_or(Other, |(_, kind)| *kind),
        };
        Self { kind, message }
    }
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use ServerErrorKind::*;
        let message = &self.message;
        match self.kind {
            NoAuth => f.write_str("the server requires a password: write redis://:password@host"),
            NoPasswordConfigured => f.write_str("the URL has a password, but the server has none"),
            Ask | Moved => f.write_str("the server is part of a cluster: write redis+cluster://"),
            ClusterDisabled => f.write_str("the server is not part of a cluster: write redis://"),
            SentinelUnsupported => f.write_str("the server is not a Sentinel: write redis://"),
            ScriptsUnsupported => f.write_str(
                "the server does not support EVAL: if it is a Sentinel, write redis+sentinel://",
            ),
            NoSuchMaster => f.write_str("the Sentinels know no master of that name"),
            NoPermission => write!(f, "the user's ACL lacks a permission ({message})"),
            OutOfMemory => write!(f, "Redis is out of memory ({message})"),
            ReadOnly | MasterDown => write!(f, "the server is a read-only replica ({message})"),
            CrossSlot | MaxClients | NoScript | TryAgain | Other => f.write_str(message),
        }
    }
}

#[derive(Debug)]
pub(super) enum RedisError {
    Server(ServerError),
    /// `AUTH` failed. The reply is discarded, since it can repeat the password.
    WrongPassword,
    SentinelPasswordRequired,
    CredentialsCallback(CallbackError),
    Connect(io::Error),
    ConnectionLost(io::Error),
    /// The server closed the connection before its first reply.
    HandshakeAborted {
        is_tls: bool,
        source: io::Error,
    },
    Tls(rustls::Error),
    TlsFile {
        option: &'static str,
        path: String,
        source: CallbackError,
    },
    Timeout(Duration),
    ConnectTimeout {
        timeout: Duration,
        is_tls: bool,
    },
    /// The call was not sent, since its reply would come after its deadline.
    Overloaded(Duration),
    /// No master was known before the call's deadline.
    RoutingTimeout(Duration),
    QueueFull(usize),
    NoSlotsAssigned,
    NotMaster,
    InvalidProtocol,
    InvalidScriptReply {
        job_count: usize,
    },
    InvalidTopologyReply,
    UnreadableKey(String),
    ScanThroughProxy,
    TopologyChanged,
    /// A thread or the poller could not be created.
    Runtime(io::Error),
    TaskPanicked,
}

impl RedisError {
    /// Classifies the error of a read or write on an established socket.
    pub fn from_transport(error: io::Error) -> Self {
        error.downcast().map_or_else(Self::ConnectionLost, Self::Tls)
    }
}

impl fmt::Display for RedisError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NO_REPLY: &str = "no answer within the timeout of";
        const CLIENT_CERTIFICATE: &str = "the server aborted the TLS handshake, as it does when \
            the client certificate (cert_file, key_file) is missing or not trusted";
        const NO_TLS: &str = "if the server has no TLS, write redis://";
        match self {
            Self::Server(error) => error.fmt(f),
            Self::WrongPassword => f.write_str("the user name or password is wrong"),
            Self::SentinelPasswordRequired => {
                f.write_str("the Sentinels require a password: add ?sentinel_password=")
            }
            Self::CredentialsCallback(source) => {
                write!(f, "the credentials callback failed ({})", source.to_string().escape_debug())
            }
            Self::Connect(source) => write!(f, "cannot connect ({source})"),
            Self::ConnectionLost(source) => write!(f, "the connection was lost ({source})"),
            Self::HandshakeAborted { is_tls: true, source } => {
                write!(f, "{CLIENT_CERTIFICATE} ({source})")
            }
            Self::HandshakeAborted { is_tls: false, source } => write!(
                f,
                "the server closed the connection before its first reply: if it uses TLS, write \
                rediss:// ({source})"
            ),
            Self::Tls(source @ rustls::Error::AlertReceived(_)) => {
                write!(f, "{CLIENT_CERTIFICATE} ({source})")
            }
            Self::Tls(source @ rustls::Error::InvalidCertificate(_)) => write!(
                f,
                "the server's certificate is not trusted: check ca_file, and the host or \
                tls_server_name ({source})"
            ),
            Self::Tls(source) => write!(f, "TLS failed: {NO_TLS} ({source})"),
            Self::TlsFile { option, path, source } => {
                write!(f, "cannot use {option} {path:?}: {source}")
            }
            Self::ConnectTimeout { timeout, is_tls: true } => {
                write!(f, "{NO_REPLY} {timeout:?} ({NO_TLS})")
            }
            Self::Timeout(timeout) | Self::ConnectTimeout { timeout, .. } => {
                write!(f, "{NO_REPLY} {timeout:?}")
            }
            Self::Overloaded(timeout) => write!(f, "it is overloaded: {NO_REPLY} {timeout:?}"),
            Self::RoutingTimeout(timeout) => {
                write!(f, "no master accepted the call: {NO_REPLY} {timeout:?}")
            }
            Self::QueueFull(call_count) => write!(f, "{call_count} calls are already waiting"),
            Self::NoSlotsAssigned => f.write_str("the cluster has no slots assigned"),
            Self::NotMaster => f.write_str("the server that the Sentinels name is not a master"),
            Self::InvalidProtocol => f.write_str(
                "the reply is not the Redis protocol: check the port, or for TLS write rediss://",
            ),
            Self::InvalidScriptReply { job_count } => {
                write!(f, "cannot decode the script reply for a batch of {job_count} requests")
            }
            Self::InvalidTopologyReply => f.write_str("cannot decode the topology reply"),
            Self::UnreadableKey(key) => write!(
                f,
                "the key {key:?} holds a value that this version of Paceline did not write: \
                delete it, or choose another prefix"
            ),
            Self::ScanThroughProxy => f.write_str(
                "keys cannot be listed through a sharding proxy: use the URL of each server behind it",
            ),
            Self::TopologyChanged => f.write_str("a master left the cluster during the scan"),
            Self::Runtime(source) => write!(f, "cannot start I/O ({source})"),
            Self::TaskPanicked => f.write_str("an I/O task or the credentials callback panicked"),
        }
    }
}

impl StdError for RedisError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match self {
            Self::Connect(source)
            | Self::ConnectionLost(source)
            | Self::HandshakeAborted { source, .. }
            | Self::Runtime(source) => Some(source),
            Self::CredentialsCallback(source) | Self::TlsFile { source, .. } => Some(&**source),
            Self::Tls(source) => Some(source),
            _ => None,
        }
    }
}
