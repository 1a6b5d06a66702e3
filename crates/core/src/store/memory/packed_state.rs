//! The state of one key for one rule, in 16 bytes.
//!
//! | kind | inline while | first word | second word |
//! |---|---|---|---|
//! | sliding | it has one group and no debt | hit count | expiry time |
//! | bucket | its fields fit | high 34 bits of level, 30 of rate | 48 bits of time, low 16 of level |
//! | fixed, calendar | it has no debt | used + 1 | end of the window |
//!
//! Any other state is boxed.

use std::num::NonZeroU64;

use super::budget::BudgetReservation;
use super::key_map::HeapSize;
use crate::algorithm::{
    FixedWindow, HitGroup, RuleAction, RuleResult, RuleState, SlidingWindow, TokenBucket,
};
use crate::key::estimate_allocation;
use crate::limit::{Kind, Rule};
use crate::runtime::hint::{likely_some, require_likely};

const BOX_BYTES: usize = estimate_allocation(size_of::<UnpackedState>());
/// An upper bound on what an inline state allocates when it becomes boxed.
pub(super) const MAX_BOXING_BYTES: usize = BOX_BYTES + 128;

const BUCKET_RATE_BITS: u32 = 30;
const BUCKET_LEVEL_BITS: u32 = 50;

type Words = (NonZeroU64, u64);

/// Zero usage in the layout of every kind.
const EMPTY_WORDS: Words = (NonZeroU64::MIN, 0);

pub(super) enum PackedState {
    Inline(Words),
    Boxed(Box<UnpackedState>),
}

const _: () = assert!(size_of::<PackedState>() == 16);

pub(super) enum UnpackedState {
    Sliding(SlidingWindow),
    Bucket(TokenBucket),
    Window(FixedWindow),
}

impl PackedState {
    pub const EMPTY: Self = Self::Inline(EMPTY_WORDS);

    /// Applies `action` if that needs no allocation. `None` means that usage is unchanged.
    #[inline(always)]
    pub fn try_apply_in_place(
        &mut self,
        rule: &Rule,
        now: u64,
        action: RuleAction,
    ) -> Option<RuleResult> {
        match self {
            Self::Inline(words) => match rule.kind {
                Kind::Sliding => try_apply_to_group(words, rule, now, action),
                Kind::Bucket => try_apply_to_bucket(words, rule, now, action),
                Kind::Fixed | Kind::Calendar => try_apply_to_window(words, rule, now, action),
            },
            Self::Boxed(state) => match (&mut **state, rule.kind) {
                (UnpackedState::Sliding(window), Kind::Sliding) => {
                    window.try_apply_in_place(rule, now, action)
                }
                (UnpackedState::Bucket(bucket), Kind::Bucket) => {
                    Some(bucket.apply(rule, now, action))
                }
                _ => None,
            },
        }
    }

    /// Applies `action`, and records any change of size in `budget`.
    #[inline(always)]
    pub fn apply(
        &mut self,
        rule: &Rule,
        now: u64,
        action: RuleAction,
        budget: &BudgetReservation,
    ) -> RuleResult {
        self.try_apply_in_place(rule, now, action)
            .unwrap_or_else(|| self.apply_unpacked(rule, now, action, budget))
    }

    /// [`apply`](Self::apply), which also moves a boxed state inline if it fits.
    #[inline(never)]
    pub fn apply_unpacked(
        &mut self,
        rule: &Rule,
        now: u64,
        action: RuleAction,
        budget: &BudgetReservation,
    ) -> RuleResult {
        let old_bytes = self.heap_bytes();
        let apply = |state: &mut UnpackedState| match (state, action) {
            // Without memory for another group, hits are merged into later ones, which only
            // delays their release.
            (UnpackedState::Sliding(window), RuleAction::TryCharge { .. })
                if budget.get_growth_allowance() < old_bytes.max(MAX_BOXING_BYTES) =>
            {
                window.apply_without_growth(rule, now, action)
            }
            (state, _) => state.apply(rule, now, action),
        };
        let result = match self {
            Self::Inline(words) => {
                let mut state = UnpackedState::unpack(*words, rule);
                let result = apply(&mut state);
                *self = state.pack(rule).map_or_else(|| Self::Boxed(state.into()), Self::Inline);
                result
            }
            Self::Boxed(state) => {
                let result = apply(state);
                state.pack(rule).into_iter().for_each(|words| *self = Self::Inline(words));
                result
            }
        };
        budget.record_resize(old_bytes, self.heap_bytes());
        result
    }

    /// Whether an admitted charge can need an allocation that cannot be avoided.
    pub fn may_need_boxing(&self, rule: &Rule) -> bool {
        let max_level = rule.capacity.saturating_mul(rule.period);
        matches!(self, Self::Inline(_))
            && rule.kind == Kind::Bucket
            && (rule.count >> BUCKET_RATE_BITS | max_level >> BUCKET_LEVEL_BITS) != 0
    }

