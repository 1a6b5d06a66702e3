//! Why an operation on a segment failed. It has changed nothing in each case.

use std::io;

use crate::store::record::DamagedRecord;
use crate::store::transaction::CapacityError;

#[derive(Debug)]
pub(super) enum SegmentError {
    /// Another thread holds the lock of the shard with this index.
    Busy(usize),
    /// A shard's region must be rebuilt before the operation is repeated.
    RegionFull,
    MaxBytesReached,
    FileSystemFull,
    /// The named structure holds an invalid value.
    Damaged(Structure),
    /// The application has closed the segment's descriptor.
    DescriptorClosed,
    Io(io::Error),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Structure {
    Header,
    Mutex,
    Region,
    Journal,
    Index,
    Record,
}

pub(super) type SegmentResult<T> = Result<T, SegmentError>;

impl From<io::Error> for SegmentError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::FileSystemFull,
            _ => Self::Io(error),
        }
    }
}

impl From<DamagedRecord> for SegmentError {
    fn from(_: DamagedRecord) -> Self {
        Self::Damaged(Structure::Record)
    }
}

impl From<CapacityError> for SegmentError {
    fn from(_: CapacityError) -> Self {
        Self::MaxBytesReached
    }
}
