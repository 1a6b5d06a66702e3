//! Reads from one Sentinel or cluster node which master owns which slots.

use std::collections::BTreeSet;
use std::time::Instant;

use super::blocking::{BlockingConnection, ServerRole};
use super::config::{Address, Config, DeploymentMode};
use super::error::{RedisError, ServerError};
use super::keys::SLOT_COUNT;
use super::resp::Value;

#[derive(Default)]
pub(super) struct Topology {
    /// Increases with each failover.
    pub epoch: u64,
    /// The last slot of each range with its master, in slot order.
    ranges: Vec<(u16, Address)>,
    /// A cluster's masters and replicas.
    pub members: Vec<Address>,
}

impl Topology {
    pub fn from_master(master: Address) -> Self {
        Self { ranges: vec![(SLOT_COUNT - 1, master)], ..Self::default() }
    }

    /// An unassigned slot maps to an adjacent range's master, whose error reply explains the failure.
    pub fn get_master(&self, slot: u16) -> Option<&Address> {
        let index = self.ranges.partition_point(|(last_slot, _)| *last_slot < slot);
        self.ranges.get(index).or(self.ranges.last()).map(|(_, master)| master)
    }

    pub fn is_master(&self, address: &Address) -> bool {
        self.ranges.iter().any(|(_, master)| master == address)
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }
}

/// The sorted addresses of the masters, according to the first seed that replies. Blocks.
pub(super) fn list_masters(config: &Config) -> Result<Vec<Address>, RedisError> {
    if !config.uses_discovery() {
        return Ok(config.seeds.clone());
    }
    let fetch = |seed| fetch_topology(config, seed, None);
    let (_, topology) = config.seeds[1..]
        .iter()
        .fold(fetch(&config.seeds[0]), |result, seed| result.or_else(|_| fetch(seed)))?;
    let masters: BTreeSet<_> = topology.ranges.into_iter().map(|(_, master)| master).collect();
    Ok(masters.into_iter().collect())
}

/// Queries `endpoint` on `cached_connection`, or on a new connection if that fails. Blocks.
pub(super) fn fetch_topology(
    config: &Config,
    endpoint: &Address,
    cached_connection: Option<BlockingConnection>,
) -> Result<(BlockingConnection, Topology), RedisError> {
    if let Some(mut connection) = cached_connection {
        connection.deadline = Instant::now() + config.connect_timeout;
        match query_topology(config, endpoint, &mut connection) {
            Ok(topology) => return Ok((connection, topology)),
            Err(error @ RedisError::Timeout(_)) => return Err(error),
            Err(_) => {}
        }
    }
    let role = if config.mode == DeploymentMode::Cluster {
        ServerRole::Data
    } else {
        ServerRole::Sentinel
    };
    let mut connection = BlockingConnection::open(config, endpoint, role)?;
    query_topology(config, endpoint, &mut connection).map(|topology| (connection, topology))
}

fn query_topology(
    config: &Config,
    endpoint: &Address,
    connection: &mut BlockingConnection,
) -> Result<Topology, RedisError> {
    // The epoch is read first, so the addresses are at least as new as it is.
    let commands = match &config.mode {
        // `SENTINEL MASTER` reports the old address until the failover has ended.
        DeploymentMode::Sentinel { master_name } => [
            vec!["SENTINEL", "MASTER", master_name],
            vec!["SENTINEL", "GET-MASTER-ADDR-BY-NAME", master_name],
        ],
        _ => [vec!["CLUSTER", "INFO"], vec!["CLUSTER", "SLOTS"]],
    };
    let replies = connection.query(config, &commands)?.into_iter().map(Value::into_result);
    let topology = match &replies.collect::<Result<Vec<_>, _>>()?[..] {
        [info, slots] if config.mode == DeploymentMode::Cluster => {
            parse_cluster(endpoint, info, slots)
        }
        [state, address] => parse_sentinel(state, address),
        _ => None,
    };
    let topology = topology.ok_or(RedisError::InvalidTopologyReply)?;
    if topology.is_empty() { Err(RedisError::NoSlotsAssigned) } else { Ok(topology) }
}

fn parse_sentinel(state: &Value, address: &Value) -> Option<Topology> {
    let mut fields = state.as_array()?.as_chunks().0.iter();
    let epoch = fields.find(|[name, _]| name.as_str() == Some("config-epoch"));
    let [host, port] = address.as_array()? else { return None };
    Some(Topology {
        epoch: epoch.and_then(|[_, value]| value.to_integer()).unwrap_or(0),
        ..Topology::from_master((host.as_str()?.into(), port.to_integer()?))
    })
}

fn parse_cluster(endpoint: &Address, info: &Value, slots: &Value) -> Option<Topology> {
    let epoch = info.get_info_field("cluster_current_epoch").and_then(|epoch| epoch.parse().ok());
    let mut topology = Topology { epoch: epoch.unwrap_or(0), ..Topology::default() };
    for range in slots.as_array()? {
        let [_, last_slot, servers @ ..] = range.as_array()? else { return None };
        for (index, server) in servers.iter().enumerate() {
            let Some([host, port, ..]) = server.as_array() else { continue };
            let address =
                resolve_address(endpoint, host.as_str().unwrap_or_default(), port.to_integer()?);
            if index == 0 {
                topology.ranges.push((last_slot.to_integer()?, address.clone()));
            }
            topology.members.push(address);
        }
    }
    topology.ranges.sort();
    topology.members.sort();
    topology.members.dedup();
    Some(topology)
}

/// The target of a `MOVED slot host:port` or `ASK slot host:port` reply from `endpoint`.
pub(super) fn parse_redirection(endpoint: &Address, error: &ServerError) -> Option<Address> {
    let (host, port) = error.message.split(' ').nth(2)?.rsplit_once(':')?;
    Some(resolve_address(endpoint, host, port.parse().ok()?))
}

/// An empty `host` means the host of the `endpoint` that reported it.
fn resolve_address(endpoint: &Address, host: &str, port: u16) -> Address {
    (if host.is_empty() { &endpoint.0 } else { host }.to_owned(), port)
}
