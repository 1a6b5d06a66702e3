//! One key's events, stored individually so that each can be listed and removed.
//! `store/redis/lua/events.lua` is the Lua port.

use std::collections::VecDeque;

use hashbrown::HashTable;
use smallvec::SmallVec;

use super::state::RuleResult;
use crate::key::{HashedKey, estimate_allocation};
use crate::limit::{Limit, MAX_TIME_MICROS, Rule};

/// A shorter list is searched linearly.
const MIN_INDEXED_EVENTS: usize = 32;
/// An upper bound on what the allocator adds to the bytes of an id.
const ID_OVERHEAD_BYTES: usize = 31;

/// One of an event log's lists: the overall one, or a kind's.
#[derive(Debug)]
pub(crate) struct EventListConfig {
    /// Empty for the overall list.
    pub kind: String,
    pub limit: Limit,
    /// How long events stay listed. Zero if the list is not stored.
    pub ttl: u64,
}

/// `list_index` refers to the log's configurations, of which the overall list's is the first.
#[derive(Clone, Debug)]
pub(crate) enum EventOperation {
    Add { id: String, list_index: usize, timestamp: Option<u64> },
    Remove { id: String },
    List,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct EventResult {
    /// The event was added and counted, or removed.
    pub changed: bool,
    /// After `Add`: one for each rule of the overall list and then of the kind's.
    pub rule_results: SmallVec<[RuleResult; 2]>,
    /// After `List`: each event's list index, timestamp and id.
    pub events: Vec<(usize, u64, String)>,
}

/// The lists that an event of the list at `list_index` counts against.
pub(crate) fn get_counting_lists(
    list_configs: &[EventListConfig],
    list_index: usize,
) -> impl Iterator<Item = &EventListConfig> + Clone {
    list_configs[..1].iter().chain(list_configs.get(list_index).filter(|_| list_index > 0))
}

/// Timestamps are Unix times, since callers can supply them. This is stored with postcard, so the
/// order of its fields, and of `EventList`'s, is part of the stored format.
#[derive(Clone, Default)]
#[cfg_attr(feature = "file", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct EventLogState {
    lists: Vec<EventList>,
    #[cfg_attr(feature = "file", serde(skip))]
    is_indexed: bool,
}

/// A list is identified by its kind and TTL, so that logs with other periods do not change it.
#[derive(Clone)]
#[cfg_attr(feature = "file", derive(serde::Serialize, serde::Deserialize))]
struct EventList {
    kind: String,
    ttl: u64,
    /// Timestamps and ids, oldest first.
    events: VecDeque<(u64, Box<str>)>,
    id_bytes: usize,
    /// The id hash and timestamp of every event, or else empty.
    #[cfg_attr(feature = "file", serde(skip))]
    id_index: HashTable<(u64, u64)>,
}

impl EventList {
    fn new(config: &EventListConfig) -> Self {
        let (events, id_index) = Default::default();
        Self { kind: config.kind.clone(), ttl: config.ttl, events, id_bytes: 0, id_index }
    }

    fn matches_config(&self, config: &EventListConfig) -> bool {
        self.ttl == config.ttl && self.kind == config.kind
    }

    fn find_event(&self, id: &str) -> Option<usize> {
        if self.id_index.is_empty() {
            return self.events.iter().position(|event| *event.1 == *id);
        }
        let hash = HashedKey::new(id).hash;
        self.id_index.iter_hash(hash).filter(|entry| entry.0 == hash).find_map(|&(_, timestamp)| {
            let start = self.events.partition_point(|event| event.0 < timestamp);
            let mut candidates =
                self.events.range(start..).take_while(|event| event.0 == timestamp);
            Some(start + candidates.position(|event| *event.1 == *id)?)
        })
    }

    fn insert_event(&mut self, timestamp: u64, id: &str, is_indexed: bool) {
        let index = self.events.partition_point(|event| event.0 <= timestamp);
        self.events.insert(index, (timestamp, id.into()));
        self.id_bytes += id.len();
        let unindexed = match self.id_index.len() {
            0 if is_indexed && self.events.len() >= MIN_INDEXED_EVENTS => 0..self.events.len(),
            0 => return,
            _ => index..index + 1,
        };
        for (timestamp, id) in self.events.range(unindexed) {
            let hash = HashedKey::new(id).hash;
            self.id_index.insert_unique(hash, (hash, *timestamp), |entry| entry.0);
        }
    }

    fn remove_event(&mut self, index: usize) {
        let Some((timestamp, id)) = self.events.remove(index) else { return };
        self.id_bytes -= id.len();
        if !self.id_index.is_empty() {
            let hash = HashedKey::new(&id).hash;
            if let Ok(entry) = self.id_index.find_entry(hash, |entry| *entry == (hash, timestamp)) {
                entry.remove();
            }
        }
    }

