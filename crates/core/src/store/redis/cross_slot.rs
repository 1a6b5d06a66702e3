//! An all-or-none call whose keys no single script can access: they are in several slots of a
//! cluster, or on several shards behind a proxy.
//!
//! All groups are first read concurrently, so that a refusal usually charges nothing. They are then
//! charged in order, and refunded if a later one refuses.

use futures_util::future::{BoxFuture, try_join_all};

use super::client::Client;
use super::job::{Request, Response};
use super::keys::KeyGrouping;
use super::limits::LimitRequest;
use crate::Result;
use crate::store::operation::{IoMode, Operation, StoreResponses, all_allowed};

/// Runs `request` as one script if its endpoint allows that, and otherwise group by group.
pub(super) async fn execute_request(
    client: &Client,
    request: LimitRequest,
    io_mode: IoMode,
) -> Result<StoreResponses> {
    // Only a request with several items can be split, and its parts share one timeout.
    let split_mode = match io_mode {
        IoMode::Blocking | IoMode::Async if request.items.len() > 1 => {
            IoMode::AsyncSince(std::time::Instant::now())
        }
        _ => io_mode,
    };
    match client.call(Request::Limits(request), io_mode).await? {
        (_, Response::Limits(responses)) => Ok(responses),
        (Request::Limits(request), Response::SpansGroups(grouping)) => {
            CrossSlotCall { client, request, io_mode: split_mode, refunds: Vec::new() }
                .execute(grouping)
                .await
        }
        _ => unreachable!("a limit request has no event response"),
    }
}

struct CrossSlotCall<'a> {
    client: &'a Client,
    request: LimitRequest,
    io_mode: IoMode,
    /// Sent if the call is refused, fails or is cancelled.
    refunds: Vec<LimitRequest>,
}

impl Drop for CrossSlotCall<'_> {
    fn drop(&mut self) {
        self.refunds
            .drain(..)
            .for_each(|refund| self.client.send_detached(Request::Limits(refund)));
    }
}

impl<'a> CrossSlotCall<'a> {
    /// Boxed because it recurses: the grouping can become finer while it runs.
    fn execute(mut self, grouping: KeyGrouping) -> BoxFuture<'a, Result<StoreResponses>> {
        Box::pin(async move {
            let get_group = |index: &usize| grouping.get_group(&self.request.items[*index].key);
            let mut item_indexes: Vec<_> = (0..self.request.items.len()).collect();
            // One order in every process, so that two calls cannot each take what the other needs.
            item_indexes.sort_by_key(get_group);
            let groups: Vec<_> =
                item_indexes.chunk_by(|a, b| get_group(a) == get_group(b)).collect();
            let peeks = groups.iter().map(|group| self.execute_group(&Operation::Peek, group));
            let mut responses = try_join_all(peeks).await?;
            if self.request.operation == Operation::Charge {
                self.charge_groups(&groups, &mut responses).await?;
            }
            let mut responses: Vec<_> =
                item_indexes.iter().zip(responses.into_iter().flatten()).collect();
            responses.sort_unstable_by_key(|(index, _)| **index);
            Ok(responses.into_iter().map(|(_, response)| response).collect())
        })
    }

    fn build_request(&self, operation: &Operation, group: &[usize]) -> LimitRequest {
        let items = group.iter().map(|index| self.request.items[*index].clone()).collect();
        LimitRequest { operation: operation.clone(), items }
    }

    async fn execute_group(
        &self,
        operation: &Operation,
        group: &[usize],
    ) -> Result<StoreResponses> {
        execute_request(self.client, self.build_request(operation, group), self.io_mode).await
    }

    /// Replaces the peek `responses` with those of the charges that are not refunded.
    async fn charge_groups(
        &mut self,
        groups: &[&[usize]],
        responses: &mut [StoreResponses],
    ) -> Result<()> {
        let mut fits = responses.iter().all(|peeked| all_allowed(peeked));
        let mut charged = Vec::with_capacity(groups.len());
        for (group, peeked) in groups.iter().zip(&mut *responses) {
            // Only a refused charge starts a block.
            let may_block =
                group.iter().any(|index| self.request.items[*index].params.block_for > 0);
            if fits || may_block && !all_allowed(peeked) {
                let operation = &self.request.operation;
                let group_responses = self.execute_group(operation, group).await?;
                let request = self.build_request(operation, group);
                self.refunds.extend(request.build_refunds(&group_responses));
                match all_allowed(&group_responses) {
                    true => charged.push(group_responses),
                    false => (*peeked, fits) = (group_responses, false),
                }
            }
        }
        if fits {
            self.refunds.clear();
            responses.swap_with_slice(&mut charged);
        }
        Ok(())
    }
}