    #[cfg(feature = "bindings")]
    pub fn with_unpacked<R>(&self, rule: &Rule, visit: impl FnOnce(&UnpackedState) -> R) -> R {
        match self {
            Self::Inline(words) => visit(&UnpackedState::unpack(*words, rule)),
            Self::Boxed(state) => visit(state),
        }
    }
}

impl HeapSize for PackedState {
    #[inline]
    fn heap_bytes(&self) -> usize {
        match self {
            Self::Inline(_) => 0,
            Self::Boxed(state) => match &**state {
                UnpackedState::Sliding(window) => BOX_BYTES + window.heap_bytes(),
                UnpackedState::Bucket(_) | UnpackedState::Window(_) => BOX_BYTES,
            },
        }
    }
}

impl UnpackedState {
    #[inline(never)]
    fn apply(&mut self, rule: &Rule, now: u64, action: RuleAction) -> RuleResult {
        match self {
            Self::Sliding(window) => window.apply(rule, now, action),
            Self::Bucket(bucket) => bucket.apply(rule, now, action),
            Self::Window(window) => window.apply(rule, now, action),
        }
    }

    fn unpack(words: Words, rule: &Rule) -> Self {
        match rule.kind {
            Kind::Sliding => {
                let timestamp = words.1.checked_sub(rule.period);
                let group =
                    timestamp.map(|timestamp| HitGroup { timestamp, hit_count: words.0.get() });
                let mut window = SlidingWindow::default();
                window.assign(group.into_iter(), None);
                Self::Sliding(window)
            }
            Kind::Bucket => Self::Bucket(unpack_bucket(words)),
            Kind::Fixed | Kind::Calendar => Self::Window(unpack_window(words, rule)),
        }
    }

    fn pack(&self, rule: &Rule) -> Option<Words> {
        match *self {
            Self::Sliding(ref window) => {
                let mut groups = window.groups();
                let Some(group) = groups.next() else { return Some(EMPTY_WORDS) };
                let words = (NonZeroU64::new(group.hit_count)?, group.timestamp + rule.period);
                (groups.next().is_none() && window.debt().is_none()).then_some(words)
            }
            Self::Bucket(TokenBucket { charged_at, level, rate }) => {
                pack_bucket(charged_at, level.try_into().ok()?, rate)
            }
            Self::Window(window) => pack_window(window),
        }
    }
}

/// [`SlidingWindow::apply`] for a window that has, and keeps, at most one group.
#[inline(always)]
fn try_apply_to_group(
    words: &mut Words,
    rule: &Rule,
    now: u64,
    action: RuleAction,
) -> Option<RuleResult> {
    let (demand, amount, timestamp_offset) = likely_some(action.to_conditional_charge())?;
    require_likely(demand.max(1) <= rule.count)?;
    let reset_after = words.1.saturating_sub(now);
    let used = if reset_after > 0 { words.0.get() } else { 0 };
    if used + demand > rule.count {
        return Some(RuleResult { used, wait: reset_after, reset_after });
    }
    if amount == 0 {
        return Some(RuleResult { used, wait: 0, reset_after });
    }
    let timestamp = now + timestamp_offset;
    let group_start = SlidingWindow::get_group_start(timestamp, rule.granularity);
    require_likely(used + amount <= rule.count)?;
    require_likely(used == 0 || words.1 >= group_start + rule.period)?;
    *words = (NonZeroU64::new(used + amount)?, words.1.max(timestamp + rule.period));
    Some(RuleResult { used: used + amount, wait: 0, reset_after: words.1 - now })
}

/// [`TokenBucket::apply`] in 64-bit arithmetic, for a level that fits its inline field.
#[inline(always)]
fn try_apply_to_bucket(
    words: &mut Words,
    rule: &Rule,
    now: u64,
    action: RuleAction,
) -> Option<RuleResult> {
    let (demand, amount, _) = likely_some(action.to_conditional_charge())?;
    let TokenBucket { charged_at, level, rate } = unpack_bucket(*words);
    let refilled = likely_some(now.checked_sub(charged_at))?.saturating_mul(rate);
    let level = (level as u64).saturating_sub(refilled);
    let add_permits = |permits: u64| {
        let sum = level.checked_add(permits.checked_mul(rule.period)?)?;
        (sum >> BUCKET_LEVEL_BITS == 0).then_some(sum)
    };
    let (requested_level, max_level) =
        (likely_some(add_permits(demand))?, rule.capacity.saturating_mul(rule.period));
    if requested_level > max_level {
        let wait =
            (requested_level - max_level).div_ceil(if level > 0 { rate } else { rule.count });
        return Some(build_bucket_result(rule, level, rate, wait));
    }
    if amount == 0 {
        return Some(build_bucket_result(rule, level, rate, 0));
    }
    let level = likely_some(add_permits(amount))?;
    *words = likely_some(pack_bucket(now, level, rule.count))?;
    Some(build_bucket_result(rule, level, rule.count, 0))
}

