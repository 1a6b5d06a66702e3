//! The `metrics` feature, scraped through the Prometheus exporter.

use metrics_exporter_prometheus::PrometheusBuilder;
use paceline::{Limiter, OnStoreError, export_metrics, record_metrics};

use crate::support::{StoreFixture, find_free_port, wait_until};

#[test]
fn scrape_has_counts_of_every_limiter_and_no_keys() {
    let exporter = PrometheusBuilder::new().install_recorder().unwrap();
    export_metrics();
    let build = || Limiter::builder("2/day").name("exported").build().unwrap();
    let (first, second) = (build(), build());
    for limiter in [&first, &second, &second] {
        limiter.try_acquire("secret key").unwrap();
    }
    let unreachable = StoreFixture::new(&format!("redis://127.0.0.1:{}", find_free_port()));
    let [raising, allowing] = [OnStoreError::Raise, OnStoreError::Allow].map(|policy| {
        unreachable.builder("1/s").name("outage").on_store_error(policy).build().unwrap()
    });
    assert!(
        raising.try_acquire("secret key").is_err() && allowing.try_acquire("secret key").is_ok()
    );
    let expected = [
        r#"paceline_calls_total{limiter="exported",outcome="allowed"} 2"#,
        r#"paceline_calls_total{limiter="exported",outcome="refused"} 1"#,
        r#"paceline_degraded_total{limiter="outage"} 1"#,
        r#"paceline_errors_total{limiter="outage"} 1"#,
        r#"paceline_waiting{limiter="exported"} 0"#,
    ];
    let has_expected_lines = || {
        let scrape = exporter.render();
        expected.iter().all(|expected| scrape.lines().any(|line| line == *expected))
    };
    wait_until("the periodic export has run", has_expected_lines);
    drop(second);
    record_metrics();
    assert!(has_expected_lines() && !exporter.render().contains("secret key"));
}
