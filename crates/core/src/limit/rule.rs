use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use jiff::civil::DateTime;

use super::calendar::{Calendar, CalendarUnit};
use crate::{Error, Result};

/// The largest count, burst or cost.
pub const MAX_COUNT: u64 = 1_000_000_000_000;
/// A store keeps one entry for each holder of a slot.
const MAX_CONCURRENT: u64 = 10_000;
/// The ids of rate rules are all lower.
const CONCURRENT_RULE_ID: u64 = 1 << 51;
/// The period of a concurrent rule. A holder's hit is dated later by the rest of its `permit_ttl`.
pub(crate) const MIN_PERMIT_TTL: Duration = Duration::from_millis(100);
const MIN_PERIOD: Duration = Duration::from_millis(1);
/// Ten years, leap days included.
pub(super) const MAX_PERIOD: Duration = Duration::from_secs(3653 * 86_400);
/// A sliding rule keeps every hit up to this count, and about this many groups above it.
const MAX_EXACT_HITS: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Sliding = 0,
    Bucket = 1,
    Fixed = 2,
    Calendar = 3,
}

/// One rule of a [`Limit`](crate::Limit), as a typed alternative to text.
#[derive(Clone, Debug)]
#[repr(C)]
pub struct Rule {
    /// Identifies the kind, period and calendar. It is stored, so it never changes within a format version.
    pub(crate) id: u64,
    pub(crate) kind: Kind,
    pub(crate) count: u64,
    /// The maximum usage: the burst of a bucket, else the count.
    pub(crate) capacity: u64,
    /// In microseconds, as is all time inside the crate.
    pub(crate) period: u64,
    /// Sliding hits within one step of this length are kept as one group.
    pub(crate) granularity: u64,
    pub(crate) calendar: Option<Arc<Calendar>>,
}

impl Rule {
    /// At most `count` in any interval of `period`.
    pub fn sliding(count: u64, period: Duration) -> Result<Self> {
        Self::new(Kind::Sliding, count, period)
    }

    /// A token bucket that refills evenly at `count` each `period`, holds `burst` and starts full.
    pub fn bucket(count: u64, period: Duration, burst: u64) -> Result<Self> {
        if count == 0 || burst == 0 {
            return Err(Error::config(
                "a bucket needs a count and a burst of at least 1: to refuse everything, write 0/s",
            ));
        }
        Ok(Self {
            capacity: check_count(burst, "burst")?,
            ..Self::new(Kind::Bucket, count, period)?
        })
    }

    /// At most `count` in a window that opens at a key's first admitted hit.
    pub fn fixed(count: u64, period: Duration) -> Result<Self> {
        Self::new(Kind::Fixed, count, period)
    }

    /// At most `count` in each `unit` of the wall clock in `zone`, an IANA name such as `UTC`.
    pub fn calendar(count: u64, unit: CalendarUnit, zone: &str) -> Result<Self> {
        Self::anchored_calendar(count, unit, None, zone)
    }

    /// At most `count` calls in progress, from 0 to 10,000.
    pub fn concurrent(count: u64) -> Result<Self> {
        if count > MAX_CONCURRENT {
            return Err(Error::config(format!(
                "the count of a concurrent rule must be at most {MAX_CONCURRENT}, got {count}"
            )));
        }
        let rule = Self::new(Kind::Sliding, count, MIN_PERMIT_TTL)?;
        Ok(Self { id: CONCURRENT_RULE_ID, granularity: 1, ..rule })
    }

    pub(super) fn anchored_calendar(
        count: u64,
        unit: CalendarUnit,
        anchor: Option<DateTime>,
        zone: &str,
    ) -> Result<Self> {
        let period = Duration::from_micros(unit.nominal_micros());
        let calendar = Calendar::new(unit, anchor, zone)?;
        let digest = sha1_smol::Sha1::from(calendar.format_identity()).digest().bytes();
        let id = digest[..6].iter().fold(0, |id, byte| id << 8 | u64::from(*byte)) * 4
            + Kind::Calendar as u64;
        Ok(Self {
            id,
            calendar: Some(Arc::new(calendar)),
            ..Self::new(Kind::Calendar, count, period)?
        })
    }

    fn new(kind: Kind, count: u64, period: Duration) -> Result<Self> {
        if !(MIN_PERIOD..=MAX_PERIOD).contains(&period) {
            return Err(Error::config(format!(
                "the period must be from 1 ms to 10 years, got {period:?}"
            )));
        }
        if !period.subsec_nanos().is_multiple_of(1000) {
            return Err(Error::config(format!(
                "the period must be a whole number of microseconds, got {period:?}"
            )));
        }
        let count = check_count(count, "count")?;
        let period = period.as_micros() as u64;
        let granularity = if count > MAX_EXACT_HITS { period / MAX_EXACT_HITS } else { 1 };
        Ok(Self {
            id: period * 4 + kind as u64,
            kind,
            count,
            capacity: count,
            period,
            granularity,
            calendar: None,
        })
    }

    /// A rule with the largest count that shares the usage stored under `id`. `None` for a calendar
    /// rule, whose id is a digest.
    pub(crate) fn from_stored_id(id: u64) -> Option<Self> {
        let kind = [Kind::Sliding, Kind::Bucket, Kind::Fixed].get((id % 4) as usize).copied()?;
        Self::new(kind, MAX_COUNT, Duration::from_micros(id / 4)).ok()
    }

    /// Whether this is the rule of [`Rule::concurrent`].
    #[inline]
    pub(crate) fn is_concurrent(&self) -> bool {
        self.id == CONCURRENT_RULE_ID
    }

    /// The count is not part of a rule's id, so usage is kept when the count changes.
    #[inline]
    pub(crate) fn shares_usage_with(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

fn check_count(number: u64, parameter: &str) -> Result<u64> {
    if number > MAX_COUNT {
        return Err(Error::config(format!("the {parameter} must be at most 10^12, got {number}")));
    }
    Ok(number)
}

impl PartialEq for Rule {
    fn eq(&self, other: &Self) -> bool {
        self.shares_usage_with(other)
            && (self.count, self.capacity) == (other.count, other.capacity)
    }
}

impl Eq for Rule {}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_concurrent() {
            return write!(f, "{} concurrent", self.count);
        }
        write!(f, "{}/", self.count)?;
        if let Some(calendar) = &self.calendar {
            return write!(f, "{calendar}");
        }
        let units = [
            (86_400_000_000, "day", "d"),
            (3_600_000_000, "hour", "h"),
            (60_000_000, "minute", "m"),
            (1_000_000, "s", "s"),
        ];
        match units.into_iter().find(|(length, ..)| self.period.is_multiple_of(*length)) {
            Some((length, name, _)) if length == self.period => f.write_str(name)?,
            Some((length, _, symbol)) => write!(f, "{}{symbol}", self.period / length)?,
            None => write!(f, "{}ms", self.period as f64 / 1e3)?,
        }
        match self.kind {
            Kind::Bucket => write!(f, " burst {}", self.capacity),
            Kind::Fixed => f.write_str(" fixed"),
            Kind::Sliding | Kind::Calendar => Ok(()),
        }
    }
}
