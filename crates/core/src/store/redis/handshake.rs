//! Opens a connection for script calls, and finds out how its endpoint shards keys.

use std::sync::atomic::Ordering;

use super::blocking::{BlockingConnection, ServerRole};
use super::config::{Address, Config, DeploymentMode};
use super::error::{RedisError, ServerErrorKind};
use super::keys::{KeyGrouping, KeyPrefix};
use super::resp::Value;
use crate::runtime::log::{Level, log};
use crate::store::operation::generate_epoch;

/// With two shards that hold 90% and 10% of the keys, all of these land on one once in 850 tries;
/// with two equal shards, once in 2^63.
const PROBE_KEY_COUNT: usize = 64;
const WRITE_PROBE_KEYS: &str =
    "for _, key in ipairs(KEYS) do redis.call('SET', key, '1', 'PX', '60000') end";
const DELETE_PROBE_KEYS: &str = "return redis.call('DEL', unpack(KEYS))";
/// A proxy closes the connection on a bare `INFO`. As a script, this also waits while the server
/// has paused writes for a failover, which `PING` does not.
const READ_MEMORY_INFO: &str = "return redis.pcall('INFO', 'memory')";

pub(super) struct Handshake {
    pub connection: BlockingConnection,
    /// `None` if the server rejected the probe's writes.
    pub grouping: Option<KeyGrouping>,
}

/// `sample_key` is a key that the user's ACL permits. The probe's keys have the same prefix.
pub(super) fn perform_handshake(
    config: &Config,
    address: &Address,
    sample_key: &str,
) -> Result<Handshake, RedisError> {
    let mut connection = BlockingConnection::open(config, address, ServerRole::Data)?;
    let read_memory_info = vec!["EVAL", READ_MEMORY_INFO, "0"];
    let (grouping, replies) = match config.mode {
        DeploymentMode::Cluster => {
            (Some(KeyGrouping::HashTag), connection.query(config, &[read_memory_info])?)
        }
        DeploymentMode::Sentinel { .. } => {
            let replies = connection.query(config, &[read_memory_info, vec!["ROLE"]])?;
            // If the ACL denies `ROLE`, the first write to a replica fails with `READONLY` instead.
            let role = replies.get(1).and_then(|reply| reply.as_array()?.first()?.as_str());
            if role.is_some_and(|role| role != "master") {
                return Err(RedisError::NotMaster);
            }
            (Some(KeyGrouping::Keyspace), replies)
        }
        DeploymentMode::Standalone | DeploymentMode::UnixSocket => {
            probe_grouping(&mut connection, config, sample_key)?
        }
    };
    replies.first().into_iter().for_each(|memory_info| warn_about_eviction(config, memory_info));
    Ok(Handshake { connection, grouping })
}

/// Writes keys of different hash tags in one script and reads them with `MGET`. A sharding proxy
/// sends the script to one shard and splits the `MGET`, so most keys are missing. An endpoint that
/// enforces slots rejects the script. The first of the returned replies is the memory information.
fn probe_grouping(
    connection: &mut BlockingConnection,
    config: &Config,
    sample_key: &str,
) -> Result<(Option<KeyGrouping>, Vec<Value>), RedisError> {
    let prefix = KeyPrefix::from_key(sample_key);
    let generate_key = |_| prefix.format_key(&format!("{:x}", generate_epoch()), ":probe");
    let keys: Vec<_> = (0..PROBE_KEY_COUNT).map(generate_key).collect();
    let key_count = PROBE_KEY_COUNT.to_string();
    let commands: [&[&str]; 3] = [
        &["EVAL", WRITE_PROBE_KEYS, &key_count],
        &["MGET"],
        &["EVAL", DELETE_PROBE_KEYS, &key_count],
    ];
    let commands = commands
        .map(|start| start.iter().copied().chain(keys.iter().map(String::as_str)).collect());
    let read_memory_info = vec!["EVAL", READ_MEMORY_INFO, "1", &keys[0]];
    let replies = connection.query(config, &[&[read_memory_info][..], &commands].concat())?;
    let grouping = match &replies[..] {
        [_, Value::Error(error), ..] => {
            (error.kind == ServerErrorKind::CrossSlot).then_some(KeyGrouping::HashTag)
        }
        [_, _, Value::Array(values), _] if !values.contains(&Value::Nil) => {
            Some(KeyGrouping::Keyspace)
        }
        [_, _, Value::Array(_), _] => Some(KeyGrouping::Key),
        _ => None,
    };
    Ok((grouping, replies))
}

/// The server's `maxmemory` and `maxmemory-policy`, if they let it evict keys.
pub(super) fn find_eviction_policy(info: &Value) -> Option<(&str, &str)> {
    let max_memory = info.get_info_field("maxmemory").filter(|bytes| *bytes != "0")?;
    Some((max_memory, info.get_info_field("maxmemory_policy").filter(|p| *p != "noeviction")?))
}

fn warn_about_eviction(config: &Config, memory_info: &Value) {
    if let Some((max_memory, policy)) = find_eviction_policy(memory_info)
        && !config.has_warned_about_eviction.swap(true, Ordering::Relaxed)
    {
        let message = format!(
            "Redis at {} has maxmemory {max_memory:?} and maxmemory-policy {policy:?}, so it can evict \
            usage and admit more than the limit: set maxmemory-policy to noeviction",
            config.redacted_url
        );
        log(Level::Warning, &message);
    }
}
