//! An outgoing request from its admission until its response is closed.
//!
//! The upstream counts a request at an unknown time between its sending and its response. So the
//! charge is moved forward until the response arrives or `max_request_delay` has passed.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use futures_util::lock::Mutex;

use super::options::ClientOptions;
use crate::claim::check_cost;
use crate::error::quote_truncated;
use crate::http::upstream::UpstreamResponse;
use crate::runtime::log::LogThrottle;
use crate::runtime::scheduler::schedule_once;
use crate::runtime::thread_pool::spawn_blocking;
use crate::{Error, Limiter, Permit, Receipt, Result};

/// The pause before the first retry of a 429 that gives no time. It doubles up to 16 times this.
const INITIAL_BACKOFF: Duration = Duration::from_millis(500);
const MIN_REDATE_INTERVAL: Duration = Duration::from_millis(5);
/// The value of `idle_since` while the adapter is waiting for the upstream.
const NOT_IDLE: u64 = u64::MAX;

static WARNINGS: LogThrottle = LogThrottle::new(10, Duration::from_secs(60));

/// Where a pause is stored as a block.
pub(super) struct PauseTarget {
    pub limiter: Limiter,
    pub key: String,
}

/// Each item's limiter, and its receipt until it is settled.
type Receipts = Vec<(Limiter, Option<Receipt>)>;

/// An admitted request. Dropping it refunds its charges.
pub(super) struct UnsentRequest {
    permit: Option<Permit>,
    receipts: Receipts,
}

impl UnsentRequest {
    pub fn new(mut permit: Permit, limiters: impl Iterator<Item = Limiter>) -> Self {
        let receipts =
            limiters.zip(permit.parts().iter_mut().map(|part| part.take_receipt())).collect();
        Self { permit: permit.holds_slot().then_some(permit), receipts }
    }

    pub fn start(
        mut self,
        options: ClientOptions,
        pause_target: PauseTarget,
        attempt: u32,
    ) -> OutgoingRequest {
        let receipts = std::mem::take(&mut self.receipts);
        let periods = receipts
            .iter()
            .filter_map(|(limiter, receipt)| limiter.get_shortest_period(receipt.as_ref()?));
        // Twice a period, so that a charge does not expire while it is still being moved.
        let interval = periods.min().map(|period| (period / 2).max(MIN_REDATE_INTERVAL));
        let interval = interval.filter(|_| !options.max_request_delay.is_zero());
        let charges = Arc::new(Mutex::new(Charges { receipts, is_dated: interval.is_none() }));
        let sent_at = Instant::now();
        if let Some(interval) = interval {
            schedule_redating(Arc::clone(&charges), interval, sent_at + options.max_request_delay);
        }
        let (permit, idle_since) = (self.permit.take(), NOT_IDLE.into());
        let state =
            RequestState { options, pause_target, attempt, charges, permit, sent_at, idle_since };
        OutgoingRequest(Arc::new(state))
    }
}

impl Drop for UnsentRequest {
    fn drop(&mut self) {
        for (limiter, receipt) in self.receipts.drain(..) {
            receipt.into_iter().for_each(|receipt| limiter.refund_detached(receipt));
        }
    }
}

struct Charges {
    receipts: Receipts,
    /// Whether the charges have their final date.
    is_dated: bool,
}

impl Charges {
    async fn redate(&mut self, is_final: bool) {
        if self.is_dated {
            return;
        }
        for (limiter, receipt) in &mut self.receipts {
            if let Some(receipt) =
                receipt.as_mut().filter(|r| limiter.get_shortest_period(r).is_some())
            {
                // The store logs a failure, and the charge keeps its date.
                let _ = limiter.redate_charge(receipt).await;
            }
        }
        self.is_dated = is_final;
    }
}

/// It outlives the request, since one that was cancelled or failed may still reach the upstream.
fn schedule_redating(charges: Arc<Mutex<Charges>>, interval: Duration, deadline: Instant) {
    let delay = interval.min(deadline.saturating_duration_since(Instant::now()));
    schedule_once(delay, move || {
        if charges.try_lock().is_some_and(|charges| charges.is_dated) {
            return;
        }
        // The scheduler thread must not wait for the store.
        spawn_blocking(move || {
            let is_final = Instant::now() >= deadline;
            block_on(async { charges.lock().await.redate(is_final).await });
            if !is_final {
                schedule_redating(charges, interval, deadline);
            }
        });
    });
}