#[inline(always)]
fn build_bucket_result(rule: &Rule, level: u64, rate: u64, wait: u64) -> RuleResult {
    RuleResult { used: level.div_ceil(rule.period), wait, reset_after: level.div_ceil(rate) }
}

#[inline(always)]
fn try_apply_to_window(
    words: &mut Words,
    rule: &Rule,
    now: u64,
    action: RuleAction,
) -> Option<RuleResult> {
    let mut window = unpack_window(*words, rule);
    let result = window.apply(rule, now, action);
    *words = likely_some(pack_window(window))?;
    Some(result)
}

#[inline]
fn unpack_bucket((first, second): Words) -> TokenBucket {
    TokenBucket {
        charged_at: second >> 16,
        level: (first.get() >> BUCKET_RATE_BITS << 16 | second & 0xffff).into(),
        rate: first.get() & ((1 << BUCKET_RATE_BITS) - 1),
    }
}

#[inline(always)]
fn pack_bucket(charged_at: u64, level: u64, rate: u64) -> Option<Words> {
    let fits = (charged_at >> 48 | rate >> BUCKET_RATE_BITS | level >> BUCKET_LEVEL_BITS) == 0;
    let first = NonZeroU64::new(level >> 16 << BUCKET_RATE_BITS | rate).filter(|_| fits)?;
    Some((first, charged_at << 16 | level & 0xffff))
}

/// Without debt, `debt_per_period` affects no result, so it is not stored.
#[inline]
fn unpack_window((first, end): Words, rule: &Rule) -> FixedWindow {
    FixedWindow { end, used: first.get() - 1, debt: 0, debt_per_period: rule.count.max(1) }
}

#[inline]
fn pack_window(window: FixedWindow) -> Option<Words> {
    (window.debt == 0).then_some((NonZeroU64::MIN.saturating_add(window.used), window.end))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::budget::StoreBudget;
    use super::*;

    fn generate_rule(random: &mut fastrand::Rng, kind: Kind, period: Duration) -> Rule {
        let count = [1, 2, 5, 100, 101, 5000, 1 << 31][random.usize(..7)];
        match kind {
            Kind::Bucket => Rule::bucket(count, period, count * random.u64(1..3)),
            Kind::Sliding => Rule::sliding(count, period),
            _ => Rule::fixed(count, period),
        }
        .unwrap()
    }

    fn generate_action(random: &mut fastrand::Rng, count: u64, charge_expiry: u64) -> RuleAction {
        let amount = [0, 1, 1, 1, count / 2, count, count * 2][random.usize(..7)];
        match random.u8(..12) {
            0 => RuleAction::ForceCharge { amount: amount.max(1) },
            1 | 2 => RuleAction::Refund { amount, charge_expiry },
            3 | 4 => RuleAction::Read { demand: amount },
            5 => RuleAction::TryCharge { demand: amount + 1, amount, timestamp_offset: 300 },
            _ => RuleAction::TryCharge { demand: amount, amount, timestamp_offset: 0 },
        }
    }

    #[test]
    fn packed_state_gives_same_results_as_unpacked_state() {
        for seed in 0..3000 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let kind = [Kind::Sliding, Kind::Bucket, Kind::Fixed][random.usize(..3)];
            let period = Duration::from_secs([1, 30 * 86_400][random.usize(..2)]);
            let mut rule = generate_rule(random, kind, period);
            let store_budget = StoreBudget::new(1 << 30);
            let budget = BudgetReservation::new(store_budget.clone());
            let mut actual = PackedState::EMPTY;
            let mut expected = UnpackedState::unpack(EMPTY_WORDS, &rule);
            let (mut now, mut charge_expiry) = (0, 0);
            for step in 0..60 {
                now += [0, 1, rule.period / 300, rule.period / 3, rule.period][random.usize(..5)];
                if random.u8(..20) == 0 {
                    rule = generate_rule(random, kind, period);
                }
                let action = generate_action(random, rule.count, charge_expiry);
                let result = match random.u8(..8) {
                    0 => actual.apply_unpacked(&rule, now, action, &budget),
                    _ => actual.apply(&rule, now, action, &budget),
                };
                assert_eq!(result, expected.apply(&rule, now, action), "seed {seed}, step {step}");
                assert_eq!(store_budget.used_bytes(), actual.heap_bytes(), "seed {seed}");
                if random.bool() {
                    charge_expiry = now + result.reset_after;
                }
            }
        }
    }
}
