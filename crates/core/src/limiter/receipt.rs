//! The data that identifies a charge, for its refund or settlement.

use std::mem::ManuallyDrop;

use smallvec::SmallVec;

use crate::key::{KeyRef, MAX_INLINE_KEY_BYTES};
use crate::limit::Limit;
use crate::store::operation::RefundToken;

/// Identifies one admitted charge. It is not `Clone`, because a second refund of a charge would
/// admit more than the limit.
///
/// ```compile_fail,E0599
/// fn copy_receipt(receipt: paceline::Receipt) -> paceline::Receipt {
///     receipt.clone()
/// }
/// ```
#[derive(Debug)]
pub struct Receipt {
    pub(super) key: ReceiptKey,
    pub(crate) cost: u64,
    pub(crate) limit: Option<Limit>,
    pub(crate) namespace_id: u64,
    pub(crate) refund_token: RefundToken,
}

/// A key of up to 39 bytes is in `inline`, and any other in `long`.
#[derive(Clone, Debug)]
pub(super) struct ReceiptKey {
    inline: KeyRef<'static>,
    long: Option<Box<str>>,
}

impl ReceiptKey {
    #[inline(always)]
    pub fn new(key: &str) -> Self {
        let inline = match KeyRef::new(key) {
            KeyRef::Short(key) => KeyRef::Short(key),
            KeyRef::Medium(key) => KeyRef::Medium(key),
            KeyRef::Empty | KeyRef::Long(_) => KeyRef::Empty,
        };
        Self {
            inline,
            long: if key.len() > MAX_INLINE_KEY_BYTES { Some(key.into()) } else { None },
        }
    }
}

impl Receipt {
    /// The key that was charged.
    pub fn key(&self) -> String {
        self.key
            .long
            .as_deref()
            .map_or_else(|| self.key.inline.to_text().into_owned(), String::from)
    }

    /// The limit that was charged, unless it is the limiter's own.
    #[inline]
    pub fn limit(&self) -> Option<&Limit> {
        self.limit.as_ref()
    }

    /// The other fields, for a binding that stores them as numbers: two, and one for each rule.
    #[cfg(feature = "bindings")]
    #[doc(hidden)]
    #[inline]
    pub fn numbers(&self) -> impl Iterator<Item = f64> {
        let charge_expiries = self.refund_token.charge_expiries.iter().copied();
        [self.namespace_id, self.refund_token.epoch]
            .into_iter()
            .chain(charge_expiries)
            .map(|number| number as i64 as f64)
    }

    /// The inverse of [`numbers`](Self::numbers).
    #[cfg(feature = "bindings")]
    #[doc(hidden)]
    pub fn from_numbers(
        key: &str,
        cost: u64,
        limit: Option<Limit>,
        numbers: &[f64],
    ) -> crate::error::Result<Self> {
        let [namespace_id, epoch, charge_expiries @ ..] = numbers else {
            return Err(crate::error::Error::config(format!(
                "a receipt has at least 2 numbers, got {}",
                numbers.len()
            )));
        };
        crate::claim::check_cost(cost)?;
        let refund_token = RefundToken {
            epoch: *epoch as u64,
            charge_expiries: charge_expiries
                .iter()
                .map(|charge_expiry| *charge_expiry as u64)
                .collect(),
        };
        Ok(Self {
            key: ReceiptKey::new(key),
            cost,
            limit,
            namespace_id: *namespace_id as u64,
            refund_token,
        })
    }
}

/// A decision's receipt, arranged so that the compiler can omit building one that is never used.
/// Dropping an `Option<Receipt>` would take its address and read its key. This reads only the
/// fields that can own memory, which are constants on the fast path.
pub(super) struct ReceiptSlot {
    receipt: ManuallyDrop<Receipt>,
    is_present: bool,
}

impl ReceiptSlot {
    #[inline(always)]
    fn create_placeholder() -> Receipt {
        Receipt {
            key: ReceiptKey { inline: KeyRef::Empty, long: None },
            cost: 0,
            limit: None,
            namespace_id: 0,
            refund_token: RefundToken::default(),
        }
    }

    #[inline(always)]
    pub fn new(receipt: Option<Receipt>) -> Self {
        match receipt {
            Some(receipt) => Self { receipt: ManuallyDrop::new(receipt), is_present: true },
            None => {
                Self { receipt: ManuallyDrop::new(Self::create_placeholder()), is_present: false }
            }
        }
    }

    #[cfg(feature = "bindings")]
    #[inline]
    pub fn get(&self) -> Option<&Receipt> {
        self.is_present.then_some(&self.receipt)
    }

    #[inline(always)]
    pub fn take(&mut self) -> Option<Receipt> {
        match std::mem::take(&mut self.is_present) {
            true => Some(std::mem::replace(&mut self.receipt, Self::create_placeholder())),
            false => None,
        }
    }
}

impl Drop for ReceiptSlot {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn drop_parts(_: Option<Box<str>>, _: Option<Limit>, _: SmallVec<[u64; 2]>) {}

        let Receipt { key, limit, refund_token, cost: _, namespace_id: _ } = &mut *self.receipt;
        if key.long.is_some() || limit.is_some() || refund_token.charge_expiries.spilled() {
            drop_parts(
                key.long.take(),
                limit.take(),
                std::mem::take(&mut refund_token.charge_expiries),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use crate::{Claim, Limit, Limiter};

    #[test]
    fn dropped_decision_releases_its_limit() {
        let (limiter, limit) = (Limiter::new("5/hour").unwrap(), "9/day calendar".parse::<Limit>());
        let calendar = limit.as_ref().unwrap().rules()[0].calendar.clone().unwrap();
        let limit = Limit::new(limit.unwrap().rules().to_vec()).unwrap();
        let decision = limiter.try_acquire(Claim::new("key").limit(&limit)).unwrap();
        drop(limit);
        let reference_count = Arc::strong_count(&calendar);
        drop(decision);
        assert_eq!(Arc::strong_count(&calendar), reference_count - 1);
    }
}