/// A request that has been admitted. Dropping the last clone closes it.
#[derive(Clone)]
pub struct OutgoingRequest(Arc<RequestState>);

struct RequestState {
    options: ClientOptions,
    pause_target: PauseTarget,
    attempt: u32,
    charges: Arc<Mutex<Charges>>,
    /// `None` if the request took no slot.
    permit: Option<Permit>,
    sent_at: Instant,
    /// When the last read of the body ended, in microseconds after `sent_at`.
    idle_since: AtomicU64,
}

impl OutgoingRequest {
    /// Call this when the response's headers arrive. Returns whether to retry the request, if its
    /// body can be replayed.
    pub async fn record_response(&self, response: &UpstreamResponse) -> bool {
        let RequestState { options, pause_target: PauseTarget { limiter, key }, attempt, .. } =
            &*self.0;
        let now = limiter.get_store_time();
        let mut should_retry = *attempt < options.max_retries && response.is_refusal(now);
        let backoff = (should_retry && !response.has_delay(now))
            .then(|| INITIAL_BACKOFF * (1 << attempt.min(&4)));
        if let Some(pause) = response.compute_pause(now).or(backoff) {
            let pause = pause.min(options.max_pause);
            // The store logs a failure. A retry would then ignore the pause.
            let is_paused = pause.is_zero() || limiter.block_async(key, pause).await.is_ok();
            should_retry &= is_paused && options.timeout.is_none_or(|timeout| pause <= timeout);
        }
        self.0.charges.lock().await.redate(true).await;
        if self.holds_slot() {
            self.set_reading(false);
            schedule_idle_check(Arc::downgrade(&self.0), limiter.get_permit_ttl());
        }
        should_retry
    }

    /// Corrects the charge of one item of the plan to `actual`. A second correction does nothing.
    pub async fn settle(&self, item_index: usize, actual: u64) -> Result<()> {
        check_cost(actual)?;
        let receipts = &mut self.0.charges.lock().await.receipts;
        let item_count = receipts.len();
        match receipts.get_mut(item_index).map(|(limiter, receipt)| (limiter, receipt.take())) {
            Some((limiter, Some(receipt))) => limiter.settle_async(receipt, actual).await,
            Some(_) => Ok(()),
            None => Err(Error::config(format!(
                "item_index must be below {item_count}, got {item_index}"
            ))),
        }
    }

    /// Whether the request took a slot, so that the adapter must report the end of the body.
    pub fn holds_slot(&self) -> bool {
        self.0.permit.is_some()
    }

    /// Call this with true before each read of the body, and with false after it.
    pub fn set_reading(&self, is_reading: bool) {
        let idle_since =
            if is_reading { NOT_IDLE } else { self.0.sent_at.elapsed().as_micros() as u64 };
        self.0.idle_since.store(idle_since, Ordering::Relaxed);
    }

    /// Releases the request's slots. It never waits, and a second call does nothing.
    pub fn close(&self) {
        self.0.permit.iter().for_each(Permit::release_detached);
    }
}

/// Releases the slots of a response whose body has not been read for `permit_ttl`.
fn schedule_idle_check(state: Weak<RequestState>, delay: Duration) {
    schedule_once(delay, move || {
        let Some(request) = state.upgrade().map(OutgoingRequest) else { return };
        let RequestState { pause_target, permit: Some(permit), sent_at, idle_since, .. } =
            &*request.0
        else {
            return;
        };
        // The future is ready once the permit has been released or lost.
        if futures_util::FutureExt::now_or_never(permit.wait_until_lost()).is_some() {
            return;
        }
        let permit_ttl = pause_target.limiter.get_permit_ttl();
        let idle_since = Duration::from_micros(idle_since.load(Ordering::Relaxed));
        match permit_ttl.checked_sub(sent_at.elapsed().saturating_sub(idle_since)) {
            Some(time_left) => schedule_idle_check(state, time_left),
            None => {
                request.close();
                let key = quote_truncated(&pause_target.key);
                WARNINGS.warn(&format!(
                    "released the permit for key {key}: its response body was not read or closed for permit_ttl={permit_ttl:?}"
                ));
            }
        }
    });
}
