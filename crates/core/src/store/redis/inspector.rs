//! Recorded limits, raw records and server settings, for the `paceline` command.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_lite::future::block_on;
use futures_util::future::try_join_all;

use super::config::{Address, Config, DeploymentMode};
use super::endpoint::Endpoint;
use super::error::RedisError;
use super::handshake::{find_eviction_policy, perform_handshake};
use super::job::{Request, Response};
use super::keys::{KeyGrouping, KeyPrefix, format_store_glob, parse_name_and_key};
use super::resp::Value;
use super::scan::visit_matching_keys;
use super::topology::list_masters;
use super::values::ValueRequest;
use crate::error::Result;
use crate::store::inspector::{Finding, Inspector, LIMITS_KEYSPACE, StoredRule};
use crate::store::operation::IoMode;

impl Endpoint {
    /// Empty if the key does not exist.
    async fn read_value(&self, key: String) -> Result<Vec<u8>> {
        let request = Request::Value(ValueRequest { key, write: None });
        match self.get_client()?.call(request, IoMode::Async).await? {
            (_, Response::Value(bytes)) => Ok(bytes),
            _ => unreachable!("a value request has only a value response"),
        }
    }
}

fn format_limit_key(prefix: &str, name: &str) -> String {
    KeyPrefix::new(prefix, LIMITS_KEYSPACE).format_key(name, "")
}

/// Reads both layouts of `lua/init.lua`. `None` if `record` has neither.
fn decode_rules(record: &[u8]) -> Option<Vec<StoredRule>> {
    fn read_doubles<const COUNT: usize>(bytes: &[u8]) -> Option<([u64; COUNT], &[u8])> {
        let (doubles, rest) = bytes.split_at_checked(COUNT * 8)?;
        Some((
            std::array::from_fn(|index| f64::from_le_bytes(doubles.as_chunks().0[index]) as u64),
            rest,
        ))
    }
    let Some((&1, fields)) = record.split_first() else { return record.is_empty().then(Vec::new) };
    let ([id, _, _, expires_at, window_usage], mut slots) = read_doubles(fields)?;
    if id > 0 {
        return Some(vec![StoredRule { id, expires_at, window_usage }]);
    }
    let mut rules = Vec::new();
    while !slots.is_empty() {
        let ([id, expires_at, used, _, _, _, debt], rest) = read_doubles(slots)?;
        let (groups_length, rest) = rest.split_first_chunk()?;
        slots = rest.get(usize::from(u16::from_le_bytes(*groups_length))..)?;
        rules.push(StoredRule { id, expires_at, window_usage: used.saturating_add(debt) });
    }
    Some(rules)
}

/// The server's findings, and how its endpoint groups keys.
fn diagnose_master(
    config: &Config,
    master: &Address,
    sample_key: &str,
) -> Result<(Vec<Finding>, Option<KeyGrouping>), RedisError> {
    let mut handshake = perform_handshake(config, master, sample_key)?;
    // A proxy closes the connection on these commands.
    let replies = match handshake.grouping {
        Some(KeyGrouping::Key) => Vec::new(),
        _ => handshake.connection.query(config, &[vec!["INFO"], vec!["CONFIG", "GET", "save"]])?,
    };
    let info = replies.first().unwrap_or(&Value::Nil);
    let Some(version) = info.get_info_field("redis_version") else {
        let description = "unknown: a proxy or the ACL forbids INFO";
        let subjects = ["server", "eviction", "persistence"];
        return Ok((
            subjects.map(|subject| Finding::new(subject, description)).into(),
            handshake.grouping,
        ));
    };
    let eviction = match find_eviction_policy(info) {
        None => Finding::new("eviction", "none"),
        Some((max_memory, policy)) => {
            let description = format!(
                "{policy} at maxmemory {max_memory} can evict usage and admit more than the limit: \
                 set maxmemory-policy to noeviction"
            );
            Finding::new("eviction", description).problem_if(true)
        }
    };
    let save_points = replies.get(1).and_then(|reply| reply.as_array()?.get(1)?.as_str());
    let persistence = match (info.get_info_field("aof_enabled"), save_points) {
        (Some("1"), _) => "append-only file",
        (_, Some("")) => "none: a restart resets all usage",
        (_, Some(_)) => "snapshots: a crash loses the usage since the last one",
        (_, None) => "no append-only file; CONFIG is forbidden, so snapshots are unknown",
    };
    let server = match info.get_info_field("valkey_version") {
        Some(version) => format!("Valkey {version}"),
        None => format!("Redis {version}"),
    };
    let findings =
        vec![Finding::new("server", server), eviction, Finding::new("persistence", persistence)];
    Ok((findings, handshake.grouping))
}

