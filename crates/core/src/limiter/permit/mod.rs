//! Permits: decisions that hold a slot of each `concurrent` rule until they are released.

mod renewal;
mod slot;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use slot::Slot;
use smallvec::SmallVec;

use super::batch::{BatchItems, collect_items, run_batch};
use super::handle::Limiter;
use super::options::Mode;
use super::pipeline::build_receipt;
use super::receipt::Receipt;
use super::request::combine_verdicts;
use crate::claim::{Claim, check_cost};
use crate::error::{Error, Result};
use crate::store::operation::IoMode;
use crate::verdict::Verdict;

const MAX_GRANT_COUNT: usize = 3;

/// A decision that owns its slots, and releases them when dropped. It has all of [`Verdict`]'s
/// methods.
#[must_use = "the slot is released when the permit is dropped"]
pub struct Permit {
    verdict: Verdict,
    parts: SmallVec<[PermitPart; 1]>,
    slots: SmallVec<[Arc<Slot>; 1]>,
}

/// The rate charge of one item of a [`Permit`]. It has all of [`Verdict`]'s methods.
pub struct PermitPart {
    limiter: Limiter,
    verdict: Verdict,
    receipt: Option<Receipt>,
}

impl Limiter {
    /// Like [`acquire`](Self::acquire), and holds a slot of the limit's `concurrent` rule, if it has
    /// one.
    pub fn acquire_permit<'a>(&self, claim: impl Into<Claim<'a>>) -> Result<Permit> {
        acquire_permit_all([(self, claim)], None)
    }

    /// The same for [`try_acquire`](Self::try_acquire). A permit that is not `allowed` holds nothing.
    pub fn try_acquire_permit<'a>(&self, claim: impl Into<Claim<'a>>) -> Result<Permit> {
        try_acquire_permit_all([(self, claim)])
    }

    /// Whether a claim with no limit of its own can have a `concurrent` rule.
    #[cfg(any(feature = "bindings", feature = "tower"))]
    #[inline]
    pub(crate) fn may_take_slot(&self) -> bool {
        self.0.limit.slot_limit().is_some()
    }

    /// [`acquire_permit`](Self::acquire_permit) without blocking.
    pub async fn acquire_permit_async<'a>(&self, claim: impl Into<Claim<'a>>) -> Result<Permit> {
        request_permit(vec![(self, claim.into())], Mode::Wait, None, IoMode::Async).await
    }

    /// [`try_acquire_permit`](Self::try_acquire_permit) without blocking.
    pub async fn try_acquire_permit_async<'a>(
        &self,
        claim: impl Into<Claim<'a>>,
    ) -> Result<Permit> {
        request_permit(vec![(self, claim.into())], Mode::Try, None, IoMode::Async).await
    }
}

/// [`acquire_all`](super::acquire_all), with one permit for the slots of all items.
pub fn acquire_permit_all<'l, 'a, C: Into<Claim<'a>>>(
    items: impl IntoIterator<Item = (&'l Limiter, C)>,
    timeout: Option<Duration>,
) -> Result<Permit> {
    block_on(request_permit(collect_items(items), Mode::Wait, timeout, IoMode::Blocking))
}

/// The same for [`try_acquire_all`](super::try_acquire_all).
pub fn try_acquire_permit_all<'l, 'a, C: Into<Claim<'a>>>(
    items: impl IntoIterator<Item = (&'l Limiter, C)>,
) -> Result<Permit> {
    block_on(request_permit(collect_items(items), Mode::Try, None, IoMode::Blocking))
}

/// [`acquire_permit_all`] without blocking.
pub async fn acquire_permit_all_async<'l, 'a, C: Into<Claim<'a>>>(
    items: impl IntoIterator<Item = (&'l Limiter, C)>,
    timeout: Option<Duration>,
) -> Result<Permit> {
    request_permit(collect_items(items), Mode::Wait, timeout, IoMode::Async).await
}

/// [`try_acquire_permit_all`] without blocking.
pub async fn try_acquire_permit_all_async<'l, 'a, C: Into<Claim<'a>>>(
    items: impl IntoIterator<Item = (&'l Limiter, C)>,
) -> Result<Permit> {
    request_permit(collect_items(items), Mode::Try, None, IoMode::Async).await
}

/// A slot is renewed only once its caller has received it. If the caller's event loop was blocked
/// after the store's grant, the slot may have expired, so it is given back and requested again.
async fn request_permit(
    mut items: BatchItems<'_, '_>,
    mode: Mode,
    timeout: Option<Duration>,
    io_mode: IoMode,
) -> Result<Permit> {
    items.iter_mut().for_each(|(_, claim)| claim.takes_permit = true);
    let start = timeout.map(|timeout| (Instant::now(), timeout));
    for _ in 0..MAX_GRANT_COUNT {
        let timeout =
            start.map(|(started_at, timeout)| timeout.saturating_sub(started_at.elapsed()));
        let mut permit = request_slots(&items, mode, timeout, io_mode).await?;
        if !permit.slots.iter().any(|slot| slot.is_expiring()) {
            return Ok(permit);
        }
        for part in &mut permit.parts {
            part.receipt.take().into_iter().for_each(|it| part.limiter.refund_detached(it));
        }
    }
    Err(Error::store(format!(
        "{MAX_GRANT_COUNT} permits in a row were about to expire on arrival: permit_ttl is too short \
         for the store's latency or for the time that the event loop is blocked"
    )))
}

