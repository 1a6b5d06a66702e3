//! The shared memory store on a mapped file.
//!
//! A segment has up to 64 shards. Each has a robust mutex and one region, which is a hash table of
//! entries. An entry holds one key's record, on which `transaction.rs` runs as for the file store.

mod attachment;
#[cfg(test)]
mod crash_tests;
mod entry;
mod error;
mod inspector;
mod rebuild;
mod region;
mod rows;
mod scan;
mod segment;
mod shard;
mod word;

use std::io;
use std::sync::Arc;
use std::time::Instant;

use attachment::{Attachment, MAX_BACKOFF};
use entry::{RowKind, compute_keyspace_id};
use error::SegmentResult;
use rows::{Row, transact_row, transact_rows};
use segment::Segment;
pub(in crate::store) use segment::{C_LIBRARY, LAYOUT_VERSION, SegmentLocation};
use smallvec::SmallVec;

use crate::algorithm::event_log::{EventLogState, EventOperation, EventResult};
use crate::error::Result;
use crate::runtime::scheduler;
use crate::store::backend::{Backend, EventRequest, KeyPage, SharingScope, StoreSettings};
use crate::store::inspector::Inspector;
use crate::store::operation::{IoMode, Operation, StoreItem, StoreResponses};
use crate::store::record::{self, DamagedRecord, RowTransaction};

pub(in crate::store) struct SharedMemoryBackend(Arc<Attachment>);

#[derive(Clone)]
pub(in crate::store) struct SharedMemoryKeyspace {
    attachment: Arc<Attachment>,
    /// A digest of the prefix and the name.
    id: u64,
}

type Items<'a> = [StoreItem<'a, SharedMemoryKeyspace>];

impl SharedMemoryBackend {
    /// `locate_segment` is called on first use, and again if the file is deleted.
    pub fn new(
        settings: &StoreSettings,
        description: String,
        locate_segment: impl Fn() -> io::Result<SegmentLocation> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self(Attachment::new(settings, description, Box::new(locate_segment))))
    }
}

fn execute_on_segment<'a>(
    segment: &'a Segment,
    operation: &Operation,
    items: &Items<'a>,
) -> SegmentResult<StoreResponses> {
    let clock = &items[0].keyspace.attachment.clock;
    if let [item] = items {
        let row = Row::new(segment, item.keyspace.id, RowKind::Limiter, item.key);
        return transact_row(segment, clock, row, |rows, records| {
            record::execute_operation(rows, records, operation, std::slice::from_ref(item))
        });
    }
    let create_row = |item: &StoreItem<'a, SharedMemoryKeyspace>| {
        Row::new(segment, item.keyspace.id, RowKind::Limiter, item.key)
    };
    let mut rows: SmallVec<[_; 4]> = items.iter().map(create_row).collect();
    transact_rows(segment, clock, &mut rows, |rows, records| {
        record::execute_operation(rows, records, operation, items)
    })
}

/// While a lock is busy, retries from the scheduler thread, which must not wait. The attachment
/// logs a failure.
fn execute_or_defer(
    operation: &Operation,
    item: StoreItem<'_, SharedMemoryKeyspace>,
    deferred_at: Option<Instant>,
) {
    let attachment = &item.keyspace.attachment;
    let work = |segment: &Segment| execute_on_segment(segment, operation, &[item]);
    if deferred_at.is_some_and(|time| time.elapsed() >= attachment.timeout) {
        return drop(attachment.run_last_attempt(work));
    }
    if attachment.try_run(work).is_some() {
        return;
    }
    let (operation, keyspace) = (operation.clone(), item.keyspace.clone());
    let (key, limit, params) = (item.key.to_owned(), item.limit.clone(), item.params);
    let deferred_at = deferred_at.unwrap_or_else(Instant::now);
    scheduler::schedule_once(MAX_BACKOFF, move || {
        let item = StoreItem { keyspace: &keyspace, key: &key, limit: &limit, params };
        execute_or_defer(&operation, item, Some(deferred_at));
    });
}

