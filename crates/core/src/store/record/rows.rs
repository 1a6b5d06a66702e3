//! Loads the rows of a call, applies the operation and saves the rows that changed.

use super::key_record::{OpenRecord, Record};
use crate::store::operation::{Operation, StoreItem, StoreResponses};
use crate::store::transaction::{self, CapacityError, KeyState, Transaction};

/// A stored record holds values that no operation writes.
pub(in crate::store) struct DamagedRecord;

/// The locked rows of one call, addressed by item index. The store discards every save if
/// [`execute_operation`] returns an error.
pub(in crate::store) trait RowTransaction {
    type Error: From<DamagedRecord> + From<CapacityError>;

    fn is_same_row(&self, first_index: usize, second_index: usize) -> bool;

    /// Overwrites `record` with the item's row. Returns false if there is none.
    fn load_record(&mut self, item_index: usize, record: &mut Record) -> Result<bool, Self::Error>;

    /// Called after the loads, so that no stored record is newer than the result.
    fn get_unix_time(&mut self) -> u64;

    /// Stores `record` until `expires_at`, or deletes the row if that Unix time has passed.
    fn save_record(
        &mut self,
        item_index: usize,
        record: &Record,
        expires_at: u64,
    ) -> Result<(), Self::Error>;
}

struct OpenRecords<'a>(&'a mut [OpenRecord]);

impl Transaction for OpenRecords<'_> {
    #[inline]
    fn open(&mut self, item_index: usize) -> impl KeyState {
        &mut self.0[self.0[item_index].first_index]
    }
}

/// Applies `operation` to the rows of `items`. `records` is a buffer that calls may reuse.
#[inline(always)]
pub(in crate::store) fn execute_operation<K, Rows: RowTransaction>(
    rows: &mut Rows,
    records: &mut Vec<OpenRecord>,
    operation: &Operation,
    items: &[StoreItem<'_, K>],
) -> Result<StoreResponses, Rows::Error> {
    if records.len() < items.len() {
        records.resize_with(items.len(), OpenRecord::default);
    }
    let records = &mut records[..items.len()];
    for (index, open) in records.iter_mut().enumerate() {
        open.first_index =
            (0..index).find(|&other| rows.is_same_row(other, index)).unwrap_or(index);
        (open.is_stored, open.is_damaged) = (false, false);
        if open.first_index == index {
            match rows.load_record(index, &mut open.record) {
                Ok(is_stored) => open.is_stored = is_stored,
                // A reset also clears a record that cannot be read.
                Err(_) if matches!(operation, Operation::Reset) => open.is_damaged = true,
                Err(error) => return Err(error),
            }
        }
    }
    let unix_time = rows.get_unix_time();
    records.iter_mut().for_each(|open| open.begin(unix_time));
    let responses = transaction::execute(&mut OpenRecords(records), operation, items)?;
    for (index, open) in records.iter_mut().enumerate() {
        if open.is_damaged {
            return Err(DamagedRecord.into());
        }
        // A `Peek` changes a record only after the clock has stepped back.
        if open.is_changed {
            let expires_at = open.finish();
            rows.save_record(index, &open.record, expires_at)?;
        }
    }
    Ok(responses)
}
