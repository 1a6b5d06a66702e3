//! Reads usage without charging.

use napi_derive::napi;
use paceline::{KeyQuery, Usage};

use crate::convert::to_ms_rounded_up;
use crate::engine::{Engine, Reply};

/// One key's usage of one rule.
#[napi(object, object_from_js = false)]
pub struct NativeRuleUsage {
    /// The rule, as limit text.
    pub rule: String,
    /// The rule's count, or a bucket's burst.
    pub limit: f64,
    /// Permits in use.
    pub used: f64,
    /// Permits available.
    pub remaining: f64,
    /// How long until nothing is used.
    pub reset_after_ms: f64,
}

/// One key's usage.
#[napi(object, object_from_js = false)]
pub struct NativeUsage {
    /// One for each rule.
    pub rules: Vec<NativeRuleUsage>,
    /// 0 unless the key is blocked.
    pub blocked_for_ms: f64,
}

impl From<Usage> for NativeUsage {
    fn from(usage: Usage) -> Self {
        let rules = usage.rules.iter().map(|rule| NativeRuleUsage {
            rule: rule.rule.to_string(),
            limit: rule.limit as f64,
            used: rule.used as f64,
            remaining: rule.remaining as f64,
            reset_after_ms: to_ms_rounded_up(rule.reset_after),
        });
        Self { rules: rules.collect(), blocked_for_ms: to_ms_rounded_up(usage.blocked_for) }
    }
}

/// Reads one key's usage, for `take_usage`.
#[napi(catch_unwind)]
pub fn get_usage(engine: &Engine, handle: u32, key: String) {
    let limiter = engine.state.get_limiter(handle);
    engine.state.spawn(async move { limiter.get_usage_async(&key).await.map(Reply::from_value) });
}

/// The usage of the latest reply.
#[napi(catch_unwind)]
pub fn take_usage(engine: &Engine) -> NativeUsage {
    engine.state.take_value::<Usage>().into()
}

/// Scans for the most used keys, for `take_keys`.
#[napi(catch_unwind)]
pub fn list_keys(engine: &Engine, handle: u32, limited_only: bool, max_count: f64) {
    let limiter = engine.state.get_limiter(handle);
    let query = KeyQuery::default().limited_only(limited_only).max_count(max_count as usize);
    engine.state.spawn(async move { limiter.list_keys_async(query).await.map(Reply::from_value) });
}

/// The keys of the latest reply, each with its usage.
#[napi(catch_unwind)]
pub fn take_keys(engine: &Engine) -> Vec<(String, NativeUsage)> {
    let keys = engine.state.take_value::<Vec<(String, Usage)>>();
    keys.into_iter().map(|(key, usage)| (key, usage.into())).collect()
}
