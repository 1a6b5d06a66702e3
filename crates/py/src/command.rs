//! The call behind the `paceline` command.

use std::ffi::OsString;

use pyo3::prelude::*;

/// Returns the exit code. `arguments` excludes the program's name.
#[pyfunction]
pub fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| paceline_cli::run(arguments))
}
