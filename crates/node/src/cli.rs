//! The `paceline` command.

use napi_derive::napi;

/// Runs the command with `args`, which omit the program's name, and returns its exit code.
#[napi(catch_unwind)]
pub fn run_command(args: Vec<String>) -> u8 {
    paceline_cli::run(args.into_iter().map(Into::into).collect())
}
