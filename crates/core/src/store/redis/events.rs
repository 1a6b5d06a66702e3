//! The arguments and the reply of `events.lua`.
//!
//! The first argument is the manual time, or empty. Each request then has two: every list's kind,
//! TTL and rules; and the operation, list index, timestamp and id. Its reply is whether anything
//! changed, then each rule's result or each list's events. It is empty if a key is unreadable.

use std::sync::{Arc, LazyLock};

use super::error::RedisError;
use super::resp::Value;
use super::script::{Script, ScriptArguments, ScriptResult, write_doubles};
use crate::algorithm::RuleResult;
use crate::algorithm::event_log::{EventListConfig, EventOperation, EventResult};
use crate::limit::MAX_TIME_MICROS;

/// Listing this many events takes Redis about as long as one decision.
const EVENTS_PER_WORK_UNIT: u64 = 8;
/// Keeps a few requests in flight however high the limits are, since lists are rarely full.
const MAX_WORK: u64 = 2048;

pub(super) static SCRIPT: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("lua/events.lua"), &[]));

pub(super) struct EventLogRequest {
    /// The sorted set and the hash.
    pub keys: [String; 2],
    pub list_configs: Arc<[EventListConfig]>,
    pub operation: EventOperation,
}

impl EventLogRequest {
    /// An upper bound of the server's work, in decisions.
    pub fn estimate_work(&self) -> usize {
        let count_max_events = |configs: &[EventListConfig]| -> u64 {
            let counts = configs.iter().map(|config| config.limit.rules().iter().map(|r| r.count));
            counts.filter_map(Iterator::max).sum()
        };
        let event_count = match self.operation {
            EventOperation::List => count_max_events(&self.list_configs),
            // A kind's list is one string, which is copied but not decoded.
            _ => count_max_events(&self.list_configs[1..]) / 8,
        };
        (2 + event_count / EVENTS_PER_WORK_UNIT).min(MAX_WORK) as usize
    }

    /// The request that removes the event that this one added, given its `result`.
    pub fn build_rollback(self, result: &EventResult) -> Option<Self> {
        match self.operation {
            EventOperation::Add { id, .. } if result.changed => {
                Some(Self { operation: EventOperation::Remove { id }, ..self })
            }
            _ => None,
        }
    }

    pub fn decode_result(&self, reply: &Value) -> Option<ScriptResult<EventResult>> {
        let result = self.decode_values(reply.as_array()?);
        let fail = || ScriptResult::Failed(RedisError::UnreadableKey(self.keys.join(" or ")));
        Some(result.map_or_else(fail, ScriptResult::Done))
    }

    fn decode_values(&self, values: &[Value]) -> Option<EventResult> {
        let (changed, values) = values.split_first()?;
        let mut result =
            EventResult { changed: *changed == Value::Integer(1), ..Default::default() };
        if matches!(self.operation, EventOperation::List) {
            for (list_index, events) in values.iter().enumerate() {
                for [id, timestamp] in events.as_array()?.as_chunks().0 {
                    result.events.push((list_index, timestamp.to_integer()?, id.as_str()?.into()));
                }
            }
            return Some(result);
        }
        for numbers in values.as_chunks::<3>().0 {
            let [used, wait, reset_after] = numbers.each_ref().map(Value::to_integer);
            result.rule_results.push(RuleResult {
                used: used?,
                wait: wait?,
                reset_after: reset_after?,
            });
        }
        Some(result)
    }
}

pub(super) fn encode<'a>(
    requests: &[&'a EventLogRequest],
    manual_time: Option<u64>,
) -> ScriptArguments<'a> {
    let time = manual_time.map(|time| time.to_string().into_bytes()).unwrap_or_default();
    let mut arguments = ScriptArguments { keys: Vec::new(), values: vec![time] };
    for request in requests {
        let mut lists = Vec::new();
        for EventListConfig { kind, limit, ttl } in request.list_configs.iter() {
            lists.push(kind.len() as u8);
            lists.extend(kind.as_bytes());
            write_doubles(&mut lists, [*ttl]);
            lists.push(limit.rules().len() as u8);
            write_doubles(
                &mut lists,
                limit.rules().iter().flat_map(|rule| [rule.count, rule.period]),
            );
        }
        let (code, list_index, timestamp, id) = match &request.operation {
            EventOperation::Add { id, list_index, timestamp } => {
                (0, *list_index as u16, timestamp.unwrap_or(MAX_TIME_MICROS), id.as_str())
            }
            EventOperation::Remove { id } => (1, 0, 0, id.as_str()),
            EventOperation::List => (2, 0, 0, ""),
        };
        let mut operation = vec![code];
        operation.extend(list_index.to_le_bytes());
        write_doubles(&mut operation, [timestamp]);
        operation.extend(id.as_bytes());
        arguments.keys.extend(request.keys.iter().map(String::as_str));
        arguments.values.extend([lists, operation]);
    }
    arguments
}
