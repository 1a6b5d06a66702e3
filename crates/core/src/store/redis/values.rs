//! Reads and writes plain strings, routed and batched like any other request.

use std::sync::LazyLock;
use std::time::Duration;

use super::script::{Script, ScriptArguments};

/// Each key has a TTL in milliseconds, which is empty for a read, and a value. A failure gives an
/// empty string, so that it neither fails the batch nor counts as an outage.
const SOURCE: &str = "\
local replies = {}
for index, key in ipairs(KEYS) do
  local ttl, value = ARGV[2 * index - 1], ARGV[2 * index]
  local reply = ttl == '' and redis.pcall('GET', key) or ttl ~= '' and redis.pcall('SET', key, value, 'PX', ttl)
  replies[index] = type(reply) == 'string' and reply or ''
end
return replies";

pub(super) static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE, &[]));

pub(super) struct ValueRequest {
    pub key: String,
    /// The value to write and its TTL, or `None` for a read.
    pub write: Option<(String, Duration)>,
}

pub(super) fn encode<'a>(requests: impl Iterator<Item = &'a ValueRequest>) -> ScriptArguments<'a> {
    let mut arguments = ScriptArguments { keys: Vec::new(), values: Vec::new() };
    for ValueRequest { key, write } in requests {
        let values =
            write.as_ref().map(|(value, ttl)| [ttl.as_millis().to_string(), value.clone()]);
        arguments.keys.push(key);
        arguments.values.extend(values.unwrap_or_default().map(String::into_bytes));
    }
    arguments
}