async fn request_slots(
    items: &BatchItems<'_, '_>,
    mode: Mode,
    timeout: Option<Duration>,
    io_mode: IoMode,
) -> Result<Permit> {
    let build_part = |(limiter, _): &(&Limiter, _)| PermitPart {
        limiter: (*limiter).clone(),
        verdict: Verdict::UNLIMITED,
        receipt: None,
    };
    let mut permit = Permit {
        verdict: Verdict::UNLIMITED,
        parts: items.iter().map(build_part).collect(),
        slots: SmallVec::new(),
    };
    let Some((claims, results)) = run_batch(items, mode, timeout, io_mode).await? else {
        return Ok(permit);
    };
    permit.verdict = combine_verdicts(&results);
    for ((mut claim, mut result), part) in claims.into_iter().zip(results).zip(&mut permit.parts) {
        part.verdict = result.verdict;
        if !permit.verdict.allowed() {
            continue;
        }
        if let (Some(charge), Some(limit)) = (result.slot.take(), claim.limit().slot_limit()) {
            let slot = Arc::new(Slot::new(&claim, limit, *charge));
            if slot.needs_renewal() {
                renewal::start_renewing(&slot);
            }
            permit.slots.push(slot);
        }
        part.receipt = build_receipt(&mut claim, &mut result);
    }
    Ok(permit)
}

impl Permit {
    /// Frees the slots, and waits until the store has applied that. Dropping the permit frees them
    /// without waiting. A second release does nothing. The rate charge stays.
    pub fn release(&self) {
        self.release_slots(true);
    }

    /// [`release`](Self::release) without waiting. The store applies it before any later call of
    /// this process.
    pub fn release_detached(&self) {
        self.release_slots(false);
    }

    fn release_slots(&self, is_blocking: bool) {
        for slot in self.slots.iter().filter(|slot| slot.is_owned()) {
            slot.release(is_blocking);
            if slot.needs_renewal() {
                renewal::stop_renewing(slot);
            }
        }
    }

    /// Whether the permit took a slot of a `concurrent` rule.
    pub fn holds_slot(&self) -> bool {
        !self.slots.is_empty()
    }

    /// Whether a slot could not be renewed within `permit_ttl`, so that another call may hold it.
    pub fn is_lost(&self) -> bool {
        self.slots.iter().any(|slot| slot.is_lost())
    }

    /// Completes with true when the permit is lost, and with false when it is released or holds no
    /// slot. Only the most recently polled of these futures is woken.
    pub fn wait_until_lost(&self) -> impl Future<Output = bool> + Send + use<> {
        let slots = self.slots.clone();
        std::future::poll_fn(move |context| {
            let is_held = !slots.is_empty()
                && slots.iter().all(|slot| slot.register_listener(context.waker()));
            let is_lost = slots.iter().any(|slot| slot.is_lost());
            if is_held && !is_lost { Poll::Pending } else { Poll::Ready(is_lost) }
        })
    }

    /// The rate charge of each item, in order, for refunding or settling.
    pub fn parts(&mut self) -> &mut [PermitPart] {
        &mut self.parts
    }
}

impl PermitPart {
    /// See [`Decision::settle`](super::Decision::settle).
    pub fn settle(&mut self, actual: u64) -> Result<()> {
        check_cost(actual)?;
        self.receipt.take().map_or(Ok(()), |receipt| self.limiter.settle(receipt, actual))
    }

    /// [`settle`](Self::settle) without blocking.
    pub async fn settle_async(&mut self, actual: u64) -> Result<()> {
        check_cost(actual)?;
        match self.receipt.take() {
            Some(receipt) => self.limiter.settle_async(receipt, actual).await,
            None => Ok(()),
        }
    }

    /// The receipt for [`Limiter::settle`], unless the charge has been corrected.
    pub fn take_receipt(&mut self) -> Option<Receipt> {
        self.receipt.take()
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.release_detached();
    }
}

impl Deref for Permit {
    type Target = Verdict;

    fn deref(&self) -> &Verdict {
        &self.verdict
    }
}

impl Deref for PermitPart {
    type Target = Verdict;

    fn deref(&self) -> &Verdict {
        &self.verdict
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit")
            .field("verdict", &self.verdict)
            .field("slot_count", &self.slots.len())
            .finish()
    }
}
