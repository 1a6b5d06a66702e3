//! The command line. The doc comments are its help text.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use paceline::bindings::parse_duration;

const EXAMPLES: &str = "\
Examples:
  paceline stores
  export PACELINE_STORE=redis://localhost
  paceline top --limited
  paceline get api alice
  paceline block api 192.0.2.7 15m
  paceline unblock api alice
  paceline check '100/minute; 8 concurrent'

Exit codes:
  0  success
  1  the store failed, or doctor found a problem
  2  an argument, name, limit or policy file is invalid";

/// Shows who is rate limited, and corrects it, in a store that other processes use.
#[derive(Parser)]
#[command(name = "paceline", bin_name = "paceline", version, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub store: StoreOptions,
    /// Print JSON instead of a table
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
}

#[derive(Args)]
#[command(next_display_order = 101)]
pub struct StoreOptions {
    /// A Redis, file:// or shm:// URL, or a pool:// URL that `paceline stores` prints
    // The URL can hold a password, so the help does not show the variable's value.
    #[arg(
        long = "store",
        value_name = "URL",
        env = "PACELINE_STORE",
        hide_env_values = true,
        global = true
    )]
    pub url: Option<String>,
    /// The store's key prefix
    #[arg(long, default_value = "paceline", global = true)]
    pub prefix: String,
    /// The longest wait for one reply from the store
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_duration, global = true)]
    pub timeout: Duration,
}

#[derive(Subcommand)]
pub enum Command {
    /// List this user's shm:// stores and worker pools on this host
    Stores,
    /// List a store's limiters and their limits
    Limiters,
    /// List the most used keys
    Top(TopOptions),
    /// Show one key's usage of each rule
    Get {
        #[command(flatten)]
        key: KeyArguments,
        #[command(flatten)]
        limits: LimitOptions,
    },
    /// Refuse a key for a time
    Block {
        #[command(flatten)]
        key: KeyArguments,
        /// Such as 90s, 15m or 1h30m
        #[arg(value_parser = parse_duration)]
        duration: Duration,
    },
    /// End a key's block, and keep its usage
    Unblock {
        #[command(flatten)]
        key: KeyArguments,
    },
    /// Remove a key's usage and block
    Reset {
        #[command(flatten)]
        key: KeyArguments,
    },
    /// Validate and explain limit text or a policy file
    Check {
        /// Such as '100/minute', or limits.toml
        limit_or_policy_file: String,
    },
    /// Report a store's latency, topology, permissions, eviction policy and persistence
    Doctor,
}

#[derive(Args)]
pub struct KeyArguments {
    /// The limiter's name, as `paceline limiters` prints it
    pub name: String,
    /// The key. Write '' for a limiter that is called with none
    #[arg(allow_negative_numbers = true)]
    pub key: String,
}

/// Where limits come from, if not from the store.
#[derive(Args)]
pub struct LimitOptions {
    /// Measure usage against this limit, instead of the one recorded in the store
    #[arg(long, conflicts_with = "policy")]
    pub limit: Option<String>,
    /// Take each key's limit from this policy file, and by default the store too
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
}

#[derive(Args)]
pub struct TopOptions {
    /// The limiter's name. The default is every limiter
    pub name: Option<String>,
    /// List only keys that are blocked or have nothing remaining
    #[arg(long)]
    pub limited: bool,
    /// Repeat until interrupted
    #[arg(long)]
    pub watch: bool,
    /// The most keys to list
    #[arg(long, short = 'n', default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    pub count: u32,
    #[command(flatten)]
    pub limits: LimitOptions,
}
