//! The wait stage. Only the first waiter of a queue asks the store, and sleeps between attempts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::future::{or, pending};

use super::attempt::{estimate_queued_wait, run_attempt};
use super::options::Mode;
use super::request::{ClaimResults, ResolvedClaim, combine_verdicts};
use super::resolve::resolve_claims;
use super::waiter::{WaiterGuard, find_backlogs};
use crate::error::Result;
use crate::limit::{Kind, Rule};
use crate::runtime::clock::{Clock, Timer, to_micros};
use crate::runtime::waiter::Waiter;
use crate::store::backend::SharingScope;
use crate::store::operation::IoMode;
use crate::verdict::NEVER;

/// Short sleeps are extended by up to this many microseconds, so that one wake-up serves many calls.
const MAX_SLEEP_EXTENSION: u64 = 4000;
/// How soon a first waiter notices a changed limit, or permits that another process freed.
const RECHECK_INTERVAL: Duration = Duration::from_millis(750);
/// The same for a slot on a shared store, which is typically held for far less than that.
const SLOT_RECHECK_INTERVAL: Duration = Duration::from_millis(10);

/// Waits until the claims are admitted. Returns a refusal if they cannot be within `timeout`.
pub(super) async fn wait_for_admission(
    claims: &mut [ResolvedClaim<'_>],
    timeout: Option<Duration>,
    io_mode: IoMode,
) -> Result<ClaimResults> {
    let (waiter, clock) = (Arc::<Waiter>::default(), claims[0].namespace.clock.clone());
    let deadline = timeout.map(|timeout| clock.monotonic() + to_micros(timeout));
    let real_deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let guard = WaiterGuard::new(claims, &waiter);
    let mut wait = Wait { waiter: &waiter, guard, clock, deadline, real_deadline, io_mode };
    waiter.run(io_mode == IoMode::Blocking, wait.run(claims)).await
}

struct Wait<'w, 'a> {
    waiter: &'w Waiter,
    guard: WaiterGuard<'a>,
    clock: Clock,
    deadline: Option<u64>,
    /// A wait for a slot does not advance a manual clock, so it also ends in real time.
    real_deadline: Option<Instant>,
    io_mode: IoMode,
}

/// When a waiter runs again if it is not notified.
#[derive(Default)]
struct Wakeup {
    /// When its rate rules admit it, on the store's clock.
    ready_at: Option<u64>,
    recheck_at: Option<Instant>,
}

impl<'a> Wait<'_, 'a> {
    async fn run(&mut self, claims: &mut [ResolvedClaim<'a>]) -> Result<ClaimResults> {
        if let Some(backlogs) = self.guard.find_backlogs(claims) {
            let is_queued = self.guard.try_enqueue();
            if !is_queued || self.deadline.is_some() || claims.iter().any(exceeds_capacity) {
                let results = estimate_queued_wait(claims, &backlogs, self.io_mode).await?;
                if !is_queued || self.exceeds_deadline(&results) {
                    return Ok(results);
                }
            }
        }
        loop {
            let mut wakeup = Wakeup::default();
            if !self.guard.is_queued() || self.guard.take_turn() {
                let release_count = self.guard.get_release_count();
                if self.guard.is_queued() {
                    resolve_claims(claims, Mode::Wait).await?;
                }
                let results = run_attempt(claims, Mode::Wait, self.io_mode).await?;
                let verdict = combine_verdicts(&results);
                if verdict.allowed() {
                    self.guard.available = if claims.len() == 1 { verdict.remaining } else { 0 };
                    return Ok(results);
                }
                // Under `Deny`, waiting would mean hanging on the store.
                let is_denied = results
                    .iter()
                    .any(|result| result.charge.is_none() && !result.verdict.allowed());
                let is_expired = get_min_wait(&results) == 0 && self.is_past_real_deadline();
                if is_denied
                    || is_expired
                    || self.exceeds_deadline(&results)
                    || !self.guard.try_enqueue()
                {
                    return Ok(results);
                }
                let now = self.clock.monotonic();
                if self.guard.record_refusal(&results, now, verdict.retry_after) {
                    if self.guard.get_release_count() != release_count && self.is_in_process(claims)
                    {
                        futures_lite::future::yield_now().await;
                        continue;
                    }
                    wakeup = self.plan_wakeup(claims, get_min_wait(&results), now);
                }
            } else if self.is_past_deadline() {
                return self.give_up_turn(claims).await;
            }
            self.sleep(wakeup).await;
        }
    }

    /// The result of a call whose timeout ended in the queue: what a new call would be told.
    async fn give_up_turn(&mut self, claims: &[ResolvedClaim<'a>]) -> Result<ClaimResults> {
        self.guard.dequeue();
        match find_backlogs(claims) {
            Some(backlogs) => estimate_queued_wait(claims, &backlogs, self.io_mode).await,
            None => run_attempt(claims, Mode::Wait, self.io_mode).await,
        }
    }

    fn is_past_deadline(&self) -> bool {
        self.deadline.is_some_and(|deadline| self.clock.monotonic() >= deadline)
    }

    fn is_past_real_deadline(&self) -> bool {
        self.real_deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    fn is_in_process(&self, claims: &[ResolvedClaim<'_>]) -> bool {
        claims.iter().all(|claim| claim.namespace.sharing_scope == SharingScope::Process)
    }

    /// Whether a refused call cannot be admitted by its deadline.
    fn exceeds_deadline(&self, results: &ClaimResults) -> bool {
        match get_min_wait(results) {
            NEVER => true,
            wait => self
                .deadline
                .is_some_and(|deadline| self.clock.monotonic() + wait.max(1) > deadline),
        }
    }

    fn plan_wakeup(&self, claims: &[ResolvedClaim<'_>], min_wait: u64, now: u64) -> Wakeup {
        let is_system_clock = self.clock == Clock::System;
        if min_wait == 0 {
            let interval =
                if self.is_in_process(claims) { RECHECK_INTERVAL } else { SLOT_RECHECK_INTERVAL };
            let recheck_at = Instant::now() + interval;
            let recheck_at =
                self.real_deadline.map_or(recheck_at, |deadline| deadline.min(recheck_at));
            return Wakeup { ready_at: None, recheck_at: Some(recheck_at) };
        }
        let min_sleep = if is_system_clock { compute_min_sleep_micros(claims) } else { 0 };
        let ready_at = (now + min_wait.max(min_sleep)).min(self.deadline.unwrap_or(u64::MAX));
        let rechecks = is_system_clock && min_wait > to_micros(RECHECK_INTERVAL);
        Wakeup {
            ready_at: Some(ready_at),
            recheck_at: rechecks.then(|| Instant::now() + RECHECK_INTERVAL),
        }
    }

    async fn sleep(&self, wakeup: Wakeup) {
        let sleep_on_store_clock = async {
            match wakeup.ready_at.or(self.deadline) {
                Some(until) => self.clock.sleep_until(until, wakeup.ready_at.is_some()).await,
                None => pending().await,
            }
        };
        let sleep_until_recheck = async {
            match wakeup.recheck_at {
                Some(instant) => Timer::at(instant).await,
                None => pending().await,
            }
        };
        or(self.waiter.wait_for_notification(), or(sleep_on_store_clock, sleep_until_recheck))
            .await;
    }
}

fn get_min_wait(results: &ClaimResults) -> u64 {
    results.iter().map(|result| result.min_wait).max().unwrap_or(0)
}

fn exceeds_capacity(claim: &ResolvedClaim<'_>) -> bool {
    claim
        .limit()
        .rules()
        .iter()
        .any(|rule| rule.capacity < (claim.claim.cost + claim.sibling_cost).max(1))
}

/// The longest sleep that wastes no permits: a bucket must not fill up during it, and a window that
/// starts late stays late.
fn compute_min_sleep_micros(claims: &[ResolvedClaim<'_>]) -> u64 {
    let compute_for_rule = |rule: &Rule, cost: u64| match rule.kind {
        Kind::Bucket => {
            rule.capacity.saturating_sub(cost).saturating_mul(rule.period) / rule.count / 4
        }
        _ => rule.period / 500,
    };
    let sleeps = claims.iter().flat_map(|claim| {
        claim.limit().rules().iter().map(|rule| compute_for_rule(rule, claim.claim.cost))
    });
    sleeps.fold(MAX_SLEEP_EXTENSION, u64::min)
}
