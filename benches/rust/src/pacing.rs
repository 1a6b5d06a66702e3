//! The rate that a steady consumer gets from `acquire`.

use std::time::Instant;

use crate::measure::{Case, build_limiter, compute_median};

pub fn measure_achieved_rates() {
    for rate in [10_usize, 1000, 50_000] {
        // The bucket holds 20 ms of refill.
        let burst = (rate / 50).max(1);
        let sliding = (format!("{rate}/s"), rate);
        for (limit, capacity) in [sliding, (format!("{rate}/s burst {burst}"), burst)] {
            let shares = (0..5).map(|_| measure_share_of_rate(&limit, rate, capacity)).collect();
            let name = &format!("Rust, share of the rate at {limit}");
            let case = Case { row: "pacing", name, unit: "%", target: Some(0.98) };
            case.print(compute_median(shares), Some(("the limit", 100.0)));
        }
    }
}

/// Acquires the `capacity` permits that need no wait, and then `rate` more.
fn measure_share_of_rate(limit: &str, rate: usize, capacity: usize) -> f64 {
    let limiter = build_limiter(limit);
    let start = Instant::now();
    (0..capacity + rate).for_each(|_| drop(limiter.acquire("").unwrap()));
    let share = 100.0 / start.elapsed().as_secs_f64();
    // The limiter and `Instant` read different clocks, which agree to well within this.
    assert!(share < 100.01, "{limit} ran at {share}% of its rate");
    share
}
