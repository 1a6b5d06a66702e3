//! Key names: `prefix:v1:name:{:key}`.
//!
//! An event log adds `:events:<period in microseconds>` for its sorted set and `:kinds` for its hash.
//!
//! The name is escaped and the prefix has no braces, so the first brace divides a key
//! unambiguously. The braces make the user's key the Cluster hash tag, which puts all of one key's
//! limiters in one slot; the colon keeps that tag from being empty.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

pub(super) const SLOT_COUNT: u16 = 16384;
const RESERVED: &AsciiSet = &CONTROLS.add(b'%').add(b':').add(b'{').add(b'}');

/// The start of every key of one limiter name, up to the user's key.
#[derive(Clone)]
pub(crate) struct KeyPrefix(String);

impl KeyPrefix {
    pub fn new(prefix: &str, name: &str) -> Self {
        Self(format!("{prefix}:v1:{}:{{:", utf8_percent_encode(name, RESERVED)))
    }

    /// The prefix of a key that [`format_key`](Self::format_key) returned.
    pub fn from_key(redis_key: &str) -> Self {
        Self(format!("{}{{:", redis_key.split('{').next().unwrap_or_default()))
    }

    /// `suffix` must not contain a brace.
    pub fn format_key(&self, key: &str, suffix: &str) -> String {
        [&self.0, key, "}", suffix].concat()
    }

    /// The user's key, if `redis_key` has this prefix and no suffix.
    pub fn parse_key<'a>(&self, redis_key: &'a str) -> Option<&'a str> {
        redis_key.strip_prefix(&self.0)?.strip_suffix('}')
    }

    /// The `SCAN` pattern of the keys that have this prefix and no suffix.
    pub fn format_glob(&self) -> String {
        format_glob(&self.0)
    }
}

fn format_glob(start: &str) -> String {
    let escape = |character: char| {
        "*?[]\\".contains(character).then_some('\\').into_iter().chain([character])
    };
    start.chars().flat_map(escape).chain("*}".chars()).collect()
}

/// The `SCAN` pattern of every limiter's keys.
pub(super) fn format_store_glob(prefix: &str) -> String {
    format_glob(&format!("{prefix}:v1:"))
}

/// The limiter's name and the user's key, if `redis_key` has this prefix and no suffix.
pub(super) fn parse_name_and_key<'a>(
    prefix: &str,
    redis_key: &'a str,
) -> Option<(Cow<'a, str>, &'a str)> {
    let (name, rest) = redis_key.strip_prefix(prefix)?.strip_prefix(":v1:")?.split_once(':')?;
    Some((
        percent_decode_str(name).decode_utf8().ok()?,
        rest.strip_prefix("{:")?.strip_suffix('}')?,
    ))
}

/// The Cluster slot of a key that [`KeyPrefix::format_key`] returned.
pub(super) fn compute_slot(redis_key: &str) -> u16 {
    let tag = redis_key.split_once('{').and_then(|(_, tail)| tail.split('}').next());
    crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(redis_key).as_bytes()) % SLOT_COUNT
}

/// Which keys an endpoint is known to keep on one server, so that one script may access them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum KeyGrouping {
    /// All keys: a single server.
    Keyspace,
    /// The keys of one hash tag: an endpoint that enforces slots.
    HashTag,
    /// Each key by itself: a proxy that routes a script by its first key, and may ignore hash tags.
    Key,
}

impl KeyGrouping {
    /// Two keys may share a script if their groups are equal.
    pub fn get_group(self, redis_key: &str) -> &str {
        match (self, redis_key.find('{'), redis_key.rfind('}')) {
            (Self::Keyspace, ..) => "",
            // Up to the last brace, since Redis Enterprise and Cluster end a tag at different ones.
            (Self::HashTag, Some(start), Some(end)) => &redis_key[start..end],
            _ => redis_key,
        }
    }
}
