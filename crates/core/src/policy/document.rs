//! Reads and parses one version of a policy file.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use hashbrown::HashTable;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::options::LimiterOptions;
use crate::key::{HashedKey, check_key};
use crate::limit::{MAX_TIME_MICROS, MIN_PERMIT_TTL, parse_duration};
use crate::limiter::LimitTable;
use crate::{Error, Limit, Result};

/// Enough for several hundred thousand keys.
const MAX_BYTES: u64 = 16 << 20;
const LIMITER_FIELDS: [&str; 7] =
    ["limit", "keys", "on_store_error", "block_for", "lease", "max_waiting", "permit_ttl"];

/// The text of a policy file.
pub(super) struct Source<'p> {
    path: &'p Path,
    pub text: String,
}

/// The contents of a valid file.
pub(super) struct Document {
    pub store_url: Option<String>,
    /// The URL's byte offset in the text.
    pub store_offset: usize,
    pub limiters: BTreeMap<String, LimiterSection>,
}

/// One `[limiters.NAME]` table.
pub(super) struct LimiterSection {
    pub limits: LimitTable,
    pub options: LimiterOptions,
    /// The table's byte offset in the text.
    pub offset: usize,
}

type Value<'t> = Spanned<DeValue<'t>>;

pub(super) fn build_read_error(path: &Path, error: io::Error) -> Error {
    Error::config(format!("cannot read policy {path:?}: {error}")).with_source(error)
}

pub(super) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        let metadata = fs::metadata(path)?;
        // Opening a pipe would wait for a writer.
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut bytes = Vec::new();
        if metadata.len() > MAX_BYTES
            || File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES
        {
            return Err(io::Error::other(
                "it is larger than 16 MiB: use limit_for for so many keys",
            ));
        }
        Ok(bytes)
    };
    read().map_err(|error| build_read_error(path, error))
}

impl<'p> Source<'p> {
    pub fn decode(path: &'p Path, bytes: &[u8]) -> Result<Self> {
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        let source = Self { path, text: text.into_owned() };
        if is_malformed {
            let offset = source.text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
            return Err(source.build_error(offset, "the text is not UTF-8: save the file as UTF-8"));
        }
        Ok(source)
    }

    /// Gives the number of the line at `offset` but never its text, which may have a password.
    pub fn build_error(&self, offset: usize, cause: impl Display) -> Error {
        let line = 1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        Error::config(format!("policy {:?}, line {line}: {cause}", self.path))
    }

    pub fn parse(&self) -> Result<Document> {
        let root = DeTable::parse(&self.text).map_err(|error| self.build_syntax_error(&error))?;
        let [store, limiters] = self.get_fields(root.get_ref(), ["store", "limiters"])?;
        let mut document = Document {
            store_url: store.map(|url| self.get_string(url, "store")).transpose()?.map(Into::into),
            store_offset: store.map_or(0, |url| url.span().start),
            limiters: BTreeMap::new(),
        };
        for (name, section) in self.get_entries(limiters, "limiters")? {
            document.limiters.insert(name.get_ref().to_string(), self.parse_section(section)?);
        }
        if document.limiters.is_empty() {
            let cause = "no limiters: add [limiters.api] and limit = \"60/minute\"";
            return Err(self.build_error(0, cause));
        }
        Ok(document)
    }

    /// Pasted text has curly quotes and no-break spaces, which are hard to see unless escaped.
    fn build_syntax_error(&self, error: &toml::de::Error) -> Error {
        let offset = error.span().map_or(0, |span| span.start);
        let character = self.text.get(offset..).and_then(|rest| rest.chars().next());
        match character.filter(|character| !character.is_ascii()) {
            Some(found) => {
                self.build_error(offset, format!("{}, found {found:?}", error.message()))
            }
            None => self.build_error(offset, error.message()),
        }
    }

    fn parse_section(&self, section: &Value<'_>) -> Result<LimiterSection> {
        let [limit, keys, on_store_error, block_for, lease, max_waiting, permit_ttl] =
            self.get_fields(self.get_table(section, "a limiter")?, LIMITER_FIELDS)?;
        let offset = section.span().start;
        let limit = limit.ok_or_else(|| {
            self.build_error(offset, "this limiter has no limit: add limit = \"60/minute\"")
        })?;
        let max_block = Duration::from_micros(MAX_TIME_MICROS - 1);
        let options = LimiterOptions {
            on_store_error: parse_optional(on_store_error, |value| {
                let policy = self.get_string(value, "on_store_error")?.parse();
                policy.map_err(|error| self.build_error(value.span().start, error))
            })?,
            block_for: parse_optional(block_for, |value| {
                let is_valid = |duration: &Duration| *duration <= max_block;
                self.parse_duration(value, "block_for", is_valid, "at most 142 years")
            })?,
            lease: parse_optional(lease, |value| {
                let lease = value.get_ref().as_bool();
                lease.ok_or_else(|| self.build_type_error(value, "lease", "true or false"))
            })?,
            max_waiting: parse_optional(max_waiting, |value| {
                let integer = value.get_ref().as_integer();
                let count = integer.and_then(|n| usize::from_str_radix(n.as_str(), n.radix()).ok());
                count.ok_or_else(|| {
                    self.build_type_error(value, "max_waiting", "0 or more, unquoted")
                })
            })?,
            permit_ttl: parse_optional(permit_ttl, |value| {
                let range = MIN_PERMIT_TTL..=Duration::from_secs(86_400);
                let is_valid = |duration: &Duration| range.contains(duration);
                self.parse_duration(value, "permit_ttl", is_valid, "from 100 ms to 1 day")
            })?,
        };
        Ok(LimiterSection { limits: self.parse_limits(limit, keys)?, options, offset })
    }

