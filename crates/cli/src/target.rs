//! Resolves the store and the limiter that the arguments name.

use std::collections::BTreeSet;
use std::path::Path;

use paceline::inspection::{LimiterView, StoreView, list_local_stores, open_pool_store};
use paceline::testing::Scope;
use paceline::{Limit, Limiter, Policy, Store};

use crate::arguments::{LimitOptions, StoreOptions};
use crate::error::{CommandError, CommandResult};
use crate::output::{Progress, quote_if_needed};

const UNNAMED_PREFIX: &str = "unnamed-";
const MAX_LISTED_NAMES: usize = 50;

/// The policy file's store is the default.
pub fn open_store(options: &StoreOptions, policy_path: Option<&Path>) -> CommandResult<StoreView> {
    let store = match (options.url.as_deref().filter(|url| !url.is_empty()), policy_path) {
        (Some(url), _) if url.starts_with("pool://") => open_pool_store(url)?,
        (Some(url), _) => {
            Store::builder(url).prefix(&options.prefix).timeout(options.timeout).build()?
        }
        (None, Some(path)) => {
            let policy = Policy::load(path)?;
            policy.limiter(&policy.list_names()[0])?.store().clone()
        }
        (None, None) => {
            let urls: Vec<_> = list_local_stores().into_iter().map(|store| store.url).collect();
            let hint = if urls.is_empty() {
                String::new()
            } else {
                format!("; this host has {}", urls.join(", "))
            };
            return Err(CommandError::Usage(format!(
                "give a store with --store URL or PACELINE_STORE{hint}"
            )));
        }
    };
    Ok(StoreView::new(store)?)
}

/// A pool stores an unnamed limiter under its identity, which is too long to type.
pub fn format_name(stored_name: &str) -> String {
    let Some(identity) = stored_name.strip_prefix('\0') else { return stored_name.into() };
    // FNV-1a, so that the label is the same in every release.
    let hash = identity
        .bytes()
        .fold(0x811c_9dc5, |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    format!("{UNNAMED_PREFIX}{hash:08x}")
}

pub fn list_names(store: &StoreView) -> paceline::Result<BTreeSet<String>> {
    let progress = Progress::new("names");
    store.list_names(&|key_count| progress.report_count(key_count))
}

/// Finds the limiter that is displayed as `name`. The store is scanned only if neither a recorded
/// limit nor the usage of `key` shows that the limiter exists.
pub fn find_limiter<'a>(
    store: &'a StoreView,
    name: &str,
    key: Option<&str>,
) -> CommandResult<LimiterView<'a>> {
    let view = store.open_limiter(name);
    let keys = Vec::from_iter(key.map(String::from));
    if view.load_limit()?.is_some()
        || view.read_stored_usages(&keys)?.iter().any(|usage| *usage != Default::default())
    {
        return Ok(view);
    }
    let names = match list_names(store) {
        Ok(names) => names,
        Err(error) if key.is_some() => {
            let note = crate::output::escape_unprintable(&error.to_string());
            eprintln!("paceline: cannot verify that the limiter {name:?} exists: {note}");
            return Ok(view);
        }
        Err(error) => return Err(error.into()),
    };
    if let Some(stored_name) = names.iter().find(|stored_name| format_name(stored_name) == name) {
        return Ok(store.open_limiter(stored_name));
    }
    let mut known: Vec<_> = names
        .iter()
        .take(MAX_LISTED_NAMES)
        .map(|name| quote_if_needed(&format_name(name)))
        .collect();
    if names.len() > MAX_LISTED_NAMES {
        known.push(format!("and {} more", names.len() - MAX_LISTED_NAMES));
    }
    let known = if known.is_empty() { "none; check --prefix".into() } else { known.join(", ") };
    Err(CommandError::Usage(format!("{} has no limiter {name:?}: it has {known}", store.store())))
}

/// Gives each limiter its limits, or none where they would be a guess.
pub enum LimitSource {
    Recorded,
    Explicit(Limit),
    Policy(Policy),
}

impl LimitSource {
    pub fn new(options: &LimitOptions, store: &StoreView) -> CommandResult<Self> {
        Ok(match (&options.limit, &options.policy) {
            (Some(text), _) => Self::Explicit(text.parse()?),
            (_, Some(path)) => {
                Self::Policy(Policy::load_with(path, Some(store.store().clone()), Scope::global())?)
            }
            _ => Self::Recorded,
        })
    }

    /// The inner error says why the limit is unknown.
    pub fn build_limiter(&self, view: &LimiterView<'_>) -> CommandResult<Result<Limiter, String>> {
        let name = quote_if_needed(&format_name(view.name()));
        let limit = match self {
            Self::Policy(policy) if policy.list_names().iter().any(|name| name == view.name()) => {
                return Ok(Ok(policy.limiter(view.name())?));
            }
            Self::Explicit(limit) => limit.clone(),
            Self::Policy(_) | Self::Recorded => match view.load_limit()? {
                Some(recorded) if !recorded.has_key_limits => recorded.limit,
                Some(recorded) => {
                    let default = recorded.limit;
                    return Ok(Err(format!(
                        "keys of {name} can have their own limit (the default is {default})"
                    )));
                }
                None => return Ok(Err(format!("the store has no recorded limit for {name}"))),
            },
        };
        Ok(Ok(view.build_limiter(limit)?))
    }
}
