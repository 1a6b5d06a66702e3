//! Measures the Rust crate. Arguments name rows (none: all); each case prints one line of JSON.

mod accounts;
mod footprint;
mod keyed;
mod keys;
#[cfg(feature = "servers")]
mod leases;
mod measure;
#[cfg(feature = "servers")]
mod middleware;
mod pacing;
#[cfg(feature = "servers")]
mod redis_rows;
mod scaling;
#[cfg(feature = "servers")]
mod server;
#[cfg(feature = "shm")]
mod shared_memory;
#[cfg(feature = "servers")]
mod sizing;
#[cfg(feature = "servers")]
mod sweep;

/// The names of some rows, and the function that prints them.
type Rows = (&'static [&'static str], fn());

const ROWS: &[Rows] = &[
    (&["R1"], keyed::measure_bucket),
    (&["R2"], keyed::measure_sliding),
    (&["R3"], keyed::measure_keyless),
    (&["R4"], footprint::measure_bytes_per_key),
    #[cfg(feature = "shm")]
    (&["S1"], shared_memory::compare_with_file_store),
    #[cfg(feature = "servers")]
    (&["D1", "D3"], redis_rows::measure_concurrency),
    #[cfg(feature = "servers")]
    (&["D6"], redis_rows::measure_two_rules),
    #[cfg(feature = "servers")]
    (&["tower"], middleware::measure_added_time),
    #[cfg(feature = "servers")]
    (&["wrk"], middleware::measure_throughput),
    #[cfg(feature = "servers")]
    (&["D5"], leases::measure_shared_key),
    #[cfg(feature = "servers")]
    (&["lease"], leases::measure_decision_time),
    #[cfg(feature = "servers")]
    (&["sizing"], sizing::measure_server_costs),
    (&["pacing"], pacing::measure_achieved_rates),
    (&["accounts"], accounts::measure_cached_limits),
    (&["latency"], scaling::measure_tail_latency),
    (&["flat"], scaling::measure_scaling),
    // Last, because its ten million keys stay in memory.
    #[cfg(feature = "servers")]
    (&["sweep"], sweep::measure_all_cases),
];

fn main() {
    #[cfg(feature = "shm")]
    if shared_memory::run_worker() {
        return;
    }
    #[cfg(feature = "servers")]
    if leases::run_worker() {
        return;
    }
    let requested: Vec<String> = std::env::args().skip(1).collect();
    let is_requested =
        |name: &&str| requested.is_empty() || requested.iter().any(|row| row == name);
    // Other names belong to the other languages' programs, which get the same list.
    ROWS.iter().filter(|(names, _)| names.iter().any(is_requested)).for_each(|(_, run)| run());
}
