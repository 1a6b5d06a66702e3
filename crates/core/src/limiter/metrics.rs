//! Exports every limiter's statistics to the recorder of the `metrics` crate. Keys are never labels.

use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use ::metrics::{counter, describe_counter, describe_gauge, gauge};
use ahash::AHashMap;

use super::handle::{LimiterInner, list_limiters};
use super::stats::Stats;
use crate::runtime::scheduler::schedule_periodic;
use crate::runtime::sync::lock;

const EXPORT_INTERVAL: Duration = Duration::from_secs(1);

/// A limiter's statistics at the previous export.
struct Snapshot {
    label: String,
    stats: Stats,
    /// Keeps the address, which identifies the limiter, from being reused.
    _limiter: Weak<LimiterInner>,
}

static SNAPSHOTS: Mutex<Option<AHashMap<usize, Snapshot>>> = Mutex::new(None);

/// Calls [`record_metrics`] now and then every second, for all current and future limiters.
pub fn export_metrics() {
    static SCHEDULE: Once = Once::new();
    describe_counter!("paceline_calls_total", "Decisions, by outcome");
    describe_counter!(
        "paceline_degraded_total",
        "Decisions made without the store or without a limit_for result"
    );
    describe_counter!("paceline_errors_total", "Calls that raised a store error");
    describe_gauge!("paceline_waiting", "Calls that are waiting to be admitted");
    record_metrics();
    SCHEDULE.call_once(|| {
        schedule_periodic(EXPORT_INTERVAL, || {
            record_metrics();
            true
        });
    });
}

/// Records what each limiter has counted since the last call, labelled with its name or else its
/// limit. Call it before a scrape for counts that are exact to that moment.
pub fn record_metrics() {
    let mut snapshots = lock(&SNAPSHOTS);
    let previous = snapshots.take().unwrap_or_default();
    // A dropped limiter's gauge returns to zero.
    let mut waiting: AHashMap<_, _> =
        previous.values().map(|snapshot| (snapshot.label.clone(), 0)).collect();
    for limiter in list_limiters() {
        let (address, stats) = (Arc::as_ptr(&limiter.0).addr(), limiter.stats());
        let label = limiter.name().map_or_else(|| limiter.limit().to_string(), String::from);
        let before = previous.get(&address).map(|snapshot| snapshot.stats).unwrap_or_default();
        for (outcome, count) in [
            ("allowed", stats.allowed - before.allowed),
            ("refused", stats.refused - before.refused),
        ] {
            counter!("paceline_calls_total", "limiter" => label.clone(), "outcome" => outcome)
                .increment(count);
        }
        counter!("paceline_degraded_total", "limiter" => label.clone())
            .increment(stats.degraded - before.degraded);
        counter!("paceline_errors_total", "limiter" => label.clone())
            .increment(stats.errors - before.errors);
        *waiting.entry(label.clone()).or_default() += stats.waiting;
        let snapshot = Snapshot { label, stats, _limiter: Arc::downgrade(&limiter.0) };
        snapshots.get_or_insert_default().insert(address, snapshot);
    }
    for (label, count) in waiting {
        gauge!("paceline_waiting", "limiter" => label).set(count as f64);
    }
}
