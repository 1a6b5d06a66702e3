//! A seeded model of waiting: random arrivals, costs, priorities, timeouts, cancellations, limit
//! changes, refunds, permits and calls on several keys, checked against a plain log of admissions.

use std::cmp::Reverse;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use paceline::{Claim, ErrorKind, Limiter, Permit, acquire_permit_all_async};

use crate::support::{MEMORY, StoreFixture, ms, secs};

const KEYS: [&str; 3] = ["0", "1", "2"];
const PERIOD: Duration = Duration::from_secs(1);
const MAX_COST: u64 = 3;
const SLOT_COUNT: usize = 4;

struct Call<'a> {
    position: (Reverse<i32>, usize),
    key_indexes: Vec<usize>,
    cost: u64,
    deadline: Option<Duration>,
    future: Pin<Box<dyn Future<Output = paceline::Result<Permit>> + 'a>>,
}

struct Admission {
    key_indexes: Vec<usize>,
    cost: u64,
    time: Duration,
    permit: Permit,
    is_held: bool,
}

struct Model<'a> {
    seed: u64,
    fixture: &'a StoreFixture,
    limiter: &'a Limiter,
    /// Waiting on its blocked key is the only way to sleep on the manual clock.
    timer: Limiter,
    counts: Arc<[AtomicU64; 3]>,
    waiting: Vec<Call<'a>>,
    admissions: Vec<Admission>,
}

fn poll_once<T>(future: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Poll<T> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

impl Model<'_> {
    fn has_room(&self, key_index: usize, cost: u64) -> bool {
        let admissions =
            self.admissions.iter().filter(|other| other.key_indexes.contains(&key_index));
        let recent =
            admissions.clone().filter(|other| other.time + PERIOD > self.fixture.elapsed());
        recent.map(|other| other.cost).sum::<u64>() + cost
            <= self.counts[key_index].load(Ordering::SeqCst)
            && admissions.filter(|other| other.is_held).count() < SLOT_COUNT
    }

    fn poll_calls(&mut self) {
        let mut index = 0;
        while index < self.waiting.len() {
            let Poll::Ready(result) = poll_once(self.waiting[index].future.as_mut()) else {
                index += 1;
                continue;
            };
            let (call, time) = (self.waiting.remove(index), self.fixture.elapsed());
            assert!(call.deadline.is_none_or(|deadline| time <= deadline), "seed {}", self.seed);
            match result {
                Ok(permit) => self.record_admission(call, permit),
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::RateLimited, "seed {}", self.seed);
                    assert!(call.deadline.is_some(), "seed {}: {error}", self.seed);
                }
            }
        }
    }

    fn record_admission(&mut self, call: Call<'_>, permit: Permit) {
        let Call { key_indexes, cost, position, .. } = call;
        let seed = self.seed;
        assert!(
            key_indexes.iter().all(|index| self.has_room(*index, cost)),
            "seed {seed}: above the limit"
        );
        // Calls are polled in order, so an earlier call on exactly these keys has had its turn.
        let is_overtaken =
            |other: &Call<'_>| other.position < position && other.key_indexes == key_indexes;
        let overtaken = self.waiting.iter().filter(|other| is_overtaken(other));
        assert_eq!(overtaken.count(), 0, "seed {seed}: out of order");
        self.admissions.push(Admission {
            key_indexes,
            cost,
            time: self.fixture.elapsed(),
            permit,
            is_held: true,
        });
    }

    /// Runs every call that can run without time passing, and checks that the rest have to wait.
    fn run_until_idle(&mut self) {
        let timer = self.timer.clone();
        timer.block("pause", Duration::from_micros(1)).unwrap();
        // While the earliest sleeper is not polled, no other moves the clock.
        let mut earliest_sleeper = pin!(timer.acquire_async("pause"));
        assert!(poll_once(earliest_sleeper.as_mut()).is_pending());
        (0..6).for_each(|_| self.poll_calls());
        for call in &self.waiting {
            let is_needed_earlier = |index| {
                self.waiting.iter().any(|other| {
                    other.position < call.position && other.key_indexes.contains(index)
                })
            };
            let has_cause = call
                .key_indexes
                .iter()
                .any(|index| !self.has_room(*index, call.cost) || is_needed_earlier(index));
            assert!(
                has_cause,
                "seed {}: a call on {:?} waits with room",
                self.seed, call.key_indexes
            );
        }
    }

    fn run_for(&mut self, duration: Duration) {
        let timer = self.timer.clone();
        timer.block("sleep", duration).unwrap();
        let mut sleeper = pin!(timer.acquire_async("sleep"));
        while poll_once(sleeper.as_mut()).is_pending() {
            self.poll_calls();
        }
    }

    fn start_call(&mut self, random: &mut Rng, sequence: usize) {
        let key_sets: [&[usize]; 8] =
            [&[0], &[0], &[1], &[2], &[0, 1], &[0, 1], &[1, 2], &[0, 1, 2]];
        let key_indexes = random.choice(key_sets).unwrap().to_vec();
        let (cost, priority) = (random.u64(1..=MAX_COST), random.choice([0, 0, 0, 1, -1]).unwrap());
        let timeout = (random.u8(..4) == 0).then(|| ms(random.u64(..30) * 100));
        let build_item =
            |index: &usize| (self.limiter, Claim::new(KEYS[*index]).cost(cost).priority(priority));
        let items: Vec<_> = key_indexes.iter().map(build_item).collect();
        let deadline = timeout.map(|timeout| self.fixture.elapsed() + timeout);
        let future = Box::pin(acquire_permit_all_async(items, timeout));
        self.waiting.push(Call {
            position: (Reverse(priority), sequence),
            key_indexes,
            cost,
            deadline,
            future,
        });
        self.waiting.sort_by_key(|call| call.position);
    }

    fn release_permits(&mut self, mut is_selected: impl FnMut() -> bool) {
        for admission in
            self.admissions.iter_mut().filter(|admission| admission.is_held && is_selected())
        {
            admission.permit.release();
            admission.is_held = false;
        }
    }

    fn apply_random_event(&mut self, random: &mut Rng, sequence: usize) {
        match random.u8(..16) {
            0..6 => self.start_call(random, sequence),
            6..9 => self.run_for(ms(random.u64(1..6) * 100)),
            9..13 => self.release_permits(|| random.bool()),
            13 if !self.waiting.is_empty() => {
                drop(self.waiting.remove(random.usize(..self.waiting.len())))
            }
            14 => {
                let index = random.usize(..KEYS.len());
                self.counts[index].store(random.u64(MAX_COST..10), Ordering::SeqCst);
                self.limiter.refresh(KEYS[index]);
            }
            _ => {
                if let Some(admission) = self.admissions.last_mut() {
                    admission.permit.parts().iter_mut().for_each(|part| part.settle(0).unwrap());
                    admission.cost = 0;
                }
            }
        }
    }
}

