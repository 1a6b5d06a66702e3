//! Event logs that are long enough to have a journal.

use std::fs;

use fastrand::Rng;
use paceline::{EventLog, NewEvent, Store, StoreBuilder};

use super::StoreDirectory;
use crate::support::{MEMORY, START, TEST_TIMEOUT, create_clock_at, ms, secs};

/// What version 0.1.0 does to the row of an event log, as far as triggers can tell.
const FOREIGN_WRITE: &str = "UPDATE state SET value = value";

fn build_log(limit: &str, store: StoreBuilder) -> EventLog {
    let builder = EventLog::builder(limit).kind("video", "120/20s").name("posts");
    builder.store(store.build().unwrap()).build().unwrap()
}

fn add_events(log: &EventLog, indices: std::ops::Range<u32>) {
    for index in indices {
        assert!(log.add("k", NewEvent::new(format!("{index:036}"))).unwrap().counted());
    }
}

fn count_rows(directory: &StoreDirectory, table: &str) -> u32 {
    let sql = format!("SELECT count(*) FROM {table}");
    directory.execute_sql("").query_row(&sql, [], |row| row.get(0)).unwrap()
}

#[test]
fn random_operations_through_two_connections_match_the_memory_store() {
    let (directory, clock) = (StoreDirectory::new(), create_clock_at(START));
    let expected = build_log("400/10s", Store::builder(MEMORY).clock(clock.clone()));
    // Different settings give different connections, each with its own cache.
    let open = |extra| directory.configure_store(&clock).timeout(TEST_TIMEOUT + secs(extra));
    let logs = [0, 1].map(|extra| build_log("400/10s", open(extra)));
    let (mut random, mut journaled_steps) = (Rng::with_seed(5), 0);
    for step in 0..2500 {
        clock.advance(ms(if step == 1500 { 8000 } else { random.u64(..40) })).unwrap();
        let (actual, id) = (&logs[random.usize(..2)], format!("{:060}", random.u32(..2000)));
        let (kind, age) = (random.u8(..4) == 0, ms(random.u64(..3) * 1000));
        let create_event = || {
            let event = NewEvent::new(&id).at(clock.now() - age);
            if kind { event.kind("video") } else { event }
        };
        match random.u8(..100) {
            0..3 => {
                assert_eq!(actual.remove("k", &id).unwrap(), expected.remove("k", &id).unwrap())
            }
            3..5 => {
                assert_eq!(actual.recent("k", None).unwrap(), expected.recent("k", None).unwrap());
                journaled_steps +=
                    u32::from(step > 500 && count_rows(&directory, "event_journal") > 0);
            }
            _ => {
                let [actual, expected] =
                    [actual, &expected].map(|log| log.add("k", create_event()));
                assert_eq!(format!("{actual:?}"), format!("{expected:?}"), "step {step}");
            }
        }
    }
    assert!(journaled_steps > 5, "{journaled_steps}");
}

#[test]
fn add_to_a_long_log_writes_a_constant_number_of_pages() {
    let (directory, clock) = (StoreDirectory::new(), create_clock_at(START));
    let log = build_log("10000/hour", directory.configure_store(&clock));
    add_events(&log, 0..2000);
    directory.execute_sql("PRAGMA wal_checkpoint(TRUNCATE)");
    add_events(&log, 2000..2256);
    // The whole log is about 90 KB.
    let bytes_per_add = fs::metadata(directory.wal_path()).unwrap().len() / 256;
    assert!(bytes_per_add < 6000, "{bytes_per_add}");
}

#[test]
fn foreign_write_merges_the_journal_and_bypasses_it() {
    let (directory, clock) = (StoreDirectory::new(), create_clock_at(START));
    let log = build_log("1000/day", directory.configure_store(&clock));
    add_events(&log, 0..250);
    assert!(count_rows(&directory, "event_journal") > 0);
    directory.execute_sql(FOREIGN_WRITE);
    add_events(&log, 250..260);
    assert_eq!(count_rows(&directory, "event_journal"), 0);
    clock.advance(secs(3600)).unwrap();
    add_events(&log, 260..270);
    assert_eq!(count_rows(&directory, "event_journal"), 10);
    assert_eq!(log.recent("k", None).unwrap().len(), 270);
}

#[test]
fn foreign_writes_cannot_exceed_the_limit_together_with_the_journal() {
    let (directory, clock) = (StoreDirectory::new(), create_clock_at(START));
    add_events(&build_log("252/day", directory.configure_store(&clock)), 0..250);
    let connection = directory.execute_sql("");
    assert_eq!(
        [(); 3].map(|()| connection.execute_batch(FOREIGN_WRITE).is_ok()),
        [true, true, false]
    );
}

#[test]
fn expired_journal_is_swept() {
    let (directory, clock) = (StoreDirectory::new(), create_clock_at(START));
    let log = build_log("1000/minute", directory.configure_store(&clock));
    add_events(&log, 0..250);
    clock.advance(secs(60)).unwrap();
    for key in 0..1000 {
        assert!(log.add(key, NewEvent::new("id")).unwrap().counted());
    }
    assert_eq!(["event_log", "event_journal"].map(|table| count_rows(&directory, table)), [0, 0]);
}
