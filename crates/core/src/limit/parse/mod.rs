//! The parser of limit text.
//!
//! ```text
//! limit = "unlimited" | rule { (";" | "," | "|") rule }
//! rule  = count "concurrent" | count rate [kind]
//! rate  = [noun] ("/" | "per") period | abbreviation
//! kind  = "burst" ["="] count | "fixed" | "calendar" ["from" anchor] [zone]
//! ```

mod anchor;
mod decimal;
mod period;
mod scanner;

use std::str::FromStr;

use decimal::parse_count;
use period::Period;
#[cfg(any(feature = "bindings", feature = "policy"))]
pub use period::parse_duration;
use scanner::{ParseResult, Scanner, is_space};

use super::{Kind, Limit, Rule};
use crate::Error;
use crate::error::quote_truncated;

const MAX_TEXT_BYTES: usize = 4096;

/// What a rule's text says that it counts.
#[derive(Clone, Copy, PartialEq)]
enum CostUnit {
    Requests,
    Tokens,
}

impl FromStr for Limit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.len() > MAX_TEXT_BYTES {
            let (prefix, length) = (quote_truncated(text), text.len());
            return Err(Error::config(format!(
                "bad limit {prefix}: the text must be at most {MAX_TEXT_BYTES} bytes, got {length}"
            )));
        }
        parse_limit(text).map_err(|cause| Error::config(format!("bad limit {text:?}: {cause}")))
    }
}

fn parse_limit(text: &str) -> ParseResult<Limit> {
    let rule_texts = split_rules(text);
    let is_unlimited = |text: &&str| text.eq_ignore_ascii_case("unlimited");
    match rule_texts[..] {
        [] => return Err("it has no rule: write one such as 100/minute, or unlimited".into()),
        [only] if is_unlimited(&only) => return Ok(Limit::unlimited()),
        _ if rule_texts.iter().any(is_unlimited) => {
            return Err("unlimited must be used alone: remove it, or the other rules".into());
        }
        _ => {}
    }
    let (rules, units): (Vec<_>, Vec<_>) =
        rule_texts.into_iter().map(parse_rule).collect::<ParseResult<_>>()?;
    if units.contains(&Some(CostUnit::Requests)) && units.contains(&Some(CostUnit::Tokens)) {
        return Err("a call has one cost, so one limit cannot count both requests and tokens: \
                    create a limiter for each, and charge both with acquire_all"
            .into());
    }
    Limit::new(rules).map_err(|error| error.to_string())
}

fn split_rules(text: &str) -> Vec<&str> {
    let is_digit = |index| text.as_bytes().get(index).is_some_and(u8::is_ascii_digit);
    let is_in_number = |index: usize| index > 0 && is_digit(index - 1) && is_digit(index + 1);
    let ends = text
        .match_indices([';', ',', '|'])
        .filter(|&(index, separator)| separator != "," || !is_in_number(index))
        .map(|(index, _)| index);
    let mut start = 0;
    ends.chain([text.len()])
        .map(|end| text[std::mem::replace(&mut start, end + 1)..end].trim_matches(is_space))
        .filter(|rule_text| !rule_text.is_empty())
        .collect()
}

fn parse_rule(text: &str) -> ParseResult<(Rule, Option<CostUnit>)> {
    let mut scanner = Scanner::new(text);
    let count_text = scanner.take_count();
    if count_text.is_empty() {
        return Err(if text.starts_with(['-', '\u{2212}']) {
            "a count cannot be negative: write 0/s to refuse everything, or unlimited".into()
        } else {
            format!("{text:?} does not start with a count: write a rule such as 100/minute")
        });
    }
    let (rule, unit) = if scanner.take_keyword("concurrent") {
        take_noun(&mut scanner);
        let rule = Rule::concurrent(parse_count(count_text, "count")?);
        (rule.map_err(|error| error.to_string())?, None)
    } else {
        let (period, unit) = parse_rate(&mut scanner, count_text)?;
        let count = parse_count(count_text, "count").map_err(|cause| {
            match period.find_integer_rate(count_text) {
                Some(rule) => format!("the count must be a whole number: write {rule}"),
                None => cause,
            }
        })?;
        (parse_kind(&mut scanner, count, &period)?, unit)
    };
    match scanner.rest() {
        "" => Ok((rule, unit)),
        // django-allauth's `10/h/ip`.
        suffix
            if suffix.starts_with('/') && rule.kind == Kind::Sliding && !rule.is_concurrent() =>
        {
            Err(format!("unexpected {suffix:?}: the key is not part of the text, so write {rule}"))
        }
        suffix => Err(format!(
            "unexpected {suffix:?} after {rule}: a rule has one kind, and a semicolon separates rules"
        )),
    }
}

