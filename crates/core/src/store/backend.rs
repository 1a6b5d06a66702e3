//! The interface that every store implements.

use std::sync::Arc;
use std::time::Duration;

use url::Url;

use super::credentials::CredentialsCallback;
use super::inspector::Inspector;
use super::operation::{IoMode, Operation, StoreItem, StoreResponses};
use crate::algorithm::event_log::{EventListConfig, EventOperation, EventResult};
use crate::error::Result;
use crate::runtime::clock::Clock;

/// The default of `max_bytes`.
pub(crate) const DEFAULT_MAX_BYTES: usize = 1 << 30;

/// The options that identify a store. Handles that differ only in their prefix share a backend.
#[derive(Clone, PartialEq)]
pub(crate) struct StoreSettings {
    pub url: Url,
    pub timeout: Duration,
    pub clock: Clock,
    pub max_bytes: Option<usize>,
    pub credentials: Option<CredentialsCallback>,
}

/// Which callers see a store's usage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(dead_code, reason = "some scopes belong to optional features")]
pub(crate) enum SharingScope {
    Process,
    Host,
    Network,
}

/// A storage engine. `items` is never empty, and all of its keyspaces are this backend's.
pub(crate) trait Backend: Send + Sync + 'static {
    /// The keys of one prefix and limiter name.
    type Keyspace: Send + Sync + 'static;

    fn get_sharing_scope(&self) -> SharingScope;

    /// Performs no I/O. `name` is empty for an unnamed limiter, which only a `Process` store has.
    fn open_keyspace(self: &Arc<Self>, prefix: &str, name: &str) -> Arc<Self::Keyspace>;

    /// [`execute`](Self::execute) without waiting. `None` means that nothing was changed.
    fn try_execute(
        &self,
        _operation: &Operation,
        _items: &[StoreItem<'_, Self::Keyspace>],
    ) -> Option<Result<StoreResponses>> {
        None
    }

    /// Applies `operation` to all of `items` or to none. A dropped future charges nothing.
    fn execute(
        &self,
        operation: &Operation,
        items: &[StoreItem<'_, Self::Keyspace>],
        io_mode: IoMode,
    ) -> impl Future<Output = Result<StoreResponses>> + Send;

    /// Applies `operation` without waiting for the result. The backend logs a failure.
    fn execute_detached(&self, operation: &Operation, item: StoreItem<'_, Self::Keyspace>);

    /// Applies an event log operation to one key, atomically.
    fn execute_event_operation(
        &self,
        keyspace: &Self::Keyspace,
        request: EventRequest<'_>,
        io_mode: IoMode,
    ) -> impl Future<Output = Result<EventResult>> + Send;

    /// Lists about `max_count` of the keys that may have rate usage or a block, in any order, with no
    /// lock held for long. The first `cursor` is empty. A key that exists throughout a scan is listed
    /// at least once.
    fn scan_keys(
        &self,
        keyspace: &Self::Keyspace,
        cursor: &[u8],
        max_count: usize,
    ) -> impl Future<Output = Result<KeyPage>> + Send;

    /// `None` for a store that other processes cannot read.
    fn get_inspector(&self) -> Option<&dyn Inspector> {
        None
    }

    /// Whether dropping `keyspace` would lose usage.
    fn holds_usage(&self, _keyspace: &Self::Keyspace) -> bool {
        false
    }

    /// The bytes counted against `max_bytes`, if the backend tracks them.
    fn get_used_bytes(&self) -> Option<usize> {
        None
    }

    /// Flushes detached operations, then stops threads and closes connections. It is called on the
    /// scheduler thread some time after the last handle is dropped, and must not wait.
    fn close(&self) {}
}

/// One step of a scan.
pub(crate) struct KeyPage {
    pub keys: Vec<String>,
    /// `None` after the last page.
    pub next_cursor: Option<Vec<u8>>,
}

/// One event log operation on one key.
pub(crate) struct EventRequest<'a> {
    pub key: &'a str,
    pub list_configs: &'a Arc<[EventListConfig]>,
    pub operation: EventOperation,
}
