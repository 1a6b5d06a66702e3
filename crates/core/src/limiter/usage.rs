//! Reads usage without charging: one key's, or the busiest keys'.

use std::time::{Duration, SystemTime};

use futures_lite::future::{block_on, yield_now};
use futures_util::future::try_join_all;

use super::dispatch::estimate_slot_verdict;
use super::handle::Limiter;
use super::request::ResolvedClaim;
use crate::claim::Claim;
use crate::error::Result;
use crate::limit::{Limit, Rule};
use crate::store::Namespace;
use crate::store::operation::{ChargeParams, IoMode, Operation, StoreItem};

/// The keys that one step of a scan reads. Decisions go on between steps.
const KEYS_PER_PAGE: usize = 256;

/// One key's usage.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// One for each rule of the key's limit, the `concurrent` rule last. Empty for `unlimited`.
    pub rules: Vec<RuleUsage>,
    /// Zero unless the key is blocked.
    pub blocked_for: Duration,
}

/// One key's usage of one rule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RuleUsage {
    /// The rule. It displays as limit text.
    pub rule: Rule,
    /// The rule's count, or a bucket's burst.
    pub limit: u64,
    /// Permits in use, debt included.
    pub used: u64,
    /// Permits that the rule would admit now, regardless of a block.
    pub remaining: u64,
    /// How long until nothing is used.
    pub reset_after: Duration,
}

impl Usage {
    /// Whether a call of cost 1 would be refused.
    pub fn is_limited(&self) -> bool {
        !self.blocked_for.is_zero() || self.rules.iter().any(|rule| rule.remaining == 0)
    }

    fn is_empty(&self) -> bool {
        self.blocked_for.is_zero() && self.rules.iter().all(|rule| rule.used == 0)
    }

    /// The largest share of a rule that is used.
    fn compute_utilization(&self) -> f64 {
        let shares = self.rules.iter().map(|rule| rule.used as f64 / rule.limit.max(1) as f64);
        shares.fold(0.0, f64::max)
    }
}

/// The options of [`Limiter::list_keys`].
#[derive(Clone, Copy)]
#[must_use]
pub struct KeyQuery<'a> {
    limited_only: bool,
    max_count: usize,
    on_progress: Option<&'a (dyn Fn(u64) + Sync)>,
}

impl Default for KeyQuery<'_> {
    fn default() -> Self {
        Self { limited_only: false, max_count: 100, on_progress: None }
    }
}

impl<'a> KeyQuery<'a> {
    /// Lists only the keys that are blocked or have a rule with nothing remaining.
    pub fn limited_only(self, limited_only: bool) -> Self {
        Self { limited_only, ..self }
    }

    /// The most keys to return. The default is 100.
    pub fn max_count(self, max_count: usize) -> Self {
        Self { max_count, ..self }
    }

    /// Called after each step of the scan with the number of keys read so far.
    pub fn on_progress(self, callback: &'a (dyn Fn(u64) + Sync)) -> Self {
        Self { on_progress: Some(callback), ..self }
    }
}