    fn remove_expired(&mut self, now: u64) {
        while self.events.front().is_some_and(|event| event.0 + self.ttl <= now) {
            self.remove_event(0);
        }
        if self.events.len() * 8 < self.events.capacity() {
            self.events.shrink_to(self.events.len() * 2);
            self.id_index.shrink_to(self.id_index.len() * 2, |entry| entry.0);
        }
    }

    /// Events from before the clock stepped back would otherwise stay listed for too long.
    fn clamp_timestamps(&mut self, now: u64) {
        for event in self.events.iter_mut().rev().take_while(|event| event.0 > now) {
            event.0 = now;
            // The next insertion rebuilds it.
            self.id_index.clear();
        }
    }

    fn measure_queue(&self) -> usize {
        estimate_allocation(self.events.capacity() * size_of::<(u64, Box<str>)>())
    }

    fn heap_bytes(&self) -> usize {
        estimate_allocation(self.kind.len())
            + self.measure_queue()
            + estimate_allocation(self.id_index.allocation_size())
            + self.events.len() * ID_OVERHEAD_BYTES
            + self.id_bytes
    }

    /// The bytes by which the next insertion enlarges the queue and the index, at most.
    fn estimate_growth(&self) -> usize {
        let event_count = self.events.len();
        let is_queue_full = event_count == self.events.capacity();
        let is_index_full =
            event_count + 1 >= MIN_INDEXED_EVENTS && event_count >= self.id_index.capacity();
        (usize::from(is_queue_full) + usize::from(is_index_full) * 2) * self.measure_queue()
    }
}

impl EventLogState {
    /// An empty log that finds ids by hash. Building the index takes longer than one linear
    /// search, so it is for a state that stays in memory between operations.
    pub fn with_id_index() -> Self {
        Self { lists: Vec::new(), is_indexed: true }
    }

    /// Makes a decoded state find ids by hash from its next insertion on.
    #[cfg(feature = "file")]
    pub fn enable_id_index(&mut self) {
        self.is_indexed = true;
    }

    pub fn apply(
        &mut self,
        list_configs: &[EventListConfig],
        now: u64,
        operation: &EventOperation,
    ) -> EventResult {
        self.try_apply(list_configs, now, operation, usize::MAX).unwrap_or_default()
    }

    /// `None` if the event would be counted and needs more than `max_growth_bytes`.
    pub fn try_apply(
        &mut self,
        list_configs: &[EventListConfig],
        now: u64,
        operation: &EventOperation,
        max_growth_bytes: usize,
    ) -> Option<EventResult> {
        self.remove_expired(now);
        let mut result = EventResult::default();
        match operation {
            EventOperation::Add { id, list_index, timestamp } => {
                let event = (timestamp.unwrap_or(now).min(now), id.as_str());
                return self.add_event(list_configs, *list_index, event, now, max_growth_bytes);
            }
            EventOperation::Remove { id } => {
                for list in self.filter_lists(list_configs.iter()) {
                    result.changed |=
                        list.find_event(id).map(|index| list.remove_event(index)).is_some();
                }
            }
            EventOperation::List => {
                for (list_index, config) in list_configs.iter().enumerate() {
                    let events = self.find_list(config).into_iter().flat_map(|list| &list.events);
                    result
                        .events
                        .extend(events.map(|event| (list_index, event.0, event.1.to_string())));
                }
            }
        }
        Some(result)
    }

    pub fn remove_expired(&mut self, now: u64) {
        self.lists.retain_mut(|list| {
            list.remove_expired(now);
            !list.events.is_empty()
        });
    }

    /// When the last event expires. Zero if there is none.
    pub fn get_expiry(&self) -> u64 {
        let expiries = self.lists.iter().filter_map(|list| Some(list.events.back()?.0 + list.ttl));
        expiries.max().unwrap_or(0)
    }

    #[cfg(feature = "file")]
    pub fn has_events_after(&self, timestamp: u64) -> bool {
        self.lists.iter().any(|list| list.events.back().is_some_and(|event| event.0 > timestamp))
    }

    /// Whether a decoded state is one that this code could have written.
    #[cfg(feature = "file")]
    pub fn is_valid(&self) -> bool {
        self.lists.iter().all(|list| {
            list.events.iter().all(|event| event.0.max(list.ttl) < 4 * MAX_TIME_MICROS)
                && list.events.iter().is_sorted_by_key(|event| event.0)
                && list.events.iter().map(|event| event.1.len()).sum::<usize>() == list.id_bytes
        })
    }

    pub fn heap_bytes(&self) -> usize {
        estimate_allocation(self.lists.capacity() * size_of::<EventList>())
            + self.lists.iter().map(EventList::heap_bytes).sum::<usize>()
    }

    fn find_list(&self, config: &EventListConfig) -> Option<&EventList> {
        self.lists.iter().find(|list| list.matches_config(config))
    }

