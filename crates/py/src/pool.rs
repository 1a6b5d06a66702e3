//! The calls behind `paceline._pool`.

use paceline::bindings;
use pyo3::prelude::*;

/// Replaces an inherited pool, since a server that was forked from a pool starts its own.
#[pyfunction]
pub fn join_pool(py: Python<'_>, supervisor_pid: u32) {
    py.detach(|| bindings::replace_pool(supervisor_pid, ""));
}

#[pyfunction]
pub fn remove_ended_pools(py: Python<'_>) {
    py.detach(bindings::remove_ended_pools);
}
