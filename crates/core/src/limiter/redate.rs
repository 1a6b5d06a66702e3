//! Moves a charge to the present, for usage that an upstream counts later than it was charged.

use std::time::Duration;

use super::handle::Limiter;
use super::receipt::Receipt;
use crate::error::Result;
use crate::limit::{Kind, Limit, MAX_COUNT, Rule};
use crate::store::Namespace;
use crate::store::operation::{ChargeParams, IoMode, Operation, StoreItem};

impl Limiter {
    /// The shortest period among the rules that `receipt` charged. `None` if it charged none.
    pub(crate) fn get_shortest_period(&self, receipt: &Receipt) -> Option<Duration> {
        let rules = receipt.limit().unwrap_or(&self.0.limit).rules();
        let period = rules.iter().map(|rule| rule.period).min().filter(|_| receipt.cost > 0);
        period.map(Duration::from_micros)
    }

    /// Charges the cost again regardless of the limit, and then refunds the original charge, so
    /// that the permits are never free in between. `receipt` then identifies the new charge.
    pub(crate) async fn redate_charge(&self, receipt: &mut Receipt) -> Result<()> {
        let (selector, namespace_id) = (&self.0.selector, receipt.namespace_id);
        let selected = selector.select();
        let namespace = selected.as_deref().filter(|namespace| namespace.id == namespace_id);
        let Some(namespace) = namespace.or_else(|| selector.find_fallback(namespace_id)) else {
            return Ok(());
        };
        let rules = receipt.limit().unwrap_or(&self.0.limit).rules();
        let (limit, key) = (Limit::new(rules.iter().map(remove_bound))?, receipt.key());
        let params = ChargeParams::with_cost(receipt.cost);
        let items = [StoreItem { keyspace: &**namespace, key: &key, limit: &limit, params }];
        let response =
            Namespace::execute(&Operation::Charge, &items, IoMode::Async).await?.remove(0);
        let mut refund_token = response.refund_token;
        if !response.verdict.allowed() {
            // The key is blocked. A forced charge has no token, so it can only be settled upwards.
            Namespace::execute(&Operation::ForceCharge, &items, IoMode::Async).await?;
            refund_token.charge_expiries.fill(0);
        }
        self.refund_detached(Receipt {
            key: receipt.key.clone(),
            cost: receipt.cost,
            limit: receipt.limit.clone(),
            namespace_id,
            refund_token: std::mem::replace(&mut receipt.refund_token, refund_token),
        });
        Ok(())
    }

    /// See [`Builder::permit_ttl`](super::Builder::permit_ttl).
    pub(crate) fn get_permit_ttl(&self) -> Duration {
        Duration::from_micros(self.0.permit_ttl)
    }
}

/// The rule with the same usage that admits any cost. A bucket's count is its refill rate.
fn remove_bound(rule: &Rule) -> Rule {
    let count = if rule.kind == Kind::Bucket { rule.count } else { MAX_COUNT };
    Rule { count, capacity: MAX_COUNT, ..rule.clone() }
}
