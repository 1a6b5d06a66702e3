//! Values that the stages of the pipeline share.

use std::str::FromStr;
use std::time::Duration;

use crate::error::{Error, Result, quote_truncated};
use crate::limit::MAX_TIME_MICROS;
use crate::runtime::clock::to_micros;
use crate::store::operation::Operation;

/// What a call does about a refusal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Returns it, and may start a block.
    Try,
    /// Returns it. The call never charges.
    Peek,
    /// Waits until it is admitted or its timeout cannot be met.
    Wait,
}

impl Mode {
    #[inline]
    pub(super) fn to_operation(self) -> Operation {
        if self == Self::Peek { Operation::Peek } else { Operation::Charge }
    }
}

/// What a limiter does when its store fails. All but `Raise` mark their decisions `degraded`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnStoreError {
    /// Return the error.
    #[default]
    Raise,
    /// Enforce the whole limit in this process alone.
    Local,
    /// Admit the call.
    Allow,
    /// Refuse the call.
    Deny,
}

impl FromStr for OnStoreError {
    type Err = Error;

    fn from_str(value: &str) -> Result<Self> {
        match value.trim().to_ascii_lowercase().as_str() {
            "raise" => Ok(Self::Raise),
            "local" => Ok(Self::Local),
            "allow" => Ok(Self::Allow),
            "deny" => Ok(Self::Deny),
            _ => Err(Error::config(format!(
                "on_store_error must be \"raise\", \"local\", \"allow\" or \"deny\", got {}",
                quote_truncated(value)
            ))),
        }
    }
}

/// Converts the duration of a block to microseconds.
pub(super) fn convert_block_duration(duration: Duration) -> Result<u64> {
    match to_micros(duration) {
        MAX_TIME_MICROS => {
            Err(Error::config(format!("a block must be shorter than 142 years, got {duration:?}")))
        }
        micros => Ok(micros),
    }
}
