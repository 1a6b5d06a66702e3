//! A Redis process on loopback.

use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

pub struct Server {
    process: Child,
    pub url: String,
}

fn find_free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

impl Server {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// A cluster of one master, which keeps its configuration in `directory`.
    pub fn start_cluster(directory: &Path) -> Self {
        let (directory, bus) = (directory.to_str().unwrap(), find_free_port().to_string());
        let server = Self::start_with(&[
            "--cluster-enabled",
            "yes",
            "--cluster-port",
            &bus,
            "--dir",
            directory,
        ]);
        let mut connection = redis::Client::open(&*server.url).unwrap().get_connection().unwrap();
        let mut cluster = |arguments: &[&str]| {
            redis::cmd("CLUSTER").arg(arguments).query::<String>(&mut connection).unwrap()
        };
        cluster(&["ADDSLOTSRANGE", "0", "16383"]);
        while !cluster(&["INFO"]).contains("cluster_state:ok") {
            std::thread::sleep(Duration::from_millis(50));
        }
        server
    }

    fn start_with(options: &[&str]) -> Self {
        let port = find_free_port();
        let process = Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()))
            .args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""])
            .args(options)
            .stdout(Stdio::null())
            .spawn()
            .expect("redis-server");
        let server = Self { process, url: format!("redis://127.0.0.1:{port}") };
        let pause = || std::thread::sleep(Duration::from_millis(20));
        (0..500)
            .find(|_| server.get_cpu_seconds().inspect_err(|_| pause()).is_ok())
            .expect("Redis to start");
        server
    }

    fn get_info(&self) -> redis::RedisResult<redis::InfoDict> {
        let mut connection = redis::Client::open(&*self.url)?.get_connection()?;
        redis::cmd("INFO").arg("all").query(&mut connection)
    }

    pub fn get_cpu_seconds(&self) -> redis::RedisResult<f64> {
        let info = self.get_info()?;
        Ok(["used_cpu_sys", "used_cpu_user"]
            .iter()
            .map(|field| info.get::<f64>(field).unwrap())
            .sum())
    }

    pub fn get_used_bytes(&self) -> f64 {
        self.get_info().unwrap().get("used_memory").unwrap()
    }

    pub fn count_script_calls(&self) -> f64 {
        let info = self.get_info().unwrap();
        let stats = ["cmdstat_eval", "cmdstat_evalsha"].map(|field| info.get::<String>(field));
        stats
            .iter()
            .flatten()
            .map(|line| line.split(['=', ',']).nth(1).unwrap().parse::<f64>().unwrap())
            .sum()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}
