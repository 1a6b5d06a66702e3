//! Validates an event log's options.

use super::handle::{EventLog, EventLogInner};
use crate::algorithm::event_log::EventListConfig;
use crate::error::{Error, Result};
use crate::limit::{IntoLimit, Kind, Limit};
use crate::selector::{NamespaceSelector, SelectorOptions};
use crate::store::Store;
use crate::testing::Scope;

const MAX_EVENTS: u64 = 10_000;
const MAX_KINDS: usize = 100;
const MAX_KIND_BYTES: usize = 255;

/// The options of an [`EventLog`].
#[must_use]
pub struct EventLogBuilder {
    /// The overall limit, under the empty name, and then each kind's.
    limits: Vec<(String, Result<Limit>)>,
    selector: SelectorOptions,
}

impl EventLog {
    /// A log in memory with no kinds, from text such as `"5/hour"`.
    pub fn new(limit: impl IntoLimit) -> Result<Self> {
        Self::builder(limit).build()
    }

    /// Like [`new`](Self::new), with options. The overall limit may be `unlimited`.
    pub fn builder(limit: impl IntoLimit) -> EventLogBuilder {
        EventLogBuilder {
            limits: vec![(String::new(), limit.into_limit())],
            selector: SelectorOptions::default(),
        }
    }
}

impl EventLogBuilder {
    /// Adds a kind of event, which counts against `limit` as well as the overall limit.
    pub fn kind(mut self, kind: &str, limit: impl IntoLimit) -> Self {
        self.limits.push((kind.into(), limit.into_limit()));
        self
    }

    /// Logs of one name share events, in any language. A shared store requires a name.
    pub fn name(mut self, name: &str) -> Self {
        self.selector.name = Some(name.into());
        self
    }

    /// Where events are kept. The default is `memory://`.
    pub fn store(mut self, store: Store) -> Self {
        self.selector.store = Some(store);
        self
    }

    /// Puts the log in a [`testing`](crate::testing) scope other than the global one.
    pub fn scope(mut self, scope: Scope) -> Self {
        self.selector.scope = Some(scope);
        self
    }

    /// Identifies a log that has no name and no store to the other workers of a pool.
    #[cfg(feature = "bindings")]
    #[doc(hidden)]
    pub fn pool_identity(mut self, identity: &str) -> Self {
        self.selector.pool_identity = Some(identity.into());
        self
    }

    /// Validates the options and creates the log.
    pub fn build(self) -> Result<EventLog> {
        let kind_count = self.limits.len() - 1;
        if kind_count > MAX_KINDS {
            return Err(Error::config(format!(
                "an event log has at most {MAX_KINDS} kinds, got {kind_count}"
            )));
        }
        let mut list_configs = Vec::<EventListConfig>::new();
        for (kind, limit) in self.limits {
            if !list_configs.is_empty() {
                validate_kind(&kind, &list_configs)?;
            }
            let limit =
                limit.and_then(validate_limit).map_err(|error| match list_configs.is_empty() {
                    true => error,
                    false => {
                        Error::config(format!("in the kind {kind:?}: {error}")).with_source(error)
                    }
                })?;
            // A kind's list also gives the kinds of the overall list's events, so it lasts as long.
            let periods = limit.rules().iter().map(|rule| rule.period);
            let ttl =
                periods.chain(list_configs.first().map(|overall| overall.ttl)).max().unwrap_or(0);
            list_configs.push(EventListConfig { kind, limit, ttl });
        }
        let selector = NamespaceSelector::new(self.selector)?;
        Ok(EventLog(EventLogInner { list_configs: list_configs.into(), selector }.into()))
    }
}

fn validate_kind(kind: &str, earlier: &[EventListConfig]) -> Result<()> {
    if kind.is_empty() || kind.len() > MAX_KIND_BYTES {
        return Err(Error::config(format!(
            "a kind's name must be from 1 to {MAX_KIND_BYTES} bytes long, got {}",
            kind.len()
        )));
    }
    if earlier.iter().any(|config| config.kind == kind) {
        return Err(Error::config(format!("the kind {kind:?} is given twice")));
    }
    Ok(())
}

fn validate_limit(limit: Limit) -> Result<Limit> {
    let mut rules = limit.rules().iter();
    let unsupported = rules.find(|rule| rule.kind != Kind::Sliding || rule.count > MAX_EVENTS);
    match unsupported.or(limit.slot_limit().map(|slots| &slots.rules()[0])) {
        None => Ok(limit),
        Some(rule) => Err(Error::config(format!(
            "an event log takes sliding rules such as 5/hour, with counts up to {MAX_EVENTS}: for {rule}, use a Limiter"
        ))),
    }
}