    fn filter_lists<'a>(
        &mut self,
        configs: impl Iterator<Item = &'a EventListConfig> + Clone,
    ) -> impl Iterator<Item = &mut EventList> {
        let lists = self.lists.iter_mut();
        lists.filter(move |list| configs.clone().any(|config| list.matches_config(config)))
    }

    fn add_event(
        &mut self,
        list_configs: &[EventListConfig],
        list_index: usize,
        (timestamp, id): (u64, &str),
        now: u64,
        max_growth_bytes: usize,
    ) -> Option<EventResult> {
        let counting_lists = get_counting_lists(list_configs, list_index);
        self.filter_lists(counting_lists.clone()).for_each(|list| list.clamp_timestamps(now));
        let is_new = list_configs
            .iter()
            .filter_map(|config| self.find_list(config))
            .all(|list| list.find_event(id).is_none());
        let read_rules = |state: &Self, new_timestamp: Option<u64>| -> SmallVec<_> {
            let mut results = SmallVec::new();
            for config in counting_lists.clone() {
                for rule in config.limit.rules() {
                    results.push(read_rule(state.find_list(config), rule, now, new_timestamp));
                }
            }
            results
        };
        let rule_results = read_rules(self, is_new.then_some(timestamp));
        if !is_new || rule_results.iter().any(|result: &RuleResult| result.wait > 0) {
            return Some(EventResult { rule_results, ..EventResult::default() });
        }
        let storing_lists = counting_lists.clone().filter(|config| timestamp + config.ttl > now);
        let estimate_growth = |config| {
            let new_list_bytes = size_of::<EventList>() * 2;
            let list_bytes =
                self.find_list(config).map_or(new_list_bytes, EventList::estimate_growth);
            list_bytes + id.len() + ID_OVERHEAD_BYTES
        };
        if storing_lists.clone().map(estimate_growth).sum::<usize>() > max_growth_bytes {
            return None;
        }
        let changed =
            storing_lists.map(|config| self.insert_event(config, timestamp, id)).count() > 0;
        Some(EventResult { changed, rule_results: read_rules(self, None), events: Vec::new() })
    }

    fn insert_event(&mut self, config: &EventListConfig, timestamp: u64, id: &str) {
        let index =
            self.lists.iter().position(|list| list.matches_config(config)).unwrap_or_else(|| {
                self.lists.reserve_exact(1);
                self.lists.push(EventList::new(config));
                self.lists.len() - 1
            });
        self.lists[index].insert_event(timestamp, id, self.is_indexed);
    }
}

/// One rule's usage, with the wait of a new event at `new_timestamp` if there is one.
fn read_rule(
    list: Option<&EventList>,
    rule: &Rule,
    now: u64,
    new_timestamp: Option<u64>,
) -> RuleResult {
    let no_events = VecDeque::new();
    let events = list.map_or(&no_events, |list| &list.events);
    let time_until_release = |timestamp: u64| (timestamp + rule.period).saturating_sub(now);
    let released_count = events.partition_point(|event| time_until_release(event.0) == 0);
    let used = (events.len() - released_count) as u64;
    let wait = match new_timestamp {
        Some(_) if rule.count == 0 => MAX_TIME_MICROS,
        // A backdated event also stops counting once it is itself one period old.
        Some(timestamp) if used >= rule.count => {
            time_until_release(events[events.len() - rule.count as usize].0.min(timestamp))
        }
        _ => 0,
    };
    let reset_after = events.back().map_or(0, |event| time_until_release(event.0));
    RuleResult { used, wait, reset_after }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indexed_log_gives_same_results_as_linear_search() {
        let build_config = |kind: &str, limit: &str, ttl| EventListConfig {
            kind: kind.into(),
            limit: limit.parse().unwrap(),
            ttl,
        };
        let configs =
            [build_config("", "150/s", 1_000_000), build_config("post", "90/2s", 2_000_000)];
        for seed in 0..10 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let (mut indexed, mut linear) =
                (EventLogState::with_id_index(), EventLogState::default());
            let (mut now, mut max_index_length) = (1_000_000_000, 0);
            for step in 0..2000 {
                now = match random.u16(..500) {
                    0 => now - 100_000,
                    1 => now + 950_000,
                    2..250 => now,
                    _ => now + 5000,
                };
                let id = random.u16(..400).to_string();
                let timestamp = (random.u8(..4) == 0).then(|| now - random.u64(..1_500_000));
                let operation = match random.u8(..20) {
                    0 => EventOperation::List,
                    1..4 => EventOperation::Remove { id },
                    _ => EventOperation::Add { id, list_index: random.usize(..2), timestamp },
                };
                let expected = linear.apply(&configs, now, &operation);
                assert_eq!(
                    indexed.apply(&configs, now, &operation),
                    expected,
                    "seed {seed}, step {step}"
                );
                for list in &indexed.lists {
                    assert!([0, list.events.len()].contains(&list.id_index.len()));
                    max_index_length = list.id_index.len().max(max_index_length);
                }
            }
            assert!(max_index_length > MIN_INDEXED_EVENTS);
        }
    }
}
