//! Worker pools. JavaScript detects them; the core provides their storage.

use napi_derive::napi;
use paceline::bindings;

/// Joins the pool of `supervisor_pid`. `label` separates the pools of one supervisor.
#[napi(catch_unwind)]
pub fn join_pool(supervisor_pid: u32, label: String) {
    bindings::join_pool(supervisor_pid, &label);
}

/// Removes the storage of pools whose processes were all killed.
#[napi(catch_unwind)]
pub fn remove_ended_pools() {
    bindings::remove_ended_pools();
}