impl Limiter {
    /// The key's usage of each rule, and its block. A store failure is always an error.
    pub fn get_usage<'a>(&self, claim: impl Into<Claim<'a>>) -> Result<Usage> {
        block_on(self.read_usage(claim.into(), IoMode::Blocking))
    }

    /// The keys that have usage or a block, blocked ones and then the most used first. It scans the store in steps, with
    /// memory proportional to `max_count`.
    pub fn list_keys(&self, query: KeyQuery<'_>) -> Result<Vec<(String, Usage)>> {
        block_on(self.list_keys_async(query))
    }

    /// [`get_usage`](Self::get_usage) without blocking.
    pub async fn get_usage_async<'a>(&self, claim: impl Into<Claim<'a>>) -> Result<Usage> {
        self.read_usage(claim.into(), IoMode::Async).await
    }

    /// [`list_keys`](Self::list_keys) without blocking.
    pub async fn list_keys_async(&self, query: KeyQuery<'_>) -> Result<Vec<(String, Usage)>> {
        let Some(namespace) = self.0.selector.select() else { return Ok(Vec::new()) };
        let permit_namespace = self.0.limit.slot_limit().map(|_| namespace.get_permit_namespace());
        let (mut listed, mut scanned_count) = (Vec::new(), 0);
        for namespace in std::iter::once(&*namespace).chain(&permit_namespace) {
            let mut cursor = Some(Vec::new());
            while let Some(position) = cursor {
                let page = namespace.scan_keys(&position, KEYS_PER_PAGE).await?;
                let reads =
                    page.keys.iter().map(|key| self.read_usage(Claim::new(key), IoMode::Async));
                let usages = try_join_all(reads).await?;
                scanned_count += usages.len() as u64;
                let is_listed = |usage: &Usage| {
                    !usage.is_empty() && (usage.is_limited() || !query.limited_only)
                };
                listed.extend(
                    page.keys.into_iter().zip(usages).filter(|(_, usage)| is_listed(usage)),
                );
                if listed.len() > query.max_count.saturating_mul(2) {
                    keep_most_used(&mut listed, query.max_count);
                }
                query.on_progress.inspect(|on_progress| on_progress(scanned_count));
                cursor = page.next_cursor;
                yield_now().await;
            }
        }
        keep_most_used(&mut listed, query.max_count);
        Ok(listed)
    }

    /// The wall time of the store's clock, which a test may have replaced.
    pub(crate) fn get_store_time(&self) -> SystemTime {
        let namespace = self.0.selector.select();
        let clock = &namespace.as_deref().unwrap_or(&self.0.selector.primary).clock;
        SystemTime::UNIX_EPOCH + Duration::from_micros(clock.unix_time())
    }

    async fn read_usage(&self, claim: Claim<'_>, io_mode: IoMode) -> Result<Usage> {
        claim.validate()?;
        let Some(mut claim) = ResolvedClaim::new(self, &claim) else { return Ok(Usage::default()) };
        claim.resolved = self.0.resolver.resolve(claim.claim, &claim.namespace).await;
        claim.apply_recent_limit();
        // A response merges its item's rules, so each rule is an item of its own.
        let limit = claim.limit();
        let rule_limits: Vec<_> = match limit.rules() {
            [] | [_] => vec![limit.clone()],
            rules => rules.iter().cloned().map(Limit::from).collect(),
        };
        let permit_namespace = limit.slot_limit().map(|_| claim.namespace.get_permit_namespace());
        let rate_parts = rule_limits.iter().map(|limit| (&**claim.namespace, limit));
        let items: Vec<_> = (rate_parts.chain(permit_namespace.as_deref().zip(limit.slot_limit())))
            .map(|(keyspace, limit)| StoreItem {
                keyspace,
                key: claim.key(),
                limit,
                params: ChargeParams::default(),
            })
            .collect();
        let responses = Namespace::execute(&Operation::Peek, &items, io_mode).await?;
        let rules = items.iter().zip(&responses).filter_map(|(item, response)| {
            let (rule, used) = (item.limit.rules().first()?.clone(), response.verdict.used);
            let reset_after = match rule.is_concurrent() {
                true => estimate_slot_verdict(response.verdict).reset_after(),
                false => Duration::from_micros(response.usage_ttl),
            };
            Some(RuleUsage {
                limit: rule.capacity,
                used,
                remaining: rule.capacity.saturating_sub(used),
                reset_after,
                rule,
            })
        });
        Ok(Usage {
            rules: rules.collect(),
            blocked_for: Duration::from_micros(responses[0].blocked_for),
        })
    }
}

fn keep_most_used(listed: &mut Vec<(String, Usage)>, max_count: usize) {
    // A scan may return a key twice.
    listed.sort_by(|a, b| a.0.cmp(&b.0));
    listed.dedup_by(|a, b| a.0 == b.0);
    listed.sort_by(|a, b| b.1.compute_utilization().total_cmp(&a.1.compute_utilization()));
    listed.sort_by_key(|(_, usage)| usage.blocked_for.is_zero());
    listed.truncate(max_count);
}
