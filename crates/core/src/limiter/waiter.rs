//! One call's entries in the wait queues of its keys.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;

use super::handle::Limiter;
use super::request::{ClaimResult, ResolvedClaim};
use crate::key::HashedKey;
use crate::runtime::waiter::{ExecutorId, NO_EXECUTOR, Waiter};
use crate::store::Namespace;
use crate::store::wait_queue::{GroupId, KeyQueues, Position, QueueBacklog, QueueEntry};

/// For each claim, the calls ahead of it.
pub(super) type Backlogs = SmallVec<[Option<QueueBacklog>; 1]>;

fn get_priority(claims: &[ResolvedClaim<'_>]) -> Reverse<i32> {
    Reverse(claims.iter().map(|claim| claim.claim.priority).max().unwrap_or(0))
}

/// Equal for calls on the same keys, in any order. `None` if the call has one key.
fn compute_group_id(claims: &[ResolvedClaim<'_>]) -> Option<GroupId> {
    let hash_claim = |claim: &ResolvedClaim<'_>| {
        HashedKey::new(claim.key()).hash.wrapping_mul(claim.namespace.id * 2 + 1)
    };
    let has_several_keys = claims[1..].iter().any(|claim| !claim.has_same_key_as(&claims[0]));
    has_several_keys.then(|| claims.iter().map(hash_claim).fold(0, u64::wrapping_add))
}

/// The backlogs of a call that arrives now and does not wait. `None` if no claim has one.
#[inline]
pub(super) fn find_backlogs(claims: &[ResolvedClaim<'_>]) -> Option<Backlogs> {
    find_backlogs_at(claims, (get_priority(claims), u64::MAX), None, NO_EXECUTOR)
}

/// Whether any key of the call may have waiters. It takes no lock.
#[inline]
pub(super) fn may_have_backlog(claims: &[ResolvedClaim<'_>]) -> bool {
    claims.iter().any(|claim| claim.namespace.wait_queues.may_have_waiters_on(claim.key()))
}

fn find_backlogs_at(
    claims: &[ResolvedClaim<'_>],
    position: Position,
    group_id: Option<GroupId>,
    executor_id: ExecutorId,
) -> Option<Backlogs> {
    let find_backlog = |claim: &ResolvedClaim<'_>| {
        let wait_queues = &claim.namespace.wait_queues;
        wait_queues.with_existing(claim.key(), |queues| {
            queues.evict_stalled_waiters(
                group_id.as_slice(),
                executor_id,
                wait_queues.stall_timeout,
            );
            queues.get_backlog(position, group_id)
        })?
    };
    let backlogs: Backlogs = claims.iter().map(find_backlog).collect();
    backlogs.iter().any(Option::is_some).then_some(backlogs)
}

/// One distinct key of a waiting call.
struct WaitedKey<'a> {
    namespace: Arc<Namespace>,
    key: &'a str,
    entry: QueueEntry,
    max_waiting: usize,
    /// The longest that this key has made the call wait, in microseconds.
    longest_wait: u64,
}

impl WaitedKey<'_> {
    fn with_queues<T>(&self, visit: impl FnOnce(&mut KeyQueues, &QueueEntry) -> T) -> T {
        self.namespace.wait_queues.with_key(self.key, |queues| visit(queues, &self.entry))
    }
}

/// A waiting call's position. Dropping it leaves the queues and wakes the next waiters.
pub(super) struct WaiterGuard<'a> {
    keys: SmallVec<[WaitedKey<'a>; 1]>,
    /// For each claim, its limiter and its index in `keys`.
    claims: SmallVec<[(&'a Limiter, usize); 1]>,
    is_queued: bool,
    /// The permits that were left when a call on one key was admitted.
    pub available: u64,
}

impl<'a> WaiterGuard<'a> {
    pub fn new(claims: &[ResolvedClaim<'a>], waiter: &Arc<Waiter>) -> Self {
        static NEXT_SEQUENCE: AtomicU64 = AtomicU64::new(0);
        let position = (get_priority(claims), NEXT_SEQUENCE.fetch_add(1, Ordering::Relaxed));
        let entry = QueueEntry {
            position,
            group_id: compute_group_id(claims),
            cost: 0,
            waiter: waiter.clone(),
        };
        let mut guard =
            Self { keys: SmallVec::new(), claims: SmallVec::new(), is_queued: false, available: 0 };
        for claim in claims {
            let is_same_key = |key: &WaitedKey<'_>| {
                key.namespace.id == claim.namespace.id && key.key == claim.key()
            };
            let index = guard.keys.iter().position(is_same_key).unwrap_or_else(|| {
                let (namespace, key) = (Arc::clone(&claim.namespace), claim.key());
                guard.keys.push(WaitedKey {
                    namespace,
                    key,
                    entry: entry.clone(),
                    max_waiting: usize::MAX,
                    longest_wait: 0,
                });
                guard.keys.len() - 1
            });
            let key = &mut guard.keys[index];
            key.entry.cost += claim.claim.cost;
            key.max_waiting = key.max_waiting.min(claim.limiter.0.max_waiting);
            guard.claims.push((claim.limiter, index));
        }
        guard
    }

    pub fn is_queued(&self) -> bool {
        self.is_queued
    }

    /// The backlogs of this call, which must not be queued.
    pub fn find_backlogs(&self, claims: &[ResolvedClaim<'_>]) -> Option<Backlogs> {
        let QueueEntry { position, group_id, waiter, .. } = &self.keys[0].entry;
        find_backlogs_at(claims, *position, *group_id, waiter.get_executor_id())
    }

    /// Joins the queues, unless the call is in them. Returns false if one has `max_waiting` calls.
    pub fn try_enqueue(&mut self) -> bool {
        if std::mem::replace(&mut self.is_queued, true) {
            return true;
        }
        for (limiter, _) in &self.claims {
            limiter.0.counters.waiting.fetch_add(1, Ordering::Relaxed);
        }
        self.keys.iter().all(|key| {
            key.with_queues(|queues, entry| {
                (queues.get_waiter_count() < key.max_waiting).then(|| queues.enqueue(entry))
            })
            .is_some()
        })
    }

    /// Whether this queued call may try now. If not, it is notified when that may have changed.
    pub fn take_turn(&self) -> bool {
        let leading_count =
            self.keys.iter().filter(|key| key.with_queues(KeyQueues::enqueue)).count();
        let is_first_in_own_queue = leading_count == self.keys.len();
        if self.keys.len() == 1 {
            return is_first_in_own_queue;
        }
        // While it cannot try, it reserves only the keys on which an earlier call is ahead of it.
        let reserve_if_behind = |queues: &mut KeyQueues, entry: &QueueEntry| {
            let is_behind = is_first_in_own_queue && queues.has_reservation_before(entry.position);
            if is_behind {
                queues.reserve(entry);
            }
            is_behind
        };
        let is_behind: SmallVec<[bool; 4]> =
            self.keys.iter().map(|key| key.with_queues(reserve_if_behind)).collect();
        if is_first_in_own_queue && !is_behind.contains(&true) {
            return true;
        }
        for (key, _) in self.keys.iter().zip(is_behind).filter(|(_, is_behind)| !is_behind) {
            key.with_queues(|queues, entry| queues.cancel_reservation(entry.position, 0));
        }
        false
    }

    /// Records a refusal for `wait` microseconds from `now`. Returns whether this call is first on
    /// the keys that it reserves, and so has to time the next attempt.
    ///
    /// It reserves a key only if that key has made it wait at least as long as it still has to. So
    /// an idle key stays free, while the slowest key is never given up, which rules out starvation.
    pub fn record_refusal(&mut self, results: &[ClaimResult], now: u64, wait: u64) -> bool {
        for ((_, index), result) in self.claims.iter().zip(results) {
            let key = &mut self.keys[*index];
            key.longest_wait = key.longest_wait.max(result.verdict.retry_after);
        }
        let mut is_first = true;
        for key in &self.keys {
            key.with_queues(|queues, entry| {
                if key.longest_wait < wait {
                    return queues.cancel_reservation(entry.position, 0);
                }
                queues.reserve(entry);
                is_first &= queues.record_refusal(entry.position, now + wait);
            });
        }
        is_first
    }

    /// Changes whenever permits of one of the call's namespaces are freed in this process.
    pub fn get_release_count(&self) -> u64 {
        self.keys
            .iter()
            .map(|key| key.namespace.wait_queues.get_release_count())
            .fold(0, u64::wrapping_add)
    }

    pub fn dequeue(&mut self) {
        if !std::mem::take(&mut self.is_queued) {
            return;
        }
        for key in &self.keys {
            key.with_queues(|queues, entry| queues.dequeue(entry, self.available));
        }
        for (limiter, _) in &self.claims {
            limiter.0.counters.waiting.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        self.dequeue();
    }
}
