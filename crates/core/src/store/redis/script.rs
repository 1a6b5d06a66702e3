//! Encodes calls of a Lua script.

use super::error::RedisError;
use super::resp::{start_command, write_argument};

pub(super) struct Script {
    source: String,
    sha: String,
}

pub(super) struct ScriptArguments<'a> {
    pub keys: Vec<&'a str>,
    pub values: Vec<Vec<u8>>,
}

/// The result of one request of a batch.
pub(super) enum ScriptResult<T> {
    Done(T),
    /// Nothing was changed. The request is to be sent again, with the server time of this reply.
    Retry,
    Failed(RedisError),
}

impl<T> ScriptResult<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> ScriptResult<U> {
        match self {
            Self::Done(value) => ScriptResult::Done(convert(value)),
            Self::Retry => ScriptResult::Retry,
            Self::Failed(error) => ScriptResult::Failed(error),
        }
    }
}

impl Script {
    /// Replaces each `--#include NAME` line of `main` with the source that `includes` names.
    pub fn new(main: &str, includes: &[(&str, &str)]) -> Self {
        let expand = |source: String, (name, included): &(&str, &str)| {
            source.replace(&format!("--#include {name}"), included)
        };
        let source = includes.iter().fold(main.to_owned(), expand);
        Self { sha: sha1_smol::Sha1::from(&source).digest().to_string(), source }
    }

    /// Writes `EVALSHA` if `is_loaded`, and otherwise `EVAL`, which also loads the script.
    pub fn write_call(
        &self,
        output: &mut Vec<u8>,
        is_loaded: bool,
        arguments: &ScriptArguments<'_>,
    ) {
        let ScriptArguments { keys, values } = arguments;
        let (command, script) =
            if is_loaded { ("EVALSHA", &self.sha) } else { ("EVAL", &self.source) };
        start_command(output, 3 + keys.len() + values.len());
        for argument in [command, script, itoa::Buffer::new().format(keys.len())].iter().chain(keys)
        {
            write_argument(output, argument.as_bytes());
        }
        values.iter().for_each(|value| write_argument(output, value));
    }
}

/// Appends `numbers` as little-endian doubles, which is how the scripts read them.
pub(super) fn write_doubles(bytes: &mut Vec<u8>, numbers: impl IntoIterator<Item = u64>) {
    for number in numbers {
        bytes.extend((number as f64).to_le_bytes());
    }
}
