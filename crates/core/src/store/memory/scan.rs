//! Lists the keys of a keyspace in pages.
//!
//! A cursor is a shard index and a lower bound on the low 32 bits of the hash. Unlike a bucket
//! index, that position stays valid when a table is resized between two pages.

use super::keyspace::{MAX_SHARD_COUNT, MemoryKeyspace};
use crate::runtime::sync::lock;
use crate::store::backend::KeyPage;

const POSITIONS_PER_SHARD: u64 = 1 << 32;

impl MemoryKeyspace {
    pub(super) fn scan_keys(&self, cursor: &[u8], max_count: usize) -> KeyPage {
        let (mut cursor, mut keys) = (cursor.try_into().map_or(0, u64::from_le_bytes), Vec::new());
        while cursor < MAX_SHARD_COUNT as u64 * POSITIONS_PER_SHARD {
            if keys.len() > max_count / 2 {
                return KeyPage { keys, next_cursor: Some(cursor.to_le_bytes().into()) };
            }
            let (start, mut end) = (cursor % POSITIONS_PER_SHARD, POSITIONS_PER_SHARD);
            if let Some(shard) = self.get_shard((cursor / POSITIONS_PER_SHARD) as usize) {
                let shard = &mut *lock(shard);
                let state_count: usize =
                    shard.tables.iter_mut().map(|table| table.states.len()).sum();
                let page_count = (state_count + shard.metadata.len()).div_ceil(max_count.max(1));
                end = end.min(start + POSITIONS_PER_SHARD.div_ceil(page_count.max(1) as u64));
                let shard_keys = shard.tables.iter_mut().flat_map(|table| table.states.keys());
                let page_keys = (shard_keys.chain(shard.metadata.keys())).filter(|key| {
                    (start..end).contains(&(key.hashed().hash % POSITIONS_PER_SHARD))
                });
                keys.extend(page_keys.map(|key| key.to_text().into_owned()));
            }
            // A key has one state for each rule.
            keys.sort_unstable();
            keys.dedup();
            cursor += end - start;
        }
        KeyPage { keys, next_cursor: None }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::super::budget::StoreBudget;
    use super::*;
    use crate::runtime::clock::Clock;
    use crate::store::operation::{ChargeParams, Operation, StoreItem};

    #[test]
    fn scan_lists_each_key_once_while_tables_grow() {
        let keyspace = &*MemoryKeyspace::new(Clock::System, &StoreBudget::new(1 << 30));
        let limit = &"5/hour; 9/day".parse().unwrap();
        let execute = |operation, key: &str| {
            let params = ChargeParams { block_for: 60_000_000, ..ChargeParams::with_cost(1) };
            MemoryKeyspace::execute(&operation, &[StoreItem { keyspace, key, limit, params }])
                .unwrap();
        };
        let format_key = |index: usize| format!("{index:0width$}", width = index % 50);
        let mut expected: HashSet<_> = (0..3000).map(format_key).chain([String::new()]).collect();
        expected.iter().for_each(|key| execute(Operation::Charge, key));
        execute(Operation::Block, "blocked");
        expected.insert("blocked".into());

        let (mut cursor, mut added_keys) = (Some(Vec::new()), 0..);
        while let Some(position) = cursor {
            let page = keyspace.scan_keys(&position, 20);
            assert!(page.keys.len() <= 60, "{} keys in one page", page.keys.len());
            assert!(page.keys.iter().all(|key| key.starts_with("added") || expected.remove(key)));
            for index in added_keys.by_ref().take(5) {
                execute(Operation::Charge, &format!("added{index}"));
            }
            cursor = page.next_cursor;
        }
        assert_eq!(expected, HashSet::new());
    }
}
