//! Limiter state for the stores that hold one serialized row for each key.

#[cfg(feature = "bindings")]
mod import;
mod key_record;
mod rows;
mod sliding;
mod state;
#[cfg(all(feature = "shm", target_os = "linux", target_pointer_width = "64"))]
mod words;

#[cfg(feature = "bindings")]
pub(super) use import::{ImportedRow, RecordBuilder};
#[cfg(all(feature = "shm", target_os = "linux", target_pointer_width = "64"))]
pub(super) use key_record::OpenRecord;
pub(super) use key_record::Record;
pub(super) use rows::{DamagedRecord, RowTransaction, execute_operation};
