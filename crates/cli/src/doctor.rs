//! `doctor`. It tests permissions by making each kind of call on a key of its own.

use std::time::{Duration, Instant};

use paceline::inspection::{Finding, StoreView};
use paceline::{EventLog, Limiter};
use serde_json::json;

use crate::arguments::StoreOptions;
use crate::error::CommandResult;
use crate::output::{Report, format_table};
use crate::target::open_store;

const PROBE_NAME: &str = "paceline-doctor";
/// Whatever an interrupted run leaves behind expires within seconds.
const PROBE_LIMIT: &str = "1000000/5s";
const LATENCY_SAMPLE_COUNT: usize = 50;

fn measure_latency(limiter: &Limiter) -> paceline::Result<String> {
    let time_call = |key: usize| {
        let started_at = Instant::now();
        limiter.get_usage(key).map(|_| started_at.elapsed())
    };
    // The first round connects to each server of a cluster.
    (0..LATENCY_SAMPLE_COUNT).map(time_call).try_for_each(|result| result.map(drop))?;
    let mut samples: Vec<Duration> =
        (0..LATENCY_SAMPLE_COUNT).map(time_call).collect::<Result<_, _>>()?;
    samples.sort();
    let (median, maximum) = (samples[samples.len() / 2], samples[samples.len() - 1]);
    Ok(format!("median {median:.0?}, maximum {maximum:.0?} over {LATENCY_SAMPLE_COUNT} reads"))
}

fn probe_decisions(limiter: &Limiter) -> paceline::Result<String> {
    limiter.try_acquire("probe")?.refund()?;
    limiter.reset("probe").map(|_| "permitted".into())
}

fn probe_event_log(store: &StoreView) -> paceline::Result<String> {
    let log = EventLog::builder("10/5s").name(PROBE_NAME).store(store.store().clone()).build()?;
    let _ = log.add("probe", "probe")?;
    log.remove("probe", "probe").map(|_| "permitted".into())
}

fn convert_result(
    subject: &'static str,
    result: paceline::Result<String>,
    is_required: bool,
) -> Finding {
    match result {
        Ok(description) => Finding::new(subject, description),
        Err(error) => Finding::new(subject, error.to_string()).problem_if(is_required),
    }
}

pub fn diagnose_store(options: &StoreOptions) -> CommandResult<Report> {
    let store = open_store(options, None)?;
    let view = store.open_limiter(PROBE_NAME);
    let limiter = view.build_limiter(PROBE_LIMIT.parse()?)?;
    let latency = convert_result("latency", measure_latency(&limiter), true);
    let is_reachable = !latency.is_problem;
    let mut findings = vec![Finding::new("store", store.store().to_string()), latency];
    if is_reachable {
        findings.extend(store.diagnose()?);
        findings.extend([
            convert_result("decisions", probe_decisions(&limiter), true),
            convert_result("event logs", probe_event_log(&store), false),
            convert_result("listing keys", view.check_scan().map(|()| "permitted".into()), false),
        ]);
    }
    let format_row = |finding: &Finding| {
        let status = if finding.is_problem { "PROBLEM" } else { "" };
        vec![finding.subject.into(), status.into(), finding.description.clone()]
    };
    let objects = findings.iter().map(|finding| {
        json!({ "subject": finding.subject, "problem": finding.is_problem, "description": finding.description })
    });
    let table = format_table(&["CHECK", "", "RESULT"], findings.iter().map(format_row).collect());
    let has_problems = findings.iter().any(|finding| finding.is_problem);
    Ok(Report { has_problems, ..Report::new(table, Vec::from_iter(objects)) })
}
