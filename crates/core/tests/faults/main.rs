//! Redis failures, deployments and leases. See `harness.rs` for how these tests measure real time.

#![cfg(unix)]

mod authentication;
mod cluster;
mod connections;
mod failure_policies;
mod fork;
mod harness;
mod leases;
mod load;
mod outages;
mod providers;
mod proxy;
mod reactor;
mod sentinel;
mod sharding;
#[allow(dead_code, unused_imports, reason = "it also serves the behaviour suite")]
#[path = "../suite/support/mod.rs"]
mod support;
mod urls;
