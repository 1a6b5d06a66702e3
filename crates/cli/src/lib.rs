//! The `paceline` command, as a library so that the Python and Node packages run the same code.

mod arguments;
mod check;
mod corrections;
mod doctor;
mod error;
mod listing;
mod output;
mod target;
mod usage;

use std::ffi::OsString;
use std::io::{self, Write};

use arguments::{Arguments, Command};
use clap::Parser;
use error::{CommandError, EXIT_FAILURE, EXIT_USAGE};
use output::Report;

/// Runs the command with `arguments`, which exclude the program's name, and returns its exit code.
pub fn run(arguments: Vec<OsString>) -> u8 {
    let arguments =
        match Arguments::try_parse_from(["paceline".into()].into_iter().chain(arguments)) {
            Ok(arguments) => arguments,
            Err(error) => {
                let _ = error.print().and_then(|()| io::stdout().flush());
                return if error.use_stderr() { EXIT_USAGE } else { 0 };
            }
        };
    let run_and_print = || {
        let report = run_command(&arguments)?;
        report.print(arguments.json)?;
        Ok(if report.has_problems { EXIT_FAILURE } else { 0 })
    };
    // The panic's message has been printed, and it must not unwind into a binding.
    match std::panic::catch_unwind(run_and_print).unwrap_or(Ok(EXIT_FAILURE)) {
        Ok(exit_code) => exit_code,
        // The reader, such as `head`, has all that it needs.
        Err(CommandError::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => 0,
        Err(error) => {
            let _ = writeln!(
                io::stderr(),
                "paceline: {}",
                output::escape_unprintable(&error.to_string())
            );
            error.get_exit_code()
        }
    }
}

fn run_command(arguments: &Arguments) -> Result<Report, CommandError> {
    let store = &arguments.store;
    match &arguments.command {
        Command::Stores => Ok(listing::list_stores()),
        Command::Limiters => listing::list_limiters(store),
        Command::Top(options) if options.watch => {
            usage::watch_top_keys(store, options, arguments.json)
        }
        Command::Top(options) => usage::list_top_keys(store, options),
        Command::Get { key, limits } => usage::get_key_usage(store, key, limits),
        Command::Block { key, duration } => corrections::block_key(store, key, *duration),
        Command::Unblock { key } => corrections::unblock_key(store, key),
        Command::Reset { key } => corrections::reset_key(store, key),
        Command::Check { limit_or_policy_file } => {
            check::check_limit_or_policy(limit_or_policy_file)
        }
        Command::Doctor => doctor::diagnose_store(store),
    }
}