#[test]
fn random_waits_keep_the_current_limit_and_their_order_and_all_end() {
    let seed_count = std::env::var("PACELINE_SEEDS").map_or(60, |count| count.parse().unwrap());
    let (mut admitted_count, mut max_queue_length) = (0, 0);
    for seed in 0..seed_count {
        let (fixture, mut random) = (StoreFixture::new(MEMORY), Rng::with_seed(seed));
        let counts = Arc::new([4, 6, 3].map(AtomicU64::new));
        let builder = fixture.builder("1/s; 1 concurrent").limit_for_with({
            let counts = counts.clone();
            move |key, answer| {
                let count = counts[key.parse::<usize>().unwrap()].load(Ordering::SeqCst);
                answer.send(Ok(Some(format!("{count}/s; {SLOT_COUNT} concurrent"))));
            }
        });
        let (limiter, timer) = (builder.build().unwrap(), fixture.limiter("unlimited"));
        let (waiting, admissions) = Default::default();
        let mut model = Model {
            seed,
            fixture: &fixture,
            limiter: &limiter,
            timer,
            counts,
            waiting,
            admissions,
        };
        for sequence in 0..150 {
            model.apply_random_event(&mut random, sequence);
            model.run_until_idle();
            max_queue_length = model.waiting.len().max(max_queue_length);
        }
        // Each period frees every key, so at least the earliest call is admitted.
        for _ in 0..model.waiting.len() {
            model.release_permits(|| true);
            model.run_for(secs(1));
            model.run_until_idle();
        }
        assert_eq!((model.waiting.len(), limiter.stats().waiting), (0, 0), "seed {seed}");
        admitted_count += model.admissions.len() as u64;
    }
    assert!(
        admitted_count > 20 * seed_count && max_queue_length > 10,
        "{admitted_count}, {max_queue_length}"
    );
}
