//! Plain URLs that lead to several shards: a proxy, or one endpoint that enforces slots.

use std::process::{Child, Command, Stdio};

use futures_lite::future::block_on;
use futures_util::future::join_all;
use paceline::{ErrorKind, EventLog, KeyQuery, Limiter, NewEvent, try_acquire_all};
use tempfile::NamedTempFile;

use crate::harness::{TimedTestGuard, build_limiter};
use crate::load::count_keys_with_ttls;
use crate::support::secure_server::{PASSWORD_IN_URL, add_minimal_user};
use crate::support::topology::{assign_slots, is_cluster_up};
use crate::support::{
    RedisServer, TEST_TIMEOUT, assert_error, build_isolated_store, find_free_port, wait_until,
};

/// twemproxy in front of four servers.
struct ShardingProxy {
    shards: [RedisServer; 4],
    port: u16,
    process: Child,
    _config: NamedTempFile,
}

impl ShardingProxy {
    fn start(uses_hash_tags: bool) -> Self {
        let (shards, port) = ([(); 4].map(|()| RedisServer::start()), find_free_port());
        let servers =
            shards.each_ref().map(|shard| format!("    - {}:1\n", shard.address())).concat();
        let hash_tag = if uses_hash_tags { "  hash_tag: \"{}\"\n" } else { "" };
        let config = NamedTempFile::new().unwrap();
        let yaml = format!(
            "pool:\n  listen: 127.0.0.1:{port}\n  redis: true\n  hash: murmur\n{hash_tag}  servers:\n{servers}"
        );
        std::fs::write(&config, yaml).unwrap();
        let process = Command::new("nutcracker")
            .args(["--stats-addr", "127.0.0.1", "--stats-port", &find_free_port().to_string()])
            .arg("--conf-file")
            .arg(config.path())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let proxy = Self { shards, port, process, _config: config };
        wait_until("the proxy listens", || {
            std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        proxy
    }

    fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }
}

impl Drop for ShardingProxy {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// A one-node cluster whose user has only the required ACL of a single server, and so no `CLUSTER` command.
fn start_slot_enforcing_server() -> (RedisServer, String) {
    let server = RedisServer::start_with(&["--cluster-enabled", "yes"]);
    add_minimal_user(&server);
    assign_slots(&server, 0, 1);
    wait_until("the cluster is up", || is_cluster_up(&server));
    let url = format!("redis://paceline:{PASSWORD_IN_URL}@{}", server.address());
    (server, url)
}

/// Runs concurrent calls on two limiters and an event log, in a different order each round, and
/// asserts that every key is admitted exactly its limit.
fn assert_exact_limits(url: &str) {
    const KEY_COUNT: usize = 40;
    let store = build_isolated_store(url).build().unwrap();
    let limiters = ["first", "second"]
        .map(|name| Limiter::builder("10/hour").name(name).store(store.clone()).build().unwrap());
    let log = EventLog::builder("10/hour")
        .kind("video", "7/hour")
        .name("posts")
        .store(store)
        .build()
        .unwrap();
    let (mut random, mut admitted) = (fastrand::Rng::with_seed(1), [[0; KEY_COUNT]; 3]);
    for round in 0..45 {
        let mut calls: Vec<_> =
            (0..3).flat_map(|target| (0..KEY_COUNT).map(move |key| (target, key))).collect();
        random.shuffle(&mut calls);
        let call = async |&(target, key): &(usize, usize)| match limiters.get(target) {
            Some(limiter) => limiter.try_acquire_async(key).await.unwrap().allowed(),
            None => log
                .add_async(key, NewEvent::new(round as u64).kind("video"))
                .await
                .unwrap()
                .counted(),
        };
        for ((target, key), is_admitted) in
            calls.iter().zip(block_on(join_all(calls.iter().map(call))))
        {
            admitted[*target][*key] += u32::from(is_admitted);
        }
    }
    assert_eq!(admitted, [[10; KEY_COUNT], [10; KEY_COUNT], [7; KEY_COUNT]]);

    let [first, second] = &limiters;
    for key in (0..10).map(|index| format!("joint {index}")) {
        let charge = || try_acquire_all([(first, &*key), (second, &*key), (first, "shared")]);
        first.reset("shared").unwrap();
        assert!(second.try_acquire((&*key, 4)).unwrap().allowed());
        assert_eq!((0..10).filter(|_| charge().unwrap().allowed()).count(), 6);
        let used =
            [first.peek(&key), second.peek(&key), first.peek("shared")].map(|d| d.unwrap().used());
        assert_eq!(used, [6, 10, 6]);
    }
}

#[test]
fn limits_are_exact_behind_twemproxy() {
    for uses_hash_tags in [false, true] {
        let (guard, proxy) = (TimedTestGuard::acquire(), ShardingProxy::start(uses_hash_tags));
        assert_exact_limits(&proxy.url());
        assert!(proxy.shards.iter().all(|shard| count_keys_with_ttls(shard) > 0));
        assert_eq!(guard.find_log_lines(&proxy.url()), [""; 0]);
    }
}

#[test]
fn list_keys_behind_twemproxy_fails_and_leaves_decisions_working() {
    let (_guard, proxy) = (TimedTestGuard::acquire(), ShardingProxy::start(true));
    let limiter = build_limiter(&proxy.url(), "10/hour", TEST_TIMEOUT);
    assert_eq!(limiter.try_acquire("k").unwrap().used(), 1);
    assert_error(limiter.list_keys(KeyQuery::default()), ErrorKind::Store, "sharding proxy");
    assert_eq!(limiter.try_acquire("k").unwrap().used(), 2);
}

#[test]
fn limits_are_exact_on_endpoint_that_enforces_slots() {
    let (guard, (server, url)) = (TimedTestGuard::acquire(), start_slot_enforcing_server());
    assert_exact_limits(&url);
    assert_eq!(guard.find_log_lines(&server.address()), [""; 0]);
}

#[test]
fn single_server_is_batched_and_keeps_no_probe_keys() {
    let (_guard, server) = (TimedTestGuard::acquire(), RedisServer::start());
    add_minimal_user(&server);
    let url = format!("redis://paceline:{PASSWORD_IN_URL}@{}", server.address());
    let limiter = build_limiter(&url, "10/hour", TEST_TIMEOUT);
    limiter.peek("k").unwrap();
    assert_eq!(server.query::<u64>(&["DBSIZE"]), 0);
    limiter.try_acquire("record the limit").unwrap();
    let before = server.count_script_calls();
    assert!(try_acquire_all((0..20).map(|key| (&limiter, key))).unwrap().allowed());
    assert_eq!(server.count_script_calls(), before + 1);
}

#[test]
fn batching_resumes_after_probe_failed_on_full_server() {
    let (_guard, server) =
        (TimedTestGuard::acquire(), RedisServer::start_with(&["--maxmemory", "1"]));
    let limiter = build_limiter(&server.url(), "1000000/hour", TEST_TIMEOUT);
    assert_error(limiter.try_acquire("k"), ErrorKind::Store, "out of memory");
    server.run_command("CONFIG SET maxmemory 0");
    wait_until("a call on two keys is one script", || {
        let before = server.count_script_calls();
        assert!(try_acquire_all([(&limiter, "a"), (&limiter, "b")]).unwrap().allowed());
        server.count_script_calls() == before + 1
    });
}

#[test]
fn evicting_server_is_logged_once() {
    for (max_memory, policy, expected_count) in
        [("50mb", "volatile-lru", 1), ("50mb", "noeviction", 0), ("0", "allkeys-lru", 0)]
    {
        let guard = TimedTestGuard::acquire();
        let server =
            RedisServer::start_with(&["--maxmemory", max_memory, "--maxmemory-policy", policy]);
        let limiter = build_limiter(&server.url(), "5/hour", TEST_TIMEOUT);
        for used in 1..=2 {
            assert_eq!(limiter.try_acquire("k").unwrap().used(), used);
            server.run_command("CLIENT KILL TYPE normal");
        }
        let lines = guard.find_log_lines(&server.address());
        assert_eq!(lines.len(), expected_count, "{lines:?}");
        assert!(lines.iter().all(|line| line.contains(policy) && line.contains("to noeviction")));
    }
}