fn diagnose_masters(config: &Config, prefix: &str) -> Result<Vec<Finding>, RedisError> {
    let (masters, mut findings, mut grouping) =
        (list_masters(config)?, Vec::<Finding>::new(), None);
    for master in &masters {
        let (master_findings, master_grouping) =
            diagnose_master(config, master, &format_limit_key(prefix, ""))?;
        grouping = master_grouping;
        // Masters that agree are reported once.
        for finding in master_findings {
            if !findings.contains(&finding) {
                findings.push(finding);
            }
        }
    }
    let topology = match (&config.mode, grouping) {
        (DeploymentMode::Cluster, _) => format!("a cluster of {} masters", masters.len()),
        (DeploymentMode::Sentinel { master_name }, _) => {
            format!("the master {master_name:?} under Sentinel")
        }
        (_, Some(KeyGrouping::Keyspace)) => "one server".into(),
        (_, Some(KeyGrouping::HashTag)) => "one endpoint that enforces slots".into(),
        (_, Some(KeyGrouping::Key)) => "a sharding proxy".into(),
        (_, None) => "unknown: the server rejected the probe's writes".into(),
    };
    findings.insert(0, Finding::new("topology", topology));
    Ok(findings)
}

impl Inspector for Endpoint {
    fn record_limit(&self, prefix: &str, name: &str, text: &str, ttl: Duration) -> bool {
        let request =
            ValueRequest { key: format_limit_key(prefix, name), write: Some((text.into(), ttl)) };
        self.get_client().map(|client| client.send_detached(Request::Value(request))).is_ok()
    }

    fn load_limit(&self, prefix: &str, name: &str) -> Result<Option<String>> {
        let bytes = block_on(self.read_value(format_limit_key(prefix, name)))?;
        Ok(String::from_utf8(bytes).ok().filter(|text| !text.is_empty()))
    }

    fn list_names(&self, prefix: &str, on_progress: &dyn Fn(u64)) -> Result<BTreeSet<String>> {
        let (mut names, mut key_count) = (BTreeSet::new(), 0);
        let sample_prefix = KeyPrefix::new(prefix, LIMITS_KEYSPACE);
        let scanned = visit_matching_keys(
            &self.config,
            &sample_prefix,
            &format_store_glob(prefix),
            |redis_keys| {
                for (name, key) in
                    redis_keys.iter().filter_map(|key| parse_name_and_key(prefix, key))
                {
                    let name = if name == LIMITS_KEYSPACE { key } else { &name };
                    if !names.contains(name) {
                        names.insert(name.to_owned());
                    }
                }
                key_count += redis_keys.len() as u64;
                on_progress(key_count);
            },
        );
        scanned.map(|()| names).map_err(|cause| self.config.build_error(cause))
    }

    fn read_rules(
        &self,
        prefix: &str,
        name: &str,
        keys: &[String],
    ) -> Result<Vec<Vec<StoredRule>>> {
        let key_prefix = KeyPrefix::new(prefix, name);
        let read_key = |redis_key: String| async move {
            let record = self.read_value(redis_key.clone()).await?;
            decode_rules(&record)
                .ok_or_else(|| self.config.build_error(RedisError::UnreadableKey(redis_key)))
        };
        block_on(try_join_all(keys.iter().map(|key| read_key(key_prefix.format_key(key, "")))))
    }

    fn diagnose(&self, prefix: &str) -> Result<Vec<Finding>> {
        diagnose_masters(&self.config, prefix).map_err(|cause| self.config.build_error(cause))
    }
}
