//! Runs the scenarios of `tests/vectors` on every store.

use std::collections::HashMap;

use paceline::{Claim, Decision, EventLog, Limit, Limiter, NewEvent, Verdict};
use serde_json::{Value, json};

use crate::support::{
    START, StoreFixture, create_clock_at, get_items, list_store_urls, load_vectors, ms,
};

#[test]
fn counting() {
    run_file("counting", run_limiters);
}

#[test]
fn corrections() {
    run_file("corrections", run_limiters);
}

#[test]
fn events() {
    run_file("events", run_event_log);
}

/// Calls `run` for each store, scenario and limit, and reports all scenarios that fail.
fn run_file(file: &str, run: fn(&StoreFixture, &Value, &Value)) {
    let mut failed = Vec::new();
    for url in list_store_urls() {
        for scenario in get_items(&load_vectors(file)) {
            for limit in scenario.get("limits").map_or(&[Value::Null][..], get_items) {
                let fixture = StoreFixture::with_clock(
                    &url,
                    create_clock_at(scenario["start"].as_u64().unwrap_or(START)),
                );
                let attempt = std::panic::AssertUnwindSafe(|| run(&fixture, scenario, limit));
                if std::panic::catch_unwind(attempt).is_err() {
                    failed.push(format!("{} with {limit} on {url}", scenario["name"]));
                }
            }
        }
    }
    assert!(failed.is_empty(), "{}", failed.join("\n"));
}

/// Moves the clock and unrolls repeats; `call` does the other steps.
fn run_steps(fixture: &StoreFixture, steps: &Value, call: &mut dyn FnMut(&Value)) {
    for step in get_items(steps) {
        for _ in 0..step["times"].as_u64().unwrap_or(1) {
            match text(&step["operation"]) {
                "advance" => fixture.advance(ms(number(&step["ms"]))),
                "step_back" => fixture.clock.step_back(ms(number(&step["ms"]))).unwrap(),
                "repeat" => run_steps(fixture, &step["steps"], call),
                _ => call(step),
            }
        }
    }
}

fn run_limiters(fixture: &StoreFixture, scenario: &Value, limit: &Value) {
    let only = json!({"only": {"name": "only", "limit": limit}});
    let build = |options: &Value| {
        let mut builder = fixture.builder(text(&options["limit"])).name(text(&options["name"]));
        if let Some(length) = options["block_for_ms"].as_u64() {
            builder = builder.block_for(ms(length));
        }
        builder.build().unwrap()
    };
    let options = scenario.get("limiters").unwrap_or(&only).as_object().unwrap();
    let limiters = options.iter().map(|(id, options)| (id.as_str(), build(options))).collect();
    let mut kept = HashMap::new();
    run_steps(fixture, &scenario["steps"], &mut |step| call_limiter(&limiters, &mut kept, step));
}

fn call_limiter<'l>(
    limiters: &'l HashMap<&str, Limiter>,
    kept: &mut HashMap<String, Vec<Decision<'l>>>,
    step: &Value,
) {
    let limiter =
        || step["limiter"].as_str().map_or(limiters.values().next().unwrap(), |id| &limiters[id]);
    let limit: Option<Limit> = step["limit"].as_str().map(|text| text.parse().unwrap());
    let key = step["key"].as_str().unwrap_or("k");
    let mut claim = step["key"].as_i64().map_or(Claim::from(key), Claim::from);
    claim = claim.cost(step["cost"].as_u64().unwrap_or(1));
    if let Some(limit) = &limit {
        claim = claim.limit(limit);
    }
    let mut check_and_keep = |verdict, parts| {
        check(verdict, step);
        kept.insert(step["save_as"].as_str().unwrap_or_default().into(), parts);
    };
    match text(&step["operation"]) {
        "try_acquire" => {
            let decision = limiter().try_acquire(claim).unwrap();
            check_and_keep(*decision, vec![decision]);
        }
        "try_acquire_all" => {
            let item = |item: &'_ Value| (text(&item[1]).to_owned(), number(&item[2]));
            let claims =
                get_items(&step["items"]).iter().map(|i| (&limiters[text(&i[0])], item(i)));
            let decisions = paceline::try_acquire_all(claims).unwrap();
            check_and_keep(*decisions, decisions.into_parts());
        }
        "peek" => check(*limiter().peek(claim).unwrap(), step),
        "block" => limiter().block(key, ms(number(&step["ms"]))).unwrap(),
        "reset" => _ = limiter().reset(key).unwrap(),
        "refund" => kept
            .get_mut(text(&step["decision"]))
            .unwrap()
            .iter_mut()
            .for_each(|part| part.refund().unwrap()),
        "settle" => {
            let part = step["part"].as_u64().unwrap_or(0) as usize;
            kept.get_mut(text(&step["decision"])).unwrap()[part]
                .settle(number(&step["actual"]))
                .unwrap();
        }
        other => panic!("unknown step {other}"),
    }
}

fn run_event_log(fixture: &StoreFixture, scenario: &Value, limit: &Value) {
    let kinds = scenario["kinds"].as_object().into_iter().flatten();
    let builder = EventLog::builder(text(limit)).name("events").store(fixture.store.clone());
    let log =
        kinds.fold(builder, |log, (kind, limit)| log.kind(kind, text(limit))).build().unwrap();
    run_steps(fixture, &scenario["steps"], &mut |step| {
        let (key, kind) = (step["key"].as_str().unwrap_or("k"), step["kind"].as_str());
        match text(&step["operation"]) {
            "add" => {
                let event = kind.into_iter().fold(NewEvent::new(text(&step["id"])), NewEvent::kind);
                let at = step["at_ms"].as_u64().map(|since| fixture.start + ms(since));
                check(*log.add(key, at.into_iter().fold(event, NewEvent::at)).unwrap(), step);
            }
            "recent" => {
                let ids = log.recent(key, kind).unwrap().into_iter().map(|event| event.id);
                assert_eq!(ids.collect::<Value>(), step["expected"], "{step}");
            }
            "remove" => {
                assert_eq!(log.remove(key, text(&step["id"])).unwrap(), step["expected"], "{step}")
            }
            other => panic!("unknown step {other}"),
        }
    });
}

fn check(verdict: Verdict, step: &Value) {
    let finite = |number| (number != u64::MAX).then_some(number);
    let millis = |micros| finite(micros).map(|micros: u64| micros.div_ceil(1000));
    let seen = json!({
        "allowed": verdict.allowed(),
        "limit": finite(verdict.limit()),
        "used": verdict.used(),
        "remaining": finite(verdict.remaining()),
        "retry_ms": millis(verdict.retry_after_micros()),
        "reset_ms": millis(verdict.reset_after_micros()),
    });
    for (field, expected) in step["expected"].as_object().unwrap() {
        assert!(seen.get(field) == Some(expected), "{field} of {step} in {seen}");
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}
