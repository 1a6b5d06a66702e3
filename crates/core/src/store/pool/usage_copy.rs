//! Moves a supervisor's usage into its pool.

use std::collections::HashMap;

use futures_lite::future::block_on;

use crate::algorithm::event_log::EventLogState;
use crate::error::{Error, Result};
use crate::store::file::FileKeyspace;
use crate::store::memory::{ExportedState, MemoryKeyspace};
use crate::store::namespace::Namespace;
use crate::store::record::{ImportedRow, RecordBuilder};

/// Copies the usage, blocks and events of the memory namespace `from` to the pool namespace `to`,
/// for the keys that have none there. It opens the pool's storage only if there is any to copy.
pub(crate) fn copy_usage(from: &Namespace, to: &Namespace) -> Result<()> {
    let Some(source) = from.downcast_keyspace::<MemoryKeyspace>() else { return Ok(()) };
    // The export holds the memory store's locks, so the rows are written after it.
    let (mut records, mut event_logs) = (HashMap::new(), Vec::<(String, EventLogState)>::new());
    source.export_state(&mut |key, now, state| match state {
        ExportedState::Events(log) => event_logs.push((key.into(), log.clone())),
        _ => (records.entry(key.to_owned()))
            .or_insert_with(|| RecordBuilder::new(now.unix_time))
            .add_state(now, &state),
    });
    let records = records.iter().map(|(key, builder)| (key, builder.get_row()));
    let event_logs = event_logs.iter().map(|(key, log)| (key, ImportedRow::EventLog(log)));
    records.chain(event_logs).try_for_each(|(key, row)| block_on(import_row(to, key, &row)))
}

async fn import_row(namespace: &Namespace, key: &str, row: &ImportedRow<'_>) -> Result<()> {
    #[cfg(all(target_os = "linux", target_pointer_width = "64"))]
    if let Some(keyspace) =
        namespace.downcast_keyspace::<crate::store::shared_memory::mapped::SharedMemoryKeyspace>()
    {
        return keyspace.import_row(key, row).await;
    }
    match namespace.downcast_keyspace::<FileKeyspace>() {
        Some(keyspace) => keyspace.import_row(key, row).await,
        None => Err(Error::store("usage can be copied only to shared memory or a file")),
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;
    use crate::{EventLog, Limiter, ManualClock, Store};

    const LIMITS: [&str; 5] =
        ["5/minute", "5/minute burst 5", "5/minute fixed", "5/minute calendar", "5/minute; 7/hour"];

    #[test]
    fn copied_usage_gives_the_same_decisions_and_replaces_no_existing_key() {
        for (options, limit) in ["", "&engine=file"].iter().flat_map(|o| LIMITS.map(|l| (o, l))) {
            let root = tempfile::tempdir().unwrap();
            let clock = ManualClock::new(UNIX_EPOCH + Duration::from_secs(1_800_000_000)).unwrap();
            let urls =
                ["memory://", &format!("shm://a?directory={}{options}", root.path().display())];
            let stores = urls.map(|url| Store::builder(url).clock(clock.clone()).build().unwrap());
            let [source, target] = stores.clone().map(|store| {
                let log = EventLog::builder("5/minute").name("api").store(store.clone());
                (
                    Limiter::builder(limit).name("api").store(store).build().unwrap(),
                    log.build().unwrap(),
                )
            });
            let long_key = "k".repeat(1000);
            let keys = ["", "used", "debt", "blocked", "existing"];
            for id in ["a", "b", "c"] {
                clock.advance(Duration::from_millis(7001)).unwrap();
                keys.iter().for_each(|key| drop(source.0.try_acquire(*key).unwrap()));
                assert!(source.1.add("used", id).unwrap().counted());
            }
            source.0.try_acquire("debt").unwrap().settle(14).unwrap();
            source.0.try_acquire(long_key.as_str()).unwrap();
            source.0.block("blocked", Duration::from_secs(100)).unwrap();
            target.0.try_acquire("existing").unwrap();

            let [from, to] = stores.map(|store| store.open_namespace(Some("api")));
            copy_usage(&from, &to).unwrap();
            assert_eq!(target.0.peek("existing").unwrap().used(), 1);
            // Memory holds only a digest of a long key, which the file store does not look for.
            assert_eq!(
                target.0.peek(long_key.as_str()).unwrap().used(),
                u64::from(options.is_empty())
            );
            assert_eq!(
                target.1.recent("used", None).unwrap(),
                source.1.recent("used", None).unwrap()
            );
            for _ in 0..30 {
                for key in &keys[..4] {
                    let [expected, actual] =
                        [&source, &target].map(|s| *s.0.try_acquire(*key).unwrap());
                    assert_eq!(actual, expected, "{limit} {options} {key:?}");
                }
                clock.advance(Duration::from_millis(9001)).unwrap();
            }
        }
    }
}
