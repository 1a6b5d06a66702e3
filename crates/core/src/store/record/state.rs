//! Each algorithm's state as a list of integers. The encoding is part of the stored format.

use super::sliding::try_apply_to_groups;
use crate::algorithm::{
    Debt, FixedWindow, HitGroup, MAX_DEBT, MAX_TIME_MICROS, RuleAction, RuleResult, RuleState,
    SlidingWindow, TokenBucket,
};
use crate::limit::{Kind, MAX_COUNT, Rule};

/// Applies `action` to the encoded state in `fields`. Returns `None` if they are invalid.
#[inline]
pub(super) fn apply_action(
    fields: &mut Vec<u64>,
    rule: &Rule,
    now: u64,
    action: RuleAction,
) -> Option<RuleResult> {
    match rule.kind {
        Kind::Sliding => try_apply_to_groups(fields, rule, now, action)
            .or_else(|| apply_to_state::<SlidingWindow>(fields, rule, now, action)),
        Kind::Bucket => apply_to_state::<TokenBucket>(fields, rule, now, action),
        Kind::Fixed | Kind::Calendar => apply_to_state::<FixedWindow>(fields, rule, now, action),
    }
}

#[inline]
fn apply_to_state<State: EncodedState>(
    fields: &mut Vec<u64>,
    rule: &Rule,
    now: u64,
    action: RuleAction,
) -> Option<RuleResult> {
    let mut state = if fields.is_empty() { State::default() } else { State::decode(fields)? };
    let result = state.apply(rule, now, action);
    fields.clear();
    if result.used > 0 {
        state.encode(fields);
    }
    Some(result)
}

/// The usage and debt in `fields`, if they encode a fixed or calendar window.
pub(super) fn get_window_usage(fields: &[u64]) -> u64 {
    FixedWindow::decode(fields).map_or(0, |window| window.used + window.debt)
}

pub(super) trait EncodedState: RuleState {
    /// Returns `None` for values that the algorithm cannot produce.
    fn decode(fields: &[u64]) -> Option<Self>;
    /// Appends to `fields`.
    fn encode(&self, fields: &mut Vec<u64>);
}

fn is_valid_count(value: u64) -> bool {
    (1..=MAX_COUNT).contains(&value)
}

impl EncodedState for TokenBucket {
    fn decode(fields: &[u64]) -> Option<Self> {
        let &[charged_at, high, low, rate] = fields else { return None };
        let level = u128::from(high) << 64 | u128::from(low);
        (is_valid_count(rate) && high < 1 << 40).then_some(Self { charged_at, level, rate })
    }

    #[inline]
    fn encode(&self, fields: &mut Vec<u64>) {
        fields.extend([self.charged_at, (self.level >> 64) as u64, self.level as u64, self.rate]);
    }
}

impl EncodedState for FixedWindow {
    fn decode(fields: &[u64]) -> Option<Self> {
        let &[end, used, debt, debt_per_period] = fields else { return None };
        let is_valid = end < 4 * MAX_TIME_MICROS
            && is_valid_count(used)
            && debt <= MAX_DEBT
            && is_valid_count(debt_per_period);
        is_valid.then_some(Self { end, used, debt, debt_per_period })
    }

    #[inline]
    fn encode(&self, fields: &mut Vec<u64>) {
        fields.extend([self.end, self.used, self.debt, self.debt_per_period]);
    }
}

/// The debt, then each group's timestamp delta and hit count. Deltas keep postcard's varints short.
impl EncodedState for SlidingWindow {
    fn decode(fields: &[u64]) -> Option<Self> {
        let ([[amount, debt_per_period], pairs @ ..], []) = fields.as_chunks() else {
            return None;
        };
        let (mut timestamp, mut total) = (0u64, 0u64);
        let mut groups = Vec::with_capacity(pairs.len());
        for &[delta, hit_count] in pairs {
            (timestamp, total) = (timestamp.checked_add(delta)?, total.checked_add(hit_count)?);
            groups.push(is_valid_count(hit_count).then_some(HitGroup { timestamp, hit_count })?);
        }
        let debt =
            (*amount > 0).then_some(Debt { amount: *amount, debt_per_period: *debt_per_period });
        let is_debt_valid =
            *amount == 0 || (*amount <= MAX_DEBT && (1..=total).contains(debt_per_period));
        (timestamp < 4 * MAX_TIME_MICROS && is_valid_count(total) && is_debt_valid)
            .then(|| Self::from_groups(groups, debt))
    }

    #[inline]
    fn encode(&self, fields: &mut Vec<u64>) {
        fields.extend(self.debt().map_or([0, 0], |debt| [debt.amount, debt.debt_per_period]));
        let mut previous = 0;
        for HitGroup { timestamp, hit_count } in self.groups() {
            fields.extend([timestamp - std::mem::replace(&mut previous, timestamp), hit_count]);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn sliding_decisions_on_encoded_groups_equal_those_of_the_algorithm() {
        let mut shortcut_count = 0;
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let max_count = random.choice([3, 20, 1000]).unwrap();
            let (mut fields, mut window, mut now) = (Vec::new(), SlidingWindow::default(), 1 << 50);
            for _ in 0..200 {
                let rule =
                    Rule::sliding(random.u64(max_count / 3..=max_count), Duration::from_millis(10));
                let (rule, amount) = (rule.unwrap(), random.u64(..=max_count / 3));
                let (demand, timestamp_offset) = (amount * random.u64(..4), random.u64(..2) * 700);
                let action = match random.u8(..30) {
                    0 => RuleAction::ForceCharge { amount },
                    1..8 => RuleAction::Read { demand },
                    _ => RuleAction::TryCharge { demand, amount, timestamp_offset },
                };
                now += random.choice([0, 30, 500, 2500, 10_000]).unwrap() * random.u64(..2);
                shortcut_count +=
                    try_apply_to_groups(&mut fields.clone(), &rule, now, action).iter().count();
                let actual = apply_action(&mut fields, &rule, now, action).unwrap();
                let expected = window.apply(&rule, now, action);
                assert_eq!(
                    format!("{actual:?}"),
                    format!("{expected:?}"),
                    "seed {seed}, {action:?}"
                );
            }
        }
        assert!(shortcut_count > 10_000, "{shortcut_count}");
    }
}
