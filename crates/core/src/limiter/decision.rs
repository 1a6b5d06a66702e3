//! A verdict, with the receipt that a refund or a settlement needs.

use std::fmt;
use std::ops::Deref;

use super::handle::Limiter;
use super::receipt::{Receipt, ReceiptSlot};
use crate::claim::check_cost;
use crate::error::Result;
use crate::verdict::Verdict;

/// The result of one call. It has all of [`Verdict`]'s methods.
pub struct Decision<'l> {
    verdict: Verdict,
    limiter: &'l Limiter,
    receipt: ReceiptSlot,
}

impl Decision<'_> {
    /// Returns the whole charge.
    pub fn refund(&mut self) -> Result<()> {
        self.settle(0)
    }

    /// Corrects the charge to `actual`. A second correction, or one of a refusal, does nothing.
    pub fn settle(&mut self, actual: u64) -> Result<()> {
        check_cost(actual)?;
        self.receipt.take().map_or(Ok(()), |receipt| self.limiter.settle(receipt, actual))
    }

    /// [`refund`](Self::refund) without blocking.
    pub async fn refund_async(&mut self) -> Result<()> {
        self.settle_async(0).await
    }

    /// [`settle`](Self::settle) without blocking.
    pub async fn settle_async(&mut self, actual: u64) -> Result<()> {
        check_cost(actual)?;
        match self.receipt.take() {
            Some(receipt) => self.limiter.settle_async(receipt, actual).await,
            None => Ok(()),
        }
    }

    /// The receipt, if there is a charge and it has not been corrected.
    #[cfg(feature = "bindings")]
    #[doc(hidden)]
    #[inline(always)]
    pub fn receipt(&self) -> Option<&Receipt> {
        self.receipt.get()
    }

    /// The parts, which do not borrow the limiter. [`Limiter::settle`] takes the receipt.
    #[inline(always)]
    pub fn into_parts(mut self) -> (Verdict, Option<Receipt>) {
        (self.verdict, self.receipt.take())
    }
}

impl<'l> Decision<'l> {
    #[inline(always)]
    pub(crate) fn new(limiter: &'l Limiter, verdict: Verdict, receipt: Option<Receipt>) -> Self {
        Self { verdict, limiter, receipt: ReceiptSlot::new(receipt) }
    }

    pub(crate) fn unlimited(limiter: &'l Limiter) -> Self {
        Self::new(limiter, Verdict::UNLIMITED, None)
    }
}

impl Deref for Decision<'_> {
    type Target = Verdict;

    #[inline(always)]
    fn deref(&self) -> &Verdict {
        &self.verdict
    }
}

impl fmt::Debug for Decision<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.verdict.fmt(f)
    }
}

/// The result of an all-or-none call. It has the methods of its most restrictive [`Verdict`].
#[derive(Debug)]
pub struct Decisions<'l> {
    pub(crate) verdict: Verdict,
    pub(crate) parts: Vec<Decision<'l>>,
}

impl<'l> Decisions<'l> {
    /// One decision for each item, in order. After a refusal, they show which items would have passed.
    pub fn parts(&mut self) -> &mut [Decision<'l>] {
        &mut self.parts
    }

    /// [`parts`](Self::parts), owned.
    pub fn into_parts(self) -> Vec<Decision<'l>> {
        self.parts
    }

    /// Refunds every part that has not been corrected yet. If some fail, the others are still
    /// refunded, and the first error is returned.
    pub fn refund(&mut self) -> Result<()> {
        let mut result = Ok(());
        for part in &mut self.parts {
            result = result.and(part.refund());
        }
        result
    }

    /// [`refund`](Self::refund) without blocking.
    pub async fn refund_async(&mut self) -> Result<()> {
        let mut result = Ok(());
        for part in &mut self.parts {
            result = result.and(part.refund_async().await);
        }
        result
    }
}

impl Deref for Decisions<'_> {
    type Target = Verdict;

    fn deref(&self) -> &Verdict {
        &self.verdict
    }
}