fn take_noun(scanner: &mut Scanner<'_>) -> Option<CostUnit> {
    scanner.try_take(|scanner| match scanner.take_word().as_str() {
        "r" | "req" | "reqs" | "request" | "requests" | "call" | "calls" => {
            Some(CostUnit::Requests)
        }
        "token" | "tokens" => Some(CostUnit::Tokens),
        _ => None,
    })
}

/// `RPM`, `TPD`, `QPS` and the like.
fn take_abbreviation(scanner: &mut Scanner<'_>) -> Option<(Period, Option<CostUnit>)> {
    scanner.try_take(|scanner| {
        let word = scanner.take_word();
        let unit = match word.as_bytes() {
            // TPS means transactions as often as tokens.
            b"tps" => None,
            [b'r' | b'q', b'p', b's' | b'm' | b'h' | b'd'] => Some(CostUnit::Requests),
            [b't', b'p', b'm' | b'h' | b'd'] => Some(CostUnit::Tokens),
            _ => return None,
        };
        Some((Period::from_unit_name(&word[2..])?, unit))
    })
}

fn parse_rate(scanner: &mut Scanner<'_>, count: &str) -> ParseResult<(Period, Option<CostUnit>)> {
    if let Some(rate) = take_abbreviation(scanner) {
        return Ok(rate);
    }
    let unit = take_noun(scanner);
    let rest = scanner.rest();
    if rest.is_empty() {
        return Err(format!("{count} has no period: write {count}/s or {count}/minute"));
    }
    if !rest.starts_with("//") && (scanner.take_symbol('/') || scanner.take_keyword("per")) {
        return Ok((Period::parse(scanner, count)?, unit));
    }
    // ulule/limiter's `5-M`.
    let period = rest.strip_prefix('-').and_then(Period::from_unit_name);
    let suggestion = match period.and_then(|period| period.suggest_rule(count)) {
        Some(rule) => rule.to_string(),
        None => "a rule such as 1000/minute".into(),
    };
    Err(format!("expected / or per after {count}, found {rest:?}: write {suggestion}"))
}

fn parse_kind(scanner: &mut Scanner<'_>, count: u64, period: &Period) -> ParseResult<Rule> {
    let rest = scanner.rest();
    let rule = match scanner.take_word().as_str() {
        "" if rest.is_empty() || rest.starts_with('/') => {
            Rule::sliding(count, period.to_duration(count)?)
        }
        "fixed" => Rule::fixed(count, period.to_duration(count)?),
        "burst" => {
            scanner.take_symbol('=');
            match scanner.take_count() {
                "" => return Err("burst needs a whole number after it: write burst 20".into()),
                burst => {
                    Rule::bucket(count, period.to_duration(count)?, parse_count(burst, "burst")?)
                }
            }
        }
        "calendar" => {
            let unit = period.to_calendar_unit(count)?;
            let (anchor, zone) = anchor::parse_anchor_and_zone(scanner)?;
            Rule::anchored_calendar(count, unit, anchor, zone)
        }
        _ => {
            return Err(format!(
                "unexpected {rest:?}: after the period write burst 20, fixed or calendar, or a \
                 semicolon and a rule"
            ));
        }
    };
    rule.map_err(|error| error.to_string())
}
