//! Blocking connections, for the sequential exchanges that run on a short-lived thread: DNS, TLS,
//! authentication and topology queries.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use socket2::{Domain, SockAddr, SockRef, Socket, TcpKeepalive, Type};

use super::config::{Address, Config, DeploymentMode};
use super::error::{RedisError, ServerErrorKind};
use super::resp::{Value, write_command};
use super::transport::Transport;
use crate::runtime::reactor::IoContext;

/// Shorter than the idle timeouts of load balancers and NAT gateways.
const KEEPALIVE: Duration = Duration::from_secs(30);
/// DNS and the credentials callback have no timeout. After this long they are abandoned and retried.
const MAX_OVERRUN: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ServerRole {
    Data,
    Sentinel,
}

/// Work in progress on a short-lived thread.
pub(super) struct BlockingTask<T> {
    pub started_at: Instant,
    receiver: Result<Receiver<Result<T, RedisError>>, Option<io::Error>>,
}

impl<T: Send + 'static> BlockingTask<T> {
    pub fn spawn(
        context: &IoContext<'_>,
        work: impl FnOnce() -> Result<T, RedisError> + Send + 'static,
    ) -> Self {
        Self { started_at: Instant::now(), receiver: context.spawn_blocking(work).map_err(Some) }
    }

    pub fn try_take_result(&mut self, config: &Config) -> Option<Result<T, RedisError>> {
        match self.receiver.as_mut().map(|receiver| receiver.try_recv()) {
            Ok(Ok(result)) => Some(result),
            Ok(Err(TryRecvError::Disconnected)) => Some(Err(RedisError::TaskPanicked)),
            Ok(Err(TryRecvError::Empty)) => {
                let is_abandoned = self.started_at.elapsed() > config.connect_timeout + MAX_OVERRUN;
                is_abandoned.then(|| Err(config.build_connect_timeout_error()))
            }
            Err(error) => error.take().map(|error| Err(RedisError::Runtime(error))),
        }
    }
}

pub(super) struct BlockingConnection {
    /// A Unix socket is held as a `TcpStream` too: only its descriptor is used.
    pub transport: Transport<TcpStream>,
    pub deadline: Instant,
}

impl BlockingConnection {
    /// Returns an authenticated connection on which the server has replied.
    pub fn open(config: &Config, address: &Address, role: ServerRole) -> Result<Self, RedisError> {
        let credentials = config.resolve_credentials(role == ServerRole::Sentinel)?;
        let tls = config.tls.as_ref().map(|tls| tls.create_connection(&address.0)).transpose()?;
        let deadline = Instant::now() + config.connect_timeout;
        let socket =
            connect_socket(config, address, deadline).map_err(|error| match error.kind() {
                io::ErrorKind::TimedOut => RedisError::Timeout(config.timeout),
                _ => RedisError::Connect(error),
            })?;
        let mut connection = Self { transport: Transport::new(socket.into(), tls), deadline };

        let database = config.database.to_string();
        let mut commands = Vec::new();
        if let Some(credentials) = &credentials {
            let arguments =
                [Some("AUTH"), credentials.user.as_deref(), Some(&credentials.password)];
            commands.push(arguments.into_iter().flatten().collect());
        }
        if role == ServerRole::Data && config.database != 0 {
            commands.push(vec!["SELECT", &database]);
        }
        // A server that is at `maxclients`, or rejects the client certificate, accepts the socket.
        commands.push(vec!["PING"]);
        let replies = connection.query(config, &commands).map_err(|error| match error {
            RedisError::ConnectionLost(source) => {
                RedisError::HandshakeAborted { is_tls: config.tls.is_some(), source }
            }
            RedisError::Timeout(_) => config.build_connect_timeout_error(),
            error => error,
        })?;
        for (command, reply) in commands.iter().zip(replies) {
            let Value::Error(error) = reply else { continue };
            return Err(match (command[0], error.kind) {
                ("PING", ServerErrorKind::NoPermission) => continue,
                (_, ServerErrorKind::MaxClients | ServerErrorKind::NoPasswordConfigured) => {
                    RedisError::Server(error)
                }
                ("AUTH", _) => RedisError::WrongPassword,
                (_, ServerErrorKind::NoAuth) if role == ServerRole::Sentinel => {
                    RedisError::SentinelPasswordRequired
                }
                _ => RedisError::Server(error),
            });
        }
        Ok(connection)
    }

    /// Sends `commands` together and returns their replies, error replies included. If the server
    /// closes the connection after an error reply, the replies end with that one.
    pub fn query(
        &mut self,
        config: &Config,
        commands: &[Vec<&str>],
    ) -> Result<Vec<Value>, RedisError> {
        let convert_error = |error: io::Error| match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
                RedisError::Timeout(config.timeout)
            }
            _ => RedisError::from_transport(error),
        };
        let mut output = Vec::new();
        commands.iter().for_each(|command| write_command(&mut output, command));
        let written = self.set_timeouts().and_then(|()| self.transport.write_all(&output));
        written.and_then(|()| self.transport.flush()).map_err(convert_error)?;

        let mut replies = Vec::new();
        while replies.len() < commands.len() {
            if let Some(reply) = self.transport.take_reply()? {
                replies.push(reply);
                continue;
            }
            match self.set_timeouts().and_then(|()| self.transport.read_input()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) if matches!(replies.last(), Some(Value::Error(_))) => break,
                result => drop(result.map_err(convert_error)?),
            }
        }
        Ok(replies)
    }

    fn set_timeouts(&self) -> io::Result<()> {
        let timeout = Some(get_remaining_time(self.deadline)?);
        self.transport.socket.set_read_timeout(timeout)?;
        self.transport.socket.set_write_timeout(timeout)
    }
}

fn get_remaining_time(deadline: Instant) -> io::Result<Duration> {
    let remaining = deadline.checked_duration_since(Instant::now());
    remaining.filter(|time| !time.is_zero()).ok_or(io::ErrorKind::TimedOut.into())
}

fn connect_socket(
    config: &Config,
    (host, port): &Address,
    deadline: Instant,
) -> io::Result<Socket> {
    if config.mode == DeploymentMode::UnixSocket {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_write_timeout(Some(get_remaining_time(deadline)?))?;
        socket.connect(&SockAddr::unix(host)?)?;
        return Ok(socket);
    }
    let is_allowed = |address: &SocketAddr| config.is_ipv6.is_none_or(|v6| v6 == address.is_ipv6());
    let addresses: Vec<_> = (host.as_str(), *port).to_socket_addrs()?.filter(is_allowed).collect();
    let mut result =
        Err(io::Error::other(format!("{host:?} has no address of the requested family")));
    for (index, address) in addresses.iter().enumerate() {
        // An unreachable address must leave time for the others.
        let timeout = get_remaining_time(deadline)? / (addresses.len() - index).min(2) as u32;
        result = TcpStream::connect_timeout(address, timeout);
        if result.is_ok() {
            break;
        }
    }
    let stream = result?;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    Ok(stream.into())
}
