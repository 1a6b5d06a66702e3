//! The waiters of one key.
//!
//! Only the entries of the main queue delay other calls. A call on one key is always in it. Calls
//! on the same set of several keys form a group with a queue of its own, and only the first of a
//! group enters the main queue, for the keys that it has to reserve. So a change of the refusing
//! key moves one entry, however many calls wait.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::AHashMap;
use smallvec::SmallVec;

use crate::algorithm::MAX_DEBT;
use crate::runtime::waiter::{ExecutorId, Waiter};

/// The most entries that are summed for a call that is not last. The sum is then a lower bound.
const MAX_SUMMED_ENTRIES: usize = 64;

/// Priority, then arrival. A call has the same position on all of its keys, so waits have no cycle.
pub(crate) type Position = (Reverse<i32>, u64);

/// Identifies a set of several keys.
pub(crate) type GroupId = u64;

#[derive(Clone)]
pub(crate) struct QueueEntry {
    pub position: Position,
    pub group_id: Option<GroupId>,
    pub cost: u64,
    pub waiter: Arc<Waiter>,
}

/// The calls ahead of a position.
#[derive(Clone, Copy)]
pub(crate) struct QueueBacklog {
    pub cost: u64,
    /// When the first waiter expects to be admitted, or zero.
    pub ready_at: u64,
}

#[derive(Default)]
struct Queue {
    /// With whether the entry may try although it is not first.
    entries: BTreeMap<Position, (QueueEntry, bool)>,
    total_cost: u128,
}

impl Queue {
    fn get_first(&self) -> Option<&QueueEntry> {
        self.entries.values().next().map(|(entry, _)| entry)
    }

    fn has_entry_before(&self, position: Position) -> bool {
        self.get_first().is_some_and(|first| first.position < position)
    }

    fn sum_costs_before(&self, position: Position) -> u128 {
        if self.entries.keys().next_back().is_none_or(|last| *last < position) {
            return self.total_cost;
        }
        let entries = self.entries.range(..position).take(MAX_SUMMED_ENTRIES);
        entries.map(|(_, (entry, _))| u128::from(entry.cost)).sum()
    }

    /// Returns whether the entry was absent.
    fn insert(&mut self, entry: &QueueEntry) -> bool {
        let is_absent = !self.entries.contains_key(&entry.position);
        if is_absent {
            self.entries.insert(entry.position, (entry.clone(), false));
            self.total_cost += u128::from(entry.cost);
        }
        is_absent
    }

    /// Returns whether the entry was first, or `None` if it was absent.
    fn remove(&mut self, position: Position) -> Option<bool> {
        let was_first = !self.has_entry_before(position);
        self.total_cost -= u128::from(self.entries.remove(&position)?.0.cost);
        Some(was_first)
    }
}

#[derive(Default)]
pub(crate) struct KeyQueues {
    main: Queue,
    groups: AHashMap<GroupId, Queue>,
    waiter_count: usize,
    ready_at: u64,
    /// Its waiters run on different executors, so one may stall while another can proceed.
    pub(super) needs_monitor: bool,
    pub(super) has_monitor: bool,
    /// To be notified once the shard is unlocked.
    pub(super) wakeups: SmallVec<[Arc<Waiter>; 2]>,
}

impl KeyQueues {
    pub fn get_waiter_count(&self) -> usize {
        self.waiter_count
    }

    /// What a call at `position` has to wait behind, if anything.
    pub fn get_backlog(
        &self,
        position: Position,
        group_id: Option<GroupId>,
    ) -> Option<QueueBacklog> {
        let queues = [Some(&self.main), group_id.and_then(|id| self.groups.get(&id))];
        let queues = queues.into_iter().flatten().filter(|queue| queue.has_entry_before(position));
        let cost = queues.map(|queue| queue.sum_costs_before(position)).max()?;
        Some(QueueBacklog { cost: cost.min(MAX_DEBT.into()) as u64, ready_at: self.ready_at })
    }

    /// Adds a waiter, unless it is present. Returns whether it may try, as far as its own queue goes.
    pub fn enqueue(&mut self, entry: &QueueEntry) -> bool {
        let queue = match entry.group_id {
            Some(id) => self.groups.entry(id).or_default(),
            None => &mut self.main,
        };
        self.needs_monitor |= is_on_other_executor(queue.get_first(), entry);
        self.waiter_count += usize::from(queue.insert(entry));
        !queue.has_entry_before(entry.position) || queue.entries[&entry.position].1
    }

