//! Damages real stored state, and then runs every operation on it.

use std::time::{Duration, UNIX_EPOCH};

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use paceline::{Error, EventLog, Limiter, ManualClock, NewEvent, Result, Store, StoreBuilder};

const LIMITS: [&str; 5] =
    ["5/hour", "5/hour burst 5", "5/hour fixed", "5/day calendar", "5/hour; 9/day fixed"];

/// A store on a manual clock of its own.
pub fn build_store(url: &str) -> (StoreBuilder, ManualClock) {
    let clock = ManualClock::new(UNIX_EPOCH + Duration::from_secs(1_800_000_000)).unwrap();
    (Store::builder(url).clock(clock.clone()).timeout(Duration::from_secs(2)), clock)
}

/// The state to store, and when to use it.
#[derive(Arbitrary, Debug)]
pub struct Scenario {
    limit_index: u8,
    has_debt: bool,
    delay_seconds: u16,
}

impl Scenario {
    /// Fills an empty store, calls `damage_store`, and runs every operation on the key `"key"`.
    /// Returns the limiter and the errors.
    pub fn run(
        &self,
        store: Store,
        clock: &ManualClock,
        damage_store: impl FnOnce(),
    ) -> (Limiter, Vec<Error>) {
        let limit = LIMITS[usize::from(self.limit_index) % LIMITS.len()];
        let limiter = Limiter::builder(limit).name("api").store(store.clone()).build().unwrap();
        let log = EventLog::builder("5/hour").kind("video", "2/day").name("posts");
        let log = log.store(store).build().unwrap();
        let create_event = |id| NewEvent::new(id).kind("video");
        let mut decisions = ["first", "second", "third"].map(|id| {
            clock.advance(Duration::from_secs(1)).unwrap();
            let _ = log.add("key", create_event(id)).unwrap();
            limiter.try_acquire("key").unwrap()
        });
        if self.has_debt {
            decisions[0].settle(12).unwrap();
        }

        damage_store();
        clock.advance(Duration::from_secs(self.delay_seconds.into())).unwrap();
        let results: [Result<()>; _] = [
            limiter.peek("key").map(drop),
            limiter.try_acquire("key").map(drop),
            decisions[1].refund(),
            decisions[2].settle(7),
            limiter.block("key", Duration::from_secs(1)),
            limiter.try_acquire(("key", 4)).map(drop),
            log.recent("key", None).map(drop),
            log.add("key", create_event("fourth")).map(drop),
            log.remove("key", "first").map(drop),
        ];
        drop(decisions);
        (limiter, results.into_iter().filter_map(Result::err).collect())
    }
}

/// Edits to the values of a store that holds one value for each record.
#[derive(Arbitrary, Debug)]
pub struct RecordDamage {
    scenario: Scenario,
    edits: Vec<Edit>,
}

#[derive(Arbitrary, Debug)]
struct Edit {
    record_index: u8,
    offset: u8,
    change: Change,
}

#[derive(Arbitrary, Debug)]
enum Change {
    Splice {
        removed_length: u8,
        inserted: Vec<u8>,
    },
    /// Redis values are mostly doubles.
    Double(f64),
    Integer(i64),
}

impl Change {
    fn apply(&self, value: &mut Vec<u8>, offset: usize) {
        let (removed_length, inserted) = match self {
            Self::Splice { removed_length, inserted } => {
                (usize::from(*removed_length), inserted.clone())
            }
            Self::Double(double) => (8, double.to_le_bytes().to_vec()),
            Self::Integer(integer) => (8, (*integer as f64).to_le_bytes().to_vec()),
        };
        value.splice(offset..value.len().min(offset + removed_length), inserted);
    }
}

impl RecordDamage {
    pub fn edit_values(&self, values: &mut [Vec<u8>]) {
        for Edit { record_index, offset, change } in &self.edits {
            let value = &mut values[usize::from(*record_index) % values.len()];
            change.apply(value, usize::from(*offset) % (value.len() + 1));
        }
    }

    /// Asserts that each call succeeds or reports the damage, and that `reset` repairs the key.
    pub fn check_store(&self, url: &str, damage_store: impl FnOnce()) {
        let (store, clock) = build_store(url);
        let (limiter, errors) = self.scenario.run(store.build().unwrap(), &clock, damage_store);
        for message in errors.iter().map(Error::to_string) {
            let is_damage = ["cannot be read", "did not write"].map(|text| message.contains(text));
            assert!(is_damage.contains(&true), "{message}");
        }
        limiter.reset("key").unwrap();
        assert_eq!(limiter.try_acquire("key").unwrap().used(), 1);
    }
}
