//! An all-or-none call on several backends, as when a worker mixes pool storage and `memory://`.
//! Each backend is charged in turn, and the charges are refunded if another refuses or fails.

use super::backend::SharingScope;
use super::namespace::Namespace;
use super::operation::{IoMode, Operation, RefundToken, StoreItem, StoreResponses, all_allowed};
use crate::error::Result;

type Item<'a> = StoreItem<'a, Namespace>;

/// Refunds its charges when dropped, which covers errors and cancellation.
struct PendingCharges<'a>(Vec<(Item<'a>, RefundToken)>);

impl Drop for PendingCharges<'_> {
    fn drop(&mut self) {
        for (item, token) in self.0.drain(..) {
            Namespace::execute_detached(&Operation::Refund(token), item);
        }
    }
}

pub(crate) fn spans_backends(items: &[Item<'_>]) -> bool {
    items[1..]
        .iter()
        .any(|item| item.keyspace.get_backend_id() != items[0].keyspace.get_backend_id())
}

/// `operation` is `Charge` or `Peek`.
pub(crate) async fn execute(
    operation: &Operation,
    items: &[Item<'_>],
    io_mode: IoMode,
) -> Result<StoreResponses> {
    let mut indexes: Vec<_> = (0..items.len()).collect();
    // Shared storage is charged last, so other processes never see a charge that is then refunded.
    let get_order = |index: &usize| {
        let namespace = items[*index].keyspace;
        (namespace.sharing_scope != SharingScope::Process, namespace.get_backend_id())
    };
    indexes.sort_by_key(get_order);
    let mut groups = Vec::new();
    for indexes in indexes.chunk_by(|a, b| get_order(a) == get_order(b)) {
        let items: Vec<_> = indexes.iter().map(|index| items[*index]).collect();
        let responses = Namespace::execute(&Operation::Peek, &items, io_mode).await?;
        groups.push((items, responses));
    }
    if *operation != Operation::Peek {
        charge_groups(operation, &mut groups, io_mode).await?;
    }
    let mut responses: Vec<_> =
        indexes.iter().zip(groups.into_iter().flat_map(|group| group.1)).collect();
    responses.sort_by_key(|(index, _)| **index);
    Ok(responses.into_iter().map(|(_, response)| response).collect())
}

/// Replaces each group's `Peek` responses with those of its charge, where the charge stands.
async fn charge_groups(
    operation: &Operation,
    groups: &mut [(Vec<Item<'_>>, StoreResponses)],
    io_mode: IoMode,
) -> Result<()> {
    let mut is_allowed = groups.iter().all(|(_, responses)| all_allowed(responses));
    let (mut pending, mut admitted) = (PendingCharges(Vec::new()), Vec::new());
    for (items, peeked) in groups.iter_mut() {
        // Only a refused charge starts a block.
        let starts_block =
            !all_allowed(peeked) && items.iter().any(|item| item.params.block_for > 0);
        if is_allowed || starts_block {
            let responses = Namespace::execute(operation, items, io_mode).await?;
            if all_allowed(&responses) {
                let tokens = responses.iter().map(|response| response.refund_token.clone());
                pending.0.extend(items.iter().copied().zip(tokens));
                admitted.push(responses);
            } else {
                (*peeked, is_allowed) = (responses, false);
            }
        }
    }
    if is_allowed {
        pending.0.clear();
        groups.iter_mut().zip(admitted).for_each(|(group, responses)| group.1 = responses);
    }
    Ok(())
}
