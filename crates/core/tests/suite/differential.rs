//! Seeded sequences of all operations, with every rule kind, changing counts and extreme values.

use std::time::Duration;

use fastrand::Rng;
use paceline::{Claim, Decision, Limit, Limiter, MAX_COUNT, Verdict};

use crate::support::{
    MEMORY, START, StoreFixture, create_clock_at, list_backend_urls, list_store_urls, secs,
};

const DAY: u64 = 86_400_000_000;
const STEP_COUNT: usize = 150;

/// `PACELINE_SEEDS=5000` searches further. The Redis stores run one script, so they share the seeds.
fn list_seeds(url: &str) -> impl Iterator<Item = u64> {
    let count = std::env::var("PACELINE_SEEDS").map_or(100, |count| count.parse().unwrap());
    let redis_urls: Vec<_> =
        list_store_urls().into_iter().filter(|url| url.starts_with("redis")).collect();
    let index = redis_urls.iter().position(|redis_url| redis_url == url);
    (0..count).skip(index.unwrap_or(0)).step_by(index.map_or(1, |_| redis_urls.len()))
}

/// Two limiters under random calls. One seed always makes the same calls.
struct TrafficGenerator<'r> {
    fixture: &'r StoreFixture,
    limiters: &'r [Limiter; 2],
    random: Rng,
    /// The typical count, and the typical period in microseconds.
    scale: (u64, u64),
    limits: Vec<Limit>,
    decisions: Vec<Decision<'r>>,
}

impl<'r> TrafficGenerator<'r> {
    fn new(fixture: &'r StoreFixture, limiters: &'r [Limiter; 2], seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let count = random.choice([3, 10, 130, 300_000, MAX_COUNT]).unwrap();
        let period = random.choice([1000, 7001, 1_000_000, 60_000_000, DAY, 30 * DAY]).unwrap();
        let (scale, limits, decisions) = ((count, period), Vec::new(), Vec::new());
        let mut traffic = Self { fixture, limiters, random, scale, limits, decisions };
        let kinds: Vec<_> =
            (0..traffic.random.usize(1..4)).map(|_| traffic.random.u8(..4)).collect();
        // Versions of one limit: the same kinds with other counts, and one with fewer rules.
        for kinds in [&kinds, &kinds, &kinds[..1]] {
            let rules =
                kinds.iter().enumerate().map(|(index, &kind)| traffic.generate_rule(kind, index));
            let limit = rules.collect::<Vec<_>>().join(";").parse().unwrap();
            traffic.limits.push(limit);
        }
        traffic
    }

    fn generate_rule(&mut self, kind: u8, index: usize) -> String {
        let (max_count, period) = self.scale;
        let count =
            if self.random.u8(..8) == 0 { 1 } else { self.random.u64(max_count / 2..=max_count) };
        let period = format!("{}ms", (period * [1, 3, 120][index]) as f64 / 1e3);
        let calendar_periods =
            ["minute calendar", "day calendar America/New_York", "month calendar Asia/Kolkata"];
        match kind {
            0 => format!("{count}/{period}"),
            1 => format!("{count}/{period} fixed"),
            2 => format!("{count}/{period} burst {}", self.random.u64(1..=max_count)),
            _ => format!("{count}/{}", calendar_periods[index]),
        }
    }

    fn generate_duration(&mut self) -> Duration {
        let period = self.scale.1;
        Duration::from_micros(match self.random.u8(..10) {
            0 => period,
            1 => self.random.u64(..period * 5),
            _ => self.random.u64(..period / 4),
        })
    }