    /// Puts the first waiter of a group in the main queue. Returns whether it was absent.
    pub fn reserve(&mut self, entry: &QueueEntry) -> bool {
        self.enqueue(entry);
        self.needs_monitor |= is_on_other_executor(self.main.get_first(), entry);
        self.main.insert(entry)
    }

    pub fn has_reservation_before(&self, position: Position) -> bool {
        self.main.has_entry_before(position)
    }

    /// Removes an entry from the main queue. `available` permits are known to be left on the key.
    pub fn cancel_reservation(&mut self, position: Position, available: u64) {
        if self.main.remove(position) == Some(true) {
            self.ready_at = 0;
            self.wake_eligible_waiters(available);
        }
    }

    /// Records that a waiter was refused until `ready_at`. Returns whether it is first.
    pub fn record_refusal(&mut self, position: Position, ready_at: u64) -> bool {
        self.main.entries.entry(position).and_modify(|(_, is_eligible)| *is_eligible = false);
        let is_first = !self.main.has_entry_before(position);
        if is_first {
            self.ready_at = ready_at;
        }
        is_first
    }

    /// Removes a waiter. `available` permits are known to be left on the key.
    pub fn dequeue(&mut self, entry: &QueueEntry, available: u64) {
        let is_reserved = self.main.entries.contains_key(&entry.position);
        let Some(group_id) = entry.group_id else {
            self.waiter_count -= usize::from(is_reserved);
            return self.cancel_reservation(entry.position, available);
        };
        if let Some(group) = self.groups.get_mut(&group_id)
            && let Some(was_first) = group.remove(entry.position)
        {
            self.waiter_count -= 1;
            match group.get_first().cloned() {
                None => drop(self.groups.remove(&group_id)),
                Some(next) if was_first => {
                    // The reservation passes on, or a later call could overtake the rest of the group.
                    if is_reserved {
                        self.reserve(&next);
                    }
                    self.wakeups.push(next.waiter);
                }
                Some(_) => {}
            }
        }
        self.cancel_reservation(entry.position, available);
    }

    pub fn wake_first_waiter(&mut self) {
        self.wakeups.extend(self.main.get_first().map(|first| first.waiter.clone()));
    }

    /// Wakes the first waiter, and with it all that `available` covers, so that a remote store
    /// receives them in one batch. The last of an earlier batch to finish starts the next.
    fn wake_eligible_waiters(&mut self, mut available: u64) {
        for (index, (entry, is_eligible)) in self.main.entries.values_mut().enumerate() {
            let fits = entry.group_id.is_none() && entry.cost <= available && available > 0;
            if *is_eligible || (index > 0 && !fits) {
                return;
            }
            self.wakeups.push(entry.waiter.clone());
            if !fits {
                return;
            }
            *is_eligible = true;
            available -= entry.cost;
        }
    }

    /// If the first waiter of the main queue or of one of `group_ids` has been runnable for
    /// `timeout` microseconds, removes every waiter of its executor, unless that is `caller_id`.
    /// They are notified, and return to their positions when they next run.
    pub fn evict_stalled_waiters(
        &mut self,
        group_ids: &[GroupId],
        caller_id: ExecutorId,
        timeout: u64,
    ) {
        let queues = group_ids.iter().filter_map(|id| self.groups.get(id)).chain([&self.main]);
        let stalled_id = queues
            .filter_map(Queue::get_first)
            .filter(|first| first.waiter.is_stalled(timeout))
            .map(|first| first.waiter.get_executor_id())
            .find(|executor_id| *executor_id != caller_id);
        let Some(stalled_id) = stalled_id else { return };
        let stalled: BTreeMap<_, _> = (self.groups.values().chain([&self.main]))
            .flat_map(|queue| queue.entries.values())
            .filter(|(entry, _)| entry.waiter.get_executor_id() == stalled_id)
            .map(|(entry, _)| (entry.position, entry.clone()))
            .collect();
        // The last is removed first, so that no reservation passes to a stalled waiter.
        stalled.values().rev().for_each(|entry| self.dequeue(entry, 0));
        self.wakeups.extend(stalled.into_values().map(|entry| entry.waiter));
    }

    pub(super) fn list_group_ids(&self) -> Vec<GroupId> {
        self.groups.keys().copied().collect()
    }
}

fn is_on_other_executor(first: Option<&QueueEntry>, entry: &QueueEntry) -> bool {
    first.is_some_and(|first| first.waiter.get_executor_id() != entry.waiter.get_executor_id())
}
