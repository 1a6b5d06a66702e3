//! What a limit for each of 100,000 accounts adds to a decision.

use std::convert::Infallible;
use std::fmt::Write;
use std::time::Duration;

use paceline::{Limiter, Policy};

use crate::keys::Keys;
use crate::measure::{
    Case, build_limiter, create_builder, decide_key, measure_alternately, time_calls,
};

const PLANS: [&str; 3] = ["100000/hour", "200000/hour", "300000/hour"];

fn select_plan(account: &str) -> &'static str {
    PLANS[account.bytes().map(usize::from).sum::<usize>() % PLANS.len()]
}

pub fn measure_cached_limits() {
    let keys = Keys::new(100_000);
    let lookup = |key: &str| Ok::<_, Infallible>(Some(select_plan(key).to_owned()));
    let looked_up =
        create_builder("0/s", None).limit_for(lookup).limit_ttl(Duration::from_secs(3600));

    let mut policy_text =
        String::from("[limiters.accounts]\nlimit = '0/s'\n[limiters.accounts.keys]\n");
    keys.for_each(|key| writeln!(policy_text, "'{key}' = '{}'", select_plan(key)).unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, policy_text).unwrap();
    let from_policy = Policy::load(&file).unwrap().limiter("accounts").unwrap();

    let limiters = [build_limiter(PLANS[0]), looked_up.build().unwrap(), from_policy];
    limiters.iter().for_each(|limiter| keys.for_each(|key| assert!(decide_key(limiter, key))));
    let time =
        |limiter: &Limiter| time_calls(&keys, 1, 500_000, true, |key| decide_key(limiter, key));
    let [mut plain, mut looked_up, mut from_policy] =
        limiters.each_ref().map(|limiter| move || time(limiter));
    let [plain, looked_up, from_policy] =
        measure_alternately([&mut plain, &mut looked_up, &mut from_policy]);
    for (source, paceline) in [("cached limit_for", looked_up), ("policy", from_policy)] {
        let name = &format!("Rust, {source}, 100k accounts");
        let case = Case { row: "accounts", name, unit: "ns", target: Some(1.0 / 1.5) };
        case.print(paceline, Some(("one limit for all", plain)));
    }
}
