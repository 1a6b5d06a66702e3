//! A TCP proxy that injects network failures.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::support::{RedisServer, find_free_port, ms};

#[derive(Default)]
pub struct Network {
    pub server_port: AtomicU16,
    pub connections: AtomicU64,
    /// The number of upcoming replies to discard. Each closes its connection.
    pub replies_to_drop: AtomicU64,
    /// Replies wait while this is set.
    pub holds_replies: AtomicBool,
    /// Each reply waits this many milliseconds.
    pub delay: AtomicU64,
    /// The connections before this one forward no more bytes, and are never closed.
    pub first_live_connection: AtomicU64,
    /// The reply to the next command, which is then not forwarded.
    injected_reply: Mutex<Option<&'static str>>,
}

pub struct Proxy {
    pub network: Arc<Network>,
    port: u16,
}

impl Proxy {
    pub fn start(server: &RedisServer) -> Self {
        let network = Arc::new(Network { server_port: server.port.into(), ..Network::default() });
        let port = find_free_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let shared = network.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let number = shared.connections.fetch_add(1, Relaxed);
                let server = TcpStream::connect(("127.0.0.1", shared.server_port.load(Relaxed)));
                let Ok(server) = server else { continue };
                for (from, to, is_reply) in [(&client, &server, false), (&server, &client, true)] {
                    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let network = shared.clone();
                    std::thread::spawn(move || network.forward_bytes(from, to, number, is_reply));
                }
            }
        });
        Self { network, port }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }
}

impl Network {
    pub fn reject_next_command(&self, reply: &'static str) {
        *self.injected_reply.lock().unwrap() = Some(reply);
    }

    fn forward_bytes(&self, mut from: TcpStream, mut to: TcpStream, number: u64, is_reply: bool) {
        to.set_nodelay(true).unwrap();
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            if is_reply {
                let consume_drop =
                    || self.replies_to_drop.fetch_update(Relaxed, Relaxed, |n| n.checked_sub(1));
                if consume_drop().is_ok() {
                    break;
                }
                std::thread::sleep(ms(self.delay.load(Relaxed)));
                while self.holds_replies.load(Relaxed) {
                    std::thread::sleep(ms(1));
                }
            } else if let Some(reply) = self.injected_reply.lock().unwrap().take() {
                from.write_all(reply.as_bytes()).unwrap();
                continue;
            }
            let is_live = number >= self.first_live_connection.load(Relaxed);
            if is_live && to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        // Either may be closed already.
        let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    }
}
