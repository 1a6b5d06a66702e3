//! Memory shared by JavaScript and Rust. Passing a value as a Node-API argument or result costs
//! about as much as a decision, so the hot calls pass theirs here.

use std::cell::Cell;

use napi::bindgen_prelude::{Float64Array, Uint8Array};
use napi_derive::napi;
use paceline::Verdict;

/// The indices of the numeric array.
#[napi]
#[derive(Clone, Copy)]
pub enum Slot {
    /// In: a `Operation`.
    Operation,
    /// In: the limiter's handle.
    Limiter,
    /// In: the cost.
    Cost,
    /// In: how long `acquire` may wait.
    TimeoutMs,
    /// In: the priority of `acquire`.
    Priority,
    /// In: whether the call has a limit of its own.
    HasLimit,
    /// Out: the length of the string in the byte array.
    StringLength,
    /// Out: a `Status`.
    Status,
    /// Out: the call id of a call that is pending or has just finished.
    CallId,
    /// Out: a boolean that accompanies the reply.
    Flag,
    /// A decision's field.
    Limit,
    /// A decision's field.
    Used,
    /// A decision's field.
    Remaining,
    /// A decision's field.
    RetryAfterMs,
    /// A decision's field.
    ResetAfterMs,
    /// A decision's field.
    PeriodMs,
    /// A decision's field.
    Degraded,
    /// Out: the id of the limit that was charged, or 0 for the limiter's own.
    LimitId,
    /// Out: how many numbers the list holds.
    ListLength,
    /// Out: where the list starts. It holds a receipt, or header values.
    List,
}

/// The state of a call.
#[napi]
pub enum Status {
    /// The reply is in the call buffer.
    Done,
    /// The reply arrives when a task completes.
    Pending,
    /// An error is waiting to be thrown.
    Failed,
    /// The key has a lone surrogate.
    InvalidKey,
    /// No finished task is left.
    Empty,
}

/// The length of the numeric array.
#[napi]
pub const SLOT_COUNT: u32 = 64;

/// The longest key, in UTF-8 bytes.
#[napi]
pub const MAX_KEY_BYTES: u32 = paceline::MAX_KEY_BYTES as u32;

/// The two shared arrays. JavaScript keeps them private, so they are never detached.
pub struct CallBuffer {
    slots: *const [Cell<f64>; SLOT_COUNT as usize],
    bytes: *mut [u8],
    _owners: (Float64Array, Uint8Array),
}

impl CallBuffer {
    /// Keeps the arrays alive for as long as the call buffer lives.
    pub fn new(mut slots: Float64Array, mut bytes: Uint8Array) -> Self {
        assert_eq!(slots.len(), SLOT_COUNT as usize);
        // SAFETY: both references become raw pointers at once.
        let (cells, byte_pointer) =
            unsafe { (slots.as_mut().as_mut_ptr(), &raw mut *bytes.as_mut()) };
        Self { slots: cells.cast(), bytes: byte_pointer, _owners: (slots, bytes) }
    }

    #[inline]
    fn slots(&self) -> &[Cell<f64>; SLOT_COUNT as usize] {
        // SAFETY: the array is alive, has this length, and is accessed by this thread alone.
        unsafe { &*self.slots }
    }

    /// Reads one number.
    #[inline]
    pub fn get(&self, slot: Slot) -> f64 {
        self.slots()[slot as usize].get()
    }

    /// Reads a handle or an enum value.
    #[inline]
    pub fn get_index(&self, slot: Slot) -> u32 {
        // Adding 2^52 moves an integer into the low bits, with none of the range checks of `as`.
        (self.get(slot) + (1u64 << 52) as f64).to_bits() as u32
    }

    /// Writes one number.
    #[inline]
    pub fn set(&self, slot: Slot, value: impl Into<f64>) {
        self.slots()[slot as usize].set(value.into());
    }

    /// Writes the state of the call.
    #[inline]
    pub fn set_status(&self, status: Status) {
        self.set(Slot::Status, status as u8);
    }

    /// Writes the list.
    #[inline(always)]
    pub fn set_list(&self, values: impl IntoIterator<Item = f64>) {
        let mut length = 0;
        values.into_iter().for_each(|value| {
            self.slots()[Slot::List as usize + length].set(value);
            length += 1;
        });
        self.set(Slot::ListLength, length as u32);
    }

    /// Writes a decision's fields. Times are rounded up, so that a retry is never early.
    #[inline(always)]
    pub fn set_verdict(&self, verdict: &Verdict) {
        let to_number = |n: u64| if n == u64::MAX { f64::INFINITY } else { n as i64 as f64 };
        let to_ms = |n: u64| to_number(if n == u64::MAX { n } else { n.div_ceil(1000) });
        self.set(Slot::Limit, to_number(verdict.limit()));
        self.set(Slot::Used, to_number(verdict.used()));
        self.set(Slot::Remaining, to_number(verdict.remaining()));
        self.set(Slot::RetryAfterMs, to_ms(verdict.retry_after_micros()));
        self.set(Slot::ResetAfterMs, to_ms(verdict.reset_after_micros()));
        self.set(Slot::PeriodMs, to_ms(verdict.period_micros()));
        self.set(Slot::Degraded, verdict.degraded());
    }

    /// Writes `value` into the byte array at `start`.
    pub fn set_string(&self, start: usize, value: &str) {
        // SAFETY: the array is alive, and nothing else refers to it during this call.
        let bytes = unsafe { &mut *self.bytes };
        bytes[start..][..value.len()].copy_from_slice(value.as_bytes());
    }
}
