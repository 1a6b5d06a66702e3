//! Real Redis processes on loopback.

use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use redis::{FromRedisValue, RedisResult};
use tokio::net::TcpSocket;

use super::wait_until;

/// Stops the server when its input closes, which also happens if the tests crash or keep it in a
/// static. Exits at once if the server does. A Sentinel needs a file to write to.
const SUPERVISOR: &str = r#"
    dir=$(mktemp -d); exec 3<&0; program=$1; shift; : > "$dir/conf"
    "$program" "$dir/conf" --dir "$dir" "$@" & server=$!
    (read -r _ <&3; kill -KILL $server) 2>/dev/null &
    wait $server 2>/dev/null; rm -rf "$dir"
"#;

pub struct RedisServer {
    pub port: u16,
    supervisor: Child,
    /// Unknown if the server requires a password.
    process_id: Option<u32>,
}

/// A port below the ephemeral range, so that it stays free while its server is down. Its cluster
/// bus port (10,000 higher) is free too. Concurrent tests never get the same port.
pub fn find_free_port() -> u16 {
    static NEXT_INDEX: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..10_000).into());
    // The socket does not listen: a child that another test is spawning would briefly inherit it.
    let is_free = |port: u16| {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], port).into()).is_ok()
    };
    let mut ports = std::iter::repeat_with(|| {
        12_000 + (NEXT_INDEX.fetch_add(1, Ordering::Relaxed) % 10_000) as u16
    });
    ports.find(|port| is_free(*port) && is_free(port + 10_000)).unwrap()
}

impl RedisServer {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(options: &[&str]) -> Self {
        Self::start_on(find_free_port(), options)
    }

    /// Returns once the server has loaded its data.
    pub fn start_on(port: u16, options: &[&str]) -> Self {
        let program = std::env::var("REDIS_SERVER").unwrap_or("redis-server".into());
        let supervisor = Command::new("sh")
            .args(["-c", SUPERVISOR, "sh", &program, "--bind", "127.0.0.1", "--save", ""])
            .args(["--port", &port.to_string()])
            .args(options)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let mut server = Self { port, supervisor, process_id: None };
        wait_until("Redis responds", || {
            assert!(server.supervisor.try_wait().unwrap().is_none(), "{program} did not start");
            server
                .try_query::<()>(&["PING"])
                .err()
                .is_none_or(|error| error.code() == Some("NOAUTH"))
        });
        server.process_id = server
            .try_query(&["INFO"])
            .ok()
            .and_then(|info: redis::InfoDict| info.get("process_id"));
        server
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn try_query<T: FromRedisValue>(&self, command: &[&str]) -> RedisResult<T> {
        let mut connection = redis::Client::open(self.url())?.get_connection()?;
        redis::cmd(command[0]).arg(&command[1..]).query(&mut connection)
    }

    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, command: &[&str]) -> T {
        self.try_query(command).unwrap()
    }

    /// Runs a command whose arguments have no spaces.
    #[track_caller]
    pub fn run_command(&self, command: &str) {
        self.query::<redis::Value>(&command.split(' ').collect::<Vec<_>>());
    }

    /// One field of `INFO`, or an empty string.
    pub fn get_info(&self, field: &str) -> String {
        self.query::<redis::InfoDict>(&["INFO"]).get(field).unwrap_or_default()
    }

    /// The keys that match `pattern`, other than recorded limits.
    pub fn list_usage_keys(&self, pattern: &str) -> Vec<String> {
        let keys: Vec<String> = self.query(&["KEYS", pattern]);
        keys.into_iter().filter(|key| !key.contains(":%00limits:")).collect()
    }

    pub fn count_usage_keys(&self) -> usize {
        self.list_usage_keys("*").len()
    }

    /// The number of `EVAL` and `EVALSHA` calls so far.
    pub fn count_script_calls(&self) -> u64 {
        let stats: String = self.query(&["INFO", "commandstats"]);
        let scripts = stats.lines().filter(|line| line.starts_with("cmdstat_eval"));
        scripts.map(|line| line.split(['=', ',']).nth(1).unwrap().parse::<u64>().unwrap()).sum()
    }

    /// Sends the server a signal such as `STOP`.
    #[allow(dead_code, reason = "the fault tests use it")]
    pub fn send_signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.process_id.unwrap());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }
}

impl Drop for RedisServer {
    fn drop(&mut self) {
        // `wait` closes the supervisor's input first.
        self.supervisor.wait().unwrap();
    }
}
