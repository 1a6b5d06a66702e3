//! `block`, `unblock` and `reset`. None of them depends on the limit.

use std::time::Duration;

use paceline::{Limit, Limiter};
use serde_json::json;

use crate::arguments::{KeyArguments, StoreOptions};
use crate::error::CommandResult;
use crate::output::{Report, format_duration, quote_if_needed};
use crate::target::{find_limiter, open_store};

/// `correct` returns whether it changed anything, and the end of the sentence that says so.
fn correct_key(
    options: &StoreOptions,
    KeyArguments { name, key }: &KeyArguments,
    correct: impl FnOnce(&Limiter, &str) -> paceline::Result<(bool, String)>,
) -> CommandResult<Report> {
    let store = open_store(options, None)?;
    let view = find_limiter(&store, name, Some(key))?;
    let (is_changed, outcome) = correct(&view.build_limiter(Limit::unlimited())?, key)?;
    Ok(Report::new(
        format!("{}: {} {outcome}", quote_if_needed(name), quote_if_needed(key)),
        json!({ "limiter": name, "key": key, "changed": is_changed }),
    ))
}

pub fn block_key(
    options: &StoreOptions,
    key: &KeyArguments,
    duration: Duration,
) -> CommandResult<Report> {
    correct_key(options, key, |limiter, key| {
        // A block is never shortened, so the key's may be longer than `duration`.
        let previous = limiter.get_usage(key)?.blocked_for;
        limiter.block(key, duration)?;
        Ok((
            duration > previous,
            format!("is blocked for {}", format_duration(duration.max(previous))),
        ))
    })
}

pub fn unblock_key(options: &StoreOptions, key: &KeyArguments) -> CommandResult<Report> {
    correct_key(options, key, |limiter, key| {
        let is_changed = limiter.unblock(key)?;
        Ok((
            is_changed,
            if is_changed { "is unblocked, and keeps its usage" } else { "was not blocked" }.into(),
        ))
    })
}

pub fn reset_key(options: &StoreOptions, key: &KeyArguments) -> CommandResult<Report> {
    correct_key(options, key, |limiter, key| {
        let is_changed = limiter.reset(key)?;
        Ok((is_changed, if is_changed { "is reset" } else { "had no usage or block" }.into()))
    })
}
