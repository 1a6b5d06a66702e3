//! Lists a limiter's keys with `SCAN`, master by master. It has a connection of its own, so that
//! decisions never queue behind it.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures_channel::oneshot;

use super::blocking::BlockingConnection;
use super::config::{Address, Config};
use super::error::RedisError;
use super::handshake::perform_handshake;
use super::keys::{KeyGrouping, KeyPrefix};
use super::resp::Value;
use super::topology::list_masters;
use crate::runtime::sync::lock;
use crate::store::backend::KeyPage;

/// The position of a scan: an index into the sorted masters, and that master's `SCAN` cursor.
#[derive(Clone, Copy, Default)]
struct ScanCursor {
    master_index: u64,
    server_cursor: u64,
}

impl ScanCursor {
    fn decode(bytes: &[u8]) -> Self {
        let mut numbers = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        Self {
            master_index: numbers.next().unwrap_or(0),
            server_cursor: numbers.next().unwrap_or(0),
        }
    }

    fn encode(self) -> Vec<u8> {
        [self.master_index, self.server_cursor].map(u64::to_le_bytes).concat()
    }
}

struct ScanSession {
    master_index: u64,
    master_count: u64,
    connection: BlockingConnection,
}

/// Keeps the connection between the pages of a scan.
#[derive(Default)]
pub(super) struct Scanner(Mutex<Option<ScanSession>>);

impl Scanner {
    pub async fn scan_page(
        self: Arc<Self>,
        config: Arc<Config>,
        prefix: KeyPrefix,
        cursor: &[u8],
        max_count: usize,
    ) -> Result<KeyPage, RedisError> {
        let (cursor, (sender, receiver)) = (ScanCursor::decode(cursor), oneshot::channel());
        let work = move || drop(sender.send(self.fetch_page(&config, &prefix, cursor, max_count)));
        let builder = std::thread::Builder::new().name("paceline-scan".into());
        builder.spawn(work).map_err(RedisError::Runtime)?;
        receiver.await.map_err(|_| RedisError::TaskPanicked)?
    }

    fn fetch_page(
        &self,
        config: &Config,
        prefix: &KeyPrefix,
        cursor: ScanCursor,
        max_count: usize,
    ) -> Result<KeyPage, RedisError> {
        let scan = |mut session: ScanSession| {
            let (keys, server_cursor) =
                session.scan(config, &prefix.format_glob(), cursor.server_cursor, max_count)?;
            let keys =
                keys.iter().filter_map(|key| prefix.parse_key(key)).map(String::from).collect();
            let master_index = cursor.master_index + u64::from(server_cursor == 0);
            let is_finished = master_index >= session.master_count;
            *lock(&self.0) = (server_cursor != 0).then_some(session);
            let next_cursor =
                (!is_finished).then(|| ScanCursor { master_index, server_cursor }.encode());
            Ok(KeyPage { keys, next_cursor })
        };
        let cached =
            lock(&self.0).take().filter(|session| session.master_index == cursor.master_index);
        match cached.map(scan) {
            None | Some(Err(RedisError::ConnectionLost(_))) => {
                scan(ScanSession::open(config, prefix, cursor.master_index)?)
            }
            Some(result) => result,
        }
    }
}

/// Calls `visit` with each page of the Redis keys that match `pattern`. Blocks. The ACL permits keys
/// that start with `sample_prefix`.
pub(super) fn visit_matching_keys(
    config: &Config,
    sample_prefix: &KeyPrefix,
    pattern: &str,
    mut visit: impl FnMut(&[String]),
) -> Result<(), RedisError> {
    let (mut session, mut cursor) = (ScanSession::open(config, sample_prefix, 0)?, 0);
    loop {
        let (keys, next_cursor) = session.scan(config, pattern, cursor, 1000)?;
        visit(&keys);
        cursor = next_cursor;
        if cursor == 0 && session.master_index + 1 >= session.master_count {
            return Ok(());
        } else if cursor == 0 {
            session = ScanSession::open(config, sample_prefix, session.master_index + 1)?;
        }
    }
}

impl ScanSession {
    fn open(config: &Config, prefix: &KeyPrefix, master_index: u64) -> Result<Self, RedisError> {
        let masters: Vec<Address> = list_masters(config)?;
        let master = masters.get(master_index as usize).ok_or(RedisError::TopologyChanged)?;
        let handshake = perform_handshake(config, master, &prefix.format_key("", ""))?;
        if handshake.grouping == Some(KeyGrouping::Key) {
            return Err(RedisError::ScanThroughProxy);
        }
        Ok(Self {
            master_index,
            master_count: masters.len() as u64,
            connection: handshake.connection,
        })
    }

    /// Returns the Redis keys of one page, and the server's next cursor.
    fn scan(
        &mut self,
        config: &Config,
        pattern: &str,
        cursor: u64,
        max_count: usize,
    ) -> Result<(Vec<String>, u64), RedisError> {
        let (cursor, count) = (cursor.to_string(), max_count.max(1).to_string());
        self.connection.deadline = Instant::now() + config.connect_timeout;
        let command = vec!["SCAN", &cursor, "MATCH", pattern, "COUNT", &count];
        let reply =
            self.connection.query(config, &[command])?.pop().unwrap_or(Value::Nil).into_result()?;
        let decode = || {
            let [next_cursor, keys] = reply.as_array()? else { return None };
            let keys = keys.as_array()?.iter().filter_map(Value::as_str);
            Some((keys.map(String::from).collect(), next_cursor.as_str()?.parse().ok()?))
        };
        decode().ok_or(RedisError::InvalidProtocol)
    }
}