    fn generate_call(&mut self) -> Call<'r> {
        let max_count = self.scale.0 / self.random.choice([1, 3, 3, 50]).unwrap();
        Call {
            limiter: &self.limiters[usize::from(self.random.u8(..5) == 0)],
            key: if self.random.u8(..5) == 0 { "b" } else { "a" },
            cost: self.random.u64(..=max_count.max(1)),
            limit: self.limits[self.random.choice([0, 0, 0, 0, 1, 2]).unwrap()].clone(),
        }
    }

    /// Makes one call, and returns its description and its verdicts.
    fn run_step(&mut self) -> (String, Vec<Verdict>) {
        let (call, duration) = (self.generate_call(), self.generate_duration());
        let mut verdicts = Vec::new();
        let description = match self.random.u8(..40) {
            0..16 => {
                let decision = call.limiter.try_acquire(call.to_claim()).unwrap();
                verdicts.push(*decision);
                self.decisions.push(decision);
                "try_acquire".into()
            }
            16..19 => {
                let other = self.generate_call();
                let items = [&call, &other].map(|call| (call.limiter, call.to_claim()));
                let parts = paceline::try_acquire_all(items).unwrap().into_parts();
                verdicts.extend(parts.iter().map(|part| **part));
                self.decisions.extend(parts);
                format!("try_acquire_all with {other}")
            }
            19..26 if !self.decisions.is_empty() => {
                let age = self.random.usize(..self.decisions.len().min(4));
                let actual = (call.cost * self.random.choice([0, 0, 1, 9]).unwrap()).min(MAX_COUNT);
                self.decisions.iter_mut().nth_back(age).unwrap().settle(actual).unwrap();
                format!("settle the decision {age} back at {actual}")
            }
            26 => {
                call.limiter.block(call.key, duration + Duration::from_micros(1)).unwrap();
                format!("block {duration:?}")
            }
            27 => {
                call.limiter.reset(call.key).unwrap();
                "reset".into()
            }
            _ => {
                self.fixture.advance(duration);
                format!("advance {duration:?}")
            }
        };
        verdicts.push(call.peek());
        (format!("{description}; {call}"), verdicts)
    }
}

struct Call<'r> {
    limiter: &'r Limiter,
    key: &'static str,
    cost: u64,
    limit: Limit,
}

impl Call<'_> {
    fn to_claim(&self) -> Claim<'_> {
        Claim::new(self.key).cost(self.cost).limit(&self.limit)
    }

    fn peek(&self) -> Verdict {
        *self.limiter.peek(self.to_claim()).unwrap()
    }
}

impl std::fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} {} cost {} of {}", self.limiter.name(), self.key, self.cost, self.limit)
    }
}

fn build_limiters(fixture: &StoreFixture) -> [Limiter; 2] {
    let blocking = fixture.builder("1/s").name("blocking").block_for(Duration::from_millis(20));
    [fixture.builder("1/s").name("plain"), blocking].map(|builder| builder.build().unwrap())
}

#[test]
fn every_store_matches_memory() {
    for url in list_store_urls().iter().filter(|url| *url != MEMORY) {
        for seed in list_seeds(url) {
            // Memory aligns sliding groups to the clock's start, and Redis to 1970.
            let fixtures =
                [MEMORY, url].map(|url| StoreFixture::with_clock(url, create_clock_at(0)));
            fixtures.iter().for_each(|fixture| fixture.advance(secs(START)));
            let limiters = fixtures.each_ref().map(build_limiters);
            let [mut memory, mut other] =
                [0, 1].map(|i| TrafficGenerator::new(&fixtures[i], &limiters[i], seed));
            let mut history = Vec::new();
            for _ in 0..STEP_COUNT {
                let ((call, expected), (_, actual)) = (memory.run_step(), other.run_step());
                history.push(call);
                assert_eq!(actual, expected, "seed {seed} on {url}, after\n{}", history.join("\n"));
            }
        }
    }
}

#[test]
fn retry_after_is_exact_to_the_microsecond() {
    let tick = Duration::from_micros(1);
    for url in list_backend_urls() {
        let mut checked_count = 0;
        for seed in list_seeds(&url) {
            let fixture = StoreFixture::new(&url);
            let limiters = build_limiters(&fixture);
            let mut traffic = TrafficGenerator::new(&fixture, &limiters, seed);
            for _ in 0..STEP_COUNT / 10 {
                (0..10).for_each(|_| drop(traffic.run_step()));
                let call = Call { limiter: &limiters[0], ..traffic.generate_call() };
                let wait = call.limiter.try_acquire(call.to_claim()).unwrap().retry_after();
                if wait.is_zero() || wait > Duration::from_micros(1000 * DAY) {
                    continue;
                }
                fixture.advance(wait - tick);
                let early = call.limiter.try_acquire(call.to_claim()).unwrap();
                assert_eq!(early.retry_after(), tick, "seed {seed} on {url}: {call}");
                fixture.advance(tick);
                let on_time = call.limiter.try_acquire(call.to_claim()).unwrap();
                assert!(on_time.allowed(), "seed {seed} on {url}: {call}");
                checked_count += 1;
            }
        }
        assert!(checked_count > list_seeds(&url).count(), "{checked_count}");
    }
}
