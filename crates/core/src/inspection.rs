//! Reads a shared store with no application code. It exists for the `paceline` command, and is not
//! covered by semantic versioning.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::block_on;
use futures_util::future::try_join_all;

use crate::claim::Claim;
use crate::error::{Error, Result};
use crate::limit::{Kind, Limit, Rule};
use crate::limiter::Limiter;
use crate::runtime::clock::{Clock, Timestamps};
pub use crate::store::inspector::Finding;
use crate::store::inspector::{Inspector, StoredRule};
pub use crate::store::limit_recorder::RecordedLimit;
#[cfg(feature = "bindings")]
pub use crate::store::pool::{LocalStore, list_local_stores, open_pool_store};
use crate::store::{Namespace, Store};

const KEYS_PER_PAGE: usize = 1024;

/// A key's usage of one rule whose count is unknown.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StoredRuleUsage {
    /// Limit text with `?` for what the store does not hold, such as `?/minute fixed`.
    pub rule: String,
    /// Permits in use, debt included.
    pub used: u64,
    /// How long until nothing is used.
    pub reset_after: Duration,
}

/// What a store holds for one key.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StoredUsage {
    /// The rate rules that have usage.
    pub rules: Vec<StoredRuleUsage>,
    /// Zero unless the key is blocked.
    pub blocked_for: Duration,
}

/// A view of a store that other processes write to.
pub struct StoreView(Store);

/// One limiter name in a [`StoreView`]. While it exists, limiters of that name in this process do
/// not record their limit.
pub struct LimiterView<'a> {
    store: &'a StoreView,
    name: String,
    namespace: Arc<Namespace>,
}

impl StoreView {
    /// Fails for process memory, and for a store that its first call would create.
    pub fn new(store: Store) -> Result<Self> {
        match store.get_inspector().map(Inspector::exists) {
            Some(true) => Ok(Self(store)),
            Some(false) => {
                Err(Error::config(format!("there is no store at {store} for this user")))
            }
            None => Err(Error::config(format!("{store} is private to the process that uses it"))),
        }
    }

    /// The store.
    pub fn store(&self) -> &Store {
        &self.0
    }

    fn get_inspector(&self) -> &dyn Inspector {
        self.0.get_inspector().expect("`new` has checked it")
    }

    /// The names of the limiters. That of an unnamed one in a pool is a NUL and its identity.
    /// `on_progress` gets the number of keys read so far.
    pub fn list_names(&self, on_progress: &dyn Fn(u64)) -> Result<BTreeSet<String>> {
        let mut names = self.get_inspector().list_names(self.0.get_prefix(), on_progress)?;
        // Auxiliary namespaces are named `<name>\0<suffix>`.
        names.retain(|name| !name.ends_with("\0permits") && name != "\0limits");
        Ok(names)
    }

    /// Performs no I/O.
    pub fn open_limiter(&self, name: &str) -> LimiterView<'_> {
        let namespace = self.0.open_namespace(Some(name));
        namespace.limit_recorder.disable();
        LimiterView { store: self, name: name.into(), namespace }
    }

    /// Reports on the store's topology, capacity and persistence.
    pub fn diagnose(&self) -> Result<Vec<Finding>> {
        self.get_inspector().diagnose(self.0.get_prefix())
    }
}

