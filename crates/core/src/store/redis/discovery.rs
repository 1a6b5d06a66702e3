//! Refreshes the topology: queries several servers at once, and takes the highest epoch.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::blocking::{BlockingConnection, BlockingTask};
use super::config::{Address, Config, DeploymentMode};
use super::error::RedisError;
use super::health::HealthTracker;
use super::topology::{Topology, fetch_topology};
use crate::runtime::reactor::IoContext;

const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(200);
/// How long a refresh waits for the other endpoints after the first reply.
const GRACE_PERIOD: Duration = Duration::from_millis(50);
/// A call whose server is unreachable waits for a refresh if the topology is older than this.
const MAX_TOPOLOGY_AGE: Duration = Duration::from_millis(500);
/// A replaced master accepts writes until Sentinel reconfigures it, so only a refresh reveals it.
const SENTINEL_REFRESH_INTERVAL: Duration = Duration::from_millis(500);
/// How many nodes of a cluster one refresh queries.
const CLUSTER_ENDPOINT_COUNT: usize = 3;

struct DiscoveryEndpoint {
    address: Address,
    connection: Option<BlockingConnection>,
    /// It may outlast its refresh, so that an endpoint with high latency is eventually connected.
    query: Option<BlockingTask<(BlockingConnection, Topology)>>,
    /// Whether its last query failed or is still pending.
    is_unreliable: bool,
}

#[derive(Default)]
struct Refresh {
    newest_topology: Option<Topology>,
    first_reply_at: Option<Instant>,
    error: Option<RedisError>,
}

pub(super) struct Discovery {
    pub topology: Topology,
    pub health: HealthTracker,
    config: Arc<Config>,
    /// Reliable endpoints come first.
    endpoints: Vec<DiscoveryEndpoint>,
    refresh: Option<Refresh>,
    is_refresh_requested: bool,
    refreshed_at: Option<Instant>,
}

impl DiscoveryEndpoint {
    fn new(address: &Address) -> Self {
        Self { address: address.clone(), connection: None, query: None, is_unreliable: false }
    }
}

impl Discovery {
    pub fn new(config: Arc<Config>) -> Self {
        Self {
            topology: match config.uses_discovery() {
                true => Topology::default(),
                false => Topology::from_master(config.seeds[0].clone()),
            },
            health: HealthTracker::new(&config, Some("topology")),
            endpoints: config.seeds.iter().map(DiscoveryEndpoint::new).collect(),
            refresh: None,
            is_refresh_requested: false,
            refreshed_at: None,
            config,
        }
    }

    pub fn request_refresh(&mut self) {
        self.is_refresh_requested = self.config.uses_discovery();
    }

    pub fn record_traffic(&mut self) {
        if matches!(self.config.mode, DeploymentMode::Sentinel { .. }) && self.refresh.is_none() {
            self.is_refresh_requested |= self.is_older_than(SENTINEL_REFRESH_INTERVAL);
        }
    }

    /// Whether a call with no reachable server waits for the next refresh instead of failing.
    pub fn may_wait_for_refresh(&self) -> bool {
        let is_failing = self.refresh.is_some() && self.health.error().is_some();
        self.config.uses_discovery() && self.is_older_than(MAX_TOPOLOGY_AGE) && !is_failing
    }

    pub fn needs_ticks(&self) -> bool {
        self.is_refresh_requested || self.refresh.is_some() || self.health.is_recovering()
    }

    fn is_older_than(&self, age: Duration) -> bool {
        self.refreshed_at.is_none_or(|at| at.elapsed() >= age)
    }

    /// Returns whether a refresh has just finished.
    pub fn poll(&mut self, context: &IoContext<'_>) -> bool {
        for endpoint in &mut self.endpoints {
            let result =
                endpoint.query.as_mut().and_then(|query| query.try_take_result(&self.config));
            let Some(result) = result else { continue };
            (endpoint.query, endpoint.is_unreliable) = (None, result.is_err());
            let result = result.map(|(connection, topology)| {
                endpoint.connection = Some(connection);
                topology
            });
            if let Some(refresh) = &mut self.refresh {
                refresh.record_reply(result);
            }
        }
        if self.is_refresh_requested
            && self.refresh.is_none()
            && self.is_older_than(MIN_REFRESH_INTERVAL)
        {
            self.start_refresh(context);
        }
        let is_complete = |refresh: &mut Refresh| {
            refresh.first_reply_at.is_some_and(|at| at.elapsed() >= GRACE_PERIOD)
                || self.endpoints.iter().all(|endpoint| endpoint.query.is_none())
        };
        self.refresh.take_if(is_complete).map(|refresh| self.finish_refresh(refresh)).is_some()
    }

    fn start_refresh(&mut self, context: &IoContext<'_>) {
        let queries_subset =
            self.config.mode == DeploymentMode::Cluster && !self.topology.is_empty();
        for (index, endpoint) in self.endpoints.iter_mut().enumerate() {
            let connection = endpoint.connection.take();
            if queries_subset && index >= CLUSTER_ENDPOINT_COUNT {
                endpoint.query = None;
            } else if endpoint.query.is_none() {
                let (config, address) = (self.config.clone(), endpoint.address.clone());
                let query = BlockingTask::spawn(context, move || {
                    fetch_topology(&config, &address, connection)
                });
                (endpoint.query, endpoint.is_unreliable) = (Some(query), true);
            }
        }
        (self.refresh, self.is_refresh_requested) = (Some(Refresh::default()), false);
    }

    fn finish_refresh(&mut self, refresh: Refresh) {
        self.refreshed_at = Some(Instant::now());
        if let Some(topology) = refresh.newest_topology {
            self.health.record_success();
            self.topology = topology;
            self.update_endpoints();
        } else if let Some(error) = refresh.error {
            self.health.record_failure(error);
        }
        // The sort is stable, so failing endpoints rotate to the back.
        self.endpoints.sort_by_key(|endpoint| endpoint.is_unreliable);
    }

    fn update_endpoints(&mut self) {
        let (seeds, members) = (&self.config.seeds, &self.topology.members);
        self.endpoints
            .retain(|endpoint| seeds.iter().chain(members).any(|known| *known == endpoint.address));
        for member in members {
            if self.endpoints.iter().all(|endpoint| endpoint.address != *member) {
                self.endpoints.push(DiscoveryEndpoint::new(member));
            }
        }
    }
}

impl Refresh {
    fn record_reply(&mut self, result: Result<Topology, RedisError>) {
        match result {
            Ok(topology) => {
                self.first_reply_at.get_or_insert_with(Instant::now);
                if self.newest_topology.as_ref().is_none_or(|newest| newest.epoch <= topology.epoch)
                {
                    self.newest_topology = Some(topology);
                }
            }
            // Keep the earlier error: a connection failure is less specific than any other.
            Err(RedisError::Connect(_)) if self.error.is_some() => {}
            Err(error) => self.error = Some(error),
        }
    }
}
