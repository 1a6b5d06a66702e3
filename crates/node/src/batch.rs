//! All-or-none calls on several limiters.

use std::time::Duration;

use napi_derive::napi;
use paceline::{Claim, Decision, Limit, Limiter};

use crate::convert::to_timeout;
use crate::engine::{Engine, Reply};

/// One item of a call.
#[napi(object, object_to_js = false)]
pub struct NativeItem {
    /// The limiter's handle.
    pub handle: u32,
    /// The key to charge.
    pub key: String,
    /// The amount to charge.
    pub cost: f64,
    /// Replaces the limiter's limit text.
    pub limit: Option<String>,
}

/// The arguments of a call, owned so that its task can outlive the JavaScript call.
pub struct Batch {
    items: Vec<(Limiter, NativeItem, Option<Limit>)>,
    priority: i32,
    /// `None` if the call does not wait, and otherwise its timeout.
    pub wait: Option<Option<Duration>>,
}

impl Batch {
    /// Fails if an item's limit text is invalid.
    pub fn new(
        engine: &Engine,
        items: Vec<NativeItem>,
        timeout_ms: Option<f64>,
        priority: i32,
    ) -> paceline::Result<Self> {
        let resolve_item = |item: NativeItem| {
            let limit = item.limit.as_deref().map(Limit::cached).transpose()?;
            Ok((engine.state.get_limiter(item.handle), item, limit))
        };
        let items = items.into_iter().map(resolve_item).collect::<paceline::Result<_>>()?;
        Ok(Self { items, priority, wait: timeout_ms.map(to_timeout) })
    }

    /// Borrows the items in the core's form.
    pub fn to_claims(&self) -> Vec<(&Limiter, Claim<'_>)> {
        let claims = self.items.iter().map(|(limiter, item, limit)| {
            let claim = Claim::new(&item.key).cost(item.cost as u64).priority(self.priority);
            (limiter, limit.iter().fold(claim, Claim::limit))
        });
        claims.collect()
    }
}

/// Charges all items or none. With a `timeout_ms`, which may be infinite, it waits in the queues.
#[napi(catch_unwind)]
pub fn decide_all(engine: &Engine, items: Vec<NativeItem>, timeout_ms: Option<f64>, priority: i32) {
    let batch = Batch::new(engine, items, timeout_ms, priority);
    engine.state.spawn(async move {
        let batch = batch?;
        let decisions = match batch.wait {
            None => paceline::try_acquire_all_async(batch.to_claims()).await?,
            Some(timeout) => paceline::acquire_all_async(batch.to_claims(), timeout).await?,
        };
        let verdict = *decisions;
        let parts = decisions.into_parts().into_iter().map(Decision::into_parts).collect();
        Ok(Reply::Decisions(verdict, parts))
    });
}