#[cfg(feature = "bindings")]
impl SharedMemoryKeyspace {
    /// Stores `row` unless the key has a row of that kind that has not expired.
    pub async fn import_row(&self, key: &str, row: &record::ImportedRow<'_>) -> Result<()> {
        use record::ImportedRow;

        let kind = match row {
            ImportedRow::Record(..) => RowKind::Limiter,
            ImportedRow::EventLog(_) => RowKind::EventLog,
        };
        let work = |segment: &Segment| {
            let new_row = Row::new(segment, self.id, kind, key);
            transact_rows(segment, &self.attachment.clock, &mut [new_row], |rows, _| match *row {
                _ if rows.load_expiry(0)? > rows.get_unix_time() => Ok(()),
                ImportedRow::Record(record, expires_at) => rows.save_record(0, record, expires_at),
                ImportedRow::EventLog(state) => rows.save_value(0, state, state.get_expiry()),
            })
        };
        self.attachment.run(IoMode::Blocking, work).await
    }
}

/// Applies `request` to a stored `state`. Returns the result, and whether `state` must be saved.
fn apply_event_operation(
    state: &mut EventLogState,
    request: &EventRequest<'_>,
    unix_time: u64,
) -> Result<(EventResult, bool), DamagedRecord> {
    if !state.is_valid() {
        return Err(DamagedRecord);
    }
    // `Add` clamps the timestamps of events that were added before the clock stepped back.
    let is_clamped = matches!(request.operation, EventOperation::Add { .. })
        && state.has_events_after(unix_time);
    let result = state.apply(request.list_configs, unix_time, &request.operation);
    let is_changed = result.changed || is_clamped;
    Ok((result, is_changed))
}

impl Backend for SharedMemoryBackend {
    type Keyspace = SharedMemoryKeyspace;

    fn get_sharing_scope(&self) -> SharingScope {
        SharingScope::Host
    }

    fn open_keyspace(self: &Arc<Self>, prefix: &str, name: &str) -> Arc<SharedMemoryKeyspace> {
        let id = compute_keyspace_id(prefix, name);
        Arc::new(SharedMemoryKeyspace { attachment: self.0.clone(), id })
    }

    fn try_execute(
        &self,
        operation: &Operation,
        items: &Items<'_>,
    ) -> Option<Result<StoreResponses>> {
        self.0.try_run(|segment| execute_on_segment(segment, operation, items))
    }

    async fn execute(
        &self,
        operation: &Operation,
        items: &Items<'_>,
        io_mode: IoMode,
    ) -> Result<StoreResponses> {
        self.0.run(io_mode, |segment| execute_on_segment(segment, operation, items)).await
    }

    fn execute_detached(&self, operation: &Operation, item: StoreItem<'_, SharedMemoryKeyspace>) {
        execute_or_defer(operation, item, None);
    }

    async fn execute_event_operation(
        &self,
        keyspace: &SharedMemoryKeyspace,
        request: EventRequest<'_>,
        io_mode: IoMode,
    ) -> Result<EventResult> {
        let work = |segment: &Segment| {
            let row = Row::new(segment, keyspace.id, RowKind::EventLog, request.key);
            transact_rows(segment, &self.0.clock, &mut [row], |rows, _| {
                let mut state: EventLogState = rows.load_value(0)?.unwrap_or_default();
                let (result, is_changed) =
                    apply_event_operation(&mut state, &request, rows.get_unix_time())?;
                if is_changed {
                    rows.save_value(0, &state, state.get_expiry())?;
                }
                Ok(result)
            })
        };
        self.0.run(io_mode, work).await
    }

    async fn scan_keys(
        &self,
        keyspace: &SharedMemoryKeyspace,
        cursor: &[u8],
        max_count: usize,
    ) -> Result<KeyPage> {
        let work = |segment: &Segment| {
            scan::scan_keys(
                segment,
                (keyspace.id, RowKind::Limiter),
                cursor,
                max_count,
                self.0.clock.unix_time(),
            )
        };
        self.0.run(IoMode::Async, work).await
    }

    fn get_inspector(&self) -> Option<&dyn Inspector> {
        Some(&*self.0)
    }

    fn get_used_bytes(&self) -> Option<usize> {
        Some(self.0.get_used_bytes())
    }
}