impl LimiterView<'_> {
    /// The limiter's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// `None` if no limiter of this release has used the name lately.
    pub fn load_limit(&self) -> Result<Option<RecordedLimit>> {
        let text = self.store.get_inspector().load_limit(self.store.0.get_prefix(), &self.name)?;
        // A later release may write text that this one cannot parse.
        Ok(text.and_then(|text| RecordedLimit::parse(&text).ok()))
    }

    /// A limiter on this name's usage.
    pub fn build_limiter(&self, limit: Limit) -> Result<Limiter> {
        Limiter::builder(limit).name(&self.name).store(self.store.0.clone()).build()
    }

    /// Calls `visit` with each page of the keys that may have usage. A key can occur twice.
    pub fn visit_keys(&self, mut visit: impl FnMut(Vec<String>) -> Result<()>) -> Result<()> {
        let mut cursor = Some(Vec::new());
        while let Some(position) = cursor {
            let page = block_on(self.namespace.scan_keys(&position, KEYS_PER_PAGE))?;
            visit(page.keys)?;
            cursor = page.next_cursor;
        }
        Ok(())
    }

    /// Fails if the store, a proxy or an ACL forbids [`visit_keys`](Self::visit_keys).
    pub fn check_scan(&self) -> Result<()> {
        block_on(self.namespace.scan_keys(&[], 1)).map(drop)
    }

    /// The usage of each of `keys`, under whatever rules its record has.
    pub fn read_stored_usages(&self, keys: &[String]) -> Result<Vec<StoredUsage>> {
        let (inspector, prefix) = (self.store.get_inspector(), self.store.0.get_prefix());
        let (limiter, now) = (self.build_limiter(Limit::unlimited())?, Clock::System.unix_time());
        let stored_rules = inspector.read_rules(prefix, &self.name, keys)?;
        let reads = keys.iter().zip(stored_rules).map(|(key, mut rules)| {
            rules.retain(|rule| rule.expires_at > now);
            read_stored_usage(&limiter, key, rules, now)
        });
        block_on(try_join_all(reads))
    }
}

/// The usage of a sliding, bucket or fixed rule does not depend on its count, so the store computes
/// it for a rule with the same id. A calendar rule's id is a digest, so its record is read as it is.
async fn read_stored_usage(
    limiter: &Limiter,
    key: &str,
    stored_rules: Vec<StoredRule>,
    now: u64,
) -> Result<StoredUsage> {
    let (mut usage, mut rules) = (StoredUsage::default(), Vec::new());
    for StoredRule { id, expires_at, window_usage } in stored_rules {
        match Rule::from_stored_id(id) {
            Some(rule) => rules.push(rule),
            None => usage.rules.push(StoredRuleUsage {
                rule: "?/? calendar".into(),
                used: window_usage,
                reset_after: Duration::from_micros(expires_at - now),
            }),
        }
    }
    // The read also returns the block, so it is made even with no rule.
    let limits = rules.into_iter().map(Limit::from).map(Some).collect::<Vec<_>>();
    for limit in if limits.is_empty() { &[None][..] } else { &limits } {
        let claim = limit.as_ref().map_or(Claim::new(key), |limit| Claim::new(key).limit(limit));
        let read = limiter.get_usage_async(claim).await?;
        usage.blocked_for = read.blocked_for;
        usage.rules.extend(read.rules.iter().filter(|rule| rule.used > 0).map(|rule| {
            StoredRuleUsage {
                rule: rule.rule.to_string().replace(&rule.limit.to_string(), "?"),
                used: rule.used,
                reset_after: rule.reset_after,
            }
        }));
    }
    Ok(usage)
}

/// The canonical text and the meaning of each of a limit's rules.
pub fn explain_limit(limit: &Limit) -> Vec<[String; 2]> {
    let rules = limit.rules().iter().chain(limit.slot_limit().map_or(&[][..], Limit::rules));
    let mut explanations: Vec<_> =
        rules.map(|rule| [rule.to_string(), explain_rule(rule)]).collect();
    if explanations.is_empty() {
        explanations
            .push([limit.to_string(), "allows every call, unless its key is blocked".into()]);
    }
    explanations
}

fn explain_rule(rule: &Rule) -> String {
    let Rule { count, capacity, .. } = rule;
    let period = format!("{:#}", jiff::SignedDuration::from_micros(rule.period as i64));
    match (&rule.calendar, rule.kind) {
        _ if *count == 0 => "refuses every call".into(),
        _ if rule.is_concurrent() => format!("at most {count} calls in progress"),
        (Some(calendar), _) => {
            let now = Timestamps { monotonic: 0, unix_time: Clock::System.unix_time() };
            let end = jiff::Timestamp::from_microsecond(
                (now.unix_time + now.convert_to_micros(rule, 1)) as i64,
            );
            let (unit, end) = (calendar.unit.name(), end.unwrap_or(jiff::Timestamp::MAX));
            format!("at most {count} in each calendar {unit}; the current one ends at {end}")
        }
        (_, Kind::Bucket) => {
            format!("up to {capacity} at once, refilled evenly at {count} every {period}")
        }
        (_, Kind::Fixed) => {
            format!("at most {count} in a window of {period} that opens at a key's first call")
        }
        _ => format!("at most {count} in any interval of {period}"),
    }
}
