//! A cluster, and a master and replica under Sentinels. Both are used as the manual's ACL users.

#![allow(dead_code, reason = "the fault tests use the rest")]

use std::collections::HashMap;

use super::secure_server::{PASSWORD_IN_URL, add_data_user, add_documented_user};
use super::{RedisServer, wait_until};

const SLOT_COUNT: usize = 16384;

/// The milliseconds after which an unresponsive master is replaced.
#[derive(Clone, Copy)]
pub enum Failover {
    Soon = 1500,
    /// Longer than any stall of a loaded machine.
    Never = 30_000,
}

fn start_data_server(options: &[&str]) -> RedisServer {
    let server = RedisServer::start_with(&[&["--repl-diskless-sync-delay", "0"], options].concat());
    add_data_user(&server);
    server
}

fn join_addresses(servers: &[RedisServer]) -> String {
    servers.iter().map(RedisServer::address).collect::<Vec<_>>().join(",")
}

/// Waits until the replica has reached the master's current offset.
pub fn wait_for_replication(master: &RedisServer, replica: &RedisServer) {
    let offset =
        |server: &RedisServer| server.get_info("master_repl_offset").parse::<u64>().unwrap();
    wait_until("the replica is linked", || replica.get_info("master_link_status") == "up");
    let target = offset(master);
    wait_until("the replica has caught up", || offset(replica) >= target);
}

pub fn is_master(server: &RedisServer) -> bool {
    server.get_info("role") == "master"
}

pub fn get_node_id(server: &RedisServer) -> String {
    server.query(&["CLUSTER", "MYID"])
}

pub fn is_cluster_up(server: &RedisServer) -> bool {
    server.query::<String>(&["CLUSTER", "INFO"]).contains("cluster_state:ok")
}

/// Gives the `index`th of `count` masters its share of the slots.
pub fn assign_slots(master: &RedisServer, index: usize, count: usize) {
    let slots =
        (index * SLOT_COUNT / count..(index + 1) * SLOT_COUNT / count).map(|slot| slot.to_string());
    master.run_command(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
    master.run_command(&format!("CLUSTER ADDSLOTS {}", slots.collect::<Vec<_>>().join(" ")));
}

pub struct Cluster {
    pub masters: Vec<RedisServer>,
    /// In the order of their masters.
    pub replicas: Vec<RedisServer>,
}

impl Cluster {
    pub fn start(failover: Failover) -> Self {
        let down_after = &(failover as u32).to_string();
        let node = |_| {
            let node = start_data_server(&[
                "--cluster-enabled",
                "yes",
                "--cluster-node-timeout",
                down_after,
            ]);
            add_documented_user(&node, "+asking");
            node
        };
        let [masters, replicas] = [(); 2].map(|()| (0..3).map(node).collect::<Vec<_>>());
        masters.iter().enumerate().for_each(|(index, master)| assign_slots(master, index, 3));
        let cluster = Self { masters, replicas };
        for (index, node) in cluster.nodes().enumerate() {
            for other in cluster.nodes().take(index) {
                node.run_command(&format!("CLUSTER MEET 127.0.0.1 {}", other.port));
            }
        }
        for (master, replica) in cluster.masters.iter().zip(&cluster.replicas) {
            let replicate = ["CLUSTER", "REPLICATE", &get_node_id(master)];
            wait_until("a replica knows its master", || {
                replica.try_query::<()>(&replicate).is_ok()
            });
        }
        let is_converged = |node: &RedisServer| {
            let nodes: String = node.query(&["CLUSTER", "NODES"]);
            nodes.matches("slave").count() == 3 && is_cluster_up(node)
        };
        wait_until("the cluster has formed", || cluster.nodes().all(is_converged));
        cluster
    }

    pub fn nodes(&self) -> impl Iterator<Item = &RedisServer> {
        self.masters.iter().chain(&self.replicas)
    }

    /// It names only the first master.
    pub fn url(&self) -> String {
        format!("redis+cluster://paceline:{PASSWORD_IN_URL}@{}", self.masters[0].address())
    }
}

pub struct Sentinels {
    pub master: RedisServer,
    pub replica: RedisServer,
    pub sentinels: Vec<RedisServer>,
}

impl Sentinels {
    pub fn start(failover: Failover) -> Self {
        let down_after = failover as u32;
        let master = start_data_server(&[]);
        let replica = start_data_server(&["--replicaof", "127.0.0.1", &master.port.to_string()]);
        wait_for_replication(&master, &replica);
        let sentinel = |_| {
            let sentinel = RedisServer::start_with(&["--sentinel"]);
            add_documented_user(&sentinel, "+sentinel");
            sentinel.run_command(&format!("SENTINEL MONITOR main 127.0.0.1 {} 2", master.port));
            sentinel
                .run_command(&format!("SENTINEL SET main down-after-milliseconds {down_after}"));
            sentinel.run_command("SENTINEL SET main failover-timeout 3000");
            sentinel
        };
        let sentinels = (0..3).map(sentinel).collect();
        Self { master, replica, sentinels }
    }

    /// Waits until they have discovered each other and the replica, which a failover requires.
    pub fn wait_for_discovery(&self) {
        let is_converged = |sentinel: &RedisServer| {
            let [peers, replicas] = ["SENTINELS", "REPLICAS"].map(|subcommand| {
                sentinel.query::<Vec<HashMap<String, String>>>(&["SENTINEL", subcommand, "main"])
            });
            peers.len() == 2 && replicas.iter().any(|replica| replica["master-link-status"] == "ok")
        };
        wait_until("the Sentinels know each other", || self.sentinels.iter().all(is_converged));
    }

    /// Whether any of them reports the replica as the master.
    pub fn have_failed_over(&self) -> bool {
        self.sentinels.iter().any(|sentinel| {
            let master = sentinel.try_query(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main"]);
            master.is_ok_and(|(_, port): (String, u16)| port == self.replica.port)
        })
    }

    pub fn url(&self) -> String {
        let (login, hosts) =
            (format!("paceline:{PASSWORD_IN_URL}"), join_addresses(&self.sentinels));
        let sentinel_login = format!("sentinel_user=paceline&sentinel_password={PASSWORD_IN_URL}");
        format!("redis+sentinel://{login}@{hosts}/main/1?{sentinel_login}")
    }
}
