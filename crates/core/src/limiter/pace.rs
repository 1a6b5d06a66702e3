//! Iterators and streams that yield each item when it is admitted.

use futures_lite::{Stream, StreamExt};

use super::handle::Limiter;
use crate::claim::{Claim, KeyText};
use crate::error::Result;

impl Limiter {
    /// Yields each of `items` once [`acquire`](Self::acquire) has admitted its `cost` on `key`.
    pub fn pace<'a, I: IntoIterator + 'a>(
        &'a self,
        items: I,
        key: impl Into<KeyText<'a>>,
        mut cost: impl FnMut(&I::Item) -> u64 + 'a,
    ) -> impl Iterator<Item = Result<I::Item>> + 'a {
        let key = key.into();
        items.into_iter().map(move |item| self.acquire((key.as_str(), cost(&item))).map(|_| item))
    }

    /// [`pace`](Self::pace) for a stream.
    pub fn pace_stream<'a, S: Stream + 'a>(
        &'a self,
        items: S,
        key: impl Into<KeyText<'a>>,
        mut cost: impl FnMut(&S::Item) -> u64 + 'a,
    ) -> impl Stream<Item = Result<S::Item>> + 'a {
        let key = key.into();
        items.then(move |item| {
            let claim = Claim::new(key.clone()).cost(cost(&item));
            async move { self.acquire_async(claim).await.map(|_| item) }
        })
    }
}
