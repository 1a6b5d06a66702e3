//! The store for the threads of one process.

mod budget;
#[cfg(feature = "bindings")]
mod export;
mod fast_path;
mod fork;
mod key_map;
mod keyspace;
mod packed_state;
mod process_limit;
mod rule_table;
mod scan;
mod shard;
mod sweeper;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use budget::StoreBudget;
#[cfg(feature = "bindings")]
pub(crate) use export::ExportedState;
pub(crate) use fast_path::FastPathResult;
pub(crate) use keyspace::MemoryKeyspace;
pub(crate) use process_limit::compute_default_max_bytes;
use sweeper::{ensure_sweeper, sweep_store};

use crate::algorithm::event_log::EventResult;
use crate::error::{Error, Result};
use crate::runtime::clock::Clock;
use crate::runtime::fork::{ForkStage, PerProcess, register_fork_hook};
use crate::runtime::log::LogThrottle;
use crate::runtime::sync::lock;
use crate::store::backend::{Backend, EventRequest, KeyPage, SharingScope, StoreSettings};
use crate::store::operation::{IoMode, Operation, StoreItem, StoreResponses};
use crate::store::transaction::CapacityError;

pub(crate) struct MemoryBackend {
    clock: Clock,
    budget: Arc<StoreBudget>,
    /// Locked during a forced sweep, so that other calls wait for the memory that it frees.
    last_forced_sweep: PerProcess<Mutex<Option<ForcedSweep>>>,
    warnings: LogThrottle,
}

#[derive(Clone, Copy)]
struct ForcedSweep {
    /// The store's monotonic time.
    timestamp: u64,
    /// Limits forced sweeps to a tenth of the time.
    next_allowed_at: Instant,
}

impl MemoryBackend {
    pub fn open(settings: &StoreSettings) -> Result<Arc<Self>> {
        if settings.url.as_str() != "memory://" {
            return Err(Error::config(
                "nothing follows memory:// in a store URL: separate limiters by name or prefix",
            ));
        }
        Ok(Self::new(settings.clock.clone(), settings.max_bytes))
    }

    pub fn new(clock: Clock, max_bytes: Option<usize>) -> Arc<Self> {
        register_fork_hook(ForkStage::MemoryStore, fork::lock_all_shards);
        Arc::new(Self {
            clock,
            budget: StoreBudget::new(max_bytes.unwrap_or_else(compute_default_max_bytes)),
            last_forced_sweep: PerProcess::new(),
            warnings: LogThrottle::new(1, Duration::from_secs(60)),
        })
    }

    /// Runs `attempt`, and again after a sweep if the store is full.
    #[inline]
    fn run_with_capacity<T>(&self, attempt: impl Fn() -> Result<T, CapacityError>) -> Result<T> {
        ensure_sweeper(&self.budget);
        let mut has_swept = false;
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(CapacityError) if has_swept => return Err(self.report_full_store()),
                Err(CapacityError) => self.force_sweep(),
            }
            has_swept = true;
        }
    }

    #[cold]
    fn report_full_store(&self) -> Error {
        let message = format!(
            "the memory store is full of live keys at max_bytes={}: raise max_bytes, or use Redis",
            self.budget.max_bytes
        );
        self.warnings.warn(&message);
        Error::store(message)
    }

    /// Sweeps every keyspace, unless the previous forced sweep was too recent.
    #[cold]
    fn force_sweep(&self) {
        let last_sweep = self.last_forced_sweep.get(Mutex::default);
        let mut last_sweep = lock(&last_sweep);
        let (timestamp, started_at) = (self.clock.monotonic(), Instant::now());
        let is_too_recent = last_sweep.is_some_and(|sweep| match self.clock {
            Clock::System => started_at < sweep.next_allowed_at,
            Clock::Manual(_) => timestamp == sweep.timestamp,
        });
        if !is_too_recent {
            sweep_store(&self.budget, true);
            let next_allowed_at = started_at + started_at.elapsed() * 10;
            *last_sweep = Some(ForcedSweep { timestamp, next_allowed_at });
        }
    }
}

impl Backend for MemoryBackend {
    type Keyspace = MemoryKeyspace;

    fn get_sharing_scope(&self) -> SharingScope {
        SharingScope::Process
    }

    fn open_keyspace(self: &Arc<Self>, _prefix: &str, _name: &str) -> Arc<MemoryKeyspace> {
        MemoryKeyspace::new(self.clock.clone(), &self.budget)
    }

    #[inline]
    fn try_execute(
        &self,
        operation: &Operation,
        items: &[StoreItem<'_, MemoryKeyspace>],
    ) -> Option<Result<StoreResponses>> {
        Some(self.run_with_capacity(|| MemoryKeyspace::execute(operation, items)))
    }

    async fn execute(
        &self,
        operation: &Operation,
        items: &[StoreItem<'_, MemoryKeyspace>],
        _io_mode: IoMode,
    ) -> Result<StoreResponses> {
        self.run_with_capacity(|| MemoryKeyspace::execute(operation, items))
    }

    fn execute_detached(&self, operation: &Operation, item: StoreItem<'_, MemoryKeyspace>) {
        // The only error is a full store, which has been logged.
        let _ = self.try_execute(operation, &[item]);
    }

    async fn execute_event_operation(
        &self,
        keyspace: &MemoryKeyspace,
        request: EventRequest<'_>,
        _io_mode: IoMode,
    ) -> Result<EventResult> {
        self.run_with_capacity(|| keyspace.execute_event_operation(&request))
    }

    async fn scan_keys(
        &self,
        keyspace: &MemoryKeyspace,
        cursor: &[u8],
        max_count: usize,
    ) -> Result<KeyPage> {
        Ok(keyspace.scan_keys(cursor, max_count))
    }

    fn holds_usage(&self, keyspace: &MemoryKeyspace) -> bool {
        !keyspace.sweep_and_check_empty()
    }

    fn get_used_bytes(&self) -> Option<usize> {
        Some(self.budget.used_bytes())
    }
}
