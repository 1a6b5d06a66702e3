//! The limiter options that a policy file can set.

use std::time::Duration;

use crate::{Builder, OnStoreError};

/// `None` leaves an option at its default.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct LimiterOptions {
    pub on_store_error: Option<OnStoreError>,
    pub block_for: Option<Duration>,
    pub lease: Option<bool>,
    pub max_waiting: Option<usize>,
    pub permit_ttl: Option<Duration>,
}

impl LimiterOptions {
    pub fn apply_to(self, builder: Builder) -> Builder {
        let builder = self.on_store_error.into_iter().fold(builder, Builder::on_store_error);
        let builder = self.block_for.into_iter().fold(builder, Builder::block_for);
        let builder = self.lease.into_iter().fold(builder, Builder::lease);
        let builder = self.max_waiting.into_iter().fold(builder, Builder::max_waiting);
        self.permit_ttl.into_iter().fold(builder, Builder::permit_ttl)
    }
}
