//! Permits, which hold the slots of `concurrent` rules.

use napi_derive::napi;
use paceline::Permit;

use crate::batch::{Batch, NativeItem};
use crate::engine::{Engine, Reply};

/// A granted permit. Garbage collection releases it.
#[napi]
pub struct NativePermit {
    permit: Permit,
}

#[napi]
impl NativePermit {
    /// Frees the slots without waiting for the store. It is idempotent.
    #[napi(catch_unwind)]
    pub fn release(&self) {
        self.permit.release_detached();
    }

    /// Whether a slot expired before it could be renewed.
    #[napi(catch_unwind)]
    pub fn is_lost(&self) -> bool {
        self.permit.is_lost()
    }

    /// Replies with true when the permit is lost, or with false when it is released.
    #[napi(catch_unwind)]
    pub fn wait_until_lost(&self, engine: &Engine) {
        let is_lost = self.permit.wait_until_lost();
        engine.state.spawn(async move { Ok(Reply::Flag(is_lost.await)) });
    }
}

/// Charges all items and takes their slots, or does nothing. With a `timeout_ms`, which may be
/// infinite, it waits in the queues.
#[napi(catch_unwind)]
pub fn request_permit(
    engine: &Engine,
    items: Vec<NativeItem>,
    timeout_ms: Option<f64>,
    priority: i32,
) {
    let batch = Batch::new(engine, items, timeout_ms, priority);
    engine.state.spawn(async move {
        let batch = batch?;
        let permit = match batch.wait {
            None => paceline::try_acquire_permit_all_async(batch.to_claims()).await?,
            Some(timeout) => paceline::acquire_permit_all_async(batch.to_claims(), timeout).await?,
        };
        Ok(Reply::Permit(Box::new(permit)))
    });
}

/// The permit of the latest reply.
#[napi(catch_unwind)]
pub fn take_permit(engine: &Engine) -> NativePermit {
    NativePermit { permit: engine.state.take_value() }
}