    fn parse_limits(&self, default: &Value<'_>, keys: Option<&Value<'_>>) -> Result<LimitTable> {
        let mut limits = LimitTable { default: self.parse_limit(default)?, keys: HashTable::new() };
        for (key, value) in self.get_entries(keys, "keys")? {
            check_key(key.get_ref()).map_err(|error| self.build_error(key.span().start, error))?;
            let limit = self.parse_limit(value)?;
            // Adapters choose between `try_acquire` and a permit by the limiter's own limit.
            if limit.max_concurrent().is_some() && limits.default.max_concurrent().is_none() {
                let cause = "a key can have a concurrent rule only if the limiter's limit has one";
                return Err(self.build_error(value.span().start, cause));
            }
            let HashedKey { key, hash } = HashedKey::new(key.get_ref());
            limits.keys.insert_unique(hash, (key.to_key(), limit), |entry| entry.0.hash());
        }
        Ok(limits)
    }

    fn parse_limit(&self, value: &Value<'_>) -> Result<Limit> {
        if value.get_ref().is_table() {
            let cause = "a limit must be text, not a table: put a key that has a dot in quotes";
            return Err(self.build_error(value.span().start, cause));
        }
        // Cached, so that keys with the same text share one `Limit`.
        Limit::cached(self.get_string(value, "a limit")?)
            .map_err(|error| self.build_error(value.span().start, error))
    }

    /// A number of seconds, or text such as `"15m"`. `range` describes `is_valid`.
    fn parse_duration(
        &self,
        value: &Value<'_>,
        field: &str,
        is_valid: impl Fn(&Duration) -> bool,
        range: &str,
    ) -> Result<Duration> {
        let seconds = match value.get_ref() {
            DeValue::Integer(n) => {
                i64::from_str_radix(n.as_str(), n.radix()).ok().map(|n| n as f64)
            }
            DeValue::Float(number) => number.as_str().parse().ok(),
            DeValue::String(text) => {
                parse_duration(text).ok().map(|duration| duration.as_secs_f64())
            }
            _ => None,
        };
        let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        duration.filter(is_valid).ok_or_else(|| {
            let found = crate::error::quote_truncated(&self.text[value.span()]);
            let cause =
                format!("{field} must be seconds or text such as \"15m\", {range}, got {found}");
            self.build_error(value.span().start, cause)
        })
    }

    fn get_fields<'v, 't, const N: usize>(
        &self,
        table: &'v DeTable<'t>,
        known: [&str; N],
    ) -> Result<[Option<&'v Value<'t>>; N]> {
        if let Some(field) = table.keys().find(|field| !known.contains(&field.get_ref().as_ref())) {
            let (name, known) = (field.get_ref(), known.join(", "));
            let cause = format!("unknown field {name:?}: the fields here are {known}");
            return Err(self.build_error(field.span().start, cause));
        }
        Ok(known.map(|field| table.get(field)))
    }

    fn get_entries<'v, 't>(
        &self,
        value: Option<&'v Value<'t>>,
        field: &str,
    ) -> Result<impl Iterator<Item = <&'v DeTable<'t> as IntoIterator>::Item> + use<'v, 't>> {
        Ok(value.map(|value| self.get_table(value, field)).transpose()?.into_iter().flatten())
    }

    fn get_table<'v, 't>(&self, value: &'v Value<'t>, field: &str) -> Result<&'v DeTable<'t>> {
        value.get_ref().as_table().ok_or_else(|| self.build_type_error(value, field, "a table"))
    }

    fn get_string<'v>(&self, value: &'v Value<'_>, field: &str) -> Result<&'v str> {
        value
            .get_ref()
            .as_str()
            .ok_or_else(|| self.build_type_error(value, field, "text in quotes"))
    }

    fn build_type_error(&self, value: &Value<'_>, field: &str, expected: &str) -> Error {
        let found = value.get_ref().type_str();
        self.build_error(value.span().start, format!("{field} must be {expected}, found {found}"))
    }
}

fn parse_optional<T>(
    value: Option<&Value<'_>>,
    parse: impl FnOnce(&Value<'_>) -> Result<T>,
) -> Result<Option<T>> {
    value.map(parse).transpose()
}
