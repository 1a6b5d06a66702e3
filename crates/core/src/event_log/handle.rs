//! The methods of an event log.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_lite::future::block_on;

use super::event::{Added, Event, NewEvent};
use crate::algorithm::event_log::{
    EventListConfig, EventOperation, EventResult, get_counting_lists,
};
use crate::error::quote_truncated;
use crate::key::check_key;
use crate::runtime::clock::{Clock, to_micros};
use crate::selector::NamespaceSelector;
use crate::store::backend::EventRequest;
use crate::store::operation::{IoMode, build_verdict};
use crate::{Error, ErrorKind, KeyText, Result, Store, Verdict};

const MAX_ID_BYTES: usize = 1024;
/// How far ahead of the system clock a time may be, since it often comes from another host.
const MAX_CLOCK_SKEW: u64 = 250_000;

/// A sliding limit whose events are listed by id, so that they can be shown and removed, and so
/// that a repeated id counts once. Clones are the same log.
#[derive(Clone)]
pub struct EventLog(pub(super) Arc<EventLogInner>);

pub(super) struct EventLogInner {
    pub list_configs: Arc<[EventListConfig]>,
    pub selector: Arc<NamespaceSelector>,
}

impl EventLog {
    /// Records an event if the overall limit and its kind's allow it. An id that is still listed is
    /// allowed, is not counted again, and keeps its time and kind.
    pub fn add<'a>(
        &self,
        key: impl Into<KeyText<'a>>,
        event: impl Into<NewEvent<'a>>,
    ) -> Result<Added> {
        block_on(self.add_with_io_mode(key.into(), event.into(), IoMode::Blocking))
    }

    /// The events that still count, of one kind or of all. Newest first; ties in descending order of id.
    pub fn recent<'a>(
        &self,
        key: impl Into<KeyText<'a>>,
        kind: Option<&str>,
    ) -> Result<Vec<Event>> {
        block_on(self.list_with_io_mode(key.into(), kind, IoMode::Blocking))
    }

    /// Removes an event, which frees its permit. Returns whether it was listed.
    pub fn remove<'a>(
        &self,
        key: impl Into<KeyText<'a>>,
        id: impl Into<KeyText<'a>>,
    ) -> Result<bool> {
        block_on(self.remove_with_io_mode(key.into(), id.into(), IoMode::Blocking))
    }

    /// [`add`](Self::add) without blocking.
    pub async fn add_async<'a>(
        &self,
        key: impl Into<KeyText<'a>>,
        event: impl Into<NewEvent<'a>>,
    ) -> Result<Added> {
        self.add_with_io_mode(key.into(), event.into(), IoMode::Async).await
    }

    /// [`recent`](Self::recent) without blocking.
    pub async fn recent_async<'a>(
        &self,
        key: impl Into<KeyText<'a>>,
        kind: Option<&str>,
    ) -> Result<Vec<Event>> {
        self.list_with_io_mode(key.into(), kind, IoMode::Async).await
    }

    /// [`remove`](Self::remove) without blocking.
    pub async fn remove_async<'a>(
        &self,
        key: impl Into<KeyText<'a>>,
        id: impl Into<KeyText<'a>>,
    ) -> Result<bool> {
        self.remove_with_io_mode(key.into(), id.into(), IoMode::Async).await
    }

    /// The name that it was given.
    pub fn name(&self) -> Option<&str> {
        self.0.selector.name.as_deref()
    }

    /// Where events are kept.
    pub fn store(&self) -> &Store {
        &self.0.selector.store
    }

    /// See [`EventLogBuilder::pool_identity`](super::EventLogBuilder::pool_identity).
    #[cfg(feature = "bindings")]
    #[doc(hidden)]
    pub fn set_pool_identity(&self, identity: &str) {
        self.0.selector.set_pool_identity(identity);
    }

    /// Returns the result, and whether it is from process memory because pool storage failed.
    async fn execute(
        &self,
        key: &str,
        operation: EventOperation,
        io_mode: IoMode,
    ) -> Result<(EventResult, bool)> {
        check_key(key)?;
        let EventLogInner { list_configs, selector } = &*self.0;
        let Some(namespace) =
            selector.select().filter(|_| list_configs.iter().any(|config| config.ttl > 0))
        else {
            return Ok((EventResult::default(), false));
        };
        let build_request = |operation| EventRequest { key, list_configs, operation };
        let fallback_operation = selector.is_pool_namespace(&namespace).then(|| operation.clone());
        match (
            namespace.execute_event_operation(build_request(operation), io_mode).await,
            fallback_operation,
        ) {
            (Err(_), Some(operation)) => Ok((
                selector
                    .get_fallback()
                    .execute_event_operation(build_request(operation), io_mode)
                    .await?,
                true,
            )),
            (result, _) => Ok((result?, false)),
        }
    }

    fn find_list_index(&self, kind: Option<&str>) -> Result<usize> {
        let (Some(kind), kinds) = (kind, &self.0.list_configs[1..]) else { return Ok(0) };
        kinds.iter().position(|config| config.kind == kind).map(|index| index + 1).ok_or_else(
            || {
                let known: Vec<_> = kinds.iter().map(|config| &config.kind).collect();
                Error::config(format!(
                    "unknown kind {}: this log's kinds are {known:?}",
                    quote_truncated(kind)
                ))
            },
        )
    }

    async fn add_with_io_mode(
        &self,
        key: KeyText<'_>,
        event: NewEvent<'_>,
        io_mode: IoMode,
    ) -> Result<Added> {
        let (namespace, list_index) = (self.0.selector.select(), self.find_list_index(event.kind)?);
        let clock = &namespace.as_deref().unwrap_or(&self.0.selector.primary).clock;
        let at = event.at.map(|at| validate_timestamp(at, clock)).transpose()?;
        let operation =
            EventOperation::Add { id: validate_id(&event.id)?, list_index, timestamp: at };
        let (result, is_degraded) = self.execute(key.as_str(), operation, io_mode).await?;
        let rules = get_counting_lists(&self.0.list_configs, list_index)
            .flat_map(|config| config.limit.rules());
        let verdicts = rules.zip(result.rule_results).map(|(rule, rule_result)| {
            build_verdict(rule, 1, rule_result.used, rule_result.wait, rule_result.reset_after)
        });
        Ok(Added {
            verdict: verdicts
                .fold(Verdict::UNLIMITED, Verdict::select_most_restrictive)
                .degraded_if(is_degraded),
            counted: result.changed,
        })
    }

    async fn list_with_io_mode(
        &self,
        key: KeyText<'_>,
        kind: Option<&str>,
        io_mode: IoMode,
    ) -> Result<Vec<Event>> {
        let requested_index = self.find_list_index(kind)?;
        let mut events = self.execute(key.as_str(), EventOperation::List, io_mode).await?.0.events;
        // An event of a kind is listed twice. Its kind's copy is the one to keep.
        events.sort_unstable_by(|a, b| (&b.2, b.0).cmp(&(&a.2, a.0)));
        events.dedup_by(|a, b| a.2 == b.2);
        events.retain(|(list_index, ..)| requested_index == 0 || *list_index == requested_index);
        events.sort_by_key(|(_, at, _)| std::cmp::Reverse(*at));
        let event = |(list_index, at, id): (usize, u64, String)| Event {
            id,
            kind: self
                .0
                .list_configs
                .get(list_index)
                .filter(|_| list_index > 0)
                .map(|config| config.kind.clone()),
            at: SystemTime::UNIX_EPOCH + Duration::from_micros(at),
        };
        Ok(events.into_iter().map(event).collect())
    }

    async fn remove_with_io_mode(
        &self,
        key: KeyText<'_>,
        id: KeyText<'_>,
        io_mode: IoMode,
    ) -> Result<bool> {
        let operation = EventOperation::Remove { id: validate_id(&id)? };
        Ok(self.execute(key.as_str(), operation, io_mode).await?.0.changed)
    }
}

fn validate_id(id: &KeyText<'_>) -> Result<String> {
    match id.as_str().len() {
        1..=MAX_ID_BYTES => Ok(id.as_str().into()),
        length => Err(Error::new(
            ErrorKind::Key,
            format!("id must be from 1 to {MAX_ID_BYTES} bytes long, got {length}"),
        )),
    }
}

fn validate_timestamp(at: SystemTime, clock: &Clock) -> Result<u64> {
    let at = at
        .duration_since(SystemTime::UNIX_EPOCH)
        .map_err(|_| Error::config("the event's time is before 1970"))?;
    let (at, now) = (to_micros(at), clock.unix_time());
    if at > now + if *clock == Clock::System { MAX_CLOCK_SKEW } else { 0 } {
        let ahead = Duration::from_micros(at - now);
        return Err(Error::config(format!(
            "the event's time is {ahead:.0?} in the future: check its unit and its time zone"
        )));
    }
    Ok(at)
}

impl fmt::Debug for EventLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("EventLog");
        fields
            .field("limit", &self.0.list_configs[0].limit)
            .field("name", &self.name())
            .field("store", self.store())
            .finish()
    }
}
