//! Periods such as `minute`, `5m` and `1h30m`.

use std::time::Duration;

use super::decimal::{Decimal, parse_count};
use super::scanner::{ParseResult, Scanner};
use crate::limit::calendar::CalendarUnit;
use crate::limit::rule::{MAX_PERIOD, Rule};

pub(super) struct Period {
    /// `None` if it is not a whole number of microseconds.
    micros: Option<u128>,
    /// The length of the last unit, in microseconds.
    unit_micros: u64,
    /// The first unit.
    calendar_unit: Option<CalendarUnit>,
}

impl Period {
    pub fn from_unit_name(name: &str) -> Option<Self> {
        let from_calendar = |unit: CalendarUnit| (unit.nominal_micros(), Some(unit));
        let (unit_micros, calendar_unit) = match name.to_ascii_lowercase().as_str() {
            "ms" => (1000, None),
            "s" | "sec" | "secs" | "second" | "seconds" => (1_000_000, None),
            "m" | "min" | "mins" | "minute" | "minutes" => from_calendar(CalendarUnit::Minute),
            "h" | "hr" | "hrs" | "hour" | "hours" => from_calendar(CalendarUnit::Hour),
            "d" | "day" | "days" => from_calendar(CalendarUnit::Day),
            "w" | "week" | "weeks" => from_calendar(CalendarUnit::Week),
            "month" | "months" => from_calendar(CalendarUnit::Month),
            "year" | "years" => from_calendar(CalendarUnit::Year),
            _ => return None,
        };
        Some(Self { micros: Some(unit_micros.into()), unit_micros, calendar_unit })
    }

    /// `count` is used only in the error.
    pub fn parse(scanner: &mut Scanner<'_>, count: &str) -> ParseResult<Self> {
        let text = scanner.rest();
        let multiple_text = scanner.take_number();
        let multiple = Some(multiple_text).filter(|text| !text.is_empty()).map(Decimal::parse);
        let multiple = multiple.transpose()?;
        let after_multiple = scanner.rest();
        let Some(mut period) = Self::from_unit_name(&scanner.take_word()) else {
            // `1/300` is in seconds in django-ratelimit; `60/30-min` is a REST Framework recipe.
            let unit = if after_multiple.is_empty() {
                Some("s")
            } else {
                after_multiple.strip_prefix('-')
            };
            let equivalent = unit
                .and_then(Self::from_unit_name)
                .zip(multiple)
                .and_then(|(period, multiple)| period.multiply(multiple).suggest_rule(count));
            return Err(match equivalent {
                Some(rule) if after_multiple.is_empty() => format!(
                    "the period {text} has no unit: for seconds write {count}/{text}s, which is {rule}"
                ),
                Some(rule) => format!("{text:?} is not a period: write {rule}"),
                None => format!(
                    "{text:?} is not a period: write {count}/minute or {count}/30s; the units are \
                     ms, s, minute, hour, day, week, month and year"
                ),
            });
        };
        if let Some(multiple) = multiple {
            period = period.multiply(multiple);
            while let Some(term) = scanner.try_take(|scanner| period.take_shorter_term(scanner)) {
                period.micros = period.micros.zip(term.micros).map(|(a, b)| a.saturating_add(b));
                period.unit_micros = term.unit_micros;
            }
        }
        Ok(period)
    }

    /// The `30m` of `1h30m`.
    fn take_shorter_term(&self, scanner: &mut Scanner<'_>) -> Option<Self> {
        let multiple = Decimal::parse(scanner.take_number()).ok()?;
        let term = Self::from_unit_name(&scanner.take_word())?;
        (term.unit_micros < self.unit_micros).then(|| term.multiply(multiple))
    }

    fn multiply(self, multiple: Decimal) -> Self {
        Self { micros: multiple.multiply_exactly(self.unit_micros), ..self }
    }

    fn has_variable_length(&self) -> bool {
        matches!(self.calendar_unit, Some(CalendarUnit::Month | CalendarUnit::Year))
    }

    /// `count` is used only in the error.
    pub fn to_duration(&self, count: u64) -> ParseResult<Duration> {
        if let Some(unit) = self.calendar_unit.filter(|_| self.has_variable_length()) {
            let days = self.micros.unwrap_or(0).div_ceil(86_400_000_000).max(1);
            let name = unit.name();
            return Err(format!(
                "a {name} varies in length: write {count}/{name} calendar or {count}/{days}d"
            ));
        }
        match self.micros {
            None => Err("the period must be a whole number of microseconds: round it".into()),
            Some(..1000) => Err(format!("the shortest period is 1 ms: write {count}/ms or longer")),
            Some(micros) if micros > MAX_PERIOD.as_micros() => {
                Err(format!("the longest period is 10 years: write {count}/3650d or shorter"))
            }
            Some(micros) => Ok(Duration::from_micros(micros as u64)),
        }
    }

    /// `count` is used only in the error.
    pub fn to_calendar_unit(&self, count: u64) -> ParseResult<CalendarUnit> {
        let is_one_unit = |unit: &CalendarUnit| self.micros == Some(unit.nominal_micros().into());
        self.calendar_unit.filter(is_one_unit).ok_or_else(|| {
            format!(
                "a calendar window is one minute, hour, day, week, month or year: write \
                 {count}/day calendar, or use fixed for another length"
            )
        })
    }

    /// The sliding rule of `count` in this period, for an error message.
    pub fn suggest_rule(&self, count: &str) -> Option<Rule> {
        Rule::sliding(parse_count(count, "count").ok()?, self.to_duration(0).ok()?).ok()
    }

    /// The rule with an integer count that has the rate of a fractional `count` in this period.
    pub fn find_integer_rate(&self, count: &str) -> Option<Rule> {
        // `1.000` is a thousand in many locales, so three decimals are ambiguous.
        let (integer, fraction) = count.split_once('.')?;
        let is_ambiguous = fraction.len() == 3 && !matches!(integer, "" | "0");
        if is_ambiguous || fraction.ends_with(char::is_alphabetic) {
            return None;
        }
        let (count, period_count) = Decimal::parse(count).ok()?.to_fraction();
        let period = self.to_duration(0).ok()?.checked_mul(period_count.try_into().ok()?)?;
        Rule::sliding(count.try_into().ok()?, period).ok()
    }
}

/// Parses a duration in the syntax of a rule's period, such as `90s`, `15m` or `1h30m`.
#[cfg(any(feature = "bindings", feature = "policy"))]
pub fn parse_duration(text: &str) -> crate::Result<Duration> {
    let mut scanner = Scanner::new(text);
    let period = Period::parse(&mut scanner, "1").ok();
    let period = period.filter(|period| scanner.rest().is_empty() && !period.has_variable_length());
    let micros = period.and_then(|period| period.micros?.try_into().ok());
    micros.map(Duration::from_micros).ok_or_else(|| {
        let text = crate::error::quote_truncated(text);
        crate::Error::config(format!("expected a duration such as 90s, 15m or 1h30m, got {text}"))
    })
}
