//! A keyspace together with its backend, with the backend's type erased.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::BoxFuture;
use smallvec::SmallVec;

use super::backend::{Backend, EventRequest, KeyPage, SharingScope};
use super::inspector::Inspector;
use super::limit_recorder::{LimitRecorder, RecordedLimit};
use super::operation::{IoMode, Operation, StoreItem, StoreResponses};
use super::wait_queue::WaitQueues;
use crate::algorithm::event_log::EventResult;
use crate::error::Result;
use crate::runtime::clock::Clock;
use crate::runtime::fork::PerProcess;

type AnyKeyspace = dyn Any + Send + Sync;
type Items<'a> = [StoreItem<'a, Namespace>];

/// The usage of one limiter name in one store.
pub(crate) struct Namespace {
    /// Unique within the process.
    pub id: u64,
    pub clock: Clock,
    pub sharing_scope: SharingScope,
    pub wait_queues: WaitQueues,
    pub limit_recorder: LimitRecorder,
    backend: Arc<dyn AnyBackend>,
    keyspace: Arc<AnyKeyspace>,
    prefix: Arc<str>,
    name: Box<str>,
    /// A forked child does not hold its parent's slots, so it does not inherit those in memory.
    permit_namespace: PerProcess<Self>,
    confirmed_namespace: PerProcess<Self>,
}

impl Namespace {
    pub fn open(
        backend: &Arc<dyn AnyBackend>,
        clock: &Clock,
        prefix: &Arc<str>,
        name: &str,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            clock: clock.clone(),
            sharing_scope: backend.get_sharing_scope(),
            wait_queues: WaitQueues::new(clock),
            limit_recorder: LimitRecorder::default(),
            backend: backend.clone(),
            keyspace: backend.clone().open_keyspace(prefix, name),
            prefix: prefix.clone(),
            name: name.into(),
            permit_namespace: PerProcess::new(),
            confirmed_namespace: PerProcess::new(),
        }
    }

    /// A namespace for auxiliary state, named `<name>\0<suffix>`. One call can span it and this one,
    /// also in a Redis Cluster. In process memory each sibling is new, so the caller has to keep it.
    pub fn open_sibling(&self, suffix: &str) -> Self {
        Self::open(&self.backend, &self.clock, &self.prefix, &format!("{}\0{suffix}", self.name))
    }

    /// The sibling that holds the slots of `concurrent` rules.
    pub fn get_permit_namespace(&self) -> Arc<Self> {
        self.permit_namespace.get(|| self.open_sibling("permits"))
    }

    /// The sibling that counts the charges which a web adapter has decided not to refund.
    pub fn get_confirmed_namespace(&self) -> Arc<Self> {
        self.confirmed_namespace.get(|| self.open_sibling("confirmed"))
    }

    /// Equal for namespaces that one atomic operation can span.
    pub fn get_backend_id(&self) -> usize {
        Arc::as_ptr(&self.backend).addr()
    }

    /// The backend's own keyspace, if it is a `K`.
    #[inline]
    pub fn downcast_keyspace<K: Any>(&self) -> Option<&K> {
        self.keyspace.downcast_ref()
    }

    /// An owned [`downcast_keyspace`](Self::downcast_keyspace).
    pub fn clone_keyspace<K: Any + Send + Sync>(&self) -> Option<Arc<K>> {
        self.keyspace.clone().downcast().ok()
    }

    /// Keeps the store's copy of the limit current, for the `paceline` command. A store on a manual
    /// clock has none. See [`LimitRecorder::is_check_due`] for `has_call_limit`.
    #[inline]
    pub fn record_limit(
        &self,
        has_call_limit: impl FnOnce() -> bool,
        get_limit: impl FnOnce() -> RecordedLimit,
    ) {
        if self.sharing_scope == SharingScope::Process || !matches!(self.clock, Clock::System) {
            return;
        }
        let now = self.clock.coarse_monotonic();
        if self.limit_recorder.is_check_due(now, has_call_limit) {
            self.limit_recorder.record_limit(now, get_limit(), |text, ttl| {
                let inspector = self.backend.get_inspector();
                inspector
                    .is_some_and(|store| store.record_limit(&self.prefix, &self.name, text, ttl))
            });
        }
    }

    pub fn holds_usage(&self) -> bool {
        self.backend.holds_usage(self)
    }

    /// See [`Backend::try_execute`].
    pub fn try_execute(operation: &Operation, items: &Items<'_>) -> Option<Result<StoreResponses>> {
        items[0].keyspace.backend.try_execute(operation, items)
    }

    /// See [`Backend::execute`].
    pub async fn execute(
        operation: &Operation,
        items: &Items<'_>,
        io_mode: IoMode,
    ) -> Result<StoreResponses> {
        match Self::try_execute(operation, items) {
            Some(result) => result,
            None => items[0].keyspace.backend.execute(operation, items, io_mode).await,
        }
    }

    /// See [`Backend::execute_detached`].
    pub fn execute_detached(operation: &Operation, item: StoreItem<'_, Self>) {
        item.keyspace.backend.execute_detached(operation, item);
    }

    /// See [`Backend::execute_event_operation`].
    pub async fn execute_event_operation(
        &self,
        request: EventRequest<'_>,
        io_mode: IoMode,
    ) -> Result<EventResult> {
        self.backend.execute_event_operation(self, request, io_mode).await
    }

    /// See [`Backend::scan_keys`].
    pub async fn scan_keys(&self, cursor: &[u8], max_count: usize) -> Result<KeyPage> {
        self.backend.scan_keys(self, cursor, max_count).await
    }

    fn get_keyspace<B: Backend>(&self) -> &B::Keyspace {
        self.downcast_keyspace().expect("all items of a call belong to one backend")
    }
}

