//! The `count` option of the web adapters.

use std::str::FromStr;

use crate::error::quote_truncated;
use crate::{Error, Result};

/// Which requests stay charged. Every request is charged first; the others are refunded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Count {
    /// Every request.
    #[default]
    All,
    /// Every request that did not certainly succeed.
    Failures,
    /// Every request that completed with a status below 400.
    Successes,
}

impl FromStr for Count {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "all" => Ok(Self::All),
            "failures" => Ok(Self::Failures),
            "successes" => Ok(Self::Successes),
            _ => Err(Error::config(format!(
                r#"count must be "all", "failures" or "successes", got {}"#,
                quote_truncated(text)
            ))),
        }
    }
}
