//! Maps Unix time to the index of a calendar window, which the algorithms use as their time.

use std::fmt;

use crossbeam_utils::atomic::AtomicCell;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};

use crate::error::quote_truncated;
use crate::{Error, Result};

const SECOND: u64 = 1_000_000;
const DAY: u64 = 86_400 * SECOND;
/// Early enough that every window of Unix time has a positive index. It is a Monday, in a month of
/// 31 days of a leap year, so that window 0 can start on any anchor's day.
const ORIGIN: Date = Date::constant(1968, 1, 1);

/// The length of a calendar window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CalendarUnit {
    /// From second 0 of a minute.
    Minute,
    /// From minute 0 of a local hour.
    Hour,
    /// From local midnight.
    Day,
    /// From Monday.
    Week,
    /// From the first of the month.
    Month,
    /// From 1 January.
    Year,
}

impl CalendarUnit {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Minute => "minute",
            Self::Hour => "hour",
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
            Self::Year => "year",
        }
    }

    pub(crate) fn nominal_micros(self) -> u64 {
        match self {
            Self::Minute => 60 * SECOND,
            Self::Hour => 3600 * SECOND,
            Self::Day => DAY,
            Self::Week => 7 * DAY,
            Self::Month => 30 * DAY,
            Self::Year => 365 * DAY,
        }
    }
}

/// One window, in Unix microseconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CalendarWindow {
    pub index: u64,
    pub start: u64,
    pub end: u64,
}

#[derive(Debug)]
pub(crate) struct Calendar {
    pub unit: CalendarUnit,
    zone: TimeZone,
    /// `None` if the windows start on the unit's own boundaries.
    anchor: Option<DateTime>,
    /// The local start of window 0. All anchors with one phase have the same origin.
    origin: DateTime,
    cached_window: AtomicCell<CalendarWindow>,
}

impl Calendar {
    pub fn new(unit: CalendarUnit, anchor: Option<DateTime>, zone: &str) -> Result<Self> {
        let found = TimeZone::get(zone).ok().filter(|found| found.iana_name().is_some());
        let zone = found.ok_or_else(|| {
            Error::config(format!(
                "unknown time zone {}: write an IANA name such as Asia/Shanghai",
                quote_truncated(zone)
            ))
        })?;
        let default_origin = ORIGIN.to_datetime(Time::midnight());
        let origin = anchor.map_or(default_origin, |anchor| compute_origin(unit, anchor));
        let anchor = anchor.filter(|_| origin != default_origin);
        Ok(Self { unit, zone, anchor, origin, cached_window: AtomicCell::default() })
    }

    /// The unit, zone and phase. Its digest is stored, so it must not change.
    pub fn format_identity(&self) -> String {
        let (unit, zone) = (self.unit.name(), self.zone_name());
        match self.anchor {
            None => format!("{unit} {zone}"),
            Some(_) => format!("{unit} {zone} {}", self.origin.strftime("%m-%dT%H:%M:%S")),
        }
    }

    fn zone_name(&self) -> &str {
        self.zone.iana_name().unwrap_or("UTC")
    }

    /// The window that contains `unix_time`.
    #[inline]
    pub fn get_window(&self, unix_time: u64) -> CalendarWindow {
        let cached = self.cached_window.load();
        if (cached.start..cached.end).contains(&unix_time) {
            cached
        } else {
            self.find_window(unix_time)
        }
    }

    /// How long after `unix_time` the window `offset` windows later starts.
    pub fn compute_time_until_window(&self, unix_time: u64, offset: u64) -> u64 {
        let window = self.get_window(unix_time);
        (if offset == 1 { window.end } else { self.compute_window_start(window.index + offset) })
            - unix_time
    }

    #[cold]
    fn find_window(&self, unix_time: u64) -> CalendarWindow {
        // Starts never decrease, so bisection finds the last one at or before `unix_time`.
        let (mut index, mut upper_bound) =
            (0, (unix_time + 800 * DAY) / self.unit.nominal_micros() + 2);
        while upper_bound - index > 1 {
            let middle = index.midpoint(upper_bound);
            if self.compute_window_start(middle) <= unix_time {
                index = middle;
            } else {
                upper_bound = middle;
            }
        }
        let window = CalendarWindow {
            index,
            start: self.compute_window_start(index),
            end: self.compute_window_start(upper_bound),
        };
        self.cached_window.store(window);
        window
    }

    /// When window `index` starts; `u64::MAX` past the end of the calendar.
    pub fn compute_window_start(&self, index: u64) -> u64 {
        let second = i64::try_from(index).ok().and_then(|index| self.compute_start_second(index));
        second.map_or(u64::MAX, |second| second.max(0) as u64 * SECOND)
    }

    fn compute_start_second(&self, index: i64) -> Option<i64> {
        let span = match self.unit {
            CalendarUnit::Minute | CalendarUnit::Hour => {
                let length = (self.unit.nominal_micros() / SECOND) as i64;
                let utc =
                    Timestamp::from_second(index.checked_sub(1)?.checked_mul(length)?).ok()?;
                let offset = i64::from(self.zone.to_offset(utc).seconds());
                let phase = i64::from(self.origin.minute()) * 60 + i64::from(self.origin.second());
                return Some(utc.as_second() + (phase - offset).rem_euclid(length));
            }
            CalendarUnit::Day => Span::new().try_days(index),
            CalendarUnit::Week => Span::new().try_weeks(index),
            CalendarUnit::Month => Span::new().try_months(index),
            CalendarUnit::Year => Span::new().try_years(index),
        };
        // Adding months clamps the day. A skipped local time moves forward by the length of the
        // gap, and a repeated one is its first occurrence.
        let start = self.origin.checked_add(span.ok()?).ok()?;
        Some(self.zone.to_timestamp(start).ok()?.as_second())
    }
}

/// Keeps the fields of `anchor` that are finer than `unit`, and takes the rest from [`ORIGIN`].
fn compute_origin(unit: CalendarUnit, anchor: DateTime) -> DateTime {
    let (month, day) = match unit {
        CalendarUnit::Minute => return ORIGIN.at(0, 0, anchor.second(), 0),
        CalendarUnit::Hour => return ORIGIN.at(0, anchor.minute(), anchor.second(), 0),
        CalendarUnit::Day => (1, 1),
        CalendarUnit::Week => (1, anchor.weekday().to_monday_one_offset()),
        CalendarUnit::Month => (1, anchor.day()),
        CalendarUnit::Year => (anchor.month(), anchor.day()),
    };
    Date::constant(ORIGIN.year(), month, day).to_datetime(anchor.time())
}

impl fmt::Display for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} calendar ", self.unit.name())?;
        if let Some(anchor) = self.anchor {
            let format = match (anchor.hour(), anchor.minute(), anchor.second()) {
                (0, 0, 0) => "%F",
                (_, _, 0) => "%FT%H:%M",
                _ => "%FT%T",
            };
            write!(f, "from {} ", anchor.strftime(format))?;
        }
        f.write_str(self.zone_name())
    }
}