/// The object-safe form of [`Backend`].
pub(crate) trait AnyBackend: Send + Sync {
    fn get_sharing_scope(&self) -> SharingScope;
    fn open_keyspace(self: Arc<Self>, prefix: &str, name: &str) -> Arc<AnyKeyspace>;
    fn try_execute(
        &self,
        operation: &Operation,
        items: &Items<'_>,
    ) -> Option<Result<StoreResponses>>;
    fn execute<'a>(
        &'a self,
        operation: &'a Operation,
        items: &'a Items<'a>,
        io_mode: IoMode,
    ) -> BoxFuture<'a, Result<StoreResponses>>;
    fn execute_detached(&self, operation: &Operation, item: StoreItem<'_, Namespace>);
    fn execute_event_operation<'a>(
        &'a self,
        namespace: &'a Namespace,
        request: EventRequest<'a>,
        io_mode: IoMode,
    ) -> BoxFuture<'a, Result<EventResult>>;
    fn scan_keys<'a>(
        &'a self,
        namespace: &'a Namespace,
        cursor: &'a [u8],
        max_count: usize,
    ) -> BoxFuture<'a, Result<KeyPage>>;
    fn holds_usage(&self, namespace: &Namespace) -> bool;
    fn get_inspector(&self) -> Option<&dyn Inspector>;
    fn get_used_bytes(&self) -> Option<usize>;
    fn close(&self);
}

fn downcast_item<'a, B: Backend>(item: &StoreItem<'a, Namespace>) -> StoreItem<'a, B::Keyspace> {
    item.with_keyspace(item.keyspace.get_keyspace::<B>())
}

fn downcast_items<'a, B: Backend>(items: &Items<'a>) -> SmallVec<[StoreItem<'a, B::Keyspace>; 2]> {
    items.iter().map(downcast_item::<B>).collect()
}

impl<B: Backend> AnyBackend for B {
    fn get_sharing_scope(&self) -> SharingScope {
        Backend::get_sharing_scope(self)
    }

    fn open_keyspace(self: Arc<Self>, prefix: &str, name: &str) -> Arc<AnyKeyspace> {
        Backend::open_keyspace(&self, prefix, name)
    }

    fn try_execute(
        &self,
        operation: &Operation,
        items: &Items<'_>,
    ) -> Option<Result<StoreResponses>> {
        match items {
            [item] => Backend::try_execute(self, operation, &[downcast_item::<B>(item)]),
            _ => Backend::try_execute(self, operation, &downcast_items::<B>(items)),
        }
    }

    fn execute<'a>(
        &'a self,
        operation: &'a Operation,
        items: &'a Items<'a>,
        io_mode: IoMode,
    ) -> BoxFuture<'a, Result<StoreResponses>> {
        let items = downcast_items::<B>(items);
        Box::pin(async move { Backend::execute(self, operation, &items, io_mode).await })
    }

    fn execute_detached(&self, operation: &Operation, item: StoreItem<'_, Namespace>) {
        Backend::execute_detached(self, operation, downcast_item::<B>(&item));
    }

    fn execute_event_operation<'a>(
        &'a self,
        namespace: &'a Namespace,
        request: EventRequest<'a>,
        io_mode: IoMode,
    ) -> BoxFuture<'a, Result<EventResult>> {
        let keyspace = namespace.get_keyspace::<B>();
        Box::pin(Backend::execute_event_operation(self, keyspace, request, io_mode))
    }

    fn scan_keys<'a>(
        &'a self,
        namespace: &'a Namespace,
        cursor: &'a [u8],
        max_count: usize,
    ) -> BoxFuture<'a, Result<KeyPage>> {
        Box::pin(Backend::scan_keys(self, namespace.get_keyspace::<B>(), cursor, max_count))
    }

    fn holds_usage(&self, namespace: &Namespace) -> bool {
        Backend::holds_usage(self, namespace.get_keyspace::<B>())
    }

    fn get_inspector(&self) -> Option<&dyn Inspector> {
        Backend::get_inspector(self)
    }

    fn get_used_bytes(&self) -> Option<usize> {
        Backend::get_used_bytes(self)
    }

    fn close(&self) {
        Backend::close(self);
    }
}
